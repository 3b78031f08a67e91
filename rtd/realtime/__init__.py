"""The in-process core of rtd: rows that are readable at once and committed later, with their offsets.

It keeps no log, so it suits a program that can replay its own input. docs/realtime.md has an example. The names below
are public, and the modules behind them are not.
"""

from rtd.format.kinds import RowKind
from rtd.format.offsets import DurableOffsets, PartitionBucket
from rtd.lake.report import ScanReport
from rtd.lake.versions import CommitPolicy
from rtd.realtime.arrow_store import ArrowRealtimeStore
from rtd.realtime.context import RealtimeContext
from rtd.realtime.layout import RealtimeSchemaLayout
from rtd.realtime.opening import open_table, open_view
from rtd.realtime.progress import RealtimeCommitProgress
from rtd.realtime.scan import ScanPlan, Split
from rtd.realtime.store import ReadView, RealtimeStore, StoreStatistics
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
