"""The in-process core of rtd: rows that are readable at once and committed later, with their offsets.

It keeps no log, so it suits a program that can replay its own input. docs/realtime.md has an example. The names below
are public, and the modules behind them are not.

In the words of a log-structured merge tree, this package has the memtables, their flush, and the reads that merge them
with the files of `rtd.lake`. To follow rows from a write to a snapshot, read these modules in order:

1. `writer`: the calls that take rows through all of the steps below. `admission` has the checks that come first.
2. `intake`: one buffer for the whole table, in which rows become readable, and wait to be sorted by bucket.
3. `bucket_tasks`: the tasks that append the sorted rows to each bucket's store, and seal them for a commit.
4. `store`: the memtable of one bucket. `layout` has the schemas that rows have there and on the way.
5. `flush`: writes a bucket's sealed rows as level-0 files, and makes the edit that commits them.
6. `context`: holds the intake and the stores, counts their memory, and frees the rows that are committed.

To follow a read:

1. `view`: pins one moment of a table. `memory` is its uncommitted part, and `tickets` frees an abandoned one.
2. `scan` chooses the buckets of a scan, and `bucket_scan` reads each. `lookup` finds rows by primary key.
3. `read_ahead`: runs the jobs of both side by side, within the memory budget.

`opening` opens a table without a daemon, or a view that another process has exported.
"""

from rtd.format.kinds import RowKind
from rtd.format.snapshot import DurableOffsets, PartitionBucket
from rtd.lake.bucket_reader import ScanReport
from rtd.lake.version_set import CommitPolicy
from rtd.realtime.context import RealtimeCommitProgress, RealtimeContext
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.realtime.opening import open_table, open_view
from rtd.realtime.scan import ScanPlan, Split
from rtd.realtime.store import ArrowRealtimeStore, ReadView, RealtimeStore, StoreStatistics
from rtd.realtime.view import TableView, plan_scan
from rtd.realtime.writer import RealtimeWriter

__all__ = [
    "ArrowRealtimeStore",
    "CommitPolicy",
    "DurableOffsets",
    "PartitionBucket",
    "ReadView",
    "RealtimeCommitProgress",
    "RealtimeContext",
    "RealtimeSchemaLayout",
    "RealtimeStore",
    "RealtimeWriter",
    "RowKind",
    "ScanPlan",
    "ScanReport",
    "Split",
    "StoreStatistics",
    "TableView",
    "open_table",
    "open_view",
    "plan_scan",
]
