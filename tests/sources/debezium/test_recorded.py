"""Events that Debezium 3.6.3's embedded engine wrote, reading PostgreSQL 15, MySQL 9.6 and MongoDB 8.3.

Each file in `recorded` is named `connector.form@table.jsonl`, and `postgres.sql` has the statements behind those of
PostgreSQL. A form has schemas unless its name says `plain`, or it is `flat-fields`, `flat-noprefix` or `flat-id`.
A long value that occurs more than once is written as `"@12"`, which stands for that line of `repeated.jsonl`.

| Connector | Settings besides the defaults |
|---|---|
| pg_connect | Times `connect`, decimals `double`, binary `hex`, and the placeholder `HEX` |
| pg_iso | Times `isostring`, decimals and intervals `string`, binary `base64`, hstore `map` |
| pg_nano | Times `nanoseconds`, binary `base64-url-safe` |
| pg_hex | Times `microseconds`, hstore `map`, and the placeholder `HEX` |
| my | Unsigned BIGINT `precise` |
"""

import json
import re
from datetime import UTC, date, datetime, time
from decimal import Decimal
from functools import cache
from pathlib import Path

import pytest

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.format.types import parse_type
from rtd.sources.debezium import Records, declared_table
from tests.support.tables import create, read

# The columnar reader leaves the irregular forms to the plain one, so this covers both.
pytestmark = pytest.mark.parametrize("send", ["arrow"], indirect=True)

HEX = "hex:00ff80e282"
DELETE_MODES = ["flat-tombstone", "flat-rewrite", "flat-rewrite-with-tombstone", "flat-delete-to-tombstone"]
ORDERS = {"id": "INT", "region": "STRING", "version": "INT", "status": "STRING", "note": "STRING"}
FINAL_ORDERS = [(1, "us", 9, "paid", "a"), (3, "eu", 8, "new", "c"), (5, "eu", 1, "new", "d")]
MOMENT = datetime(2018, 6, 20, 15, 13, 16, 945104)


@cache
def recorded(name):
    lines = (Path(__file__).with_name("recorded") / f"{name}.jsonl").read_bytes().splitlines()
    repeated = lines if name == "repeated" else recorded("repeated")

    def expand(text):
        return re.sub(rb'"@(\d+)"', lambda found: expand(repeated[int(found[1]) - 1]), text)

    return tuple(map(expand, lines))


async def created(engine, name, **chosen):
    records = Records(recorded(name), str)
    fields, key = declared_table(records, {column: parse_type(kind) for column, kind in chosen.items()})
    await engine.create_table("t", TableDefinition(fields, key))
    return await engine.table("t")


async def by_id(table):
    return {row["id"]: row for row in (await read(table)).to_pylist()}


async def test_every_form_leaves_the_sources_rows(engine, send):
    forms = ["schema", "plain", "ce", "ce-plain", "flat-fields", "flat-noprefix", "flat-drop", *DELETE_MODES]
    table = await create(engine, ORDERS, ["id"])
    for name in (f"pg.{form}@{source}" for form in forms for source in ("orders", "orders_full")):
        assert await send(table, *recorded(name), ignore_unknown="noprefix" in name) == FINAL_ORDERS, name
        await table.write((await read(table)).select(["id"]), delete=True)


@pytest.mark.parametrize("form", ["schema", "ce", "flat-drop"])
async def test_events_apply_one_at_a_time_to_the_table_that_they_create(engine, send, form):
    table = await created(engine, f"pg.{form}@orders_full")
    states = [await send(table, event) for event in recorded(f"pg.{form}@orders_full")]
    assert states[-1] == FINAL_ORDERS


@pytest.mark.parametrize("form", ["schema", "plain"])
@pytest.mark.parametrize("column", ["region", "status", "version"])
async def test_a_delete_with_fillers_is_refused_and_a_whole_one_applies(engine, send, form, column):
    layout = (["id"], [], {"sequence.field": column}) if column == "version" else (["id", column], [column])
    table = await create(engine, ORDERS, *layout)
    events = recorded(f"pg.{form}@orders")
    before = await send(table, *events[:4])
    with pytest.raises(InvalidInputError, match=f"^line 1: .*{column}.*REPLICA IDENTITY FULL"):
        await send(table, events[6])
    assert await send(table) == before
    whole = [event for event in recorded(f"pg.{form}@orders_full") if not event.endswith(b'"value":null}')]
    assert await send(table, *whole) == FINAL_ORDERS
    # After a crash, Debezium sends some events again.
    for start in range(len(whole)):
        assert await send(table, *whole[start:]) == FINAL_ORDERS


@pytest.mark.parametrize("form", ["schema", "plain", "flat-rewrite"])
async def test_a_delete_under_another_index_as_identity_is_refused(engine, send, form):
    table = await create(engine, {"id": "INT", "code": "STRING", "note": "STRING"}, ["id"])
    with pytest.raises(InvalidInputError, match=r"^line 4: no row has the id .*REPLICA IDENTITY FULL"):
        await send(table, *recorded(f"pg.{form}@orders_index"))


@pytest.mark.parametrize(("form", "line"), [("schema", 3), ("flat-fields", 3), ("flat-tombstone", 4)])
async def test_a_table_without_a_key_refuses_updates_and_deletes(engine, send, form, line):
    table = await create(engine, {"a": "INT", "b": "STRING"})
    with pytest.raises(InvalidInputError, match=f"^line {line}: .*without a primary key"):
        await send(table, *recorded(f"pg.{form}@keyless"))


async def test_records_that_change_no_row_are_passed_by(engine, send):
    table = await create(engine, {"id": "STRING", "status": "STRING"}, ["id"])
    names = [f"pg.{form}@{topic}" for form in ("schema", "plain") for topic in ("heartbeat", "transaction", "message")]
    for name in names:
        assert await send(table, *recorded(name), ignore_unknown=True) == []
    with pytest.raises(InvalidInputError, match=r"^line 1: this is a schema change.*include\.schema\.changes"):
        await send(table, *recorded("my.plain@ddl"), ignore_unknown=True)


@pytest.mark.parametrize(("name", "column"), [("my.schema@ddl", "ddl"), ("pg.schema@transaction", "status")])
async def test_a_topic_of_other_records_creates_a_table_that_keeps_them(engine, send, name, column):
    table = await created(engine, name)
    await send(table, *recorded(name))
    assert json.loads(recorded(name)[-1])["value"]["payload"][column] in (await read(table))[column].to_pylist()
    mixed = Records(recorded(name) + recorded("pg.schema@orders"), str)
    assert [field.name for field in declared_table(mixed, {})[0]] == list(ORDERS)


@pytest.mark.parametrize("form", ["schema", "ce"])
async def test_a_truncate_is_refused(engine, send, form):
    with pytest.raises(InvalidInputError, match=r"^line 2: a truncate"):
        await send(await created(engine, f"pg.{form}@emptied"), *recorded(f"pg.{form}@emptied"))


KINDS = {
    "big": 2**63 - 1,
    "n": Decimal("-12.34"),
    "neg": 1200,
    "tiny": Decimal("0.00012"),
    "m": Decimal("12.50"),
    "by": b"\0\xff",
    "bits": b"\1\2",
    "dt": MOMENT.date(),
    "t": "15:13:16.945104",
    "t3": time(15, 13, 16, 945000),
    "tz": "13:13:16.945104Z",
    "ts": MOMENT,
    "tstz": MOMENT.replace(hour=13, tzinfo=UTC),
    "iv": 37091106700000,
    "h": '{"a":"b","c":null}',
    "na": [Decimal("1.5")],
    "da": [MOMENT.date()],
    "tsa": [MOMENT],
}
MILLIS = MOMENT.replace(microsecond=945000)
PAIRS = [("a", "b"), ("c", None)]
NANOS = "2018-06-20 15:13:16.945104000"


@pytest.mark.parametrize(
    ("connector", "binary_mode", "differences"),
    [
        ("pg", None, {}),
        ("pg_connect", "hex", {"t": "15:13:16.945", "ts": MILLIS, "tsa": [MILLIS]}),
        ("pg_iso", "base64", {"t": "15:13:16.945104Z", "t3": "15:13:16.945Z", "iv": "P1Y2M3DT4H5M6.7S", "h": PAIRS}),
        ("pg_hex", None, {"t3": "15:13:16.945000", "h": PAIRS}),
        ("pg_nano", None, {"t": "15:13:16.945104000", "t3": "15:13:16.945000000", "ts": NANOS, "tsa": [NANOS]}),
    ],
)
async def test_postgresqls_types_arrive_in_every_mode(engine, send, connector, binary_mode, differences):
    # These modes declare decimals and bytes as plain doubles and strings.
    decimals = dict.fromkeys(("n", "neg", "tiny", "m"), "DECIMAL(12, 5)") | {"na": "ARRAY<DECIMAL(5, 1)>"}
    chosen = {"by": "BYTES"} | (decimals if binary_mode else {})
    table = await created(engine, f"{connector}.schema@kinds", **chosen)
    await send(table, *recorded(f"{connector}.schema@kinds"), binary_mode=binary_mode)
    rows = await by_id(table)
    assert {name: rows[1][name] for name in KINDS} == KINDS | differences
    assert (str(rows[2]["r"]), rows[2]["d"], rows[2]["dt"]) == ("nan", float("-inf"), date.min)
    assert rows[2]["t"].startswith("00:00:00" if connector == "pg_iso" else "24:00:00")
    assert set(rows[3].values()) == {3, None}


async def test_mysqls_types_arrive(engine, send):
    table = await created(engine, "my.schema@kinds")
    await send(table, *recorded("my.schema@kinds"))
    rows = await by_id(table)
    expected = {"t": "30:00:00.000001", "t0": "-838:59:59.000000", "dt": MOMENT, "y": 2018, "ub": 2**64 - 1, "s": "a,b"}
    assert {name: rows[1][name] for name in expected} == expected
    assert rows[2]["t"] == "-00:00:00.500000"


async def test_text_holds_any_decimal_and_infinity(engine, send):
    numbers = await created(engine, "pg.schema@numbers", v="STRING", w="STRING")
    assert await send(numbers, *recorded("pg.schema@numbers")) == [
        (1, "1.5", "1234567890" * 4 + ".0123456789"),
        (2, "1" + "0" * 80, "0.0000000000"),
        (3, "0.0000001", "-0.0000000001"),
    ]
    columns = {"id": "INT", "v": "DOUBLE"} | dict.fromkeys(("ts", "tstz", "d"), "STRING")
    odd = await create(engine, columns, ["id"], name="odd")
    for connector in ("pg", "pg_connect", "pg_nano"):
        await send(odd, *recorded(f"{connector}.schema@odd"))
        rows = await by_id(odd)
        assert rows[3]["tstz"] == rows[4]["d"] == rows[5]["ts"] == "infinity"
    await send(odd, *recorded("pg_iso.plain@odd"))
    rows = await by_id(odd)
    assert (str(rows[1]["v"]), rows[2]["v"]) == ("nan", float("inf"))


@pytest.mark.parametrize(
    ("connector", "form", "options", "lost"),
    [
        ("pg", "schema", {}, []),
        ("pg", "ce", {}, []),
        ("pg", "flat-fields", {}, []),
        ("pg_hex", "schema", {"placeholder": HEX}, []),
        ("pg_connect", "schema", {"placeholder": HEX, "binary_mode": "hex"}, ["bya", "da"]),
    ],
)
async def test_large_values_outlast_an_update_and_a_key_change(engine, send, connector, form, options, lost):
    source = await created(engine, f"{connector}.schema@toast")
    left_out = ["fa", "na", "sa", "tsa", *lost]
    columns = {field.name: str(field.type) for field in source.schema.fields if field.name not in left_out}
    table = await create(engine, columns, ["id"], name="kept")
    insert, *changes = recorded(f"{connector}.{form}@toast")
    options = {"ignore_unknown": True, "binary_mode": "base64"} | options
    [(_, _, *large)] = await send(table, insert, **options)
    assert await send(table, *changes, **options) == [(2, 1, *large)]


@pytest.mark.parametrize("form", ["schema", "plain"])
async def test_a_large_array_without_a_placeholder_is_not_lost(engine, send, form):
    table = await create(engine, {"id": "INT", "fa": "ARRAY<DOUBLE>"}, ["id"])
    insert, update, *_ = recorded(f"pg.{form}@toast")
    with pytest.raises(InvalidInputError, match=r"^line 2, column 'fa': .*REPLICA IDENTITY FULL"):
        await send(table, insert, update, ignore_unknown=True)
    await send(table, insert, ignore_unknown=True)
    with pytest.raises(InvalidInputError, match=r"^line 1, column 'fa'"):
        await send(table, update, ignore_unknown=True)
    short = {"id": 1, "fa": [1.0]}
    assert await send(table, short, update, update, ignore_unknown=True) == [(1, None)]


@pytest.mark.parametrize(
    ("name", "column", "kind", "changes"),
    [
        ("pg_iso.schema@toast", "by", "BYTES", slice(1, 2)),
        ("pg.flat-fields@toast", "fa", "ARRAY<DOUBLE>", slice(1, 2)),
        ("pg.schema@toast", "fa", "ARRAY<DOUBLE>", slice(2, None)),
    ],
    ids=["bytes as text", "a flattened row", "a change of key"],
)
async def test_other_large_values_without_a_placeholder_are_not_lost(engine, send, name, column, kind, changes):
    table = await create(engine, {"id": "INT", "t": "STRING", column: kind}, ["id"])
    options = {"ignore_unknown": True, "binary_mode": "base64"}
    await send(table, recorded(name)[0], **options)
    with pytest.raises(InvalidInputError, match=f"column '{column}': null would replace a large value"):
        await send(table, *recorded(name)[changes], **options)


@pytest.mark.parametrize("form", [*DELETE_MODES, "flat-fields", "flat-plain", "flat-id", "flat-document"])
async def test_flattened_documents_apply(engine, send, form):
    table = await created(engine, "mongo.flat-tombstone@people")
    for event in recorded(f"mongo.{form}@people"):
        rows = await send(table, event, time_unit="ms")
    assert rows == [
        ("0" * 23 + "1", "ann", 31, ["a"], {"city": "x"}, datetime(2018, 6, 20), "12.34"),
        ("0" * 23 + "3", "cy", None, ["b", "c"], None, None, None),
    ]


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("flat-rewrite@own_ids", [(2, 1)]),
        ("flat-rewrite@pairs", [('{"a":1,"b":3}', 2)]),
        ("flat-tombstone@pairs", [('{"a":1,"b":3}', 2)]),
        ("flat-struct@pairs", [(1, 3, 2)]),
    ],
)
async def test_a_document_is_keyed_by_its_id_of_any_shape(engine, send, name, expected):
    assert await send(await created(engine, f"mongo.{name}"), *recorded(f"mongo.{name}")) == expected


async def test_an_array_as_a_document_creates_a_column_for_any_length(engine, send):
    table = await created(engine, "mongo.flat-document@people")
    rows = await send(table, *recorded("mongo.flat-document@people"))
    assert [row[3] for row in rows] == ['{"_0":"a"}', '{"_0":"b","_1":"c"}']


async def test_documents_that_deletes_would_miss_are_refused(engine, send):
    table = await create(engine, {"_id": "INT", "id": "INT"}, ["id"])
    with pytest.raises(InvalidInputError, match=r"^line 1: .*need _id as their primary key"):
        await send(table, *recorded("mongo.flat-tombstone@own_ids"))
    for event in recorded("mongo.plain@own_ids")[:3]:
        with pytest.raises(InvalidInputError, match="ExtractNewDocumentState"):
            await send(table, event)
