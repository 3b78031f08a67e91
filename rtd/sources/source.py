"""What every source has: its settings, its status, and the loop that keeps it running."""

import logging
import re
import traceback
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Generic, TypeVar

import anyio
from pydantic import BaseModel, ConfigDict

from rtd.backoff import Backoff, RetryPolicy
from rtd.engine import Engine
from rtd.errors import InvalidInputError, OverloadedError, RtdError, UnavailableError

log = logging.getLogger(__name__)

_RESTARTS = RetryPolicy(first_delay_s=0.25, delay_max_s=15.0)
# A run that lasts this long ends the outage, so that the next outage starts with short delays.
_HEALTHY_S = 30.0
# Hiding a shorter secret everywhere would garble ordinary words, so it is hidden only where it is quoted.
_SECRET_LENGTH_MIN = 4
_TABLE_NAME = re.compile(r"\w[\w-]*\.\w[\w-]*")


class SourceSettings(BaseModel):
    """The keys of one `[sources.NAME]` table. A field that may hold a secret is declared with `repr=False`."""

    model_config = ConfigDict(extra="forbid", frozen=True, hide_input_in_errors=True)

    type: str

    def secrets(self) -> Iterable[str]:
        """The texts to hide wherever a driver's error message repeats them."""
        return ()

    def redact(self, text: str) -> str:
        for secret in self._secrets_longest_first:
            text = text.replace(secret if len(secret) >= _SECRET_LENGTH_MIN else f'"{secret}"', "***")
        return text

    @cached_property
    def _secrets_longest_first(self) -> list[str]:
        return sorted(self.secrets(), key=len, reverse=True)

    def target_of(self, upstream_name: str) -> str | None:
        """The rtd table to which these settings send a table of the upstream, if they send it anywhere."""
        return None

    @property
    def databases(self) -> Collection[str]:
        """The rtd databases in which the source makes tables that these settings do not name."""
        return ()

    def replaced_by(self, document: Mapping[str, Any]) -> dict[str, Any]:
        """The document of the next settings, given one that may leave out keys which stay as they are."""
        return dict(document)

    def amended_by(self, changes: Mapping[str, Any]) -> dict[str, Any]:
        """The document of the next settings, given what is to be added to these."""
        raise InvalidInputError(f"a {self.type} source is no mirror; change it in the configuration file")


class SourceState(StrEnum):
    STARTING = "starting"
    COPYING = "copying"
    FOLLOWING = "following"
    RETRYING = "retrying"
    STOPPED = "stopped"


@dataclass
class SourceStatus:
    """What operators see. `Source.run` records progress here and `Source.supervise` faults, both on the event loop."""

    state: SourceState = SourceState.STARTING
    position: str | None = None
    """How far the source's changes are durable here, in the upstream's own notation."""
    position_number: int | None = None
    """The position as one rising number, for metrics: an LSN, or a sum of offsets."""
    lag_s: float | None = None
    """How old the latest change was when it became readable. It is zero when the source has caught up."""
    backlog: int | None = None
    """What is still to be read, in the upstream's unit: bytes of log, or records."""
    rows: int = 0
    """The number of changes that the source has written."""
    progress: str | None = None
    """A few words on long work, such as an initial copy."""
    restarts: int = 0
    last_error: str | None = None
    stale: dict[str, str] = field(default_factory=dict)
    """The tables that may differ from the upstream although the source runs, each with the cause and what to do."""
    warnings: list[str] = field(default_factory=list)
    """What an operator should know, though it makes no table differ."""


S = TypeVar("S", bound=SourceSettings)


class Source(ABC, Generic[S]):
    """A reader of another system, which stores its position with its rows: `table.write(rows, position=...)`.

    A kind of source implements `run`, and the registry calls `supervise` in a task of its own. An instance is
    supervised only once, so a restart makes a new one.
    """

    settings_type: type[S]
    is_sole_writer = False
    """Whether nothing else may write its tables, be it another source or a client."""

    def __init__(self, name: str, settings: S, engine: Engine) -> None:
        self.name = name
        self.settings = settings
        self.engine = engine
        self.status = SourceStatus()
        self._scope = anyio.CancelScope()
        self._ended = anyio.Event()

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

    async def check(self, present: "Source[Any] | None") -> None:
        """Raise if the source could not run. This is called before one is added over HTTP, and changes nothing.

        `present` is the source that this one is to replace, which is still running.
        """

    async def release(self) -> None:
        """Remove what the source keeps upstream. This is called on its removal, after `run` has ended."""

    async def recopy(self, table: str) -> None:
        """Begin a new copy of one of its tables. The status says so by the time that this returns."""
        raise InvalidInputError(f"source {self.name} is no mirror, so it cannot copy {table} again")

    async def verify(self, table: str) -> dict[str, Any]:
        """Compare one of its tables with the upstream, and say what differs."""
        raise InvalidInputError(f"source {self.name} is no mirror, so it has nothing to compare {table} with")

    def writes(self, table: str) -> bool:
        """Whether this is one of its tables. A sole writer is asked at every write, so it must answer at once."""
        return table in self.tables

    def takes(self, table: str) -> bool:
        """Whether it writes this table, or would if one of that name appeared upstream."""
        return self.writes(table) or self.settings.target_of(table) == table

    def may_write(self, table: str) -> bool:
        """Whether this is one of its tables, or may turn out to be, since a source finds its tables as it starts."""
        return self.takes(table) if self.status.state is SourceState.STARTING else self.writes(table)

    def find_table(self, spelling: str) -> str | None:
        """Its table that has this name in rtd, or else in the upstream."""
        for table in (spelling, f"default.{spelling}"):
            if self.writes(table) or table in self.status.stale:
                return table
        target = self.settings.target_of(spelling)
        return target if target and self.may_write(target) else None

    def describe(self, table: str | None = None) -> dict[str, Any]:
        """The status, without secrets. With a `table`, what concerns only its other tables is left out."""
        status = self.status
        redact = self.settings.redact
        identity = {"name": self.name, "type": self.settings.type, "upstream": self.upstream, "tables": self.tables}
        stale = {name: redact(cause) for name, cause in status.stale.items() if table in (None, name)}
        warnings = [redact(text) for text in status.warnings if table is None or self._concerns(text, table)]
        return identity | vars(status) | {"stale": stale, "warnings": warnings}

    def _concerns(self, warning: str, table: str) -> bool:
        """A warning concerns the tables that it names. If it names none, it concerns them all."""
        named = {self.find_table(name) for name in _TABLE_NAME.findall(warning)} - {None}
        return not named or table in named

    def problems(self, table: str | None = None) -> dict[str, str]:
        """Each of its tables that may differ from the upstream, or only `table`, with the cause and what to do.

        A source that is held up before it has found its tables is itself listed, as `source NAME`.
        """
        holdup = self._holdup()
        causes = {name: cause for name, cause in self.status.stale.items() if table in (None, name)}
        if holdup:
            for name in self.tables if table is None else filter(self.may_write, [table]):
                causes[name] = f"{holdup}; also, {causes[name]}" if name in causes else holdup
        claim = f"the table may differ from {self.upstream}" if causes else ""
        found = {name: f"{claim}: {self.settings.redact(cause)}" for name, cause in causes.items()}
        is_searching = self.status.state is SourceState.STARTING and self.settings.databases
        if holdup and table is None and (is_searching or not self.tables):
            found[f"source {self.name}"] = f"its tables may differ or be missing: {self.settings.redact(holdup)}"
        return found

    def _holdup(self) -> str | None:
        """Why none of its tables can be trusted at present, and what to do."""
        error = self.status.last_error
        match self.status.state:
            case SourceState.STARTING:
                return f"source {self.name} is starting, and will catch up by itself"
            case SourceState.RETRYING:
                return f"source {self.name} is retrying, and will catch up once this fault has passed: {error}"
            case SourceState.STOPPED:
                cause = f", for this cause: {error}" if error else ""
                return f"source {self.name} has stopped until you run `rtd mirror --restart {self.name}`{cause}"
        return None

    async def supervise(self) -> None:
        """Run until a lasting fault or `stop`. This raises nothing, so that a source cannot take the daemon down."""
        try:
            with self._scope:
                await self.engine.recovered()
                await self._run_with_retries()
        except RtdError as error:
            self.status.last_error = self.settings.redact(str(error))
            log.error("source %s has stopped: %s", self.name, self.status.last_error)
        except Exception as error:
            self.status.last_error = self.settings.redact(f"an unexpected {error!r}")
            trace = self.settings.redact(traceback.format_exc())
            log.error("source %s has stopped: %s\n%s", self.name, self.status.last_error, trace)
        finally:
            self.status.state = SourceState.STOPPED
            self._ended.set()

    async def stop(self) -> None:
        self._scope.cancel()
        await self._ended.wait()

    async def _run_with_retries(self) -> None:
        backoff = Backoff(_RESTARTS, self.engine.runtime.random)
        while True:
            began = anyio.current_time()
            try:
                return await self.run()
            except (UnavailableError, OverloadedError) as error:
                self.status.state = SourceState.RETRYING
                self.status.last_error = self.settings.redact(str(error))
                log.warning("source %s will try again: %s", self.name, self.status.last_error)
            finally:
                self.status.lag_s = None
                self.status.backlog = None
                self.status.progress = None
            if anyio.current_time() - began > _HEALTHY_S:
                backoff.reset()
            await backoff.pause()
            self.status.restarts += 1
