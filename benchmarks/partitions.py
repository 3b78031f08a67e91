"""Rows scattered over the days of a year, against the same rows and key with no partitions."""

from collections.abc import AsyncIterator

import pyarrow as pa

import rtd
from benchmarks.daemon import serve
from benchmarks.model import BATCH_ROWS, Model, WrongResultError
from benchmarks.run import TABLE, Figures, Run
from benchmarks.writes import time_writes

_DAYS = 365
_FIRST_DAY = 19_000


async def scattered(run: Run, *, partitioned: bool) -> Figures:
    name = "partitioned" if partitioned else "unpartitioned"
    rows = run.scaled(2_000_000)
    model = Model()
    batches = [with_days(batch, _DAYS) for batch in model.inserts(rows, BATCH_ROWS)]
    async with serve(run.folder) as served:
        table = await served.db.create_table(
            TABLE, batches[0].schema, primary_key=["day", "id"], partition_by=["day"] if partitioned else []
        )
        seconds = await time_writes(run, name, served, table, batches)
        await check_with_days(table, model, _DAYS)
    return {f"{name}.inserts_per_s": rows / seconds}


def with_days(rows: pa.RecordBatch, days: int) -> pa.RecordBatch:
    """Put a column `day` first. It follows from the key, so keys in random order are scattered over all the days."""
    numbers = (_FIRST_DAY + rows["id"].to_numpy() % days).astype("int32")
    return rows.add_column(0, pa.field("day", pa.date32(), nullable=False), pa.array(numbers, pa.date32()))


async def check_with_days(table: rtd.Table, model: Model, days: int) -> None:
    """Compare the committed rows with the model, which does not know of the days."""

    async def without_days() -> AsyncIterator[pa.RecordBatch]:
        async for batch in batches:
            rows = batch.drop_columns("day")
            if not batch["day"].equals(with_days(rows, days)["day"]):
                raise WrongResultError("a row came back with another day")
            yield rows

    async with table.scan(committed=True) as batches:
        await model.check_stream(without_days())
