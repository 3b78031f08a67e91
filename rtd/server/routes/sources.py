"""Routes that list, add, change, restart and remove sources, and copy or verify a mirror's table."""

from typing import Literal

from pydantic import Field, create_model
from starlette.responses import Response

from rtd.errors import InvalidInputError
from rtd.server.bodies import read_document, read_parameters
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routes.schemas import Mirror, SourceDescription, Verification
from rtd.server.routing import Needs, Parameters, RouteList, Switch

route = RouteList()
Removed = create_model("Removed", removed=str, declared=bool, failure=str | None)


class ListQuery(Parameters):
    table: str | None = Field(None, description="List only the sources of the table with this name, here or upstream.")


class Amendment(Parameters):
    url: str | None = Field(
        None, repr=False, description="Another URL of the same database and user. It drops `password`."
    )
    password: str | None = Field(None, repr=False)
    tables: list[str] = Field([], description="More tables.")
    schemas: list[str] = Field([], description="More schemas.")
    without: list[str] = Field([], description="Tables to take out, by their names in rtd or in PostgreSQL.")
    exclude: list[str] = Field([], description="More columns to leave out.")
    include: list[str] = Field([], description="Columns to leave out no longer.")
    types: dict[str, str | None] = Field({}, description="Types for columns. A null takes a column's entry out.")
    confirm: Literal["logged", "committed"] | None = None


class RemoveQuery(Parameters):
    force: Switch = Field(False, description="Remove the source even if its slot cannot be dropped.")


@route("GET", "/v1/sources", Needs.READ_ALL, gives=create_model("Sources", sources=list[SourceDescription]))
async def list_sources(request: Request, query: ListQuery) -> Response:
    """List the sources."""
    sources = request.service.sources
    return json_reply({"sources": sources.describe() if query.table is None else sources.with_table(query.table)})


@route("GET", "/v1/sources/{source}", Needs.READ_ALL, gives=SourceDescription)
async def describe_source(request: Request) -> Response:
    """Describe a source's state, lag, position and last error."""
    return json_reply(request.service.sources.describe_one(request.names["source"]))


@route("PUT", "/v1/sources/{source}", Needs.ADMIN_ALL, takes=Mirror, gives=SourceDescription)
async def add_source(request: Request) -> Response:
    """Mirror PostgreSQL tables, or replace the given keys of a mirror's settings. Repeating this is harmless."""
    document = await read_document(request)
    # librdkafka's settings can load a library or run a command, which is more than any token should allow.
    if document.get("type") != "postgres":
        raise InvalidInputError('"type" must be "postgres"; any other source belongs in the configuration file')
    await request.service.sources.add(request.names["source"], document)
    return await describe_source(request)


@route("PATCH", "/v1/sources/{source}", Needs.ADMIN_ALL, takes=Amendment, gives=SourceDescription)
async def amend_source(request: Request) -> Response:
    """Add to a mirror's settings, or take tables out of it. Repeating this is harmless."""
    changes = await read_parameters(request, Amendment)
    await request.service.sources.amend(request.names["source"], changes.model_dump(exclude_defaults=True))
    return await describe_source(request)


@route("POST", "/v1/sources/{source}/tables/{table}/recopy", Needs.ADMIN_ALL, gives=SourceDescription)
async def recopy_table(request: Request) -> Response:
    """Begin a new copy of a mirror's table, behind its old rows."""
    await request.service.sources.recopy(request.names["source"], request.names["table"])
    return await describe_source(request)


@route("POST", "/v1/sources/{source}/tables/{table}/verify", Needs.ADMIN_ALL, gives=Verification)
async def verify_table(request: Request) -> Response:
    """Compare a mirror's table with PostgreSQL's, by checksums at one position."""
    with request.service.until_stop():
        found = await request.service.sources.verify(request.names["source"], request.names["table"])
    return json_reply(found)


@route("POST", "/v1/sources/{source}/restart", Needs.ADMIN_ALL, gives=SourceDescription)
async def restart_source(request: Request) -> Response:
    """Start a source again, from its stored position."""
    await request.service.sources.restart(request.names["source"])
    return await describe_source(request)


@route("DELETE", "/v1/sources/{source}", Needs.ADMIN_ALL, gives=Removed)
async def remove_source(request: Request, query: RemoveQuery) -> Response:
    """Remove a source and its replication slot. Its tables stay."""
    name = request.names["source"]
    sources = request.service.sources
    declared = sources.describe_one(name)["declared"]
    failure = await sources.remove(name, force=query.force)
    return json_reply({"removed": name, "declared": declared, "failure": failure})
