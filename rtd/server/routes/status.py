"""Routes about the daemon itself: health, metrics, the status page and the OpenAPI description."""

from dataclasses import asdict
from functools import partial
from importlib import metadata, resources
from typing import Any

from pydantic import Field, create_model
from starlette.responses import Response

from rtd.access import Scope
from rtd.codecs.media import JSON
from rtd.engine import KnownTable, TableStatistics
from rtd.errors import UnavailableError
from rtd.server.jobs import shown_description, shown_problems
from rtd.server.metrics import SHARES
from rtd.server.openapi import describe_routes
from rtd.server.replies import error_reply, json_reply
from rtd.server.request import Request
from rtd.server.routes.schemas import Description, SourceDescription
from rtd.server.routing import Needs, Parameters, RouteList

route = RouteList()
VERSION = metadata.version("rtd-lake")

_PAGE_FILES = {
    name: resources.files("rtd.server").joinpath("page", name).read_bytes()
    for name in ("index.html", "status.js", "status.css")
}
_PAGE_HEADERS = {
    "content-security-policy": "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'",
    "referrer-policy": "no-referrer",
    "cache-control": "no-cache",
}


Readiness = create_model("Readiness", ready=bool, problems=(dict[str, str], {}))
Share = create_model("Share", used=int, limit=int)
Budget = create_model("Budget", budget=int, cache=int, shares=dict[str, Share])  # type: ignore[valid-type]
Status = create_model(
    "Status",
    version=str,
    ready=bool,
    problems=dict[str, str],
    memory=Budget,
    tables=list[TableStatistics],
    sources=list[SourceDescription],
    listed=bool,
    known_tables=list[KnownTable],
    description=Description | None,
)


class StatusQuery(Parameters):
    table: str | None = Field(None, description="A table to describe as well, if it is open.")


@route("GET", "/healthz", Needs.NOTHING, gives=create_model("Health", alive=bool))
async def health(request: Request) -> Response:
    """Tell whether the process answers."""
    return json_reply({"alive": True})


@route("GET", "/readyz", Needs.NOTHING, gives=Readiness)
async def readiness(request: Request) -> Response:
    """Answer 503 until recovery is done. A caller who may read also learns which tables have problems."""
    details = {"problems": shown_problems(request)} if request.grant.anywhere >= Scope.READ else {}
    if request.service.engine.is_recovered:
        return json_reply({"ready": True, **details})
    recovering = UnavailableError("recovery is under way")
    return error_reply(recovering, str(recovering), ready=False, **details)


@route("GET", "/metrics", Needs.READ_ANY, gives={"text/plain": str})
async def metrics(request: Request) -> Response:
    """Give the metrics to Prometheus."""
    return Response(request.service.metrics.render(request.grant), media_type="text/plain; version=0.0.4")


@route("GET", "/v1/status", Needs.READ_ANY, gives=Status)
async def status(request: Request, query: StatusQuery) -> Response:
    """Show memory, the known tables and the open tables' figures. This opens no table and asks storage nothing."""
    engine = request.service.engine
    # This is the only wait. It comes first, so that all other figures are of one moment.
    description = None if query.table is None else await _description(request, query.table)
    problems = shown_problems(request)
    tables = [table for table in engine.statistics() if request.grant.may_read(table.name)]
    shares = {name: getattr(engine.budget, name) for name in SHARES}
    return json_reply(
        {
            "version": VERSION,
            "ready": engine.is_recovered,
            "problems": problems,
            "memory": {
                "budget": engine.budget.total,
                "cache": engine.budget.cache.used,
                "shares": {name: {"used": share.used, "limit": share.limit} for name, share in shares.items()},
            },
            "tables": [asdict(table) | {"problem": problems.get(table.name)} for table in tables],
            "sources": request.service.sources.describe() if request.grant.reads_everything else [],
            "listed": engine.is_listed,
            "known_tables": _known_tables(request),
            "description": description,
        }
    )


@route("GET", "/openapi.json", Needs.NOTHING, gives={JSON: Any})
async def openapi(request: Request) -> Response:
    """Describe the routes."""
    describe = partial(describe_routes, request.service.routes, VERSION)
    return json_reply(await request.service.engine.runtime.compute(describe))


@route("GET", "/", Needs.NOTHING, gives={"text/html": str})
async def page(request: Request) -> Response:
    """Show the status page."""
    return Response(_PAGE_FILES["index.html"], headers=_PAGE_HEADERS, media_type="text/html")


@route("GET", "/status.js", Needs.NOTHING, gives={"text/javascript": str})
async def page_script(request: Request) -> Response:
    """Send the status page's script."""
    return Response(_PAGE_FILES["status.js"], headers=_PAGE_HEADERS, media_type="text/javascript")


@route("GET", "/status.css", Needs.NOTHING, gives={"text/css": str})
async def page_style(request: Request) -> Response:
    """Send the status page's styles."""
    return Response(_PAGE_FILES["status.css"], headers=_PAGE_HEADERS, media_type="text/css")


def _known_tables(request: Request) -> list[dict[str, Any]]:
    return [
        asdict(table) | {"unreadable": table.unreadable and request.service.redact(table.unreadable)}
        for table in request.service.engine.known_tables()
        if request.grant.may_read(table.name)
    ]


async def _description(request: Request, name: str) -> dict[str, Any] | None:
    if not request.grant.may_read(name):
        return None
    description = await request.service.engine.describe_if_open(name)
    return description and shown_description(request, description)
