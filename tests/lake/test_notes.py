"""Notes are small files in the warehouse that belong to no table."""

import pytest

from rtd.errors import InvalidInputError, UnavailableError
from tests.simulation.world import simulated

NAME = "mirrors/rtd_shop_1a2b3c4d.json"


@simulated
async def test_a_note_is_replaced_outlasts_a_crash_and_is_no_table(world):
    machine = world.machine()
    notes = (await machine.start()).notes
    assert await notes.read(NAME) is None
    await notes.write(NAME, b"first")
    await notes.write(NAME, b"second")
    assert world.store.files[f".rtd/{NAME}"] == b"second"
    engine = await machine.restart()
    assert await engine.notes.read(NAME) == b"second"
    assert await engine.list_tables() == []
    await engine.notes.delete(NAME)
    await engine.notes.delete(NAME)
    assert await engine.notes.read(NAME) is None
    machine.is_cut_off = True
    with pytest.raises(UnavailableError):
        await engine.notes.read(NAME)


@pytest.mark.parametrize("name", ["", "/a", "a/", "a//b", "../default.db/t", "a/.b", "a b", "a" * 201])
@simulated
async def test_a_name_that_is_no_plain_path_is_refused(world, name):
    with pytest.raises(InvalidInputError, match="not a note's name"):
        await world.catalog().notes.write(name, b"")
    assert not world.store.files
