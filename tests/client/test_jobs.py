"""Deletes, replaces, restores, purges and tags, through a daemon and in process."""

import asyncio
import signal
import threading
import time
from datetime import UTC, date, datetime, timedelta

import anyio
import numpy as np
import pandas as pd
import pytest

import rtd
from tests.server.samples import turn_taken
from tests.support.daemon import Daemon, eventually
from tests.support.proxy import Hold, answer, drop_reply, forward

MORE_BUCKETS = [{"set": {"option": "bucket", "value": "7"}}]
JOBS = {
    "delete": lambda table: table.delete_where("true"),
    "replace": lambda table: table.replace([{"n": 7}]),
    "restore": lambda table: table.restore("empty"),
    "purge": lambda table: table.purge(),
}


async def ids(table, **arguments):
    return sorted((await table.read(**arguments))["id"].to_pylist())


@pytest.fixture
def server(reused_server):
    return reused_server


@pytest.fixture
async def filled(orders):
    await orders.write([{"id": n, "status": "open" if n < 3 else "paid", "amount": n} for n in range(5)])
    return orders


async def test_a_delete_by_condition_counts_its_rows(filled):
    assert await filled.delete_where("status = 'open'") == 3
    assert await filled.delete_where("status = 'open'") == 0
    assert await ids(filled) == [3, 4]
    assert [(job["kind"], job["state"], job["rows"]) for job in await filled.jobs()] == [
        ("delete", "done", 3),
        ("delete", "done", 0),
    ]


async def test_a_replace_takes_the_place_of_the_rows_of_its_condition(filled):
    result = await filled.replace([{"id": 9, "status": "open"}], "status = 'open'")
    assert (result.rows, result.duplicate) == (1, False)
    assert await ids(filled) == await ids(filled, committed=True) == [3, 4, 9]


async def test_a_datetime_without_a_zone_is_in_local_time(filled, monkeypatch):
    await filled.commit()
    try:
        with monkeypatch.context() as patch:
            patch.setenv("TZ", "WEST+8")
            time.tzset()
            for now in (datetime.now(), pd.Timestamp.now()):
                assert await filled.count(as_of=now + timedelta(minutes=1)) == 5
    finally:
        time.tzset()


async def test_a_tag_is_read_and_restored_and_the_restore_undone(filled):
    tag = await filled.tag("before", retain=timedelta(days=7))
    assert await filled.tag("before", retain="7d") == tag | {"created": False}
    await filled.delete_where("id > 0")
    deleted = (await filled.describe())["snapshot_id"]
    assert [each["name"] for each in await filled.tags()] == ["before"]
    assert await filled.count(as_of="before") == await filled.count(as_of=tag["snapshot_id"]) == 5
    assert await ids(filled, as_of=datetime.now(UTC) + timedelta(days=1)) == [0]

    assert await filled.restore("before") > deleted
    assert await filled.count() == 5
    await filled.restore(deleted)
    assert await ids(filled) == [0]


async def test_a_purge_names_the_tag_in_its_way(filled):
    await filled.tag("before")
    await filled.delete_where("id = 1")
    with pytest.raises(rtd.ConflictError, match="before"):
        await filled.purge()
    assert await filled.untag("before") is True
    assert await filled.untag("before") is False
    assert await filled.purge() is None


async def test_an_alter_returns_once_the_buckets_have_changed(filled):
    await filled.alter([{"set": {"option": "bucket", "value": np.int64(3)}}])
    await filled.alter([{"set": {"option": "snapshot.time-retained", "value": timedelta(hours=2)}}])
    await filled.alter([{"set": {"option": "snapshot.num-retained.max", "value": "50"}}])
    options = (await filled.describe())["options"]
    assert (options["bucket"], options["snapshot.num-retained.max"]) == ("3", "50")
    assert options["snapshot.time-retained"] == "7200000 ms"
    await filled.alter([{"reset": "snapshot.num-retained.max"}])
    assert "snapshot.num-retained.max" not in (await filled.describe())["options"]
    assert await filled.count() == 5


async def test_both_transports_refuse_bad_arguments_alike(filled):
    for call in (
        lambda: filled.delete_where(None),
        lambda: filled.delete_where(""),
        lambda: filled.delete_where("nope = 1"),
        lambda: filled.replace([], " "),
        lambda: filled.restore(None),
        lambda: filled.restore(True),
        lambda: filled.count(as_of=date(2026, 1, 1)),
        lambda: filled.count(as_of=""),
        lambda: filled.tag(".."),
        lambda: filled.tag("a/b"),
        lambda: filled.tag("42"),
        lambda: filled.tag("t", retain=7),
        lambda: filled.tag("t", retain=timedelta(-1)),
        lambda: filled.delete_where("status = '\ud800'"),
        lambda: filled.count(as_of="\ud800"),
        lambda: filled.count(as_of=pd.NaT),
        lambda: filled.alter({"reset": "bucket"}),
        lambda: filled.alter([{"set": {"option": "merge-engine", "value": "first-row"}}]),
    ):
        with pytest.raises(rtd.InvalidInputError):
            await call()
    for call in (filled.restore, filled.cancel):
        with pytest.raises(rtd.NotFoundError, match="nope"):
            await call("nope")
    assert await filled.count() == 5


# Faults and cancellation.


async def until(condition):
    loop = asyncio.get_running_loop()
    await asyncio.to_thread(eventually, lambda: asyncio.run_coroutine_threadsafe(condition(), loop).result())


async def states(table):
    return [job["state"] for job in await table.jobs()]


async def has_waiting_job(table):
    return "waiting" in await states(table)


@pytest.mark.parametrize(("job", "path"), [("delete", "/delete"), ("replace", "/finish"), ("restore", "/restore")])
async def test_a_job_whose_reply_is_lost_spares_the_writes_after_it(server, link, events, job, path):
    def lose_reply_and_write(request):
        forward(request)
        eventually(lambda: not server.http.get("/v1/tables/events").ok()["jobs"])
        server.http.post("/v1/tables/events/rows", json=[{"n": 100}]).ok()

    await events.tag("empty")
    await events.write([{"n": 1}, {"n": 2}])
    lost = link.inject(lose_reply_and_write, method="POST", path=path)
    result = await JOBS[job](events)
    assert lost.hits == 1
    assert job != "delete" or result == 2
    assert sorted((await events.read())["n"].to_pylist()) == ([7, 100] if job == "replace" else [100])


async def test_a_job_that_cannot_be_watched_is_reported_as_in_doubt(server, link, events):
    async with rtd.connect(link.endpoint, retry_s=0) as db:
        with turn_taken(server, "events"):
            link.inject(answer(502), path="/jobs/", times=None)
            with pytest.raises(rtd.UnavailableError, match="may or may not take effect"):
                await db.table("events").delete_where("true")


async def test_a_refusal_after_a_lost_reply_is_reported_as_in_doubt(link, events):
    link.inject(drop_reply, path="/delete")
    link.inject(answer(403), path="/delete")
    with pytest.raises(rtd.UnavailableError, match="may or may not have taken effect"):
        await events.delete_where("true")


async def test_a_delete_goes_on_after_a_restart_that_forgot_its_job(server, link, events):
    await events.write([{"n": 1}, {"n": 2}])
    link.inject(answer(404), method="GET", path="/jobs/")
    assert await events.delete_where("true") == 2
    assert [job["duplicate"] for job in await events.jobs()] == [False, True]


@pytest.mark.parametrize("job", JOBS)
async def test_cancelling_a_call_cancels_its_job(server, events, job):
    await events.tag("empty")
    await events.write([{"n": 1}])
    with turn_taken(server, "events"):
        call = asyncio.create_task(JOBS[job](events))
        await until(lambda: has_waiting_job(events))
        call.cancel()
        with pytest.raises(asyncio.CancelledError):
            await call
        assert await states(events) == ["running", "cancelled"]


async def test_a_cancel_scope_cancels_a_change_of_buckets(server):
    async with rtd.connect(server.url) as db:
        table = await db.create_table("t", {"id": "BIGINT"}, primary_key=["id"])
        with turn_taken(server, "t"):
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(table.alter, MORE_BUCKETS)
                await until(lambda: has_waiting_job(table))
                tasks.cancel_scope.cancel()
            assert await states(table) == ["running", "cancelled"]


async def test_a_call_that_is_cancelled_before_its_first_reply_still_cancels_its_job(server, link, events):
    held = Hold()
    link.inject(held, path="/delete")
    with turn_taken(server, "events"):
        call = asyncio.create_task(events.delete_where("true"))
        await asyncio.to_thread(held.arrived.wait)
        call.cancel()
        await asyncio.to_thread(held.deliver)
        with pytest.raises(asyncio.CancelledError):
            await call
        assert await states(events) == ["running", "cancelled"]


async def test_a_job_that_someone_else_cancels_raises(server, events):
    with turn_taken(server, "events"):
        call = asyncio.create_task(events.delete_where("true"))
        await until(lambda: has_waiting_job(events))
        assert (await events.cancel((await events.jobs())[-1]["id"]))["state"] == "cancelled"
        with pytest.raises(rtd.ConflictError, match="was cancelled"):
            await call


def test_ctrl_c_in_a_blocking_call_cancels_its_job(server):
    def job_states():
        return [job["state"] for job in server.http.get("/v1/tables/t/jobs").ok()["jobs"]]

    def interrupt():
        eventually(lambda: "waiting" in job_states())
        signal.raise_signal(signal.SIGINT)

    db = rtd.blocking(rtd.connect(server.url))
    table = db.create_table("t", {"n": "BIGINT"})
    with turn_taken(server, "t"):
        threading.Thread(target=interrupt).start()
        with pytest.raises(KeyboardInterrupt), db:
            table.delete_where("true")
        assert job_states() == ["running", "cancelled"]


async def test_a_lost_replace_does_not_start_over_with_an_iterator(link, events):
    await events.write([{"n": 1}])
    link.inject(answer(404), path="/replaces/.*/rows")
    with pytest.raises(rtd.NotFoundError, match="the replace was lost, and changed no row"):
        await events.replace(iter([{"n": 2}]))
    assert (await events.read())["n"].to_pylist() == [1]


def test_after_a_restart_a_replace_starts_over_with_data_that_can_be_read_again(tmp_path):
    class Restarting(dict):
        """A row whose first reading restarts the daemon, after the replace has begun."""

        is_read = False

        def keys(self):
            if not self.is_read:
                self.is_read = True
                daemon.restart()
            return super().keys()

        def __iter__(self):
            return iter(self.keys())

    with Daemon(tmp_path, memory="64MiB") as daemon, rtd.blocking(rtd.connect(daemon.url)) as db:
        table = db.create_table("t", {"n": "BIGINT"})
        table.write([{"n": 1}])
        row = Restarting(n=3)
        assert table.replace(row).rows == 1
        assert row.is_read
        assert table.read()["n"].to_pylist() == [3]


# Followers.


async def next_changes(batches, count):
    rows = []
    async with asyncio.timeout(30):
        while len(rows) < count:
            rows += (await anext(batches)).to_pylist()
    return [(row["_kind"], row["id"]) for row in rows]


async def test_a_follower_goes_on_through_options_buckets_tags_and_a_delete_by_keys(filled):
    async with filled.changes() as feed:
        batches = aiter(feed)
        for n, changes in enumerate(([{"set": {"option": "snapshot.time-retained", "value": "2h"}}], MORE_BUCKETS)):
            await filled.alter(changes)
            await filled.write([{"id": 10 + n}])
            assert await next_changes(batches, 1) == [("+I", 10 + n)]
        await filled.tag("now")
        await filled.delete_where("id = 1")
        await filled.write([{"id": 20}])
        assert await next_changes(batches, 2) == [("-D", 1), ("+I", 20)]


@pytest.mark.parametrize("job", ["replace", "replace with nothing", "restore", "dropped partition", "expiry"])
async def test_a_follower_is_told_at_once_when_rows_are_swapped(db, job):
    table = await db.create_table("days", {"id": "BIGINT", "day": "STRING"}, partition_by=["day"])
    await table.tag("empty")
    async with table.changes() as feed:
        batches = aiter(feed)
        await table.write([{"id": 1, "day": "2000-01-01"}])
        assert await next_changes(batches, 1) == [("+I", 1)]
        await table.commit()
        await {
            "replace": lambda: table.replace([{"id": 2, "day": "2000-01-02"}]),
            "replace with nothing": lambda: table.replace([]),
            "restore": lambda: table.restore("empty"),
            "dropped partition": lambda: table.delete_where("day = '2000-01-01'"),
            "expiry": lambda: table.alter([{"set": {"option": "partition.expiration-time", "value": "1 d"}}]),
        }[job]()
        with pytest.raises(rtd.ConflictError, match="follow again"):
            await next_changes(batches, 1)
