"""Routes for engines that read a table's files themselves, such as Spark."""

from typing import Any

from pydantic import Field, create_model
from starlette.responses import Response

from rtd.errors import InvalidInputError
from rtd.server.bodies import read_parameters
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routes.rows import ROWS_OUT, SnapshotQuery
from rtd.server.routing import Count, Needs, Parameters, RouteList
from rtd.server.row_replies import RowStream, negotiate

route = RouteList()
PlannedColumn = create_model("PlannedColumn", id=int, name=str, type=Any)
Plan = create_model("Plan", plan=str, tasks=int, columns=list[PlannedColumn])  # type: ignore[valid-type]
Split = create_model("Split", partition=str, bucket=int, has_memory=bool)
Lease = create_model(
    "Lease",
    location=str,
    identity=str,
    schema_id=int,
    snapshot_id=int | None,
    offset=int,
    skips_level_0=bool,
    ttl_s=float,
    splits=list[Split],  # type: ignore[valid-type]
)


class LeaseName(Parameters):
    plan: str
    run: Count


class TaskQuery(Parameters):
    task: Count | None = Field(None, description="List the splits of this task, counted from 0.")


class SplitQuery(Parameters):
    partition: str | None = Field(None, description="The split's partition, as the lease spells it.")
    bucket: Count | None = Field(None, description="The split's bucket.")


@route("POST", "/v1/tables/{table}/plans", Needs.READ_TABLE, takes=SnapshotQuery, gives=Plan)
async def plan_scan(request: Request) -> Response:
    """Divide a scan into tasks for other machines."""
    asked = await read_parameters(request, SnapshotQuery)
    table = await request.table()
    plan = await request.service.leases.plan(table, asked.where, asked.snapshot, asked.committed, asked.as_of)
    columns = [field.to_json() for field in plan.schema.fields]
    return json_reply({"plan": plan.id, "tasks": plan.tasks, "columns": columns})


@route("PUT", "/v1/plans/{plan}/leases/{run}", Needs.READ_ANY, gives=Lease)
async def hold_lease(request: Request, query: TaskQuery) -> Response:
    """Pin one moment for a run of a plan, or renew its lease."""
    name = LeaseName.parse(request.names)
    lease = await request.service.leases.hold(name.plan, name.run, request.grant)
    splits = () if query.task is None else lease.splits_by_task.get(query.task, ())
    with lease.view.ticket:
        exported = await lease.view.export(splits)
    return json_reply(exported | {"ttl_s": lease.ttl_s})


@route("DELETE", "/v1/plans/{plan}/leases/{run}", Needs.READ_ANY, gives=create_model("Released", released=bool))
async def release_lease(request: Request) -> Response:
    """End a lease for good."""
    name = LeaseName.parse(request.names)
    return json_reply({"released": await request.service.leases.release(name.plan, name.run, request.grant)})


@route("GET", "/v1/plans/{plan}/leases/{run}/memory", Needs.READ_ANY, gives=ROWS_OUT)
async def read_memory(request: Request, query: SplitQuery) -> None:
    """Fetch the changes to one split that the lease's snapshot lacks, oldest first and unmerged."""
    media_type = negotiate(request.headers.get("accept"))
    name = LeaseName.parse(request.names)
    view = request.service.leases.renew(name.plan, name.run, request.grant).view
    no_such_split = InvalidInputError("give the partition and the bucket of one of the lease's splits")
    if query.partition is None or query.bucket is None:
        raise no_such_split
    with view.ticket:
        try:
            rows = await view.export_memory(query.partition, query.bucket)
        except ValueError:
            raise no_such_split from None
        if rows is None:
            raise InvalidInputError("the lease has no memory for this partition and bucket")
        stream = RowStream(request, media_type, rows.schema)
        for batch in rows.to_batches():
            await stream.write(batch)
    await stream.finish()
