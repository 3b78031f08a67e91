"""Routes that list, add, restart and remove sources."""

from starlette.responses import Response

from rtd.codecs.media import JSON
from rtd.errors import InvalidInputError
from rtd.server.access import Scope
from rtd.server.bodies import read_document
from rtd.server.call import Call
from rtd.server.replies import json_reply
from rtd.server.routing import Parameter, Route
from rtd.server.shapes import BOOLEAN, SOURCE, TEXT, list_of, nullable, record


async def list_sources(call: Call) -> Response:
    return json_reply({"sources": call.service.sources.describe()})


async def describe_source(call: Call) -> Response:
    return json_reply(call.service.sources.describe_one(call.names["source"]))


async def add_source(call: Call) -> Response:
    document = await read_document(call)
    # librdkafka's settings can load a library or run a command, which is more than any token should allow.
    if document.get("type") != "postgres":
        raise InvalidInputError('"type" must be "postgres"; any other source belongs in the configuration file')
    await call.service.sources.add(call.names["source"], document)
    return await describe_source(call)


async def restart_source(call: Call) -> Response:
    await call.service.sources.restart(call.names["source"])
    return await describe_source(call)


async def remove_source(call: Call) -> Response:
    name = call.names["source"]
    sources = call.service.sources
    declared = sources.describe_one(name)["declared"]
    failure = await sources.remove(name, force=call.query.get("force", False))
    return json_reply({"removed": name, "declared": declared, "failure": failure})


ROUTES = (
    Route(
        "GET",
        "/v1/sources",
        Scope.READ,
        list_sources,
        "List the sources",
        gives={JSON: record(sources=list_of(SOURCE))},
    ),
    Route(
        "GET",
        "/v1/sources/{source}",
        Scope.READ,
        describe_source,
        "A source's state, lag, position and last error",
        gives={JSON: SOURCE},
    ),
    Route(
        "PUT",
        "/v1/sources/{source}",
        Scope.ADMIN,
        add_source,
        "Mirror PostgreSQL tables, or give a mirror more tables or a new password. Repeating this is harmless",
        takes={JSON: record({"password": TEXT}, type={**TEXT, "enum": ["postgres"]}, url=TEXT, tables=list_of(TEXT))},
        gives={JSON: SOURCE},
    ),
    Route(
        "POST",
        "/v1/sources/{source}/restart",
        Scope.ADMIN,
        restart_source,
        "Start a source again, from its stored position",
        gives={JSON: SOURCE},
    ),
    Route(
        "DELETE",
        "/v1/sources/{source}",
        Scope.ADMIN,
        remove_source,
        "Remove a source, and its replication slot. Its tables stay",
        parameters=[Parameter("force", bool, "Remove it even if the slot cannot be dropped.")],
        gives={JSON: record(removed=TEXT, declared=BOOLEAN, failure=nullable(TEXT))},
    ),
)
