"""Scans and lookups in process, on the table that the upserts left."""

import asyncio
import pickle
import statistics
import subprocess
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa

import rtd
from benchmarks.daemon import baseline
from benchmarks.model import BATCH_ROWS, Model, Tally, check_lookup, check_tally
from benchmarks.orders import FILTER, Numbers
from benchmarks.profiling import profiled
from benchmarks.run import RELEASE, TABLE, Figures, Run, of_system
from benchmarks.timing import Samples, time_scans
from rtd.realtime import RealtimeContext, RealtimeWriter, ScanPlan, open_table, plan_scan

_STREAMED_SCANS = 3
_MANY_KEYS = 1000
_LOOKUP_ROUNDS = 5
_PROFILED_S_MIN = 2
_COLD_LOOKUPS = 9
_COLD_PROGRAM = Path(__file__).with_name("cold_lookups.py")


async def scan(run: Run, system: str, *, filtered: bool, repeat: bool) -> Figures:
    name = "filtered" if filtered else "scan"
    folder, model = run.copy_table(name, system)
    async with _three_sources(folder, model) as context:
        await (await plan_scan(context, where=FILTER)).close()  # Imports the filter's parser, and reads no rows.
        with profiled(run.profile, name):
            figures = await time_scans(partial(_read, context, filtered), model, filtered=filtered, repeat=repeat)
    return of_system(system, figures)


async def streamed_scan(run: Run) -> Figures:
    return {"rtd.streamed_scan_s": await time_streamed_scans(run, "scan-streamed", *run.copy_table("streamed"))}


async def time_streamed_scans(run: Run, name: str, folder: Path, model: Model) -> float:
    """The median seconds of full scans that keep no rows."""
    samples = Samples()
    async with _three_sources(folder, model) as context:
        expected = model.tally()
        with profiled(run.profile, name):
            for _ in range(_STREAMED_SCANS):
                tally = Tally()
                with samples.timing():
                    async with await plan_scan(context) as plan:
                        async for batch in plan:
                            tally.add(batch)
                _require_three_sources(plan)
                check_tally(tally, expected)
    return statistics.median(samples)


@asynccontextmanager
async def _three_sources(folder: Path, model: Model) -> AsyncIterator[RealtimeContext]:
    """The table with further updates, to 1% of it at level 0 and to 1% in memory."""
    async with open_table(folder / "warehouse", TABLE) as table:
        context = RealtimeContext(table)
        writer = RealtimeWriter(context)
        offset = context.durable_offsets.end
        for commits in (True, False):
            rows = model.updates(model.size // 100)
            rows = rows.add_column(0, "_REALTIME_OFFSET", pa.array(offset + np.arange(rows.num_rows)))
            offset += rows.num_rows
            for start in range(0, rows.num_rows, BATCH_ROWS):
                await writer.write(rows.slice(start, BATCH_ROWS))
            if commits:
                await writer.commit_with_progress(await writer.prepare_commit_with_progress(), lift=False)
                await writer.refresh_committed_snapshot()
        try:
            yield context
        finally:
            context.close()


async def _read(context: RealtimeContext, filtered: bool) -> list[pa.RecordBatch]:
    async with await plan_scan(context, where=FILTER if filtered else None) as plan:
        batches = [batch async for batch in plan]
    _require_three_sources(plan)
    return batches


def _require_three_sources(plan: ScanPlan) -> None:
    report = plan.report
    if not (report.upper_levels.rows_read and report.level_0.rows_read and report.memory.rows_read):
        raise RuntimeError(f"the scan did not read all three sources: {report}")


async def cold_lookup(run: Run, system: str) -> Figures:
    """One key, from the table that this system's own upserts left."""
    folder, model = run.copy_table("cold", system)
    return {f"{system}.cold_lookup_ms": await _cold_ms(system, folder, model, 1, _COLD_LOOKUPS)}


async def _cold_ms(system: str, folder: Path, model: Model, size: int, times: int) -> float:
    """The median time of a lookup that is the first of its database."""
    python = baseline().python if system == RELEASE else sys.executable
    picks = [model.pick(size) for _ in range(times)]
    ran = await asyncio.to_thread(
        subprocess.run,
        [python, "-P", _COLD_PROGRAM, folder, TABLE],
        env=baseline().environment() if system == RELEASE else None,
        input=pickle.dumps([numbers.tolist() for numbers in picks]),
        stdout=subprocess.PIPE,
        check=True,
    )
    samples = Samples()
    for (seconds, rows), numbers in zip(pickle.loads(ran.stdout), picks, strict=True):
        check_lookup(pa.Table.from_pylist(rows, model.key.schema), model.rows(numbers))
        samples.append(seconds)
    return samples.median_ms


async def lookups(run: Run) -> Figures:
    folder, model = run.copy_table("lookups")
    figures = {"rtd.cold_lookup_many_ms": await _cold_ms("rtd", folder, model, _MANY_KEYS, 3)}
    # The long interval keeps the rows of the last step in memory, and changes nothing else.
    async with rtd.open(folder, commit_interval="1h") as db:
        table = db.table(TABLE)
        await table.write(model.updates(1))  # Makes this process the table's owner, as a daemon is.
        await table.commit()
        one = Samples()
        many = Samples()
        for _ in range(_LOOKUP_ROUNDS):  # They take turns, so that a drift in the machine's speed meets both.
            one += await _warm(run, "lookup", table, model, 1, 100)
            many += await _warm(run, "lookup-many", table, model, _MANY_KEYS, 4)
        figures["rtd.lookup_ms"] = one.median_ms
        figures["rtd.lookup_many_ms"] = many.median_ms
        await table.write(model.updates(model.size // 100))
        figures["rtd.lookup_with_memory_ms"] = (await _warm(run, "lookup-with-memory", table, model, 1, 500)).median_ms
    return figures


async def _warm(run: Run, name: str, table: rtd.Table, model: Model, size: int, times: int) -> Samples:
    picks = [model.pick(size) for _ in range(run.repeats(times))]
    await _look_up(table, model, picks)
    with profiled(run.profile, name):
        samples = await _look_up(table, model, picks)
        while run.profile and sum(samples) < _PROFILED_S_MIN:
            samples += await _look_up(table, model, picks)
    return samples


async def _look_up(table: rtd.Table, model: Model, picks: list[Numbers]) -> Samples:
    samples = Samples()
    found = []
    for keys in [pa.record_batch({"id": numbers}) for numbers in picks]:
        with samples.timing():
            found.append(await table.lookup(keys))
    for rows, numbers in zip(found, picks, strict=True):
        check_lookup(rows, model.rows(numbers))
    return samples
