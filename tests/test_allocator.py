"""What the daemon does about memory that it no longer uses."""

import gc
import subprocess
import sys
from pathlib import Path

import anyio
import pytest

from rtd import allocator
from rtd.runtime import Runtime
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
    monkeypatch.setattr(allocator, "_refuse_huge_pages", lambda: None)
    with anyio.CancelScope() as scope:
        await allocator.return_unused(Runtime(), GIB)
    rare = (*usual[:2], 100 * usual[2])
    assert seen == [usual, rare, usual, rare]


@pytest.mark.skipif(not Path("/sys/kernel/mm/transparent_hugepage").exists(), reason="there are no huge pages")
@pytest.mark.parametrize(("budget_bytes", "is_enabled"), [(GIB, 1), (MIB, 0)])
def test_huge_pages_are_given_up_only_by_a_process_that_outgrows_its_budget(budget_bytes, is_enabled):
    script = f"""
import anyio
from rtd.runtime import Runtime
from rtd.allocator import return_unused

async def main():
    with anyio.move_on_after(1):
        await return_unused(Runtime(), {budget_bytes})

anyio.run(main)
print(open("/proc/self/status").read())
"""
    status = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    is_inherited = "THP_enabled:\t1" in Path("/proc/self/status").read_text()
    assert f"THP_enabled:\t{is_enabled * is_inherited}" in status
