"""Routes that list, add, restart and remove sources."""

from typing import Literal

from pydantic import Field, create_model
from starlette.responses import Response

from rtd.errors import InvalidInputError
from rtd.server.access import Scope
from rtd.server.bodies import read_document
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routes.schemas import SourceDescription
from rtd.server.routing import Parameters, RouteList, Switch

route = RouteList()
Mirror = create_model("Mirror", type=Literal["postgres"], url=str, tables=list[str], password=(str | None, None))
Removed = create_model("Removed", removed=str, declared=bool, failure=str | None)


class RemoveQuery(Parameters):
    force: Switch = Field(False, description="Remove the source even if its slot cannot be dropped.")


@route("GET", "/v1/sources", Scope.READ, gives=create_model("Sources", sources=list[SourceDescription]))
async def list_sources(request: Request) -> Response:
    """List the sources."""
    return json_reply({"sources": request.service.sources.describe()})


@route("GET", "/v1/sources/{source}", Scope.READ, gives=SourceDescription)
async def describe_source(request: Request) -> Response:
    """Describe a source's state, lag, position and last error."""
    return json_reply(request.service.sources.describe_one(request.names["source"]))


@route("PUT", "/v1/sources/{source}", Scope.ADMIN, takes=Mirror, gives=SourceDescription)
async def add_source(request: Request) -> Response:
    """Mirror PostgreSQL tables, or give a mirror more tables or a new password. Repeating this is harmless."""
    document = await read_document(request)
    # librdkafka's settings can load a library or run a command, which is more than any token should allow.
    if document.get("type") != "postgres":
        raise InvalidInputError('"type" must be "postgres"; any other source belongs in the configuration file')
    await request.service.sources.add(request.names["source"], document)
    return await describe_source(request)


@route("POST", "/v1/sources/{source}/restart", Scope.ADMIN, gives=SourceDescription)
async def restart_source(request: Request) -> Response:
    """Start a source again, from its stored position."""
    await request.service.sources.restart(request.names["source"])
    return await describe_source(request)


@route("DELETE", "/v1/sources/{source}", Scope.ADMIN, gives=Removed)
async def remove_source(request: Request, query: RemoveQuery) -> Response:
    """Remove a source and its replication slot. Its tables stay."""
    name = request.names["source"]
    sources = request.service.sources
    declared = sources.describe_one(name)["declared"]
    failure = await sources.remove(name, force=query.force)
    return json_reply({"removed": name, "declared": declared, "failure": failure})
