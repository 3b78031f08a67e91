"""The rows of given keys in one bucket's files."""

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from rtd.format.buckets import BucketId
from rtd.format.kinds import VALUE_KIND
from rtd.lake.bucket_reader import BucketReader, live, sides
from rtd.lake.dead_rows import DeadRows
from rtd.lake.file_reader import DamagedFileError, FileReader
from rtd.lake.files import TableFiles
from rtd.lake.point_reads import NotCachedError, cached_positions, cached_rows, find_keys, read_rows
from rtd.lake.version import Bucket
from rtd.rows.batches import concat, size_of
from rtd.rows.keys import Key, SortedKeys, index_keys
from rtd.rows.merging import MergeEngine
from rtd.rows.order import Indices
from rtd.tasks import map_concurrently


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
    """Slices of the cache with the live rows of a few distinct keys, and a bound on their size.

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
    readers = sides(table, engine.schema, bucket, files)
    for number, file in enumerate(readers.files):
        low, high = file.key_range
        sought = [key for key in left if low <= key <= high]
        positions = []
        for key, position in zip(sought, cached_positions(file, sought) if sought else (), strict=True):
            if position is not None and not dead.has(file.file.name, position):
                positions.append(position)
                del left[key]
        if not positions:
            continue
        in_overlay = number < len(readers.overlay)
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
        """Search all files side by side. `memory` has the sorted runs of the keys' uncommitted versions."""
        compute = partial(table.runtime.compute, size=8 * len(keys))
        newest_wins = reader.engine.newest_wins
        is_settled = np.zeros(len(keys), np.bool_)
        for run in memory if newest_wins else ():
            rows, _ = await compute(partial(_common_keys, keys, _keys_of(run, reader)))
            is_settled[rows] = True
        (open_rows,) = (~is_settled).nonzero()
        sought = keys if len(open_rows) == len(keys) else await compute(partial(keys.take, open_rows))
        damaged: list[tuple[FileReader, DamagedFileError]] = []

        async def search(file: FileReader) -> _Hits | None:
            try:
                rows, positions = await find_keys(file, sought, bulk=False)
            except DamagedFileError as error:
                if file in reader.overlay:
                    raise
                damaged.append((file, error))
                return None
            alive = await compute(partial(reader.dead.alive, file.file.name, positions))
            return _Hits(file, open_rows[rows[positions.searchsorted(alive)]], alive) if len(alive) else None

        hits = []
        files = [file for file in reader.files if (part := sought.between(*file.key_range)).start < part.stop]
        for found in filter(None, await map_concurrently(search, files)):
            in_base = found.file not in reader.overlay
            needed = ~is_settled[found.rows] if in_base and newest_wins else np.ones(len(found.rows), np.bool_)
            if needed.any():
                hits.append(_Hits(found.file, found.rows[needed], found.positions[needed]))
            if in_base or newest_wins:
                is_settled[found.rows] = True
        # The base has each key at most once, so a key that another of its files has alive is not in a damaged one.
        for file, error in damaged:
            if not is_settled[keys.between(*file.key_range)].all():
                raise error
        return cls(table, reader, keys, hits[::-1], memory)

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


def _keys_of(run: pa.RecordBatch, reader: BucketReader) -> SortedKeys:
    return SortedKeys([run.column(name) for name in reader.schema.key_names])


def _common_keys(keys: SortedKeys, others: SortedKeys) -> tuple[Indices, Indices]:
    return index_keys(others, lazily=True).find(keys, slice(0, len(keys)))


def _narrowed(hits: _Hits, part: slice) -> _Hits:
    start, end = hits.rows.searchsorted([part.start, part.stop])
    return _Hits(hits.file, hits.rows[start:end], hits.positions[start:end])
