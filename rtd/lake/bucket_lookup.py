"""The rows of given keys in one bucket's files.

`cached_lookup` answers a few keys from the cache alone, without awaiting anything. If it cannot, the caller takes the
long way, which fills the cache: `BucketLookup.locate` finds the position of every version of the keys, and `rows` then
reads and merges those versions.
"""

import bisect
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self

import anyio
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.buckets import BucketId
from rtd.format.kinds import VALUE_KIND
from rtd.format.words import is_bytes
from rtd.lake.bucket_reader import BucketReader, live, sides
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import (
    FOOTER,
    GROUP_ROWS,
    KEPT_ROWS,
    CachedRows,
    DamagedFileError,
    FileReader,
    KeptRows,
    Selection,
    by_group,
    stored_fields,
)
from rtd.lake.files import TableFiles
from rtd.lake.key_search import UNKNOWN, cached_positions, find_keys
from rtd.lake.version import Bucket
from rtd.rows.batches import concat, pick, size_of
from rtd.rows.keys import Key, SortedKeys, index_keys
from rtd.rows.merging import MergeEngine
from rtd.rows.order import Indices
from rtd.tasks import map_concurrently
from rtd.units import MIB

_ONE_BY_ONE_S = 0.03
_KEPT_BYTES_MAX = MIB
_SMALL_GROUP_BYTES = 2 * MIB


class NotCachedError(Exception):
    """The answer needs I/O. It never reaches a user: the caller goes the long way, which fills the cache."""


class TooWideError(Exception):
    """The rows take more memory than the caller allowed. It never reaches a user: the caller asks for fewer."""


class _Hits(NamedTuple):
    file: FileReader
    rows: Indices
    """Which of the keys the file has alive."""
    positions: Indices

    def within(self, part: slice) -> "_Hits":
        start, end = self.rows.searchsorted([part.start, part.stop])
        return _Hits(self.file, self.rows[start:end], self.positions[start:end])


def cached_lookup(
    table: TableFiles, engine: MergeEngine, bucket: BucketId, files: Bucket, keys: Sequence[Key]
) -> tuple[list[pa.RecordBatch], int]:
    """Slices of the cache with the live rows of a few distinct keys, and about their size.

    It goes from the newest file to the oldest, and stops at each key's first hit. Raises `NotCachedError` if that needs
    I/O or a merge.
    """
    if not keys:
        return [], 0
    dead = DeadRows.cached(table, bucket, files)
    if dead is None:
        raise NotCachedError
    found: list[pa.RecordBatch] = []
    size = 0
    left = dict.fromkeys(keys)
    undecided: set[Key] = set()
    readers = sides(table, engine.schema, bucket, files)
    for number, file in enumerate(readers.files):
        low, high = file.key_range
        sought = [key for key in left if low <= key <= high]
        in_overlay = number < len(readers.overlay)
        positions = []
        for key, position in zip(sought, cached_positions(file, sought) if sought else (), strict=True):
            if position == UNKNOWN:
                if in_overlay:
                    raise NotCachedError
                undecided.add(key)  # The base has a key alive only once, so a later hit settles it.
            elif position is not None and not dead.has(file.name, position):
                positions.append(position)
                del left[key]
        if not positions:
            continue
        if in_overlay and not engine.newest_wins:
            raise NotCachedError
        with_system = in_overlay or not engine.newest_wins
        rows, rows_size = _cached_rows(file, positions, with_system=with_system)
        if with_system:
            names = engine.schema.arrow.names
            rows = [row.select(names) for row in rows if not row.column(VALUE_KIND)[0].as_py() & 1]
        found += rows
        size += rows_size
        if not left:
            break
    if not undecided.isdisjoint(left):
        raise NotCachedError
    return found, size


class BucketLookup:
    """Where the versions of some keys lie in one bucket.

    Only `locate` changes it. That searches from newer sources to older ones, and skips a file once each key in its
    range is *settled*, which means that no other file can matter to it. Afterwards `rows` reads any part of the keys,
    as often as it is asked.
    """

    def __init__(
        self, table: TableFiles, reader: BucketReader, keys: SortedKeys, memory: Sequence[pa.RecordBatch]
    ) -> None:
        self._compute = table.runtime.compute
        self._reader = reader
        self._keys = keys
        self._memory = [(run, SortedKeys.of(run, reader.schema.key_names)) for run in memory]
        self._is_settled = np.zeros(len(keys), np.bool_)
        self._hits: list[_Hits] = []

    @classmethod
    async def locate(
        cls, table: TableFiles, reader: BucketReader, keys: SortedKeys, memory: Sequence[pa.RecordBatch]
    ) -> Self:
        """`memory` has the sorted runs of the keys' uncommitted versions."""
        lookup = cls(table, reader, keys, memory)
        if reader.engine.newest_wins:
            await lookup._settle_by_memory()
        in_overlay = await lookup._search_overlay()
        lookup._hits = [*await lookup._search_base(), *in_overlay]
        return lookup

    async def rows(self, part: slice, bytes_max: int | None) -> pa.RecordBatch | None:
        """The live rows of a part of the keys. Raises `TooWideError` once their versions have passed `bytes_max`."""
        engine = self._reader.engine
        size = 0

        def count_bytes(more: int) -> None:
            nonlocal size
            size += more
            if bytes_max is not None and size > bytes_max:
                raise TooWideError

        def needs_merge(hits: _Hits) -> bool:
            return not engine.newest_wins or hits.file in self._reader.overlay

        async def read(hits: _Hits) -> pa.RecordBatch:
            return await _read_rows(hits.file, hits.positions, count_bytes, with_system=needs_merge(hits))

        memory = []
        for run, keys in self._memory:
            within = keys.between(self._keys[part.start], self._keys[part.stop - 1])
            if within.start < within.stop:
                memory.append(run[within])
                count_bytes(size_of(memory[-1]))
        narrowed = [hits.within(part) for hits in self._hits]
        chosen = [hits for hits in narrowed if len(hits.rows)]
        batches = list(zip(chosen, await map_concurrently(read, chosen), strict=True))
        final = [rows for hits, rows in batches if not needs_merge(hits)]
        versions = [*(rows for hits, rows in batches if needs_merge(hits)), *memory]

        def finish() -> pa.RecordBatch:
            if versions:
                final.append(live(engine.merge(concat(versions))).select(engine.schema.arrow.names))
            return concat(final)

        return await self._compute(finish, size) if final or versions else None

    async def _settle_by_memory(self) -> None:
        def common_keys(newer: SortedKeys) -> Indices:
            return index_keys(newer, lazily=True).find(self._keys, slice(0, len(self._keys)))[0]

        for _, newer in self._memory:
            self._is_settled[await self._compute(partial(common_keys, newer), 8 * len(self._keys))] = True

    async def _search_overlay(self) -> list[_Hits]:
        """The hits, oldest first. Only a merge can tell which of these versions wins, so every file is searched."""
        files = [file for file in reversed(self._reader.overlay) if self._may_matter(file)]
        found = [hits for hits in await map_concurrently(self._in_file, files) if hits]
        for hits in found if self._reader.engine.newest_wins else ():
            self._is_settled[hits.rows] = True
        return found

    async def _search_base(self) -> list[_Hits]:
        """The base has each key alive at most once. So the fullest files come first, and the rest may not be needed."""
        found: list[_Hits] = []
        damaged: list[tuple[FileReader, DamagedFileError]] = []

        async def search(file: FileReader) -> None:
            try:
                hits = await self._in_file(file) if self._may_matter(file) else None
            except DamagedFileError as error:
                damaged.append((file, error))
                return
            if hits:
                found.append(hits)
                self._is_settled[hits.rows] = True

        files = [file for file in self._reader.base if self._may_matter(file)]
        files.sort(key=lambda file: self._reader.dead.count(file.name) - file.file.rows)
        # For a single key the files are searched one by one, unless storage proves slow.
        deadline = anyio.current_time() + _ONE_BY_ONE_S
        while len(self._keys) == 1 and files and anyio.current_time() < deadline:
            await search(files.pop(0))
        await map_concurrently(search, files)
        # A damaged file fails the lookup only if the sound files have left one of its keys unsettled.
        for file, error in damaged:
            if self._may_matter(file):
                raise error
        return found

    def _may_matter(self, file: FileReader) -> bool:
        return not self._is_settled[self._keys.between(*file.key_range)].all()

    async def _in_file(self, file: FileReader) -> _Hits | None:
        rows, positions = await find_keys(file, self._keys, bulk=False)
        is_open = ~self._is_settled[rows]
        without_dead = partial(self._reader.dead.alive, file.name, positions[is_open])
        alive = await self._compute(without_dead, 8 * len(self._keys))
        return _Hits(file, rows[positions.searchsorted(alive)], alive) if len(alive) else None


def _cached_rows(file: FileReader, positions: Sequence[int], *, with_system: bool) -> tuple[list[pa.RecordBatch], int]:
    """A slice of the cache for each of a few positions, and about their size. Raises `NotCachedError`."""
    cache = file.table.cache
    opened = cache.get(FOOTER, file.name)
    if opened is None:
        raise NotCachedError
    starts = opened.footer.starts
    groups: dict[int, CachedRows | None] = {}
    rows = []
    size = 0
    for position in positions:
        group = bisect.bisect_right(starts, position) - 1
        if group not in groups:
            groups[group] = cache.get(GROUP_ROWS, file.name, (file.schema.id, with_system, group))
        if cached := groups[group]:
            rows.append(cached.rows.slice(position - starts[group], 1))
            size += cached.row_bytes_max
            continue
        kept = cache.get(KEPT_ROWS, file.name, (file.schema.id, with_system))
        at = int(kept.positions.searchsorted(position)) if kept else 0
        if kept is None or at == len(kept.positions) or kept.positions[at] != position:
            raise NotCachedError
        rows.append(kept.rows.slice(at, 1))
        size += kept.rows.get_total_buffer_size() // len(kept.positions)
    return rows, size


async def _read_rows(
    file: FileReader, positions: Indices, count_bytes: Callable[[int], None], *, with_system: bool
) -> pa.RecordBatch:
    """The rows at rising positions. `count_bytes` is told their size as they come in, and may raise to end the read.

    Scattered keys touch more row groups than any cache holds, so the rows that were asked for are kept as well.
    """
    cache = file.table.cache
    compute = file.table.runtime.compute
    part = (file.schema.id, with_system)
    kept = cache.get(KEPT_ROWS, file.name, part)
    known = kept.positions if kept else positions[:0]
    missing = positions[known.take(known.searchsorted(positions), mode="clip") != positions] if kept else positions
    if kept is None or len(missing):
        parts = [
            *([kept.rows] if kept else []),
            *await _read_from_groups(file, missing, known, count_bytes, with_system),
        ]
        known = np.concatenate([known, missing])
        order = np.argsort(known, kind="stable")
        size = sum(map(size_of, parts))
        kept = KeptRows(known[order], await compute(lambda: pick(concat(parts), order), size))
        cache.discard(KEPT_ROWS, file.name, part)
        if size <= _KEPT_BYTES_MAX:
            cache.put(KEPT_ROWS, file.name, kept, part)
    size = kept.rows.get_total_buffer_size() * len(positions) // len(kept.positions)
    count_bytes(size * (len(positions) - len(missing)) // len(positions))
    return await compute(partial(pick, kept.rows, kept.positions.searchsorted(positions)), size)


async def _read_from_groups(
    file: FileReader, positions: Indices, earlier: Indices, count_bytes: Callable[[int], None], with_system: bool
) -> list[pa.RecordBatch]:
    """The rows at rising positions, one batch for each row group.

    The first row that is wanted from a large group is decoded alone. With the second, the whole group is decoded and
    cached. `earlier` are the positions that were wanted before.
    """
    cache = file.table.cache
    compute = file.table.runtime.compute
    opened = await file.open()
    groups = by_group(opened, positions)
    fields = stored_fields(file.schema) if with_system else file.schema.fields

    async def load(group: int) -> CachedRows:
        rows = await file.read(opened, group, fields)
        return CachedRows(rows, await compute(partial(_row_bytes_max, rows), rows.num_rows // 4))

    async def take(group: int, indices: Indices) -> pa.RecordBatch:
        part = (file.schema.id, with_system, group)
        cached = cache.get(GROUP_ROWS, file.name, part)
        if cached is None:
            size = 2 * file.decoded_size(opened.footer, group, fields)
            first, end = earlier.searchsorted(opened.footer.starts[group : group + 2])
            if len(indices) == 1 and first == end and size > _SMALL_GROUP_BYTES:
                with await file.table.budget.loads.reserve(size, file.table.storage.stall):
                    return await file.read(opened, group, fields, Selection.at(indices))
            cached = await cache.get_or_load(GROUP_ROWS, file.name, partial(load, group), part, size=size)
        return await compute(partial(pick, cached.rows, indices), cached.row_bytes_max * len(indices))

    async def take_and_count(group: int) -> pa.RecordBatch:
        rows = await take(group, groups[group])
        count_bytes(size_of(rows))
        return rows

    return await map_concurrently(take_and_count, groups)


def _row_bytes_max(rows: pa.RecordBatch) -> int:
    """The size of the widest row. Nested values count by their average."""
    longest = [pc.max(pc.binary_length(column)).as_py() or 0 for column in rows.columns if is_bytes(column.type)]
    others = sum(column.get_total_buffer_size() for column in rows.columns if not is_bytes(column.type))
    return int(sum(longest) + others // rows.num_rows + 1)
