"""Upkeep keeps up, and rests. tests/soak/growth.py is the long form."""

import anyio
import pytest

from tests.simulation.audit import Auditor
from tests.simulation.scenes import appending, batch, keyed, snapshot_ids
from tests.simulation.world import simulated


@pytest.mark.parametrize("create", [appending, keyed])
@simulated
async def test_files_and_requests_level_off_and_an_idle_table_makes_no_snapshots(world, create):
    Auditor(world)
    engine = await world.machine(commit_interval_s=1).start()
    options = {"snapshot.time-retained": "10 s", "snapshot.num-retained.min": "2", "manifest.merge-min-count": "6"}
    options["num-sorted-run.compaction-trigger"] = "5"
    table, stored, requests = await create(engine, options), [], []
    for key in range(90):
        await table.write(batch((key * 7 % 20, "x")))
        await anyio.sleep(1.5)
        stored.append(len(world.store.files))
        requests.append(world.store.requests)
    assert max(stored[60:]) <= 1.2 * max(stored[30:60])
    assert requests[89] - requests[59] <= 1.2 * (requests[59] - requests[29])
    assert engine.statistics()[0].files <= 8

    latest = snapshot_ids(world)[-1]
    await anyio.sleep(200)
    assert snapshot_ids(world) == [latest - 1, latest]
    assert len(world.store.files) < 30
