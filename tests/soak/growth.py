"""`make soak-growth`. The file's name keeps it out of `make test`."""

import pytest

from rtd.allocator import return_unused
from rtd.runtime import Runtime
from rtd.tasks import task_group
from tests.soak.growing import BUDGET_BYTES, grow


@pytest.mark.parametrize(("kind", "rows_per_write"), [("append", 10), ("primary-key", 10), ("primary-key", 1)])
async def test_five_thousand_small_commits_level_off(tmp_path, kind, rows_per_write):
    async with task_group() as tasks:
        tasks.start_soon(return_unused, Runtime(), BUDGET_BYTES)  # As in a daemon.
        _, early, _, _, late = await grow(tmp_path, kind, commits=5000, stretches=5, rows_per_write=rows_per_write)
        tasks.cancel_scope.cancel()
    for name in ("live_files", "stored_files", "snapshots", "manifests", "requests_per_commit", "open_requests"):
        assert getattr(late, name) <= 1.25 * getattr(early, name), name
    assert late.resident_mib <= early.resident_mib + 24
    assert late.descriptors <= early.descriptors + 4
