"""What a scalar type forbids although its Arrow type allows it."""

from datetime import date

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.epochs import too_precise
from rtd.codecs.casting.faults import refuse_where
from rtd.format.types import TICKS_PER_SECOND, TIMESTAMPS, DataType, stored_type

_LENGTHS = ("CHAR", "VARCHAR", "BINARY", "VARBINARY")
_TEMPORAL = ("DATE", "TIME", *TIMESTAMPS)
_FIRST_DAY = (date.min - date(1970, 1, 1)).days
_END_DAY = (date.max - date(1970, 1, 1)).days + 1
_FEW_ROWS = 32


def has_limits(kind: DataType) -> bool:
    """Whether an array of the right Arrow type can still hold values that this type forbids."""
    if kind.is_nested:
        members = (child.type for child in kind.children)
        return kind.root in ("MAP", "MULTISET") or any(not member.nullable or has_limits(member) for member in members)
    return kind.root in _LENGTHS or kind.root in _TEMPORAL


def check_limits(array: pa.Array, kind: DataType) -> None:
    if kind.root in _TEMPORAL:
        _check_temporal(array, kind)
    elif kind.root in _LENGTHS:
        is_text = kind.root.endswith("CHAR")
        lengths = pc.utf8_length(array) if is_text else pc.binary_length(array)
        problem = f"is longer than the {kind.precision} {'characters' if is_text else 'bytes'} of its {kind.root}"
        refuse_where(array, pc.greater(lengths, kind.precision), problem)


def _check_temporal(array: pa.Array, kind: DataType) -> None:
    low = _FIRST_DAY
    high = _END_DAY - 1
    step = 1
    if kind.root != "DATE":
        second = TICKS_PER_SECOND[kind.arrow.unit]
        first_day, end_day = (0, 1) if kind.root == "TIME" else (_FIRST_DAY, _END_DAY)
        low = max(first_day * 86400 * second, -(2**63))
        high = min(end_day * 86400 * second, 2**63) - 1
        step = max(1, second // 10**kind.precision)
    if not (count := len(array)):
        return
    # The raw buffer is the cheap screen. Null slots hold anything, so a suspect gets a second look.
    width = kind.arrow.byte_width
    start = array.offset
    raw = memoryview(array.buffers()[1])[width * start : width * (start + count)].cast("q" if width == 8 else "i")
    if count <= _FEW_ROWS:
        if low <= min(raw) and max(raw) <= high and (step == 1 or not any(tick % step for tick in raw)):
            return
    else:
        ticks = np.asarray(raw)
        if low <= ticks.min() and ticks.max() <= high and (step == 1 or not (ticks % step).any()):
            return
    ticks = array.view(stored_type(kind.arrow)).fill_null(0).to_numpy()
    outside = "is not a time of day" if kind.root == "TIME" else "is outside the years 1 to 9999"
    refuse_where(array, pa.array((ticks < low) | (ticks > high)), outside)
    refuse_where(array, pa.array(ticks % step != 0), *too_precise(kind))
