"""Routes about the daemon itself: health, metrics, the status page and the OpenAPI description."""

from dataclasses import asdict
from importlib import metadata, resources
from typing import Any

from starlette.responses import Response

from rtd.codecs.media import JSON
from rtd.errors import UnavailableError
from rtd.server.access import Scope
from rtd.server.call import Call
from rtd.server.metrics import SHARES
from rtd.server.openapi import describe_routes
from rtd.server.replies import error_reply, json_reply
from rtd.server.routing import Parameter, Route
from rtd.server.shapes import ANYTHING, BOOLEAN, DESCRIPTION, INTEGER, SOURCE, TEXT, list_of, map_of, nullable, record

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


async def health(call: Call) -> Response:
    return json_reply({"alive": True})


async def readiness(call: Call) -> Response:
    # A probe needs no token, but the names of tables and their troubles do.
    may_read = call.service.access.scope_of(call.headers) >= Scope.READ
    details = {"problems": _problems(call)} if may_read else {}
    if call.service.engine.is_recovered:
        return json_reply({"ready": True, **details})
    recovering = UnavailableError("recovery is under way")
    return error_reply(recovering, str(recovering), ready=False, **details)


async def metrics(call: Call) -> Response:
    return Response(call.service.metrics.render(), media_type="text/plain; version=0.0.4")


async def status(call: Call) -> Response:
    """Everything here comes from memory, so that watching a daemon costs no request to storage."""
    engine = call.service.engine
    # This is the only wait. It comes first, so that all other figures are of one moment.
    description = await _description(call)
    problems = _problems(call)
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
            "tables": [asdict(table) | {"problem": problems.get(table.name)} for table in engine.statistics()],
            "sources": call.service.sources.describe(),
            "listed": engine.is_listed,
            "known_tables": _known_tables(call),
            "description": description,
        }
    )


async def openapi(call: Call) -> Response:
    return json_reply(describe_routes(call.service.routes, VERSION))


async def page(call: Call) -> Response:
    return Response(_PAGE_FILES["index.html"], headers=_PAGE_HEADERS, media_type="text/html")


async def page_script(call: Call) -> Response:
    return Response(_PAGE_FILES["status.js"], headers=_PAGE_HEADERS, media_type="text/javascript")


async def page_style(call: Call) -> Response:
    return Response(_PAGE_FILES["status.css"], headers=_PAGE_HEADERS, media_type="text/css")


def _problems(call: Call) -> dict[str, str]:
    return {name: call.service.redact(problem) for name, problem in call.service.engine.problems().items()}


def _known_tables(call: Call) -> list[dict[str, Any]]:
    return [
        asdict(table) | {"unreadable": table.unreadable and call.service.redact(table.unreadable)}
        for table in call.service.engine.known_tables()
    ]


async def _description(call: Call) -> dict[str, Any] | None:
    if "table" not in call.query:
        return None
    description = await call.service.engine.describe_if_open(call.query["table"])
    if description and description["problem"]:
        description["problem"] = call.service.redact(description["problem"])
    return description


_STATUS = record(
    version=TEXT,
    ready=BOOLEAN,
    problems=map_of(TEXT),
    memory=record(budget=INTEGER, cache=INTEGER, shares=map_of(record(used=INTEGER, limit=INTEGER))),
    tables=list_of(record(name=TEXT, state=TEXT)),
    sources=list_of(SOURCE),
    listed=BOOLEAN,
    known_tables=list_of(record(name=TEXT, rows_written=INTEGER, unreadable=nullable(TEXT))),
    description=nullable(DESCRIPTION),
)

ROUTES = (
    Route("GET", "/healthz", Scope.PUBLIC, health, "Whether the process answers", gives={JSON: record(alive=BOOLEAN)}),
    Route(
        "GET",
        "/readyz",
        Scope.PUBLIC,
        readiness,
        "503 until recovery is done. Tells those who may read which tables have problems",
        gives={JSON: record({"problems": map_of(TEXT)}, ready=BOOLEAN)},
    ),
    Route("GET", "/metrics", Scope.READ, metrics, "Prometheus metrics", gives={"text/plain": TEXT}),
    Route(
        "GET",
        "/v1/status",
        Scope.READ,
        status,
        "Memory, the known tables, and the open tables' figures. It opens no table and asks storage nothing",
        parameters=[Parameter("table", str, "A table to describe as well, if it is open.")],
        gives={JSON: _STATUS},
    ),
    Route("GET", "/openapi.json", Scope.PUBLIC, openapi, "This description", gives={JSON: ANYTHING}),
    Route("GET", "/", Scope.PUBLIC, page, "The status page", gives={"text/html": TEXT}),
    Route("GET", "/status.js", Scope.PUBLIC, page_script, "The status page's script", gives={"text/javascript": TEXT}),
    Route("GET", "/status.css", Scope.PUBLIC, page_style, "The status page's style", gives={"text/css": TEXT}),
)
