"""An event that would leave its row as it was, or the wrong one behind, is refused."""

import random

import pytest

from rtd.errors import InvalidInputError
from tests.support.debezium import envelope, keyed, struct, typed
from tests.support.tables import create

COLUMNS = {"id": "INT", "region": "STRING", "version": "INT"}
FIELDS = {"id": "int32", "region": "string", "version": "int32"}
PARTITIONED = ["id", "region"], ["region"]
ORDERED = ["id"], [], {"sequence.field": "version"}
ROW = {"id": 1, "region": "eu", "version": 5}
FILLED = {"id": 1, "region": "", "version": 0}


def forms_of_delete(before, fields=None):
    bare = envelope("d", None, before, fields=fields)
    return [bare, keyed({"id": before["id"]}, bare), before | {"__deleted": "true"}]


@pytest.mark.parametrize("layout", [PARTITIONED, ORDERED], ids=["partitioned", "ordered"])
async def test_a_delete_with_fillers_is_refused_while_its_row_is_there(engine, send, layout):
    table = await create(engine, COLUMNS, *layout)
    deletes = forms_of_delete(FILLED) + forms_of_delete(FILLED, FIELDS)
    for delete in deletes:
        with pytest.raises(InvalidInputError, match=r"^line 3: .*REPLICA IDENTITY FULL"):
            await send(table, envelope("c", ROW), envelope("c", ROW | {"id": 2}), delete)
    assert await send(table, *deletes, envelope("c", ROW)) == [(1, "eu", 5)]
    for delete in deletes:
        with pytest.raises(InvalidInputError, match=r"^line 1: .*REPLICA IDENTITY FULL"):
            await send(table, delete)
    assert await send(table, envelope("d", None, ROW), *deletes) == []


@pytest.mark.parametrize("layout", [PARTITIONED, ORDERED], ids=["partitioned", "ordered"])
async def test_a_row_that_really_has_zeros_is_deleted(engine, send, layout):
    table = await create(engine, COLUMNS, *layout)
    for row in (FILLED, ROW | {"id": 0}):
        for delete in forms_of_delete(row):
            await send(table, envelope("c", row))
            assert await send(table, delete) == []


async def test_an_update_with_fillers_does_not_leave_its_row_in_the_old_partition(engine, send):
    table = await create(engine, COLUMNS, *PARTITIONED)
    await send(table, envelope("c", ROW))
    assert await send(table, envelope("u", ROW | {"version": 6}, FILLED)) == [(1, "eu", 6)]
    with pytest.raises(InvalidInputError, match="no row has the region"):
        await send(table, envelope("u", ROW | {"region": "us"}, FILLED))


async def test_a_filler_in_any_other_key_column_is_noticed(engine, send):
    table = await create(engine, COLUMNS, ["region"])
    await send(table, envelope("c", ROW))
    for delete in forms_of_delete(FILLED):
        with pytest.raises(InvalidInputError, match="no row has the region"):
            await send(table, delete)


async def test_a_late_delete_loses_unless_its_image_shows_signs_of_fillers(engine, send):
    table = await create(engine, COLUMNS, *ORDERED)
    await send(table, envelope("c", ROW))
    late = ROW | {"version": 3}
    for delete in forms_of_delete(late) + forms_of_delete(late | {"region": ""}, FIELDS)[:2]:
        assert await send(table, delete) == [(1, "eu", 5)]
    assert await send(table, FILLED | {"__op": "d", "__connector": "mysql"}) == [(1, "eu", 5)]
    assert await send(table, envelope("d", None, FILLED) | {"source": {"connector": "mysql"}}) == [(1, "eu", 5)]
    filled = [late | {"region": ""}, late | {"region": None}, late | {"left_out": 0}]
    defaulted = envelope("d", None, late, fields=FIELDS | {"version": typed("int32", default=3)})
    for delete in (defaulted, *(envelope("d", None, before) for before in filled)):
        with pytest.raises(InvalidInputError, match=r"later by sequence\.field 'version'"):
            await send(table, delete, ignore_unknown=True)
    logged = await create(engine, {"id": "INT", "__lsn": "BIGINT"}, ["id"], [], {"sequence.field": "__lsn"}, "logged")
    assert await send(logged, {"id": 1, "__lsn": 9}, {"id": 1, "__lsn": 7, "__deleted": "true"}) == [(1, 9)]


async def test_a_delete_is_refused_exactly_if_it_would_lose(engine, send):
    table = await create(engine, COLUMNS, *ORDERED)
    chance = random.Random(2)
    refusals = 0
    for first in range(1, 120, 3):
        changes = [(first + chance.randrange(3), chance.randrange(4), chance.choice("ccd")) for _ in range(8)]
        # A key has its winning version and that change's op. The first request has only inserts.
        changes[:3] = [(id, version, "c") for id, version, _ in changes[:3]]
        winners = {}
        losers = []
        for line, (id, version, op) in enumerate(changes, start=-2):
            if version >= winners.get(id, (0,))[0]:
                winners[id] = version, op
            elif op == "d" and winners[id][1] == "c":
                losers.append(line)
        events = [{"id": id, "region": None, "version": version, "__op": op} for id, version, op in changes]
        await send(table, *events[:3])
        if losers:
            refusals += 1
            with pytest.raises(InvalidInputError, match=f"^line {losers[0]}: "):
                await send(table, *events[3:])
        else:
            kept = {(id, None, version) for id, (version, op) in winners.items() if op == "c"}
            assert {row for row in await send(table, *events[3:]) if row[0] >= first} == kept
    assert 5 < refusals < 35


async def test_a_table_that_ignores_deletes_keeps_its_rows(engine, send):
    table = await create(engine, COLUMNS, *PARTITIONED, {"ignore-delete": "true"})
    deletes = [envelope("d", None, ROW), envelope("d", None, FILLED), keyed({"id": 1, "region": "eu"}, None)]
    moved = envelope("u", ROW | {"id": 2}, ROW)
    assert await send(table, envelope("c", ROW), *deletes, moved) == [(1, "eu", 5), (2, "eu", 5)]


@pytest.mark.parametrize("merge_engine", ["first-row", "partial-update", "aggregation"])
def test_a_table_that_merges_rows_refuses_events(decode, merge_engine):
    with pytest.raises(InvalidInputError, match=f"merge-engine={merge_engine}"):
        decode({"n": "INT"}, envelope("c", {"id": 1}), table_options={"merge-engine": merge_engine})


def test_a_flattened_row_is_appended_unless_it_says_that_it_is_an_update(decode):
    assert decode({}, {"id": 1, "__op": "c"}, {"id": 1, "__op": "r"}, key=()).caveat == ""
    guessed = decode({}, {"id": 1, "__op": "c"}, {"id": 1}, key=())
    assert guessed.rows.num_rows == 2
    assert guessed.caveat.startswith("line 2 was appended, but may be an update")
    with pytest.raises(InvalidInputError, match="takes no updates"):
        decode({}, {"id": 1, "__op": "u"}, key=())


@pytest.mark.parametrize(
    ("columns", "record"),
    [
        ({"ddl": "STRING"}, {"source": {}, "databaseName": "shop", "ddl": "DROP TABLE t"}),
        ({"event_count": "INT"}, {"status": "END", "id": 7, "event_count": 2, "data_collections": []}),
        ({"specversion": "STRING"}, {"specversion": "1.0", "datacontenttype": "", "type": "paid", "data": {}}),
    ],
)
def test_a_table_for_records_of_another_kind_keeps_them(decode, columns, record):
    [name] = columns
    assert decode(columns, record, key=(), ignore_unknown=True).rows[name].to_pylist() == [record[name]]


@pytest.mark.parametrize("added", [{"__deleted": "false"}, {"__table": "orders"}, {"__lsn": 7}, {}])
@pytest.mark.parametrize("odd", range(8))
async def test_a_field_that_a_relational_row_lacks_is_kept_and_a_null_is_not(engine, send, added, odd):
    table = await create(engine, COLUMNS, ["id"])
    await send(table, *(envelope("c", ROW | {"id": id}) for id in range(8)))
    events = [{"id": id, "region": '{"a":null}', "version": None} | added for id in range(8)]
    del events[odd]["version"]
    versions = [version for *_, version in await send(table, *events)]
    assert versions == [5 if id == odd and added else None for id in range(8)]


@pytest.mark.parametrize("odd", [0, 1])
@pytest.mark.parametrize("id_of", [lambda n: n, lambda n: {"a": n}], ids=["plain", "flatten.struct"])
async def test_a_partial_document_keeps_the_other_fields_and_a_whole_one_does_not(engine, send, id_of, odd):
    name = "_id" if id_of(0) == 0 else "_id_a"
    table = await create(engine, {name: "INT", "city": "STRING", "age": "INT"}, [name])
    await send(table, *({name: n, "city": "x", "age": 1} for n in range(8)))
    events = [keyed({"id": id_of(n)}, {"age": 2, name: n} if n == odd else {name: n, "age": 2}) for n in range(8)]
    assert await send(table, *events) == [(n, "x" if n == odd else None, 2) for n in range(8)]


@pytest.mark.parametrize("update", [{"_id": 1}, {"home.city": "x", "_id": 1}])
def test_a_partial_document_that_cannot_be_applied_is_refused(decode, update):
    events = [keyed({"id": 1}, {"_id": 1, "age": 2, "__op": "u"})] * 8
    events[1] = keyed({"id": 1}, update | {"__op": "u"})
    with pytest.raises(InvalidInputError, match=r"^line 2: .*capture\.mode"):
        decode({"_id": "INT", "age": "INT", "home": "STRING"}, *events, key=["_id"], ignore_unknown=True)


async def test_a_column_that_a_relational_schema_lacks_is_kept_by_an_update(engine, send):
    def flattened(name, **row):
        return {"schema": struct({column: FIELDS[column] for column in row if column in FIELDS}, name), "payload": row}

    table = await create(engine, COLUMNS, ["id"])
    await send(table, *(envelope("c", ROW | {"id": id}) for id in (1, 2, 3)))
    events = [
        flattened("shop.orders.Value", id=1, version=6),
        flattened("shop.orders.Value", id=2, version=6, __op="c"),
        flattened("shop.documents", id=3, version=6),
        flattened("shop.orders.Value", id=4, version=6),
    ]
    assert await send(table, *events) == [(1, "eu", 6), (2, None, 6), (3, None, 6), (4, None, 6)]
