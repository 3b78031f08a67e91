"""Timestamps as counts since 1970, and cutting the digits that a column does not keep."""

from datetime import UTC, datetime, time, timedelta
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.codecs import media
from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError
from rtd.codecs.casting.spelling import Spelling
from rtd.errors import InvalidInputError
from rtd.format.types import parse_type
from tests.codecs.samples import decoded, schema_of

EPOCH = datetime(1970, 1, 1)
NOON = datetime(2024, 7, 1, 12)
NOON_S = 1_719_835_200


def read(values, kind, **spelling):
    return cast_array(pa.array(values), parse_type(kind), Spelling(**spelling)).to_pylist()


@given(st.datetimes(), st.sampled_from(["s", "ms", "us", "ns"]), st.integers(0, 6))
def test_counts_texts_and_timestamps_are_cut_alike(moment, unit, digits):
    microseconds = (moment - EPOCH) // timedelta(microseconds=1)
    count = Decimal(microseconds).scaleb({"s": -6, "ms": -3, "us": 0, "ns": 3}[unit])
    cut = moment.replace(microsecond=moment.microsecond - moment.microsecond % 10 ** (6 - digits))
    for value in (f"{count:f}", moment, moment.isoformat(timespec="microseconds") + "000"):
        assert read([None, value], f"TIMESTAMP({digits})", time_unit=unit, cut_digits=True) == [None, cut]
        if cut == moment:
            assert read([value], f"TIMESTAMP({digits})", time_unit=unit) == [moment]
        else:
            with pytest.raises(BadValueError, match="cut_digits=True"):
                read([value], f"TIMESTAMP({digits})", time_unit=unit)


@pytest.mark.parametrize("count", [NOON_S, float(NOON_S), Decimal(NOON_S), str(NOON_S), "1.7198352e9"])
def test_a_count_needs_its_unit_and_is_an_instant(count):
    with pytest.raises(BadValueError, match="time_unit="):
        read([count], "TIMESTAMP(3)")
    assert read([count], "TIMESTAMP(3)", time_unit="s") == [NOON]
    assert read([count], "TIMESTAMP(3)", time_unit="s", time_zone="Europe/Paris") == [NOON.replace(hour=14)]
    assert read([count], "TIMESTAMP_LTZ(3)", time_unit="s", time_zone="Asia/Tokyo") == [NOON.replace(tzinfo=UTC)]


@pytest.mark.parametrize("count", [NOON_S * 1000, NOON_S * 10**9, str(2**64), "1e30", float("nan")])
def test_a_count_in_another_unit_is_refused(count):
    with pytest.raises(BadValueError, match=r"out of range|outside the years|cannot be stored") as refused:
        read([None, count], "TIMESTAMP(6)", time_unit="s")
    assert refused.value.index == 1


@pytest.mark.parametrize("counts", [pa.array([NOON_S], pa.float64()).cast(pa.float32()), pa.array([NOON_S * 1e9])])
def test_a_float_that_is_too_coarse_for_its_count_is_refused(counts):
    with pytest.raises(BadValueError, match="too large to be sure"):
        read(counts, "TIMESTAMP(6)", time_unit="ns")


@pytest.mark.parametrize("value", [[NOON_S], f"[{NOON_S}]"])
def test_the_zone_applies_inside_json_text_too(value):
    assert read([value], "ARRAY<TIMESTAMP(0)>", time_unit="s", time_zone="Europe/Paris") == [[NOON.replace(hour=14)]]


def test_times_of_day_and_nested_values_are_cut_too():
    for value in ("12:00:00.123999999999", time(12, 0, 0, 123999)):
        assert read([value], "TIME(3)", cut_digits=True) == [time(12, 0, 0, 123000)]
    assert read(["2024-07-01T14:00:00.9+0200"], "TIMESTAMP_LTZ(0)", cut_digits=True) == [NOON.replace(tzinfo=UTC)]
    for value in ([NOON_S + 0.5], f"[{NOON_S}.5]"):
        assert read([value], "ARRAY<TIMESTAMP(0)>", time_unit="s", cut_digits=True) == [[NOON]]


@pytest.mark.parametrize("copies", [1, 1000])
def test_each_column_may_have_its_own_unit_and_dates_may_stand_among_counts(copies):
    schema = schema_of(a="TIMESTAMP(3)", b="TIMESTAMP(3)")
    bodies = {
        media.CSV: "a,b\n" + f"{NOON_S},{NOON_S}000\n{NOON},{NOON}\n" * copies,
        media.NDJSON: f'{{"a": {NOON_S}, "b": {NOON_S}000}}\n{{"a": "{NOON}", "b": "{NOON}"}}\n' * copies,
    }
    for media_type, body in bodies.items():
        assert (
            decoded(body, media_type, schema, time_unit="s,b=ms").to_pylist() == [{"a": NOON, "b": NOON}] * 2 * copies
        )
        with pytest.raises(InvalidInputError, match="there is no column 'c'"):
            decoded(body, media_type, schema, time_unit="s,c=ms")
