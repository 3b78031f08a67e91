"""Getting rows out of logs without a daemon."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa

from rtd.wal.cursor import as_changes
from rtd.wal.directory import StateDirectory
from rtd.wal.disk import Disk
from rtd.wal.log import segment_paths
from rtd.wal.reader import SegmentReader


@dataclass(frozen=True)
class StoredLog:
    table: str
    path: Path
    set_aside: bool
    disk: Disk = field(default_factory=Disk, repr=False, compare=False)

    def changes(self) -> Iterator[pa.RecordBatch]:
        """The rows in order, with `_offset` and `_kind`. Damage raises after the rows before it."""
        disk = self.disk
        paths = segment_paths(disk, self.path)
        for path in paths:
            reader = SegmentReader(disk, may_be_torn=path == paths[-1])
            size = disk.size(path)
            while records := reader.read(path, size):
                assert reader.schema
                yield as_changes(records, reader.schema, reader.schema)


def list_logs(state_dir: Path) -> list[StoredLog]:
    """The logs that hold anything. This only reads, so it needs no lock."""
    return logs_in(Disk(), state_dir)


def logs_in(disk: Disk, state_dir: Path) -> list[StoredLog]:
    state = StateDirectory(disk, state_dir)
    logs = [StoredLog(table, path, aside, disk) for aside in (True, False) for table, path in state.logs(aside=aside)]
    return [log for log in logs if segment_paths(disk, log.path)]
