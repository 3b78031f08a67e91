"""Following changes: the lag under pgbench, a backlog, and a transaction that is far larger than memory."""

import asyncio
import time
from collections.abc import AsyncIterable, Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

import rtd
from benchmarks.daemon import peak_mib_of
from benchmarks.mirror.rig import PATIENCE_S, Options, Rig, rigged
from benchmarks.run import Figures, of_system
from rtd.units import MIB
from tests.support.postgres import PGBENCH_TABLES

BUDGET_MIB = 128
_HISTORY = "public.pgbench_history"
_PGBENCH_SCALE = 10
_NOTE_BYTES = 512


def lag(options: Options) -> Figures:
    with rigged(options) as rig:
        rig.postgres.prepare_pgbench(options.scaled(_PGBENCH_SCALE))
        rig.settle()
        _, alone = rig.pgbench(max(1, options.seconds // 2))
        rig.sql(f"TRUNCATE {_HISTORY}")
        rig.settle()
        rig.mirror(tables=PGBENCH_TABLES)
        rates = []
        with rig.measuring("lag") as cost:
            lags = lags_during(rig, _HISTORY, lambda: rates.append(rig.pgbench(options.seconds)[1]))
        _check_pgbench(rig)
    figures = cost.of_rows(0) | {"rows_per_s": rates[0], "alone_rows_per_s": alone} | _percentiles(lags)
    return of_system("lag", figures) | of_system("late", _percentiles(lags[-len(lags) // 10 :]))


def lags_during(rig: Rig, table: str, work: Callable[[], object]) -> NDArray[np.float64]:
    """For each row that `work` adds to an empty table, the seconds from its `mtime` until a follower of rtd has it."""
    lags: list[NDArray[np.float64]] = []

    async def collect(feed: AsyncIterable[pa.RecordBatch]) -> None:
        async for batch in feed:
            lags.append(time.time() - batch["mtime"].cast(pa.int64()).to_numpy() / 1e6)

    async def follow() -> None:
        async with (
            rtd.connect(rig.daemon.url, token="") as db,
            db.table(table).changes() as feed,
            asyncio.TaskGroup() as tasks,
        ):
            collecting = tasks.create_task(collect(feed))
            await asyncio.to_thread(work)
            total = await asyncio.to_thread(rig.count, table)
            async with asyncio.timeout(PATIENCE_S):
                while sum(map(len, lags)) < total:  # noqa: ASYNC110
                    await asyncio.sleep(0.05)
            collecting.cancel()

    asyncio.run(follow())
    return np.concatenate(lags)


def _percentiles(lags: NDArray[np.float64]) -> Figures:
    median, high, worst = 1000 * np.percentile(lags, [50, 99, 100])
    return {"median_ms": median, "p99_ms": high, "worst_ms": worst}


def _check_pgbench(rig: Rig) -> None:
    rig.wait_for(rig.log_end())
    for table in PGBENCH_TABLES:
        rig.check(table)


def backlog(options: Options) -> Figures:
    """The second backlog is made without waiting for the disk, so a slow disk does not flatter its ratio."""
    with rigged(options) as rig:
        rig.postgres.prepare_pgbench(options.scaled(_PGBENCH_SCALE))
        rig.settle()
        rig.mirror(tables=PGBENCH_TABLES)
        figures = _drain(rig, "backlog")
        rig.sql("ALTER DATABASE postgres SET synchronous_commit = off")
        return figures | _drain(rig, "unsynced")


def _drain(rig: Rig, name: str) -> Figures:
    """The clock starts with the daemon's process, and stops when every change is durable and readable."""
    if status := rig.daemon.stop():
        raise RuntimeError(f"rtd serve stopped with status {status}")
    rows, made_per_s = rig.pgbench(rig.options.seconds)
    rig.daemon.start(wait=False)
    with rig.measuring(name) as cost:
        rig.wait_for_rows(rows)
    _check_pgbench(rig)
    return of_system(name, cost.of_rows(rows) | {"pgbench_rows_per_s": made_per_s})


def large_transaction(options: Options) -> Figures:
    """The table has no key, so a row that landed twice would show."""
    rows = options.scaled(10 * BUDGET_MIB * MIB // _NOTE_BYTES)
    with rigged(options, memory=f"{BUDGET_MIB}MiB") as rig:
        rig.sql("CREATE TABLE events (id bigint, note text)")
        rig.mirror(tables=["public.events"])
        note = f"repeat(md5(n::text), {_NOTE_BYTES // 32})"
        rig.sql(f"INSERT INTO events SELECT n, {note} FROM generate_series(0, {rows - 1}) n")
        with rig.measuring("transaction") as cost:
            rig.wait_for_rows(rows)
        rig.wait_for(rig.log_end())
        asyncio.run(_check_each_once(rig, "public.events", rows))
        peak_mib = peak_mib_of(rig.daemon.process.pid)
        if peak_mib is None:
            raise RuntimeError("rtd serve has ended")
    return of_system("transaction", cost.of_rows(rows) | {"peak_mib": peak_mib})


async def _check_each_once(rig: Rig, name: str, rows: int) -> None:
    ids = []
    note_bytes = 0
    async with rtd.connect(rig.daemon.url, token="") as db:
        table = db.table(name)
        await table.commit()
        async with table.scan(committed=True) as batches:
            async for batch in batches:
                ids.append(batch["id"].to_numpy().copy())
                note_bytes += pc.sum(pc.binary_length(batch["note"]), min_count=0).as_py()
    if not np.array_equal(np.sort(np.concatenate(ids)), np.arange(rows)) or note_bytes != rows * _NOTE_BYTES:
        raise RuntimeError(f"{name} does not have each of the transaction's {rows:,} rows once")
