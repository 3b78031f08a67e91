"""A reload replaces a table's rows, columns and key at one moment, and all that came before it stays sound."""

from random import Random

import anyio
import pyarrow as pa
import pytest

from rtd.engine import Standing
from rtd.errors import ConflictError, CorruptionError, InvalidInputError, NotFoundError, RtdError, UnavailableError
from rtd.format.alteration import altered
from rtd.format.kinds import REALTIME_OFFSET
from rtd.realtime import RealtimeContext, RealtimeWriter
from rtd.tasks import map_concurrently, task_group
from rtd.units import MIB
from tests.simulation.faults import Fault
from tests.simulation.scenes import (
    COLUMNS,
    EXPIRE_HARD,
    FOLDER,
    appending,
    batch,
    foreign_commit,
    keyed,
    lake_rows,
    lake_table,
    numbered,
    rows,
    snapshot_ids,
    until,
)
from tests.simulation.world import World, simulated
from tests.support.reloading import as_batch, fields, offset_as_position, reload
from tests.support.tables import create, scan

OLD = [(1, "a"), (2, "c"), (3, "d")]
# For each kind of change: the new columns, key and rows.
CHANGES = {
    "none": (COLUMNS, ["k"], [(7, "x"), (8, "y")]),
    "added and moved": ({"w": "INT NOT NULL", "v": "STRING", "k": "BIGINT"}, ["k"], [(1, "x", 7), (2, "y", 8)]),
    "value's type": ({"k": "BIGINT", "v": "ARRAY<INT>"}, ["k"], [(7, [1]), (8, None)]),
    "key's type": ({"k": "STRING", "v": "STRING"}, ["k"], [("a long key, beyond a word", "x"), ("b", "y")]),
    "another key": (COLUMNS, ["v"], [(7, "x"), (7, "y")]),
    "no key": (COLUMNS, [], [(7, "x"), (7, "x")]),
}
BREAKS = [name for name in CHANGES if name != "none"]
NEW_COLUMNS, NEW_KEY, NEW = CHANGES["key's type"]


async def filled(machine, make=keyed, options=None):
    """A table with the rows `OLD`, of which one has replaced another if it has a key, and one is not committed."""
    table = await make(await machine.start(), options)
    await table.commit_write(await table.write(batch((1, "a"), *[(2, "b")] * (make is keyed))))
    await table.commit_write(await table.write(batch((2, "c"))))
    await table.write(batch((3, "d")), position=("db", "old"))
    return table


def data_files(world):
    return {path for path in world.store.files if "/data-" in path}


def live_files(table):
    buckets = table.running.versions.version.buckets
    return {f"{FOLDER}/bucket-{at.bucket}/{file.name}" for at, files in buckets.items() for file in files.files}


@pytest.mark.parametrize("make", [keyed, appending])
@pytest.mark.parametrize("change", CHANGES)
@simulated
async def test_rows_columns_key_and_position_change_at_one_moment(world, make, change):
    columns, key, new = CHANGES[change]
    machine = world.machine()
    table = await filled(machine, make)
    before = table.schema
    elsewhere = await (await world.machine("b").start()).table("t")
    async with table.jobs.reloading(fields(columns), key) as job:
        await job.add(as_batch(job.schema, new))
        await table.write(batch((4, "late")))
        assert await rows(table) == [*OLD, (4, "late")]
        offset = (await table.standing()).offset + 1
        async with table.scan() as earlier_scan:
            await job.finish(offset_as_position)
            assert sum([part.num_rows async for part in earlier_scan]) == 4
    assert (table.schema.fields, table.schema.primary_keys) == (job.schema.fields, tuple(key))
    assert table.schema.id == (before.fields != job.schema.fields or before.primary_keys != tuple(key))
    assert await table.standing() == Standing(offset, {"db": str(offset)}, {"db": str(offset)}, None, 0)
    assert await rows(table) == await rows(elsewhere) == await lake_rows(world) == new
    [document] = await table.jobs.list()
    assert [document[name] for name in ("kind", "state", "done", "rows", "offset")] == ["copy", "done", 2, 2, offset]

    await table.write(as_batch(table.schema, new[:1]))
    table = await (await machine.restart()).table("t")
    await table.compact()
    assert await rows(table) == (new if key else [new[0], *new])
    assert not key or (await table.lookup(as_batch(table.schema, new))).num_rows == 2
    assert await table.check() == []


@pytest.mark.parametrize("change", ["none", "another key"])
@simulated
async def test_a_reload_without_rows_takes_one_offset_and_tells_followers(world, change):
    columns, key, _ = CHANGES[change]
    table = await keyed(await world.machine().start())
    async with table.changes() as feed:
        await reload(table, columns, key)
        with pytest.raises(ConflictError, match="follow again with the current rows first"):
            await anext(aiter(feed))
    assert await table.standing() == Standing(1, {"db": "1"}, {"db": "1"}, None, 0)
    assert (await lake_table(world)).schema.primary_keys == tuple(key)


@simulated
async def test_the_positions_know_of_another_engines_commit_just_before_the_swap(world):
    table = await filled(world.machine())
    await table.commit()
    async with table.jobs.reloading(fields(NEW_COLUMNS), NEW_KEY) as job:
        await job.add(as_batch(job.schema, NEW))
        await foreign_commit(world, (9, "z"))
        await job.finish(lambda standing: {"db": str(standing.outside_snapshot)})
    standing = await table.standing()
    assert int(standing.positions["db"]) == standing.outside_snapshot > 0
    assert await rows(table) == NEW


@simulated
async def test_a_reload_clears_the_mark_of_rows_that_a_repair_has_lost(world):
    machine = world.machine()
    await (await filled(machine)).compact()
    table = await (await machine.restart()).table("t")
    for path in live_files(table):
        del world.store.files[path]
    assert await table.repair()
    assert "source will not send again" in (await table.describe())["problem"]
    await reload(table, COLUMNS, ["k"], OLD)
    assert (await table.describe())["problem"] is None


@pytest.mark.parametrize("ending", ["left", "caller cancelled", "job cancelled", "stop", "outage"])
@simulated
async def test_a_reload_that_is_not_finished_leaves_nothing(world, ending):
    machine = world.machine(memory_bytes=16 * MIB)
    table = await filled(machine)
    await table.commit()
    files = data_files(world)
    with anyio.CancelScope() as scope:
        async with table.jobs.reloading(fields(COLUMNS), ["v", "k"]) as job:
            await job.add(numbered(0, 20_000))
            await until(lambda: data_files(world) > files)
            await job.add(numbered(0, 1))
            if ending == "caller cancelled":
                scope.cancel()
                await anyio.sleep_forever()
            elif ending == "job cancelled":
                await table.jobs.cancel((await table.jobs.list())[0]["id"])
                with pytest.raises(ConflictError, match=r"copy of default\.t was cancelled"):
                    await job.add(numbered(0, 1))
            elif ending == "stop":
                await machine.stop()
            elif ending == "outage":
                world.inject(Fault.ERROR, "write .*/data-", times=None)
            if ending != "left":
                with pytest.raises(ConflictError if ending == "job cancelled" else UnavailableError):
                    await job.finish(offset_as_position)
    assert data_files(world) == files
    assert await lake_rows(world) == OLD
    assert (await lake_table(world)).schema.id == 0
    assert table.running.shared.budget.stagings.used == 0


@simulated
async def test_bad_rows_are_refused_alone_and_a_finished_reload_takes_no_more(world):
    table = await filled(world.machine())
    async with table.jobs.reloading(fields(COLUMNS), ["v"]) as job:
        with pytest.raises(InvalidInputError, match="'v'"):
            await job.add(batch((1, "a"), (2, None)))
        with pytest.raises(InvalidInputError, match="only new rows"):
            await job.add(batch((1, "a")).append_column("_kind", pa.array(["-D"])))
        await job.add(batch((5, "e")))
        await job.finish(offset_as_position)
        with pytest.raises(ConflictError, match="has been finished"):
            await job.add(batch((6, "f")))
    assert await rows(table) == [(5, "e")]


@simulated
async def test_a_key_that_does_not_suit_the_partitions_is_refused_before_any_change(world):
    table = await create(await world.machine().start(), COLUMNS, ["v", "k"], ["v"])
    with pytest.raises(InvalidInputError, match="partitioned by 'v'"):
        await reload(table, COLUMNS, ["k"])
    assert (snapshot_ids(world), await table.jobs.list()) == ([], [])


# Size and order.


@pytest.mark.parametrize("options", [{}, {"deletion-vectors.enabled": "false"}])
@pytest.mark.parametrize("order", ["rising", "stragglers", "shuffled"])
@simulated
async def test_two_large_reloads_keep_to_their_memory_and_rewrite_only_what_is_out_of_order(world, order, options):
    engine = await world.machine(memory_bytes=16 * MIB).start()
    tables = [await keyed(engine, {"bucket": "2", **options}, name) for name in ("t", "u")]
    parts = [[(key, f"{part:0500}") for key in range(260 * part, 260 * (part + 1))] for part in range(96)]
    if order == "stragglers":
        for part in (9, 10, 50, 95):
            parts[part].append((part, "again"))
    elif order == "shuffled":
        random = Random(0)
        parts = [[(random.randrange(15_000), value) for _, value in part] for part in parts]
    share = engine.budget.stagings
    used = []

    async def copy(table):
        async with table.jobs.reloading(fields(COLUMNS), ["k"]) as job:
            for part in parts:
                await job.add(batch(*part))
                used.append(share.used)
            await job.finish(offset_as_position)

    await map_concurrently(copy, tables)
    assert max(used) <= 1.25 * share.limit
    written = [step for step in world.steps if " write " in step and f"{FOLDER}/bucket-" in step]
    if order == "rising":
        assert len(written) == len(live_files(tables[0])) > 21
    for table in tables:
        assert max(len(files.runs) for files in table.running.versions.version.buckets.values()) <= 10
        assert await rows(table) == sorted(dict(pair for part in parts for pair in part).items())
        assert await table.check() == []


@simulated
async def test_a_reload_that_waits_for_rows_holds_up_no_other_job(world):
    table = await filled(world.machine(memory_bytes=16 * MIB))
    async with table.jobs.reloading(fields(NEW_COLUMNS), NEW_KEY) as job:
        await job.add(as_batch(job.schema, NEW))
        with anyio.fail_after(10):
            await table.jobs.replace(numbered(0, 130_000))  # This needs nearly all of the memory for staged rows.
        with pytest.raises(ConflictError, match=(await table.jobs.list())[0]["id"]):
            await table.jobs.purge()
        await job.finish(offset_as_position)
    assert await rows(table) == NEW


# What else happens to the table meanwhile.


@pytest.mark.parametrize("change", ["none", "key's type"])
@simulated
async def test_an_alter_of_options_during_the_copy_is_kept(world, change):
    columns, key, new = CHANGES[change]
    table = await filled(world.machine())
    async with table.jobs.reloading(fields(columns), key) as job:
        await job.add(as_batch(job.schema, new))
        await table.alter([{"set": {"option": "snapshot.time-retained", "value": "2 d"}}])
        await job.finish(offset_as_position)
    assert table.schema.raw_options["snapshot.time-retained"] == "2 d"
    assert await rows(table) == await lake_rows(world) == new


@pytest.mark.parametrize("alter", [{"add": {"name": "w", "type": "INT"}}, {"set": {"option": "bucket", "value": 3}}])
@simulated
async def test_an_alter_that_the_staged_files_do_not_suit_fails_the_reload(world, alter):
    table = await filled(world.machine())
    async with table.jobs.reloading(fields(NEW_COLUMNS), NEW_KEY) as job:
        await job.add(as_batch(job.schema, NEW))
        await table.alter([alter])
        with pytest.raises(ConflictError, match="altered during the copy"):
            await job.finish(offset_as_position)
    assert await rows(table, columns=["k", "v"]) == OLD


@simulated
async def test_a_replace_that_was_staged_under_the_old_key_is_refused(world):
    table = await filled(world.machine())
    replace = await table.jobs.begin_replace()
    await table.jobs.stage(replace["id"], batch((5, "e")))
    await reload(table, NEW_COLUMNS, NEW_KEY, NEW)
    with pytest.raises(ConflictError, match="primary key has changed since the replace began"):
        await table.jobs.finish_replace(replace["id"])
    assert await rows(table) == NEW


@simulated
async def test_a_library_writer_cannot_add_rows_under_the_old_key(world):
    machine = world.machine()
    context = RealtimeContext(await lake_table(world))
    writer = RealtimeWriter(context)
    await writer.write(batch((5, "e")).append_column(REALTIME_OFFSET, pa.array([100])))
    progress = await writer.prepare_commit_with_progress()
    await reload(await (await machine.start()).table("t"), COLUMNS, [], OLD)
    await machine.stop()
    with pytest.raises(ConflictError, match=r"primary key of default\.t has changed"):
        await scan(context)
    with pytest.raises(ConflictError, match=r"primary key of default\.t has changed"):
        await writer.commit_with_progress(progress)
    assert await lake_rows(world) == OLD


@simulated
async def test_a_check_that_a_reload_overtakes_goes_by_the_old_key(world):
    table = await filled(world.machine())
    await table.commit()
    world.inject(Fault.PAUSE, "read .*/manifest-list")
    async with task_group() as tasks:
        tasks.start_soon(reload, table, NEW_COLUMNS, NEW_KEY, NEW)
        assert await table.check() == []
        assert table.schema.id == 1


@simulated
async def test_a_reader_that_a_reload_overtakes_does_not_put_the_new_key_on_the_old_files(world):
    table = await filled(world.machine())
    await table.commit()
    world.inject(Fault.PAUSE, "lake .*list .*/schema$")
    async with task_group() as tasks:

        async def overtake():
            await anyio.sleep(1)
            await reload(table, NEW_COLUMNS, NEW_KEY, NEW)

        tasks.start_soon(overtake)
        reader = await lake_table(world)
    assert (reader.schema.id, reader.version.snapshot.schema_id) == (1, 1)


# The snapshots from before.


@pytest.mark.parametrize("make", [keyed, appending])
@pytest.mark.parametrize("change", BREAKS)
@simulated
async def test_older_snapshots_are_read_as_they_were_but_not_restored_or_followed(world, make, change):
    columns, key, new = CHANGES[change]
    if make is appending and not key:
        key, new = ["k"], new[:1]
    machine = world.machine()
    table = await filled(machine, make)
    before = await table.commit()
    await table.tags.create("before")
    await reload(table, columns, key, new)
    swap = (await table.jobs.list())[0]["snapshot_id"]
    await table.tags.create("after")
    table = await (await machine.restart()).table("t")
    for arguments in ({"as_of": before}, {"as_of": "before"}, {"snapshot": before, "committed": True}):
        assert await rows(table, **arguments) == OLD
        assert await rows(table, where="k = 2", **arguments) == [(2, "c")]
    assert await rows(table, as_of=swap) == await rows(table, snapshot=swap, committed=True) == new
    with pytest.raises(ConflictError, match=r"cannot be restored, because (the primary key|column '[vw]') has"):
        await table.jobs.restore("before")
    with pytest.raises(ConflictError, match="do not fit its columns"):
        async with table.changes(0) as feed:
            await anext(aiter(feed))
    await table.truncate()
    await table.jobs.restore("after")
    assert await rows(table) == new


@simulated
async def test_a_snapshot_from_before_a_reload_is_restored_if_its_rows_fit(world):
    table = await filled(world.machine())
    before = await table.commit()
    await reload(table, {"v": "STRING", "w": "INT", "k": "BIGINT"}, ["k"], [("x", 1, 7)])
    await table.jobs.restore(before)
    assert await rows(table) == [(v, None, k) for k, v in OLD]


@simulated
async def test_an_alter_that_puts_a_new_column_in_a_namesakes_place_is_not_taken_for_a_reload(world):
    table = await filled(world.machine())
    before = await table.commit()
    await table.alter([{"drop": "v"}, {"add": {"name": "v", "type": "INT"}}])
    async with table.changes(0, follow=False) as feed:
        assert sum([part.num_rows async for part in feed]) == 4
    await table.truncate()
    await table.jobs.restore(before)
    assert await rows(table) == [(k, None) for k, _ in OLD]


@pytest.mark.parametrize("removal", ["expiry", "purge", "tag"])
@pytest.mark.parametrize("change", ["key's type", "no key"])
@simulated
async def test_old_files_go_with_their_snapshots_and_the_sweep_spares_the_rest(world, change, removal):
    columns, key, new = CHANGES[change]
    options = {"manifest.merge-min-count": "2"} | ({} if removal == "purge" else EXPIRE_HARD)
    table = await filled(world.machine(), options=options)
    await table.commit()
    tagged = live_files(table) if removal == "tag" else set()
    if tagged:
        await table.tags.create("before")
    await reload(table, columns, key, new[:1])
    await table.commit_write(await table.write(as_batch(table.schema, new[1:])))
    await (table.jobs.purge() if removal == "purge" else anyio.sleep(200))
    assert data_files(world) == live_files(table) | tagged
    await anyio.sleep(2 * 86400)
    await table.compact()
    await anyio.sleep(900)
    assert await rows(table) == new
    assert not tagged or await rows(table, as_of="before") == OLD
    assert await table.check() == []


# Crashes.


@pytest.mark.parametrize("fault", [Fault.POWER, Fault.LOST_REPLY, Fault.LATE, Fault.OUTAGE])
def test_a_fault_at_any_step_leaves_the_old_table_or_the_new_with_its_position(fault):
    outcomes = set()

    async def play(world, step):
        machine = world.machine()
        table = await filled(machine)
        first = len(world.steps)
        world.fault_at = lambda number: fault if number == first + step else None
        is_acknowledged = False
        try:
            await machine.process.call(lambda _: reload(table, NEW_COLUMNS, NEW_KEY, NEW))
            is_acknowledged = True
        except RtdError as error:
            assert error.status >= 500  # noqa: PT017
        world.heal()
        await anyio.sleep(60)
        seen_outside = await lake_rows(world)
        table = await (await machine.restart()).table("t")
        standing = await table.standing()
        is_new = standing.positions != {"db": "old"}
        assert is_new or not is_acknowledged
        assert (await rows(table), table.schema.id) == ((NEW, 1) if is_new else (OLD, 0))
        assert (seen_outside == NEW) == is_new == (f"{FOLDER}/schema/schema-1" in world.store.files)
        assert standing.offset == 4 + is_new
        outcomes.add(is_new)
        return bool(world.faults)

    step = 0
    while (world := World(step)).run(lambda: play(world, step)):  # noqa: B023
        step += 1
    assert True in outcomes
    assert fault is not Fault.POWER or False in outcomes


@simulated
async def test_another_engines_alter_in_the_place_of_the_missing_schema_is_reported_and_can_be_undone(world):
    machine = world.machine()
    table = await filled(machine)
    old = table.schema
    refusal = world.inject(Fault.ERROR, "create .*/schema-1$", times=None)
    with pytest.raises(UnavailableError):
        await reload(table, NEW_COLUMNS, NEW_KEY, NEW)
    assert await rows(table) == await lake_rows(world) == NEW
    machine.crash()
    refusal.withdraw()
    path = f"{FOLDER}/schema/schema-1"
    world.store.create(path, altered(old, [{"drop": "v"}], 0).encode())
    engine = await machine.start()
    with pytest.raises(CorruptionError, match=r"schema-1 is not the schema that snapshot .* remove that file"):
        await engine.table("t")
    del world.store.files[path]
    await until(lambda: path in world.store.files)
    assert await rows(await engine.table("t")) == NEW


@simulated
async def test_a_drop_ends_the_reload(world):
    engine = await world.machine().start()
    table = await keyed(engine)
    async with table.jobs.reloading(fields(COLUMNS), []) as job:
        await job.add(batch((1, "a")))
        await engine.drop_table("t")
        with pytest.raises(NotFoundError):
            await job.add(batch((2, "b")))
    assert not world.store.files
