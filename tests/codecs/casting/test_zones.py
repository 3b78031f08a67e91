"""A named zone gives the same times to Arrow's timestamps, to counts and to texts, in every year."""

from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError
from rtd.codecs.casting.spelling import Spelling
from rtd.format.types import parse_type


def read(values, kind, zone):
    return cast_array(pa.array(values), parse_type(kind), Spelling(time_zone=zone, time_unit="s")).to_pylist()


@pytest.mark.parametrize("zone", ["Europe/Paris", "Australia/Lord_Howe", "America/Sao_Paulo", "Pacific/Apia"])
@pytest.mark.parametrize("year", [1911, 2011, 2040, 9000])
def test_each_hour_of_a_year_is_as_python_has_it(zone, year):
    clocks = ZoneInfo(zone)
    hours = [datetime(year, 1, 1) + timedelta(hours=hour, minutes=15) for hour in range(365 * 24)]
    instants = [hour.replace(tzinfo=UTC) for hour in hours]
    shown = [instant.astimezone(clocks).replace(tzinfo=None) for instant in instants]
    assert read([None, *instants], "TIMESTAMP(6)", zone) == [None, *shown]
    assert read([int(instant.timestamp()) for instant in instants], "TIMESTAMP(6)", zone) == shown

    local = [hour.replace(tzinfo=clocks) for hour in hours]
    clear = [time for time in local if time.utcoffset() == time.replace(fold=1).utcoffset()]
    expected = [time.astimezone(UTC) for time in clear]
    assert read([time.replace(tzinfo=None) for time in clear], "TIMESTAMP_LTZ(6)", zone) == expected
    for unclear in (time for time in local if time.utcoffset() != time.replace(fold=1).utcoffset()):
        with pytest.raises(BadValueError, match="change of the clocks"):
            read([unclear.replace(tzinfo=None)], "TIMESTAMP_LTZ(6)", zone)
