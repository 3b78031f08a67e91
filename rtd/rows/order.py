"""Paimon's order of keys, for whole columns.

Any list of columns is reduced to one unsigned integer a row that compares as the rows do. NumPy sorts integers several
times faster than Arrow sorts anything, so string and composite keys cost little more than plain ones.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.format.words import ByteWords, Words, flags, integers, is_bytes

Indices = NDArray[np.intp]
Mask = NDArray[np.bool_]

_SAMPLE_ROWS = 256


class Ranks(NamedTuple):
    """Equal rows have equal codes, and greater rows greater ones. Codes from different calls do not compare."""

    codes: Words
    bits: int
    """Only so many of the low bits of a code are used."""


def rank(columns: Sequence[pa.Array], descending: bool = False) -> Ranks:
    """Rank rows column by column. Nulls come first in either direction."""
    return combine(_rank_column(column, descending) for column in columns)


def combine(parts: Iterable[Ranks]) -> Ranks:
    """Rank by the first part, then by the next, and so on."""
    total, *rest = parts
    for part in rest:
        if total.bits + part.bits > 64:
            total = _dense(total)
        if total.bits + part.bits > 64:
            part = _dense(part)
        total = Ranks(total.codes << np.uint64(part.bits) | part.codes, total.bits + part.bits)
    return total


def stable_order(ranks: Ranks) -> Indices:
    """The row numbers in rising rank. Ties keep their order."""
    codes = ranks.codes
    if (codes[:-1] <= codes[1:]).all():
        return np.arange(len(codes))
    row_bits = len(codes).bit_length()
    # Sorting values that carry their row number is much faster than an indirect sort.
    packed = combine([ranks, Ranks(np.arange(len(codes), dtype=np.uint64), row_bits)]).codes
    packed.sort()
    packed &= (1 << row_bits) - 1
    return packed.view(np.intp)


def firsts(sorted_codes: NDArray[np.integer]) -> Mask:
    """Where each stretch of equal codes begins."""
    mask = np.ones(len(sorted_codes), np.bool_)
    np.not_equal(sorted_codes[1:], sorted_codes[:-1], out=mask[1:])
    return mask


def groups(columns: Sequence[pa.Array]) -> tuple[Indices, Indices]:
    """The stable order of the rows, and where in that order each distinct value begins."""
    ranks = rank(columns)
    order = stable_order(ranks)
    return order, np.flatnonzero(firsts(ranks.codes[order]))


def _rank_column(column: pa.Array, descending: bool) -> Ranks:
    if column.null_count:
        valid = flags(column.is_valid())
        present = _rank_column(column.drop_null(), descending)
        codes = np.zeros(len(column), np.uint64)
        codes[valid] = present.codes
        return combine([Ranks(valid.astype(np.uint64), 1), Ranks(codes, present.bits)])
    ranks = _rank_bytes(column) if is_bytes(column.type) else _rank_numbers(column)
    return Ranks((1 << ranks.bits) - 1 - ranks.codes, ranks.bits) if descending else ranks


def _rank_numbers(column: pa.Array) -> Ranks:
    values = integers(column)
    if pa.types.is_floating(column.type):  # As in Java: -0.0 is below 0.0, and every NaN is highest.
        highest = np.iinfo(values.dtype).max
        values = np.where(np.isnan(column.to_numpy()), highest, np.where(values < 0, values ^ highest, values))
    if values.ndim == 1:
        return _from_lowest(values)
    low, high = values.T  # A decimal has two words, and mostly its high one only repeats the sign.
    if (high == low >> 63).all():
        return _from_lowest(low)
    return combine([_from_lowest(high), Ranks(low.astype(np.uint64), 64)])


def _from_lowest(values: NDArray[np.integer]) -> Ranks:
    """Rank integers by their distance from the lowest."""
    if not len(values):
        return Ranks(values.astype(np.uint64), 0)
    low = int(values.min())
    codes = np.subtract(values, np.uint64(low % 2**64), dtype=np.uint64, casting="unsafe")
    return Ranks(codes, (int(values.max()) - low).bit_length())


def _rank_bytes(column: pa.Array) -> Ranks:
    """A long column of few values is ranked through a dictionary, which is several times as quick."""
    if len(column) > 4 * _SAMPLE_ROWS and _has_few_values(column):
        encoded = column.dictionary_encode()
        distinct = _dense(_rank_distinct_bytes(encoded.dictionary))
        return Ranks(distinct.codes[integers(encoded.indices)], distinct.bits)
    return _rank_distinct_bytes(column)


def _has_few_values(column: pa.Array) -> bool:
    sample = column.take(np.arange(_SAMPLE_ROWS) * (len(column) // _SAMPLE_ROWS))
    return len(pc.unique(sample)) < _SAMPLE_ROWS * 0.98


def _rank_distinct_bytes(column: pa.Array) -> Ranks:
    """Sort by the first eight bytes that can differ, and leave to Arrow only the rows that tie on them."""
    text = ByteWords(column)
    start = _common_prefix(text)
    heads = text.word(start).byteswap()
    if text.longest - start < 8:  # The head is the whole value, and its last byte is free for the length.
        spare = 8 * (7 - (text.longest - start))
        return _from_lowest(heads >> spare | (text.lengths - start).view(np.uint64))
    order = np.argsort(heads)
    new = firsts(heads[order])
    tied = np.flatnonzero(~(new & np.append(new[1:], True)))
    if len(tied):
        values = column.take(order[tied])
        exact = pc.sort_indices(values)
        order[tied] = order[tied][integers(exact)]
        values = values.take(exact)
        new[tied[1:]] = flags(pc.not_equal(values[1:], values[:-1]))
    return _numbered(order, new)


def _common_prefix(text: ByteWords) -> int:
    """How many leading bytes are the same in all values."""
    for position in range(0, text.shortest, 8):
        words = text.word(position)
        if differing := int(np.bitwise_or.reduce(words ^ words[0])):
            lowest_bit = (differing & -differing).bit_length() - 1
            return min(position + lowest_bit // 8, text.shortest)
    return text.shortest


def _dense(ranks: Ranks) -> Ranks:
    """The same order in as few bits as the number of distinct values needs."""
    if ranks.bits <= len(ranks.codes).bit_length():
        return ranks
    order = np.argsort(ranks.codes)
    return _numbered(order, firsts(ranks.codes[order]))


def _numbered(order: Indices, new: Mask) -> Ranks:
    """Ranks that count up from 0 along `order`, by one at each place that `new` marks."""
    codes = np.empty(len(order), np.uint64)
    codes[order] = np.cumsum(new) - 1
    return Ranks(codes, max(int(np.count_nonzero(new)) - 1, 0).bit_length())
