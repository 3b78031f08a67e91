"""What a kind of source implements."""

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum
from typing import Generic, TypeVar

from pydantic import BaseModel, ConfigDict

from rtd.engine import Engine


class SourceSettings(BaseModel):
    """The keys of one `[sources.NAME]` table. A field that may hold a secret is declared with `repr=False`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    type: str

    def secrets(self) -> Iterable[str]:
        """Texts to hide wherever a driver's error message repeats them."""
        return ()


class SourceState(StrEnum):
    STARTING = "starting"
    COPYING = "copying"
    FOLLOWING = "following"
    RETRYING = "retrying"
    STOPPED = "stopped"


@dataclass
class SourceStatus:
    """What operators see. The source keeps it current, but for the states and fields that tell of faults."""

    state: SourceState = SourceState.STARTING
    position: str | None = None
    """How far the source's changes are durable here, in the upstream's own notation."""
    position_number: int | None = None
    """The same as one rising number, for metrics: an LSN, or a sum of offsets."""
    lag_s: float | None = None
    """How old the latest change was when it became readable. Zero when caught up, and `None` when not known."""
    backlog: int | None = None
    """What is still to be read, in the upstream's unit: bytes of log, or records."""
    rows: int = 0
    """Changes written since the daemon started."""
    progress: str | None = None
    """A few words on long work, such as an initial copy."""
    restarts: int = 0
    last_error: str | None = None


S = TypeVar("S", bound=SourceSettings)


class Source(ABC, Generic[S]):
    """Its position is stored with its rows, by `table.write(rows, position=(self.name, text))`."""

    settings_type: type[S]
    is_sole_writer = False
    """Whether no other source may write its tables."""

    def __init__(self, name: str, settings: S, engine: Engine) -> None:
        self.name = name
        self.settings = settings
        self.engine = engine
        self.status = SourceStatus()

    @property
    @abstractmethod
    def tables(self) -> list[str]:
        """The tables that it writes, as `db.name`."""

    @property
    @abstractmethod
    def upstream(self) -> str:
        """Where it reads from, without any secret."""

    @abstractmethod
    async def run(self) -> None:
        """Read from the stored position until cancelled, and set `status.state` once under way.

        After an `UnavailableError` or `OverloadedError` it is called again, so it must trust nothing but the stored
        position. Any other error stops the source, and its message should tell the operator what to do.
        """

    async def check(self) -> None:
        """Raise if the source could not run. Called before one is added over HTTP, and changes nothing."""

    async def release(self) -> None:
        """Remove what the source keeps upstream. Called on its removal, after `run` has ended."""
