"""Routes that write and read rows."""

from collections.abc import Mapping
from contextlib import AsyncExitStack, aclosing
from typing import Any

from starlette.responses import Response

from rtd.codecs.decoding import QUERY_NAMES, ReadOptions
from rtd.codecs.decoding.options import DEFAULT_OPTIONS
from rtd.codecs.media import ARROW, CSV, DEBEZIUM, JSON, NDJSON, TSV
from rtd.errors import InvalidInputError
from rtd.rows.batches import empty
from rtd.server.access import Scope
from rtd.server.bodies import Body, check_media_type, read_document
from rtd.server.call import Call
from rtd.server.debezium import EVENT_OPTIONS, has_events, write_body_of_events
from rtd.server.openapi import shape_of
from rtd.server.replies import json_reply
from rtd.server.routing import Parameter, Route, find_parameter
from rtd.server.shapes import ANYTHING, BOOLEAN, INTEGER, TEXT, list_of, record
from rtd.server.streaming import ESCAPE_FORMULAS, ROW_TYPES, RowStream, negotiate
from rtd.sources.debezium.writing import give_way_to_events

# The others are no valid document until they end.
_FOLLOWABLE_TYPES = (NDJSON, ARROW, CSV, TSV)

# `ReadOptions` checks their values.
_READ_OPTIONS = tuple(
    Parameter(name, list if name == "null" else str, f"How to read the body, as `rtd write --{name}`.")
    for name in sorted(QUERY_NAMES)
)
_WHERE = Parameter("where", str, "A SQL condition.")
_COMMITTED = Parameter("committed", bool, "Read files only, as other engines do.")
_SCAN = {
    parameter.name: parameter
    for parameter in (
        _WHERE,
        Parameter("columns", str, "Column names, separated by commas."),
        Parameter("limit", int, "The most rows to return."),
        Parameter("snapshot", int, "Read this snapshot plus memory; with committed=true, this snapshot alone."),
        _COMMITTED,
    )
}
_WRITE = (
    Parameter("op", ("upsert", "delete"), "Upsert the rows (the default, given a primary key), or delete these keys."),
    Parameter("producer", str, "The sender's name. With `sequence`, it makes a retry harmless."),
    Parameter("sequence", int, "Rises with each request of a producer."),
    Parameter("first_sequence", int, "Skip the request unless every sequence from this one to `sequence` is new."),
    Parameter("ack", ("durable", "committed"), "Reply once the rows are in the log (the default), or in a snapshot."),
)


async def write(call: Call) -> Response:
    query = call.query
    if ("producer" in query) != ("sequence" in query):
        raise InvalidInputError("producer and sequence go together; give both or neither")
    table = await call.table()
    if has_events(call):
        result = await write_body_of_events(call, table)
    else:
        if query.get("op") == "upsert" and not table.schema.primary_keys:
            raise InvalidInputError(f"{table.name} has no primary key to upsert by; leave out op to append")
        form = _form_of_body(call)
        async with Body(call) as body:
            rows = await body.rows(table.schema, *form)
            await give_way_to_events(call.service.engine, table)
            result = await table.write(
                rows,
                delete=query.get("op") == "delete",
                producer=query.get("producer"),
                sequence=query.get("sequence"),
                first_sequence=query.get("first_sequence"),
            )
    if query.get("ack") == "committed":
        await table.commit_write(result)
    return json_reply({"rows": result.rows, "offset": result.offset, "duplicate": result.duplicate})


async def lookup(call: Call) -> None:
    media_type = negotiate(call.headers.get("accept"))
    table = await call.table()
    form = _form_of_body(call)
    async with AsyncExitStack() as stack:
        async with Body(call) as body:
            keys = await body.rows(table.schema, *form)
            batches = await stack.enter_async_context(aclosing(table.find(keys)))
            batch = await anext(batches)
        stream = RowStream(call, media_type, batch.schema, {})
        await stream.write(batch)
        async for batch in batches:
            await stream.write(batch)
    await stream.finish()


async def scan(call: Call) -> None:
    await _scan(call, {name: value for name, value in call.query.items() if name in _SCAN})


async def scan_by_post(call: Call) -> None:
    asked = {name: value for name, value in (await read_document(call)).items() if value is not None}
    for name, value in asked.items():
        listed = name == "columns" and isinstance(value, list)
        for item in value if listed else [value]:
            find_parameter(_SCAN, name).check(item)
    await _scan(call, asked)


async def count(call: Call) -> Response:
    return json_reply({"count": await (await call.table()).count(**call.query)})


async def changes(call: Call) -> None:
    query = call.query
    service = call.service
    initial = query.get("initial", False)
    follow = query.get("follow", True)
    media_type = negotiate(call.headers.get("accept"), _FOLLOWABLE_TYPES if follow else ROW_TYPES)
    table = await call.table()
    with service.until_stop():
        async with table.changes(query.get("from"), initial=initial, follow=follow) as feed:
            stream = RowStream(call, media_type, feed.schema, {"rtd-offset": feed.offset})
            # The first change may be long in coming, so a heartbeat takes the schema out now. Not ahead of initial
            # rows, though: there it would say that they are over.
            if follow and not initial:
                await stream.write(empty(feed.schema))
            if follow:
                await stream.flush()
            async for batch in feed:
                service.access.check(call.headers, call.route.scope)  # The token may have been revoked since.
                await stream.write(batch)
                if follow:
                    await stream.flush()
        await stream.finish()


async def _scan(call: Call, asked: Mapping[str, Any]) -> None:
    media_type = negotiate(call.headers.get("accept"))
    table = await call.table()
    if isinstance(columns := asked.get("columns"), str):
        known = {field.name for field in table.schema.fields}
        asked = {**asked, "columns": [name if name in known else name.strip() for name in columns.split(",")]}
    async with table.scan(**asked) as rows:
        stream = RowStream(call, media_type, rows.schema, {"rtd-snapshot": rows.snapshot_id, "rtd-offset": rows.offset})
        async for batch in rows:
            await stream.write(batch)
    await stream.finish()


def _form_of_body(call: Call) -> tuple[str, str | None, ReadOptions]:
    """Its media type, encoding and options. They are checked first, so that an unreadable body is not waited for."""
    check_media_type(call, ROW_TYPES)
    plain = QUERY_NAMES.isdisjoint(call.query)
    options = DEFAULT_OPTIONS if plain else ReadOptions.from_query(call.query)
    return call.headers["content-type"], call.headers.get("content-encoding"), options


_ROWS = dict.fromkeys(ROW_TYPES, ANYTHING) | {JSON: list_of({"type": "object"})}
_SCAN_BODY = {name: shape_of(parameter) for name, parameter in _SCAN.items()} | {
    "columns": {"oneOf": [list_of(TEXT), TEXT]}
}
_SCAN_HEADERS = {
    "rtd-snapshot": "The snapshot that was read. Absent if the table has none.",
    "rtd-offset": "The scan holds every change below this offset, and no other.",
}

ROUTES = (
    Route(
        "POST",
        "/v1/tables/{table}/rows",
        Scope.WRITE,
        write,
        "Append, upsert or delete rows, all or none",
        (*_WRITE, *_READ_OPTIONS, *EVENT_OPTIONS),
        takes=_ROWS | {DEBEZIUM: ANYTHING},
        gives={JSON: record(rows=INTEGER, offset=INTEGER, duplicate=BOOLEAN)},
    ),
    Route(
        "POST",
        "/v1/tables/{table}/lookup",
        Scope.READ,
        lookup,
        "The rows that have the given keys",
        (ESCAPE_FORMULAS, *_READ_OPTIONS),
        takes=_ROWS,
        gives=_ROWS,
    ),
    Route(
        "GET",
        "/v1/tables/{table}/rows",
        Scope.READ,
        scan,
        "Scan, with every acknowledged write",
        (*_SCAN.values(), ESCAPE_FORMULAS),
        gives=_ROWS,
        reply_headers=_SCAN_HEADERS,
    ),
    Route(
        "POST",
        "/v1/tables/{table}/scan",
        Scope.READ,
        scan_by_post,
        "Scan, with a filter that is too long for a URL",
        (ESCAPE_FORMULAS,),
        takes={JSON: record(_SCAN_BODY)},
        gives=_ROWS,
        reply_headers=_SCAN_HEADERS,
    ),
    Route(
        "GET",
        "/v1/tables/{table}/count",
        Scope.READ,
        count,
        "Count rows",
        (_WHERE, _COMMITTED),
        gives={JSON: record(count=INTEGER)},
    ),
    Route(
        "GET",
        "/v1/tables/{table}/changes",
        Scope.READ,
        changes,
        "Follow acknowledged changes, in order",
        (
            Parameter("from", int, "The offset to start at. Default: now."),
            Parameter("initial", bool, "Send the current rows first, without offsets."),
            Parameter("follow", bool, "With false, end at the latest change. Default: true."),
            ESCAPE_FORMULAS,
        ),
        gives=_ROWS,
        reply_headers={"rtd-offset": "The offset at which the changes start."},
    ),
)
