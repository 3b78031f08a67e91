"""Routes that write and read rows. An upsert over HTTP begins in `write`."""

import re
from collections.abc import Awaitable, Callable, Iterable
from contextlib import AsyncExitStack, aclosing
from functools import partial
from typing import Any, Literal, TypeVar

import pyarrow as pa
from pydantic import Field, create_model
from starlette.responses import Response

from rtd.access import Scope
from rtd.codecs import decoding
from rtd.codecs.media import ARROW, CSV, DEBEZIUM, JSON, NDJSON, READABLE, TSV, WRITABLE
from rtd.engine import Table, WriteResult
from rtd.engine.evolution import replace_evolving, write_evolving
from rtd.errors import InvalidInputError
from rtd.rows.batches import empty
from rtd.server.bodies import Body, check_media_type, read_parameters
from rtd.server.jobs import job_reply
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routing import AsOf, Condition, Count, Needs, Parameters, RouteList, Switch
from rtd.server.row_replies import RowStream, negotiate
from rtd.sources import debezium
from rtd.sources.debezium.writing import wait_for_debezium_retry, write_events

route = RouteList()
T = TypeVar("T")
Model = TypeVar("Model", bound=type[Parameters])
Written = create_model("Written", rows=int, offset=int, duplicate=bool)
Form = tuple[str, str | None, decoding.ReadOptions]

ROWS_IN = dict.fromkeys(READABLE, Any) | {JSON: list[dict[str, Any]]}
ROWS_OUT = dict.fromkeys(WRITABLE, Any) | {JSON: list[dict[str, Any]]}
# A reply in any other format is no valid document until it ends.
_FOLLOWABLE_TYPES = (NDJSON, ARROW, CSV, TSV)
_EMPTY_ARRAY = re.compile(rb"\s{0,100}\[\s{0,100}\]\s{0,100}")
_FOR_EVENTS_ONLY = debezium.QUERY_NAMES - decoding.QUERY_NAMES
_FOR_ROWS_ONLY = (decoding.QUERY_NAMES - debezium.QUERY_NAMES) | {"op", "evolve"}
_SCAN_HEADERS = {
    "rtd-snapshot": "The snapshot that was read. It is absent if the table has none.",
    "rtd-offset": "The scan holds every change below this offset, and no other.",
}


def with_read_options(names: Iterable[str]) -> Callable[[Model], Model]:
    """Add the options that say how to read a body. `ReadOptions` and `EventOptions` name them, and check their text."""
    fields: dict[str, Any] = {}
    for name in sorted(names):
        field = Field(None, alias=name, description=f"How to read the body, as `rtd write --{name}`.")
        fields[name.replace("-", "_")] = (list[str] | None if name == "null" else str | None, field)
    return lambda model: create_model(model.__name__, __base__=model, **fields)  # type: ignore[return-value]


class SequenceQuery(Parameters):
    producer: str | None = Field(None, description="The sender's name. With `sequence`, it makes a retry harmless.")
    sequence: Count | None = Field(None, description="A number that rises with each request of a producer.")


@with_read_options(decoding.QUERY_NAMES | debezium.QUERY_NAMES)
class WriteQuery(SequenceQuery):
    op: Literal["upsert", "delete", "replace"] | None = Field(
        None,
        description="Upsert the rows, which is the default given a primary key, or delete these keys. "
        "A replace puts them in the place of the table's rows, and its reply is a job.",
    )
    where: Condition | None = Field(None, description="With op=replace, replace only the rows of this SQL condition.")
    first_sequence: Count | None = Field(
        None, description="Skip the request unless every sequence from this one to `sequence` is new."
    )
    ack: Literal["durable", "committed"] = Field(
        "durable", description="Reply once the rows are in the log, or only once they are in a snapshot."
    )
    evolve: Switch = Field(False, description="Add columns and widen types as the rows need. It takes the admin scope.")


class ReplyQuery(Parameters):
    escape_formulas: Switch = Field(True, description="In CSV and TSV, put ' before text that a spreadsheet would run.")


@with_read_options(decoding.QUERY_NAMES)
class LookupQuery(ReplyQuery):
    pass


class CountQuery(Parameters):
    where: str | None = Field(None, description="A SQL condition.")
    committed: Switch = Field(False, description="Read files only, as other engines do.")
    as_of: AsOf | None = Field(None, description="Read the table as it was at a snapshot's id, a tag or an ISO time.")


class SnapshotQuery(CountQuery):
    snapshot: Count | None = Field(None, description="Read this snapshot plus memory, or with `committed`, it alone.")


class ScanDocument(SnapshotQuery):
    columns: list[str] | str | None = Field(None, description="Column names, in a list or separated by commas.")
    limit: Count | None = Field(None, description="The most rows to return.")


class ScanQuery(ReplyQuery, ScanDocument):
    columns: str | None = Field(None, description="Column names, separated by commas.")


class ChangesQuery(ReplyQuery):
    start: Count | None = Field(None, alias="from", description="The offset to start at. The default is now.")
    initial: Switch = Field(False, description="Send the current rows first, without offsets.")
    follow: Switch = Field(True, description="With false, end at the latest change.")


@route("POST", "/v1/tables/{table}/rows", Needs.WRITE_TABLE, takes=ROWS_IN | {DEBEZIUM: Any}, gives=Written)
async def write(request: Request, query: WriteQuery) -> Response:
    """Append, upsert, delete or replace rows, all or none."""
    if (query.producer is None) != (query.sequence is None):
        raise InvalidInputError("producer and sequence go together; give both or neither")
    if query.where is not None and query.op != "replace":
        raise InvalidInputError("the parameter where needs op=replace; to delete by a condition, post it to /delete")
    table = await request.table()
    # Each kind of write asks again once it has its body, since a mirror may have taken the table meanwhile.
    request.check_not_mirrored(table)
    if query.op == "replace":
        return job_reply(request, await _replace(request, query, table))
    if request.media_type == DEBEZIUM:
        result = await _write_events(request, query, table)
    else:
        result = await _write_rows(request, query, table)
    if query.ack == "committed":
        await table.commit_write(result)
    return json_reply({"rows": result.rows, "offset": result.offset, "duplicate": result.duplicate})


async def _write_rows(request: Request, query: WriteQuery, table: Table) -> WriteResult:
    if misplaced := _FOR_EVENTS_ONLY.intersection(request.parameters):
        raise InvalidInputError(f"the parameter {min(misplaced)} needs Content-Type {DEBEZIUM}")
    if query.op == "upsert" and not table.schema.primary_keys:
        raise InvalidInputError(f"{table.name} has no primary key to upsert by; leave out op to append")
    if query.evolve:
        return await _write_evolving(request, query, table)
    form = _form_of_body(request)
    async with Body(request) as body:
        rows = await body.rows(table.schema, *form)
        request.check_not_mirrored(table)
        await wait_for_debezium_retry(request.service.engine, table)
        return await table.write(
            rows,
            delete=query.op == "delete",
            producer=query.producer,
            sequence=query.sequence,
            first_sequence=query.first_sequence,
        )


async def _write_evolving(request: Request, query: WriteQuery, table: Table) -> WriteResult:
    request.require(Scope.ADMIN)
    if query.op == "delete":
        raise InvalidInputError("a delete changes no columns; leave out evolve")
    form = _form_of_body(request)
    write = partial(
        write_evolving, table, producer=query.producer, sequence=query.sequence, first_sequence=query.first_sequence
    )
    async with Body(request) as body:
        request.check_not_mirrored(table)
        await wait_for_debezium_retry(request.service.engine, table)
        return await _take_evolved(body, form, table, write)


async def _take_evolved(body: Body, form: Form, table: Table, take: Callable[[pa.Table], Awaitable[T]]) -> T:
    while True:
        schema = table.schema
        rows = await body.evolved_rows(schema, *form)
        try:
            return await take(rows)
        except InvalidInputError:
            # Another writer may have given a new column another type, as which the text can still be read.
            if table.schema.id == schema.id:
                raise


async def _replace(request: Request, query: WriteQuery, table: Table) -> dict[str, Any]:
    if misplaced := (_FOR_EVENTS_ONLY | {"first_sequence"}).intersection(request.parameters):
        raise InvalidInputError(f"the parameter {min(misplaced)} does not apply to op=replace")
    replace = partial(replace_evolving, table) if query.evolve else table.jobs.replace
    take = partial(replace, where=query.where, producer=query.producer, sequence=query.sequence)
    return await take_new_rows(request, table, take, evolve=query.evolve)


async def take_new_rows(
    request: Request, table: Table, take: Callable[[pa.Table | pa.RecordBatch], Awaitable[T]], *, evolve: bool
) -> T:
    """Hand the body's rows to a replace. Their memory is held until it has taken them."""
    if evolve:
        request.require(Scope.ADMIN)
    form = _form_of_body(request)
    async with Body(request) as body:
        request.check_not_mirrored(table)
        is_empty_array = _EMPTY_ARRAY.fullmatch(body.data) is not None

        async def take_unless_blank(rows: pa.Table | pa.RecordBatch) -> T:
            # A write takes blank text for no rows. Here it may be an export that failed, and would empty the table.
            names_columns = rows.num_columns and "names" not in request.parameters
            if not (rows.num_rows or names_columns or is_empty_array):
                raise InvalidInputError(f"the body has no rows; to replace the old rows with none, send [] as {JSON}")
            return await take(rows)

        with request.service.refusing_at_stop():
            if evolve:
                return await _take_evolved(body, form, table, take_unless_blank)
            return await take_unless_blank(await body.rows(table.schema, *form))


async def _write_events(request: Request, query: WriteQuery, table: Table) -> WriteResult:
    if misplaced := _FOR_ROWS_ONLY.intersection(request.parameters):
        raise InvalidInputError(f"the parameter {min(misplaced)} does not apply to Content-Type {DEBEZIUM}")
    encoding = request.headers.get("content-encoding")
    options = debezium.EventOptions.from_query(request.parameters)
    async with Body(request) as body:
        request.check_not_mirrored(table)
        events = await body.decode(
            lambda data, limit: debezium.decode_body(data, table.schema, options, limit_bytes=limit, encoding=encoding)
        )
        engine = request.service.engine
        return await write_events(engine, table, events, producer=query.producer, sequence=query.sequence)


@route("POST", "/v1/tables/{table}/lookup", Needs.READ_TABLE, takes=ROWS_IN, gives=ROWS_OUT)
async def lookup(request: Request, query: LookupQuery) -> None:
    """Find the rows that have the given keys."""
    media_type = negotiate(request.headers.get("accept"))
    table = await request.table()
    form = _form_of_body(request)
    async with AsyncExitStack() as stack:
        # The body's memory is given back once the lookup has taken the keys, so that a slow reader cannot hold it.
        async with Body(request) as body:
            keys = await body.rows(table.schema, *form)
            batches = await stack.enter_async_context(aclosing(table.find(keys)))
            batch = await anext(batches)
        stream = RowStream(request, media_type, batch.schema, escape_formulas=query.escape_formulas)
        await stream.write(batch)
        async for batch in batches:
            await stream.write(batch)
    await stream.finish()


def _form_of_body(request: Request) -> Form:
    """Return the body's media type, encoding and options. They are checked first, so that no bad body is waited for."""
    check_media_type(request, READABLE)
    options = decoding.ReadOptions.from_query(request.parameters)
    return request.headers["content-type"], request.headers.get("content-encoding"), options


@route("GET", "/v1/tables/{table}/rows", Needs.READ_TABLE, gives=ROWS_OUT, reply_headers=_SCAN_HEADERS)
async def scan(request: Request, query: ScanQuery) -> None:
    """Scan a table, with every acknowledged write."""
    await _scan(request, query, query.escape_formulas)


@route(
    "POST", "/v1/tables/{table}/scan", Needs.READ_TABLE, takes=ScanDocument, gives=ROWS_OUT, reply_headers=_SCAN_HEADERS
)
async def scan_by_post(request: Request, query: ReplyQuery) -> None:
    """Scan a table, with a filter that is too long for a URL."""
    await _scan(request, await read_parameters(request, ScanDocument), query.escape_formulas)


async def _scan(request: Request, asked: ScanDocument, escape_formulas: bool) -> None:
    media_type = negotiate(request.headers.get("accept"))
    table = await request.table()
    columns = asked.columns
    if isinstance(columns, str):
        known = {field.name for field in table.schema.fields}
        columns = [name if name in known else name.strip() for name in columns.split(",")]
    async with table.scan(asked.where, columns, asked.limit, asked.snapshot, asked.committed, asked.as_of) as rows:
        headers = {"rtd-snapshot": rows.snapshot_id, "rtd-offset": rows.offset}
        stream = RowStream(request, media_type, rows.schema, headers, escape_formulas=escape_formulas)
        async for batch in rows:
            await stream.write(batch)
    await stream.finish()


@route("GET", "/v1/tables/{table}/count", Needs.READ_TABLE, gives=create_model("Counted", count=int))
async def count(request: Request, query: CountQuery) -> Response:
    """Count a table's rows."""
    table = await request.table()
    return json_reply({"count": await table.count(where=query.where, committed=query.committed, as_of=query.as_of)})


@route(
    "GET",
    "/v1/tables/{table}/changes",
    Needs.READ_TABLE,
    gives=ROWS_OUT,
    reply_headers={"rtd-offset": "The offset at which the changes start."},
)
async def changes(request: Request, query: ChangesQuery) -> None:
    """Follow a table's acknowledged changes, in order."""
    media_type = negotiate(request.headers.get("accept"), _FOLLOWABLE_TYPES if query.follow else WRITABLE)
    table = await request.table()
    with request.service.until_stop():
        async with table.changes(query.start, initial=query.initial, follow=query.follow) as feed:
            headers = {"rtd-offset": feed.offset}
            stream = RowStream(request, media_type, feed.schema, headers, escape_formulas=query.escape_formulas)
            # The first change may be long in coming, so an empty batch takes the schema out now. It must not go ahead
            # of initial rows, because there it says that they are over.
            if query.follow and not query.initial:
                await stream.write(empty(feed.schema))
            if query.follow:
                await stream.flush()
            async for batch in feed:
                request.require(Scope.READ)  # The token may have been revoked since.
                await stream.write(batch)
                if query.follow:
                    await stream.flush()
        await stream.finish()
