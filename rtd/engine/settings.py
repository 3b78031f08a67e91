"""The settings of an engine, and the resources that all of its tables share."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rtd.budget import Budget, Reservation
from rtd.engine.pacer import Pacer
from rtd.errors import InvalidInputError
from rtd.format.options import ICEBERG_VERSIONS
from rtd.runtime import Runtime
from rtd.units import GIB, MIB, format_size
from rtd.wal import Logs

MEMORY_BYTES_MIN = 16 * MIB


@dataclass(frozen=True)
class EngineSettings:
    """The daemon makes these from its configuration, and `rtd.open` from its arguments."""

    warehouse: str
    state_dir: Path
    memory_bytes: int = GIB
    commit_interval_s: float = 10.0
    log_bytes_max: int = 4 * GIB
    changes_retention_s: float = 3600.0
    write_wait_s: float = 10.0
    """How long a request waits for memory, log space or a table's recovery before it is refused."""
    stop_timeout_s: float = 60.0
    iceberg: str = "off"
    """The option `rtd.iceberg` of each new table that does not state it."""
    storage_options: Mapping[str, Any] = field(default_factory=dict, repr=False)

    def __post_init__(self) -> None:
        if self.memory_bytes < MEMORY_BYTES_MIN:
            raise InvalidInputError(f"the memory budget must be at least {format_size(MEMORY_BYTES_MIN)}")
        if self.commit_interval_s <= 0:
            raise InvalidInputError("the commit interval must be above zero")
        if self.iceberg not in ICEBERG_VERSIONS:
            raise InvalidInputError(f"iceberg must be one of {', '.join(ICEBERG_VERSIONS)}, not {self.iceberg!r}")


@dataclass(frozen=True)
class Shared:
    """An engine has one of each of these, for all of its tables."""

    settings: EngineSettings
    runtime: Runtime
    budget: Budget
    logs: Logs
    pacer: Pacer = field(default_factory=Pacer)
    new_timed_tags: set[str] = field(default_factory=set)
    """The tables that have got a tag which will expire. The scheduler takes each out as it notices."""
    gathered: set[Reservation] = field(default_factory=set)
    """The memory of the rows that edits are gathering. Each `Gathering` adds its own, and takes it out again."""
