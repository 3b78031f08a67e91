"""What a table's owner can be asked to do, and the mailbox through which it is asked."""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa

from rtd.budget import Reservation
from rtd.errors import ConflictError, OverloadedError, RtdError
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.rows.changes import Changes
from rtd.tasks import Reply, Signal

_COMMANDS_MAX = 100_000


class OffsetMovedError(ConflictError):
    """Other rows were written after the offset that a write was made for. Nothing of it was kept."""


class SchemaChangedError(ConflictError):
    """The table was altered after a write had been checked. Nothing of it was kept; check it again."""


@dataclass(frozen=True, slots=True)
class WriteResult:
    rows: int
    offset: int
    """Where the request's rows end."""
    duplicate: bool = False
    losses: int = field(default=0, repr=False)
    """`Logs.losses` at the time, by which a later commit knows whether these rows can still be in the table."""


class Sequences(NamedTuple):
    """A producer, and the first and last of its sequences that a request stands for."""

    producer: str
    first: int
    last: int


class Unchecked(NamedTuple):
    """A few rows whose columns have the table's types. They can be checked together with others of the same form."""

    rows: pa.RecordBatch
    form: pa.Schema


@dataclass(eq=False, slots=True)
class Write:
    """Its reservation is what bounds the queues, and outlives a caller who leaves."""

    changes: Changes | Unchecked
    rows: int
    schema: TableSchema
    reservation: Reservation
    sequences: Sequences | None = None
    position: tuple[str, str] | None = None
    if_offset: int | None = None
    first_row: int = 0
    """Where its rows begin in `changes`, which writes that were checked together share."""
    reply: Reply[WriteResult] = field(default_factory=Reply)

    def succeed(self, result: WriteResult) -> None:
        self.reservation.release()
        self.reply.succeed(result)

    def fail(self, error: Exception) -> None:
        self.reservation.release()
        self.reply.fail(error)


@dataclass(eq=False)
class _Request:
    """Answered with the id of the latest snapshot."""

    reply: Reply[int | None] = field(default_factory=Reply, kw_only=True)

    def fail(self, error: Exception) -> None:
        self.reply.fail(error)


@dataclass(eq=False)
class Commit(_Request):
    """Make the rows below `end` visible to other engines. It is an error if those from `start` on cannot be."""

    start: int
    end: int
    losses: int
    """`Logs.losses` from when the rows were written. If it has risen since, they may be gone."""
    is_urgent: bool = False
    """It waits neither for the pause after a failed commit, nor for a compaction that keeps commits out."""


@dataclass(eq=False)
class Compact(_Request):
    """Merge every bucket into one run."""


@dataclass(eq=False)
class Survey(_Request):
    """Read every file, for a `Repair`."""

    damaged: dict[BucketId, list[str]] = field(default_factory=dict)
    """The names of those that cannot be read, once it has been answered."""


@dataclass(eq=False)
class Repair(_Request):
    """Take the files that a `Survey` could not read out of the table, by one snapshot at one offset."""

    suspects: dict[BucketId, list[str]]
    discarded: list[str] = field(default_factory=list)
    """Their names, once it has been answered."""


@dataclass(eq=False)
class Alter(_Request):
    changes: object


@dataclass(eq=False)
class Replace(_Request):
    """Swap all rows for others, by one snapshot at one offset. Nothing stages files yet, so none come in."""

    position: tuple[str, str] | None


@dataclass(eq=False)
class Claim(_Request):
    """Become the owner, unless another daemon is."""


@dataclass(eq=False)
class Takeover(_Request):
    """Become the owner whoever is, and set our own log aside if it is damaged."""


@dataclass(eq=False)
class Close(_Request):
    """Free the table's tasks and memory until its next use, if it is still idle."""


@dataclass(eq=False)
class Stop(_Request):
    """Commit everything and release the table."""


Command = Write | Commit | Compact | Survey | Repair | Alter | Replace | Claim | Takeover | Close | Stop


class Mailbox:
    """Commands in order of arrival. Anyone may post, and only the owner takes them out.

    A command stays until it has been answered or handed on, so one that a restart interrupts is simply done again.
    """

    def __init__(self) -> None:
        self._commands: deque[Command] = deque()
        self._arrived = Signal()
        self._refusal: Callable[[], RtdError] | None = None

    def __bool__(self) -> bool:
        return any(not command.reply.is_given for command in self._commands)

    def post(self, command: Command) -> None:
        if self._refusal:
            command.fail(self._refusal())
        elif len(self._commands) >= _COMMANDS_MAX:
            command.fail(OverloadedError("too many requests are waiting for the table; try again shortly"))
        else:
            self._commands.append(command)
            self._arrived.notify()

    def shut(self, refusal: Callable[[], RtdError]) -> None:
        """Turn away whatever is posted from now on."""
        self._refusal = refusal

    async def wait(self) -> None:
        """Wait for the next command to be posted."""
        await self._arrived.wait()

    async def first(self) -> Command:
        """The oldest command that somebody still waits for."""
        commands = self._commands
        while True:
            while commands and commands[0].reply.is_given:
                if isinstance(command := commands.popleft(), Write):
                    command.reservation.release()
            if commands:
                return commands[0]
            await self._arrived.wait()

    def take_first(self) -> None:
        self._commands.popleft()

    def take_writes(self, limit: int) -> list[Write]:
        """The writes that come before any other command."""
        commands = self._commands
        writes: list[Write] = []
        while commands and len(writes) < limit and isinstance(write := commands[0], Write):
            writes.append(write)
            commands.popleft()
        return writes

    def put_back(self, commands: Iterable[Command]) -> None:
        """Commands that were handed on and never answered come first again."""
        self._commands.extendleft(reversed(list(commands)))

    def waiting(self, *kinds: type) -> list[Command]:
        return [command for command in self._commands if isinstance(command, kinds) and not command.reply.is_given]

    def refuse(self, error: Callable[[], RtdError], spared: Callable[[Command], bool] = lambda _: False) -> None:
        commands = self._commands
        self._commands = deque()
        for command in commands:
            if spared(command):
                self._commands.append(command)
            else:
                command.fail(error())
