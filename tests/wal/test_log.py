import errno

import anyio
import pyarrow as pa
import pytest

from rtd.format.definition import TableDefinition
from rtd.rows.batches import Changes
from rtd.runtime import Runtime
from rtd.wal.disk import Disk
from rtd.wal.log import DiskFullError, Log, LogName
from rtd.wal.segment import LogRecord, Segment
from rtd.wal.space import LogLimits, LogSpace
from tests.support.tables import definition


class FullDisk(Disk):
    def create(self, path):
        raise OSError(errno.ENOSPC, "No space left on device")


async def test_a_trim_copes_with_an_append_that_removes_the_empty_segment_first(tmp_path):
    schema = TableDefinition.from_json(definition({"v": "INT"})).to_schema("id", 0)
    disk, runtime = FullDisk(), Runtime()
    log = Log(
        LogName("db.t", "", ""),
        tmp_path,
        disk,
        runtime,
        LogSpace(disk, runtime, LogLimits(2**30, 3600, 10)),
    )
    log.segments.append(Segment(tmp_path / f"{0:020}.log", 0, 0, 0))
    record = LogRecord(0, Changes(pa.record_batch([[1]], schema=schema.arrow), None))

    async def append():
        with pytest.raises(DiskFullError):
            await log.append(record, schema)

    async with anyio.create_task_group() as tasks, log._lock:  # Both queue up for the lock, in this order.
        tasks.start_soon(append)
        tasks.start_soon(log.trim, 0)
        await anyio.wait_all_tasks_blocked()
    assert log.segments == []
