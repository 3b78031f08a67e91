"""Exactly once, through a link that fails."""

import asyncio
import json
import re
import threading

import numpy as np
import pyarrow as pa
import pytest

import rtd
from tests.support.daemon import Daemon, free_port
from tests.support.proxy import Hold, Reply, answer, cut_reply, drop_reply, drop_request, forward

WRITES = {"method": "POST", "path": "/rows"}


async def numbers(table):
    return sorted((await table.read())["n"].to_pylist())


def producers(link):
    return [re.search(r"producer=(\w+)", request.path)[1] for request in link.requests if "producer=" in request.path]


@pytest.mark.parametrize(
    "fault",
    [drop_request, drop_reply, cut_reply, answer(429), answer(502), answer(500, stored=True), answer(503, stored=True)],
)
async def test_a_write_lands_once(link, events, fault):
    rule = link.inject(fault, times=2, **WRITES)
    assert await events.write([{"n": 1}, {"n": 2}]) == rtd.WriteResult(rows=2, offset=2, duplicate=False)
    await events.write([{"n": 3}])
    assert (rule.hits, await numbers(events)) == (2, [1, 2, 3])
    assert len(set(producers(link))) == 1


async def test_a_refusal_is_not_retried(link, events):
    with pytest.raises(rtd.InvalidInputError):
        await events.write(pa.table({"n": ["x"]}))
    assert link.count(**WRITES) == 1


async def test_the_error_at_the_deadline_says_whether_anything_may_be_kept(link, events):
    async with rtd.connect(link.endpoint, retry_s=0.2) as db:
        link.inject(answer(429), times=None, **WRITES)
        with pytest.raises(rtd.OverloadedError):
            await db.table("events").write([{"n": 1}])
        for refusal in (429, 400):
            link.heal()
            link.inject(drop_reply, **WRITES)
            link.inject(answer(refusal), times=None, **WRITES)
            with pytest.raises(rtd.UnavailableError, match="may or may not have landed"):
                await db.table("events").write([{"n": refusal}])
    assert await numbers(events) == [400, 429]


async def test_a_producer_in_doubt_is_never_used_again(link, events):
    held = Hold()
    link.inject(held, **WRITES)
    abandoned = asyncio.create_task(events.write([{"n": 1}]))
    await asyncio.to_thread(held.arrived.wait)
    abandoned.cancel()
    await asyncio.wait([abandoned])
    await events.write([{"n": 2}])
    assert not json.loads((await asyncio.to_thread(held.deliver)).body)["duplicate"]
    assert await numbers(events) == [1, 2]


async def test_writes_in_flight_together_have_different_producers(link, events):
    together = threading.Barrier(5, timeout=20)
    link.inject(lambda request: (together.wait(), forward(request))[1], times=None, **WRITES)
    for _ in range(2):
        await asyncio.gather(*(events.write(pa.table({"n": [n]})) for n in range(5)))
    assert len(set(producers(link)[:5])) == len(set(producers(link))) == 5


async def test_a_load_that_fails_midway_says_how_far_it_got(link, events):
    # A busy daemon may have the first part sent again, so the second is known by its sequence and not by a count.
    link.inject(answer(400), method="POST", path=r"/rows.*\bsequence=2\b")
    async with rtd.connect(link.endpoint) as patient:
        with pytest.raises(rtd.UnavailableError, match="of 800,000 rows were written") as failure:
            await patient.table("events").write(pa.table({"n": np.arange(800_000)}).to_pandas())
    written = int(re.search(r"the first ([\d,]+)", str(failure.value))[1].replace(",", ""))
    assert await numbers(events) == list(range(written))


def without_end_mark(request):
    reply = forward(request)
    return Reply(reply.status, {"content-type": reply.headers["content-type"]}, reply.body[:-8])


@pytest.mark.parametrize("fault", [cut_reply, without_end_mark])
async def test_a_broken_scan_never_looks_complete(link, events, fault):
    await events.write([{"n": n} for n in range(1000)])
    link.inject(fault, path="/scan", times=None)
    with pytest.raises(rtd.UnavailableError, match="broke off"):
        await events.read()
    with pytest.raises(Exception, match="broke off"):
        await asyncio.to_thread(pa.table, events.scan())


@pytest.mark.parametrize("fault", [cut_reply, without_end_mark])
async def test_a_broken_lookup_is_made_again(link, fault):
    async with rtd.connect(link.endpoint) as db:
        table = await db.create_table("t", {"id": "INT"}, primary_key="id")
        await table.write({"id": 1})
        rule = link.inject(fault, path="/lookup")
        assert ((await table.lookup(pa.table({"id": [1, 2]}))).to_pylist(), rule.hits) == ([{"id": 1}], 1)


async def test_reads_are_retried(link, events):
    link.inject(answer(503), path="/scan")
    assert await numbers(events) == []
    link.inject(answer(503), method="GET")
    assert await events.count() == 0


async def test_something_else_at_the_address_is_named(link, events):
    link.inject(lambda _: Reply(200, {"content-type": "text/html"}, b"<html>"), times=None)
    with pytest.raises(rtd.RtdError, match="not as rtd does"):
        await events.count()


async def test_a_daemon_that_was_never_there_fails_at_once():
    async with rtd.connect(f"127.0.0.1:{free_port()}", retry_s=3600) as db, asyncio.timeout(60):
        with pytest.raises(rtd.UnavailableError, match=r"cannot reach .* start one with `rtd serve`"):
            await db.table("t").write(pa.table({"n": [1]}))


async def test_writers_and_a_follower_ride_out_a_crash(tmp_path):
    with Daemon(tmp_path) as daemon:
        async with rtd.connect(daemon.url) as db:
            events = await db.create_table("events", {"n": "INT"})
            followed = []

            async def write(first):
                for n in range(first, 400, 8):
                    await events.write([{"n": n}])

            async def follow():
                async with events.changes(0) as feed:
                    async for batch in feed:
                        before = len(followed)
                        followed.extend(batch.to_pylist())
                        if before < 50 <= len(followed):
                            await asyncio.to_thread(daemon.restart)
                        if len(followed) >= 400:
                            break

            await asyncio.gather(follow(), *map(write, range(8)))
            assert await numbers(events) == sorted(row["n"] for row in followed) == list(range(400))
            assert [row["_offset"] for row in followed] == list(range(400))
