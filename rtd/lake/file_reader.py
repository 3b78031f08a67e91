"""Reading one data file through the backend, in the terms of any schema."""

import bisect
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import pyarrow as pa

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.binary_row import decode_row
from rtd.format.bounds import Bounds
from rtd.format.buckets import BucketId
from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.manifests import DataFile
from rtd.format.parquet import Footer, Pieces, Range, footer_size
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS, Field
from rtd.format.words import contiguous
from rtd.lake.files import TableFiles
from rtd.lake.storage import MissingFileError
from rtd.rows.batches import concat, counted, pick
from rtd.rows.evolution import evolve
from rtd.rows.filters import Predicate
from rtd.rows.keys import Key, KeyIndex, SortedKeys, index_keys
from rtd.rows.order import Indices
from rtd.runtime import CORES
from rtd.tasks import map_concurrently
from rtd.units import KIB

Refine = Callable[[pa.RecordBatch], pa.RecordBatch]

_WHOLE_FILE_BYTES = 256 * KIB
_TAIL_BYTES = 64 * KIB
_GAP_BYTES = 256 * KIB  # Reading this much in vain is cheaper than another request.
_ENTRY_OVERHEAD = 1024
_KEPT_ROWS_MAX = 8192


class DamagedFileError(CorruptionError):
    """A data file or a file of deletion vectors cannot be read. Only work that needs that file has to fail."""

    def __init__(self, message: str, bucket: BucketId, file_name: str) -> None:
        super().__init__(message)
        self.bucket = bucket
        self.file_name = file_name


class LostFileError(DamagedFileError, MissingFileError):
    """The file is not there at all. That is no damage if its snapshot has expired meanwhile."""


@dataclass(frozen=True)
class OpenFile:
    footer: Footer
    content: bytes | None
    """A small file is fetched whole, in one request."""

    @classmethod
    def of(cls, data: bytes | memoryview, size: int) -> "OpenFile":
        """From the file's last bytes, which include all of its footer."""
        tail = bytes(data[-footer_size(bytes(data[-8:])) :])
        return cls(Footer(tail, size), bytes(data) if size <= _WHOLE_FILE_BYTES else None)

    @property
    def nbytes(self) -> int:
        return self.footer.nbytes + len(self.content or b"")


class FileReader:
    """Data files never change, so whatever is read from one may be cached under its name."""

    def __init__(self, table: TableFiles, schema: TableSchema, bucket: BucketId, file: DataFile) -> None:
        self.file = file
        self._table = table
        self._schema = schema
        self._bucket = bucket
        self._written = table.schemas[file.schema_id]
        self._cache = table.budget.cache
        self._id = (table.identity, file.name)

    @cached_property
    def path(self) -> str:
        if self.file.external_path or not self.file.name.endswith(".parquet"):
            raise UnsupportedError(f"{self.file.name} is not a Parquet file inside the folder of {self._table.name}")
        return self._table.data_path(self._bucket, self.file.name)

    @cached_property
    def key_range(self) -> tuple[Key, Key]:
        types = [field.type for field in self._schema.key_fields]
        return decode_row(self.file.min_key, types), decode_row(self.file.max_key, types)

    def may_match(self, predicate: Predicate | None) -> bool:
        return predicate is None or predicate.may_match({name: self.bounds(name) for name in predicate.columns})

    def bounds(self, name: str) -> Bounds:
        file, field = self.file, self._schema.by_name[name]
        old = self._written.by_id.get(field.id)
        if old is None:
            return Bounds(None, None, file.rows, file.rows)
        covered = list(self._written.by_name) if file.value_stats_columns is None else file.value_stats_columns
        if old.type == field.type and old.name in self._written.key_names:
            return file.key_stats.bounds(self._written.key_names.index(old.name), old.type, file.rows)
        if old.type == field.type and old.name in covered:
            return file.value_stats.bounds(covered.index(old.name), old.type, file.rows)
        return Bounds(None, None, None, file.rows)

    def group_may_match(self, footer: Footer, group: int, predicate: Predicate | None) -> bool:
        if predicate is None or len(footer.groups) == 1:
            return True
        bounds = {}
        for field in map(self._schema.field, predicate.columns):
            old = self._written.by_id.get(field.id)
            may_hide_nan = field.type.root in FLOATS and self.bounds(field.name).high is None
            if old and old.type == field.type and not may_hide_nan:
                bounds[field.name] = footer.bounds(group, old.name, old.type)
        return predicate.may_match(bounds)

    async def open(self) -> OpenFile:
        opened: OpenFile | None = self._cache.get(self._id)
        if opened is None:
            size = self.file.size
            data = await self._fetch((0 if size <= _WHOLE_FILE_BYTES else size - _TAIL_BYTES, size))
            try:
                if len(data) < (needed := footer_size(data)) <= size:
                    data = await self._fetch((size - needed, size))
                opened = OpenFile.of(data, size)
                fields = (*(SYSTEM_FIELDS if self._written.key_names else ()), *self._written.fields)
                if missing := {field.name for field in fields}.difference(opened.footer.schema.names):
                    raise CorruptionError(f"it lacks the column {min(missing)!r}")
            except CorruptionError as error:
                raise self._damaged(error) from error
            self.remember(opened)
        return opened

    def remember(self, opened: OpenFile | None = None, index: KeyIndex | None = None) -> None:
        if opened:
            self._cache.put(self._id, opened, opened.nbytes)
        if index:
            self._cache.put((self._id, "keys"), index, index.nbytes + _ENTRY_OVERHEAD)

    def forget(self) -> None:
        """Give up the cache of a file that is no longer live."""
        opened: OpenFile | None = self._cache.get(self._id)
        for group in opened.footer.groups if opened else ():
            self._cache.discard((self._id, group, self._schema.id))
        self._cache.discard(self._id)
        self._cache.discard((self._id, "keys"))
        self._cache.discard((self._id, "scanned"))
        self._cache.discard((self._id, "rows", self._schema.id))

    def decoded_size(self, footer: Footer, group: int, fields: Sequence[Field]) -> int:
        return footer.decoded_size(group, self._names(fields))

    async def read(
        self, opened: OpenFile, group: int, fields: Sequence[Field], then: Refine | None = None, *, bulk: bool = False
    ) -> pa.RecordBatch:
        """One row group. `then` runs on it in the same thread."""
        footer, names = opened.footer, self._names(fields)
        pieces: Pieces = {0: opened.content} if opened.content else {}
        if not pieces:
            ranges = footer.ranges(group, names, _GAP_BYTES)
            pieces = dict(zip((start for start, _ in ranges), await map_concurrently(self._fetch, ranges), strict=True))

        def decode() -> pa.RecordBatch:
            rows = footer.rows(group)
            table = footer.decode(pieces, group, names) if names else pa.table({})
            columns = dict(zip(table.column_names, map(contiguous, table.columns), strict=True))
            arrays = evolve(columns, rows, self._written_fields, fields)
            layout = pa.schema([field.arrow for field in fields])
            batch = pa.RecordBatch.from_arrays(arrays, schema=layout) if arrays else counted(rows)
            return then(batch) if then else batch

        try:
            return await self._table.runtime.compute(decode, footer.decoded_size(group, names), bulk=bulk)
        except CorruptionError as error:
            raise self._damaged(error) from error

    def note_scan(self) -> bool:
        """Whether the file has been scanned before."""
        before = self._cache.get((self._id, "scanned"))
        self._cache.put((self._id, "scanned"), True, _ENTRY_OVERHEAD, spare=True)
        return bool(before)

    async def scan(
        self, opened: OpenFile, group: int, fields: Sequence[Field], then: Refine, *, keeps: bool
    ) -> pa.RecordBatch:
        """As `read`, but from the cache if that has the columns. With `keeps`, they stay there while there is room."""
        key, names = (self._id, group, self._schema.id), [field.name for field in fields]
        held: pa.RecordBatch = self._cache.get(key) or counted(0)
        held_names = set(held.schema.names)
        if missing := [field for field in fields if field.name not in held_names]:
            if not keeps:
                return await self.read(opened, group, fields, then)
            more = await self.read(opened, group, missing)
            held = pa.record_batch([*held.columns, *more.columns], pa.schema([*held.schema, *more.schema]))
            self._cache.put(key, held, held.get_total_buffer_size() + _ENTRY_OVERHEAD * held.num_columns, spare=True)
        rows = held.select(names) if names else counted(opened.footer.rows(group))
        return await self._table.runtime.compute(partial(then, rows), rows.get_total_buffer_size())

    async def key_index(self) -> KeyIndex:
        index: KeyIndex | None = self._cache.get((self._id, "keys"))
        if index is None:
            opened, keys = await self.open(), self._schema.key_fields
            groups = await map_concurrently(lambda group: self.read(opened, group, keys), opened.footer.groups, 4)
            columns = pa.Table.from_batches(groups).columns
            index = await self._table.runtime.compute(lambda: index_keys(SortedKeys(columns)), 8 * self.file.rows)
            self.remember(index=index)
        return index

    async def keys(self) -> SortedKeys:
        return (await self.key_index()).keys()

    async def take(self, positions: Indices, fields: Sequence[Field]) -> list[pa.RecordBatch]:
        """The rows at these rising positions."""
        opened = await self.open()
        return [await self.read(opened, group, fields, taking) for group, taking in _takings(opened.footer, positions)]

    async def row(self, position: int) -> pa.RecordBatch:
        """One row with all fields, through the cache."""
        opened = await self.open()
        group = bisect.bisect_right(opened.footer.starts, position) - 1
        return (await self._cached_group(opened, group)).slice(position - opened.footer.starts[group], 1)

    async def rows(self, positions: Indices) -> pa.RecordBatch:
        """Rows with all fields, through the cache, at rising positions.

        Scattered keys touch more row groups than any cache holds, so the rows that were asked for are kept as well.
        """
        key, compute = (self._id, "rows", self._schema.id), self._table.runtime.compute
        known, rows = self._cache.get(key) or (positions[:0], None)
        at = known.searchsorted(positions)
        missing = positions[known.take(at, mode="clip") != positions] if len(known) else positions
        if len(missing):
            parts = [*([] if rows is None else [rows]), *await self._through_groups(missing)]
            known = np.concatenate([known, missing])
            order = np.argsort(known, kind="stable")
            known, rows = known[order], await compute(lambda: concat(parts).take(order), 16 * len(known))
            at = known.searchsorted(positions)
            self._cache.discard(key)
            if len(known) <= _KEPT_ROWS_MAX:
                self._cache.put(key, (known, rows), known.nbytes + rows.get_total_buffer_size() + _ENTRY_OVERHEAD)
        return await compute(partial(pick, rows, at), 16 * len(positions))

    async def _through_groups(self, positions: Indices) -> list[pa.RecordBatch]:
        opened = await self.open()

        async def fetch(part: tuple[int, Refine]) -> pa.RecordBatch:
            group, taking = part
            rows = await self._cached_group(opened, group)
            return await self._table.runtime.compute(partial(taking, rows), 16 * len(positions))

        return await map_concurrently(fetch, _takings(opened.footer, positions), 2 * CORES)

    async def _cached_group(self, opened: OpenFile, group: int) -> pa.RecordBatch:
        key = (self._id, group, self._schema.id)
        rows: pa.RecordBatch | None = self._cache.get(key)
        if rows is None or rows.num_columns <= len(self._schema.fields):  # A scan keeps no system columns.
            fields = (*SYSTEM_FIELDS, *self._schema.fields)
            with await self._table.budget.scans.reserve(2 * self.decoded_size(opened.footer, group, fields)):
                rows = await self.read(opened, group, fields)
            self._cache.put(key, rows, rows.get_total_buffer_size() + _ENTRY_OVERHEAD)
        return rows

    @cached_property
    def _written_fields(self) -> dict[int, Field]:
        return {**self._written.by_id, **{field.id: field for field in SYSTEM_FIELDS}}

    def _names(self, fields: Collection[Field]) -> list[str]:
        return [self._written_fields[field.id].name for field in fields if field.id in self._written_fields]

    async def _fetch(self, span: Range) -> bytes:
        try:
            data = await self._table.storage.read(self.path, *span)
        except MissingFileError as error:
            raise LostFileError(str(error), self._bucket, self.file.name) from error
        if len(data) != span[1] - span[0]:
            raise self._damaged(f"it is shorter than the {self.file.size} bytes that its manifest records")
        return data

    def _damaged(self, cause: object) -> DamagedFileError:
        return DamagedFileError(f"{self._table.storage.url}/{self.path}: {cause}", self._bucket, self.file.name)


def _takings(footer: Footer, positions: Indices) -> list[tuple[int, Refine]]:
    """Each row group that holds some of the positions, and how to take those from it."""
    cuts = positions.searchsorted(footer.starts)
    return [
        (group, partial(pick, indices=positions[cuts[group] : cuts[group + 1]] - footer.starts[group]))
        for group in np.flatnonzero(cuts[1:] > cuts[:-1]).tolist()
    ]
