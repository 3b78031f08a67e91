"""The transport to a daemon: each operation as a route, and small writes and lookups on the table's stream."""

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import date
from functools import lru_cache
from urllib.parse import quote

import pyarrow as pa

from rtd.client import ipc
from rtd.client.connection import PATIENT, PROMPT, Connection
from rtd.client.database import RETRY_S, Database
from rtd.client.transport import ArrowRows, Document, Opening, WriteResult
from rtd.codecs.messages import Request, row_of
from rtd.errors import InvalidInputError, TooLargeError

DEFAULT_URL = "http://127.0.0.1:8470"

_LOOKUP = Request("lookup")
# More keys would often find more than a stream carries, and so be looked up twice.
_STREAM_KEYS_MAX = 1024
_JSON_KEY_TYPES = (int, str, date)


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

    async def alter(self, table: str, changes: list[Document]) -> None:
        await self._http.call("PATCH", table_path(table), body={"changes": changes}, timeouts=PATIENT)

    async def describe(self, table: str) -> Document:
        return await self._http.call("GET", table_path(table))

    async def snapshots(self, table: str) -> list[Document]:
        return list((await self._http.call("GET", table_path(table, "/snapshots"), timeouts=PATIENT))["snapshots"])

    async def check(self, table: str) -> list[str]:
        return list((await self._http.call("POST", table_path(table, "/check"), timeouts=PATIENT))["problems"])

    async def repair(self, table: str) -> list[str]:
        return list((await self._http.call("POST", table_path(table, "/repair"), timeouts=PATIENT))["discarded"])

    async def commit(self, table: str) -> int | None:
        return await self._snapshot_after(table_path(table, "/commit"))

    async def compact(self, table: str) -> int | None:
        return await self._snapshot_after(table_path(table, "/compact"))

    async def takeover(self, table: str) -> int | None:
        return await self._snapshot_after(table_path(table, "/takeover"))

    async def progress(self, table: str, producer: str) -> int | None:
        reply = await self._http.call("GET", table_path(table, f"/producers/{quote(producer, safe='')}"))
        sequence: int | None = reply["sequence"]
        return sequence

    async def count(self, table: str, where: str | None, committed: bool) -> int:
        query = {"where": where, "committed": committed}
        return int((await self._http.call("GET", table_path(table, "/count"), query, timeouts=PATIENT))["count"])

    async def write(
        self, table: str, rows: ArrowRows, producer: str, sequence: int, *, delete: bool, committed: bool
    ) -> WriteResult:
        # The route says what is wrong with a producer or a sequence of another type.
        if not committed and type(producer) is str and type(sequence) is int:
            request = Request("delete" if delete else "write", producer, sequence)
            if answer := await self._http.ask(table_path(table, "/stream"), request, rows):
                return WriteResult(answer[0].rows, answer[0].offset, answer[0].duplicate)
        query: Document = {"producer": producer, "sequence": sequence}
        if delete:
            query["op"] = "delete"
        if committed:
            query["ack"] = "committed"
        reply = await self._http.call("POST", table_path(table, "/rows"), query, rows)
        return WriteResult(reply["rows"], reply["offset"], reply["duplicate"])

    async def lookup(self, table: str, keys: ArrowRows) -> pa.Table:
        if keys.num_rows <= _STREAM_KEYS_MAX:
            with suppress(TooLargeError):  # The route carries a result of any size, and repeats any other refusal.
                if answer := await self._http.ask(table_path(table, "/stream"), _LOOKUP, keys):
                    return ipc.decode_single(answer[1])
        return await self._http.fetch(table_path(table, "/lookup"), keys)

    async def get(self, table: str, key: Document) -> list[Document] | None:
        for value in key.values():
            if type(value) not in _JSON_KEY_TYPES:
                return None
        answer = await self._http.ask(table_path(table, "/stream"), Request("get", key=key))
        if answer is None:
            return None
        reply, rows = answer
        if rows:
            return list(ipc.decode_single(rows).to_pylist())
        row = row_of(reply)
        return [] if row is None else [row]

    def scan(
        self,
        table: str,
        where: str | None,
        columns: Sequence[str] | None,
        limit: int | None,
        snapshot: int | None,
        committed: bool,
    ) -> Opening:
        asked = {"where": where, "columns": columns, "limit": limit, "snapshot": snapshot, "committed": committed}
        body = {key: value for key, value in asked.items() if value is not None}
        return self._http.stream("POST", table_path(table, "/scan"), body=body)

    def changes(self, table: str, start: int | None, initial: bool, follow: bool) -> Opening:
        query = {"from": start, "initial": initial, "follow": "true" if follow else "false"}
        # An idle feed sends heartbeats, so silence means a dead connection.
        return self._http.stream("GET", table_path(table, "/changes"), query, timeouts=PROMPT)

    def sql(self, query: str) -> Opening:
        return self._http.stream("POST", "/v1/sql", body={"query": query})

    async def _snapshot_after(self, path: str) -> int | None:
        snapshot_id: int | None = (await self._http.call("POST", path, timeouts=PATIENT))["snapshot_id"]
        return snapshot_id


@lru_cache(256)
def table_path(table: str, route: str = "") -> str:
    # The daemon checks names, but these would lead to another route.
    if not table.strip("."):
        raise InvalidInputError(f"{table!r} is not a table name; write it like orders or shop.orders")
    return f"/v1/tables/{quote(table, safe='')}{route}"
