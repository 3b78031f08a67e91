"""What all of an engine's tables share."""

from dataclasses import dataclass, field

from rtd.budget import Budget
from rtd.engine.pacer import Pacer
from rtd.engine.settings import EngineSettings
from rtd.runtime import Runtime
from rtd.wal import Logs


@dataclass(frozen=True)
class Shared:
    settings: EngineSettings
    runtime: Runtime
    budget: Budget
    logs: Logs
    pacer: Pacer = field(default_factory=Pacer)
