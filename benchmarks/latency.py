"""The time to write a row and read it back, alone and beside a bulk writer."""

import asyncio
import math
import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import aiohttp
import pyarrow as pa

import rtd
from benchmarks.daemon import Served, check_table, serve
from benchmarks.model import BATCH_ROWS, Model, check_lookup, single_rows
from benchmarks.profiling import profiled
from benchmarks.run import TABLE, Figures, Run
from benchmarks.timing import Samples, freeze_heap, spool, unspool

_ROUNDS = 5
_RECORD = bytes(512)
# Longer than the commit interval, so that a commit is always among the samples.
_BULK_S = 12
_PROBE_INTERVAL_S = 0.01


class _Probe:
    """Writes a row and reads it back. The answers are checked once the clocks have stopped."""

    def __init__(self, table: rtd.Table, rows: pa.RecordBatch) -> None:
        self.unwritten = [(row, row.select(["id"])) for row in single_rows(rows)]
        self._table = table
        self._answers: list[tuple[pa.Table, pa.RecordBatch]] = []

    async def step(self, samples: Samples) -> None:
        row, key = self.unwritten.pop()
        with samples.timing():
            await self._table.write(row)
            found = await self._table.lookup(key)
        self._answers.append((found, row))

    async def finish(self) -> None:
        """The model counts the rows that were left over as written too."""
        for found, row in self._answers:
            check_lookup(found, row)
        if self.unwritten:
            await self._table.write(pa.concat_batches([row for row, _ in self.unwritten]))


async def latency(run: Run, top_rate: float) -> Figures:
    folder, model = run.copy_table("latency")
    async with serve(folder) as served:
        figures = await _alone(run, served, model) | await _beside_bulk(run, served, model, top_rate / 2)
        await check_table(served.db.table(TABLE), model, committed=False)
    return figures


async def _alone(run: Run, served: Served, model: Model) -> Figures:
    """rtd and the floor take turns, so that a drift in the machine's speed meets both."""
    count = run.repeats(200)
    ours = Samples()
    floor = Samples()
    probe = _Probe(served.db.table(TABLE), model.updates(count * (_ROUNDS + 1)))
    for _ in range(count):
        await probe.step(Samples())
    await served.settle()
    freeze_heap()
    log = os.open(run.folder / "floor.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    async with aiohttp.ClientSession() as session:
        with profiled(run.profile, "write-then-read", served.pid):
            for _ in range(_ROUNDS):
                for _ in range(count):
                    with floor.timing():
                        await _empty_request(session, served)
                        os.write(log, _RECORD)
                        os.fdatasync(log)
                        await _empty_request(session, served)
                for _ in range(count):
                    await probe.step(ours)
    os.close(log)
    await probe.finish()
    return {"rtd.write_read_ms": ours.median_ms, "floor.write_read_ms": floor.median_ms}


async def _beside_bulk(run: Run, served: Served, model: Model, rate: float) -> Figures:
    duration_s = run.repeats(_BULK_S)
    batches = math.ceil(rate * duration_s / BATCH_ROWS)
    file = spool(model.upserts(batches), model.key.schema, run.folder / "bulk.arrows")
    # New keys, which the bulk writer cannot overwrite between a write and its read. Enough for twice the time.
    count = round(2 * duration_s / _PROBE_INTERVAL_S)
    probe = _Probe(served.db.table(TABLE), next(model.inserts(count, count)))
    samples = Samples()
    freeze_heap()
    with ProcessPoolExecutor(1, get_context("spawn")) as pool:
        await asyncio.wrap_future(pool.submit(freeze_heap))  # Starts the process, and its imports, off the clock.
        await asyncio.wrap_future(pool.submit(_write_bulk, served.daemon.url, None, rate))
        with profiled(run.profile, "write-then-read-beside-bulk", served.pid):
            bulk = pool.submit(_write_bulk, served.daemon.url, file, rate)
            while not bulk.done() and probe.unwritten:
                await probe.step(samples)
                await asyncio.sleep(max(0, _PROBE_INTERVAL_S - samples[-1]))
            seconds = await asyncio.wrap_future(bulk)
    await probe.finish()
    return {
        "bulk.write_read_ms": samples.median_ms,
        "bulk.write_read_p99_ms": samples.percentile_ms(99),
        "bulk.write_read_max_ms": samples.percentile_ms(100),
        "bulk.upserts_per_s": batches * BATCH_ROWS / seconds,
    }


def _write_bulk(url: str, file: Path | None, rate: float) -> float:
    """Keep to a schedule of `rate` rows a second, catching up after a delay. Returns the seconds that it took."""

    async def write() -> float:
        async with rtd.connect(url, token="") as db:
            began = time.perf_counter()
            rows = 0
            for batch in unspool(file) if file else ():
                await db.table(TABLE).write(batch)
                rows += batch.num_rows
                await asyncio.sleep(max(0, began + rows / rate - time.perf_counter()))
            return time.perf_counter() - began

    return asyncio.run(write())


async def _empty_request(session: aiohttp.ClientSession, served: Served) -> None:
    async with session.get(f"{served.daemon.url}/healthz", raise_for_status=True) as response:
        await response.read()
