"""A damaged data file fails what needs that file, and the operator has a way on with or without a backup."""

from pathlib import Path

import anyio
import pyarrow as pa
import pytest

from rtd.errors import ConflictError, CorruptionError, RtdError, UnavailableError
from rtd.tasks import task_group
from tests.simulation.faults import Fault
from tests.simulation.scenes import FOLDER, rows, until
from tests.simulation.world import simulated
from tests.support.daemon import running_server
from tests.support.tables import create, definition

COLUMNS = {"p": "BIGINT", "k": "BIGINT", "v": "STRING"}
OTHERS = [(2, 1, "old"), (2, 2, "old"), (3, 1, "old"), (3, 2, "old")]


def changes(*triples):
    return pa.table(dict(zip(COLUMNS, map(list, zip(*triples, strict=True)), strict=True)))


def data_files(world, partition):
    return [path for path in world.store.files if path.startswith(f"{FOLDER}/p={partition}/") and "/data-" in path]


async def three_partitions(machine, key=("p", "k"), options=None):
    """Two rows in each, committed by a daemon that has since stopped, so that nothing is cached."""
    options = ({"bucket": "1"} if key else {}) | (options or {})
    table = await create(await machine.start(), COLUMNS, key, ["p"], options)
    await table.write(changes((1, 1, "old"), (1, 2, "old"), *OTHERS))
    await machine.stop()


class Damaged:
    """A running table whose first partition's only data file is cut short, or is missing."""

    @classmethod
    async def start(cls, world, *, is_missing=False, **table_arguments):
        self = cls()
        self.machine = world.machine()
        await three_partitions(self.machine, **table_arguments)
        (self.path,) = data_files(world, 1)
        self.name = Path(self.path).name
        self.backup = world.store.files[self.path]
        if is_missing:
            world.store.delete(self.path)
        else:
            world.store.write(self.path, self.backup[:-20])
        await self.use(await self.machine.start())
        return self

    async def use(self, engine):
        self.engine = engine
        self.table = await engine.table("t")

    async def upsert(self):
        """Write to the damaged partition, and return once a commit has met the damage."""
        result = await self.table.write(changes((1, 1, "new")))
        with pytest.raises(CorruptionError, match=f"rows are kept.*rtd repair default.t.*{self.name}"):
            await self.table.commit_write(result)


@pytest.mark.parametrize("is_missing", [False, True])
@pytest.mark.parametrize("then", ["going on", "a crash", "a stop"])
@simulated
async def test_only_what_needs_a_damaged_file_fails(world, then, is_missing):
    scene = await Damaged.start(world, is_missing=is_missing)
    await scene.upsert()
    if then == "a crash":
        await scene.use(await scene.machine.restart())
    elif then == "a stop":
        await scene.machine.stop()
        assert scene.engine.left_uncommitted == []
        await scene.use(await scene.machine.start())
    table = scene.table

    assert await rows(table, where="p > 1") == OTHERS
    await table.commit_write(await table.write(changes((2, 1, "new"))))
    assert await rows(table, where="p = 2", committed=True) == [(2, 1, "new"), (2, 2, "old")]
    assert (await table.lookup(pa.table({"p": [3], "k": [1]})))["v"].to_pylist() == ["old"]
    assert scene.name in scene.engine.problems()["default.t"]
    with pytest.raises(CorruptionError, match=scene.name):
        await rows(table)
    with pytest.raises(CorruptionError, match=scene.name):
        await table.lookup(pa.table({"p": [1], "k": [2]}))
    (problem,) = await table.check()
    assert scene.name in problem
    description = await table.describe()
    assert (description["state"], description["log_bytes"]) == ("running", 0)
    assert scene.engine.statistics()[0].restarts == 0


@simulated
async def test_a_commit_says_so_while_rows_are_hidden_from_other_engines(world):
    scene = await Damaged.start(world)
    await scene.table.write(changes((1, 1, "new"), (2, 1, "new")))
    for _ in range(2):
        with pytest.raises(CorruptionError, match=scene.name):
            await scene.table.commit()
    assert await rows(scene.table, where="p = 2", committed=True) == [(2, 1, "new"), (2, 2, "old")]


@simulated
async def test_a_retry_of_a_write_that_damage_hides_is_not_called_committed(world):
    scene = await Damaged.start(world)
    for _ in range(3):
        result = await scene.table.write(changes((1, 1, "new")), producer="loader", sequence=1)
        with pytest.raises(CorruptionError, match=scene.name):
            await scene.table.commit_write(result)
        await scene.use(await scene.machine.restart())


@pytest.mark.parametrize("then", ["a commit", "a wait", "a stop and a commit"])
@simulated
async def test_damage_shows_until_the_file_is_restored(world, then):
    scene = await Damaged.start(world)
    await scene.upsert()
    await anyio.sleep(7200)
    assert scene.name in scene.engine.problems()["default.t"]
    if then == "a stop and a commit":
        await scene.machine.stop()
        await scene.use(await scene.machine.start())
    world.store.write(scene.path, scene.backup)
    await (anyio.sleep(301) if then == "a wait" else scene.table.commit())
    assert await rows(scene.table, committed=True) == [(1, 1, "new"), (1, 2, "old"), *OTHERS]
    assert await scene.table.check() == []
    assert scene.engine.problems() == {}


@pytest.mark.parametrize("restarts", [False, True])
@simulated
async def test_a_repair_loses_only_the_damaged_files_rows(world, restarts):
    scene = await Damaged.start(world)
    await scene.upsert()
    if restarts:
        await scene.use(await scene.machine.restart())
    await scene.table.write(changes((1, 3, "uncommitted")), producer="loader", sequence=7)
    assert await scene.table.repair() == [scene.name]
    assert any(f"discarding {scene.name}" in message for message in world.messages)
    expected = [(1, 1, "new"), (1, 3, "uncommitted"), *OTHERS]
    assert await rows(scene.table) == await rows(scene.table, committed=True) == expected
    assert scene.engine.problems() == {}

    await scene.use(await scene.machine.restart())
    assert await rows(scene.table) == expected
    assert await scene.table.progress("loader") == 7
    assert await scene.table.check() == await scene.table.repair() == []


@pytest.mark.parametrize(
    "table_arguments", [{"key": ()}, {"options": {"deletion-vectors.enabled": "false"}}], ids=["append", "merging"]
)
@simulated
async def test_a_table_without_lifts_commits_beside_damage_and_compacts_the_rest(world, table_arguments):
    scene = await Damaged.start(world, **table_arguments)
    table = scene.table
    await table.commit_write(await table.write(changes((1, 3, "new"), (2, 3, "new"))))
    with pytest.raises(CorruptionError, match=scene.name):
        await table.compact()
    files = [sum(level["files"] for level in bucket["levels"]) for bucket in (await table.describe())["buckets"]]
    assert files == [2, 1, 1]
    assert await table.repair() == [scene.name]
    assert await rows(table) == sorted([(1, 3, "new"), (2, 3, "new"), *OTHERS])
    assert scene.engine.problems() == {}


@simulated
async def test_damage_that_a_compaction_met_shows_until_a_check_finds_the_file_restored(world):
    scene = await Damaged.start(world, key=())
    await scene.table.write(changes((1, 3, "new")))
    with pytest.raises(CorruptionError):
        await scene.table.compact()
    await anyio.sleep(3 * 3600)
    assert scene.name in scene.engine.problems()["default.t"]
    world.store.write(scene.path, scene.backup)
    assert await scene.table.check() == []
    assert scene.engine.problems() == {}


@simulated
async def test_damage_that_a_read_met_shows_for_an_hour(world):
    scene = await Damaged.start(world)
    with pytest.raises(CorruptionError):
        await rows(scene.table)
    await anyio.sleep(3500)
    assert scene.name in scene.engine.problems()["default.t"]


@simulated
async def test_an_alter_behind_a_long_repair_holds_up_no_write(world):
    scene = await Damaged.start(world)
    table = scene.table
    await table.write(changes((2, 1, "new")))
    world.random.uniform = lambda low, high: high
    reading = world.inject(Fault.PAUSE, "a store read .*/p=3/.*/data-")

    async def repair():
        assert await table.repair() == [scene.name]

    async with task_group() as tasks:
        tasks.start_soon(repair)
        await until(lambda: reading.hits)
        tasks.start_soon(table.alter, [{"add": {"name": "note", "type": "STRING"}}])
        await anyio.sleep(0.1)
        with anyio.fail_after(5):
            await table.write(changes((2, 2, "new")))
    assert await rows(table, where="p = 2") == [(2, 1, "new", None), (2, 2, "new", None)]


@simulated
async def test_a_check_names_every_file_that_a_repair_would_discard(world):
    table = await create(await world.machine().start(), COLUMNS, partition_by=["p"])
    for key in range(3):
        await table.commit_write(await table.write(changes((1, key, "old"))))
    paths = data_files(world, 1)[:2]
    for path in paths:
        world.store.write(path, b"cut")
    problems = await table.check()
    assert [sum(Path(path).name in problem for problem in problems) for path in paths] == [1, 1]
    assert await table.repair() == sorted(Path(path).name for path in paths)


@simulated
async def test_a_repair_works_lost_deletion_vectors_out_again(world):
    machine = world.machine()
    await three_partitions(machine)
    await (await (await machine.start()).table("t")).write(changes((1, 1, "new")))
    await machine.stop()
    (path,) = (path for path in world.store.files if path.startswith(f"{FOLDER}/index/"))
    world.store.delete(path)
    engine = await machine.start()
    table = await engine.table("t")
    await table.write(changes((1, 2, "new"), (2, 3, "new")))
    with pytest.raises(CorruptionError, match=Path(path).name):
        await table.commit()
    assert await table.repair() == [Path(path).name]
    assert await rows(table, committed=True) == sorted([(1, 1, "new"), (1, 2, "new"), (2, 3, "new"), *OTHERS])
    assert (await table.check(), engine.problems()) == ([], {})


@simulated
async def test_an_outage_is_not_taken_for_damage(world):
    machine = world.machine()
    await three_partitions(machine)
    table = await (await machine.start()).table("t")
    world.inject(Fault.ERROR, "a store read .*/data-", times=None)
    with pytest.raises(UnavailableError, match="out of reach"):
        await table.repair()
    world.heal()
    assert await table.count() == 6


@pytest.mark.parametrize("fault", [Fault.LOST_REPLY, Fault.LATE, Fault.POWER])
@simulated
async def test_a_fault_at_a_repairs_snapshot_loses_no_other_row(world, fault):
    scene = await Damaged.start(world)
    await scene.upsert()
    await scene.table.write(changes((1, 3, "uncommitted")))
    struck = world.inject(fault, "a store create .*snapshot-")
    if fault == Fault.POWER:
        with pytest.raises(UnavailableError):
            await scene.machine.process.call(lambda _: scene.table.repair())
        await scene.use(await scene.machine.start())
        await scene.table.repair()
    else:
        assert await scene.table.repair() == [scene.name]
    assert struck.hits
    assert await rows(scene.table, committed=True) == [(1, 1, "new"), (1, 3, "uncommitted"), *OTHERS]


@pytest.mark.parametrize("then", ["a stop", "a drop"])
@simulated
async def test_a_repair_whose_snapshot_keeps_failing_holds_up_nothing(world, then):
    scene = await Damaged.start(world)
    await scene.table.takeover()
    failing = world.inject(Fault.ERROR, "a store create .*snapshot-", times=None)

    async def repair():
        with pytest.raises(RtdError):
            await scene.table.repair()

    with anyio.fail_after(70):
        async with task_group() as tasks:
            tasks.start_soon(repair)
            await until(lambda: failing.hits)
            await (scene.machine.stop() if then == "a stop" else scene.engine.drop_table("t"))


@simulated
async def test_a_follower_is_told_of_a_repair(world):
    scene = await Damaged.start(world)
    async with scene.table.changes() as feed:
        await scene.table.repair()
        await scene.table.write(changes((2, 1, "new")))
        with pytest.raises(ConflictError, match="repaired"):
            await anext(aiter(feed))


@simulated
async def test_what_a_repair_takes_from_a_mirror_shows_until_it_is_copied_anew(world):
    scene = await Damaged.start(world)
    await scene.table.write(changes((2, 1, "new")), position=("mirror", "7"))
    await scene.table.repair()
    await scene.table.commit_write(await scene.table.write(changes((2, 2, "new"))))
    await scene.use(await scene.machine.restart())
    await anyio.sleep(3 * 3600)
    assert "source will not send again" in scene.engine.problems()["default.t"]
    assert await scene.table.position("mirror") == "7"
    await scene.table.truncate()
    assert scene.engine.problems() == {}


@simulated
async def test_only_the_owner_may_repair(world):
    scene = await Damaged.start(world)
    await scene.upsert()
    with pytest.raises(ConflictError, match="owned by"):
        await (await (await world.machine("b").start()).table("t")).repair()


def test_over_http_a_damaged_file_is_named_and_then_discarded(tmp_path):
    path = "/v1/tables/t"
    with running_server(tmp_path) as server:
        server.http.put(path, json=definition(COLUMNS, ["p", "k"], ["p"], {"bucket": "1"})).ok()
        server.http.post(f"{path}/rows", json=changes((1, 1, "old"), (1, 2, "old"), *OTHERS).to_pylist()).ok()
    (file,) = tmp_path.glob("warehouse/default.db/t/p=1/bucket-0/data-*")
    file.write_bytes(file.read_bytes()[:-20])

    with running_server(tmp_path) as server:
        http = server.http
        refused = http.post(f"{path}/rows", json=[{"p": 1, "k": 1, "v": "new"}], ack="committed")
        assert "the rows are kept" in refused.error(500)
        assert "rtd repair default.t" in http.get("/readyz").ok()["problems"]["default.t"]
    with running_server(tmp_path) as server:
        http = server.http
        http.post(f"{path}/rows", json=[{"p": 2, "k": 1, "v": "new"}], ack="committed").ok()
        assert http.get(f"{path}/count", where="p > 1").ok()["count"] == 4
        assert file.name in http.get(f"{path}/count", where="v = 'old'").error(500)
        assert file.name in http.post(f"{path}/check").ok()["problems"][0]
        assert file.name in http.get(path).ok()["problem"]

        assert http.post(f"{path}/repair").ok() == {"discarded": [file.name]}
        assert http.get(f"{path}/count", committed="true").ok()["count"] == 5
        assert http.get("/readyz").ok()["problems"] == {}
