"""The daemon as Spark's processes reach it: the client's calls, and the routes that only a connector needs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import TypeVar

import anyio
import pyarrow as pa

from rtd.client.connection import PATIENT, PROMPT, Query
from rtd.client.database import RETRY_S
from rtd.client.http import HttpTransport, connection_to, table_path
from rtd.client.session import Session
from rtd.client.table import Table
from rtd.client.transport import Document

T = TypeVar("T")


@dataclass(frozen=True)
class TableAddress:
    """A table of a daemon, in a form that can travel to the executors.

    Without a `token` or a `ca_file`, each process takes them from its own environment.
    """

    url: str
    table: str
    token: str | None = field(default=None, repr=False)
    ca_file: str | None = None

    def path(self, route: str) -> str:
        return table_path(self.table, route)

    @asynccontextmanager
    async def connected(self) -> AsyncIterator["DaemonClient"]:
        daemon = DaemonClient(self)
        await daemon.session.open()
        try:
            yield daemon
        finally:
            await daemon.session.close()

    def ask(self, question: Callable[["DaemonClient"], Awaitable[T]]) -> T:
        """Connect, and run one piece of work on an event loop of its own."""

        async def run() -> T:
            async with self.connected() as daemon:
                return await question(daemon)

        return anyio.run(run)


class DaemonClient:
    """`call` and `fetch` try again after passing faults, so they are for requests that are harmless to repeat."""

    def __init__(self, address: TableAddress) -> None:
        self._http = connection_to(address.url, address.token, address.ca_file)
        self.session = Session(HttpTransport(self._http), RETRY_S)
        self.table = Table(self.session, address.table)

    async def call(
        self,
        method: str,
        path: str,
        query: Query | None = None,
        body: Document | pa.Table | None = None,
        *,
        is_slow: bool = False,
    ) -> Document:
        timeouts = PATIENT if is_slow else PROMPT
        return await self.session.retry(lambda _: self._http.call(method, path, query, body, timeouts))

    async def fetch(self, path: str, query: Query) -> list[pa.RecordBatch]:
        async def attempt(_: object) -> list[pa.RecordBatch]:
            async with self._http.stream("GET", path, query) as batches:
                return [batch async for batch in batches]

        return await self.session.retry(attempt)
