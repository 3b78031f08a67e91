"""Finding keys among sorted keys.

`SortedKeys` holds key columns. `index_keys` builds an index over them, in which other keys are then sought: an
`IntegerIndex` for a key of one integer column, and a `HashIndex` for any other. Arrow's `index_in` and joins cannot
serve here, because they build their hash table anew on each call, and an index is used by many lookups and commits.
"""

import bisect
import hashlib
import secrets
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from typing import Any, Literal, Self, cast

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.format.types import Stored, as_stored
from rtd.format.words import ALL, ByteWords, SomeRows, Words, as_arrow, contiguous, flags, integers, is_bytes
from rtd.rows.order import Indices, Mask, firsts, groups

Key = tuple[Stored, ...]

_ODD = np.uint64(0x9E3779B97F4A7C15)
_HASHED_AT_ONCE = 16 * 1024  # So many keys stay in the processor's cache from one word to the next.
# Hashing this many keys takes as long as one binary search in Python.
_HASHED_FOR_ONE_SEARCH = 256
_FINGERPRINT_SECRET = secrets.token_bytes(32)


class SortedKeys:
    """Key columns in key order. The keys never change, so threads may share them without a lock.

    Hashes and fingerprints are worked out at their first use, and kept. Two threads may both do that, without harm.
    """

    def __init__(self, columns: Sequence[pa.Array | pa.ChunkedArray]) -> None:
        self.columns: list[pa.Array] = [as_stored(contiguous(column)) for column in columns]
        plain = len(self.columns) == 1 and pa.types.is_integer(self.columns[0].type)
        self.integers: NDArray[Any] | None = integers(self.columns[0]) if plain else None
        self._by_hash: Words | None = None
        self._fingerprints: Words | None = None
        self._getters: list[Callable[[int], Any]] | None = None

    @classmethod
    def of(cls, rows: pa.RecordBatch, key_names: Sequence[str]) -> Self:
        """The keys of rows that are in key order."""
        return cls([rows.column(name) for name in key_names])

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
        """Where the key would be inserted, to the left or to the right of any that equal it."""
        if self.integers is not None:
            return int(self.integers.searchsorted(self.integers.dtype.type(key[0]), side))
        start, end = self.equal_range(key)
        return start if side == "left" else end

    def equal_range(self, key: Key) -> tuple[int, int]:
        """Where the rows with this key begin and end. Each column in turn narrows it."""
        if self._getters is None:
            self._getters = [_getter(column) for column in self.columns]
        rows = range(len(self))
        start = 0
        end = len(rows)
        for getter, value in zip(self._getters, key, strict=True):
            sought: Any = value.encode() if isinstance(value, str) else value
            start = bisect.bisect_left(rows, sought, start, end, key=getter)
            if start == end or getter(start) != sought:
                return start, start
            if start + 1 == end or getter(start + 1) != sought:
                end = start + 1
            else:
                end = bisect.bisect_right(rows, sought, start, end, key=getter)
        return start, end

    def between(self, low: Key, high: Key) -> slice:
        """The rows whose keys lie from `low` to `high`, both included."""
        return slice(self.search(low, "left"), self.search(high, "right"))

    @property
    def row_mask(self) -> np.uint64:
        """The low bits of a word, as many as a row number needs."""
        return np.uint64((1 << len(self).bit_length()) - 1)

    @property
    def is_hashed(self) -> bool:
        return self._by_hash is not None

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

    def fingerprints(self) -> Words:
        """64 bits for each key. Two different keys share them with a chance of 2**-64, whatever the keys are.

        Each half is a multilinear hash of the key's 32-bit words, a strongly universal family. Its factors are this
        process's secret, so the values must never be stored or shown.
        """
        if self._fingerprints is None:
            sums = np.tile(_factors(-1, 0)[0], len(self))
            for number, column in enumerate(self.columns):
                for place, (rows, words) in enumerate(_words(column)):
                    low, high = _factors(number, place)
                    sums[:, rows] += low * (words & 0xFFFFFFFF) + high * (words >> 32)
            self._fingerprints = sums[0] >> 32 << 32 | sums[1] >> 32
        return self._fingerprints


def _getter(column: pa.Array) -> Callable[[int], Any]:
    """Reads single values several times faster than Arrow's scalars do. Text comes as bytes, which sort the same."""
    if len(column) and pa.types.is_signed_integer(column.type):
        return _view(integers(column)).__getitem__
    if not len(column) or not is_bytes(column.type):
        return lambda row: column[row].as_py()
    _, offset_buffer, data_buffer = column.buffers()
    offsets = _view(np.frombuffer(offset_buffer, np.int32, len(column) + 1, 4 * column.offset))
    data = memoryview(data_buffer or b"")
    return lambda row: data[offsets[row] : offsets[row + 1]].tobytes()


def _view(values: NDArray[Any]) -> Sequence[int]:
    """Indexing this gives Python's own integers, at a fraction of NumPy's cost."""
    raw: Any = values.data.cast("B")
    return cast(Sequence[int], raw.cast(values.dtype.char))


def _words(column: pa.Array) -> Iterator[tuple[SomeRows, Words]]:
    """Each word of a column's values in turn, for the rows that have it. Text begins with its length."""
    if is_bytes(column.type):
        text = ByteWords(column)
        yield ALL, text.lengths.view(np.uint64)
        yield from text.all_words()
    else:
        for values in np.atleast_2d(integers(column).T):
            yield ALL, values.astype(np.uint64)


def _hash(columns: Sequence[pa.Array]) -> Words:
    hashes = np.zeros(len(columns[0]), np.uint64)
    for column in columns:
        for rows, words in _words(column):
            hashes[rows] = _mix(hashes[rows], words)
    return hashes * _ODD


def _mix(hashes: Words, words: Words) -> Words:
    mixed = hashes ^ words
    mixed *= _ODD
    mixed ^= mixed >> 32
    return mixed


@lru_cache(4096)
def _factors(column: int, place: int) -> Words:
    """For the low and the high half of one word, a factor in each of the two hashes."""
    digest = hashlib.blake2b(f"{column} {place}".encode(), digest_size=32, key=_FINGERPRINT_SECRET).digest()
    return np.frombuffer(digest, np.uint64).reshape(2, 2, 1)


class IntegerIndex:
    """Binary search over one integer column. It keeps each key's distance from the lowest, in 32 bits if they fit."""

    def __init__(self, values: NDArray[Any]) -> None:
        self._low = values[0]
        self._high = values[-1]
        self._origin = int(self._low)
        self._type = np.uint32 if int(self._high) - self._origin < 2**32 else np.uint64
        self._distances = self._distance(values)
        self._view = _view(self._distances)
        self.nbytes = self._distances.nbytes

    def find(self, keys: SortedKeys, part: slice) -> tuple[Indices, Indices]:
        assert keys.integers is not None
        values = keys.integers[part]
        first = values.searchsorted(self._low, "left")
        end = values.searchsorted(self._high, "right")
        wanted = self._distance(values[first:end])
        positions = self._distances.searchsorted(wanted)
        (hits,) = (self._distances[positions] == wanted).nonzero()
        return hits + (part.start + first), positions[hits]

    def position(self, key: Key) -> int | None:
        distance = cast(int, key[0]) - self._origin
        at = bisect.bisect_left(self._view, distance)
        return at if at < len(self._view) and self._view[at] == distance else None

    def keys(self) -> SortedKeys:
        return SortedKeys([pa.array(self._distances.astype(self._low.dtype) + self._low)])

    def _distance(self, values: NDArray[Any]) -> NDArray[Any]:
        distances: NDArray[Any] = np.subtract(values, self._low, dtype=np.int64).astype(self._type)
        return distances


class KeyHashes:
    """Eight bytes for each key, whatever its size. They rule keys out, but a match has yet to be confirmed."""

    def __init__(self, keys: SortedKeys) -> None:
        self._entries = keys.by_hash()
        self._row_mask = keys.row_mask
        self.nbytes = self._entries.nbytes

    def candidates(self, keys: SortedKeys, part: slice) -> Iterator[tuple[Indices, Indices]]:
        """Rising rows of `keys`, and for each a position that has the same hash.

        Several positions may share a hash. The first round gives each key's first, the next round its second.
        """
        entries = self._entries
        wanted = keys.by_hash()
        mask = self._row_mask | keys.row_mask
        if part.stop - part.start < len(keys):
            wanted = wanted[(wanted & keys.row_mask) - np.uint64(part.start) < part.stop - part.start]
        at = entries.searchsorted(wanted & ~mask)
        while True:
            (alike,) = ((entries.take(at, mode="clip") ^ wanted <= mask) & (at < len(entries))).nonzero()
            if not len(alike):
                return
            wanted = wanted[alike]
            at = at[alike]
            positions = np.full(len(keys), -1)
            positions[(wanted & keys.row_mask).view(np.intp)] = (entries[at] & self._row_mask).view(np.intp)
            (rows,) = (positions >= 0).nonzero()
            yield rows, positions[rows]
            at += 1


class HashIndex:
    """A join of sorted hashes. A match is confirmed on the keys themselves, so a collision costs only time."""

    def __init__(self, keys: SortedKeys) -> None:
        self._keys = keys
        self.nbytes = 8 * len(keys) + sum(column.get_total_buffer_size() for column in keys.columns)

    def hashes(self) -> KeyHashes:
        """The hashes of the keys, which can stay cached once the keys have gone. The first call works them out."""
        return KeyHashes(self._keys)

    def position(self, key: Key) -> int | None:
        start, end = self._keys.equal_range(key)
        return start if start < end else None

    def keys(self) -> SortedKeys:
        return self._keys

    def find(self, keys: SortedKeys, part: slice) -> tuple[Indices, Indices]:
        found = np.full(part.stop - part.start, -1)
        if not self._keys.is_hashed and len(found) <= 8 + len(self._keys) // _HASHED_FOR_ONE_SEARCH:
            for at in range(len(found)):
                position = self.position(keys[part.start + at])
                found[at] = -1 if position is None else position
        else:
            for rows, positions in self.hashes().candidates(keys, part):
                same = same_keys(keys, rows, self._keys, positions)
                found[rows[same] - part.start] = positions[same]
        (rows,) = (found >= 0).nonzero()
        return rows + part.start, found[rows]


def same_keys(first: SortedKeys, first_rows: Indices, second: SortedKeys, second_rows: Indices) -> Mask:
    """Which of these pairs of keys are equal."""
    same = np.ones(len(first_rows), np.bool_)
    for ours, theirs in zip(first.columns, second.columns, strict=True):
        same &= flags(pc.equal(ours.take(as_arrow(first_rows)), theirs.take(as_arrow(second_rows))))
    return same


KeyIndex = IntegerIndex | HashIndex
"""An index of distinct keys. It does not change, so threads may share it.

`find` takes a part of some other distinct keys. It returns the rows of those that the index has, and their positions
in the index. Both rise. `position` finds one key, and `keys` gives back all that were indexed.
"""


def index_keys(keys: SortedKeys, *, lazily: bool = False) -> KeyIndex:
    """Index distinct keys, of which there is at least one. If `lazily`, they are hashed only once many are sought."""
    if keys.integers is not None:
        return IntegerIndex(keys.integers)
    if not lazily:
        keys.by_hash()
    return HashIndex(keys)
