"""Finding given keys in one data file.

`find_keys` takes the cheapest way that the cache allows:

1. If an index of all the file's keys is cached, it answers alone.
2. If only their hashes are cached, those rule out most keys, and the rest are confirmed in the file.
3. A few keys are sought in just the row groups whose ranges hold them, each of which gets a small index.
4. Keys that touch most of the row groups are worth an index of the whole file, which later calls then use.

`bulk` marks the work of a commit or a compaction, which is never refused memory and runs in the background's threads.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from rtd.format.words import Words
from rtd.lake.file_reader import (
    FINGERPRINTS,
    FOOTER,
    GROUP_INDEX,
    HASHES,
    INDEX,
    FileReader,
    OpenFile,
    by_group,
)
from rtd.rows.batches import size_of
from rtd.rows.keys import HashIndex, Key, KeyHashes, KeyIndex, SortedKeys, index_keys, same_keys
from rtd.rows.order import Indices
from rtd.runtime import CORES
from rtd.tasks import map_concurrently

FEW_KEYS = 128
"""Up to this many, a loop in Python is quicker than the fixed cost of NumPy's calls."""

UNKNOWN = -1
"""This stands for the position of a key that the cache can neither find nor rule out."""

_NOWHERE: Indices = np.empty(0, np.intp)

Found = tuple[Indices, Indices]
"""Which rows of the sought keys a file has, and their positions in the file. Both rise."""


async def find_keys(file: FileReader, keys: SortedKeys, *, bulk: bool) -> Found:
    """Which of these distinct keys the file has, dead or alive, and where."""
    part = keys.between(*file.key_range)
    count = part.stop - part.start
    if not count:
        return _NOWHERE, _NOWHERE
    cache = file.table.cache
    index = cache.get(INDEX, file.name)
    if index is None:
        # A small lookup fills the cache with just what `cached_positions` will want next time.
        is_small_lookup = count <= FEW_KEYS and not bulk
        if not is_small_lookup and (hashes := cache.get(HASHES, file.name)):
            return await _find_by_hash(file, hashes, keys, part, bulk)
        opened = await file.open()
        ranges = file.group_key_ranges(opened.footer)
        parts = {group: keys.between(*ends) for group, ends in enumerate(ranges) if opened.footer.rows(group)}
        parts = {group: within for group, within in parts.items() if within.start < within.stop}
        if is_small_lookup or 2 * len(parts) <= len(ranges):
            return await _find_by_range(file, opened, keys, parts, bulk)
        index = await _file_index(file, bulk)
    return await file.table.runtime.compute(partial(index.find, keys, part), 8 * count, bulk=bulk)


async def all_keys(file: FileReader) -> SortedKeys:
    """The keys of a whole file, for a compaction."""
    return (await _file_index(file, bulk=True)).keys()


def remember_index(file: FileReader, index: KeyIndex) -> None:
    """Cache the index of a file that has just been written."""
    _keep_hashes(file, index)
    file.table.cache.put(INDEX, file.name, index, spare=not file.has_integer_key)


def _keep_hashes(file: FileReader, index: KeyIndex) -> None:
    """Keys other than integers are large, so their index is only a spare in the cache. Their hashes outlast it."""
    if isinstance(index, HashIndex):
        file.table.cache.put(HASHES, file.name, index.hashes())


async def _file_index(file: FileReader, bulk: bool) -> KeyIndex:
    cache = file.table.cache
    if cached := cache.get(INDEX, file.name):
        return cached
    opened = await file.open()
    groups = opened.footer.groups
    fields = file.schema.key_fields
    size = sum(file.decoded_size(opened.footer, group, fields) for group in groups)

    async def load() -> KeyIndex:
        batches = await map_concurrently(lambda group: file.read(opened, group, fields, bulk=bulk), groups, 4)
        columns = pa.Table.from_batches(batches).columns
        index = await file.table.runtime.compute(lambda: index_keys(SortedKeys(columns)), size, bulk=bulk)
        _keep_hashes(file, index)
        return index

    return await cache.get_or_load(
        INDEX, file.name, load, size=3 * size, spare=not file.has_integer_key, waits=not bulk
    )


async def _find_by_range(
    file: FileReader, opened: OpenFile, keys: SortedKeys, parts: Mapping[int, slice], bulk: bool
) -> Found:
    """`parts` gives, for each row group to be searched, the part of the keys that lies in its range."""

    async def find(group: int) -> Found:
        part = parts[group]
        index = await _group_index(file, opened, group, bulk)
        size = (8 if file.has_integer_key else 1024) * (part.stop - part.start)
        rows, indices = await file.table.runtime.compute(partial(index.find, keys, part), size, bulk=bulk)
        return rows, indices + opened.footer.starts[group]

    return _joined(await map_concurrently(find, parts))


async def _find_by_hash(file: FileReader, hashes: KeyHashes, keys: SortedKeys, part: slice, bulk: bool) -> Found:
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

    async def confirm_by(stored: Words) -> Found:
        same = await compute(lambda: keys.fingerprints()[rows] == stored[positions], 64 * len(keys))
        return rows[same], positions[same]

    if (known := file.table.cache.get(FINGERPRINTS, file.name)) is not None:
        return await confirm_by(known)
    opened = await file.open()
    groups = by_group(opened, positions)
    if 2 * len(groups) > len(opened.footer.groups):
        return await confirm_by(await _fingerprints(file, opened, bulk))

    async def confirm(group: int) -> Found:
        indices = groups[group]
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
    return await file.table.cache.get_or_load(FINGERPRINTS, file.name, load, size=size, waits=not bulk)


def _joined(parts: Sequence[Found]) -> Found:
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
        GROUP_INDEX, file.name, load, group, size=size, spare=bulk, waits=not bulk
    )


def cached_positions(file: FileReader, keys: Sequence[Key]) -> list[int | None]:
    """The position of each of a few keys, dead or alive. It is `UNKNOWN` where only I/O could tell."""
    cache = file.table.cache
    if index := cache.get(INDEX, file.name):
        return [index.position(key) for key in keys]
    opened = cache.get(FOOTER, file.name)
    if opened is None:
        return [UNKNOWN] * len(keys)
    ranges = file.group_key_ranges(opened.footer)

    def position(key: Key) -> int | None:
        for group, (low, high) in enumerate(ranges):
            if low <= key <= high:
                group_index = cache.get(GROUP_INDEX, file.name, group)
                if group_index is None:
                    return UNKNOWN
                if (at := group_index.position(key)) is not None:
                    return opened.footer.starts[group] + at
        return None

    return [position(key) for key in keys]
