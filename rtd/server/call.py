"""What a handler is given: the request, and the daemon that it came to."""

import logging
from collections.abc import Awaitable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import anyio
from starlette.types import Receive, Send

from rtd.codecs.remedies import OptionError, as_parameters
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError, RtdError
from rtd.server.access import Access
from rtd.server.body_memory import BodyMemory
from rtd.server.config import Config
from rtd.server.leases import Leases
from rtd.server.metrics import Metrics
from rtd.server.redaction import Redactor
from rtd.server.replies import HangUp
from rtd.server.routing import Route
from rtd.sources.registry import Sources
from rtd.tasks import drop_tracebacks

log = logging.getLogger(__name__)


class Service:
    """What all requests share."""

    def __init__(
        self, config: Config, engine: Engine, sources: Sources, access: Access, routes: Sequence[Route]
    ) -> None:
        self.config = config
        self.engine = engine
        self.sources = sources
        self.access = access  # Replaced on reload.
        self.routes = routes
        self.redact = Redactor(config)
        self.metrics = Metrics(engine, sources)
        self.leases = Leases(engine)
        self.body_memory = BodyMemory(engine.budget.requests, config.write_wait)
        self._endless: dict[anyio.CancelScope, float] = {}
        self._stopping = False

    def explain(self, error: Exception, request: str) -> RtdError:
        """The error that the client is told. One that is no fault of the client's is logged."""
        told: RtdError
        if isinstance(error, OptionError):
            told = InvalidInputError(error.worded(as_parameters))
        elif isinstance(error, RtdError):
            told = error
            if error.status == 500:
                log.error("%s failed: %s", request, error)
        else:
            told = RtdError(f"an unexpected {type(error).__name__}; the daemon's log has the details")
            log.error("%s failed", request, exc_info=error)
        drop_tracebacks(error)
        return told

    @contextmanager
    def until_stop(self, grace_s: float = 0) -> Iterator[anyio.CancelScope]:
        """For a reply that has no end of its own: a stop hangs up on it after `grace_s`, instead of waiting."""
        with anyio.CancelScope() as scope:
            self._endless[scope] = grace_s
            if self._stopping:
                scope.cancel()
            try:
                yield scope
            finally:
                del self._endless[scope]
        if scope.cancelled_caught:
            raise HangUp

    def stop(self) -> None:
        self._stopping = True
        for scope, grace_s in self._endless.items():
            scope.deadline = anyio.current_time() + grace_s


@dataclass(slots=True)
class Call:
    service: Service
    route: Route
    path: str
    names: Mapping[str, str]  # From the path.
    query: Mapping[str, Any]  # Parsed, as the route declares.
    headers: Mapping[str, str]
    receive: Receive
    send: Send
    streaming: bool = False  # Whether a status has gone out ahead of the rows.

    def report_slow_client(self, timeout_s: float) -> None:
        problem = f"dropped a client of {self.path} that had not kept up for {timeout_s:g} s"
        log.warning("%s", problem)
        if table := self.names.get("table"):
            self.service.engine.report_slow_client(table, problem)

    def table(self) -> Awaitable[Table]:
        return self.service.engine.table(self.names["table"])
