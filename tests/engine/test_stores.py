"""The engine on S3, through a proxy that misbehaves."""

import asyncio

import anyio
import pytest

from rtd.backoff import RetryPolicy
from rtd.errors import ConflictError, UnavailableError, UnsupportedError
from rtd.lake.metadata import snapshot_path
from rtd.lake.storage import Storage
from rtd.tasks import task_group
from tests.simulation.scenes import appending, batch, keys, until
from tests.support.proxy import Hold, answer, drop_reply, strip_header
from tests.support.tables import running

APPEND = "/snapshot/snapshot-2$"


def through(proxy, s3, folder):
    return running(folder, s3.url, storage_options=s3.through(proxy).options)


async def assert_committed_once(table, s3):
    assert [snapshot["kind"] for snapshot in await table.snapshots()] == ["COMPACT", "APPEND"]
    assert await keys(table, committed=True) == [1]
    assert await table.check() == []
    assert sum(key.endswith(".parquet") for key in s3.keys("warehouse/")) == 1


@pytest.mark.parametrize(
    "fault",
    [
        drop_reply,
        answer(409, "ConditionalRequestConflict"),
        answer(500, "InternalError", stored=True),
        answer(412, stored=True),
    ],
    ids=["reply lost", "409", "stored and failed", "bare 412"],
)
async def test_a_commit_of_unknown_outcome_counts_once(tmp_path, s3, proxy, fault):
    async with through(proxy, s3, tmp_path) as engine:
        table = await appending(engine)
        await table.write(batch((1, "x")))
        rule = proxy.inject(fault, method="PUT", path=APPEND)
        assert await table.commit() == 2
        assert (rule.hits, engine.statistics()[0].restarts) == (1, 0)
        await assert_committed_once(table, s3)


async def test_a_snapshot_that_lands_after_its_sender_gave_up_counts_once(tmp_path, s3, proxy):
    async with through(proxy, s3, tmp_path) as engine:
        table, held = await appending(engine), Hold(hang_up=True)
        await table.write(batch((1, "x")))
        proxy.inject(held, method="PUT", path=APPEND)
        retries = proxy.inject(answer(503, "SlowDown"), method="PUT", path=APPEND, times=None)
        async with task_group() as tasks:
            tasks.start_soon(table.commit)
            await until(lambda: retries.hits)
            assert not s3.keys("warehouse/default.db/t/snapshot/snapshot-2")
            assert held.deliver().status == 200
            proxy.heal()
        await assert_committed_once(table, s3)


@pytest.mark.parametrize(
    ("fault", "finding"), [(strip_header("If-None-Match"), "ignores"), (answer(501, "NotImplemented"), "refuses")]
)
async def test_a_store_that_cannot_commit_safely_is_refused_at_the_start(tmp_path, s3, proxy, fault, finding):
    proxy.inject(fault, method="PUT", times=None)
    with pytest.raises(UnsupportedError, match=f"{finding} If-None-Match"):
        async with through(proxy, s3, tmp_path):
            pass
    assert s3.keys() == []


async def test_writes_are_acknowledged_through_an_outage_and_drain_after_it(tmp_path, s3, proxy, monkeypatch):
    # The listing below would otherwise be retried for five seconds of real time.
    monkeypatch.setattr("rtd.lake.storage.RETRY_BRIEFLY", RetryPolicy(0.05, 0.1, give_up_s=0.3))
    async with through(proxy, s3, tmp_path) as engine:
        table = await appending(engine)
        await table.write(batch((1, "x")))
        proxy.inject(answer(503, "ServiceUnavailable"), times=None)
        with anyio.move_on_after(0.1):
            await table.commit()
        await until(engine.problems)
        await table.write(batch((2, "x")))
        assert await keys(table) == [1, 2]
        with pytest.raises(UnavailableError, match="cannot list"):
            await engine.list_tables()
        proxy.heal()
        await table.commit()
        assert await keys(table, committed=True) == [1, 2]


@pytest.mark.parametrize("store", ["disk", "s3"])
async def test_two_engines_that_race_for_a_table_never_both_win(tmp_path, request, monkeypatch, store):
    bucket = request.getfixturevalue("s3") if store == "s3" else None
    warehouse, options = (bucket.url, bucket.options) if bucket else (str(tmp_path / "lake"), {})
    winners, barrier = [], asyncio.Barrier(2)
    create = Storage.create

    async def create_together(storage, path, data):
        if path == snapshot_path(1):
            await barrier.wait()
        return await create(storage, path, data)

    monkeypatch.setattr(Storage, "create", create_together)

    async def write(table, key):
        try:
            await table.write(batch((key, "x")))
            await table.commit()
            winners.append(key)
        except ConflictError:
            pass

    async with (
        running(tmp_path / "a", warehouse, storage_options=options) as first,
        running(tmp_path / "b", warehouse, storage_options=options) as second,
    ):
        tables = [await appending(first), await appending(second)]
        async with task_group() as tasks:
            for key, table in enumerate(tables):
                tasks.start_soon(write, table, key)
        assert len(winners) == 1
        assert [await keys(table) for table in tables] == [winners, winners]
