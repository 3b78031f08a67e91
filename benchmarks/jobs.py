"""The jobs that change a whole table: dropping a partition, a delete by condition, and a change of buckets."""

import asyncio
import os
import shutil
import statistics
from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

import pyarrow as pa

import rtd
from benchmarks.daemon import Served, check_table, serve, write_all
from benchmarks.model import BATCH_ROWS, Model, Tally, WrongResultError, check_tally
from benchmarks.orders import FILTER
from benchmarks.partitions import with_days
from benchmarks.run import TABLE, Figures, Run
from benchmarks.timing import Samples

_DROPS = 7
_DELETES = 5
_NEW_BUCKETS = [{"set": {"option": "bucket", "value": "16"}}]
_WRITE_ROWS = 1000
_WRITE_PAUSE_S = 0.01


async def drop_partitions(run: Run) -> Figures:
    """A small and a large partition, each beside another small one. They take turns, and a restore brings each back."""
    sizes = {"small": BATCH_ROWS, "large": run.scaled(10_000_000)}
    samples = defaultdict[str, Samples](Samples)
    async with serve(run.folder) as served:
        tables = {name: await _two_partitions(served, name, rows) for name, rows in sizes.items()}
        for _ in range(_DROPS):
            for name, table in tables.items():
                before = await table.commit()
                await served.settle()
                with samples[name].timing():
                    dropped = await table.delete_where("day = '2022-01-08'")
                if (dropped, await table.count()) != (sizes[name], BATCH_ROWS):
                    raise WrongResultError(f"the drop counted {dropped} rows, and left {await table.count()}")
                assert before
                await table.restore(before)
    return {f"{name}.drop_ms": found.median_ms for name, found in samples.items()}


async def _two_partitions(served: Served, name: str, rows: int) -> rtd.Table:
    model = Model()
    other = with_days(next(model.inserts(BATCH_ROWS)), 1)
    other = other.set_column(0, other.field(0), pa.repeat(pa.scalar(0, pa.date32()), BATCH_ROWS))
    table = await served.db.create_table(name, other.schema, primary_key=["day", "id"], partition_by=["day"])
    await table.write(other)
    await write_all(table, (with_days(batch, 1) for batch in model.inserts(rows)))
    return table


async def delete_rows(run: Run, *, is_keyed: bool) -> Figures:
    """A first scan and a delete with the same filter take turns, each in a new daemon on a copy of one table."""
    name = "keyed" if is_keyed else "append"
    model = Model()
    async with serve(run.folder / "loaded") as served:
        table = await served.db.create_table(TABLE, model.key.schema, primary_key=model.key.names if is_keyed else [])
        await write_all(table, model.inserts(run.rows))
        await table.commit()
        await served.settle()
        served.stop()
    scans = Samples()
    deletes = Samples()
    for _ in range(_DELETES):
        async with _on_a_copy(run.folder) as table:
            with scans.timing():
                found = await table.read(FILTER)
            model.check(found.to_batches(), filtered=True)
        async with _on_a_copy(run.folder) as table:
            with deletes.timing():
                deleted = await table.delete_where(FILTER)
            await _check_deleted(table, model, deleted)
    return {f"{name}.first_filtered_s": statistics.median(scans), f"{name}.delete_s": statistics.median(deletes)}


@asynccontextmanager
async def _on_a_copy(folder: Path) -> AsyncIterator[rtd.Table]:
    """The daemon owns the table, and has read none of its data files. It has run both calls on a small other table."""
    shutil.copytree(folder / "loaded/warehouse", folder / "copy/warehouse", copy_function=os.link)
    async with serve(folder / "copy") as served:
        table = served.db.table(TABLE)
        await table.takeover()
        other = await served.load(Model(), BATCH_ROWS, "other")
        await other.read(FILTER)
        await other.delete_where(FILTER)
        await served.settle()
        yield table
    shutil.rmtree(folder / "copy")


async def _check_deleted(table: rtd.Table, model: Model, deleted: int | None) -> None:
    before = model.tally()
    matching = model.tally(filtered=True)
    if deleted != matching.rows:
        raise WrongResultError(f"the delete counted {deleted} rows, and not {matching.rows}")
    left = Tally()
    async with table.scan(columns=["updated"], committed=True) as batches:
        async for batch in batches:
            left.add(batch)
    check_tally(left, Tally(before.rows - matching.rows, before.serials - matching.serials))


async def change_buckets(run: Run) -> Figures:
    model = Model()
    async with serve(run.folder) as served:
        table = await served.load(model, run.rows)
        seconds, writes = await _change_buckets_under_writes(table, model)
        return {"rebucket.job_s": seconds, "rebucket.worst_write_ms": 1000 * max(writes)}


async def _change_buckets_under_writes(table: rtd.Table, model: Model) -> tuple[float, Samples]:
    """The seconds of the alter, and those of each upsert that a steady writer makes meanwhile."""
    job = Samples()
    writes = Samples()

    async def alter() -> None:
        with job.timing():
            await table.alter(_NEW_BUCKETS)

    async with asyncio.TaskGroup() as tasks:
        altering = tasks.create_task(alter())
        while not altering.done():
            batch = model.upsert(_WRITE_ROWS)
            with writes.timing():
                await table.write(batch)
            await asyncio.sleep(_WRITE_PAUSE_S)
    await table.commit()
    await check_table(table, model)
    return job[0], writes


async def tenfold(run: Run) -> Figures:
    """The peak so far, after each job on a table of ten times the size."""
    model = Model()
    figures = {}
    async with serve(run.folder) as served:
        table = await served.load(model, 10 * run.rows)
        figures["jobs.loaded_peak_mib"] = served.peak_mib
        seconds, writes = await _change_buckets_under_writes(table, model)
        figures["jobs.rebucket_s"] = seconds
        figures["jobs.worst_write_ms"] = 1000 * max(writes)
        figures["jobs.rebucketed_peak_mib"] = served.peak_mib
        await _check_deleted(table, model, await table.delete_where(FILTER))
        figures["jobs.deleted_peak_mib"] = served.peak_mib
        model = Model()
        await table.replace(model.inserts(10 * run.rows))
        await check_table(table, model)
        figures["jobs.replaced_peak_mib"] = served.peak_mib
    return figures
