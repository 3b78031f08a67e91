from contextlib import contextmanager

import anyio
import jsonschema
import numpy as np
import pyarrow as pa
from prometheus_client.parser import text_string_to_metric_families

from rtd.codecs.media import ARROW
from rtd.errors import ConflictError

ORDERS = {
    "columns": [{"name": "id", "type": "BIGINT"}, {"name": "note", "type": "STRING"}, {"name": "n", "type": "INT"}],
    "primary_key": ["id"],
}
ROWS = [{"id": 1, "note": "one", "n": 10}, {"id": 2, "note": 'é, "two"', "n": None}, {"id": 3, "note": "x", "n": 30}]
TOKENS = {"read": "reader-0123456789abcdef", "write": "writer-0123456789abcdef", "admin": "keeper-0123456789abcdef"}


def by_id(rows):
    return sorted(rows, key=lambda row: row["id"])


def arrow_bytes(table, **options):
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def wide_rows(start, count):
    """Rows of about a KiB each."""
    return pa.table({"id": np.arange(start, start + count), "note": pa.repeat("x" * 1000, count)})


def write_arrow(http, table_path, rows):
    return http.post(f"{table_path}/rows", body=arrow_bytes(rows), headers={"content-type": ARROW})


@contextmanager
def turn_taken(server, name):
    """In the block, a purge that is a quarter done keeps the table's other jobs waiting. It gives the purge's `Job`."""

    async def start():
        jobs = (await server.engine.table(name)).running.jobs
        has_turn = anyio.Event()

        async def work(job):
            async with jobs.turn(job):
                job.progress.total = 4
                job.progress.done = 1
                has_turn.set()
                await anyio.sleep_forever()

        job = jobs.start("purge", work)
        await has_turn.wait()
        return job

    job = server.portal.call(start)
    try:
        yield job
    finally:
        if not job.ended.is_set():
            server.portal.call(job.cancel, ConflictError("the test is over"))


def metric(http, name, **labels):
    families = text_string_to_metric_families(http.get("/metrics").body.decode())
    samples = [sample for family in families for sample in family.samples if sample.name == name]
    return next((sample.value for sample in samples if sample.labels == labels), None)


def check_against(openapi, document, content):
    """Validate a document against one media type's entry in the OpenAPI description."""
    jsonschema.validate(document, content["schema"] | {"components": openapi["components"]})


def keyed(iceberg=None, note="STRING", **options):
    """The definition of a small table, with this value of `rtd.iceberg`."""
    options |= {"bucket": "1"} | ({"rtd.iceberg": iceberg} if iceberg else {})
    columns = [{"name": "id", "type": "BIGINT"}, {"name": "note", "type": note}]
    return {"columns": columns, "primary_key": ["id"], "options": options}


def iceberg_error(reply, status, kind):
    """The message of a reply that must be this error, in Iceberg's form."""
    assert (reply.status, reply.headers["content-type"]) == (status, "application/json"), reply.body
    message = reply.json["error"]["message"]
    assert reply.json == {"error": {"message": message, "type": kind, "code": status}}
    return message
