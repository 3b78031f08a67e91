"""The versions of many keys in order, and the aggregate functions that fold each key's versions into one value.

Each function takes a column's name, the versions that count (`used`) and, of those, the ones that retract. None of them
raises: integers wrap, and a decimal sum wraps within its precision, so a total that fits is exact in whatever order it
is added up.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cached_property
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.format.kinds import SEQUENCE_NUMBER, VALUE_KIND
from rtd.format.words import contiguous, flags, integers
from rtd.rows.order import Indices, Mask, Ranks, combine, firsts, rank, stable_order

# These are the characters that Java takes for white space.
_BLANKS = "\t\n\v\f\r\x1c\x1d\x1e\x1f \u1680\u2028\u2029\u205f\u3000" + "".join(
    chr(code) for code in range(0x2000, 0x200B) if code != 0x2007
)


@dataclass(frozen=True)
class History:
    """A *version* is a place in `order`, which lists rows by key and then by age. Rows are not moved until picked."""

    rows: pa.RecordBatch
    order: Indices
    is_first: Mask
    """Which versions begin a key."""

    @classmethod
    def of(cls, rows: pa.RecordBatch, key_names: Sequence[str], age: Ranks | None = None) -> Self:
        """Order each key's versions by `age`, if given, and then by sequence number."""
        keys = rank([rows.column(name) for name in key_names])
        leading = [keys] if age is None else [keys, age]
        order = stable_order(combine(leading))
        history = cls(rows, order, firsts(keys.codes[order]))
        later = np.flatnonzero(~history.is_first)
        sequences = integers(rows.column(SEQUENCE_NUMBER))
        if (sequences[order[later]] > sequences[order[later - 1]]).all():  # Callers mostly give rows oldest first.
            return history
        return cls(rows, stable_order(combine([*leading, rank([rows.column(SEQUENCE_NUMBER)])])), history.is_first)

    @cached_property
    def starts(self) -> Indices:
        """Each key's first version."""
        return np.flatnonzero(self.is_first)

    @cached_property
    def lasts(self) -> Indices:
        """Each key's last version."""
        return np.asarray(np.append(self.starts[1:], len(self.order))[: len(self.starts)] - 1)

    @cached_property
    def key_numbers(self) -> Indices:
        """Each version's key, counted from 0."""
        return np.cumsum(self.is_first) - 1

    @cached_property
    def versions(self) -> Indices:
        return np.arange(len(self.order))

    @cached_property
    def kinds(self) -> NDArray[Any]:
        return np.asarray(integers(self.rows.column(VALUE_KIND))[self.order])

    @cached_property
    def is_alone(self) -> Mask:
        """Which versions are the only ones of their keys."""
        return np.asarray(self.starts == self.lasts)[self.key_numbers]

    def only(self, mask: Mask) -> "History":
        return History(self.rows, self.order[mask], firsts(self.key_numbers[mask]))

    def is_valid(self, name: str) -> Mask:
        return flags(self.rows.column(name).is_valid())[self.order]

    def last_where(self, mask: Mask) -> Indices:
        """Each key's last version that the mask marks, or -1."""
        return np.maximum.reduceat(np.where(mask, self.versions, -1), self.starts)

    def first_where(self, mask: Mask) -> Indices:
        first = np.minimum.reduceat(np.where(mask, self.versions, len(mask)), self.starts)
        return np.where(first < len(mask), first, -1)

    def greatest_where(self, mask: Mask, ranks: Ranks) -> Indices:
        """Each key's version of the highest rank, the last of them in a tie, or -1."""
        codes = ranks.codes[self.order]
        highest = np.maximum.reduceat(codes * mask, self.starts)
        return self.last_where(mask & (codes == highest[self.key_numbers]))

    def values(self, name: str, versions: Indices) -> pa.Array:
        """A column at these versions, with null for -1."""
        return self.rows.column(name).take(pa.array(self.order[versions], mask=versions < 0))


Function = Callable[[History, str, Mask, Mask], pa.Array]


def last_value(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
    last = history.last_where(used)
    return history.values(name, np.where(retracts[last], -1, last))


def last_non_null_value(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
    return last_value(history, name, used & history.is_valid(name), retracts)


def first_value(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
    return history.values(name, history.first_where(used & ~retracts))


def first_non_null_value(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
    return first_value(history, name, used & history.is_valid(name), retracts)


def extreme(lowest: bool) -> Function:
    def function(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
        ranks = rank([history.rows.column(name)], descending=lowest)
        return history.values(name, history.greatest_where(used & ~retracts & history.is_valid(name), ranks))

    return function


def has_text(column: pa.Array) -> Mask:
    """Which values are neither null nor blank."""
    return flags(pc.not_equal(pc.utf8_trim(column, _BLANKS), "").fill_null(False))


def listagg(delimiter: str, *, is_nullable: bool) -> Function:
    """Blank text is skipped. If nothing else is left the result is null, or empty in a column that cannot be null."""

    def function(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
        kept_alone = history.is_alone & history.is_valid(name)
        used = used & ~retracts & (has_text(history.rows.column(name))[history.order] | kept_alone)
        counts = np.add.reduceat(used, history.starts, dtype=np.int32)
        offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
        items = history.rows.column(name).take(history.order[used])
        lists = pa.ListArray.from_arrays(offsets, items, mask=pa.array((counts == 0) & is_nullable))
        return pc.binary_join(lists, delimiter)

    return function


def total(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
    used = used & history.is_valid(name)
    if pa.types.is_decimal(history.rows.column(name).type):
        return _decimal_total(history, history.values(name, np.where(used, history.versions, -1)), retracts)
    values = _numbers(history, name)
    with np.errstate(all="ignore"):
        nothing = -np.zeros((), values.dtype)  # Adding -0.0 changes no float, not even the sign of a zero.
        terms = np.where(used, np.where(retracts, -values, values), nothing)
        sums = np.add.reduceat(terms, history.starts, dtype=values.dtype)
    return pa.array(sums, mask=history.last_where(used) < 0)


def _decimal_total(history: History, values: pa.Array, retracts: Mask) -> pa.Array:
    kind = values.type
    wide = values.cast(pa.decimal256(76, kind.scale))
    terms = pa.table({"key": history.key_numbers, "term": pc.if_else(retracts, pc.negate(wide), wide)})
    sums = contiguous(terms.group_by("key", use_threads=False).aggregate([("term", "sum")]).sort_by("key")["term_sum"])
    greatest = 10**kind.precision - 1
    beyond = pc.greater(pc.abs(sums), pa.scalar(Decimal(f"{greatest}E-{kind.scale}"), sums.type)).fill_null(False)
    if pc.any(beyond).as_py():
        unscaled = map(int, sums.filter(beyond).view(pa.decimal256(76, 0)).to_pylist())
        wrapped = [Decimal(f"{(value + greatest) % (2 * greatest + 1) - greatest}E-{kind.scale}") for value in unscaled]
        sums = pc.replace_with_mask(sums, beyond, pa.array(wrapped, sums.type))
    return sums.cast(kind)


def product(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
    used = used & history.is_valid(name)
    values = _numbers(history, name)
    first = history.first_where(used & ~retracts)
    with np.errstate(all="ignore"):
        products = np.multiply.reduceat(np.where(used, values, 1), history.starts, dtype=values.dtype)
        # A division rounds, so keys with a retraction go step by step: all of them at once, one version a round.
        keys = np.flatnonzero(history.last_where(used & retracts) >= 0)
        keys = keys[first[keys] >= 0]
        at = first[keys]
        products[keys] = values[at]
        while (going := at < history.lasts[keys]).any():
            keys = keys[going]
            at = at[going] + 1
            before = products[keys]
            after = np.where(retracts[at], _divide(before, values[at]), before * values[at])
            products[keys] = np.where(used[at], after, before)
    return pa.array(products, mask=first < 0)


def _divide(dividends: NDArray[Any], divisors: NDArray[Any]) -> NDArray[Any]:
    if dividends.dtype.kind == "f":
        return np.asarray(dividends / divisors)
    divisors = np.where(divisors == 0, 1, divisors)
    return np.asarray((dividends - np.fmod(dividends, divisors)) // divisors)  # Toward zero, as in Java.


def _numbers(history: History, name: str) -> NDArray[Any]:
    return np.asarray(history.rows.column(name).fill_null(0).to_numpy()[history.order])


FUNCTIONS: dict[str, Function] = {
    "sum": total,
    "product": product,
    "min": extreme(lowest=True),
    "max": extreme(lowest=False),
    "bool_and": extreme(lowest=True),
    "bool_or": extreme(lowest=False),
    "first_value": first_value,
    "first_non_null_value": first_non_null_value,
    "last_value": last_value,
    "last_non_null_value": last_non_null_value,
}
