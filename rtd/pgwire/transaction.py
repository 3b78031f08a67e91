"""What a client takes for a transaction.

Each statement takes effect at once, and nothing undoes it. So a transaction only groups settings and portals, and
counts its writes, in order that no answer ever suggests that one of them was undone.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from enum import Enum
from typing import NamedTuple

from rtd.errors import TooLargeError, UnsupportedError
from rtd.pgwire.errors import OUTCOME_UNKNOWN, Report, kept_nothing
from rtd.pgwire.host import Limits
from rtd.pgwire.settings import Settings, Snapshot
from rtd.sql.statement import StatementError

_NAME_LENGTH_MAX = 63
_NO_ROLLBACK = "cannot roll back, because each statement takes effect at once"


class Status(Enum):
    """Outside a block, a transaction lasts for one simple query, or up to the next Sync."""

    IDLE = b"I"
    IN_BLOCK = b"T"
    FAILED = b"E"


class Effect(Enum):
    """What the statement under way has done to the tables."""

    NONE = "had no effect"
    UNKNOWN = "may or may not have taken effect"
    KEPT = "has taken effect all the same"


class _Savepoint(NamedTuple):
    name: str
    writes: int
    portals_added: int
    settings: Snapshot


class Transaction:
    """A session's current transaction. Only the session's task changes it."""

    def __init__(self, settings: Settings, limits: Limits) -> None:
        self.status = Status.IDLE
        self.effect = Effect.NONE
        self.writes = 0
        """How many of its finished statements wrote, or may have."""
        self._is_committing = False
        self._failure = ""
        """The message of the error that failed the block."""
        self._settings = settings
        self._limits = limits
        self._settings_at_start = settings.snapshot
        self._savepoints: list[_Savepoint] = []

    def check_writable(self) -> None:
        if self._settings.is_read_only:
            raise StatementError("cannot write in a read-only transaction", "25006")

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Wrap a write. If it succeeds, the caller must say what its `effect` was."""
        self._is_committing = False
        try:
            yield
        except BaseException as error:
            if not self._is_committing or kept_nothing(error):
                self.effect = Effect.NONE
            raise

    def before_commit(self) -> None:
        """Note that the write under way may take effect from now on."""
        self._is_committing = True

    def end_statement(self) -> None:
        self.writes += self.effect is not Effect.NONE
        self.effect = Effect.NONE

    def fail(self, report: Report) -> Report:
        """Take note of an error, and add to its report what stays although PostgreSQL would have undone it."""
        if self.effect is not Effect.NONE:
            report = Report(OUTCOME_UNKNOWN, f"{report.message}; the statement {self.effect.value}")
        if self.writes:
            report = report._replace(detail=f"Nothing was rolled back: {_staying(self.writes, 'earlier ')}.")
        self.end_statement()
        if self.status is Status.IDLE:
            self._settings.restore(self._settings_at_start)
            self.commit()
        elif self.status is Status.IN_BLOCK:
            self.status = Status.FAILED
            self._failure = report.message
        return report

    def begin(self) -> None:
        self.status = Status.IN_BLOCK
        self._settings.fix_modes()

    def commit(self) -> None:
        self.status = Status.IDLE
        self.writes = 0
        self._savepoints.clear()
        self._settings.drop_local()
        self._settings_at_start = self._settings.snapshot

    def roll_back(self) -> None:
        """End the transaction, and raise if that leaves writes in effect."""
        writes = self.writes
        # A library that rolls back after an error shows this error in its place.
        cause = f". It had failed with: {self._failure}" if self.status is Status.FAILED else ""
        self._settings.restore(self._settings_at_start)
        self.commit()
        if writes:
            raise UnsupportedError(f"{_NO_ROLLBACK}: {_staying(writes)}. The transaction has ended{cause}")

    def save(self, name: str, portals_added: int) -> None:
        self.require_block("SAVEPOINT")
        if len(self._savepoints) >= self._limits.savepoints:
            raise TooLargeError(f"a transaction has at most {self._limits.savepoints} savepoints; release some")
        self._savepoints.append(
            _Savepoint(name[:_NAME_LENGTH_MAX], self.writes, portals_added, self._settings.snapshot)
        )

    def release(self, name: str) -> None:
        self.require_block("RELEASE SAVEPOINT")
        del self._savepoints[self._find(name) :]

    def roll_back_to(self, name: str) -> int:
        """Return how many portals had been added by then. The caller drops the later ones.

        A refusal leaves the block failed. Some drivers only log it, and must not then be able to commit.
        """
        self.require_block("ROLLBACK TO SAVEPOINT")
        at = self._find(name)
        savepoint = self._savepoints[at]
        if writes := self.writes - savepoint.writes:
            raise UnsupportedError(f"{_NO_ROLLBACK}: since the savepoint, {_staying(writes)}")
        del self._savepoints[at + 1 :]
        self._settings.restore(savepoint.settings)
        self.status = Status.IN_BLOCK
        return savepoint.portals_added

    def require_block(self, what: str) -> None:
        if self.status is Status.IDLE:
            raise StatementError(f"{what} can only be used in transaction blocks", "25P01")

    def _find(self, name: str) -> int:
        for at in reversed(range(len(self._savepoints))):
            if self._savepoints[at].name == name[:_NAME_LENGTH_MAX]:
                return at
        raise StatementError(f'savepoint "{name}" does not exist', "3B001")


def _staying(count: int, which: str = "") -> str:
    if count == 1:
        return f"1 {which}statement that wrote stays in effect"
    return f"{count} {which}statements that wrote stay in effect"
