"""Short ways to make, fill and read tables in tests."""

from contextlib import asynccontextmanager

import pyarrow as pa

from rtd.engine import EngineSettings, open_engine
from rtd.format.buckets import partition_folders
from rtd.format.definition import TableDefinition
from rtd.realtime import plan_scan
from rtd.rows.routing import route


def definition(columns, key=(), partition_by=(), options=None):
    """The JSON form, from a mapping of names to types."""
    return {
        "columns": [{"name": name, "type": kind} for name, kind in columns.items()],
        "primary_key": list(key),
        "partition_by": list(partition_by),
        "options": options or {},
    }


@asynccontextmanager
async def running(folder, warehouse=None, **settings):
    """An engine that commits only when asked."""
    settings = {"commit_interval_s": 3600, **settings}
    async with open_engine(EngineSettings(warehouse or str(folder / "lake"), folder / "state", **settings)) as engine:
        await engine.recovered()
        yield engine


async def create(engine, columns, key=(), partition_by=(), options=None, name="t"):
    await engine.create_table(name, TableDefinition.from_json(definition(columns, key, partition_by, options)))
    return await engine.table(name)


def table_folder(folder, name="t"):
    return folder / "lake" / "default.db" / name


async def drain(plan):
    return pa.Table.from_batches([batch async for batch in plan], plan.schema)


async def read(table, **arguments):
    """A running table's rows."""
    async with table.scan(**arguments) as plan:
        return await drain(plan)


async def scan(source, **arguments):
    """The rows of a context, or of a table opened by the library."""
    async with await plan_scan(source, **arguments) as plan:
        return await drain(plan)


def tuples(rows):
    """Arrow rows as sorted tuples."""
    return sorted((tuple(row.values()) for row in rows.to_pylist()), key=repr)


def places_of(rows, schema):
    """Each row's partition folder and bucket."""
    order, buckets = route(pa.concat_batches(rows.to_batches()), schema)
    places = [
        ("/".join(partition_folders(schema, bucket.partition)), bucket.bucket)
        for bucket, at in buckets
        for _ in range(at.start, at.stop)
    ]
    return places if order is None else [place for _, place in sorted(zip(order.tolist(), places, strict=True))]
