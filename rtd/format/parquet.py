"""Reading Parquet from byte ranges that someone else fetches.

Arrow does the decoding. This module tells the caller which bytes a read needs, and shows them to Arrow as a file.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.typing import NDArray

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.stats import Bounds
from rtd.format.thrift import I32, STRUCT, ThriftReader
from rtd.format.types import DataType, Stored
from rtd.format.words import contiguous, flags, integers, is_bytes

Range = tuple[int, int]
Pieces = Mapping[int, bytes]
"""Parts of a file, by the position where each starts."""

_CODED_ROWS_MIN = 1024
# So many rows of a large row group are decoded from their pages alone, which nearly halves the cost of a cold lookup.
_PAGED_ROWS_MAX = 8
_PAGED_GROUP_ROWS_MIN = 16 * 1024

# Fields of a page header, as parquet.thrift numbers them.
_STORED_BYTES = (3, I32)
_DATA_PAGE = (5, STRUCT)
_DICTIONARY_PAGE = (7, STRUCT)
_DATA_PAGE_V2 = (8, STRUCT)
_VALUE_COUNT = (1, I32)


def footer_size(tail: bytes) -> int:
    """How many of a file's last bytes its footer takes, as the last eight of them say."""
    if tail[-4:] != b"PAR1":
        raise CorruptionError("the file is cut short, or is not Parquet")
    return int.from_bytes(tail[-8:-4], "little") + 8


class Footer:
    """A file's row groups and top-level columns. It only ever remembers answers, so threads may share it.

    Where a method takes a `count`, it covers so many adjacent row groups, from `group` on.
    """

    def __init__(self, tail: bytes, file_size: int, *, is_trusted: bool = False) -> None:
        """Only bytes that never left this process are trusted. That saves a check as slow as writing a small file."""
        try:
            self._metadata = pq.read_metadata(pa.BufferReader(tail))
            self.schema: pa.Schema = self._metadata.schema.to_arrow_schema()
            if not is_trusted:
                _check_column_chunks(self._metadata, file_size)
        except (pa.ArrowException, OSError, UnicodeError) as error:
            raise CorruptionError(f"the Parquet footer is damaged: {error}") from error
        self.is_trusted = is_trusted
        self._file_size = file_size
        self._groups = [self._metadata.row_group(group) for group in range(self._metadata.num_row_groups)]
        self.groups = range(len(self._groups))
        self.starts: list[int] = [0, *itertools.accumulate(group.num_rows for group in self._groups)]
        """The position of each row group's first row, and last the number of rows."""
        # Parquet stores only leaves, so a nested column is a range of them.
        ends = [0, *itertools.accumulate(_leaf_count(field.type) for field in self.schema)]
        self._leaves = dict(zip(self.schema.names, itertools.starmap(range, itertools.pairwise(ends)), strict=True))
        self._physical_types = [self._metadata.schema.column(leaf).physical_type for leaf in range(ends[-1])]
        self._int96 = {leaf for leaf, physical in enumerate(self._physical_types) if physical == "INT96"}
        self._strings = {field.name for field in self.schema if is_bytes(field.type)}
        self._sizes: dict[tuple[int, str], int] = {}
        self._bounds: dict[tuple[int, str], tuple[DataType, Bounds]] = {}
        self.nbytes = 2048 + 1280 * ends[-1] * (len(self._groups) + 1)
        """Roughly what the parsed footer takes in memory."""

    def rows(self, group: int, count: int = 1) -> int:
        return self.starts[group + count] - self.starts[group]

    def decoded_size(self, group: int, names: Iterable[str]) -> int:
        """An estimate. A dictionary hides the true size, so each value counts for at least eight bytes."""
        return sum(self._sizes.get((group, name)) or self._column_size(group, name) for name in names)

    def _column_size(self, group: int, name: str) -> int:
        chunks = map(self._groups[group].column, self._leaves[name])
        size: int = sum(max(chunk.total_uncompressed_size, 8 * chunk.num_values) for chunk in chunks)
        self._sizes[group, name] = size
        return size

    def ranges(self, group: int, names: Iterable[str], gap: int, count: int = 1) -> list[Range]:
        """The bytes that hold these columns, joined where no more than `gap` bytes lie between."""
        ranges: list[Range] = []
        leaves = sorted(leaf for name in names for leaf in self._leaves[name])
        for start, end in (self._span(number, leaf) for number in range(group, group + count) for leaf in leaves):
            if ranges and 0 <= start - ranges[-1][1] <= gap:
                start = ranges.pop()[0]
            ranges.append((start, end))
        return ranges

    def _span(self, group: int, leaf: int) -> Range:
        chunk = self._groups[group].column(leaf)
        start = min(chunk.data_page_offset, chunk.dictionary_page_offset or chunk.data_page_offset)
        return start, start + chunk.total_compressed_size

    def bounds(self, group: int, name: str, kind: DataType) -> Bounds:
        """What Parquet's own statistics say. Those of floats take no account of NaN."""
        known = self._bounds.get((group, name))
        if known is None or known[0] is not kind:
            known = self._bounds[group, name] = kind, self._read_bounds(group, name, kind)
        return known[1]

    def _read_bounds(self, group: int, name: str, kind: DataType) -> Bounds:
        leaf = self._leaves[name][0]
        rows = self.rows(group)
        chunk = self._groups[group].column(leaf)
        # Arrow aborts the process if it is asked for the statistics of a chunk whose type is not its column's.
        is_usable = not kind.is_nested and chunk.physical_type == self._physical_types[leaf]
        statistics = chunk.statistics if is_usable else None
        if statistics is None:
            return Bounds(None, None, None, rows)
        nulls = statistics.null_count if statistics.has_null_count else None
        if not statistics.has_min_max or leaf in self._int96 or self.schema.field(name).type != kind.arrow:
            return Bounds(None, None, nulls, rows)
        return Bounds(_stored(statistics.min_raw, kind), _stored(statistics.max_raw, kind), nulls, rows)

    def decode(
        self, pieces: Pieces, group: int, names: Sequence[str], rows: pa.Array | None = None, count: int = 1
    ) -> dict[str, pa.Array]:
        """These columns of a row group. With `rows`, only the values at those rising indices."""
        try:
            columns: dict[str, pa.Array] = {}
            may_skip_pages = count == 1 and self.rows(group) >= _PAGED_GROUP_ROWS_MIN
            if may_skip_pages and rows is not None and len(rows) <= _PAGED_ROWS_MAX:
                paged = {name: self._decode_pages(pieces, group, name, integers(rows)) for name in names}
                columns = {name: column for name, column in paged.items() if column is not None}
            if rest := [name for name in names if name not in columns]:
                columns |= self._decode_chunks(pieces, group, rest, rows, count)
            return columns
        except (pa.ArrowException, OSError) as error:
            raise CorruptionError(f"row group {group} is damaged: {error}") from error

    def _decode_chunks(
        self, pieces: Pieces, group: int, names: Sequence[str], rows: pa.Array | None, count: int
    ) -> dict[str, pa.Array]:
        leaves = sorted(leaf for name in names for leaf in self._leaves[name])
        # A column of a few distinct strings is read as dictionary codes, and only the wanted rows are spelt out.
        coded = [self._leaves[name][0] for name in names if self._has_few_strings(group, name)]
        groups = list(range(group, group + count))
        table = self._reader(pieces, coded).read_row_groups(groups, leaves, use_threads=False)
        if old := [leaf for leaf in leaves if leaf in self._int96]:
            micros = self._reader(pieces, int96_unit="us").read_row_groups(groups, old, use_threads=False)
            table = _mend_overflow(table, micros)
        if table.num_rows != self.rows(group, count):
            raise CorruptionError(f"row group {group} has another number of rows than the footer says")
        return {name: _chosen(contiguous(table.column(name)), rows) for name in names}

    def _decode_pages(self, pieces: Pieces, group: int, name: str, rows: NDArray[np.intp]) -> pa.Array | None:
        """A few values of a flat column from just the pages that hold them, or `None` if that would not pay.

        Arrow cannot skip pages. But each page stands alone, so Arrow is shown a chunk that has the wanted ones first,
        and is stopped after them.
        """
        leaf = self._leaves[name][0]
        if pa.types.is_nested(self.schema.field(name).type) or leaf in self._int96:
            return None
        start, end = self._span(group, leaf)
        file = _SparseFile(pieces, self._file_size)
        file.seek(start)
        chunk = file.read(end - start)
        pages = _data_pages(chunk, self.rows(group))
        first_rows = [page.first_row for page in pages]
        places = [(bisect.bisect_right(first_rows, row) - 1, row) for row in rows.tolist()]
        wanted = dict.fromkeys(number for number, _ in places)
        if not pages or 2 * len(wanted) > len(pages):
            return None
        shifts = {}  # How far the rows of each wanted page move.
        count = 0
        for number in wanted:
            shifts[number] = count - pages[number].first_row
            count += pages[number].rows
        order = [*wanted, *(number for number in range(len(pages)) if number not in wanted)]
        shown = b"".join([chunk[: pages[0].span.start], *(chunk[pages[number].span] for number in order)])
        indices = [row + shifts[number] for number, row in places]
        batches = self._reader({start: shown}).iter_batches(indices[-1] + 1, [group], [leaf], use_threads=False)
        batch = next(batches, None)
        return batch.column(0).take(indices) if batch is not None and len(batch) > indices[-1] else None

    def _has_few_strings(self, group: int, name: str) -> bool:
        if name not in self._strings or self.rows(group) < _CODED_ROWS_MIN:
            return False
        chunk = self._groups[group].column(self._leaves[name][0])
        return bool(chunk.has_dictionary_page and chunk.total_uncompressed_size < 2 * chunk.num_values)

    def _reader(self, pieces: Pieces, coded: Sequence[int] = (), int96_unit: str = "ns") -> pq.ParquetReader:
        reader = pq.ParquetReader()
        reader.open(
            _SparseFile(pieces, self._file_size),
            metadata=self._metadata,
            read_dictionary=coded,
            pre_buffer=False,
            coerce_int96_timestamp_unit=int96_unit,
            page_checksum_verification=True,
        )
        return reader


class _Page(NamedTuple):
    span: slice
    """Its bytes in the column chunk, header included."""
    first_row: int
    rows: int


def _data_pages(chunk: memoryview, rows: int) -> list[_Page]:
    """The pages of a flat column, after its dictionary. There are none if the chunk is in any way unusual."""
    reader = ThriftReader(chunk, 0)
    pages: list[_Page] = []
    first_row = 0
    try:
        while (start := reader.position) < len(chunk):
            header = reader.struct()
            if header[_STORED_BYTES] < 0:
                return []
            reader.position += header[_STORED_BYTES]
            if start or _DICTIONARY_PAGE not in header:
                count = (header.get(_DATA_PAGE_V2) or header[_DATA_PAGE])[_VALUE_COUNT]
                pages.append(_Page(slice(start, reader.position), first_row, count))
                first_row += count
    except (LookupError, ValueError):  # Arrow then reads the whole chunk, and says what is wrong with it.
        return []
    is_whole = reader.position == len(chunk) and first_row == rows
    return pages if is_whole and all(page.rows > 0 for page in pages) else []


def _chosen(column: pa.Array, rows: pa.Array | None) -> pa.Array:
    if rows is not None:
        column = column.take(rows)
    return column.dictionary_decode() if isinstance(column, pa.DictionaryArray) else column


def _check_column_chunks(metadata: pq.FileMetaData, file_size: int) -> None:
    """Asking Arrow about a malformed column chunk aborts the process, whereas planning a read of it raises.

    So plan a read of all of them, and let it fail for want of bytes.
    """
    reader = pq.ParquetReader()
    file = _SparseFile({0: b""}, file_size)
    reader.open(file, metadata=metadata, pre_buffer=True)
    try:
        reader.read_all(use_threads=False)
    except (pa.ArrowException, OSError):
        if not file.was_read:
            raise


def _mend_overflow(nanos: pa.Table, micros: pa.Table) -> pa.Table:
    """INT96 wraps silently outside the years 1678 to 2261 when read as nanoseconds. Use microseconds there."""
    for name, column in zip(micros.column_names, micros.columns, strict=True):
        if not pa.types.is_timestamp(column.type):
            continue
        coarse = column.cast(pa.int64()).fill_null(0).to_numpy()
        fine = nanos[name].cast(pa.int64()).fill_null(0).to_numpy()
        exact = coarse * 1000 == fine
        # Before 1970 Java writes a negative time of day, which Arrow gets right only in nanoseconds.
        java_negative = ~exact & (coarse > 0) & (coarse < 2**64 // 1000)
        far = (np.abs(coarse) >= 2**63 // 1000) & ~java_negative
        if far.any():
            if not np.where(far, exact, fine % 1000 == 0).all():
                raise UnsupportedError(f"column {name!r} has both nanoseconds and years outside 1678 to 2261")
            mended = pa.array(np.where(far, coarse, fine // 1000), column.type, mask=flags(column.is_null()))
            nanos = nanos.set_column(nanos.schema.get_field_index(name), name, mended)
    return nanos


def _stored(raw: bool | int | float | bytes, kind: DataType) -> Stored:
    if kind.root == "DECIMAL":
        unscaled = int.from_bytes(raw, "big", signed=True) if isinstance(raw, bytes) else raw
        return Decimal(f"{unscaled}E-{kind.scale}")
    if isinstance(raw, bytes) and kind.arrow == pa.string():
        text = raw.decode(errors="replace")
        return text if text.encode() == raw else None  # Some writers cut a bound inside a character.
    return None if isinstance(raw, float) and math.isnan(raw) else raw


def _leaf_count(kind: pa.DataType) -> int:
    return sum(_leaf_count(kind.field(index).type) for index in range(kind.num_fields)) or 1


class _SparseFile:
    """As much of a file object as Arrow needs, over the pieces that were fetched. One read of one thread uses it."""

    closed = False
    was_read = False

    def __init__(self, pieces: Pieces, size: int) -> None:
        self._pieces = pieces
        self._starts = sorted(pieces)
        self._size = size
        self._position = 0

    def seek(self, position: int, whence: int = 0) -> int:
        self._position = position + (0, self._position, self._size)[whence]
        return self._position

    def tell(self) -> int:
        return self._position

    def read(self, size: int) -> memoryview:
        self.was_read = True
        start = self._starts[bisect.bisect_right(self._starts, self._position) - 1]
        data = memoryview(self._pieces[start])[self._position - start :][:size]
        self._position += len(data)
        return data

    def close(self) -> None:
        self.closed = True
