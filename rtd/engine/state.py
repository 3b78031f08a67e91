"""The state of a running table, as one frozen value. docs/architecture.md has the diagram."""

from dataclasses import dataclass

from rtd.engine.ownership import Ownership
from rtd.engine.session import Session
from rtd.errors import NotFoundError, RtdError, UnavailableError


@dataclass(frozen=True)
class Closed:
    """Nobody has used the table for a while. It has no task, and the next request opens it."""


@dataclass(frozen=True)
class Recovering:
    """The snapshot is being loaded and the log replayed. Requests wait."""


@dataclass(frozen=True)
class Serving:
    session: Session


@dataclass(frozen=True)
class Failed:
    """Recovery or the log has failed, and will be tried again. Requests are refused."""

    error: Exception


@dataclass(frozen=True)
class Stopped:
    """The engine is stopping."""


@dataclass(frozen=True)
class Dropped:
    by_another: bool


Lifecycle = Closed | Recovering | Serving | Failed | Stopped | Dropped


@dataclass(frozen=True)
class TableState:
    lifecycle: Lifecycle
    ownership: Ownership
    """As it was last worked out, at the start of a session."""

    @property
    def session(self) -> Session | None:
        return self.lifecycle.session if isinstance(self.lifecycle, Serving) else None


def refusal(lifecycle: Lifecycle, table: str) -> RtdError | None:
    """The error for a request, in a state in which it should not wait."""
    match lifecycle:
        case Failed(error):
            return UnavailableError(f"table {table} has failed, and is being restarted: {error}")
        case Stopped():
            return UnavailableError(f"table {table} is out of service: the daemon is stopping")
        case Dropped():
            return NotFoundError(f"table {table} has been dropped")
    return None
