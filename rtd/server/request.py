"""What a handler is given: the request, and the daemon that it came to."""

import logging
from collections.abc import Awaitable, Iterator
from contextlib import contextmanager
from typing import Any

import anyio
from starlette import types as asgi
from starlette.requests import HTTPConnection

from rtd.access import NOTHING, Grant, Scope
from rtd.codecs.remedies import OptionError, as_parameters
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError, NotFoundError, RtdError, UnavailableError
from rtd.lake.catalog import full_name
from rtd.server.access import Access
from rtd.server.body_memory import BodyMemory
from rtd.server.config import Config
from rtd.server.leases import Leases
from rtd.server.logs import Redactor
from rtd.server.metrics import Metrics
from rtd.server.replies import HangUp
from rtd.server.routing import Route
from rtd.sources.guard import MirrorGuard
from rtd.sources.registry import Sources
from rtd.sql import Sql
from rtd.tasks import drop_tracebacks

log = logging.getLogger(__name__)


class Service:
    """What all requests share. It lives on the event loop, and a reload replaces its `config` and `access`."""

    def __init__(
        self, config: Config, engine: Engine, sources: Sources, sql: Sql, access: Access, routes: tuple[Route, ...]
    ) -> None:
        self.config = config
        self.engine = engine
        self.sources = sources
        self.mirrors = MirrorGuard(sources)
        self.sql = sql
        self.access = access
        self.routes = routes
        self.redact = Redactor(config)
        self.metrics = Metrics(engine, sources)
        self.leases = Leases(engine)
        self.body_memory = BodyMemory(engine.budget.requests, config.write_wait)
        self._grace_s_by_reply: dict[anyio.CancelScope, float] = {}
        self._stopping = False

    def explain(self, error: Exception, request: str) -> RtdError:
        """Return the error that the client is told. One that is no fault of the client's is also logged."""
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
        """Wrap a reply that has no end of its own. When the daemon stops, it hangs up on the reply after `grace_s`."""
        with self._cancelled_at_stop(grace_s) as scope:
            yield scope
        if scope.cancelled_caught:
            raise HangUp

    @contextmanager
    def refusing_at_stop(self, change: str = "the job", grace_s: float = 0) -> Iterator[None]:
        """Wrap the wait for a change. The daemon ends its requests before its jobs, so a stop must not wait it out."""
        with self._cancelled_at_stop(grace_s) as scope:
            yield
        if scope.cancelled_caught:
            raise UnavailableError(f"the daemon is stopping, and {change} may or may not have taken effect")

    @contextmanager
    def _cancelled_at_stop(self, grace_s: float) -> Iterator[anyio.CancelScope]:
        with anyio.CancelScope() as scope:
            self._grace_s_by_reply[scope] = grace_s
            if self._stopping:
                scope.cancel()
            try:
                yield scope
            finally:
                del self._grace_s_by_reply[scope]

    def stop(self) -> None:
        self._stopping = True
        for scope, grace_s in self._grace_s_by_reply.items():
            scope.deadline = anyio.current_time() + grace_s


class Request(HTTPConnection):
    """One HTTP request or one WebSocket. Only the task that serves it uses it."""

    def __init__(self, service: Service, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        # Of a header that is repeated, the last counts, whereas Starlette finds the first.
        super().__init__({**scope, "headers": scope["headers"][::-1]})
        self.service = service
        self.receive = receive
        self.send = send
        self.path: str = scope["path"]
        self.grant: Grant = NOTHING
        """What the caller's token allowed when it was last looked up."""
        self.names: dict[str, str] = {}
        """The decoded names in the path, such as the table's."""
        self.parameters: dict[str, Any] = {}
        """The query as text, under the names that the route documents."""
        self.has_begun_reply = False
        """Once a status has gone out, a failure can no longer be answered with an error."""

    @property
    def media_type(self) -> str:
        return self.headers.get("content-type", "").partition(";")[0].strip().lower()

    @property
    def table_name(self) -> str:
        """The table that the path names. Iceberg's paths name its database apart."""
        if "namespace" not in self.names:
            return self.names["table"]
        name = f"{self.names['namespace']}.{self.names['table']}"
        try:
            return full_name(name)
        except InvalidInputError:
            # Java asks for `orders.snapshots` as for any table, and makes it from `orders` only after a 404.
            raise NotFoundError(f"there is no table {name!r}") from None

    def check_table(self, needed: Scope, *, is_new: bool = False) -> None:
        """Raise unless the grant has this scope on the table that the path names."""
        if self.grant.everywhere < needed:
            check = self.grant.check_name if is_new else self.grant.check
            check(needed, full_name(self.table_name))

    def require(self, needed: Scope) -> None:
        """As `check_table`, but by the tokens as they are now, since a reload may have changed them."""
        self.grant = self.service.access.admit(self.headers, needed)
        self.check_table(needed)

    def check_not_mirrored(self, table: Table) -> None:
        self.service.mirrors.check_rows(table.name, self.grant)

    def message_of(self, error: RtdError) -> str:
        """An error's message, without secrets and without what the caller may not read."""
        return self.service.redact(self.grant.message_of(error))

    def table(self) -> Awaitable[Table]:
        """Open the table that the path names."""
        return self.service.engine.table(self.table_name)

    def report_slow_client(self) -> None:
        problem = f"dropped a client of {self.path} that had not kept up for {self.service.config.client_timeout:g} s"
        log.warning("%s", problem)
        if "table" in self.names and self.grant.may_read(self.table_name):
            self.service.engine.report_slow_client(self.table_name, problem)
