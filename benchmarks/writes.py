"""Bulk writes through the daemon. Each batch is acknowledged before the next, and the clock stops after the commit."""

from collections.abc import Iterable
from dataclasses import replace

import pyarrow as pa

import rtd
from benchmarks.daemon import Served, baseline, check_table, serve, write_all
from benchmarks.model import BATCH_ROWS, Model
from benchmarks.orders import Key
from benchmarks.profiling import profiled
from benchmarks.reads import time_streamed_scans
from benchmarks.run import PURGED, RELEASE, TABLE, Figures, Run
from benchmarks.timing import Samples, spool, unspool
from tests.support.releases import Release


async def upserts(run: Run, key: Key) -> Figures:
    return await _upserts(run, key, "rtd" if key is Key.INTEGER else key.value, None)


async def released_upserts(run: Run) -> Figures:
    return await _upserts(replace(run, profile=None), Key.INTEGER, RELEASE, baseline())


async def _upserts(run: Run, key: Key, name: str, release: Release | None) -> Figures:
    model = Model(key)
    async with serve(run.folder, release=release) as served:
        table = await served.load(model, run.rows)
        seconds = await time_writes(run, f"upserts-{key}", served, table, list(model.upserts(run.batches)))
        await check_table(table, model)
        peak_mib = served.peak_mib
        served.stop()
    if key is Key.INTEGER:
        run.keep_table(run.folder / "warehouse", model, name)
    return {f"{name}.upserts_per_s": run.rows / seconds, f"{name}.peak_mib": peak_mib}


async def purge(run: Run) -> Figures:
    """Ask for the rewrite that a daemon would make by itself, a minute after the upserts."""
    folder, model = run.copy_table("purge")
    samples = Samples()
    async with serve(folder) as served:
        table = served.db.table(TABLE)
        await table.takeover()
        with samples.timing():
            await table.compact()
        await check_table(table, model)
        served.stop()
    run.keep_table(folder / "warehouse", model, PURGED)
    return {f"{PURGED}.purge_s": samples[0]}


async def appends(run: Run) -> Figures:
    model = Model()
    async with serve(run.folder) as served:
        table = await served.db.create_table(TABLE, model.key.schema)
        seconds = await time_writes(run, "appends", served, table, list(model.inserts(run.rows, BATCH_ROWS)))
        await check_table(table, model)
    return {"rtd.appends_per_s": run.rows / seconds}


async def tenfold(run: Run) -> Figures:
    """Ten times the rows and ten times the upserts, which wait in a file and not in memory."""
    model = Model()
    async with serve(run.folder) as served:
        table = await served.load(model, 10 * run.rows)
        file = spool(model.upserts(10 * run.batches), model.key.schema, run.folder / "upserts.arrows")
        seconds = await time_writes(run, "upserts-tenfold", served, table, unspool(file))
        file.unlink()
        await check_table(table, model)
        peak_mib = served.peak_mib
        served.stop()
    return {
        "tenfold.upserts_per_s": 10 * run.rows / seconds,
        "tenfold.peak_mib": peak_mib,
        "tenfold.streamed_scan_s": await time_streamed_scans(run, "scan-tenfold", run.folder, model),
    }


async def acknowledgements(run: Run) -> Figures:
    """Small upserts to tables of three sizes, in turn."""
    sizes = {"small": 100_000, "medium": 1_000_000, "large": 10_000_000}
    models = {name: Model() for name in sizes}
    samples = {name: Samples() for name in sizes}
    async with serve(run.folder) as served:
        tables = {name: await served.load(models[name], run.scaled(rows), name) for name, rows in sizes.items()}
        for _ in range(run.repeats(300)):
            for name, table in tables.items():
                batch = models[name].updates(1000)
                with samples[name].timing():
                    await table.write(batch)
        for name, table in tables.items():
            await check_table(table, models[name], committed=False)
    return {f"{name}.ack_ms": samples[name].median_ms for name in sizes}


async def time_writes(
    run: Run, name: str, served: Served, table: rtd.Table, batches: Iterable[pa.RecordBatch]
) -> float:
    samples = Samples()
    with profiled(run.profile, name, served.pid), samples.timing():
        await write_all(table, batches)
        await table.commit()
    return samples[0]
