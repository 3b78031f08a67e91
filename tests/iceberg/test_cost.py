"""What publishing reads and writes follows the change, not the table."""

from typing import NamedTuple

import anyio
import pyarrow as pa
import pytest

from tests.simulation.iceberg_reader import ICEBERG, IcebergReader
from tests.simulation.world import simulated
from tests.support.tables import create

KIB = 1024


class Cost(NamedTuple):
    requests: int
    files: int
    """The manifests, lists and delete files that were written."""
    size: int
    """Their bytes."""


async def cost_of(world, work):
    before, begin = set(world.store.files), len(world.steps)
    await work
    written = [path for path in world.store.files.keys() - before if path.startswith(f"{ICEBERG}/files/")]
    requests = sum(ICEBERG in step for step in world.steps[begin:])
    return Cost(requests, len(written), sum(len(world.store.files[path]) for path in written))


async def upsert(table, partitions, keys):
    rows = [{"p": partition, "k": key, "v": "x"} for partition in partitions for key in keys]
    await table.commit_write(await table.write(pa.Table.from_pylist(rows)))


@pytest.mark.parametrize(
    ("version", "key", "partitions"),
    [
        ("v2", ["p", "k"], 20),
        pytest.param("v3", ["p", "k"], 300, marks=pytest.mark.iceberg),
        pytest.param("v2", [], 2000, marks=pytest.mark.iceberg),
    ],
)
@simulated
async def test_a_small_commit_and_a_restart_write_little_in_a_table_of_any_size(world, version, key, partitions):
    machine = world.machine()
    options = {"rtd.iceberg": version, "bucket": "1" if key else "-1"}
    table = await create(await machine.start(), {"p": "INT", "k": "INT", "v": "STRING"}, key, ["p"], options)
    await upsert(table, range(partitions), range(3))
    if key:  # Every partition gets a deletion vector.
        await upsert(table, range(partitions), [0])
    await anyio.sleep(30)
    costs = [await cost_of(world, upsert(table, [partition], [1])) for partition in (0, 0, partitions // 2, 7)]

    await machine.stop()
    manifests = sum("-manifest-" in path for path in world.store.files)

    async def start_and_commit():
        await upsert(await (await machine.start()).table("t"), [9], [1])

    restart = await cost_of(world, start_and_commit())
    assert max(cost.requests for cost in costs) <= 12
    assert max(cost.files for cost in costs) <= 6
    assert max(cost.size for cost in (*costs, restart)) <= 32 * KIB
    assert restart.files <= 7
    assert restart.requests <= 40 + 2 * manifests
    summary = IcebergReader(world.store).current()["snapshots"][-1]["summary"]
    assert int(summary["total-data-files"]) > partitions
