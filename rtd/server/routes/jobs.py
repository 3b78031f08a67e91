"""Routes that start, show and cancel a table's long jobs. A replace in one request is among the writes, in `rows`."""

from functools import partial

from pydantic import Field, create_model
from starlette.responses import Response

from rtd.access import Scope
from rtd.codecs import decoding
from rtd.engine.evolution import stage_evolving
from rtd.engine.table_jobs import ABANDON_AFTER_S
from rtd.errors import InvalidInputError
from rtd.server.bodies import read_parameters
from rtd.server.jobs import job_reply, shown_job
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routes.rows import ROWS_IN, SequenceQuery, take_new_rows, with_read_options
from rtd.server.routes.schemas import Job
from rtd.server.routing import AsOf, Condition, Count, Needs, Parameters, RouteList, Switch

route = RouteList()
Staged = create_model("Staged", rows=int, duplicate=bool, sequence=(int | None, None))
_KINDS_OF_WRITERS = ("delete", "replace")


class Waiting(Parameters):
    wait: Switch = Field(True, description="With false, the reply is 202 and comes at once, while the job goes on.")


class Deletion(Waiting, SequenceQuery):
    where: str = Field(description="A SQL condition. With `true`, every row is deleted.")


class Restoration(Waiting, SequenceQuery):
    as_of: AsOf = Field(description="A snapshot's id, a tag or an ISO time.")


class ReplaceBeginning(Parameters):
    where: Condition | None = Field(None, description="Replace only the rows that meet this SQL condition.")
    abandon_after_s: float = Field(ABANDON_AFTER_S, description="Cancel the replace if no part comes for this long.")


@with_read_options(decoding.QUERY_NAMES)
class PartQuery(SequenceQuery):
    first_sequence: Count | None = Field(
        None, description="Skip the part unless every sequence from this one on is new, and give the last one staged."
    )
    evolve: Switch = Field(False, description="Add columns and widen types as the rows need. It takes the admin scope.")


class ReplaceEnding(Waiting):
    rows: Count | None = Field(None, description="Refuse unless this many rows are staged. It is needed if none is.")


@route("POST", "/v1/tables/{table}/delete", Needs.WRITE_TABLE, takes=Deletion, gives=Job, may_accept=True)
async def delete_where(request: Request) -> Response:
    """Delete the rows that meet a condition."""
    asked = await read_parameters(request, Deletion)
    table = await request.table()
    request.check_not_mirrored(table)
    with request.service.refusing_at_stop():
        job = await table.jobs.delete_where(
            asked.where, producer=asked.producer, sequence=asked.sequence, wait=asked.wait
        )
    return job_reply(request, job, wait=asked.wait)


@route("POST", "/v1/tables/{table}/restore", Needs.ADMIN_TABLE, takes=Restoration, gives=Job, may_accept=True)
async def restore(request: Request) -> Response:
    """Bring back the rows of a snapshot, a tag or a time, as a new snapshot."""
    asked = await read_parameters(request, Restoration)
    table = await request.table()
    request.check_not_mirrored(table)
    with request.service.refusing_at_stop():
        job = await table.jobs.restore(asked.as_of, producer=asked.producer, sequence=asked.sequence, wait=asked.wait)
    return job_reply(request, job, wait=asked.wait)


@route(
    "POST", "/v1/tables/{table}/purge", Needs.ADMIN_TABLE, takes=Waiting, gives=Job, may_accept=True, needs_body=False
)
async def purge(request: Request) -> Response:
    """Erase the deleted rows from every file, and with them the earlier snapshots."""
    asked = await read_parameters(request, Waiting, needs_body=False)
    table = await request.table()
    with request.service.refusing_at_stop():
        job = await table.jobs.purge(wait=asked.wait)
    return job_reply(request, job, wait=asked.wait)


@route("POST", "/v1/tables/{table}/replaces", Needs.WRITE_TABLE, takes=ReplaceBeginning, gives=Job, needs_body=False)
async def begin_replace(request: Request) -> Response:
    """Begin a replace whose rows come in parts."""
    asked = await read_parameters(request, ReplaceBeginning, needs_body=False)
    table = await request.table()
    request.check_not_mirrored(table)
    return job_reply(request, await table.jobs.begin_replace(asked.where, asked.abandon_after_s))


@route("POST", "/v1/tables/{table}/replaces/{job}/rows", Needs.WRITE_TABLE, takes=ROWS_IN, gives=Staged)
async def stage(request: Request, query: PartQuery) -> Response:
    """Add a part to a replace, all of its rows or none."""
    table = await request.table()
    job_id = request.names["job"]
    request.check_not_mirrored(table)
    await table.jobs.get(job_id)  # No body is waited for if there is no such job.
    add = partial(stage_evolving, table) if query.evolve else table.jobs.stage
    take = partial(add, job_id, producer=query.producer, sequence=query.sequence, first_sequence=query.first_sequence)
    return json_reply(await take_new_rows(request, table, take, evolve=query.evolve))


@route(
    "POST",
    "/v1/tables/{table}/replaces/{job}/finish",
    Needs.WRITE_TABLE,
    takes=ReplaceEnding,
    gives=Job,
    may_accept=True,
    needs_body=False,
)
async def finish_replace(request: Request) -> Response:
    """Put the staged rows in the place of the old ones. Repeating this is harmless."""
    asked = await read_parameters(request, ReplaceEnding, needs_body=False)
    table = await request.table()
    job_id = request.names["job"]
    job = next((job for job in await table.jobs.list() if job["id"] == job_id), None)
    if job and job["kind"] == "replace" and job["state"] in ("staging", "waiting"):
        request.check_not_mirrored(table)
        # A script that has overlooked the refusal of its only part must not go on to empty the table.
        if asked.rows is None and not job["total"]:
            raise InvalidInputError('no row is staged; to replace the old rows with none, finish with {"rows": 0}')
    with request.service.refusing_at_stop():
        finished = await table.jobs.finish_replace(job_id, asked.rows, wait=asked.wait)
    return job_reply(request, finished, wait=asked.wait)


@route("GET", "/v1/tables/{table}/jobs", Needs.READ_TABLE, gives=create_model("Jobs", jobs=list[Job]))
async def list_jobs(request: Request) -> Response:
    """List the jobs that are under way and the last few that have ended, oldest first."""
    table = await request.table()
    return json_reply({"jobs": [shown_job(request.service, job) for job in await table.jobs.list()]})


@route("GET", "/v1/tables/{table}/jobs/{job}", Needs.READ_TABLE, gives=Job)
async def describe_job(request: Request) -> Response:
    """Give a job's state and progress, and once it has ended its result."""
    table = await request.table()
    return job_reply(request, await table.jobs.get(request.names["job"]))


@route("DELETE", "/v1/tables/{table}/jobs/{job}", Needs.WRITE_TABLE, gives=Job)
async def cancel_job(request: Request) -> Response:
    """Cancel a job, unless it has taken effect. Any but a delete or a replace takes the admin scope."""
    table = await request.table()
    job = await table.jobs.get(request.names["job"])
    if job["kind"] not in _KINDS_OF_WRITERS:
        request.require(Scope.ADMIN)
    with request.service.refusing_at_stop():
        job = await table.jobs.cancel(job["id"])
    return job_reply(request, job)
