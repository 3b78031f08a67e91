"""A revision loses nothing that lands between its view and its change, and neither it nor the writers starve."""

from contextlib import asynccontextmanager

import anyio
import pyarrow as pa
import pytest

from rtd.engine.edits import Revision
from rtd.errors import ConflictError, OverloadedError
from rtd.tasks import task_group
from tests.simulation.scenes import appending, batch, foreign_commit, keyed, numbered, rows, until
from tests.simulation.world import simulated
from tests.support.edits import as_stream, staging_everything
from tests.support.tables import create, drain

SUM = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
BOTH_WAYS = pytest.mark.parametrize("is_large", [False, True])


class Update:
    """`SET v = change(v) WHERE where`. `meanwhile` runs after the first view is read, and each takes `duration_s`."""

    def __init__(self, where, change=lambda v: v + "!", meanwhile=None, duration_s=0):
        self.attempts = 0
        self._where, self._change, self._meanwhile, self._duration_s = where, change, meanwhile, duration_s

    @asynccontextmanager
    async def __call__(self, view):
        self.attempts += 1
        async with view.scan(self._where) as plan:
            old = await drain(plan)
        if self._meanwhile and self.attempts == 1:
            await self._meanwhile()
        await anyio.sleep(self._duration_s)
        new = pa.RecordBatch.from_pylist([row | {"v": self._change(row["v"])} for row in old.to_pylist()], old.schema)
        yield Revision(as_stream([new]), None if view.schema.primary_keys else self._where)


@pytest.mark.parametrize(("key", "options"), [(["k"], {}), (["k"], SUM), ([], {})])
@simulated
async def test_concurrent_increments_all_count(world, key, options):
    table = await create(await world.machine().start(), {"k": "BIGINT", "v": "BIGINT"}, key, options=options)
    await table.write(batch((1, 100), (2, 7)))
    async with task_group() as tasks:
        for _ in range(50):
            tasks.start_soon(table.edits.revise, Update("k = 1", lambda v: v + 1))
    assert await rows(table) == [(1, 150), (2, 7)]


async def write_and_commit(table, changes):
    await table.write(changes)
    await table.commit()


async def insert_staged(table, changes):
    with staging_everything():
        await table.edits.insert(as_stream([changes]))


async def take_over_and_back(world, table):
    other = await (await world.machine().start()).table("t")
    await other.takeover()
    await write_and_commit(other, batch((1, "new")))
    await table.takeover()


RIVALS = {
    "a write": (lambda _, table: table.write(batch((1, "new"))), "new!"),
    "a committed write": (lambda _, table: write_and_commit(table, batch((1, "new"))), "new!"),
    "a delete": (lambda _, table: table.write(batch((1, None)), delete=True), None),
    "a delete by condition": (lambda _, table: table.jobs.delete_where("k = 1"), None),
    "a replace": (lambda _, table: table.jobs.replace(batch((1, "new"))), "new!"),
    "a large insert": (lambda _, table: insert_staged(table, batch((1, "new"))), "new!"),
    "a truncate": (lambda _, table: table.truncate(), None),
    "a change of buckets": (lambda _, table: table.alter([{"set": {"option": "bucket", "value": "3"}}]), "old!"),
    "another engine": (lambda world, _: foreign_commit(world, (1, "new")), "new!"),
    "another owner": (take_over_and_back, "new!"),
}


@BOTH_WAYS
@pytest.mark.parametrize("rival", RIVALS)
@simulated
async def test_what_lands_after_the_view_is_not_overwritten(world, rival, is_large):
    act, value = RIVALS[rival]
    table = await keyed(await world.machine().start())
    await write_and_commit(table, batch((1, "old")))
    update = Update("k = 1", meanwhile=lambda: act(world, table))
    with staging_everything(is_large):
        await table.edits.revise(update)
    assert await rows(table) == ([(1, value)] if value else [])
    assert update.attempts == 2


@BOTH_WAYS
@simulated
async def test_a_key_that_is_inserted_meanwhile_is_seen(world, is_large):
    table = await keyed(await world.machine().start())

    @asynccontextmanager
    async def insert_if_absent(view):
        is_absent = not await view.count("k = 1")
        if is_absent:
            await table.write(batch((1, "theirs")))
        yield Revision(as_stream([batch((1, "ours"))] * is_absent))

    with staging_everything(is_large):
        await table.edits.revise(insert_if_absent)
    assert await rows(table) == [(1, "theirs")]


@asynccontextmanager
async def steady_writer(table, make_rows):
    """Gives a list, which gets the seconds that each write takes."""
    waits_s = []

    async def write():
        while True:
            began = anyio.current_time()
            with anyio.CancelScope(shield=True):
                await table.write(make_rows(len(waits_s)))
                waits_s.append(anyio.current_time() - began)
            await anyio.sleep(0.2)

    async with task_group() as tasks:
        tasks.start_soon(write)
        yield waits_s
        tasks.cancel_scope.cancel()


@BOTH_WAYS
@pytest.mark.parametrize("make", [keyed, appending])
@simulated
async def test_a_long_revision_beside_a_writer_of_other_rows_is_worked_out_once(world, make, is_large):
    table = await make(await world.machine().start(commit_interval_s=3))
    await table.write(numbered(0, 5))
    update = Update("k < 100", duration_s=8)
    with staging_everything(is_large):
        async with steady_writer(table, lambda number: batch((100 + number, "w"))) as waits_s:
            await table.edits.revise(update)
    assert update.attempts == 1
    assert max(waits_s) < 2
    assert await rows(table) == [(k, "x!") for k in range(5)] + [(100 + n, "w") for n in range(len(waits_s))]


@BOTH_WAYS
@simulated
async def test_a_revision_beside_a_writer_of_the_same_key_finishes(world, is_large):
    table = await create(await world.machine().start(), {"k": "BIGINT", "v": "BIGINT"}, ["k"], options=SUM)
    await table.write(batch((1, 0)))
    update = Update("k = 1", lambda v: v + 1000, duration_s=2)
    with staging_everything(is_large):
        async with steady_writer(table, lambda _: batch((1, 1))) as waits_s:
            await table.edits.revise(update)
    assert update.attempts == 3
    assert await rows(table) == [(1, 1000 + len(waits_s))]


@simulated
async def test_held_writes_are_refused_in_time_and_go_on_once_the_revision_is_cancelled(world):
    table = await keyed(await world.machine().start())
    await table.write(batch((1, "old")))
    update = Update("k = 1", duration_s=60)
    async with task_group() as tasks:
        tasks.start_soon(table.edits.revise, update)
        for attempt in (1, 2):
            await until(lambda attempt=attempt: update.attempts == attempt)
            await table.write(batch((1, "new")))
        await until(lambda: update.attempts == 3)
        with pytest.raises(OverloadedError, match="keeps its writes waiting"):
            await table.write(batch((1, "refused")))
        tasks.cancel_scope.cancel()
    await table.write(batch((2, "later")))
    assert await rows(table) == [(1, "new"), (2, "later")]


@simulated
async def test_a_short_revision_does_not_wait_for_a_long_one(world):
    table = await keyed(await world.machine().start())
    await table.write(numbered(0, 2))
    long = Update("k = 0", meanwhile=lambda: table.edits.revise(Update("k = 1")))
    await table.edits.revise(long)
    assert long.attempts == 1
    assert await rows(table) == [(0, "x!"), (1, "x!")]


@simulated
async def test_a_revision_that_is_always_overtaken_gives_up(world):
    table = await keyed(await world.machine().start())

    @asynccontextmanager
    async def overtaken(_):
        await table.truncate()
        yield Revision(as_stream([batch((1, "x"))]))

    with pytest.raises(ConflictError, match="overtaken 10 times"):
        await table.edits.revise(overtaken)
    assert await rows(table) == []


@pytest.mark.parametrize("vectors", ["false", "true"])
@pytest.mark.parametrize("where", ["true", "k < 2"])
@simulated
async def test_rows_that_are_appended_meanwhile_stay_even_if_a_compaction_mixes_them_in(world, where, vectors):
    table = await appending(await world.machine().start(), {"deletion-vectors.enabled": vectors})
    await table.write(batch((0, "deleted"), (1, "a")))
    await table.jobs.delete_where("k = 0")
    await table.write(batch((1, "b")))

    async def append_and_compact():
        await table.write(batch((1, "a"), (0, "c")))
        await table.compact()

    update = Update(where, meanwhile=append_and_compact)
    await table.edits.revise(update)
    assert update.attempts == 1
    assert await rows(table) == [(0, "c"), (1, "a"), (1, "a!"), (1, "b!")]


@simulated
async def test_an_append_table_rewrites_only_the_files_that_have_matches(world):
    table = await appending(await world.machine().start())
    for start in (0, 10):
        await write_and_commit(table, numbered(start, start + 10))
    ((bucket, before),) = table.running.versions.version.buckets.items()
    await table.edits.revise(Update("k = 15"))
    assert [table.running.versions.version.bucket(bucket).has(file.name) for file in before.files] == [True, False]


@pytest.mark.parametrize("vectors", ["false", "true"])
@simulated
async def test_a_large_insert_comes_after_the_writes_and_inserts_that_overtake_it(world, vectors):
    table = await keyed(await world.machine().start(), {"deletion-vectors.enabled": vectors})

    async def slow():
        yield batch((1, "slow"), (2, "slow"))
        await table.write(batch((1, "write"), (3, "write")))
        await insert_staged(table, batch((2, "fast"), (4, "fast")))

    with staging_everything():
        await table.edits.insert(slow())
    await table.write(batch((4, "last")))
    await table.commit()
    assert await rows(table, committed=True) == [(1, "slow"), (2, "slow"), (3, "write"), (4, "last")]
