"""Checksums that tell whether two streams of batches hold the same rows, and where they differ. Nothing here does I/O.

1. Each value has a hash of 64 bits, and from those each row has one hash of its key and one of all its values.
2. `Checksums` adds the hashes up, for each column and for each bucket of key hashes. A sum does not depend on the order
   of the rows, and unlike an exclusive or it counts duplicates.
3. If two sides differ, `Sample` keeps the keys of a few differing buckets from a second read, and `compare` names them.

rtd's other hashes do not serve: that of buckets has 32 bits, and neither it nor that of keys takes arrays. Both also
make one step in Python for every eight bytes of the longest value.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.format.words import Words, as_arrow, flags, integers, is_bytes
from rtd.rows.batches import concat, empty, size_of
from rtd.units import KIB

BUCKET_BITS = 16
NAMED_KEYS_MAX = 10

_ODD = np.uint64(0x9E3779B97F4A7C15)
_NULL = np.uint64(0x6A09E667F3BCC908)
_PADDINGS = pa.array([bytes(count) for count in range(8)])
# A batch is hashed in slices, so that the arrays in between stay small however large it is.
_SLICE_BYTES = 256 * KIB
_SLICE_HASHES = 64 * 1024

Buckets = NDArray[np.intp]


def hash_values(column: pa.Array) -> Words:
    """A hash for each value of any type that a mirror makes. All NaNs are one value, and null is another."""
    if pa.types.is_list(column.type):
        hashes = _hash_runs(hash_values(column.flatten()), _lengths(pc.list_value_length(column)))
    elif is_bytes(column.type):
        hashes = _hash_bytes(column.view(pa.binary()).fill_null(b""))
    else:
        if pa.types.is_floating(column.type):
            column = pc.if_else(pc.is_nan(column), pa.scalar(np.nan, column.type), column)
        hashes = _combine([words.astype(np.uint64) for words in np.atleast_2d(integers(column).T)])
    if column.null_count:
        hashes[flags(column.is_null())] = _NULL
    return hashes


def _hash_bytes(column: pa.Array) -> Words:
    """With each value padded to whole words, the column's data is one run of words for each value."""
    lengths = _lengths(pc.binary_length(column))
    counts = (lengths + 7) // 8
    padded = pc.binary_join_element_wise(column, _PADDINGS.take(as_arrow(-lengths % 8)), b"")
    words = np.frombuffer(padded.buffers()[2] or b"", np.uint64, counts.sum())
    return _combine([_hash_runs(words, counts), lengths.astype(np.uint64)])


def _lengths(lengths: pa.Array) -> NDArray[np.int64]:
    return integers(lengths.fill_null(0)).astype(np.int64)


def _hash_runs(words: Words, counts: NDArray[np.int64]) -> Words:
    """A hash for each of the runs that lie end to end in `words`. A word's place in its run counts."""
    ends = np.cumsum(counts)
    starts = ends - counts
    places = np.arange(1, len(words) + 1) - np.repeat(starts, counts)
    sums = np.zeros(len(words) + 1, np.uint64)
    np.cumsum(_mix(_mix(places.astype(np.uint64)) ^ words), out=sums[1:])
    return _combine([sums[ends] - sums[starts], counts.astype(np.uint64)])


def _combine(parts: Sequence[Words]) -> Words:
    hashes = np.zeros(len(parts[0]), np.uint64)
    for part in parts:
        hashes = _mix((hashes + _ODD) ^ part)
    return hashes


def _mix(words: Words) -> Words:
    """SplitMix64's finalizer, by which each bit of a word changes about half of the result's."""
    mixed = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    mixed ^= mixed >> 27
    mixed *= np.uint64(0x94D049BB133111EB)
    mixed ^= mixed >> 31
    return mixed


@dataclass(frozen=True)
class Layout:
    """The columns that are compared, and how key hashes fall into buckets.

    A table whose buckets are too large to sample is narrowed to one of them, which the hashes' next bits divide again.
    """

    columns: Sequence[str]
    key: Sequence[str]
    prefix: int = 0
    prefix_bits: int = 0
    """Only the rows count whose key hash begins with these bits of `prefix`."""

    def narrowed_to(self, bucket: int) -> "Layout":
        return Layout(self.columns, self.key, self.prefix << BUCKET_BITS | bucket, self.prefix_bits + BUCKET_BITS)

    @property
    def can_narrow(self) -> bool:
        return self.prefix_bits + 2 * BUCKET_BITS <= 64

    def slices(self, batch: pa.RecordBatch) -> Iterator[tuple[pa.RecordBatch, Words, Buckets]]:
        """The rows that count, a few at a time, with their key hashes and buckets. Without a key, all are in one."""
        by_bytes = len(batch) * _SLICE_BYTES // max(size_of(batch), 1)
        step = max(1, min(by_bytes, _SLICE_HASHES // len(self.columns)))
        for start in range(0, len(batch), step):
            rows = batch.slice(start, step)
            keys = _combine([np.zeros(len(rows), np.uint64), *(hash_values(rows[name]) for name in self.key)])
            if self.prefix_bits:
                inside = np.flatnonzero(keys >> (64 - self.prefix_bits) == self.prefix)
                rows = rows.take(as_arrow(inside))
                keys = keys[inside]
            yield rows, keys, (keys << self.prefix_bits >> (64 - BUCKET_BITS)).astype(np.intp)

    def hash_columns(self, rows: pa.RecordBatch) -> list[Words]:
        return [hash_values(rows[name]) for name in self.columns]


class Checksums:
    """The sums of one side's rows, in a fixed amount of memory. One thread at a time adds to them."""

    def __init__(self, layout: Layout) -> None:
        self.layout = layout
        self.counts = np.zeros(1 << BUCKET_BITS, np.int64)
        self.row_sums = np.zeros(1 << BUCKET_BITS, np.uint64)
        self.column_sums = np.zeros(len(layout.columns), np.uint64)
        """Each value is hashed with its row's key here, so that two values which swap rows change the sum."""

    @property
    def rows(self) -> int:
        return int(self.counts.sum())

    def add(self, batch: pa.RecordBatch) -> None:
        for rows, keys, buckets in self.layout.slices(batch):
            columns = self.layout.hash_columns(rows)
            np.add.at(self.counts, buckets, 1)
            np.add.at(self.row_sums, buckets, _combine(columns))
            self.column_sums += np.array([_mix(keys + _ODD * hashes).sum() for hashes in columns], np.uint64)

    def differing_buckets(self, other: "Checksums") -> Buckets:
        return np.flatnonzero((self.counts != other.counts) | (self.row_sums != other.row_sums))

    def differing_columns(self, other: "Checksums") -> list[str]:
        """A missing or extra row changes every column's sum, so then this names none."""
        names = list(compress(self.layout.columns, self.column_sums != other.column_sums))
        return names if self.rows == other.rows and set(names).isdisjoint(self.layout.key) else []

    def buckets_to_sample(self, other: "Checksums", rows_max: int) -> list[int]:
        """Some differing buckets, with at most `rows_max` rows on each side. There is none if all are too large.

        Those with fewer, more and as many rows here take turns, so that a rare kind of difference is seen too.
        """
        differing = self.differing_buckets(other)
        sizes = np.maximum(self.counts, other.counts)
        signs = np.sign(self.counts - other.counts)[differing]
        kinds = [differing[signs == sign][:NAMED_KEYS_MAX].tolist() for sign in (-1, 0, 1)]
        chosen = []
        for turn in range(NAMED_KEYS_MAX):
            for bucket in (kind[turn] for kind in kinds if turn < len(kind)):
                if sizes[bucket] <= rows_max:
                    chosen.append(bucket)
                    rows_max -= int(sizes[bucket])
        return chosen


class Differences(NamedTuple):
    """The keys are batches of the key's columns."""

    missing: pa.RecordBatch
    extra: pa.RecordBatch
    changed: pa.RecordBatch
    columns: list[str]


class Sample:
    """The keys and the hashes of one side's rows in some buckets. One thread at a time adds to it."""

    def __init__(self, layout: Layout, schema: pa.Schema, buckets: Sequence[int]) -> None:
        self._layout = layout
        self._is_wanted = np.zeros(1 << BUCKET_BITS, np.bool_)
        self._is_wanted[list(buckets)] = True
        self._keys = [empty(schema).select(layout.key)]
        self._hashes = [np.zeros((0, 1 + len(layout.columns)), np.uint64)]
        """For each row, the hash of its key and then that of each value."""

    def add(self, batch: pa.RecordBatch) -> None:
        for rows, keys, buckets in self._layout.slices(batch):
            wanted = np.flatnonzero(self._is_wanted[buckets])
            if len(wanted):
                kept = rows.take(as_arrow(wanted))
                self._keys.append(pa.record_batch(kept.select(self._layout.key).columns, self._keys[0].schema))
                self._hashes.append(np.column_stack([keys[wanted], *self._layout.hash_columns(kept)]))

    def compare(self, upstream: "Sample") -> Differences:
        ours = np.concatenate(self._hashes)
        theirs = np.concatenate(upstream._hashes)
        _, in_ours, in_theirs = np.intersect1d(ours[:, 0], theirs[:, 0], return_indices=True)
        unequal = ours[in_ours, 1:] != theirs[in_theirs, 1:]
        return Differences(
            missing=upstream._some_keys(np.setdiff1d(np.arange(len(theirs)), in_theirs)),
            extra=self._some_keys(np.setdiff1d(np.arange(len(ours)), in_ours)),
            changed=self._some_keys(in_ours[unequal.any(axis=1)]),
            columns=list(compress(self._layout.columns, unequal.any(axis=0))),
        )

    def _some_keys(self, rows: NDArray[np.intp]) -> pa.RecordBatch:
        keys = concat(self._keys).take(as_arrow(np.ascontiguousarray(rows)))
        return keys.sort_by([(name, "ascending") for name in self._layout.key]).slice(0, NAMED_KEYS_MAX)
