"""Writing a stream of rows as data files of bounded size."""

from dataclasses import dataclass, field, replace

import pyarrow as pa

from rtd.format.buckets import BucketId
from rtd.format.data_files import ROW_GROUP_BYTES, encode_data_file
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.lake.file_reader import FileReader, OpenFile
from rtd.lake.files import TableFiles
from rtd.rows.keys import KeyIndex, SortedKeys, index_keys
from rtd.tasks import map_concurrently

# Rows are cut by their size in memory, which a manifest does not record. The name says that a file reached the cut,
# so that no compaction tries to grow it further, however well it compressed.
_FULL_SUFFIX = "-full.parquet"


def file_bytes_max(table: TableFiles) -> int:
    """The most rows that go in one file, by their size in memory. A file is encoded whole, within the budget."""
    return min(table.schema.options.target_file_bytes, table.budget.upkeep.limit // 4)


def is_full(table: TableFiles, file: DataFile) -> bool:
    return file.name.endswith(_FULL_SUFFIX) or file.size >= file_bytes_max(table) // 4


@dataclass
class _Draft:
    """The rows of one file."""

    first_sequence: int
    batches: list[pa.RecordBatch] = field(default_factory=list)
    rows: int = 0
    size: int = 0
    is_full: bool = False


class FileWriter:
    """Holds up to `at_once` files' worth of rows, and encodes them side by side."""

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
        self._table, self._schema, self._bucket, self._level = table, schema, bucket, level
        self._changelog, self._at_once = changelog, at_once
        self._drafts = [_Draft(first_sequence)]
        self._files: list[DataFile] = []

    async def write(self, rows: pa.RecordBatch) -> None:
        limit, row_bytes = file_bytes_max(self._table), rows.nbytes / max(rows.num_rows, 1)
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

    async def finish(self) -> list[DataFile]:
        """The files, in order. They are durable."""
        await self._flush()
        return self._files

    async def _flush(self) -> None:
        last = self._drafts[-1]
        drafts, self._drafts = (
            [draft for draft in self._drafts if draft.rows],
            [_Draft(last.first_sequence + last.rows)],
        )
        self._files += await map_concurrently(self._write_file, drafts)

    async def _write_file(self, draft: _Draft) -> DataFile:
        table, schema, now_ms = self._table, self._schema, self._table.runtime.now_ms()
        suffix = _FULL_SUFFIX if draft.is_full else "-0.parquet"
        name = f"{'changelog' if self._changelog else 'data'}-{table.runtime.uuid()}{suffix}"
        # A merge holds a row group of each of its runs, so these shrink with the budget.
        group_bytes = min(ROW_GROUP_BYTES, table.budget.compactions.limit // 24)

        def encode() -> tuple[memoryview, DataFile, KeyIndex | None]:
            rows = pa.Table.from_batches(draft.batches)
            draft.batches.clear()
            data, file = encode_data_file(
                rows,
                schema,
                name=name,
                level=self._level,
                created_ms=now_ms,
                first_sequence=draft.first_sequence,
                group_bytes=group_bytes,
            )
            # Later commits look for their keys in this file. Indexing a copy of them now saves reading it back.
            wanted = schema.options.hides_level_0 and not self._changelog
            keys = [pa.concat_arrays(rows.column(name).chunks) for name in schema.key_names if wanted]
            return memoryview(data).cast("B"), file, index_keys(SortedKeys(keys)) if keys else None

        size = max(draft.size, 2048 * len(schema.fields))
        data, file, index = await table.runtime.compute(encode, size, bulk=True)
        reader = FileReader(table, schema, self._bucket, file)
        await table.storage.write(reader.path, data)
        if not self._changelog:
            reader.remember(OpenFile.of(data, file.size), index)
        return replace(file, source=1) if self._level else file
