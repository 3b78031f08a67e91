"""Finding keys among sorted keys."""

import bisect
from collections.abc import Sequence
from typing import Any, Literal, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.format.types import Stored, as_stored
from rtd.format.words import ByteWords, Words, as_arrow, contiguous, flags, integers, is_bytes
from rtd.rows.order import Indices, firsts, groups

Key = tuple[Stored, ...]

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HASHED_AT_ONCE = 16 * 1024  # So many keys stay in the processor's cache from one word to the next.


class SortedKeys:
    """Key columns in key order."""

    def __init__(self, columns: Sequence[pa.Array | pa.ChunkedArray]) -> None:
        self.columns: list[pa.Array] = [as_stored(contiguous(column)) for column in columns]
        plain = len(self.columns) == 1 and pa.types.is_integer(self.columns[0].type)
        self.integers: NDArray[Any] | None = integers(self.columns[0]) if plain else None
        self._by_hash: Words | None = None

    @classmethod
    def distinct(cls, columns: Sequence[pa.Array]) -> Self:
        """Each of these keys once, whatever their order."""
        if len(columns[0]) < 2:
            return cls(columns)
        if len(columns) == 1 and pa.types.is_signed_integer(columns[0].type):
            values = np.sort(integers(columns[0]))
            return cls([as_arrow(values[firsts(values)])])
        order, starts = groups(columns)
        return cls([column.take(as_arrow(order[starts])) for column in columns])

    def __len__(self) -> int:
        return len(self.columns[0])

    def __getitem__(self, row: int) -> Key:
        return tuple(column[row].as_py() for column in self.columns)

    def take(self, rows: Indices) -> "SortedKeys":
        return SortedKeys([column.take(as_arrow(rows)) for column in self.columns])

    def search(self, key: Key, side: Literal["left", "right"]) -> int:
        if self.integers is not None:
            return int(self.integers.searchsorted(self.integers.dtype.type(key[0]), side))
        return (bisect.bisect_left if side == "left" else bisect.bisect_right)(self, key)

    def between(self, low: Key, high: Key) -> slice:
        return slice(self.search(low, "left"), self.search(high, "right"))

    @property
    def row_mask(self) -> np.uint64:
        return np.uint64((1 << len(self).bit_length()) - 1)

    def by_hash(self) -> Words:
        """Each key's hash, with its row in the bits of `row_mask`, sorted."""
        if self._by_hash is None:  # Python 3.11's cached_property would make all threads take turns here.
            entries = np.arange(len(self), dtype=np.uint64)
            for start in range(0, len(self), _HASHED_AT_ONCE):
                hashes = _hash([column.slice(start, _HASHED_AT_ONCE) for column in self.columns])
                entries[start : start + _HASHED_AT_ONCE] |= hashes & ~self.row_mask
            entries.sort()
            self._by_hash = entries
        return self._by_hash


def _hash(columns: Sequence[pa.Array]) -> Words:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        if is_bytes(column.type):
            text = ByteWords(column)
            hashes = _mix(hashes, text.lengths.view(np.uint64))
            for rows, words in text.all_words():
                hashes[rows] = _mix(hashes[rows], words)
        else:
            for values in np.atleast_2d(integers(column).T):
                hashes = _mix(hashes, values.astype(np.uint64))
    return hashes * _ODD


def _mix(hashes: Words, words: Words) -> Words:
    mixed = hashes ^ words
    mixed *= _ODD
    mixed ^= mixed >> 32
    return mixed


class IntegerIndex:
    """Binary search over one integer column, kept in 32 bits where its range allows."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._low, self._high = values[0], values[-1]
        narrow = int(self._high) - int(self._low) < 2**32
        self._type = np.uint32 if narrow else np.uint64
        self._distances = self._distance(values)
        self.nbytes = self._distances.nbytes

    def find(self, keys: SortedKeys, part: slice) -> tuple[Indices, Indices]:
        assert keys.integers is not None
        values = keys.integers[part]
        first, end = values.searchsorted(self._low, "left"), values.searchsorted(self._high, "right")
        wanted = self._distance(values[first:end])
        positions = self._distances.searchsorted(wanted)
        (hits,) = (self._distances[positions] == wanted).nonzero()
        return hits + (part.start + first), positions[hits]

    def position(self, key: Key) -> int | None:
        distance = cast(int, key[0]) - int(self._low)
        if not 0 <= distance <= int(self._distances[-1]):
            return None
        at = int(self._distances.searchsorted(self._type(distance)))
        return at if int(self._distances[at]) == distance else None

    def keys(self) -> SortedKeys:
        return SortedKeys([pa.array(self._distances.astype(self._low.dtype) + self._low)])

    def _distance(self, values: NDArray[Any]) -> NDArray[Any]:
        distances: NDArray[Any] = np.subtract(values, self._low, dtype=np.int64).astype(self._type)
        return distances


class HashIndex:
    """A join of sorted hashes. A match is confirmed on the keys themselves, so a collision costs only time."""

    def __init__(self, keys: SortedKeys) -> None:
        self._keys = keys
        self.nbytes = keys.by_hash().nbytes + sum(column.get_total_buffer_size() for column in keys.columns)

    def position(self, key: Key) -> int | None:
        at = self._keys.search(key, "left")
        return at if at < len(self._keys) and self._keys[at] == key else None

    def keys(self) -> SortedKeys:
        return self._keys

    def find(self, keys: SortedKeys, part: slice) -> tuple[Indices, Indices]:
        entries, wanted, mask = self._keys.by_hash(), keys.by_hash(), self._keys.row_mask | keys.row_mask
        if part.stop - part.start < len(keys):
            wanted = wanted[(wanted & keys.row_mask) - np.uint64(part.start) < part.stop - part.start]
        at, found = entries.searchsorted(wanted & ~mask), np.full(len(keys), -1)
        while True:  # Each round tries the next entry of the same hash.
            (alike,) = ((entries.take(at, mode="clip") ^ wanted <= mask) & (at < len(entries))).nonzero()
            if not len(alike):
                (rows,) = (found >= 0).nonzero()
                return rows, found[rows]
            wanted, at = wanted[alike], at[alike]
            candidates = np.full(len(keys), -1)
            candidates[(wanted & keys.row_mask).view(np.intp)] = (entries[at] & self._keys.row_mask).view(np.intp)
            (rows,) = (candidates >= 0).nonzero()
            for ours, theirs in zip(self._keys.columns, keys.columns, strict=True):
                rows = rows[flags(pc.equal(ours.take(as_arrow(candidates[rows])), theirs.take(as_arrow(rows))))]
            found[rows] = candidates[rows]
            at += 1


KeyIndex = IntegerIndex | HashIndex
"""`find` takes a part of some distinct keys. It returns the rows of those that are here, and where; both rise.

`position` does the same for one key.
"""


def index_keys(keys: SortedKeys) -> KeyIndex:
    """Index distinct keys, of which there is at least one."""
    return HashIndex(keys) if keys.integers is None else IntegerIndex(keys.integers)
