"""The write-ahead logs in a state directory. Callers name a log by its table and tenure, and never see a path.

A log is a folder of *segments*, and a segment is a file of *records*. Each record holds one group of writes. Read the
modules in this order:

1. `log`: one table's log. `Log.append` makes a record durable, `replay` reads it back, and `trim` retires it.
2. `segment`: the bytes of a segment, and how a reader tells a torn end from damage.
3. `logs`: the state directory, in which logs are made, set aside, removed and listed.
4. `space`: the limit on the size of all logs, and the *history* of committed segments that is kept for followers.
5. `cursor`: a follower's place in the history and the log.
6. `disk`: the system calls, behind a class that tests replace.
"""

from rtd.wal.cursor import LogCursor, change_schema
from rtd.wal.disk import Disk
from rtd.wal.log import DiskFullError, Log, LogName
from rtd.wal.logs import Logs, list_logs, open_logs
from rtd.wal.segment import DamagedLogError, LastWrite, LogRecord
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
    "LogRecord",
    "Logs",
    "change_schema",
    "list_logs",
    "open_logs",
]
