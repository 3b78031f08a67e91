"""The write-ahead logs in a state directory. Callers name a log by its table and tenure, and never see a path."""

from rtd.wal.cursor import LogCursor, change_schema
from rtd.wal.disk import Disk, is_disk_full
from rtd.wal.export import StoredLog, list_logs
from rtd.wal.format import LastWrite, Record
from rtd.wal.log import DiskFullError, Log, LogName
from rtd.wal.logs import Logs, open_logs
from rtd.wal.reader import DamagedLogError
from rtd.wal.space import LogLimits

__all__ = [
    "DamagedLogError",
    "Disk",
    "DiskFullError",
    "LastWrite",
    "Log",
    "LogCursor",
    "LogLimits",
    "LogName",
    "Logs",
    "Record",
    "StoredLog",
    "change_schema",
    "is_disk_full",
    "list_logs",
    "open_logs",
]
