"""The states of a table, and the reasons for which one of its sessions ends. docs/architecture.md has the diagram."""

from dataclasses import dataclass

from rtd.engine.session import TableSession
from rtd.errors import NotFoundError, RtdError, UnavailableError
from rtd.lake.version_set import StaleError


class Closed:
    """Nobody has used the table for a while. It has no task, and the next request opens it."""


class Recovering:
    """The snapshot is being loaded and the log replayed. Requests wait."""


@dataclass(frozen=True)
class Serving:
    """Requests are answered from this session."""

    session: TableSession


@dataclass(frozen=True)
class Failed:
    """Recovery or the log has failed, and will be tried again. Requests are refused."""

    error: Exception


class Stopped:
    """The engine is stopping. Requests are refused."""


@dataclass(frozen=True)
class Dropped:
    """The table is gone. Requests are refused."""

    by_another: bool
    """Whether another process dropped it. The engine then has a log left over, which it must set aside."""


Lifecycle = Closed | Recovering | Serving | Failed | Stopped | Dropped


@dataclass(frozen=True)
class Restart:
    """Ends a session, and says how the next one is to begin."""

    reload: bool = True
    """Whether to load the latest snapshot from storage first. After a change of our own, we know it already."""
    stale: StaleError | None = None
    """The error that made us think that someone else has changed the table."""
    commit_delay_s: float = 0
    """How long the first commit is put off, as the back-off after a failed one."""
    can_serve: bool = True
    """False if the replay could not go on without a commit, so that nothing can be served until one succeeds."""
    problem: str | None = None
    """Why storage takes no snapshot just now. Claims and compactions are then put off for as long as commits."""


def refusal(lifecycle: Failed | Stopped | Dropped, table: str) -> RtdError:
    """The error that a request gets in this state."""
    if isinstance(lifecycle, Failed):
        return UnavailableError(f"table {table} has failed, and is being restarted: {lifecycle.error}")
    if isinstance(lifecycle, Stopped):
        return UnavailableError(f"table {table} is out of service: the daemon is stopping")
    return NotFoundError(f"table {table} has been dropped")
