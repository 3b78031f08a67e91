import json
import random

import pytest

from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.definition import TableDefinition
from rtd.format.types import parse_type
from rtd.sources.debezium import (
    Decoder,
    EventOptions,
    NoTypeError,
    Records,
    declared_table,
    decode_body,
    decoder,
    read_records,
)
from tests.support.debezium import UNAVAILABLE, decimal_type, envelope, keyed, lines, struct, typed, unscaled, wrapped
from tests.support.tables import definition

NOTE = {"note": "STRING"}
FIELDS = {"id": "int32", "note": "string"}
A, B = {"id": 1, "note": "a"}, {"id": 2, "note": "b"}
PUT_A, PUT_B, DELETE_A = (1, "a", "+I"), (2, "b", "+I"), (1, None, "-D")
CLOUD_EVENT = {"specversion": "1.0", "type": "change", "datacontenttype": "application/json"}


def changes(events):
    return [tuple(row.values()) for row in events.rows.to_pylist()]


@pytest.mark.parametrize(
    ("events", "expected"),
    [
        ([envelope("r", A), envelope("c", B, fields=FIELDS), A, wrapped(B, FIELDS)], [PUT_A, PUT_B] * 2),
        ([keyed({"id": 1}, envelope("d", None, A)), keyed({"id": 1}, None)], [DELETE_A] * 2),
        ([keyed(wrapped({"id": 1}, {"id": "int32"}), None)], [DELETE_A]),
        ([keyed({"id": 1}, {"schema": None, "payload": None})], [DELETE_A]),
        ([keyed({"id": 1}, envelope("d"))], [DELETE_A]),
        ([envelope("d", None, A), None, envelope("c", B)], [DELETE_A, PUT_B]),
        ([A | {"__deleted": "true"}, B | {"__deleted": "false", "__lsn": 5}], [DELETE_A, PUT_B]),
        ([A | {"__deleted": True}, A | {"__op": "d"}, B | {"__op": "u"}], [DELETE_A, DELETE_A, PUT_B]),
        ([envelope("u", A)], [PUT_A]),
        ([envelope("u", A, {"id": None, "note": "z"})], [PUT_A]),
        ([envelope("u", A, A | {"note": "z"}), envelope("u", B, A)], [PUT_A, DELETE_A, PUT_B]),
        ([envelope("c", B), envelope("d", None, A)], [PUT_B, DELETE_A]),
        ([envelope("m") | {"message": {"prefix": "p", "content": "AA=="}}, envelope("c", A)], [PUT_A]),
        ([keyed(None, envelope("c", {"NOTE": "a", "ID": 1})) | {"topic": "t", "offset": 3}], [PUT_A]),
        ([b"", b" \r"], []),
    ],
)
def test_events_become_changes(decode, events, expected):
    assert changes(decode(NOTE, *events)) == expected


@pytest.mark.parametrize(
    ("event", "message"),
    [
        (b'{"id": 1', "is not one JSON value"),
        (b'{"id": 1} {"id": 2}', "is not one JSON value"),
        (b'{"id": 1, "id": 2}', "occurs twice"),
        (b'{"id": 1, "note": "\xff"}', "is not one JSON value"),
        (b"[" * 100_000, "nested too deeply"),
        ([A], "expected an event"),
        (None, "the delete does not say which row"),
        (keyed({"other": 1}, None), "the delete does not say which row"),
        ({"key": {"id": 1}}, "there is no column 'key'"),
        (envelope("t"), r"a truncate \(op t\).*ignore-truncates"),
        (envelope("x", A), "the op 'x' is none of"),
        (envelope("c"), "has no row in after"),
        (envelope("c", json.dumps(A)), "MongoDB"),
        (keyed({"id": 1}, envelope("d") | {"updateDescription": None}), "MongoDB"),
        (CLOUD_EVENT | {"data": {"after": A}}, "extension.attributes.enable"),
        (CLOUD_EVENT | {"iodebeziumop": "c", "data": "AAAAAAE="}, "data.serializer.type"),
        (envelope("c", {"note": "a"}), "column 'id': null or missing"),
        (envelope("c", A | {"new": 1}), "there is no column 'new'.*ignore-unknown"),
        (A | {"__deleted": "maybe"}, "neither true nor false"),
        ({"schema": {"type": "struct"}, "payload": A}, "is not a Kafka Connect schema"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str | bytes) else None,
)
@pytest.mark.parametrize("good", [envelope("c", B), keyed({"id": 2}, envelope("c", B))])
def test_a_bad_event_is_refused_with_its_line(decode, good, event, message):
    with pytest.raises(InvalidInputError, match=f"^line 2\\b.*{message}"):
        decode(NOTE, good, event, *[good] * 8)


def test_settings_pass_truncates_and_unknown_columns(decode):
    events = decode(NOTE, envelope("t"), envelope("c", A | {"new": 1}), ignore_truncates=True, ignore_unknown=True)
    assert changes(events) == [PUT_A]


def test_columns_may_be_named_like_the_parts_of_an_event(decode):
    row = {"id": 1, "op": "d", "before": "x", "after": None}
    assert changes(decode(dict.fromkeys(list(row)[1:], "STRING"), row)) == [(1, "d", "x", None, "+I")]
    pair = decode({"key": "STRING", "value": "STRING"}, {"key": "k", "value": None}, key=["key"])
    assert changes(pair) == [(None, "k", None, "+I")]


def test_a_key_without_a_schema_borrows_the_values(decode):
    fields = {"id": "int32", "at": typed("int64", "io.debezium.time.MicroTimestamp")}
    event = keyed({"at": 5, "id": 1}, envelope("d", fields=fields))
    assert decode({"at": "TIMESTAMP(6)"}, event, key=["id", "at"]).rows["at"][0].value == 5


def test_a_row_never_stays_behind_in_another_partition(decode):
    layout = {"key": ["id", "note"], "partition_by": ["note"]}
    paid = A | {"note": "paid"}
    for blind in (envelope("u", paid), keyed({"id": 1}, envelope("u", paid)), keyed({"id": 1}, paid)):
        with pytest.raises(InvalidInputError, match="may have changed the table's key"):
            decode(NOTE, blind, **layout)
    with pytest.raises(InvalidInputError, match="must have id, note"):
        decode(NOTE, envelope("d", None, {"id": 1}), **layout)
    assert changes(decode(NOTE, envelope("u", paid, A), **layout)) == [(1, "a", "-D"), (1, "paid", "+I")]


def test_tables_that_cannot_follow_a_source_refuse(decode):
    assert changes(decode(NOTE, envelope("c", A), envelope("r", A), key=())) == [PUT_A] * 2
    with pytest.raises(InvalidInputError, match="line 1: a table without a primary key"):
        decode(NOTE, envelope("u", A), key=())
    with pytest.raises(InvalidInputError, match="merge-engine=partial-update"):
        decode(NOTE, A, table_options={"merge-engine": "partial-update"})
    ordered = {"columns": {"__lsn": "BIGINT"}, "table_options": {"sequence.field": "__lsn"}}
    delete = {"id": 1, "__lsn": 7, "__deleted": "true"}
    assert changes(decode(ordered["columns"], delete, table_options=ordered["table_options"])) == [(1, 7, "-D")]
    with pytest.raises(InvalidInputError, match=r"column '__lsn': a delete needs it"):
        decode(ordered["columns"], keyed({"id": 1}, None), table_options=ordered["table_options"])


@pytest.mark.parametrize(
    "options", [{"decimal_mode": "exact"}, {"time_unit": "s"}, {"time_unit": "nope=ms"}, {"placeholder": "hex:0"}]
)
def test_a_wrong_setting_is_refused_by_name(decode, options):
    with pytest.raises(InvalidInputError, match=next(iter(options)).replace("_", "-")):
        decode(NOTE, A, **options)


def schema_of(columns):
    return TableDefinition.from_json(definition(columns, ["id"])).to_schema("", 0)


def test_lines_are_counted_across_blocks_and_rows_are_bounded():
    schema, events = schema_of({"id": "INT", **NOTE}), [envelope("c", A | {"note": "x" * 200})] * 5000
    with pytest.raises(InvalidInputError, match=r"^line 5002, column 'id'"):
        decode_body(lines(*events, b"", envelope("c", {"id": "?"})), schema, EventOptions(), limit_bytes=1 << 24)
    wide = schema_of({"id": "INT"} | {f"c{n}": "BIGINT" for n in range(200)})
    with pytest.raises(TooLargeError):
        decode_body(lines(*[{"id": 1}] * 1000), wide, EventOptions(), limit_bytes=1 << 20)


@pytest.mark.parametrize("framing", ["bare", "keyed", "topic"])
@pytest.mark.parametrize("has_schema", [False, True])
@pytest.mark.parametrize("is_flattened", [False, True])
def test_arrow_takes_ordinary_streams_and_agrees_with_python(monkeypatch, framing, has_schema, is_flattened):
    columns = {"id": "INT", "note": "STRING", "price": "DECIMAL(10, 2)", "at": "TIMESTAMP(6)", "tags": "ARRAY<STRING>"}
    fields = FIELDS | {
        "price": decimal_type(10, 2),
        "at": typed("int64", "io.debezium.time.MicroTimestamp"),
        "tags": typed("array", items=typed("string")),
    }
    chance, pairs = random.Random(1), []
    for lsn in range(200):
        op, key = chance.choice("cruud"), {"id": chance.randrange(9)}
        row = key | {
            "note": chance.choice(["é\n", '"schema":{}', None, UNAVAILABLE]),
            "price": unscaled(chance.randrange(-999, 999), 2),
            "at": chance.choice([None, lsn]),
            "tags": chance.choice([None, [], ["a", None], [UNAVAILABLE]]),
        }
        if is_flattened:
            row["__deleted"] = str(op == "d").lower()
            value = wrapped(row, fields | {"__deleted": "string"}) if has_schema else row
        else:
            images = (None, row) if op == "d" else (row, chance.choice([None, row | {"id": 3}]))
            value = envelope(op, *images, lsn=lsn, fields=fields if has_schema else None)
        key = wrapped(key, {"id": "int32"}) if has_schema else key
        pairs += [(key, value), (key, None)][: 1 + (op == "d")]

    def decoded():
        blocks = read_records(iter([lines(*(keyed(*pair) if framing == "keyed" else pair[1] for pair in pairs))]))
        if framing == "topic":
            keys, values = (lines(*part).splitlines() for part in zip(*pairs, strict=True))
            blocks = [Records(values, str, keys)]
        options = EventOptions() if has_schema else EventOptions(decimal_mode="precise", time_unit="us")
        events = Decoder(schema_of(columns), options).decode(blocks, 1 << 24)
        marks = {name: marks.tolist() for name, marks in events.unchanged.items()}
        return events.rows.to_pylist(), marks, events.events.tolist(), events.lsns.tolist()

    with monkeypatch.context() as patch:
        patch.setattr(decoder, "parse_columnar", lambda *_: None)
        by_python = decoded()
    monkeypatch.setattr(decoder, "parse_runs", lambda *_: pytest.fail("Arrow gave up"))
    assert decoded() == by_python
    assert len(by_python[0]) >= 200


@pytest.mark.parametrize("odd", [keyed(None, {"op": "c", "after": {}}), keyed({"id": 1}, {"op": "d"})])
@pytest.mark.parametrize("count", [1, 40])
def test_an_event_that_names_no_column_is_refused_among_any_number_of_others(odd, count):
    sound = keyed({"id": 1}, envelope("c", A))
    events = [sound] * count + [odd] + [sound] * count
    with pytest.raises(InvalidInputError, match=f"line {count + 1}"):
        decode_body(lines(*events), schema_of({"id": "INT"} | NOTE), EventOptions(), limit_bytes=1 << 24)


def described(*events, **chosen):
    [records] = read_records(iter([lines(*events)]))
    fields, key = declared_table(records, {name: parse_type(kind) for name, kind in chosen.items()})
    return [str(field.type) for field in fields], key


def test_a_schema_describes_a_table():
    fields = {
        "id": "int64",
        "price": decimal_type(10, 2),
        "at": typed("string", "io.debezium.time.ZonedTimestamp"),
        "days": typed("array", items=typed("int32", "io.debezium.time.Date")),
        "spot": struct({"x": "double"}),
    }
    value = envelope("c", {"id": 1}, fields=fields)
    types = ["BIGINT", "DECIMAL(10, 2)", "TIMESTAMP(6) WITH LOCAL TIME ZONE", "ARRAY<DATE>", "ROW<`x` DOUBLE>"]
    assert described(keyed({"id": 9}, None), keyed({"id": 1}, value)) == (types, ("id",))
    assert described(keyed(None, value)) == (types, ())
    assert described(value) == (types, None)


@pytest.mark.parametrize(
    ("declared", "connector", "value", "expected"),
    [
        (typed("int32", "io.debezium.time.Time"), "postgresql", None, "TIME(3)"),
        (typed("int32", "io.debezium.time.Time"), "postgresql", 86_400_000, "STRING"),
        (typed("int64", "io.debezium.time.MicroTime"), "mysql", None, "STRING"),
        (typed("int64", "io.debezium.time.NanoTimestamp"), "sqlserver", None, "STRING"),
        (typed("string", "io.debezium.time.ZonedTimestamp"), "sqlserver", None, "STRING"),
        (typed("string", "io.debezium.time.IsoTimestamp"), "oracle", None, "STRING"),
        (typed("string", "io.debezium.time.IsoTimestamp"), None, "2018-06-20T15:13:16.9451041Z", "STRING"),
        (typed("string", "io.debezium.time.IsoTimestamp"), "mysql", None, "TIMESTAMP(6)"),
        (struct({"year": "int32"}, "io.debezium.time.StructuredDate"), "mysql", None, "DATE"),
        (struct({"years": "int32"}, "io.debezium.time.StructuredDuration"), "mysql", None, "STRING"),
        (decimal_type(20, -2), "oracle", None, "DECIMAL(22, 0)"),
        (decimal_type(2, 5), "oracle", None, "DECIMAL(5, 5)"),
    ],
)
def test_a_new_column_holds_whatever_its_schema_can_carry(declared, connector, value, expected):
    event = envelope("c", {"v": value}, fields={"v": declared})
    event["payload"]["source"]["connector"] = connector
    assert described(event)[0] == [expected]


def test_added_fields_without_a_prefix_do_not_make_a_row_an_envelope():
    row = {"id": 1, "op": "c", "source": "shop"}
    assert described(wrapped(row, {"id": "int32", "op": "string", "source": "string"}))[0] == ["INT", *["STRING"] * 2]


def test_a_type_that_events_do_not_tell_is_asked_for():
    with pytest.raises(InvalidInputError, match="line 1: the event has no schema"):
        described(envelope("c", A))
    variable = struct({"scale": "int32", "value": "bytes"}, "io.debezium.data.VariableScaleDecimal")
    event = envelope("c", {"n": None}, fields={"n": variable})
    with pytest.raises(NoTypeError, match=r"column 'n'.*create the table first"):
        described(event)
    assert described(event, n="DECIMAL(20, 4)")[0] == ["DECIMAL(20, 4)"]
