"""Routes that list, define, describe and maintain tables."""

from typing import Any

from pydantic import create_model
from starlette.responses import Response

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.server.bodies import read_document
from rtd.server.jobs import shown_description, shown_job
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routes.schemas import Alteration, Definition, Description, Job, SnapshotSummary
from rtd.server.routing import Needs, RouteList

route = RouteList()
SnapshotId = create_model("SnapshotId", snapshot_id=int | None)
Snapshots = create_model("Snapshots", snapshots=list[SnapshotSummary])


class Created(Description):
    created: bool


class Altered(Description):
    job: Job | None


@route("GET", "/v1/tables", Needs.READ_ANY, gives=create_model("Tables", tables=list[str]))
async def list_tables(request: Request) -> Response:
    """List the tables."""
    names = await request.service.engine.list_tables()
    return json_reply({"tables": list(filter(request.grant.may_read, names))})


@route("GET", "/v1/tables/{table}", Needs.READ_TABLE, gives=Description)
async def describe(request: Request) -> Response:
    """Describe a table's schema, options and state, and its rows in memory and at each level."""
    return json_reply(await _description(request))


@route("PUT", "/v1/tables/{table}", Needs.ADMIN_NEW_TABLE, takes=Definition, gives=Created)
async def create(request: Request) -> Response:
    """Create a table. Repeating this is harmless."""
    definition = TableDefinition.from_json(await read_document(request))
    created = await request.service.engine.create_table(request.names["table"], definition)
    return json_reply(await _description(request) | {"created": created})


@route("PATCH", "/v1/tables/{table}", Needs.ADMIN_TABLE, takes=Alteration, gives=Altered, may_accept=True)
async def alter(request: Request) -> Response:
    """Add, rename, drop or widen columns, and set or reset options."""
    document = await read_document(request)
    wait = document.pop("wait", True)
    if not isinstance(wait, bool):
        raise InvalidInputError(f"the parameter wait must be true or false, not {wait!r}")
    changes = document.get("changes")
    if len(document) != 1 or not isinstance(changes, list) or not all(isinstance(change, dict) for change in changes):
        raise InvalidInputError('the body must be like {"changes": [{"add": {"name": "note", "type": "STRING"}}]}')
    table = await request.table()
    request.service.mirrors.check_alter(table.name, changes, request.grant)
    job = await table.alter(changes, wait=False)
    if job and wait:
        with request.service.refusing_at_stop():
            job = await table.running.jobs.find(job["id"]).outcome()
    altered = await _description(request) | {"job": job and shown_job(request.service, job)}
    return json_reply(altered, 202 if job and not wait else 200)


@route("DELETE", "/v1/tables/{table}", Needs.ADMIN_TABLE, gives=create_model("Dropped", dropped=str))
async def drop(request: Request) -> Response:
    """Drop a table and delete its files."""
    name = request.names["table"]
    await request.service.engine.drop_table(name)
    return json_reply({"dropped": name if "." in name else f"default.{name}"})


@route("POST", "/v1/tables/{table}/commit", Needs.WRITE_TABLE, gives=SnapshotId)
async def commit(request: Request) -> Response:
    """Make every acknowledged row visible to other engines."""
    table = await request.table()
    return json_reply({"snapshot_id": await table.commit()})


@route("POST", "/v1/tables/{table}/compact", Needs.ADMIN_TABLE, gives=SnapshotId)
async def compact(request: Request) -> Response:
    """Compact a table fully."""
    table = await request.table()
    return json_reply({"snapshot_id": await table.compact()})


@route("POST", "/v1/tables/{table}/takeover", Needs.ADMIN_TABLE, gives=SnapshotId)
async def takeover(request: Request) -> Response:
    """Claim a table from a daemon that is gone."""
    table = await request.table()
    return json_reply({"snapshot_id": await table.takeover()})


@route("POST", "/v1/tables/{table}/check", Needs.READ_TABLE, gives=create_model("Problems", problems=list[str]))
async def check(request: Request) -> Response:
    """Verify a table's files against the format's rules."""
    table = await request.table()
    return json_reply({"problems": [request.service.redact(problem) for problem in await table.check()]})


@route("POST", "/v1/tables/{table}/repair", Needs.ADMIN_TABLE, gives=create_model("Discarded", discarded=list[str]))
async def repair(request: Request) -> Response:
    """Discard the files that cannot be read, with their rows."""
    table = await request.table()
    return json_reply({"discarded": await table.repair()})


@route("GET", "/v1/tables/{table}/snapshots", Needs.READ_TABLE, gives=Snapshots)
async def snapshots(request: Request) -> Response:
    """List the snapshots that are kept."""
    table = await request.table()
    return json_reply({"snapshots": await table.snapshots()})


@route(
    "GET", "/v1/tables/{table}/producers/{producer}", Needs.READ_TABLE, gives=create_model("Last", sequence=int | None)
)
async def progress(request: Request) -> Response:
    """Find a producer's last durable sequence."""
    table = await request.table()
    return json_reply({"sequence": await table.progress(request.names["producer"])})


@route("GET", "/v1/tables/{table}/producers", Needs.READ_TABLE, gives=create_model("Horizon", remembered_from=int))
async def producer_horizon(request: Request) -> Response:
    """Find the offset from which on no write's producer has been forgotten to make room."""
    table = await request.table()
    return json_reply({"remembered_from": await table.producer_horizon()})


async def _description(request: Request) -> dict[str, Any]:
    table = await request.table()
    return shown_description(request, await table.describe())
