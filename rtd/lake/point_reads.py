"""Finding given keys in one data file, and reading their rows through the cache.

A few keys are sought in just the row groups whose ranges hold them. Only keys that touch most of a file's groups are
worth an index of the whole file, which later calls then use.
"""

import bisect
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.words import Words, is_bytes
from rtd.lake.file_reader import (
    FINGERPRINTS,
    FOOTER,
    GROUP_INDEX,
    GROUP_ROWS,
    HASHES,
    INDEX,
    KEPT_ROWS,
    CachedRows,
    FileReader,
    KeptRows,
    OpenFile,
    Selection,
    by_group,
)
from rtd.rows.batches import concat, pick, size_of
from rtd.rows.keys import Key, KeyHashes, KeyIndex, SortedKeys, index_keys, same_keys
from rtd.rows.order import Indices
from rtd.runtime import CORES
from rtd.tasks import map_concurrently
from rtd.units import MIB

FEW_KEYS = 128
"""Up to this many, a loop in Python is quicker than the fixed cost of NumPy's calls."""

UNKNOWN = -1

_KEPT_BYTES_MAX = MIB
_SMALL_GROUP_BYTES = 2 * MIB
_NOWHERE: Indices = np.empty(0, np.intp)


class NotCachedError(Exception):
    """The answer needs I/O. It never reaches a user: the caller goes the long way, which fills the cache."""


async def find_keys(file: FileReader, keys: SortedKeys, *, bulk: bool) -> tuple[Indices, Indices]:
    """The rows of those of these distinct keys that the file has, dead or alive, and their positions. Both rise."""
    part = keys.between(*file.key_range)
    count = part.stop - part.start
    if not count:
        return _NOWHERE, _NOWHERE
    cache = file.table.cache
    index = cache.get(INDEX, file.file.name)
    if index is None:
        # A small lookup fills the cache with just what `cached_positions` will want next time.
        is_small_lookup = count <= FEW_KEYS and not bulk
        if not is_small_lookup and (hashes := cache.get(HASHES, file.file.name)):
            return await _find_by_hash(file, hashes, keys, part, bulk)
        opened = await file.open()
        ranges = file.group_key_ranges(opened.footer)
        parts = [(group, keys.between(*ends)) for group, ends in enumerate(ranges) if opened.footer.rows(group)]
        parts = [(group, part) for group, part in parts if part.start < part.stop]
        if is_small_lookup or 2 * len(parts) <= len(ranges):
            return await _find_by_range(file, opened, keys, parts, bulk)
        index = await file.key_index(bulk=bulk)
    return await file.table.runtime.compute(partial(index.find, keys, part), 8 * count, bulk=bulk)


async def _find_by_range(
    file: FileReader, opened: OpenFile, keys: SortedKeys, parts: Sequence[tuple[int, slice]], bulk: bool
) -> tuple[Indices, Indices]:
    async def find(group_and_part: tuple[int, slice]) -> tuple[Indices, Indices]:
        group, part = group_and_part
        index = await _group_index(file, opened, group, bulk)
        size = (8 if file.has_integer_key else 1024) * (part.stop - part.start)
        rows, indices = await file.table.runtime.compute(partial(index.find, keys, part), size, bulk=bulk)
        return rows, indices + opened.footer.starts[group]

    return _joined(await map_concurrently(find, parts))


async def _find_by_hash(
    file: FileReader, hashes: KeyHashes, keys: SortedKeys, part: slice, bulk: bool
) -> tuple[Indices, Indices]:
    """Keys that are new cost no I/O. The others are confirmed in the row groups that their hashes name.

    If that would take most of the file, it is read once for its fingerprints, and those confirm from then on.
    """
    compute = partial(file.table.runtime.compute, bulk=bulk)
    rounds = await compute(lambda: list(hashes.candidates(keys, part)), 8 * len(keys))
    if not rounds:
        return _NOWHERE, _NOWHERE
    rows, positions = _joined(rounds)
    order = positions.argsort()
    rows = rows[order]
    positions = positions[order]

    async def confirm_by(stored: Words) -> tuple[Indices, Indices]:
        same = await compute(lambda: keys.fingerprints()[rows] == stored[positions], 64 * len(keys))
        return rows[same], positions[same]

    if (known := file.table.cache.get(FINGERPRINTS, file.file.name)) is not None:
        return await confirm_by(known)
    opened = await file.open()
    groups = by_group(opened, positions)
    if 2 * len(groups) > len(opened.footer.groups):
        return await confirm_by(await _fingerprints(file, opened, bulk))

    async def confirm(group_and_indices: tuple[int, Indices]) -> tuple[Indices, Indices]:
        group, indices = group_and_indices
        start = opened.footer.starts[group]
        sought = rows[positions.searchsorted(start) :][: len(indices)]
        stored = (await _group_index(file, opened, group, bulk)).keys()
        same = await compute(partial(same_keys, keys, sought, stored, indices), 64 * len(indices))
        return sought[same], indices[same] + start

    return _joined(await map_concurrently(confirm, groups))


async def _fingerprints(file: FileReader, opened: OpenFile, bulk: bool) -> Words:
    fields = file.schema.key_fields
    groups = opened.footer.groups

    async def of_group(group: int) -> Words:
        rows = await file.read(opened, group, fields, bulk=bulk)
        return await file.table.runtime.compute(SortedKeys(rows.columns).fingerprints, size_of(rows), bulk=bulk)

    async def load() -> Words:
        return np.concatenate(await map_concurrently(of_group, groups, CORES))

    size = 16 * file.file.rows + 2 * CORES * file.decoded_size(opened.footer, 0, fields)
    return await file.table.cache.get_or_load(FINGERPRINTS, file.file.name, load, size=size, waits=not bulk)


def _joined(parts: Sequence[tuple[Indices, Indices]]) -> tuple[Indices, Indices]:
    if len(parts) <= 1:
        return parts[0] if parts else (_NOWHERE, _NOWHERE)
    return np.concatenate([rows for rows, _ in parts]), np.concatenate([positions for _, positions in parts])


async def _group_index(file: FileReader, opened: OpenFile, group: int, bulk: bool) -> KeyIndex:
    fields = file.schema.key_fields

    async def load() -> KeyIndex:
        rows = await file.read(opened, group, fields, bulk=bulk)
        return index_keys(SortedKeys(rows.columns), lazily=True)

    size = 2 * file.decoded_size(opened.footer, group, fields)
    # What a commit reads to confirm its keys must not push out the hashes that spare it most such reads.
    return await file.table.cache.get_or_load(
        GROUP_INDEX, file.file.name, load, group, size=size, spare=bulk, waits=not bulk
    )


def cached_positions(file: FileReader, keys: Sequence[Key]) -> list[int | None]:
    """The position of each of a few keys, dead or alive. It is `UNKNOWN` where only I/O could tell."""
    cache = file.table.cache
    if index := cache.get(INDEX, file.file.name):
        return [index.position(key) for key in keys]
    opened = cache.get(FOOTER, file.file.name)
    if opened is None:
        return [UNKNOWN] * len(keys)
    ranges = file.group_key_ranges(opened.footer)

    def position(key: Key) -> int | None:
        for group, (low, high) in enumerate(ranges):
            if low <= key <= high:
                group_index = cache.get(GROUP_INDEX, file.file.name, group)
                if group_index is None:
                    return UNKNOWN
                if (at := group_index.position(key)) is not None:
                    return opened.footer.starts[group] + at
        return None

    return [position(key) for key in keys]


def cached_rows(file: FileReader, positions: Sequence[int], *, with_system: bool) -> tuple[list[pa.RecordBatch], int]:
    """A slice of the cache for each of a few positions, and about their size. Raises `NotCachedError`."""
    cache = file.table.cache
    opened = cache.get(FOOTER, file.file.name)
    if opened is None:
        raise NotCachedError
    starts = opened.footer.starts
    groups: dict[int, CachedRows | None] = {}
    rows = []
    size = 0
    for position in positions:
        group = bisect.bisect_right(starts, position) - 1
        if group not in groups:
            groups[group] = cache.get(GROUP_ROWS, file.file.name, (file.schema.id, with_system, group))
        if cached := groups[group]:
            rows.append(cached.rows.slice(position - starts[group], 1))
            size += cached.row_bytes_max
            continue
        kept = cache.get(KEPT_ROWS, file.file.name, (file.schema.id, with_system))
        at = int(kept.positions.searchsorted(position)) if kept else 0
        if kept is None or at == len(kept.positions) or kept.positions[at] != position:
            raise NotCachedError
        rows.append(kept.rows.slice(at, 1))
        size += kept.rows.get_total_buffer_size() // len(kept.positions)
    return rows, size


async def read_rows(
    file: FileReader, positions: Indices, count_bytes: Callable[[int], None], *, with_system: bool
) -> pa.RecordBatch:
    """The rows at rising positions. `count_bytes` is told their size as they come in, and may raise to end the read.

    Scattered keys touch more row groups than any cache holds, so the rows that were asked for are kept as well.
    """
    cache = file.table.cache
    compute = file.table.runtime.compute
    part = (file.schema.id, with_system)
    kept = cache.get(KEPT_ROWS, file.file.name, part)
    known = kept.positions if kept else _NOWHERE
    missing = positions[known.take(known.searchsorted(positions), mode="clip") != positions] if kept else positions
    if kept is None or len(missing):
        parts = [*([kept.rows] if kept else []), *await _read(file, missing, known, count_bytes, with_system)]
        known = np.concatenate([known, missing])
        order = np.argsort(known, kind="stable")
        size = sum(map(size_of, parts))
        kept = KeptRows(known[order], await compute(lambda: pick(concat(parts), order), size))
        cache.discard(KEPT_ROWS, file.file.name, part)
        if size <= _KEPT_BYTES_MAX:
            cache.put(KEPT_ROWS, file.file.name, kept, part)
    size = kept.rows.get_total_buffer_size() * len(positions) // len(kept.positions)
    count_bytes(size * (len(positions) - len(missing)) // len(positions))
    return await compute(partial(pick, kept.rows, kept.positions.searchsorted(positions)), size)


async def _read(
    file: FileReader, positions: Indices, earlier: Indices, count_bytes: Callable[[int], None], with_system: bool
) -> list[pa.RecordBatch]:
    """A row group is decoded whole, and cached, once a second of its rows is wanted. `earlier` were wanted before."""
    cache = file.table.cache
    compute = file.table.runtime.compute
    opened = await file.open()
    fields = (*(SYSTEM_FIELDS if with_system else ()), *file.schema.fields)

    async def load(group: int) -> CachedRows:
        rows = await file.read(opened, group, fields)
        return CachedRows(rows, await compute(partial(_row_bytes_max, rows), rows.num_rows // 4))

    async def take(group: int, indices: Indices) -> pa.RecordBatch:
        part = (file.schema.id, with_system, group)
        cached = cache.get(GROUP_ROWS, file.file.name, part)
        if cached is None:
            size = 2 * file.decoded_size(opened.footer, group, fields)
            first, end = earlier.searchsorted(opened.footer.starts[group : group + 2])
            if len(indices) == 1 and first == end and size > _SMALL_GROUP_BYTES:
                with await file.table.budget.loads.reserve(size, file.table.storage.stall):
                    return await file.read(opened, group, fields, Selection.at(indices))
            cached = await cache.get_or_load(GROUP_ROWS, file.file.name, partial(load, group), part, size=size)
        return await compute(partial(pick, cached.rows, indices), cached.row_bytes_max * len(indices))

    async def take_and_count(group_and_indices: tuple[int, Indices]) -> pa.RecordBatch:
        rows = await take(*group_and_indices)
        count_bytes(size_of(rows))
        return rows

    return await map_concurrently(take_and_count, by_group(opened, positions))


def _row_bytes_max(rows: pa.RecordBatch) -> int:
    """The size of the widest row. Nested values count by their average."""
    longest = [pc.max(pc.binary_length(column)).as_py() or 0 for column in rows.columns if is_bytes(column.type)]
    others = sum(column.get_total_buffer_size() for column in rows.columns if not is_bytes(column.type))
    return int(sum(longest) + others // rows.num_rows + 1)
