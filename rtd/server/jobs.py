"""What the routes of jobs share: how clients see a job, and the tables whose rows they may not change."""

from typing import Any

from starlette.responses import Response

from rtd.engine import Table
from rtd.errors import ConflictError
from rtd.server.replies import json_reply, shortened
from rtd.server.request import Request, Service
from rtd.sources.kinds import source_class


def job_reply(request: Request, job: dict[str, Any], *, wait: bool = True) -> Response:
    return json_reply(shown_job(request.service, job), 200 if wait else 202)


def shown_job(service: Service, job: dict[str, Any]) -> dict[str, Any]:
    """A job's document as clients may see it. Its error may quote a storage library, and so a secret."""
    if error := job["error"]:
        return job | {"error": error | {"message": shortened(service.redact(error["message"]))}}
    return job


def shown_description(service: Service, description: dict[str, Any]) -> dict[str, Any]:
    """A table's description as clients may see it."""
    problem = description["problem"]
    jobs = [shown_job(service, job) for job in description["jobs"]]
    return description | {"problem": problem and service.redact(problem), "jobs": jobs}


def check_not_mirrored(request: Request, table: Table) -> None:
    """A mirror sends only what changes at its source, so it would never mend a copy whose rows a job had changed."""
    for source in request.service.sources.describe(table.name):
        if source_class(source["type"]).is_sole_writer:
            raise ConflictError(
                f"table {table.name} is kept equal to {source['upstream']} by the mirror {source['name']}; "
                "change the rows there, or remove the mirror first"
            )
