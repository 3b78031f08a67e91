"""Reading one data file through the backend, in the terms of any schema."""

from collections.abc import Callable, Collection, Sequence
from functools import cached_property, partial
from itertools import product
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from rtd.errors import CorruptionError, UnsupportedError
from rtd.filters import Predicate
from rtd.format.binary_row import decode_row
from rtd.format.buckets import BucketId
from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.kinds import VALUE_KIND
from rtd.format.manifests import DataFile
from rtd.format.parquet import Footer, Range, footer_size
from rtd.format.schema import TableSchema
from rtd.format.stats import Bounds
from rtd.format.types import FLOATS, Field, stored_type
from rtd.format.words import Words, as_arrow, integers
from rtd.lake.file_cache import Kind
from rtd.lake.files import TableFiles
from rtd.lake.storage import MissingFileError
from rtd.rows.batches import counted
from rtd.rows.evolution import evolve
from rtd.rows.keys import Key, KeyHashes, KeyIndex
from rtd.rows.merging import INCLUDES_OLDER
from rtd.rows.order import Indices
from rtd.tasks import map_concurrently
from rtd.units import KIB

_WHOLE_FILE_BYTES = 256 * KIB
_TAIL_BYTES = 64 * KIB
_GAP_BYTES = 256 * KIB  # Reading this much in vain is cheaper than another request.
_COLUMN_OVERHEAD = 1024
_BLOCK_GROUPS = 4


class DamagedFileError(CorruptionError):
    """A data file or a file of deletion vectors cannot be read. Only work that needs that file has to fail."""

    def __init__(self, message: str, bucket: BucketId, file_name: str) -> None:
        super().__init__(message)
        self.bucket = bucket
        self.file_name = file_name


class LostFileError(DamagedFileError, MissingFileError):
    """The file is not there at all. That is no damage if its snapshot has expired meanwhile."""


class OpenFile(NamedTuple):
    """What a reader holds of a file before it reads any rows."""

    footer: Footer
    content: bytes | None
    """A small file is fetched whole, in one request."""

    @classmethod
    def of(cls, data: bytes | memoryview, size: int, *, is_trusted: bool = False) -> "OpenFile":
        """`data` is the end of a file of `size` bytes. It holds all of the footer, and all of a small file."""
        tail = bytes(data[-footer_size(bytes(data[-8:])) :])
        return cls(Footer(tail, size, is_trusted=is_trusted), bytes(data) if size <= _WHOLE_FILE_BYTES else None)

    def block_of(self, group: int) -> range:
        """The row groups whose columns the cache may hold in one piece with this one's."""
        first = group - group % _BLOCK_GROUPS
        return self.footer.groups[first : first + _BLOCK_GROUPS]


class Selection(NamedTuple):
    """Which rows of a row group are wanted."""

    fields: Sequence[Field]
    """The columns that decide it. They are decoded first, and the others only if some row is left."""
    choose: Callable[[pa.RecordBatch], Indices]
    """Given those columns, in a worker thread, it returns rising indices."""

    @classmethod
    def at(cls, indices: Indices) -> "Selection":
        """Just the rows at these rising indices."""
        return cls((), lambda _: indices)


class CachedRows(NamedTuple):
    """A whole row group, decoded for lookups."""

    rows: pa.RecordBatch
    row_bytes_max: int


class KeptRows(NamedTuple):
    """The rows of a file that lookups have asked for, in order of position."""

    positions: Indices
    rows: pa.RecordBatch


def _batch_bytes(rows: pa.RecordBatch) -> int:
    return int(rows.get_total_buffer_size() + _COLUMN_OVERHEAD * rows.num_columns)


# These are all that the cache may hold of a data file. `forget` shows by which parts each kind is kept.
FOOTER: Kind[OpenFile] = Kind("footer", lambda opened: opened.footer.nbytes + len(opened.content or b""))
INDEX: Kind[KeyIndex] = Kind("index of all keys", lambda index: index.nbytes)
HASHES: Kind[KeyHashes] = Kind("hashes of all keys", lambda hashes: hashes.nbytes)
FINGERPRINTS: Kind[Words] = Kind("fingerprints of all keys", lambda words: words.nbytes)
GROUP_INDEX: Kind[KeyIndex] = Kind("index of a row group's keys", lambda index: index.nbytes)
GROUP_ROWS: Kind[CachedRows] = Kind("row group for lookups", lambda cached: _batch_bytes(cached.rows))
KEPT_ROWS: Kind[KeptRows] = Kind("rows looked up", lambda kept: kept.positions.nbytes + _batch_bytes(kept.rows))
_COLUMN: Kind[pa.Array] = Kind("column of some row groups for scans", lambda column: column.get_total_buffer_size())
_WAS_SCANNED: Kind[bool] = Kind("mark of a scan", lambda _: 0)
_WHOLE_FILE_KINDS: tuple[Kind[Any], ...] = (FOOTER, INDEX, HASHES, FINGERPRINTS, _WAS_SCANNED)


class FileReader:
    """One data file, in the terms of `schema`. It changes nothing but the cache, so tasks may share it.

    `written` is the schema that the file was written under. Every row is decoded by `read`: `scan` puts the cache in
    front of it, and `take` calls it for each row group that holds some given positions. Data files never change, so
    what it gives may be cached under the file's name.
    """

    def __init__(self, table: TableFiles, schema: TableSchema, bucket: BucketId, file: DataFile) -> None:
        self.file = file
        self.name = file.name
        self.level = file.level
        self.table = table
        self.schema = schema
        self.bucket = bucket
        self.written = table.schema_of(file)
        self._cache = table.cache
        self._group_key_ranges: list[tuple[Key, Key]] | None = None

    @cached_property
    def path(self) -> str:
        if self.file.external_path or not self.name.endswith(".parquet"):
            option = "data-file.external-paths" if self.file.external_path else "file.format"
            raise UnsupportedError(
                f"{self.name} is not a Parquet file inside the folder of {self.table.name}, "
                f"because of the option {option} that it was written under"
            )
        return self.table.data_path(self.bucket, self.name)

    @cached_property
    def key_range(self) -> tuple[Key, Key]:
        """The file's lowest and highest key, as its manifest gives them."""
        types = [field.type for field in self.schema.key_fields]
        try:
            return decode_row(self.file.min_key, types), decode_row(self.file.max_key, types)
        except CorruptionError as error:
            raise self._bad_entry(error) from error

    def may_match(self, predicate: Predicate | None) -> bool:
        """Whether the manifest's statistics allow that some row passes the predicate."""
        return predicate is None or predicate.may_match({name: self.bounds(name) for name in predicate.columns})

    def bounds(self, name: str) -> Bounds:
        """What the manifest says about a column. A column that was added later is all null in this file."""
        file = self.file
        field = self.schema.by_name[name]
        old = self.written.by_id.get(field.id)
        if old is None:
            return Bounds(None, None, file.rows, file.rows)
        if old.name in self.written.key_names:
            stats = file.key_stats
            covered = self.written.key_names
        else:
            stats = file.value_stats
            covered = tuple(self.written.by_name) if file.value_stats_columns is None else file.value_stats_columns
        if old.type != field.type or old.name not in covered:
            return Bounds(None, None, None, file.rows)
        try:
            return stats.bounds(covered.index(old.name), old.type, file.rows)
        except CorruptionError as error:
            raise self._bad_entry(error) from error

    def group_may_match(self, footer: Footer, group: int, predicate: Predicate | None) -> bool:
        """As `may_match`, for one row group and by the footer's statistics."""
        if predicate is None or len(footer.groups) == 1:
            return True
        bounds = {}
        for field in map(self.schema.field, predicate.columns):
            old = self.written.by_id.get(field.id)
            may_hide_nan = field.type.root in FLOATS and self.bounds(field.name).high is None
            if old and old.type == field.type and not may_hide_nan:
                bounds[field.name] = footer.bounds(group, old.name, old.type)
        return predicate.may_match(bounds)

    @cached_property
    def has_integer_key(self) -> bool:
        first, *others = self.schema.key_fields
        return not others and bool(pa.types.is_integer(stored_type(first.type.arrow)))

    def group_key_ranges(self, footer: Footer) -> list[tuple[Key, Key]]:
        """For each row group, two keys between which all of its own lie."""
        if self._group_key_ranges is None:
            self._group_key_ranges = [self._group_key_range(footer, group) for group in footer.groups]
        return self._group_key_ranges

    def _group_key_range(self, footer: Footer, group: int) -> tuple[Key, Key]:
        fields = [self.written.by_id[field.id] for field in self.schema.key_fields]
        if len(footer.groups) == 1 or any(field.type.root in FLOATS for field in fields):
            return self.key_range
        bounds = [footer.bounds(group, field.name, field.type) for field in fields]
        low = tuple(column.low for column in bounds)
        high = tuple(column.high for column in bounds)
        return self.key_range if None in low or None in high else (low, high)

    async def open(self) -> OpenFile:
        size = min(self.file.size, _WHOLE_FILE_BYTES)
        return await self._cache.get_or_load(FOOTER, self.name, self._read_footer, size=size, waits=False)

    async def _read_footer(self) -> OpenFile:
        size = self.file.size
        data = await self._fetch((0 if size <= _WHOLE_FILE_BYTES else size - _TAIL_BYTES, size))
        try:
            if len(data) < (needed := footer_size(data)) <= size:
                data = await self._fetch((size - needed, size))
            opened = OpenFile.of(data, size)
            if missing := {field.name for field in stored_fields(self.written)}.difference(opened.footer.schema.names):
                raise CorruptionError(f"it lacks the column {min(missing)!r}")
            if opened.footer.starts[-1] != self.file.rows:
                raise CorruptionError(f"it has {opened.footer.starts[-1]} rows, and its manifest says {self.file.rows}")
        except DamagedFileError:
            raise
        except CorruptionError as error:
            raise self._damaged(error) from error
        return opened

    def forget(self) -> None:
        """Give up the cache of a file that is no longer live."""
        opened = self._cache.get(FOOTER, self.name)
        groups = opened.footer.groups if opened else range(0)
        spans = {*(groups[group : group + 1] for group in groups), *(map(opened.block_of, groups) if opened else ())}
        for field, span in product(self.schema.fields, spans):
            self._cache.discard(_COLUMN, self.name, (self.schema.id, field.id, span))
        for group in groups:
            self._cache.discard(GROUP_INDEX, self.name, group)
            for with_system in (False, True):
                self._cache.discard(GROUP_ROWS, self.name, (self.schema.id, with_system, group))
        for with_system in (False, True):
            self._cache.discard(KEPT_ROWS, self.name, (self.schema.id, with_system))
        for kind in _WHOLE_FILE_KINDS:
            self._cache.discard(kind, self.name)

    def decoded_size(self, footer: Footer, group: int, fields: Sequence[Field]) -> int:
        return footer.decoded_size(group, self._names(fields))

    async def read(
        self,
        opened: OpenFile,
        group: int,
        fields: Sequence[Field],
        selection: Selection | None = None,
        *,
        count: int = 1,
        bulk: bool = False,
    ) -> pa.RecordBatch:
        """These fields of one row group, or of `count` adjacent ones, from storage."""
        footer = opened.footer
        names = self._names(_needed(fields, selection))
        total = footer.rows(group, count)
        if opened.content:
            pieces = {0: opened.content}
        else:
            ranges = footer.ranges(group, names, _GAP_BYTES, count)
            pieces = dict(zip((start for start, _ in ranges), await map_concurrently(self._fetch, ranges), strict=True))

        def decode(wanted: Sequence[Field], rows: pa.Array | None) -> list[pa.Array]:
            stored = self._names(wanted)
            columns = footer.decode(pieces, group, stored, rows, count) if stored else {}
            if self.level and VALUE_KIND in columns and self.schema.options.repeats_older_levels:
                columns = {**columns, VALUE_KIND: as_arrow(integers(columns[VALUE_KIND]) | INCLUDES_OLDER)}
            return evolve(columns, total if rows is None else len(rows), self._written_fields, wanted)

        work = partial(_selected, decode, total, fields, selection)
        try:
            return await self.table.runtime.compute(work, count * footer.decoded_size(group, names), bulk=bulk)
        except CorruptionError as error:
            raise self._damaged(error) from error

    def note_scan(self) -> bool:
        """Note that the file is being scanned, and return whether it has been before."""
        before = self._cache.get(_WAS_SCANNED, self.name)
        self._cache.put(_WAS_SCANNED, self.name, True, spare=True)
        return bool(before)

    async def scan(
        self,
        opened: OpenFile,
        group: int,
        fields: Sequence[Field],
        selection: Selection | None,
        *,
        count: int,
        keeps: bool,
    ) -> pa.RecordBatch:
        """As `read`, but from the cache if that has the columns. With `keeps`, they stay there while there is room.

        The groups must be a single one or a whole block.
        """
        groups = range(group, group + count)
        needed = _needed(fields, selection)
        columns = {field.id: self._cached_column(opened, groups, field) for field in needed}
        if missing := [field for field in needed if columns[field.id] is None]:
            if not keeps:
                return await self.read(opened, group, fields, selection, count=count)
            more = await self.read(opened, group, missing, count=count)
            for field, column in zip(missing, more.columns, strict=True):
                columns[field.id] = column
                self._cache.put(_COLUMN, self.name, column, (self.schema.id, field.id, groups), spare=True)

        def take(wanted: Sequence[Field], rows: pa.Array | None) -> list[pa.Array]:
            chosen: list[pa.Array] = [columns[field.id] for field in wanted]
            return chosen if rows is None else [column.take(rows) for column in chosen]

        size = sum(column.get_total_buffer_size() for column in take([*needed], None)) if selection else 0
        work = partial(_selected, take, opened.footer.rows(group, count), fields, selection)
        return await self.table.runtime.compute(work, size)

    def _cached_column(self, opened: OpenFile, groups: range, field: Field) -> pa.Array | None:
        """A scan of few columns goes by blocks, and one of many by single groups. Each finds what the other left."""
        column_id = (self.schema.id, field.id)
        block = opened.block_of(groups.start)
        if (column := self._cache.get(_COLUMN, self.name, (*column_id, block))) is not None:
            first, start, end = (opened.footer.starts[group] for group in (block.start, groups.start, groups.stop))
            return column if groups == block else column[start - first : end - first]
        parts = [(*column_id, range(group, group + 1)) for group in groups]
        pieces = [self._cache.get(_COLUMN, self.name, part) for part in parts]
        if any(piece is None for piece in pieces):
            return None
        if len(pieces) == 1:
            return pieces[0]
        for part in parts:
            self._cache.discard(_COLUMN, self.name, part)
        column = pa.concat_arrays(pieces)
        self._cache.put(_COLUMN, self.name, column, (*column_id, block), spare=True)
        return column

    async def take(self, positions: Indices, fields: Sequence[Field]) -> list[pa.RecordBatch]:
        """The rows at these rising positions, from storage."""
        opened = await self.open()
        groups = by_group(opened, positions)
        return [await self.read(opened, group, fields, Selection.at(indices)) for group, indices in groups.items()]

    @cached_property
    def _written_fields(self) -> dict[int, Field]:
        return {**self.written.by_id, **{field.id: field for field in SYSTEM_FIELDS}}

    def _names(self, fields: Collection[Field]) -> list[str]:
        """What the file calls those of the fields that it has."""
        return [self._written_fields[field.id].name for field in fields if field.id in self._written_fields]

    async def _fetch(self, span: Range) -> bytes:
        try:
            data = await self.table.storage.read(self.path, *span)
        except MissingFileError as error:
            raise LostFileError(str(error), self.bucket, self.name) from error
        if len(data) != span[1] - span[0]:
            raise self._damaged(f"it is shorter than the {self.file.size} bytes that its manifest records")
        return data

    def _bad_entry(self, cause: CorruptionError) -> CorruptionError:
        """The data file itself may be sound, so this is no `DamagedFileError`, which would let a repair discard it."""
        return CorruptionError(f"{self.table.storage.url}/{self.path}: its entry in the manifest is damaged: {cause}")

    def _damaged(self, cause: object) -> DamagedFileError:
        return DamagedFileError(f"{self.table.storage.url}/{self.path}: {cause}", self.bucket, self.name)


def stored_fields(schema: TableSchema) -> Sequence[Field]:
    """The columns that every data file of this schema must have."""
    return (*SYSTEM_FIELDS, *schema.fields) if schema.key_names else schema.fields


def by_group(opened: OpenFile, positions: Indices) -> dict[int, Indices]:
    """Each row group that holds some of these rising positions, and their indices in it."""
    starts = opened.footer.starts
    cuts = positions.searchsorted(starts)
    return {
        group: positions[cuts[group] : cuts[group + 1]] - starts[group]
        for group in np.flatnonzero(cuts[1:] > cuts[:-1]).tolist()
    }


def _needed(fields: Sequence[Field], selection: Selection | None) -> Collection[Field]:
    return {field.id: field for field in (*fields, *selection.fields)}.values() if selection else fields


def _selected(
    columns_of: Callable[[Sequence[Field], pa.Array | None], list[pa.Array]],
    count: int,
    fields: Sequence[Field],
    selection: Selection | None,
) -> pa.RecordBatch:
    """The wanted rows among `count`. `columns_of` gives some fields, whole or at the given indices."""
    if selection is None:
        return _batch(fields, columns_of(fields, None), count)
    deciding = columns_of(selection.fields, None)
    indices = selection.choose(_batch(selection.fields, deciding, count))
    if not len(indices):
        return _batch(fields, [pa.array([], field.type.arrow) for field in fields], 0)
    rows = None if len(indices) == count else as_arrow(indices)
    wanted = {field.id for field in fields}
    columns = {
        field.id: column if rows is None else column.take(rows)
        for field, column in zip(selection.fields, deciding, strict=True)
        if field.id in wanted
    }
    rest = [field for field in fields if field.id not in columns]
    columns |= zip([field.id for field in rest], columns_of(rest, rows), strict=True)
    return _batch(fields, [columns[field.id] for field in fields], len(indices))


def _batch(fields: Sequence[Field], columns: Sequence[pa.Array], count: int) -> pa.RecordBatch:
    if not fields:
        return counted(count)
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema([field.arrow for field in fields]))
