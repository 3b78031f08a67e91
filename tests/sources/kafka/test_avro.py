"""Avro records, from librdkafka's mock cluster and a stub of the schema registry."""

import base64
import json
import logging
import math
import ssl
from datetime import UTC, date, datetime, time
from decimal import Decimal
from uuid import UUID

import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient

from rtd.errors import InvalidInputError, UnavailableError
from rtd.sources.kafka import decoding
from rtd.sources.kafka.avro_schemas import AvroSchema
from rtd.sources.kafka.registry import SchemaRegistry
from rtd.sources.kinds import parse_source
from tests.server.test_tls import issue_certificate
from tests.sources.kafka.following import following, rows_of, run_until, until, why_it_stops
from tests.support.debezium import UNAVAILABLE, b64, decimal_type, struct, typed
from tests.support.schema_registry import Registry, Writer, converted, record
from tests.support.tables import create, read, running

ROW = record("Row", id="int", note=["null", "string"])
COLUMNS = {"id": "INT", "note": "STRING"}
KEY = struct({"id": {"type": "int32"}}, "shop.orders.Key") | {"optional": False}
VARIABLE = struct({"scale": {"type": "int32"}, "value": {"type": "bytes"}}, "io.debezium.data.VariableScaleDecimal")


def avro(registry, format="avro", **more):
    return {"format": format, "registry": {"url": registry.url}} | more


def types_of(table):
    return {field.name: str(field.type) for field in table.schema.fields}


def envelope_of(row):
    source = struct({"connector": "string", "lsn": "int64"}, "io.debezium.connector.postgresql.Source")
    parts = {"before": row, "after": row, "source": source, "op": {"type": "string"}}
    return struct(parts, "shop.orders.Envelope") | {"optional": False}


def event(op, after=None, before=None):
    return {"before": before, "after": after, "source": {"connector": "postgresql", "lsn": None}, "op": op}


def map_of(keys, values, name=None):
    return typed("map", name, keys=keys, values=values)


def same(kind, value):
    return kind, value, value


def named(kind, name, value):
    return same(typed(kind, name, version=1), value)


# Each column's Kafka Connect schema, and a value as Avro and as JSON have it.
VALUES = {
    "tiny": same(typed("int8"), -8),
    "small": same(typed("int16", default=7), 300),
    "big": same(typed("int64"), -(2**63)),
    "flag": same(typed("boolean"), True),
    "real": same(typed("float"), 0.1),
    "double": same(typed("double"), 1e-300),
    "infinite": (typed("double"), -math.inf, "-Infinity"),
    "text": same(typed("string", default="none"), 'é\n"%s"'),
    "blob": (typed("bytes"), b"\xfb\xff\0", "+/8A"),
    "price": (decimal_type(10, 2), b"\xff\x6a", "/2o="),
    "money": (typed("bytes", "org.apache.kafka.connect.data.Decimal", parameters={"scale": "2"}), b"\4\xd2", "BNI="),
    "day": named("int32", "io.debezium.time.Date", -1),
    "clock": named("int64", "io.debezium.time.MicroTime", 3_600_000_000),
    "moment": named("int64", "io.debezium.time.MicroTimestamp", 1_700_000_000_123_456),
    "zoned": named("string", "io.debezium.time.ZonedTimestamp", "2024-02-29T10:00:00.5+02:00"),
    "connect_day": named("int32", "org.apache.kafka.connect.data.Date", 19_000),
    "connect_clock": named("int32", "org.apache.kafka.connect.data.Time", 1001),
    "connect_moment": named("int64", "org.apache.kafka.connect.data.Timestamp", 1_700_000_000_123),
    "document": named("string", "io.debezium.data.Json", '{"a": 1}'),
    "reals": same(typed("array", items=typed("float")), [0.3, None]),
    "prices": (typed("array", items=decimal_type(5, 1)), [b"\x0f"], ["Dw=="]),
    "tags": same(map_of({"type": "string"}, typed("float")), {"a": 0.7, "b": None}),
    "by_number": (map_of({"type": "int32"}, typed("float")), [{"key": 1, "value": 0.1}], [[1, 0.1]]),
    "by_text": (map_of(typed("string"), typed("int32"), "shop.ByText"), [{"key": "k", "value": 2}], {"k": 2}),
    "point": same(struct({"x": "double", "y": "float"}, "shop.Point"), {"x": 1.5, "y": 0.2}),
    "other_point": same(struct({"x": "double", "y": "float"}, "shop.Point"), {"x": None, "y": 0.9}),
}


@pytest.mark.parametrize("is_flattened", [False, True])
async def test_an_event_gives_the_same_table_as_avro_and_as_json(tmp_path, cluster, registry, is_flattened):
    fields = {"id": {"type": "int32"}} | {name: kind for name, (kind, _, _) in VALUES.items()}
    row = struct(fields | ({"__deleted": "string"} if is_flattened else {}), "shop.orders.Value")
    schema = row if is_flattened else envelope_of(row)
    key, value = registry.add(converted(KEY)), registry.add(converted(schema))

    def payload(op, id, form):
        row = {"id": id} | {name: forms[form] if id % 2 else None for name, forms in VALUES.items()}
        if is_flattened:
            return row | {"__deleted": str(op == "d").lower()}
        return event(op, *([None, row] if op == "d" else [row]))

    changes = [*(("c", id) for id in range(40)), ("d", 3), (None, 3), (None, 4), ("u", 5)]
    for topic in ("in", "json"):
        cluster.create(topic)
    cluster.send("in", *((key({"id": id}), op and value(payload(op, id, 1))) for op, id in changes))
    texts = [(id, op and {"schema": schema, "payload": payload(op, id, 2)}) for op, id in changes]
    cluster.send("json", *(({"schema": KEY, "payload": {"id": id}}, text) for id, text in texts))
    async with running(tmp_path) as engine:
        topics = {"in": "t", "json": "j"}
        await run_until(engine, cluster, "in[0:44] json[0:44]", **avro(registry, "debezium", topics=topics))
        ours, theirs = await engine.table("t"), await engine.table("j")
        assert types_of(ours) == types_of(theirs)
        assert ours.schema.primary_keys == ("id",)
        assert await rows_of(engine) == await rows_of(engine, "j")
        rows = (await read(ours)).sort_by("id").to_pylist()
    assert len(rows) == 38
    assert rows[0] == {"id": 0} | dict.fromkeys(VALUES)
    assert (rows[1]["price"], rows[1]["day"], rows[1]["infinite"]) == (Decimal("-1.5"), date(1969, 12, 31), -math.inf)
    assert rows[1]["connect_moment"] == datetime(2023, 11, 14, 22, 13, 20, 123000)
    assert sorted(registry.requests) == ["/schemas/ids/1", "/schemas/ids/2"]


async def test_variable_decimals_and_placeholders_are_read_as_in_json(tmp_path, cluster, registry, monkeypatch):
    monkeypatch.setattr(decoding, "_BLOCK_BYTES", 1)
    kinds = {"id": "int32", "a": VARIABLE, "b": VARIABLE, "doc": "string", "blob": "bytes", "real": "float"}
    kinds |= {"tags": map_of({"type": "string"}, typed("string")), "numbers": typed("array", items=typed("int32"))}
    value = registry.add(converted(envelope_of(struct(kinds, "shop.orders.Value"))))
    row = {"id": 1, "a": {"scale": 1, "value": b"\x0f"}, "b": None, "real": 0.1}
    large = {"doc": "long", "blob": b"\1", "tags": {"k": "v"}, "numbers": [1]}
    data = UNAVAILABLE.encode()
    left_out = {"doc": UNAVAILABLE, "blob": data, "tags": {UNAVAILABLE: UNAVAILABLE}, "numbers": list(data)}
    changed = row | left_out | {"b": {"scale": 3, "value": b"\xff"}}
    cluster.create("in")
    cluster.send("in", (b"\0\0\0\1", value(event("c", row | large))), (bytes(8), value(event("u", changed))))
    columns = {"id": "INT", "a": "DECIMAL(9, 4)", "b": "STRING", "doc": "STRING", "blob": "BYTES", "real": "DOUBLE"}
    async with running(tmp_path) as engine:
        await create(engine, columns | {"tags": "MAP<STRING, STRING>", "numbers": "ARRAY<INT>"}, ["id"])
        await run_until(engine, cluster, "in[0:2]", **avro(registry, "debezium"))
        assert await rows_of(engine) == [(1, Decimal("1.5"), "-0.001", "long", b"\1", 0.1, [("k", "v")], [1])]


def logical(kind, name, **more):
    return {"type": kind, "logicalType": name, **more}


async def test_plain_records_bring_avros_own_types(tmp_path, cluster, registry):
    instant = datetime(2024, 2, 29, 10, 0, 0, 123000, UTC)
    wall = instant.replace(tzinfo=None)
    ltz = "TIMESTAMP(6) WITH LOCAL TIME ZONE"
    cases = {
        "day": (logical("int", "date"), date(1, 1, 1), "DATE"),
        "clock": (logical("int", "time-millis"), time(23, 59, 59, 999000), "TIME(3)"),
        "instant": (logical("long", "timestamp-millis"), instant, ltz),
        "fine": (logical("long", "timestamp-micros"), instant.replace(microsecond=1), ltz),
        "wall": (logical("long", "local-timestamp-micros"), wall, "TIMESTAMP(6)"),
        "price": (logical("bytes", "decimal", precision=30, scale=9), Decimal("-1e-9"), "DECIMAL(30, 9)"),
        "fixed": (logical("fixed", "decimal", precision=4, size=2) | {"name": "F"}, Decimal(1234), "DECIMAL(4, 0)"),
        "colour": ({"type": "enum", "name": "Colour", "symbols": ["red", "blue"]}, "blue", "STRING"),
        "again": (["Colour", "null"], "red", "STRING"),
        "blob": ("bytes", b"\xfb\xff", "BYTES"),
        "word": ("string", "", "STRING"),
        "infinite": ("float", math.inf, "FLOAT"),
    }
    others = {"id": "int", "_kind": "string", "either": ["null", "long", "Colour"], "nan": "double"}
    others["uuid"] = logical("string", "uuid")
    key = registry.add(record("Key", id="int"))
    value = registry.add(record("a.Row", **{name: kind for name, (kind, _, _) in cases.items()}, **others))
    row = {name: datum for name, (_, datum, _) in cases.items()}
    rest = {"_kind": "+I", "either": "red", "nan": math.nan, "uuid": UUID(int=5)}
    cluster.create("in")
    cluster.send("in", *((b"\0 not read", value(row | rest | {"id": id})) for id in range(4)))
    cluster.send("in", (key({"id": 1}), None), ({"id": 2}, None), value(row | rest | {"id": 3, "_kind": "-D"}))
    async with running(tmp_path) as engine:
        table = await create(engine, {"id": "INT"}, ["id"])
        await run_until(engine, cluster, "in[0:7]", **avro(registry, evolve=True, time_zone="Asia/Tokyo"))
        assert types_of(table).items() >= {name: kind for name, (_, _, kind) in cases.items()}.items()
        [found] = (await read(table)).to_pylist()
    assert math.isnan(found.pop("nan"))
    assert found == row | {"id": 0, "either": {"long": None, "Colour": "red"}, "uuid": str(UUID(int=5))}


@pytest.mark.parametrize(
    ("kind", "data", "text"),
    [
        (logical("long", "timestamp-nanos"), b"\1", '"1969-12-31T23:59:59.999999999Z"'),
        (logical("long", "local-timestamp-nanos"), b"\2", '"1970-01-01T00:00:00.000000001"'),
        (logical("bytes", "decimal", precision=2, scale=1), b"\4\4\xd2", "123.4"),
        (logical("fixed", "uuid", size=16) | {"name": "U"}, bytes(16), f'"{UUID(int=0)}"'),
        (logical("int", "unheard-of"), b"\2", "1"),
    ],
)
def test_a_plain_value_keeps_all_of_its_digits(kind, data, text):
    assert AvroSchema([json.dumps(kind)], is_plain=True).to_json(data, 0).decode() == text


def test_an_event_without_connects_annotations_goes_by_its_logical_types():
    row = record("Row", day=logical("int", "date"), at=logical("long", "timestamp-millis"))
    found = json.loads(AvroSchema([json.dumps(row)], is_plain=False).to_json(b"\2\2", 0))
    assert found["payload"] == {"day": 1, "at": "1970-01-01T00:00:00.001000Z"}
    assert [field["name"].rpartition(".")[2] for field in found["schema"]["fields"]] == ["Date", "ZonedTimestamp"]


def test_defaults_are_declared_as_the_json_converter_declares_them():
    fields = [{"name": "a", "type": "int", "default": 0}, {"name": "b", "type": ["null", "int"], "default": None}]
    fields.append({"name": "c", "type": {"type": "bytes", "connect.default": "\xfb\xff"}})
    schema = AvroSchema([json.dumps(record("Row") | {"fields": fields})], is_plain=False)
    found = json.loads(schema.to_json(b"\2\0\0", 0))
    assert [field.get("default") for field in found["schema"]["fields"]] == [0, None, "+/8="]
    assert found["payload"] == {"a": 1, "b": None, "c": ""}


async def test_a_field_that_no_type_is_sure_to_hold_waits_for_its_column(tmp_path, cluster, registry):
    row = struct({"id": "int32", "total": VARIABLE, "note": "string", "__op": "string"}, "shop.orders.Value")
    cluster.create("in")
    cluster.send("in", registry.add(converted(row))({"id": 1, "total": {"scale": 1, "value": b"\x0f"}, "__op": "c"}))
    settings = avro(registry, "debezium", evolve=True)
    async with running(tmp_path) as engine:
        table = await create(engine, {"id": "INT"}, ["id"])
        assert "there is no column 'total'" in await why_it_stops(engine, cluster, **settings)
        await table.alter([{"add": {"name": "total", "type": "DECIMAL(5, 2)"}}])
        await run_until(engine, cluster, "in[0:1]", **settings)
        assert await rows_of(engine) == [(1, None, Decimal("1.5"))]


def versions(registry, format):
    """Three records, of which the second adds and widens fields, and the third drops one."""
    first = {"id": "int32", "n": "int32", "price": decimal_type(6, 1), "old": "string"}
    second = first | {"id": "int64", "n": "int64", "price": decimal_type(4, 2), "empty": "int16", "New": "string"}
    third = {name: kind for name, kind in second.items() if name != "old"}
    rows = [{"n": 1, "old": "a"}, {"n": 2**40, "old": "b", "New": "x"}, {"n": 3, "New": "y"}, {"n": 4, "old": "d"}]
    for id, (fields, row) in enumerate(zip((first, second, third, first), rows, strict=True)):
        schema = struct(fields, "shop.orders.Value")
        row = row | {"id": id, "price": b"\x0f"}
        if format == "avro":
            yield registry.add(converted(schema))(row)
        else:
            yield registry.add(converted(envelope_of(schema)))(event("c", row))


@pytest.mark.parametrize("format", ["avro", "debezium"])
async def test_a_new_field_stops_the_source_unless_the_table_evolves(tmp_path, cluster, registry, format):
    cluster.create("in")
    cluster.send("in", *versions(registry, format))
    async with running(tmp_path) as engine:
        table = await create(engine, {"id": "INT", "N": "INT", "price": "DECIMAL(6, 1)", "old": "STRING"}, ["id"])
        error = await why_it_stops(engine, cluster, **avro(registry, format))
        assert error.startswith("topic in, partition 0, offset 1: there is no column")
        assert await rows_of(engine) == [(0, 1, Decimal("1.5"), "a")]

        await run_until(engine, cluster, "in[0:4]", **avro(registry, format, evolve=True))
        assert list(types_of(table).values())[1:] == ["BIGINT", "DECIMAL(7, 2)", "STRING", "SMALLINT", "STRING"]
        assert await rows_of(engine) == [
            (0, 1, Decimal("1.5"), "a", None, None),
            (1, 2**40, Decimal("0.15"), "b", None, "x"),
            (2, 3, Decimal("0.15"), None, None, "y"),
            (3, 4, Decimal("1.5"), "d", None, None),
        ]


async def test_an_iceberg_table_takes_times_as_text_and_stops_at_digits_that_it_cannot_gain(
    tmp_path, cluster, registry
):
    price = logical("bytes", "decimal", precision=4, scale=2)
    value = registry.add(record("Row", id="int", price=price, clock=logical("int", "time-millis")))
    cluster.create("in")
    cluster.send("in", *(value({"id": n, "price": Decimal(f"1.5{n}"), "clock": time(1, 2, 3)}) for n in range(2)))
    async with running(tmp_path) as engine:
        table = await create(engine, {"id": "INT", "price": "DECIMAL(4, 1)"}, ["id"], options={"rtd.iceberg": "v3"})
        error = await why_it_stops(engine, cluster, **avro(registry, evolve=True))
        assert "offset 1: column 'price': '1.51' has more decimal places" in error
        assert await rows_of(engine) == [(0, Decimal("1.5"), "01:02:03")]
        await table.alter([{"reset": "rtd.iceberg"}])
        await run_until(engine, cluster, "in[0:2]", **avro(registry, evolve=True))
        assert [row[1] for row in await rows_of(engine)] == [Decimal("1.5"), Decimal("1.51")]


async def test_schemas_are_found_by_reference_and_by_a_guid_under_a_path(tmp_path, cluster):
    with Registry("/apis/ccompat/v7") as registry:
        unit = registry.add({"type": "enum", "name": "a.Unit", "symbols": ["m", "kg"]}, subject="a.Unit")
        size = registry.add(record("a.Size", unit="Unit"), subject="a.Size", refers=[unit])
        value = registry.add(record("b.Row", id="int", size="a.Size", unit="a.Unit"), refers=[size, unit])
        key = registry.add(record("Key", id="int"))
        row = {"size": {"unit": "kg"}, "unit": "m"}
        headers = {"__value_schema_id": b"\1" + value.guid.bytes, "__key_schema_id": b"\1" + key.guid.bytes}
        cluster.create("in")
        cluster.send("in", value(row | {"id": 1}), b"\1" + value.guid.bytes + value.bare(row | {"id": 2}), {"id": 3})
        cluster.send("in", value.bare(row | {"id": 0}), (key.bare({"id": 1}), None), b"", headers=headers)
        async with running(tmp_path) as engine:
            await create(engine, {"id": "INT", "size": "ROW<unit STRING>", "unit": "STRING"}, ["id"])
            await run_until(engine, cluster, "in[0:6]", **avro(registry, dead_letter="dead"))
            assert await rows_of(engine) == [(0, {"unit": "kg"}, "m"), (2, {"unit": "kg"}, "m"), (3, None, None)]
            assert await rows_of(engine, "dead", columns=["record_value"]) == [(headers["__value_schema_id"],)]


async def test_each_record_that_cannot_be_read_is_refused_for_its_own_cause(tmp_path, cluster, registry):
    good = registry.add(ROW)
    data = good({"id": 1, "note": "a"})
    lost = Writer(98, "lost", record("Lost"))
    rule = {"name": "hide", "kind": "TRANSFORM", "mode": "WRITEREAD", "type": "ENCRYPT"}
    doubling = record("T0", a="int")
    for level in range(1, 20):
        doubling = record(f"T{level}", a=doubling, b=f"T{level - 1}")

    def of(schema, **more):
        return b"\0" + registry.add(schema, **more).id.to_bytes(4) + b"\2\0"

    bad = {
        b"\0\0\0\0\x63\2\0": f"schema 99: the registry at {registry.url} does not know it",
        of(record("Row", id="Lost"), refers=[lost]): "does not know its reference to version 1 of lost",
        of('syntax = "proto3";', schemaType="PROTOBUF"): "its type is PROTOBUF",
        of({"type": "object"}, schemaType="JSON"): "its type is JSON",
        of(ROW, ruleSet={"domainRules": [rule]}): "must apply the rule hide (ENCRYPT)",
        of("{"): "not a valid Avro schema",
        of(record("Row", id={"type": "enum", "name": "E", "symbols": ["a", "a"]})): "not a valid Avro schema",
        of(record("Row", id={"type": "int", "connect.name": 1})): "where a name should be",
        of(record("Row", id="Other")): "uses the type 'Other'",
        of(record("Row", id="int", next=["null", "Row"])): "contains itself",
        of(doubling): "more than 50000 types",
        of(record("Row", id={"type": "array", "items": "null"})): "items that take no bytes",
        of(converted(envelope_of(struct({"id": "int32"})))): 'need format = "debezium"',
        of(record("Row", id="int", __deleted="string")): 'need format = "debezium"',
        data[:-1]: "is not Avro of schema 1: it ends too soon",
        data + b"\0": "1 bytes are left over",
        data[:-1] + b"\xff": "is not Avro of schema 1: 'utf-8'",
        data[:6] + b"\x08": "is not Avro of schema 1",
        bytes(8) + b"\1\2\0": "Apicurio's frame with an id of 8 bytes",
        b"\3\0glue": "neither a JSON object nor Avro",
        b"\0\0": "neither a JSON object nor Avro",
    }
    cluster.create("in")
    cluster.send("in", good({"id": 0}), *bad)
    cluster.send("in", data, headers={"apicurio.value.globalId": bytes(8)})
    cluster.send("in", data, headers={"__value_schema_id": b"\1short"})
    cluster.send("in", good({"id": 2}))
    causes = [*bad.values(), "named in a header of Apicurio's", "names no schema"]
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS, ["id"])
        error = await why_it_stops(engine, cluster, **avro(registry))
        assert error.startswith(f"topic in, partition 0, offset 1: the value cannot be read: {causes[0]}")
        await run_until(engine, cluster, f"in[0:{len(causes) + 2}]", **avro(registry, dead_letter="dead"))
        assert await rows_of(engine) == [(0, None), (2, None)]
        letters = sorted(await rows_of(engine, "dead", columns=["kafka_offset", "error"]))
    for cause, (_, error) in zip(causes, letters, strict=True):
        assert cause in error


async def test_a_registry_that_is_down_is_outlasted_and_makes_no_dead_letter(tmp_path, cluster, registry):
    cluster.create("in")
    cluster.send("in", registry.add(ROW)({"id": 1}))
    registry.fault = 503, b"<html>"
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS)
        async with following(engine, cluster, **avro(registry, dead_letter="dead")) as status:
            await until(status, state="retrying")
            assert status.last_error.startswith(f"the schema registry at {registry.url}: HTTP 503")
            registry.fault = None
            await until(status, position="in[0:1]")
        assert await rows_of(engine) == [(1, None)]
        assert await rows_of(engine, "dead") == []


def settings_with(**more):
    return parse_source(
        "k", {"type": "kafka", "servers": "127.0.0.1:1", "topics": {"in": "t"}, "format": "avro"} | more
    )


def fetch(properties):
    client = SchemaRegistry(settings_with(registry=properties))
    try:
        return client.schema(1)
    finally:
        client.close()


@pytest.mark.parametrize("fault", [(0, None), (404, b"no route"), (403, {}), (200, b"<html>"), (200, {}), (200, b"")])
def test_only_the_registrys_own_word_makes_a_schema_unknown(registry, fault):
    registry.add(ROW)
    registry.fault = fault
    with pytest.raises(UnavailableError, match="the schema registry at"):
        fetch({"url": registry.url})


@pytest.mark.parametrize(
    ("key", "value", "header"),
    [
        ("basic.auth.user.info", "rtd:hunter2", f"Basic {b64(b'rtd:hunter2')}"),
        ("bearer.auth.token", "hunter2", "Bearer hunter2"),
    ],
)
def test_credentials_reach_the_registry_and_never_come_back(registry, caplog, key, value, header):
    caplog.set_level(logging.DEBUG)
    registry.add(ROW)
    properties = {"url": registry.url, key: value}
    with pytest.raises(UnavailableError, match="HTTP 401") as refusal:
        fetch(properties)
    registry.authorization = header
    assert fetch(properties).connect["name"] == "Row"
    said = f"{refusal.value} {caplog.text} {settings_with(registry=properties)!r}"
    assert "hunter2" not in said
    assert base64.b64encode(value.encode()).decode() not in said


def test_tls_checks_the_registry_and_shows_the_clients_certificate(tmp_path):
    issue_certificate(tmp_path)
    certificate, key = str(tmp_path / "cert.pem"), str(tmp_path / "key.pem")
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    with Registry(tls=tls) as registry:
        registry.add(ROW)
        properties = {"url": registry.url, "ssl.certificate.location": certificate, "ssl.key.location": key}
        with pytest.raises(UnavailableError, match=r"(?i)certificate"):
            fetch(properties)
        assert fetch(properties | {"ssl.ca.location": certificate}).connect["name"] == "Row"
        with pytest.raises(InvalidInputError, match="check the files of ssl"):
            fetch(properties | {"ssl.ca.location": str(tmp_path / "none.pem")})


def test_the_stub_and_its_writer_agree_with_confluents_own_deserializer(registry):
    from confluent_kafka.schema_registry.avro import AvroDeserializer

    with SchemaRegistryClient({"url": registry.url}) as client:
        assert AvroDeserializer(client)(registry.add(ROW)({"id": 1, "note": "a"})) == {"id": 1, "note": "a"}


URL = {"url": "http://127.0.0.1:1"}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, 'registry: must be given with format = "avro"'),
        ({"registry": URL, "format": "json"}, "registry: needs format"),
        ({"format": "debezium", "evolve": True}, "evolve: .* needs a registry"),
        ({"registry": URL, "evolve": True, "ignore_unknown": True}, "only one of the two"),
        ({"registry": {"url": "http://rtd:hunter2@127.0.0.1:1"}}, "give a password as basic.auth.user.info"),
        ({"registry": {"basic.auth.user.info": "rtd:hunter2"}}, "url must be like"),
        ({"registry": URL | {"basic.auth.user.info": "hunter2"}}, "must be user:password"),
        ({"registry": URL | {"bearer.auth.token": "hunter2\n"}}, "without spaces or line breaks"),
        ({"registry": URL | {"bearer.auth.token": "hunter2", "basic.auth.user.info": "a:b"}}, "not both"),
        ({"registry": URL | {"password": "hunter2"}}, "password is not passed on"),
    ],
)
def test_a_wrong_setting_of_the_registry_is_refused_without_its_value(settings, message):
    with pytest.raises(InvalidInputError, match=message) as refusal:
        settings_with(**settings)
    assert "hunter2" not in str(refusal.value)
