import asyncio

import pyarrow as pa
import pytest

import rtd
from rtd.client import ipc
from rtd.codecs.media import ARROW
from tests.support.proxy import Reply, answer, cut_reply, forward


async def rows_of(feed, count=None):
    rows = []
    async with asyncio.timeout(30):
        async for batch in feed:
            rows += batch.to_pylist()
            if count is not None and len(rows) >= count:
                break
    return rows


def summary(rows):
    return [(row["_offset"], row["_kind"], row["id"]) for row in rows]


async def test_the_current_rows_come_first_and_then_each_change(orders):
    await orders.write([{"id": 1}])
    async with orders.changes(initial=True) as feed:
        await orders.write([{"id": 2}])
        await orders.delete([{"id": 1}])
        assert summary(await rows_of(feed, 3)) == [(None, "+I", 1), (1, "+I", 2), (2, "-D", 1)]
    await orders.write([{"id": 3}])
    assert summary(await rows_of(orders.changes(feed.offset, follow=False))) == [(3, "+I", 3)]


async def test_following_starts_when_the_block_is_entered(orders):
    await orders.write([{"id": 1}])
    async with orders.changes() as feed:
        await orders.write([{"id": 2}])
        assert summary(await rows_of(feed, 1)) == [(1, "+I", 2)]


async def test_a_wait_that_timed_out_loses_nothing(orders):
    async with orders.changes() as feed:
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(rows_of(feed), 0.05)
        await orders.write([{"id": 1}])
        assert summary(await rows_of(feed, 1)) == [(0, "+I", 1)]


async def test_following_goes_on_after_an_alteration(orders):
    async with orders.changes() as feed:
        await orders.write([{"id": 1}])
        await orders.alter([{"add": {"name": "note", "type": "STRING"}}])
        await orders.write([{"id": 2, "note": "hello"}])
        rows = await rows_of(feed, 2)
    assert (summary(rows), rows[1]["note"]) == ([(0, "+I", 1), (1, "+I", 2)], "hello")


async def test_following_a_dropped_table_ends_with_an_error(db, orders):
    async with orders.changes() as feed:
        await db.drop_table("orders")
        with pytest.raises(rtd.NotFoundError):
            await rows_of(feed)


async def test_a_broken_feed_resumes_where_it_was(link, events):
    for start in range(0, 200_000, 20_000):
        await events.write([{"n": n} for n in range(start, start + 20_000)])
    rule = link.inject(cut_reply, path="/changes", times=2)
    assert [row["n"] for row in await rows_of(events.changes(0, follow=False))] == list(range(200_000))
    assert rule.hits == 2


async def test_a_break_amid_the_initial_rows_raises(link, events):
    def cut_at_the_end(request):
        reply = forward(request)
        return Reply(reply.status, {"content-type": reply.headers["content-type"]}, reply.body[:-8])

    await events.write([{"n": 1}])
    link.inject(cut_at_the_end, path="/changes")
    with pytest.raises(rtd.UnavailableError, match="initial rows may be incomplete"):
        await rows_of(events.changes(initial=True, follow=False))


@pytest.mark.parametrize("written_again", [0, 1, 3])
async def test_following_a_table_that_is_emptied_raises_at_once(server, written_again):
    async def empty_and_write():
        table = await server.engine.table("t")
        await table.truncate()
        for _ in range(written_again):
            await table.write(pa.table({"id": [2]}))

    async with rtd.connect(server.url, retry_s=3600) as db:
        table = await db.create_table("t", {"id": "INT"}, primary_key="id")
        async with table.changes() as feed:
            await table.write({"id": 1})
            assert summary(await rows_of(feed, 1)) == [(0, "+I", 1)]
            await asyncio.to_thread(server.portal.call, empty_and_write)
            with pytest.raises(rtd.ConflictError, match="follow again with the current rows first"):
                await rows_of(feed)


@pytest.mark.parametrize(("lasting", "kind"), [(True, rtd.ConflictError), (False, rtd.UnavailableError)])
async def test_a_feed_that_breaks_after_every_opening_is_not_opened_for_ever(link, events, lasting, kind):
    def only_a_heartbeat(request):
        heartbeat = pa.RecordBatch.from_pylist([], pa.schema([("_offset", pa.int64())]))
        return Reply(200, {"content-type": ARROW, "rtd-offset": "0"}, ipc.encode(heartbeat).to_pybytes()[:-8])

    broken = link.inject(only_a_heartbeat, path="follow=true", times=None)
    if lasting:
        link.inject(answer(409), path="follow=false", times=None)
    with pytest.raises(kind):
        await rows_of(events.changes(0))
    assert broken.hits == 2 if lasting else broken.hits < 20
