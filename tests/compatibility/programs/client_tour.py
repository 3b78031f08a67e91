"""Makes each call of docs/client.md, as a user of the release would, and checks the answers.

The argument is a daemon's URL, or a folder for `rtd.open`.
"""

import asyncio
import sys
from contextlib import contextmanager

import pyarrow as pa

import rtd

COLUMNS = {"id": "BIGINT", "status": "STRING", "amount": "DOUBLE"}


def database():
    place = sys.argv[1]
    return rtd.connect(place, retry_s=10) if "://" in place else rtd.open(place, commit_interval="1h")


def order(key, status="new"):
    return {"id": key, "status": status, "amount": key / 2}


def by_id(rows):
    return sorted(rows.to_pylist(), key=lambda row: row["id"])


@contextmanager
def refused(kind, words):
    try:
        yield
    except kind as error:
        message = str(error)
    else:
        raise AssertionError(f"no {kind.__name__} was raised")
    assert words in message, message


async def writes_and_reads(db):
    orders = await db.create_table("orders", COLUMNS, primary_key=["id"], options={"bucket": 2})
    assert await orders.write([order(1), order(2)]) == rtd.WriteResult(2, 2, False)
    assert await orders.write(pa.Table.from_pylist([order(2, "paid"), order(3)])) == rtd.WriteResult(2, 4, False)
    assert await orders.delete([{"id": 1}], ack="committed") == rtd.WriteResult(1, 5, False)
    assert await orders.write(order(4), producer="load", sequence=7) == rtd.WriteResult(1, 6, False)
    retried = await orders.write(order(4, "twice"), producer="load", sequence=7)
    assert (retried.offset, retried.duplicate) == (6, True)
    assert await orders.progress("load") == 7
    assert await orders.progress("nobody") is None

    assert await orders.get(id=2) == order(2, "paid")
    assert await orders.get(id=1) is None
    assert by_id(await orders.lookup([{"id": 1}, {"id": 3}, {"id": 4}])) == [order(3), order(4)]
    assert by_id(await orders.lookup(pa.table({"id": [2, 9]}))) == [order(2, "paid")]
    assert by_id(await orders.read()) == [order(2, "paid"), order(3), order(4)]
    assert by_id(await orders.scan("status = 'new'", ["id"])) == [{"id": 3}, {"id": 4}]
    assert (await orders.scan(limit=2).to_arrow()).num_rows == 2
    assert await orders.count("id > 2") == 2
    assert await orders.count(committed=True) == 2
    async with orders.scan() as batches:
        assert (batches.schema.names, batches.offset) == (list(COLUMNS), 6)
        assert sum([batch.num_rows async for batch in batches]) == 3
        snapshot_id = batches.snapshot_id
    assert (await db.sql("select sum(amount) as total from orders")).to_pylist() == [{"total": 4.5}]

    assert await orders.commit() > snapshot_id
    assert await orders.compact() == max(snapshot["id"] for snapshot in await orders.snapshots())
    assert by_id(await orders.read(snapshot=snapshot_id, committed=True)) == [order(2, "paid"), order(3)]
    assert await orders.check() == []
    assert (await orders.describe())["committed_offset"] == 6


async def concurrent_calls_keep_their_own_results(db):
    table = await db.create_table("small", COLUMNS, primary_key=["id"])
    rows = [order(key) for key in range(200)]
    rows[77]["amount"] = "much"
    results = await asyncio.gather(*(table.write(row) for row in rows), return_exceptions=True)
    assert isinstance(results.pop(77), rtd.InvalidInputError)
    assert {(result.rows, result.duplicate) for result in results} == {(1, False)}

    written = [row["id"] for row in rows if row["id"] != 77]
    ends = {
        row["id"]: row["_offset"] + 1 async for batch in table.changes(0, follow=False) for row in batch.to_pylist()
    }
    assert [result.offset for result in results] == [ends[key] for key in written]
    found = await asyncio.gather(*(table.get(id=key) for key in range(200)))
    assert found == [None if key == 77 else order(key) for key in range(200)]


async def large_and_buffered_writes(db):
    events = await db.create_table("logs.events", {"n": "BIGINT", "day": "INT"}, partition_by=["day"])
    await events.write(pa.table({"n": range(200_000), "day": [0, 1] * 100_000}))
    async with events.writer(rows_max=16) as writer:
        for number in range(50):
            await writer.write({"n": number, "day": 2})
        await writer.flush()
        assert writer.unsent == []
    assert (await events.read("day = 2"))["n"].to_pylist() == list(range(50))
    assert (await events.read()).num_rows == 200_050


async def changes_across_an_alteration(db):
    table = await db.create_table("followed", {"id": "BIGINT"}, primary_key=["id"])
    await table.write({"id": 1})
    seen = []
    async with table.changes(initial=True) as feed:
        await table.delete({"id": 1})
        async for batch in feed:
            seen += batch.to_pylist()
            if len(seen) == 2:
                await table.alter([{"add": {"name": "note", "type": "STRING"}}])
                await table.write({"id": 2, "note": "added"})
            if len(seen) == 3:
                break
    assert feed.offset == 3
    assert seen == [
        {"_offset": None, "_kind": "+I", "id": 1},
        {"_offset": 1, "_kind": "-D", "id": 1},
        {"_offset": 2, "_kind": "+I", "id": 2, "note": "added"},
    ]


async def errors_keep_their_types(db):
    with refused(rtd.NotFoundError, "absent"):
        await db.table("absent").write(pa.table({"id": [1]}))
    with refused(rtd.NotFoundError, "absent"):
        await db.table("absent").get(id=1)
    with refused(rtd.ConflictError, "orders"):
        await db.create_table("orders", {"other": "INT"})
    with refused(rtd.InvalidInputError, "colour"):
        await db.table("orders").write(pa.table({"id": [1], "colour": ["red"]}))
    with refused(rtd.InvalidInputError, "colour"):
        await db.table("orders").read("colour = 'red'")


async def a_dropped_name_starts_afresh(db):
    await db.drop_table("small")
    assert await db.tables() == ["default.followed", "default.orders", "logs.events"]
    table = await db.create_table("small", {"name": "STRING"}, primary_key=["name"])
    assert await table.write({"name": "a"}) == rtd.WriteResult(1, 1, False)
    assert await table.get(name="a") == {"name": "a"}


def blocking_calls():
    with rtd.blocking(database()) as db:
        orders = db.table("orders")
        with orders.writer() as writer:
            writer.write(order(5))
            writer.delete({"id": 2})
        assert orders.get(id=5) == order(5)
        assert by_id(pa.table(orders.scan())) == [order(3), order(4), order(5)]
        assert db.sql("select count(*) as n from orders").to_arrow().to_pylist() == [{"n": 3}]
        with orders.changes(6, follow=False) as feed:
            assert [kind for batch in feed for kind in batch["_kind"].to_pylist()] == ["+I", "-D"]


async def main():
    async with database() as db:
        await writes_and_reads(db)
        await concurrent_calls_keep_their_own_results(db)
        await large_and_buffered_writes(db)
        await changes_across_an_alteration(db)
        await errors_keep_their_types(db)
        await a_dropped_name_starts_afresh(db)


asyncio.run(main())
blocking_calls()
print("done")
