import random
from datetime import UTC, date, datetime, time
from decimal import Decimal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.sources.debezium import EventOptions, decode_body, decoder
from tests.support.debezium import UNAVAILABLE, b64, decimal_type, envelope, lines, struct, typed, unscaled
from tests.support.tables import definition

CASES = 400
MONEY, INSTANT = "DECIMAL(10, 2)", "TIMESTAMP(6) WITH LOCAL TIME ZONE"
VARIABLE = struct({"scale": "int32", "value": "bytes"}, "io.debezium.data.VariableScaleDecimal")
MOMENT = datetime(2018, 6, 20, 15, 13, 16, 945000)
DAY = {"year": 2018, "month": 6, "day": 20}
CLOCK = {"hour": 15, "minute": 13, "second": 16, "nanos": 945000000}
DURATION = {"years": 0, "months": 1, "days": 2, "hours": -3, "minutes": 0, "seconds": 0, "nanos": -500000000}


def structured(name):
    return struct({}, f"io.debezium.time.Structured{name}")


def temporal(kind, name):
    return typed(kind, f"io.debezium.time.{name}")


def event(value, declared, op="c"):
    return envelope(op, {"id": 1, "v": value}, fields=declared and {"id": "int32", "v": declared})


@pytest.mark.parametrize(
    ("kind", "declared", "options", "value", "expected"),
    [
        (MONEY, None, {}, "BNI=", Decimal("12.34")),
        (MONEY, None, {}, "/2o=", Decimal("-1.50")),
        (MONEY, None, {}, {"scale": 1, "value": "Dw=="}, Decimal("1.50")),
        (MONEY, None, {}, {"scale": -2, "value": "Dw=="}, Decimal(1500)),
        (MONEY, None, {}, "12.34", Decimal("12.34")),
        (MONEY, None, {}, 12.34, Decimal("12.34")),
        (MONEY, None, {}, 1234, Decimal(1234)),
        (MONEY, None, {"decimal_mode": "string"}, "1234", Decimal(1234)),
        (MONEY, None, {"decimal_mode": "precise"}, "1234", Decimal("-26588.24")),
        (MONEY, "string", {}, "1234", Decimal(1234)),
        (MONEY, decimal_type(10, 2), {}, "1234", Decimal("-26588.24")),
        (MONEY, decimal_type(5, 1), {}, "BNI=", Decimal("123.4")),
        (MONEY, decimal_type(10, 2), {}, 12.34, Decimal("12.34")),
        ("DECIMAL(38, 10)", decimal_type(38, 10), {}, unscaled("-1e-10", 10), Decimal("-1e-10")),
        ("DECIMAL(38, 0)", None, {}, unscaled("9" * 38, 0), Decimal("9" * 38)),
        ("DOUBLE", decimal_type(10, 2), {}, "BNI=", 12.34),
        ("DOUBLE", None, {}, "Infinity", float("inf")),
        ("BIGINT", decimal_type(20, 0), {}, "BNI=", 1234),
        ("STRING", VARIABLE, {}, {"scale": 1, "value": "Dw=="}, "1.5"),
        ("STRING", None, {}, {"scale": 1, "value": "Dw=="}, "1.5"),
        ("DATE", None, {}, -1, date(1969, 12, 31)),
        ("DATE", temporal("int32", "Date"), {}, 17702, MOMENT.date()),
        ("DATE", temporal("string", "IsoDate"), {}, "2018-06-20Z", MOMENT.date()),
        ("STRING", temporal("int32", "Date"), {}, 17702, "2018-06-20"),
        ("TIME(3)", temporal("int32", "Time"), {}, 54796945, MOMENT.time()),
        ("TIME(3)", temporal("int64", "MicroTime"), {}, 54796945000, MOMENT.time()),
        ("TIME(3)", temporal("int64", "NanoTime"), {}, 54796945000000, MOMENT.time()),
        ("TIME(3)", temporal("string", "IsoTime"), {}, "15:13:16Z", time(15, 13, 16)),
        ("BIGINT", temporal("int64", "MicroTime"), {}, 54796945104, 54796945104),
        ("TIMESTAMP(6)", temporal("int64", "Timestamp"), {"time_unit": "ns"}, 1529507596945, MOMENT),
        ("TIMESTAMP(3)", temporal("int64", "MicroTimestamp"), {}, 1529507596945000, MOMENT),
        ("TIMESTAMP(6)", temporal("int64", "NanoTimestamp"), {}, 1529507596945000000, MOMENT),
        ("TIMESTAMP(6)", typed("int64", "org.apache.kafka.connect.data.Timestamp"), {}, 1529507596945, MOMENT),
        ("TIMESTAMP(6)", temporal("string", "IsoTimestamp"), {}, "2018-06-20T15:13:16.945Z", MOMENT),
        ("TIMESTAMP(6)", None, {"time_unit": "us"}, -1, datetime(1969, 12, 31, 23, 59, 59, 999999)),
        ("TIMESTAMP(6)", None, {"time_unit": "us,v=ms"}, 1529507596945, MOMENT),
        (INSTANT, None, {}, "2018-06-20T17:13:16.945+02:00", MOMENT.replace(tzinfo=UTC)),
        (INSTANT, None, {"time_unit": "ms", "time_zone": "UTC"}, 1529507596945, MOMENT.replace(tzinfo=UTC)),
        ("STRING", None, {}, "2018-06-20T15:13:16Z", "2018-06-20T15:13:16Z"),
        ("STRING", temporal("int64", "MicroTime"), {}, 30 * 3600 * 10**6, "30:00:00.000000"),
        ("STRING", temporal("int64", "NanoTime"), {}, 54796945104100, "15:13:16.945104100"),
        ("STRING", temporal("int32", "Time"), {}, -1, "-00:00:00.001"),
        ("STRING", temporal("int64", "NanoTimestamp"), {}, 1529507596945104100, "2018-06-20 15:13:16.945104100"),
        ("STRING", temporal("int64", "MicroTimestamp"), {}, -9223372036832400000, "-infinity"),
        ("TIMESTAMP(6)", None, {}, 0, datetime(1970, 1, 1)),
        ("TIMESTAMP(6)", None, {}, 1529507596945000000, MOMENT),
        ("TIME(3)", None, {}, 54796945000000, MOMENT.time()),
        ("DATE", None, {}, DAY | {"specialValue": None}, MOMENT.date()),
        ("TIME(3)", structured("Time"), {}, CLOCK | {"precision": 3}, MOMENT.time()),
        ("TIMESTAMP(6)", structured("Timestamp"), {}, DAY | CLOCK, MOMENT),
        (INSTANT, None, {}, DAY | CLOCK | {"hour": 13, "offsetSeconds": -7200}, MOMENT.replace(tzinfo=UTC)),
        ("STRING", structured("ZonedTime"), {}, CLOCK | {"offsetSeconds": 19800}, "15:13:16.945+05:30"),
        ("STRING", structured("Date"), {}, {"year": None, "specialValue": "NEGATIVE_INFINITY"}, "-infinity"),
        ("STRING", structured("Duration"), {}, DURATION, "P0Y1M2DT-3H0M-0.5S"),
        ("DOUBLE", VARIABLE, {}, {"scale": 0, "value": unscaled("1e80", 0)}, 1e80),
        ("DOUBLE", "string", {}, "NEGATIVE_INFINITY", float("-inf")),
        ("BYTES", None, {}, "00ff12", b"\0\xff\x12"),
        ("BYTES", None, {}, "-_8=", b"\xfb\xff"),
        ("BYTES", None, {}, "AP8=", b"\0\xff"),
        ("BYTES", None, {}, "", b""),
        ("BYTES", "bytes", {}, "beef", b"m\xe7\x9f"),
        ("BYTES", "string", {"binary_mode": "hex"}, "beef", b"\xbe\xef"),
        ("BYTES", None, {"binary_mode": "base64-url-safe"}, "-_8=", b"\xfb\xff"),
        (f"ARRAY<{MONEY}>", typed("array", items=decimal_type(5, 1)), {}, [None, "Dw=="], [None, Decimal("1.5")]),
        ("ARRAY<DATE>", None, {}, [0, None], [date(1970, 1, 1), None]),
        ("ROW<day DATE, wkb BYTES>", None, {}, {"day": 0, "wkb": "AQ=="}, {"day": date(1970, 1, 1), "wkb": b"\1"}),
        ("MAP<STRING, DATE>", None, {}, {"a": 0}, [("a", date(1970, 1, 1))]),
        ("MAP<INT, STRING>", None, {}, [[1, "a"]], [(1, "a")]),
        ("MAP<STRING, STRING>", None, {}, '{"a": "b"}', [("a", "b")]),
    ],
)
def test_a_value_is_decoded(decode, kind, declared, options, value, expected):
    events = decode({"v": kind}, event(None, declared), event(value, declared), **options)
    assert events.rows["v"].to_pylist() == [None, expected]


@pytest.mark.parametrize(
    ("kind", "declared", "value", "message"),
    [
        (MONEY, None, "1234", "'1234' is valid both as base64 and as digits; set decimal-mode"),
        ("BIGINT", None, "1234", "may be base64 of a decimal.*decimal-mode"),
        (MONEY, None, "NAN", "cannot be stored as DECIMAL"),
        (MONEY, None, "", "is empty"),
        (MONEY, None, unscaled("100000000", 2), "out of range"),
        (MONEY, None, b64(b"\1" * 40), "too many digits"),
        (MONEY, None, {"scale": 3, "value": "Dw=="}, "more decimal places"),
        (MONEY, None, {"scale": 10**9, "value": "Dw=="}, "scale of 1000000000"),
        (MONEY, None, {"value": "Dw=="}, 'needs a "scale"'),
        (MONEY, decimal_type(10, 2), "12.34", "is not base64"),
        ("TIMESTAMP(6)", None, 1529507596945, "set time-unit"),
        ("TIME(3)", None, 1000, "set time-unit"),
        ("TIME(3)", temporal("int64", "MicroTime"), 1001, "more than the 3 digits"),
        ("TIME(3)", temporal("int64", "MicroTime"), 86400 * 10**6, "not a time of day"),
        ("TIMESTAMP(6)", temporal("int64", "MicroTimestamp"), 9223372036825200000, "outside the years"),
        ("TIMESTAMP(6)", temporal("int64", "NanoTimestamp"), 2**63 - 1, "infinity"),
        ("TIMESTAMP(6)", None, "2018-06-20T15:13:16Z", "time_zone="),
        ("TIMESTAMP(6)", None, {"year": 2018}, "structured"),
        (INSTANT, temporal("int64", "MicroTimestamp"), 0, "time_zone="),
        ("DATE", None, 1529507596945, "outside the years"),
        ("TIMESTAMP(6)", None, 9223372036825200000, "set time-unit"),
        ("TIMESTAMP(6)", temporal("int64", "NanoTimestamp"), 1529507596945104100, "more than the 6 digits"),
        ("STRING", temporal("int64", "MicroTimestamp"), 2**62, "outside the years"),
        ("STRING", temporal("int64", "MicroTime"), -(2**63), "too long for a time"),
        ("STRING", VARIABLE, {"scale": 3000, "value": "Dw=="}, "scale of 3000"),
        ("DATE", temporal("int32", "Year"), 2018, "one of numbers"),
        ("DATE", None, DAY | {"month": 0}, "not a date"),
        ("BIGINT", typed("bytes", "io.debezium.data.Bits"), "1234", "must be BYTES"),
        ("DATE", None, 1.5, "not a date"),
        ("BYTES", None, "beef", "set binary-mode"),
        ("INT", None, 2**31, "out of range"),
        ("BIGINT", None, 2**63, "out of range"),
        ("STRING", None, "\ud800", "not valid Unicode"),
    ],
)
def test_a_refusal_names_the_line_the_column_and_the_cause(decode, kind, declared, value, message):
    with pytest.raises(InvalidInputError, match=f"^line 3, column 'v': .*{message}"):
        decode({"v": kind}, event(None, declared), b"", event(value, declared))


def test_one_column_may_mix_the_forms_of_a_decimal(decode):
    values = ["BNI=", {"scale": 1, "value": "Dw=="}, None, "/2o=", 7, {"scale": 0, "value": "Dw=="}, "0.5"]
    found = decode({"v": MONEY}, *(event(value, None) for value in values)).rows["v"].to_pylist()
    assert list(map(str, found)) == ["12.34", "1.50", "None", "-1.50", "7.00", "15.00", "0.50"]


@pytest.mark.parametrize(
    ("kind", "real", "placeholder"),
    [
        ("VARCHAR(3)", "abc", UNAVAILABLE),
        ("STRING", "{}", f'{{"{UNAVAILABLE}":"{UNAVAILABLE}"}}'),
        ("BYTES", "AP8=", b64(UNAVAILABLE.encode())),
        ("BYTES", "AP8=", UNAVAILABLE),
        ("ARRAY<STRING>", [UNAVAILABLE, "more"], [UNAVAILABLE]),
        ("ARRAY<STRING>", [], ["b68a35a7-17ad-35b3-af2a-ae46edb4545a"]),
        ("ARRAY<BYTES>", ["AP8="], [b64(UNAVAILABLE.encode())]),
        ("ARRAY<INT>", [95, None], list(UNAVAILABLE.encode())),
        ("MAP<STRING, STRING>", {"a": UNAVAILABLE}, {UNAVAILABLE: UNAVAILABLE}),
    ],
)
def test_a_placeholder_is_marked_and_differs_from_null(decode, kind, real, placeholder):
    events = decode({"v": kind}, *(event(value, None, "u") for value in (real, placeholder, None)))
    assert events.unchanged["v"].tolist() == [False, True, False]
    assert events.rows["v"].is_null().to_pylist() == [False, True, True]


def test_the_placeholder_can_be_another(decode):
    events = decode({"v": "STRING"}, event("?", None, "u"), event(UNAVAILABLE, None, "u"), placeholder="?")
    assert events.rows["v"].to_pylist() == [None, UNAVAILABLE]


@pytest.mark.parametrize(
    ("kind", "options", "placeholder"),
    [
        ("BYTES", {"binary_mode": "hex"}, UNAVAILABLE.encode().hex()),
        ("STRING", {}, UNAVAILABLE.encode().hex()),
        ("BYTES", {"placeholder": "hex:fbff", "binary_mode": "hex"}, "fbff"),
        ("BYTES", {"placeholder": "hex:fbff", "binary_mode": "base64-url-safe"}, "-_8="),
        ("STRING", {"placeholder": "hex:3f3f"}, "??"),
        ("STRING", {"placeholder": "hex:3f3f"}, "hex:3f3f"),
        ("STRING", {"placeholder": "hex:1F"}, '{"\\u001F":"\\u001F"}'),
    ],
)
def test_a_placeholder_is_known_in_each_connectors_spelling(decode, kind, options, placeholder):
    events = decode({"v": kind}, event("3f3f", "bytes", "u"), event(placeholder, None, "u"), **options)
    assert events.unchanged["v"].tolist() == [False, True]


def decoded(kind, values, **options):
    schema = TableDefinition.from_json(definition({"id": "INT", "v": kind}, ["id"])).to_schema("", 0)
    body = lines(*(event(value, None) for value in values))
    return decode_body(body, schema, EventOptions(**options), limit_bytes=1 << 20).rows["v"].to_pylist()


@given(st.lists(st.binary(max_size=9), min_size=1))
def test_any_bytes_come_back(values):
    assert decoded("BYTES", map(b64, values), binary_mode="base64") == values
    assert decoded("BYTES", [value.hex().upper() for value in values], binary_mode="hex") == values


@given(st.lists(st.integers(1 - 10**38, 10**38 - 1), min_size=1), st.integers(0, 38))
def test_any_unscaled_decimal_comes_back(wholes, scale):
    numbers = [Decimal(f"{whole}e-{scale}") for whole in wholes]
    texts = [unscaled(number, scale) for number in numbers]
    assert decoded(f"DECIMAL(38, {scale})", texts, decimal_mode="precise") == numbers


def test_any_value_in_any_column_is_stored_or_refused_alike_by_both_parsers(monkeypatch):
    kinds = [MONEY, INSTANT, "STRING", "BYTES", "INT", "FLOAT", "BOOLEAN", "DATE", "TIME(3)", "TIMESTAMP(3)"]
    kinds += ["ARRAY<INT>", "ARRAY<ARRAY<DATE>>", "MAP<STRING, BYTES>", "ROW<scale INT, value STRING>"]
    schemas = [
        TableDefinition.from_json(definition({"id": "INT", "v": kind}, ["id"])).to_schema("", 0) for kind in kinds
    ]
    declared = [None, "string", "bytes", VARIABLE, decimal_type(10, 2), typed("array", items=typed("int32"))]
    declared += [temporal("int64", name) for name in ("Date", "Time", "NanoTime", "Timestamp", "NanoTimestamp")]
    values = [None, True, 0, -1, 2**40, 2**63 - 2, 2**70, 0.5, 1e300, "", "Dw==", "12", "é", "2018-06-20", UNAVAILABLE]
    values += [[], [None], [1], ["a"], [[0]], [["a", "Dw=="]], [{}], {}, {"a": None}, {"scale": 1, "value": "Dw=="}]
    values += [{"scale": "1", "value": 1}, {"scale": None, "value": None}, {"scale": -70, "value": "Dw=="}]
    chance, stored = random.Random(3), 0
    for _ in range(CASES):
        schema, declaration = chance.choice(schemas), chance.choice(declared)
        body = lines(*(event(value, declaration) for value in chance.sample(values, chance.choice([1, 1, 2]))))
        options, outcomes = EventOptions(time_unit=chance.choice([None, "ms"])), []
        for events_min in (1, 1 << 30):
            monkeypatch.setattr(decoder, "_COLUMNAR_EVENTS_MIN", events_min)
            try:
                outcomes.append(decode_body(body, schema, options, limit_bytes=1 << 20).rows)
            except InvalidInputError as error:
                outcomes.append(str(error))
        assert type(outcomes[0]) is type(outcomes[1]), (schema.fields[1].type, declaration, body, outcomes)
        assert outcomes[0] == outcomes[1]
        stored += not isinstance(outcomes[0], str)
    assert CASES // 20 < stored < CASES // 2
