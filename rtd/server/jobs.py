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


def shown_description(service: Service, description: dict[str, Any]) -> dict[str, Any]:
    """A table's description as clients may see it. The engine knows nothing of sources, so their part is added."""
    name = description["name"]
    problem = _joined(service, description["problem"], service.sources.problems(name).get(name))
    shown = description | {"problem": problem or None, "jobs": [shown_job(service, job) for job in description["jobs"]]}
    if sources := service.sources.describe(name):
        shown["sources"] = sources
    return shown


def shown_problems(service: Service) -> dict[str, str]:
    """The problem of each table that has one, be it the table's own or its source's."""
    own = service.engine.problems()
    stale = service.sources.problems()
    return {name: _joined(service, own.get(name), stale.get(name)) for name in own | stale}


def _joined(service: Service, own: str | None, stale: str | None) -> str:
    return "; ".join(filter(None, (own and service.redact(own), stale)))
