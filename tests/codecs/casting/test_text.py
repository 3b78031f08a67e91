import re
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError
from rtd.codecs.casting.spelling import Spelling
from rtd.format.types import parse_type


def read(texts, kind, spelling=None):
    return cast_array(pa.array(texts), parse_type(kind), spelling or Spelling()).to_pylist()


@pytest.mark.parametrize(
    ("kind", "value", "texts"),
    [
        ("BIGINT", 1200, ["1200", " 1200 ", "+1200", "1200.0", "1.2e3", "1,200.00", "1\xa0200", "1'200", "01200"]),
        ("BIGINT", 2**63 - 1, ["9223372036854775807", "9223372036854775807.0", "9.223372036854775807e18"]),
        ("INT", 12, ["\uff11\uff12"]),
        ("DOUBLE", -1234.5, ["-1234.5", "-1234,5", "-1.234,5", "(1,234.5)", "1234.5-", "\u22121 234,5"]),
        ("DECIMAL(38, 2)", Decimal("9" * 36 + ".10"), ["9" * 36 + ".1", "9" * 36 + ".1000"]),
        ("BOOLEAN", True, ["true", "TRUE", "t", "Yes", "1"]),
        ("BYTES", b"\xff", ["/w=="]),
        ("DATE", date(2024, 1, 31), ["2024-01-31", "2024/1/31", "1/31/2024", "31/01/2024", "31.01.2024"]),
        ("DATE", date(2024, 9, 3), ["3 Sep 2024", "03-SEP-2024", "September 3, 2024", "3.9.2024", "2024-09-03 00:00"]),
        ("TIME(3)", time(0, 5), ["00:05", "0:05:00.000", "12:05 AM"]),
        ("TIMESTAMP(6)", datetime(2024, 1, 31, 13), ["2024-01-31 13:00:00.000000000", "1/31/2024 1:00 PM"]),
        (
            "TIMESTAMP_LTZ(0)",
            datetime(2024, 1, 31, 13, tzinfo=UTC),
            ["2024-01-31T13:00:00Z", "2024-01-31 18:30:00+0530", "31/01/2024 08:00 -05", "Wed, 31 Jan 2024 13:00 GMT"],
        ),
    ],
)
def test_the_usual_spellings_give_one_value(kind, value, texts):
    assert [read([text], kind)[0] for text in texts] == [value] * len(texts)


@pytest.mark.parametrize(
    ("kind", "text", "message"),
    [
        ("TINYINT", "0xFF", "not a number"),
        ("INT", "1_000", "not a number"),
        ("INT", "1\xb2", "not a number"),
        ("INT", "", "not a number"),
        ("INT", "1e9999", "out of range"),
        ("INT", "1,234", "decimal='.' reads it as 1234; decimal=',' reads it as 1.234"),
        ("DOUBLE", "1e400", "out of range"),
        ("FLOAT", "1e39", "out of range"),
        ("DOUBLE", "1,2,3", "not a number"),
        ("DOUBLE", "12 kg", "not a number"),
        ("DECIMAL(38, 10)", "9" * 37, "out of range"),
        ("DECIMAL(10, 2)", "1e-100", "more decimal places"),
        ("DECIMAL(10, 2)", "NaN", "cannot be stored"),
        ("BYTES", "abc", "not base64"),
        (
            "DATE",
            "01/02/2024",
            "date_order='dmy' reads it as 2024-02-01; date_order='mdy' reads it as 2024-01-02",
        ),
        ("DATE", "1/31/24", "four digits"),
        ("DATE", "2023-02-29", "not a date"),
        ("DATE", "45322", "not a date"),
        ("DATE", "0000-01-01", "outside the years"),
        ("TIMESTAMP(3)", "2024-01-01 00:00:00.0001", "more than the 3 digits"),
        ("TIMESTAMP(6)", "2024-01-01T00:00:00Z", "time_zone="),
        ("TIMESTAMP_LTZ(6)", "2024-01-01T00:00:00", "time_zone="),
        ("TIMESTAMP_LTZ(6)", "2024-01-01 00:00 EST", "not a date"),
    ],
)
def test_text_that_does_not_fit_is_refused(kind, text, message):
    with pytest.raises(BadValueError, match=re.escape(message)) as caught:
        read([None, text], kind)
    assert caught.value.index == 1


def test_a_point_before_an_exponent_is_not_in_doubt_whatever_stands_beside_it():
    assert read(["1.234e2", "(1)"], "DOUBLE", Spelling(doubts_point=True)) == [123.4, -1]


def test_other_values_settle_an_ambiguous_one():
    assert read(["1.234", "1,234", "5,5"], "DOUBLE") == [1234, 1.234, 5.5]
    assert read(["1,234", "5.5"], "DOUBLE") == [1234, 5.5]
    assert read(["01/02/2024", "13/02/2024"], "DATE")[0] == date(2024, 2, 1)


@pytest.mark.parametrize(
    ("kind", "first", "later"),
    [("DOUBLE", "1.234", "5,5"), ("DOUBLE", "5,5", "5.5"), ("DATE", "1/13/2024", "13/1/2024")],
)
def test_a_column_cannot_change_its_convention(kind, first, later):
    spelling = Spelling()
    read([first], kind, spelling)
    with pytest.raises(BadValueError, match=r"decimal=|date_order="):
        read([later], kind, spelling)


def test_a_named_zone_is_applied_but_not_guessed_at_a_change_of_clocks():
    paris = Spelling(time_zone="Europe/Paris")
    assert read(["2024-07-01 12:00"], "TIMESTAMP_LTZ(0)", paris) == [datetime(2024, 7, 1, 10, tzinfo=UTC)]
    assert read(["2024-07-01 10:00Z"], "TIMESTAMP(0)", paris) == [datetime(2024, 7, 1, 12)]
    for text in ("2024-10-27 02:30", "2024-03-31 02:30"):
        with pytest.raises(BadValueError, match="change of the clocks"):
            read([text], "TIMESTAMP_LTZ(0)", paris)


DIGITS = st.text("0123456789", min_size=1, max_size=42)
DECIMALS = st.tuples(
    st.sampled_from(["", "-"]),
    DIGITS,
    st.just("") | DIGITS.map(".{}".format),
    st.just("") | st.integers(-99, 99).map("e{}".format),
).map("".join)


@given(DECIMALS, st.integers(0, 38))
def test_a_decimal_is_exact_or_refused(text, scale):
    numerator, denominator = Decimal(text).as_integer_ratio()
    digits, lost = divmod(abs(numerator) * 10**scale, denominator)
    if lost or digits >= 10**38:
        with pytest.raises(BadValueError):
            read([text], f"DECIMAL(38, {scale})")
    else:
        assert read([text], f"DECIMAL(38, {scale})") == [Decimal(text)]
