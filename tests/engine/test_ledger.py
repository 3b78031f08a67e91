"""Producers that clients invent never push out a named one, and cost the snapshots nothing."""

import anyio
import pytest

from rtd.tasks import map_concurrently
from tests.simulation.scenes import FOLDER, appending, batch
from tests.simulation.world import simulated

CLIENTS = 5000
ROW = batch((1, "a"))


async def write_as_client(table, number):
    return await table.write(ROW, producer=f"{number:032x}", sequence=1)


async def crowd(table):
    await map_concurrently(lambda number: write_as_client(table, number), range(CLIENTS), 250)


def largest(world, folder):
    return max(len(data) for path, data in world.store.files.items() if path.startswith(f"{FOLDER}/{folder}/"))


@simulated
async def test_a_named_producer_outlasts_thousands_of_clients_and_snapshots_stay_small(world):
    machine = world.machine()
    table = await appending(await machine.start())
    await table.write(ROW, producer="loader", sequence=7)
    await crowd(table)
    assert await table.progress("loader") == 7

    table = await (await machine.restart()).table("t")  # From the log.
    assert await table.progress("loader") == 7
    await machine.stop()
    table = await (await world.machine("b").start()).table("t")  # From the snapshot.
    assert (await table.write(ROW, producer="loader", sequence=7)).duplicate
    assert await table.producer_horizon() == 0
    assert await table.count() == CLIENTS + 1
    assert largest(world, "snapshot") < 2000


@pytest.mark.parametrize("is_committed", [False, True])
@simulated
async def test_a_clients_retry_is_a_duplicate_after_a_crash_in_a_crowd(world, is_committed):
    machine = world.machine()
    table = await appending(await machine.start())
    await crowd(table)
    if is_committed:
        await table.commit()
    table = await (await machine.restart()).table("t")
    for number in (CLIENTS - 1, CLIENTS - 4000):
        assert (await write_as_client(table, number)).duplicate
    assert await table.count() == CLIENTS


@simulated
async def test_clients_that_are_gone_stop_costing_commits_anything(world):
    table = await appending(await world.machine().start(), {"snapshot.num-retained.min": "1"})
    await crowd(table)
    await table.commit()
    assert largest(world, "metadata") > 100_000
    await anyio.sleep(3601)
    await table.commit_write(await table.write(ROW))
    await anyio.sleep(3700)
    assert largest(world, "metadata") < 20_000
    assert (await write_as_client(table, CLIENTS - 1)).duplicate
