"""Aggregate functions over each key's versions.

Each takes the versions that count (`used`) and, of those, the ones that retract. None of them raises: integers wrap as
in Java, and a decimal sum wraps within its precision, so a total that fits is exact in whatever order it is added up.
"""

from collections.abc import Callable
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.format.words import contiguous
from rtd.rows.merging.history import History
from rtd.rows.order import Mask, rank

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


def listagg(delimiter: str) -> Function:
    def function(history: History, name: str, used: Mask, retracts: Mask) -> pa.Array:
        used = used & ~retracts & history.is_valid(name)
        counts = np.add.reduceat(used, history.starts, dtype=np.int32)
        offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
        items = history.rows.column(name).take(history.order[used])
        return pc.binary_join(pa.ListArray.from_arrays(offsets, items, mask=pa.array(counts == 0)), delimiter)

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
