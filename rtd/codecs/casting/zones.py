"""Instants as a zone's clocks show them, and the reverse.

Arrow's own functions for this stop at the last change of the clocks that the zone's file lists, which is in 2037 at
the latest. So Python gives the offset for each day, and for each second only on the days when the clocks change.
"""

from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.faults import refuse_where
from rtd.format.types import TICKS_PER_SECOND

_EPOCH = datetime(1970, 1, 1)
_SECOND = timedelta(seconds=1)
_DAY_S = 86_400
# Beyond these, Python's dates may overflow. A value outside the years 1 to 9999 is refused later.
_FIRST_S = (datetime(1, 1, 3) - _EPOCH) // _SECOND
_LAST_S = (datetime(9999, 12, 29) - _EPOCH) // _SECOND
_NO_ONE_OFFSET = 10 * _DAY_S


def to_wall_clock(instants: pa.Array, zone_name: str) -> pa.Array:
    zone = ZoneInfo(zone_name)

    def offset_s(moment: datetime) -> int:
        return _offset_s(moment.replace(tzinfo=UTC).astimezone(zone))

    return _shifted(instants, _offsets(instants, offset_s), None)


def to_instants(times: pa.Array, zone_name: str) -> pa.Array:
    zone = ZoneInfo(zone_name)

    def offset_s(moment: datetime) -> int:
        first, second = (_offset_s(moment.replace(tzinfo=zone, fold=fold)) for fold in (0, 1))
        return first if first == second else _NO_ONE_OFFSET

    offsets = _offsets(times, offset_s)
    problem = f"falls in a change of the clocks in {zone_name}; send it with its zone"
    refuse_where(times, pc.and_(pa.array(offsets == _NO_ONE_OFFSET), times.is_valid()), problem)
    return _shifted(times, -offsets, "UTC")


def _offset_s(moment: datetime) -> int:
    return (moment.utcoffset() or timedelta()) // _SECOND


def _offsets(times: pa.Array, offset_s: Callable[[datetime], int]) -> NDArray[np.int64]:
    def at(seconds: NDArray[np.int64]) -> NDArray[np.int64]:
        distinct, picks = np.unique(seconds, return_inverse=True)
        return np.array([offset_s(_EPOCH + second * _SECOND) for second in distinct.tolist()], np.int64)[picks]

    ticks = times.view(pa.int64()).fill_null(0).to_numpy()
    seconds = np.clip(ticks // TICKS_PER_SECOND[times.type.unit], _FIRST_S, _LAST_S)
    midnights = seconds - seconds % _DAY_S
    offsets = at(midnights)
    is_day_of_change = (offsets != at(midnights + _DAY_S)) | (offsets == _NO_ONE_OFFSET)
    offsets[is_day_of_change] = at(seconds[is_day_of_change])
    return offsets


def _shifted(times: pa.Array, offsets: NDArray[np.int64], zone_name: str | None) -> pa.Array:
    unit = times.type.unit
    ticks = pc.add_checked(times.view(pa.int64()), pa.array(offsets * TICKS_PER_SECOND[unit]))
    return ticks.view(pa.timestamp(unit, zone_name))
