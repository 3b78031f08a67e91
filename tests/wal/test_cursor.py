"""A follower reads a large record in pieces, from any offset within it."""

import numpy as np
import pyarrow as pa
import pytest

from rtd.units import MIB
from tests.simulation.scenes import keyed
from tests.simulation.world import simulated

ROWS = 3000


@pytest.mark.parametrize("start", [0, 1234, ROWS - 1])
@pytest.mark.parametrize("has_room_to_cache", [True, False])
@simulated
async def test_the_pieces_of_a_large_record_have_each_change_once_with_its_kind(world, start, has_room_to_cache):
    engine = await world.machine().start()
    table = await keyed(engine)
    kinds = [("+I", "+U", "-D")[key % 3] for key in range(ROWS)]
    values = ["x" * (100_000 if 2000 <= key < 2020 else 100) for key in range(ROWS)]  # The wide rows come together.
    await table.write(pa.record_batch({"k": np.arange(ROWS), "v": values, "_kind": kinds}))
    await table.write(pa.record_batch({"k": [ROWS], "v": ["small"]}))
    with engine.budget.queries.take(0 if has_room_to_cache else engine.budget.total):
        async with table.changes(start, follow=False) as feed:
            pieces = [piece async for piece in feed]
    changes = pa.Table.from_batches(pieces)
    assert changes["_offset"].to_pylist() == changes["k"].to_pylist() == [*range(start, ROWS + 1)]
    assert changes["_kind"].to_pylist() == [*kinds[start:], "+I"]
    assert max(piece.get_total_buffer_size() for piece in pieces) < MIB
    assert engine.budget.scans.used == 0
