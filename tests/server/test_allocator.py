"""What the daemon does about memory that it no longer uses."""

import gc
import sys

import anyio
import pytest

from rtd.runtime import Runtime
from rtd.server import allocator
from rtd.units import GIB, MIB


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux tells a process's resident size")
async def test_full_collections_are_rare_only_while_the_process_is_within_its_budget(monkeypatch, request):
    usual = gc.get_threshold()
    request.addfinalizer(lambda: gc.set_threshold(*usual))
    sizes = iter([GIB - MIB, GIB + MIB, GIB - MIB, 0])
    seen = []

    def resident_bytes():
        seen.append(gc.get_threshold())
        if len(seen) == 4:
            scope.cancel()
        return next(sizes)

    monkeypatch.setattr(allocator, "_resident_bytes", resident_bytes)
    monkeypatch.setattr(allocator, "_INTERVAL_S", 0.001)
    with anyio.CancelScope() as scope:
        await allocator.return_unused(Runtime(), GIB)
    rare = (*usual[:2], 100 * usual[2])
    assert seen == [usual, rare, usual, rare]
