"""Routes that list, define, describe and maintain tables."""

from typing import Any

from starlette.responses import Response

from rtd.codecs.media import JSON
from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.server import shapes
from rtd.server.access import Scope
from rtd.server.bodies import read_document
from rtd.server.call import Call
from rtd.server.replies import json_reply
from rtd.server.routing import Route
from rtd.server.shapes import BOOLEAN, INTEGER, TEXT, list_of, nullable, record


async def list_tables(call: Call) -> Response:
    return json_reply({"tables": await call.service.engine.list_tables()})


async def describe(call: Call) -> Response:
    return json_reply(await _description(call))


async def create(call: Call) -> Response:
    definition = TableDefinition.from_json(await read_document(call))
    created = await call.service.engine.create_table(call.names["table"], definition)
    return json_reply(await _description(call) | {"created": created})


async def alter(call: Call) -> Response:
    document = await read_document(call)
    changes = document.get("changes")
    if len(document) != 1 or not isinstance(changes, list) or not all(isinstance(change, dict) for change in changes):
        raise InvalidInputError('the body must be like {"changes": [{"add": {"name": "note", "type": "STRING"}}]}')
    await (await call.table()).alter(changes)
    return json_reply(await _description(call))


async def drop(call: Call) -> Response:
    name = call.names["table"]
    await call.service.engine.drop_table(name)
    return json_reply({"dropped": name if "." in name else f"default.{name}"})


async def commit(call: Call) -> Response:
    return json_reply({"snapshot_id": await (await call.table()).commit()})


async def compact(call: Call) -> Response:
    return json_reply({"snapshot_id": await (await call.table()).compact()})


async def takeover(call: Call) -> Response:
    return json_reply({"snapshot_id": await (await call.table()).takeover()})


async def check(call: Call) -> Response:
    return json_reply({"problems": list(map(call.service.redact, await (await call.table()).check()))})


async def repair(call: Call) -> Response:
    return json_reply({"discarded": await (await call.table()).repair()})


async def snapshots(call: Call) -> Response:
    return json_reply({"snapshots": await (await call.table()).snapshots()})


async def progress(call: Call) -> Response:
    return json_reply({"sequence": await (await call.table()).progress(call.names["producer"])})


async def _description(call: Call) -> dict[str, Any]:
    description = await (await call.table()).describe()
    if sources := call.service.sources.describe(description["name"]):
        description["sources"] = sources
    return description | {"problem": description["problem"] and call.service.redact(description["problem"])}


ROUTES = (
    Route("GET", "/v1/tables", Scope.READ, list_tables, "List the tables", gives={JSON: record(tables=list_of(TEXT))}),
    Route(
        "GET",
        "/v1/tables/{table}",
        Scope.READ,
        describe,
        "A table's schema, options, state, and rows in memory and at each level",
        gives={JSON: shapes.DESCRIPTION},
    ),
    Route(
        "PUT",
        "/v1/tables/{table}",
        Scope.ADMIN,
        create,
        "Create a table. Repeating this is harmless",
        takes={JSON: shapes.DEFINITION},
        gives={JSON: {"allOf": [shapes.DESCRIPTION, record(created=BOOLEAN)]}},
    ),
    Route(
        "PATCH",
        "/v1/tables/{table}",
        Scope.ADMIN,
        alter,
        "Add, rename, drop or widen columns",
        takes={JSON: shapes.ALTERATION},
        gives={JSON: shapes.DESCRIPTION},
    ),
    Route(
        "DELETE",
        "/v1/tables/{table}",
        Scope.ADMIN,
        drop,
        "Drop a table and delete its files",
        gives={JSON: record(dropped=TEXT)},
    ),
    Route(
        "POST",
        "/v1/tables/{table}/commit",
        Scope.WRITE,
        commit,
        "Make every acknowledged row visible to other engines",
        gives={JSON: shapes.SNAPSHOT_ID},
    ),
    Route(
        "POST", "/v1/tables/{table}/compact", Scope.ADMIN, compact, "Compact fully", gives={JSON: shapes.SNAPSHOT_ID}
    ),
    Route(
        "POST",
        "/v1/tables/{table}/takeover",
        Scope.ADMIN,
        takeover,
        "Claim a table from a daemon that is gone",
        gives={JSON: shapes.SNAPSHOT_ID},
    ),
    Route(
        "POST",
        "/v1/tables/{table}/check",
        Scope.READ,
        check,
        "Verify the table's files against the format's rules",
        gives={JSON: record(problems=list_of(TEXT))},
    ),
    Route(
        "POST",
        "/v1/tables/{table}/repair",
        Scope.ADMIN,
        repair,
        "Discard the files that cannot be read, with their rows",
        gives={JSON: record(discarded=list_of(TEXT))},
    ),
    Route(
        "GET",
        "/v1/tables/{table}/snapshots",
        Scope.READ,
        snapshots,
        "List the snapshots that are kept",
        gives={JSON: record(snapshots=list_of(shapes.SNAPSHOT))},
    ),
    Route(
        "GET",
        "/v1/tables/{table}/producers/{producer}",
        Scope.READ,
        progress,
        "A producer's last durable sequence",
        gives={JSON: record(sequence=nullable(INTEGER))},
    ),
)
