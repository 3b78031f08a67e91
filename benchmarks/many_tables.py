"""What tables cost while they are idle, and whether hundreds of slowly written ones keep their commit interval."""

import asyncio
import time
from dataclasses import dataclass, field

import pyarrow as pa

import rtd
from benchmarks.daemon import Served, check_table, serve
from benchmarks.model import Model
from benchmarks.profiling import profiled
from benchmarks.run import Figures, Run
from benchmarks.s3 import proxied_bucket, serve_bucket
from benchmarks.timing import Samples, freeze_heap

_WRITE_ROWS = 5
_IDLE_TABLES = 300
_QUIET_S = 70  # A commit is followed by one expiry, a minute later.
_WINDOW_S = 120
_TRICKLE_TABLES = 500
_WRITE_INTERVAL_S = 5
_WRITES = 6
_HEALTH_INTERVAL_S = 0.05
_COMMIT_POLL_S = 0.5
_COMMITS_S_MAX = 300


@dataclass
class _SmallTable:
    """A table and what it must hold. Only `write` changes it, and one task calls that."""

    table: rtd.Table
    model: Model = field(default_factory=Model)
    acknowledged_at: list[float] = field(default_factory=list)
    """The time of each write's reply, by the clock that also stamps the snapshots."""

    async def write(self) -> None:
        await self.table.write(pa.Table.from_batches(self.model.inserts(_WRITE_ROWS)))
        self.acknowledged_at.append(time.time())


async def idle(run: Run) -> Figures:
    """One daemon on disk and one on S3 wait through the same window, since neither figure is a speed."""
    with proxied_bucket() as (bucket, proxy):
        async with serve(run.folder / "local") as local, serve_bucket(run.folder / "remote", bucket) as remote:
            tables = await _create(local, run.repeats(_IDLE_TABLES)) + await _create(remote, 1)
            for small in tables:
                await small.write()
                await small.table.commit()
            await asyncio.sleep(run.repeats(_QUIET_S))

            window = Samples()
            with profiled(run.profile, "idle", local.pid), window.timing():
                cpu_before_s = local.cpu_s
                requests_before = proxy.count()
                await asyncio.sleep(run.repeats(_WINDOW_S))
                cpu_s = local.cpu_s - cpu_before_s
                requests = proxy.count() - requests_before
            for small in tables:
                await check_table(small.table, small.model)
    return {
        "idle.core_percent": 100 * cpu_s / window[0],
        "idle.s3_requests_per_hour": 3600 * requests / window[0],
    }


async def trickle(run: Run) -> Figures:
    """Nothing asks for a commit, so the lag is that of the daemon's own schedule."""
    health = Samples()
    async with serve(run.folder) as served:
        tables = await _create(served, run.repeats(_TRICKLE_TABLES))
        freeze_heap()
        with profiled(run.profile, "trickle", served.pid):
            async with asyncio.TaskGroup() as tasks:
                probing = tasks.create_task(_probe_health(served, health))
                await _write_in_turn(tables)
                await _wait_until_committed(tables)
                probing.cancel()
        lags = [await _worst_lag_s(small) for small in tables]
        for small in tables:
            await check_table(small.table, small.model)
    return {"trickle.commit_lag_s": max(lags), "trickle.healthz_s": max(health)}


async def _create(served: Served, count: int) -> list[_SmallTable]:
    return [_SmallTable(await served.create(Model(), f"table_{number}")) for number in range(count)]


async def _write_in_turn(tables: list[_SmallTable]) -> None:
    """The tables' writes are spread evenly over the interval. A table that falls behind catches up."""
    began = time.perf_counter()

    async def write(small: _SmallTable, phase: float) -> None:
        for turn in range(_WRITES):
            await asyncio.sleep(max(0, began + (turn + phase) * _WRITE_INTERVAL_S - time.perf_counter()))
            await small.write()

    async with asyncio.TaskGroup() as tasks:
        for place, small in enumerate(tables):
            tasks.create_task(write(small, place / len(tables)))


async def _wait_until_committed(tables: list[_SmallTable]) -> None:
    async with asyncio.timeout(_COMMITS_S_MAX):
        for small in tables:
            while await small.table.count(committed=True) < small.model.size:  # noqa: ASYNC110
                await asyncio.sleep(_COMMIT_POLL_S)


async def _probe_health(served: Served, samples: Samples) -> None:
    """Each probe has a new connection, as a supervisor's does, and a thread, so that it waits for no writer here."""

    def probe() -> None:
        with samples.timing():
            served.daemon.http.get("/healthz").ok()

    while True:
        await asyncio.to_thread(probe)
        await asyncio.sleep(_HEALTH_INTERVAL_S)


async def _worst_lag_s(small: _SmallTable) -> float:
    """The longest time from a write's reply to the snapshot that shows its rows to other engines.

    Those skip level 0, so it is the COMPACT snapshot of a commit. All keys are new, so row counts tell what it holds.
    """
    snapshots = [snapshot for snapshot in await small.table.snapshots() if snapshot["kind"] == "COMPACT"]
    lags = []
    for writes, acknowledged_at in enumerate(small.acknowledged_at, 1):
        times_ms = [snapshot["time_ms"] for snapshot in snapshots if snapshot["total_rows"] >= writes * _WRITE_ROWS]
        if not times_ms:
            raise RuntimeError(f"no COMPACT snapshot of {small.table.name} holds its write number {writes}")
        lags.append(float(min(times_ms)) / 1000 - acknowledged_at)
    return max(lags)
