"""The transport to a daemon: each operation as a route, and small writes and lookups on the table's stream."""

import os
from contextlib import suppress
from datetime import date
from functools import lru_cache
from typing import Any, TypeVar, cast
from urllib.parse import quote

import pyarrow as pa

from rtd.client import ipc
from rtd.client.connection import PATIENT, PROMPT, Connection
from rtd.client.database import RETRY_S, Database
from rtd.client.transport import (
    ArrowRows,
    Batches,
    Document,
    EncodedParameters,
    Executed,
    Opening,
    TableCall,
    WriteResult,
)
from rtd.codecs.messages import StreamRequest, row_of
from rtd.errors import InvalidInputError, TooLargeError

T = TypeVar("T")

DEFAULT_URL = "http://127.0.0.1:8470"

_LOOKUP = StreamRequest("lookup")
# More keys would often find more than a stream carries, and so be looked up twice.
_STREAM_KEYS_MAX = 1024
_JSON_KEY_TYPES = (int, str, date)
# Python reserves the word that the route uses.
_PARAMETER_NAMES = {"start": "from"}


def connect(
    url: str | None = None,
    *,
    token: str | None = None,
    ca_file: str | os.PathLike[str] | None = None,
    retry_s: float = RETRY_S,
) -> Database:
    """The tables of a daemon, for use in `async with`. Nothing is sent until the first call.

    `url`, `token` and `ca_file` default to RTD_URL, RTD_TOKEN and RTD_CA_FILE. A call that fails for a reason that may
    pass is tried again for `retry_s` seconds.
    """
    return Database(HttpTransport(connection_to(url, token, ca_file)), retry_s)


def connection_to(url: str | None, token: str | None, ca_file: str | os.PathLike[str] | None) -> Connection:
    return Connection(
        url or os.environ.get("RTD_URL") or DEFAULT_URL,
        os.environ.get("RTD_TOKEN") if token is None else token,
        ca_file or os.environ.get("RTD_CA_FILE") or None,
    )


class HttpTransport:
    """It knows the routes and their replies. The `Connection` knows HTTP."""

    def __init__(self, connection: Connection) -> None:
        self._http = connection

    async def open(self) -> None:
        await self._http.open()

    async def close(self) -> None:
        await self._http.close()

    async def tables(self) -> list[str]:
        return list((await self._http.call("GET", "/v1/tables", timeouts=PATIENT))["tables"])

    async def create(self, table: str, definition: Document) -> None:
        await self._http.call("PUT", table_path(table), body=definition)

    async def drop(self, table: str) -> None:
        await self._http.call("DELETE", table_path(table), timeouts=PATIENT)

    def sql(self, query: str, parameters: EncodedParameters) -> Opening:
        # An older daemon refuses a body with any other member than the query.
        body: Document = {"query": query, "parameters": parameters} if parameters else {"query": query}
        return self._http.stream("POST", "/v1/sql", body=body)

    async def execute(self, query: str, parameters: EncodedParameters) -> Executed:
        return await self._http.execute("/v1/sql", {"query": query, "parameters": parameters, "write": True})

    async def call(self, table: str, operation: TableCall[T]) -> T:
        reply = await self._http.call(**_request_for(table, operation))
        return cast(T, reply[operation.reply_field] if operation.reply_field else reply)

    def stream(self, table: str, operation: TableCall[Batches]) -> Opening:
        return self._http.stream(**_request_for(table, operation))

    async def write(
        self,
        table: str,
        rows: ArrowRows,
        producer: str,
        sequence: int,
        *,
        delete: bool,
        committed: bool,
        evolve: bool = False,
    ) -> WriteResult:
        # The route says what is wrong with a producer or a sequence of another type.
        if not committed and not evolve and type(producer) is str and type(sequence) is int:
            request = StreamRequest("delete" if delete else "write", producer, sequence)
            if answer := await self._http.ask(table_path(table, "/stream"), request, rows):
                return WriteResult(answer.head.rows, answer.head.offset, answer.head.duplicate)
        query: Document = {
            "producer": producer,
            "sequence": sequence,
            "op": "delete" if delete else None,
            "ack": "committed" if committed else None,
            "evolve": "true" if evolve else None,
        }
        reply = await self._http.call("POST", table_path(table, "/rows"), query, rows)
        return WriteResult(reply["rows"], reply["offset"], reply["duplicate"])

    async def stage(
        self, table: str, job_id: str, rows: ArrowRows, producer: str, sequence: int, *, evolve: bool
    ) -> None:
        query: Document = {"producer": producer, "sequence": sequence, "evolve": evolve or None}
        await self._http.call("POST", table_path(table, f"/replaces/{job_id}/rows"), query, rows, PATIENT)

    async def lookup(self, table: str, keys: ArrowRows) -> pa.Table:
        if keys.num_rows <= _STREAM_KEYS_MAX:
            with suppress(TooLargeError):  # The route carries a result of any size, and repeats any other refusal.
                if answer := await self._http.ask(table_path(table, "/stream"), _LOOKUP, keys):
                    return ipc.decode_single(answer.rows)
        return await self._http.fetch(table_path(table, "/lookup"), keys)

    async def get(self, table: str, key: Document) -> list[Document] | None:
        for value in key.values():
            if type(value) not in _JSON_KEY_TYPES:
                return None
        answer = await self._http.ask(table_path(table, "/stream"), StreamRequest("get", key=key))
        if answer is None:
            return None
        if answer.rows:
            return list(ipc.decode_single(answer.rows).to_pylist())
        row = row_of(answer.head)
        return [] if row is None else [row]


def _request_for(table: str, operation: TableCall[Any]) -> dict[str, Any]:
    """The arguments of the `Connection` method that carries an operation."""
    method, _, route = operation.route.partition(" ")
    parameters = {}
    for name, value in operation.arguments.items():
        if (placeholder := "{" + name + "}") in route:
            route = route.replace(placeholder, quote(value, safe=""))
        elif value is not None:
            parameters[_PARAMETER_NAMES.get(name, name)] = value
    return {
        "method": method,
        "path": table_path(table, route),
        "query" if method == "GET" else "body": parameters or None,
        "timeouts": PROMPT if operation.is_prompt else PATIENT,
    }


@lru_cache(256)
def table_path(table: str, route: str = "") -> str:
    # The daemon checks names, but these would lead to another route.
    if not table.strip("."):
        raise InvalidInputError(f"{table!r} is not a table name; write it like orders or shop.orders")
    return f"/v1/tables/{quote(table, safe='')}{route}"
