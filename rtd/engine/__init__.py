"""Running tables: their lifecycle, ownership, write pipeline, commits and upkeep."""

from rtd.engine.commands import OffsetMovedError, WriteResult
from rtd.engine.engine import Engine, open_engine
from rtd.engine.feed import ChangeFeed
from rtd.engine.reporting import TableStatistics
from rtd.engine.settings import EngineSettings
from rtd.engine.table import Table

__all__ = [
    "ChangeFeed",
    "Engine",
    "EngineSettings",
    "OffsetMovedError",
    "Table",
    "TableStatistics",
    "WriteResult",
    "open_engine",
]
