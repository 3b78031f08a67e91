import pytest

from rtd.errors import ConflictError, InvalidInputError, NotFoundError
from rtd.format.definition import TableDefinition
from rtd.lake.catalog import full_name
from rtd.tasks import map_concurrently
from tests.simulation.faults import Fault
from tests.simulation.scenes import COLUMNS, add, lake_table
from tests.simulation.world import simulated
from tests.support.tables import definition

PLAIN = TableDefinition.from_json(definition(COLUMNS))


@pytest.mark.parametrize(("name", "full"), [("t", "default.t"), ("db.t-1", "db.t-1"), ("größe", "default.größe")])
def test_a_bare_name_is_in_the_default_database(name, full):
    assert full_name(name) == full


@pytest.mark.parametrize(
    "name",
    ["", ".", "..", "a.", ".a", "a.b.c", "a/b", "../a", "a\\b", "a b", "a\n", "a\0", "*", "-a", "a%2f", "é" * 101],
)
def test_a_name_that_could_mean_something_in_a_path_is_refused(name):
    with pytest.raises(InvalidInputError, match="not a table name"):
        full_name(name)


@simulated
async def test_creating_twice_is_harmless_and_another_definition_is_refused(world):
    created = await map_concurrently(lambda _: world.catalog().create("t", PLAIN), range(3))
    assert sorted(created) == [False, False, True]
    with pytest.raises(ConflictError, match="exists already"):
        await world.catalog().create("t", TableDefinition.from_json(definition(COLUMNS, ["k"])))


@simulated
async def test_a_create_whose_reply_was_lost_still_counts_as_ours(world):
    world.inject(Fault.LOST_REPLY, "store create")
    assert await world.catalog().create("t", PLAIN)


@simulated
async def test_only_whole_tables_are_listed(world):
    catalog = world.catalog()
    for name in ("a", "db.b", "dropped"):
        await catalog.create(name, PLAIN)
    await catalog.begin_drop("dropped")
    for path in ("default.db/no-schema/file", "default.db/file", "folder/t/schema/schema-0"):
        world.store.write(path, b"")
    assert sorted(await catalog.names()) == ["db.b", "default.a"]


@simulated
async def test_whoever_meets_an_interrupted_drop_finishes_it_and_spares_its_neighbours(world):
    catalog, old = world.catalog(), await lake_table(world)
    await add(old, (1, "x"))
    await catalog.create("t2", PLAIN)
    await catalog.begin_drop("t")
    assert await catalog.create("t", PLAIN)
    assert sorted(world.store.files) == ["default.db/t/schema/schema-0", "default.db/t2/schema/schema-0"]
    assert (await catalog.open("t")).files.identity != old.files.identity
    for missing in (old.refresh, lambda: catalog.open("none"), lambda: catalog.begin_drop("none")):
        with pytest.raises(NotFoundError):
            await missing()


@simulated
async def test_the_probe_passes_a_sound_store_through_lost_replies_and_leaves_nothing(world):
    world.inject(Fault.LOST_REPLY, "store create", times=2)
    await world.catalog().probe()
    assert world.store.files == {}
