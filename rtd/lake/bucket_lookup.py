"""The rows of given keys in one bucket's files."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import anyio
import numpy as np
import pyarrow as pa

from rtd.format.buckets import BucketId
from rtd.format.kinds import VALUE_KIND
from rtd.lake.bucket_reader import BucketReader, live, sides
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import DamagedFileError, FileReader
from rtd.lake.files import TableFiles
from rtd.lake.point_reads import UNKNOWN, NotCachedError, cached_positions, cached_rows, find_keys, read_rows
from rtd.lake.version import Bucket
from rtd.rows.batches import concat, size_of
from rtd.rows.keys import Key, SortedKeys, index_keys
from rtd.rows.merging import MergeEngine
from rtd.rows.order import Indices
from rtd.tasks import map_concurrently

_ONE_BY_ONE_S = 0.03


class TooWideError(Exception):
    """The rows take more memory than the caller allowed. It never reaches a user: the caller asks for fewer."""


class _Hits(NamedTuple):
    file: FileReader
    rows: Indices
    """Which of the keys the file has alive."""
    positions: Indices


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
    doubtful: set[Key] = set()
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
                doubtful.add(key)  # The base has a key alive only once, so a later hit settles it.
            elif position is not None and not dead.has(file.file.name, position):
                positions.append(position)
                del left[key]
        if not positions:
            continue
        if in_overlay and not engine.newest_wins:
            raise NotCachedError
        with_system = in_overlay or not engine.newest_wins
        rows, rows_size = cached_rows(file, positions, with_system=with_system)
        if with_system:
            names = engine.schema.arrow.names
            rows = [row.select(names) for row in rows if not row.column(VALUE_KIND)[0].as_py() & 1]
        found += rows
        size += rows_size
        if not left:
            break
    if not doubtful.isdisjoint(left):
        raise NotCachedError
    return found, size


class BucketLookup:
    """Where the versions of some keys lie in one bucket. It does not change, and `rows` reads any part of them."""

    def __init__(
        self,
        table: TableFiles,
        reader: BucketReader,
        keys: SortedKeys,
        hits: Sequence[_Hits],
        memory: Sequence[pa.RecordBatch],
    ) -> None:
        self._compute = table.runtime.compute
        self._reader = reader
        self._keys = keys
        self._hits = hits
        self._memory = [(run, _keys_of(run, reader)) for run in memory]

    @classmethod
    async def locate(
        cls, table: TableFiles, reader: BucketReader, keys: SortedKeys, memory: Sequence[pa.RecordBatch]
    ) -> Self:
        """`memory` has the sorted runs of the keys' uncommitted versions."""
        search = _Search(table, reader, keys)
        for run in memory if reader.engine.newest_wins else ():
            await search.settle(_keys_of(run, reader))
        overlay = await search.in_overlay()
        return cls(table, reader, keys, [*await search.in_base(), *overlay], memory)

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
            return await read_rows(hits.file, hits.positions, count_bytes, with_system=needs_merge(hits))

        memory = []
        for run, keys in self._memory:
            within = keys.between(self._keys[part.start], self._keys[part.stop - 1])
            if within.start < within.stop:
                memory.append(run[within])
                count_bytes(size_of(memory[-1]))
        chosen = [narrowed for hits in self._hits if len((narrowed := _narrowed(hits, part)).rows)]
        batches = list(zip(chosen, await map_concurrently(read, chosen), strict=True))
        final = [rows for hits, rows in batches if not needs_merge(hits)]
        versions = [*(rows for hits, rows in batches if needs_merge(hits)), *memory]

        def finish() -> pa.RecordBatch:
            if versions:
                final.append(live(engine.merge(concat(versions))).select(engine.schema.arrow.names))
            return concat(final)

        return await self._compute(finish, size) if final or versions else None


class _Search:
    """The search for some keys, from newer sources to older. A key is *settled* once no other file can matter to it."""

    def __init__(self, table: TableFiles, reader: BucketReader, keys: SortedKeys) -> None:
        self._compute = partial(table.runtime.compute, size=8 * len(keys))
        self._reader = reader
        self._keys = keys
        self._is_settled = np.zeros(len(keys), np.bool_)

    async def settle(self, newer: SortedKeys) -> None:
        rows, _ = await self._compute(partial(_common_keys, self._keys, newer))
        self._is_settled[rows] = True

    async def in_overlay(self) -> list[_Hits]:
        """Oldest first. Only a merge can tell which of these versions wins, so all are needed."""
        files = [file for file in reversed(self._reader.overlay) if self._may_matter(file)]
        found = [hits for hits in await map_concurrently(self._in_file, files) if hits]
        for hits in found if self._reader.engine.newest_wins else ():
            self._is_settled[hits.rows] = True
        return found

    async def in_base(self) -> list[_Hits]:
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
        files.sort(key=lambda file: self._reader.dead.count(file.file.name) - file.file.rows)
        # One key is worth one file at a time, unless storage is slow.
        deadline = anyio.current_time() + _ONE_BY_ONE_S
        while len(self._keys) == 1 and files and anyio.current_time() < deadline:
            await search(files.pop(0))
        await map_concurrently(search, files)
        for file, error in damaged:
            if self._may_matter(file):
                raise error
        return found

    def _may_matter(self, file: FileReader) -> bool:
        return not self._is_settled[self._keys.between(*file.key_range)].all()

    async def _in_file(self, file: FileReader) -> _Hits | None:
        rows, positions = await find_keys(file, self._keys, bulk=False)
        is_open = ~self._is_settled[rows]
        alive = await self._compute(partial(self._reader.dead.alive, file.file.name, positions[is_open]))
        return _Hits(file, rows[positions.searchsorted(alive)], alive) if len(alive) else None


def _keys_of(run: pa.RecordBatch, reader: BucketReader) -> SortedKeys:
    return SortedKeys([run.column(name) for name in reader.schema.key_names])


def _common_keys(keys: SortedKeys, others: SortedKeys) -> tuple[Indices, Indices]:
    return index_keys(others, lazily=True).find(keys, slice(0, len(keys)))


def _narrowed(hits: _Hits, part: slice) -> _Hits:
    start, end = hits.rows.searchsorted([part.start, part.stop])
    return _Hits(hits.file, hits.rows[start:end], hits.positions[start:end])
