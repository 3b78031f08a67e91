"""How clients see a job, a table's description and its problems."""

from typing import Any

from starlette.responses import Response

from rtd.server.replies import json_reply, shortened
from rtd.server.request import Request, Service


def job_reply(request: Request, job: dict[str, Any], *, wait: bool = True) -> Response:
    return json_reply(shown_job(request.service, job), 200 if wait else 202)


def shown_job(service: Service, job: dict[str, Any]) -> dict[str, Any]:
    """A job's document as clients may see it. Its error may quote a storage library, and so a secret."""
    if error := job["error"]:
        return job | {"error": error | {"message": shortened(service.redact(error["message"]))}}
    return job


def shown_description(request: Request, description: dict[str, Any]) -> dict[str, Any]:
    """A table's description as the caller may see it. The engine knows nothing of sources, so their part is added."""
    service = request.service
    name = description["name"]
    problem = _joined(request, description["problem"], service.sources.problems(name).get(name))
    shown = description | {"problem": problem or None, "jobs": [shown_job(service, job) for job in description["jobs"]]}
    if iceberg := description["iceberg"]:
        reasons = {tag: service.redact(reason) for tag, reason in iceberg["tags_left_out"].items()}
        shown["iceberg"] = iceberg | {"tags_left_out": reasons}
    if request.grant.reads_everything and (sources := service.sources.describe(name)):
        shown["sources"] = sources
    return shown


def shown_problems(request: Request) -> dict[str, str]:
    """The problem of each table that has one and that the caller may read, be it the table's own or its source's."""
    own = request.service.engine.problems()
    stale = request.service.sources.problems()
    shown = (name for name in own | stale if request.grant.may_read(name))
    return {name: _joined(request, own.get(name), stale.get(name)) for name in shown}


def _joined(request: Request, own: str | None, stale: str | None) -> str:
    # A source's own words name its upstream, and may name any of its tables.
    if stale and not request.grant.reads_everything:
        stale = "the table may differ from its source; a token for all tables shows why"
    return "; ".join(filter(None, (own and request.service.redact(own), stale)))
