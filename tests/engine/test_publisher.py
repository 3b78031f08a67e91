"""Paimon stays the truth, whatever happens to the publishing of Iceberg's metadata."""

import asyncio
import errno
import itertools
import re

import anyio
import pytest

from rtd.errors import UnavailableError
from rtd.lake.metadata import snapshot_path
from tests.simulation.faults import Fault
from tests.simulation.iceberg_reader import HINT, ICEBERG, IcebergReader, metadata_path
from tests.simulation.scenes import (
    EXPIRE_HARD,
    FOLDER,
    batch,
    foreign_commit,
    keyed,
    lake_rows,
    numbered,
    snapshot_ids,
    until,
)
from tests.simulation.store import FakeBackend
from tests.simulation.world import World, simulated

slow = pytest.mark.iceberg

FIRST = [(key, "x") for key in range(10)]
SECOND = [(0, "y"), *FIRST[1:]]
THIRD = [(0, "y"), (1, "z"), *FIRST[2:]]
AUDIT_S = 600


async def published(engine, options=None, version="v3"):
    """A table that has committed `FIRST`."""
    table = await keyed(engine, {"rtd.iceberg": version, "deletion-vectors.enabled": "true", **(options or {})})
    await table.write(numbered(0, 10))
    await table.commit()
    return table


async def upsert(table, key, value):
    await table.write(batch((key, value)))
    return await table.commit()


def shown(world, ref="main"):
    return IcebergReader(world.store).rows(ref)


def shown_by(world, number):
    reader = IcebergReader(world.store)
    return reader.scan(reader.metadata(number)["snapshots"][-1]).rows


def problem(engine):
    return engine.problems().get("default.t", "")


def changes(world, machine, since):
    return [step for step in world.steps[since:] if re.match(f"{machine} store (write|create|delete) {FOLDER}/", step)]


class Gate:
    """Holds those of a daemon's requests that `closes` picks, until it is opened."""

    def __init__(self, machine, closes):
        self.held = []
        self._opened = asyncio.Event()
        backend = machine.process.backend
        request = backend._request

        async def gated(verb, path, *arguments):
            if not self._opened.is_set() and closes(f"{verb} {path}"):
                self.held.append(f"{verb} {path}")
                await self._opened.wait()
            return await request(verb, path, *arguments)

        backend._request = gated

    def open(self):
        self._opened.set()


def refuse(world, machine, pattern):
    return world.inject(Fault.ERROR, pattern, times=None).withdraw


def hang(world, machine, pattern):
    return Gate(machine, re.compile(pattern).search).open


# Storage fails only under iceberg/.


@slow
@pytest.mark.parametrize("fault", [refuse, hang])
@pytest.mark.parametrize(
    "where", ["/iceberg/", "write .*/iceberg/files/", "create .*/iceberg/", "write .*version-hint"]
)
@simulated
async def test_paimon_goes_on_at_speed_while_publishing_fails(world, fault, where, monkeypatch):
    monkeypatch.setattr("rtd.engine.upkeep._FIRST_SWEEP_S", 20)
    monkeypatch.setattr("rtd.lake.expiry.ORPHAN_AGE_S", 5)
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine, EXPIRE_HARD)
    world.store.write(f"{FOLDER}/manifest/manifest-orphan", b"")
    mend = fault(world, machine, where)
    with anyio.fail_after(7):
        await upsert(table, 0, "y")

    for value in "abcd":
        await anyio.sleep(20)
        with anyio.fail_after(1.5):
            await upsert(table, 0, value)
        with anyio.fail_after(2.5):
            await table.compact()
        assert await lake_rows(world) == [(0, value), *FIRST[1:]]
        assert "Iceberg's readers may see an older version" in problem(engine)
        assert shown_by(world, IcebergReader(world.store).hinted()) == FIRST
    assert "/iceberg/" in (await table.describe())["problem"]

    mend()
    await until(lambda: not problem(engine), timeout_s=90, step_s=1)
    assert shown(world) == [(0, "d"), *FIRST[1:]]
    await until(lambda: len(snapshot_ids(world)) == 1, timeout_s=200, step_s=1)


@simulated
async def test_a_commit_after_an_outage_is_shown_at_once(world):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine)
    mend = refuse(world, machine, "/iceberg/")
    await upsert(table, 0, "y")
    assert (shown(world), (await table.describe())["iceberg"]["snapshots_behind"]) == (FIRST, 2)
    assert "Iceberg" in problem(engine)
    mend()
    await table.commit()
    assert (shown(world), problem(engine)) == (SECOND, "")


@simulated
async def test_a_long_refusal_costs_few_requests_files_and_messages(world):
    machine = world.machine()
    table = await published(await machine.start())
    refuse(world, machine, "(create|write) .*/iceberg/metadata/")
    await upsert(table, 0, "y")
    files, steps, messages = len(world.store.files), len(world.steps), len(world.messages)
    await anyio.sleep(1200)
    assert len(world.steps) - steps < 1000
    assert len(world.store.files) <= files
    assert sum("Iceberg's readers may" in message for message in world.messages[messages:]) == 0


@simulated
async def test_the_problem_stays_until_the_commit_of_a_caller_who_gave_up_is_shown(world):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine)
    first = Gate(machine, lambda step: "version-hint" in step)
    await upsert(table, 0, "y")
    await upsert(table, 1, "z")
    second = Gate(machine, lambda step: "/iceberg/files/" in step)
    first.open()
    await until(lambda: second.held)
    assert shown(world) == SECOND
    assert "Iceberg" in problem(engine)
    second.open()
    await until(lambda: not problem(engine), timeout_s=1)
    assert shown(world) == THIRD


@slow
@pytest.mark.parametrize("fault", [refuse, hang])
@simulated
async def test_a_stop_that_cannot_publish_releases_the_table_and_leaves_that_to_the_next_start(world, fault):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine)
    await table.write(batch((0, "y")))
    mend = fault(world, machine, "/iceberg/")
    with anyio.fail_after(8):
        await machine.stop()
    assert (await lake_rows(world), shown(world), engine.left_uncommitted) == (SECOND, FIRST, [])
    assert "Iceberg's readers may see an older version" in world.messages[-1]
    assert machine.logs(set_aside=False) == []
    mend()
    await machine.start()
    await anyio.sleep(3)
    assert shown(world) == SECOND


@simulated
async def test_a_start_neither_opens_nor_writes_a_table_that_is_in_step(world):
    machine = world.machine()
    await (await published(await machine.start())).tags.create("first")
    await machine.stop()
    since = len(world.steps)
    engine = await machine.start()
    await anyio.sleep(60)
    assert (engine.statistics(), changes(world, "a", since)) == ([], [])


@slow
@simulated
async def test_expiry_gets_through_on_a_full_disk(world):
    engine = await world.machine().start()
    table = await published(engine, EXPIRE_HARD)
    await upsert(table, 0, "y")
    store = world.store
    size_max = sum(map(len, store.files.values()))
    write = store.write

    def write_if_it_fits(path, data):
        if sum(map(len, store.files.values())) + len(data) > size_max:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    store.write = write_if_it_fits
    await until(lambda: len(snapshot_ids(world)) == 1, timeout_s=200, step_s=1)
    assert (shown(world), problem(engine)) == (SECOND, "")


@simulated
async def test_attempts_that_find_too_little_room_leave_no_files(world):
    engine = await world.machine().start()
    table = await published(engine)
    before = {path for path in world.store.files if "/iceberg/" in path}
    write = world.store.write

    def write_all_but_lists(path, data):
        if "/iceberg/" in path and "-list-" in path:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(path, data)

    world.store.write = write_all_but_lists
    await upsert(table, 0, "y")
    await upsert(table, 1, "z")
    assert "No space left" in problem(engine)
    assert [path for path in world.store.files.keys() - before if "/iceberg/" in path and "-deletes-" in path] == []


@slow
@simulated
async def test_the_temporary_file_of_a_killed_write_is_removed_once_it_is_old(world, monkeypatch):
    monkeypatch.setattr("rtd.lake.expiry.ORPHAN_AGE_S", 500)
    await published(await world.machine().start())
    old, young = f"{ICEBERG}/metadata/.old.tmp", f"{ICEBERG}/files/.young.tmp"
    for path in (old, young):
        world.store.write(path, b"")
        await anyio.sleep(400)
    assert world.store.files.keys() & {old, young} == {young}
    assert shown(world) == FIRST


@slow
@pytest.mark.parametrize("missed", [1, 3, 100])
@simulated
async def test_a_listing_that_lags_turns_nothing_back(world, missed):
    machine = world.machine()
    table = await published(await machine.start())
    for value in "abcdefghijky":
        await upsert(table, 0, value)
    listing = world.store.list
    newest = IcebergReader(world.store).listed()
    hidden = {f"v{number}.metadata.json" for number in range(newest - missed + 1, newest + 100)}
    world.store.list = lambda folder: [entry for entry in listing(folder) if entry.name not in hidden]
    hints = []
    world.store.on_change = lambda path: path == HINT and hints.append(int(world.store.files[HINT]))
    engine = await machine.restart()
    await upsert(await engine.table("t"), 1, "z")
    assert (shown(world), problem(engine)) == (THIRD, "")
    assert newest < hints[0] <= hints[-1]


@simulated
async def test_a_hint_that_arrives_late_is_put_right_without_a_request(world):
    table = await published(await world.machine().start())
    late = world.store.files[HINT]
    await upsert(table, 0, "y")
    await anyio.sleep(3)
    world.store.write(HINT, late)
    await anyio.sleep(10)
    assert shown(world) == SECOND


@simulated
async def test_a_tag_whose_caller_has_left_is_published(world):
    table = await published(await world.machine().start())
    await anyio.sleep(20)
    with anyio.CancelScope() as caller:
        world.store.on_change = lambda path: "/tag/" in path and caller.cancel()
        await table.tags.create("first")
    assert caller.cancelled_caught
    await anyio.sleep(1)
    assert shown(world, "first") == FIRST


@slow
@simulated
async def test_rows_that_cannot_be_lifted_are_reported_as_hidden_from_iceberg(world):
    machine = world.machine()
    await published(await machine.start(), {"bucket": "2"})
    await machine.stop()
    damaged = next(path for path in world.store.files if "/bucket-0/data-" in path)
    sound = world.store.files.pop(damaged)
    engine = await machine.start()
    table = await engine.table("t")
    await table.write(numbered(0, 10, "y"))
    await table.commit_despite_damage()
    assert "older version: a damaged file keeps the newest rows from being lifted" in problem(engine)
    world.store.write(damaged, sound)
    await until(lambda: not problem(engine), step_s=1)
    assert shown(world) == [(key, "y") for key in range(10)]


# Crashes and takeovers.


def at_each_publishing_step(scene):
    """Play a scene, which returns whether it came to the step of that number, for 0, 1, 2 and so on."""
    for step in itertools.count():
        world = World(step)
        if not world.run(lambda world=world, step=step: scene(world, step)):
            assert step >= 10
            return


@slow
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_a_crash_at_any_step_shows_a_whole_version_and_heals_at_the_start(version):
    async def crash_at(world, step):
        machine = world.machine()
        table = await published(await machine.start(), version=version)
        await table.write(batch((0, "y")))
        world.inject(Fault.POWER, "/iceberg/", skip=step)
        try:
            await machine.process.call(lambda _: table.commit())
        except UnavailableError:
            await anyio.sleep(1)
        else:
            return False
        reader = IcebergReader(world.store)
        assert await lake_rows(world) == SECOND
        assert [shown_by(world, reader.hinted()), shown_by(world, reader.listed())] in (
            [FIRST, FIRST],
            [FIRST, SECOND],
            [SECOND, SECOND],
        )
        engine = await machine.start()
        await anyio.sleep(1)
        assert (shown(world), problem(engine)) == (SECOND, "")
        return True

    at_each_publishing_step(crash_at)


@slow
@pytest.mark.parametrize("later_versions", [0, 11])
def test_a_deposed_owner_that_was_held_at_any_step_publishes_nothing(later_versions):
    async def hold_at(world, step):
        old = world.machine("a")
        table = await published(await old.start())
        await table.write(batch((0, "y")))
        steps = itertools.count()
        gate = Gate(old, lambda request: gate.held or ("/iceberg/" in request and next(steps) == step))
        await table.commit()
        if not gate.held:
            return False
        engine = await world.machine("b").start()
        successor = await engine.table("t")
        await successor.takeover()
        await upsert(successor, 1, "z")
        for number in range(later_versions):
            await successor.alter([{"add": {"name": f"c{number}", "type": "INT"}}])
        await anyio.sleep(20)
        reader = IcebergReader(world.store)
        newest = reader.listed()
        current = world.store.files[metadata_path(newest)]

        gate.open()
        await anyio.sleep(0.2)
        for _ in range(2):
            assert (reader.listed(), world.store.files[metadata_path(newest)]) == (newest, current), gate.held[0]
            assert shown(world) == THIRD, gate.held[0]
            assert (await table.iceberg()).text == current
            await anyio.sleep(40)
        assert problem(engine) == problem(old.process.engine) == ""
        return True

    at_each_publishing_step(hold_at)


@simulated
async def test_a_deposed_owner_that_retries_its_hint_does_not_set_it_back(world):
    old = world.machine("a")
    table = await published(await old.start())
    successor = await (await world.machine("b").start()).table("t")
    mend = refuse(world, old, "^a store write .*version-hint")
    hints = []
    world.store.on_change = lambda path: path == HINT and hints.append(int(world.store.files[HINT]))
    await table.write(batch((0, "y")))
    with anyio.move_on_after(1):
        await table.commit()
    await successor.takeover()
    await upsert(successor, 1, "z")
    mend()
    await anyio.sleep(5)
    assert hints == sorted(hints)
    assert shown(world) == THIRD


@simulated
async def test_a_deposed_owner_reports_its_last_commit_until_its_successor_has_published_it(world):
    old = world.machine("a")
    engine = await old.start()
    table = await published(engine)
    mend_old = refuse(world, old, "^a .*/iceberg/")
    mend_new = refuse(world, None, "^b .*/iceberg/")
    await upsert(table, 0, "y")
    await (await (await world.machine("b").start()).table("t")).takeover()
    mend_old()
    await anyio.sleep(40)
    assert shown(world) == FIRST
    assert "yet to be published by the table's new owner" in problem(engine)
    mend_new()
    await until(lambda: not problem(engine), timeout_s=70, step_s=1)
    assert shown(world) == SECOND


@simulated
async def test_an_expiry_that_publishing_has_held_up_is_no_problem_of_a_deposed_owner(world):
    old = world.machine("a")
    engine = await old.start()
    table = await published(engine, EXPIRE_HARD)
    mend = refuse(world, old, "^a store create .*/iceberg/")
    await until(lambda: "expiry failed" in problem(engine), step_s=1)
    await (await (await world.machine("b").start()).table("t")).takeover()
    mend()
    await table.count()
    assert problem(engine) == ""


@simulated
async def test_a_daemon_that_does_not_own_the_table_writes_nothing(world):
    owner = world.machine("a")
    table = await published(await owner.start())
    refuse(world, owner, "^a .*/iceberg/")
    await upsert(table, 0, "y")
    world.store.delete(HINT)
    other = world.machine("b")
    engine = await other.start()
    since = len(world.steps)
    table = await engine.table("t")
    await table.commit()
    await table.check()
    assert (await table.describe())["iceberg"]["snapshots_behind"] == 2
    assert (await table.iceberg()).text == world.store.files[metadata_path(IcebergReader(world.store).listed())]
    await anyio.sleep(AUDIT_S + 1)
    await other.stop()
    assert changes(world, "b", since) == []


@simulated
async def test_a_daemon_that_cannot_read_the_owners_metadata_serves_no_old_copy(world):
    table = await published(await world.machine("a").start())
    copy = await (await world.machine("b").start()).table("t")
    await copy.iceberg()
    refuse(world, None, "^b .*/iceberg/")
    await upsert(table, 0, "y")
    with pytest.raises(UnavailableError, match="cannot be read"):
        await copy.iceberg()


@slow
@simulated
async def test_a_dropped_table_is_not_published_again_by_a_daemon_that_has_it_open(world):
    machine = world.machine("a")
    await published(await machine.start())
    await machine.stop()
    await (await (await world.machine("b").start()).table("t")).iceberg()
    await (await machine.start()).drop_table("t")
    await anyio.sleep(AUDIT_S + 1)
    assert not [path for path in world.store.files if path.startswith(f"{FOLDER}/")]


@slow
@simulated
async def test_a_new_table_replaces_the_metadata_that_a_dropped_one_has_left(world):
    engine = await world.machine().start()
    await published(engine)
    reader = IcebergReader(world.store)
    path = metadata_path(reader.listed())
    left, uuid = world.store.files[path], reader.current()["table-uuid"]
    await engine.drop_table("t")
    world.store.write(path, left)
    await keyed(engine, {"rtd.iceberg": "v3", "deletion-vectors.enabled": "true"})
    assert shown(world) == []
    assert reader.current()["table-uuid"] != uuid


@slow
@simulated
async def test_a_closed_table_makes_no_request_and_publishes_again_when_it_opens(world):
    engine = await world.machine().start()
    table = await published(engine, EXPIRE_HARD)
    await until(lambda: table.running.is_closed, timeout_s=3000, step_s=10)
    steps = len(world.steps)
    await anyio.sleep(2 * AUDIT_S)
    assert len(world.steps) == steps
    await upsert(table, 0, "y")
    assert (shown(world), problem(engine)) == (SECOND, "")


@simulated
async def test_an_idle_table_makes_few_requests(world):
    table = await published(await world.machine().start())
    await anyio.sleep(100)
    requests = world.store.requests
    await anyio.sleep(3 * AUDIT_S)
    assert not table.running.is_closed
    assert world.store.requests - requests <= 60


# Damage.

PARTS = {
    "hint": "version-hint",
    "metadata": r"v[0-9]+\.metadata",
    "list": "-list-",
    "manifest": "-manifest-",
    "deletes": "-deletes-",
    "everything": "",
}


def spoil(world, part, harm):
    """Harm the newest file of this kind, or all files."""
    paths = [path for path in world.store.files if path.startswith(f"{ICEBERG}/") and re.search(PARTS[part], path)]
    for path in paths if part == "everything" else paths[-1:]:
        if harm == "deleted":
            world.store.delete(path)
        else:
            world.store.write(path, b"?" + world.store.files[path][:-9])


@slow
@pytest.mark.parametrize("harm", ["deleted", "damaged"])
@pytest.mark.parametrize("part", PARTS)
@pytest.mark.parametrize("found_by", ["a start", "a check", "time"])
@simulated
async def test_damage_is_mended(world, part, harm, found_by):
    machine = world.machine()
    engine = await machine.start()
    table = await published(engine, version="v2" if harm == "deleted" else "v3")
    await table.tags.create("first")
    await upsert(table, 0, "y")
    await anyio.sleep(20)
    if found_by == "a start":
        await machine.stop()
    spoil(world, part, harm)
    if found_by == "a start":
        engine = await machine.start()
    elif found_by == "a check":
        assert await table.check() == []
    await anyio.sleep(AUDIT_S if found_by == "time" else 3)
    assert (shown(world), shown(world, "first"), problem(engine)) == (SECOND, FIRST, "")
    await upsert(await engine.table("t"), 1, "z")
    assert shown(world) == THIRD


@slow
@pytest.mark.parametrize("harm", ["deleted", "damaged"])
@pytest.mark.parametrize("part", ["hint", "metadata", "everything"])
@simulated
async def test_the_next_commit_mends_the_loss_of_the_metadata_or_the_hint(world, part, harm):
    engine = await world.machine().start()
    table = await published(engine)
    await upsert(table, 0, "y")
    spoil(world, part, harm)
    await upsert(table, 1, "z")
    assert (shown(world), problem(engine)) == (THIRD, "")


@slow
@simulated
async def test_a_check_finds_damage_to_an_earlier_snapshot(world):
    table = await published(await world.machine().start())
    await table.tags.create("first")
    manifest = next(path for path in world.store.files if "/iceberg/" in path and "-manifest-" in path)
    await upsert(table, 0, "y")
    await table.compact()
    world.store.write(manifest, b"?")
    await table.check()
    assert (shown(world), shown(world, "first")) == (SECOND, FIRST)


@slow
@pytest.mark.parametrize("commits", [0, 1, 3])
@simulated
async def test_a_rollback_by_another_engine_starts_the_history_anew(world, commits):
    machine = world.machine()
    await published(await machine.start())
    await machine.stop()
    before = dict(world.store.files)
    await foreign_commit(world, (0, "y"))
    await (await (await machine.start()).table("t")).iceberg()
    await machine.stop()
    assert shown(world) == SECOND
    for path in [path for path in world.store.files if path not in before and "/iceberg/" not in path]:
        world.store.delete(path)
    assert f"{FOLDER}/{snapshot_path(snapshot_ids(world)[-1])}" in before
    for _ in range(commits):
        await foreign_commit(world, (1, "other"))
    await (await (await machine.start()).table("t")).iceberg()
    assert shown(world) == await lake_rows(world)


@simulated
async def test_a_moved_warehouse_is_published_under_its_new_address(world, monkeypatch):
    machine = world.machine()
    table = await published(await machine.start())
    await table.tags.create("first")
    await upsert(table, 0, "y")
    await machine.stop()
    monkeypatch.setattr(FakeBackend, "url", "sim://elsewhere")
    await machine.start()
    await anyio.sleep(3)
    assert IcebergReader(world.store).current()["location"] == f"sim://elsewhere/{ICEBERG}"
    assert (shown(world), shown(world, "first")) == (SECOND, FIRST)
