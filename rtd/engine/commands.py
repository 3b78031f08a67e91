"""The commands that a table's task carries out, and the mailbox in which they wait for it."""

from collections import deque
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import pyarrow as pa

from rtd.budget import Reservation
from rtd.engine.standing import Standing
from rtd.errors import ConflictError, InvalidInputError, OverloadedError, RtdError
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.rows.batches import Changes
from rtd.staging.area import StagingArea
from rtd.staging.change import StagedChange
from rtd.tasks import Reply, Signal

_COMMANDS_MAX = 100_000
_PRODUCER_LENGTH_MAX = 200


class OffsetMovedError(ConflictError):
    """Other rows were written after the offset that a write was made for. Nothing of it was kept."""


def offset_moved(end: int, expected: int | None) -> OffsetMovedError:
    return OffsetMovedError(f"the table's rows end at {end}, and no longer at {expected}")


class SchemaChangedError(ConflictError):
    """The table was altered after a write had been checked. Nothing of it was kept; check it again."""


@dataclass(frozen=True, slots=True)
class WriteResult:
    """The acknowledgement of a write."""

    rows: int
    offset: int
    """The offset at which the write's rows end. A position without rows takes one offset, as if it were a row."""
    duplicate: bool = False
    """Whether the write was a retry of one that had been kept already."""
    set_aside_count: int = field(default=0, repr=False)
    """`Logs.set_aside_count` at the time. If that has risen since, these rows may no longer be in the table."""


@dataclass(frozen=True)
class JobResult:
    """What a job has done to its table."""

    rows: int | None
    offset: int
    """Every write that ends at or below this offset came before the job, and every other came after it."""
    snapshot_id: int | None
    duplicate: bool = False


class Sequences(NamedTuple):
    """A producer, and the first and last of its sequence numbers that a write stands for."""

    producer: str
    first: int
    last: int

    @classmethod
    def of(cls, producer: str | None, sequence: int | None, first: int | None = None) -> Self | None:
        """What a caller has given, checked."""
        if producer is None and sequence is None and first is None:
            return None
        if not producer or sequence is None:
            raise InvalidInputError("give a producer and a sequence together, or neither")
        if len(producer) > _PRODUCER_LENGTH_MAX:
            raise InvalidInputError(f"a producer's name has at most {_PRODUCER_LENGTH_MAX} characters")
        if not 0 <= sequence < 2**63:
            raise InvalidInputError(f"the sequence must be from 0 to {2**63 - 1}")
        if first is not None and not 0 <= first <= sequence:
            raise InvalidInputError("first_sequence must be from 0 to the sequence")
        return cls(producer, int(sequence if first is None else first), int(sequence))

    @classmethod
    def of_job(cls, job_id: str) -> Self:
        """A job whose caller names no producer is its own, so that it too takes effect only once."""
        return cls(job_id, 0, 0)


class Unchecked(NamedTuple):
    """A few rows that need no cast. The pipeline checks them together with others, which is far cheaper than alone."""

    rows: pa.RecordBatch
    form: pa.Schema
    """The result of `plain_form`. Rows can be checked together if they have the very same object here."""


@dataclass(eq=False, slots=True)
class Write:
    """Append, upsert or delete rows. `Table.write` explains `position` and `if_offset`."""

    changes: Changes | Unchecked
    rows: int
    schema: TableSchema
    """The schema that the rows were checked against."""
    reservation: Reservation
    """The rows' memory, which is what bounds the queues. It is held until the answer, even if the caller leaves."""
    sequences: Sequences | None = None
    position: tuple[str, str] | None = None
    if_offset: int | None = None
    first_row: int = 0
    """Where this write's rows begin in `changes`, since writes that were checked together share one `Changes`."""
    reply: Reply[WriteResult] = field(default_factory=Reply)

    def succeed(self, result: WriteResult) -> None:
        self.reservation.release()
        self.reply.succeed(result)

    def fail(self, error: Exception) -> None:
        self.reservation.release()
        self.reply.fail(error)


@dataclass(eq=False)
class Operation:
    """Any command other than a write. It is answered with the id of the latest snapshot."""

    reply: Reply[int | None] = field(default_factory=Reply, kw_only=True)

    def fail(self, error: Exception) -> None:
        self.reply.fail(error)


@dataclass(eq=False)
class Commit(Operation):
    """Make the rows below offset `end` visible to other engines.

    A damaged file can keep some rows from them. That fails the command only if such rows lie at or after `start`.
    """

    start: int
    end: int
    set_aside_count: int
    """`Logs.set_aside_count` from when the rows were written. If that has risen since, they may be gone."""
    is_urgent: bool = False
    """An urgent commit waits neither for the back-off after a failed one, nor for a compaction that blocks commits."""


class UpkeepRequest(Operation):
    """Long work that `Upkeep` does between its chores, while writes go on. The table is claimed for it."""


class Compact(UpkeepRequest):
    """Merge every bucket into one sorted run."""


@dataclass(eq=False)
class Scrub(UpkeepRequest):
    """Read every file, to find the damaged ones for a `Repair`."""

    damaged: dict[BucketId, list[str]] = field(default_factory=dict)
    """The names of the files that cannot be read. They are filled in before the command is answered."""


@dataclass(eq=False)
class Repair(Operation):
    """Take the files that a `Scrub` could not read out of the table, by one snapshot at one offset."""

    suspects: dict[BucketId, list[str]]
    discarded: list[str] = field(default_factory=list)
    """The names of the files that were taken out. They are filled in before the command is answered."""


@dataclass(eq=False)
class Alter(Operation):
    """Change the table's columns, or options that need no rewrite."""

    changes: object


Positions = Callable[[Standing], Mapping[str, str]]
"""Gives the sources' positions that go with a change, from the offset that the table will have after it."""


@dataclass(eq=False)
class Replace(Operation):
    """Make a staged change at one offset, with all earlier writes committed and all later ones waiting."""

    change: StagedChange
    area: StagingArea
    sequences: Sequences
    """By these a command that a restart has interrupted takes effect only once."""
    positions: Positions | None = None
    """Only a source's fresh start has these: a truncate or a reload. It takes an offset even if no row changes."""
    if_offset: int | None = None
    spare_s: float = 0
    """How much longer than usual writes may be kept waiting, since the change's last plan may take that long."""
    may_be_resent: bool = False
    """Whether the caller gave the sequences. They are then recorded even if no row changes, or a late copy of the
    request would undo the writes that have come since."""
    result: JobResult | None = None
    write: Write | None = None
    """One of these two is filled in before the command is answered. A change that takes the log has the `write`."""


@dataclass(eq=False)
class GuardedWrite(Operation):
    """Hand a write on if `check` passes. That is given the watermark, which does not move until the write follows."""

    write: Write
    check: Callable[[int], Awaitable[None]]
    is_handed_on: bool = False
    """Until this is set, the write's memory is the caller's to release."""


class Drain(Operation):
    """Wait until all earlier writes have been answered."""


class Claim(Operation):
    """Become the table's owner, unless another daemon is."""


class Takeover(Operation):
    """Become the table's owner even if another daemon is, and set our own log aside if it is damaged."""


class Close(Operation):
    """Free the table's tasks and memory until its next use, if it is still idle."""


class Stop(Operation):
    """Commit everything and release the table."""


Command = Write | Operation


class Mailbox:
    """A table's commands, in order of arrival. Any task may post one, and only the table's task takes them out.

    A command stays until it has been answered or handed on, so one that a restart interrupts is simply done again.
    A command that has its reply already, as when its caller's time ran out, is passed over.
    """

    def __init__(self) -> None:
        self.arrived = Signal()
        self._commands: deque[Command] = deque()
        self._refusal: Callable[[], RtdError] | None = None

    @property
    def is_empty(self) -> bool:
        return all(command.reply.is_given for command in self._commands)

    def post(self, command: Command) -> None:
        if self._refusal:
            command.fail(self._refusal())
        elif len(self._commands) >= _COMMANDS_MAX:
            command.fail(OverloadedError("too many requests are waiting for the table; try again shortly"))
        else:
            self._commands.append(command)
            self.arrived.notify()

    def close(self, refusal: Callable[[], RtdError]) -> None:
        """Fail whatever is posted from now on."""
        self._refusal = refusal

    async def peek(self) -> Command:
        """Wait for a command that is not answered, and return the oldest such one without taking it out."""
        commands = self._commands
        while True:
            while commands and commands[0].reply.is_given:
                if isinstance(command := commands.popleft(), Write):
                    command.reservation.release()
            if commands:
                return commands[0]
            await self.arrived.wait()

    def pop(self) -> None:
        """Take out the command that `peek` returned."""
        self._commands.popleft()

    def pop_writes(self, limit: int) -> list[Write]:
        """Take out the writes that come before any other command."""
        commands = self._commands
        writes: list[Write] = []
        while commands and len(writes) < limit and isinstance(write := commands[0], Write):
            writes.append(write)
            commands.popleft()
        return writes

    def put_back(self, commands: Sequence[Command]) -> None:
        """Return commands that were handed on and never answered to the front."""
        self._commands.extendleft(reversed(commands))

    def waiting(self, *kinds: type) -> list[Command]:
        """The commands of these kinds that are not answered."""
        return [command for command in self._commands if isinstance(command, kinds) and not command.reply.is_given]

    def refuse(self, error: Callable[[], RtdError], spared: Callable[[Command], bool] = lambda _: False) -> None:
        """Fail every command that is here now, unless it is `spared`."""
        commands = self._commands
        self._commands = deque()
        for command in commands:
            if spared(command):
                self._commands.append(command)
            else:
                command.fail(error())
