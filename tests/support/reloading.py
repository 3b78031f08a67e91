"""Short ways to reload a table in tests."""

import pyarrow as pa

from rtd.format.types import Field, parse_type


def fields(columns):
    """Fields without ids, from a mapping of names to types."""
    return [Field(-1, name, parse_type(kind)) for name, kind in columns.items()]


def as_batch(schema, rows):
    """A batch of these tuples, under a table's schema."""
    return pa.RecordBatch.from_pylist([dict(zip(schema.by_name, row, strict=True)) for row in rows], schema.arrow)


def offset_as_position(standing):
    return {"db": str(standing.offset)}


async def reload(table, columns, key, *parts):
    """Each part is a list of tuples. The position of the source `db` becomes the table's offset."""
    async with table.jobs.reloading(fields(columns), key) as job:
        for rows in parts:
            await job.add(as_batch(job.schema, rows))
        await job.finish(offset_as_position)
