"""A table that is created with rows appears with all of them, or not at all."""

import anyio
import pyarrow as pa
import pytest

from rtd.errors import ConflictError, InvalidInputError, NotFoundError
from rtd.format.definition import TableDefinition
from rtd.lake.storage import Storage
from tests.simulation.scenes import COLUMNS, FOLDER, batch, keyed, numbered, rows
from tests.simulation.world import simulated
from tests.support.edits import as_stream, staging_everything
from tests.support.rust_reader import read_table
from tests.support.tables import definition, running, table_folder, tuples

KEYED = TableDefinition.from_json(definition(COLUMNS, ["k"], options={"bucket": "1"}))


@pytest.mark.parametrize("key", [[], ["k"]])
async def test_another_engine_reads_the_first_rows_and_later_ones(tmp_path, key):
    made = TableDefinition.from_json(definition(COLUMNS, key))
    async with running(tmp_path) as engine:
        with staging_everything():
            assert await engine.create_filled("t", made, as_stream([batch((2, "a")), batch((1, "b"), (2, "c"))])) == 3
        first = [(1, "b"), (2, "c")] if key else [(1, "b"), (2, "a"), (2, "c")]
        assert tuples(read_table(table_folder(tmp_path))) == first
        table = await engine.table("t")
        await table.write(batch((3, "d")))
        await table.commit()
        assert await table.check() == []
        assert await rows(table) == tuples(read_table(table_folder(tmp_path))) == [*first, (3, "d")]


@simulated
async def test_nobody_sees_the_table_before_it_is_whole(world):
    engine = await world.machine().start()

    async def watched():
        yield numbered(0, 3)
        assert await engine.list_tables() == []
        with pytest.raises(NotFoundError):
            await engine.table("t")

    with staging_everything():
        assert await engine.create_filled("t", KEYED, watched()) == 3
    assert await engine.list_tables() == ["default.t"]
    with pytest.raises(ConflictError, match="exists already"):
        await engine.create_filled("t", KEYED, as_stream([]))
    assert await engine.create_filled("empty", KEYED, as_stream([])) == 0
    assert await rows(await engine.table("empty")) == []


@simulated
async def test_a_bad_row_leaves_no_table_and_no_file(world):
    engine = await world.machine().start()
    with staging_everything(), pytest.raises(InvalidInputError, match="row 4"):
        await engine.create_filled("t", KEYED, as_stream([numbered(0, 3), pa.record_batch({"k": ["x"]})]))
    assert not [path for path in world.store.files if path.startswith(FOLDER)]


@pytest.mark.parametrize("is_dropped", [False, True])
@simulated
async def test_a_table_that_takes_the_name_meanwhile_is_left_alone(world, is_dropped):
    engine = await world.machine().start()

    async def overtaken():
        yield numbered(0, 3)
        await (await keyed(engine)).write(batch((9, "theirs")))
        if is_dropped:
            await engine.drop_table("t")

    with staging_everything(), pytest.raises(ConflictError, match="dropped" if is_dropped else "exists"):
        await engine.create_filled("t", KEYED, overtaken())
    if is_dropped:
        assert await engine.list_tables() == []
    else:
        assert await rows(await engine.table("t")) == [(9, "theirs")]


@pytest.mark.parametrize("creates_next", [False, True])
@pytest.mark.parametrize(("before", "is_there"), [("snapshot/snapshot-1", False), ("schema/schema-0", True)])
@simulated
async def test_a_crash_leaves_all_of_the_rows_or_no_table(world, monkeypatch, before, is_there, creates_next):
    machine = world.machine()
    engine = await machine.start()
    create = Storage.create

    async def crashing(storage, path, data):
        if path == before:
            monkeypatch.undo()
            machine.crash()
            scope.cancel()
            await anyio.lowlevel.checkpoint()
        return await create(storage, path, data)

    monkeypatch.setattr(Storage, "create", crashing)
    with anyio.CancelScope() as scope:
        await engine.create_filled("t", KEYED, as_stream([batch((1, "a"))]))
    engine = await machine.start()
    assert await engine.list_tables() == ["default.t"] * is_there
    if creates_next or not is_there:
        assert await engine.create_table("t", KEYED) != is_there
    assert await rows(await engine.table("t")) == [(1, "a")] * is_there
