"""Writing a stream of rows as data files of bounded size."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace

import pyarrow as pa

from rtd.format.buckets import BucketId
from rtd.format.data_files import ROW_GROUP_BYTES, encode_data_file
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.lake.file_reader import FOOTER, FileReader, OpenFile
from rtd.lake.files import TableFiles
from rtd.lake.key_search import remember_index
from rtd.rows.keys import KeyIndex, SortedKeys, index_keys
from rtd.tasks import map_concurrently

# Rows are cut by their size in memory, which a manifest does not record. The name says that a file reached the cut,
# so that no compaction tries to grow it further, however well it compressed.
_FULL_SUFFIX = "-full.parquet"
_COLUMN_COST_BYTES = 2048  # However few its rows, a column takes as long to encode as so many bytes.


def file_bytes_max(table: TableFiles) -> int:
    """How many bytes of rows in memory go into one file. A file is encoded whole, so this must fit the budget."""
    return min(table.schema.options.target_file_bytes, table.budget.upkeep.limit // 4)


def is_full(table: TableFiles, file: DataFile) -> bool:
    """Whether a file is so large that joining it to others would gain nothing."""
    return file.name.endswith(_FULL_SUFFIX) or file.size >= file_bytes_max(table) // 4


@dataclass
class _Draft:
    """The rows that will go into one file."""

    first_sequence: int
    batches: list[pa.RecordBatch] = field(default_factory=list)
    rows: int = 0
    size: int = 0
    is_full: bool = False

    def take_rows(self) -> pa.Table:
        """Hand the rows over and forget them, so that they are free before the file is stored."""
        rows = pa.Table.from_batches(self.batches)
        self.batches.clear()
        return rows


class FileWriter:
    """One task writes rows to it, in order, and then finishes it.

    It holds up to `at_once` files' worth of rows, and encodes them side by side.
    """

    def __init__(
        self,
        table: TableFiles,
        schema: TableSchema,
        bucket: BucketId,
        *,
        level: int = 0,
        first_sequence: int = 0,
        changelog: bool = False,
        at_once: int = 1,
    ) -> None:
        self._table = table
        self._schema = schema
        self._bucket = bucket
        self._level = level
        self._changelog = changelog
        self._at_once = at_once
        self._drafts = [_Draft(first_sequence)]
        self._files: list[DataFile] = []

    async def write(self, rows: pa.RecordBatch) -> None:
        limit = file_bytes_max(self._table)
        row_bytes = rows.nbytes / max(rows.num_rows, 1)
        while rows.num_rows:
            draft = self._drafts[-1]
            fitting = min(rows.num_rows, int((limit - draft.size) / max(row_bytes, 1)) + 1)
            draft.batches.append(rows.slice(0, fitting))
            draft.rows += fitting
            draft.size += int(fitting * row_bytes)
            rows = rows.slice(fitting)
            if rows.num_rows or draft.size >= limit:
                draft.is_full = True
                self._drafts.append(_Draft(draft.first_sequence + draft.rows))
                if len(self._drafts) > self._at_once:
                    await self._flush()

    async def write_only(self, make_rows: Callable[[], pa.RecordBatch], size: int) -> list[DataFile]:
        """Write just the rows that `make_rows` works out, and finish. `size` bounds their bytes.

        If they fit in one file, they are made and encoded in one hop to a thread.
        """
        if size >= file_bytes_max(self._table):
            await self.write(await self._table.runtime.compute(make_rows, size, bulk=True))
            return await self.finish()
        draft = _Draft(self._drafts[0].first_sequence, size=size)
        return await self._write_file(draft, lambda: pa.Table.from_batches([make_rows()]))

    async def finish(self) -> list[DataFile]:
        """Write the rest, and return all of the files in order. They are durable, but no snapshot names them yet."""
        await self._flush()
        return self._files

    async def _flush(self) -> None:
        last = self._drafts[-1]
        drafts = [draft for draft in self._drafts if draft.rows]
        self._drafts = [_Draft(last.first_sequence + last.rows)]
        for files in await map_concurrently(lambda draft: self._write_file(draft, draft.take_rows), drafts):
            self._files += files

    async def _write_file(self, draft: _Draft, make_rows: Callable[[], pa.Table]) -> list[DataFile]:
        """Make the rows and encode them in a thread, and then store the file. If there are no rows, there is none."""
        table = self._table
        prefix = "changelog" if self._changelog else "data"
        name = f"{prefix}-{table.runtime.uuid()}{_FULL_SUFFIX if draft.is_full else '-0.parquet'}"
        cost = max(draft.size, _COLUMN_COST_BYTES * len(self._schema.fields))
        encoded = await table.runtime.compute(lambda: self._encode(make_rows(), name, draft), cost, bulk=True)
        if encoded is None:
            return []
        content, file, opened, index = encoded
        reader = FileReader(table, self._schema, self._bucket, file)
        await table.storage.write(reader.path, content)
        # Caching what is at hand saves reading it back.
        if opened:
            table.cache.put(FOOTER, name, opened)
        if index:
            remember_index(reader, index)
        return [file]

    def _encode(
        self, rows: pa.Table, name: str, draft: _Draft
    ) -> tuple[memoryview, DataFile, OpenFile | None, KeyIndex | None] | None:
        """The file's bytes and its description, and its footer and key index if readers will want them."""
        if not rows.num_rows:
            return None
        schema = self._schema
        data, file = encode_data_file(
            rows,
            schema,
            name=name,
            level=self._level,
            created_ms=self._table.runtime.now_ms(),
            first_sequence=draft.first_sequence,
            # A merge holds a row group of each of its runs, so these shrink with the budget.
            group_bytes=min(ROW_GROUP_BYTES, self._table.budget.compactions.limit // 24),
        )
        index = None
        if schema.has_lifts and not self._changelog:
            # Later commits look for their keys in this file. Indexing a copy of them now saves reading it back.
            index = index_keys(SortedKeys([pa.concat_arrays(rows.column(key).chunks) for key in schema.key_names]))
        content = memoryview(data).cast("B")
        opened = None if self._changelog else OpenFile.of(content, file.size, is_trusted=True)
        return content, replace(file, source=1) if self._level else file, opened, index
