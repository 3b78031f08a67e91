"""Routes for engines that read a table's files themselves, and write from many tasks."""

from starlette.responses import Response

from rtd.codecs.media import JSON
from rtd.errors import InvalidInputError
from rtd.server.access import Scope
from rtd.server.bodies import read_document
from rtd.server.call import Call
from rtd.server.openapi import shape_of
from rtd.server.replies import json_reply
from rtd.server.routing import Parameter, Route, find_parameter
from rtd.server.shapes import ANYTHING, BOOLEAN, INTEGER, NUMBER, TEXT, list_of, nullable, record
from rtd.server.streaming import ROW_TYPES, RowStream, negotiate

_PLAN = {
    parameter.name: parameter
    for parameter in (
        Parameter("where", str, "A SQL condition."),
        Parameter("snapshot", int, "As in a scan."),
        Parameter("committed", bool, "As in a scan."),
    )
}
_RUN = Parameter("run", int, "The number of one run of the plan.")


async def plan_scan(call: Call) -> Response:
    asked = {name: value for name, value in (await read_document(call)).items() if value is not None}
    for name, value in asked.items():
        find_parameter(_PLAN, name).check(value)
    plan = await call.service.leases.plan(
        await call.table(), asked.get("where"), asked.get("snapshot"), asked.get("committed", False)
    )
    columns = [field.to_json() for field in plan.schema.fields]
    return json_reply({"plan": plan.id, "tasks": plan.tasks, "columns": columns})


async def hold_lease(call: Call) -> Response:
    lease = await call.service.leases.hold(*_lease_name(call))
    with lease.view.ticket:
        exported = await lease.view.export(lease.splits_by_task.get(call.query.get("task", -1), ()))
    return json_reply(exported | {"ttl_s": lease.ttl_s})


async def release_lease(call: Call) -> Response:
    return json_reply({"released": await call.service.leases.end(*_lease_name(call))})


async def read_memory(call: Call) -> None:
    media_type = negotiate(call.headers.get("accept"))
    view = call.service.leases.renew(*_lease_name(call)).view
    with view.ticket:
        try:
            rows = await view.export_memory(call.query["partition"], call.query["bucket"])
        except (KeyError, ValueError):
            raise InvalidInputError("give the partition and the bucket of one of the lease's splits") from None
        if rows is None:
            raise InvalidInputError("the lease has no memory for this partition and bucket")
        stream = RowStream(call, media_type, rows.schema, {})
        for batch in rows.to_batches():
            await stream.write(batch)
    await stream.finish()


async def producer_horizon(call: Call) -> Response:
    return json_reply({"remembered_from": await (await call.table()).producer_horizon()})


def _lease_name(call: Call) -> tuple[str, int]:
    _RUN.parse(call.names["run"])
    return call.names["plan"], int(call.names["run"])


_LEASE = "/v1/plans/{plan}/leases/{run}"

ROUTES = (
    Route(
        "POST",
        "/v1/tables/{table}/plans",
        Scope.READ,
        plan_scan,
        "Divide a scan into tasks for other machines",
        takes={JSON: record({name: shape_of(parameter) for name, parameter in _PLAN.items()})},
        gives={JSON: record(plan=TEXT, tasks=INTEGER, columns=list_of(record(id=INTEGER, name=TEXT, type=ANYTHING)))},
    ),
    Route(
        "PUT",
        _LEASE,
        Scope.READ,
        hold_lease,
        "Pin one moment for a run of a plan, or renew its lease",
        (Parameter("task", int, "List the splits of this task, counted from 0."),),
        gives={
            JSON: record(
                location=TEXT,
                identity=TEXT,
                schema_id=INTEGER,
                snapshot_id=nullable(INTEGER),
                offset=INTEGER,
                skips_level_0=BOOLEAN,
                ttl_s=NUMBER,
                splits=list_of(record(partition=TEXT, bucket=INTEGER, has_memory=BOOLEAN)),
            )
        },
    ),
    Route("DELETE", _LEASE, Scope.READ, release_lease, "End a lease for good", gives={JSON: record(released=BOOLEAN)}),
    Route(
        "GET",
        f"{_LEASE}/memory",
        Scope.READ,
        read_memory,
        "The changes to one split that the lease's snapshot lacks, oldest first and unmerged",
        (Parameter("partition", str, "As the split has it."), Parameter("bucket", int, "As the split has it.")),
        gives=dict.fromkeys(ROW_TYPES, ANYTHING),
    ),
    Route(
        "GET",
        "/v1/tables/{table}/producers",
        Scope.READ,
        producer_horizon,
        "The offset from which on no write's producer has been forgotten to make room",
        gives={JSON: record(remembered_from=INTEGER)},
    ),
)
