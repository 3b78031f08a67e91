"""The lock on a state directory lasts exactly as long as its logs are open, and it knows which tables it has had."""

import anyio
import pytest

from rtd.budget import Budget
from rtd.errors import ConflictError
from rtd.runtime import Runtime
from rtd.wal import LogLimits, LogName, open_logs

LIMITS = LogLimits(2**30, 3600, 10)


async def test_an_opening_that_is_cancelled_while_it_locks_leaves_the_directory_free(tmp_path):
    class CancelledInTheThread(Runtime):
        async def block(self, work):
            await super().block(work)
            scope.cancel()
            await anyio.lowlevel.checkpoint()

    with anyio.CancelScope() as scope:
        async with open_logs(tmp_path, LIMITS, CancelledInTheThread(), Budget()):
            pytest.fail("the opening was not cancelled")

    async with open_logs(tmp_path, LIMITS, Runtime(), Budget()):
        with pytest.raises(ConflictError, match="in use by another rtd"):
            async with open_logs(tmp_path, LIMITS, Runtime(), Budget()):
                pass


async def test_a_table_counts_as_claimed_until_it_is_dropped_even_if_its_log_is_gone(tmp_path):
    async with open_logs(tmp_path, LIMITS, Runtime(), Budget()) as logs:
        assert await logs.claimed_tables() == []
        for table in ("db.kept", "db.dropped"):
            name = LogName(table, "identity", "tenure")
            await logs.create(name)
            await logs.set_aside(name, "it is empty")
        await logs.finish_drop("db.dropped")

    async with open_logs(tmp_path, LIMITS, Runtime(), Budget()) as logs:
        assert await logs.names() == []
        assert await logs.claimed_tables() == ["db.kept"]
