"""Many small commits to a warehouse on disk, with default upkeep and a clock that gains ten seconds with each."""

import gc
import os
import statistics
import time
from dataclasses import dataclass
from pathlib import Path
from random import Random

import anyio

from rtd.backend import open_backend
from rtd.budget import Budget
from rtd.engine import EngineSettings, open_engine
from rtd.lake.catalog import Catalog
from rtd.runtime import Runtime
from rtd.units import MIB
from tests.simulation.scenes import appending, batch, keyed

BUDGET_BYTES = 64 * MIB
_ROWS_PER_COMMIT = 10
_KEYS = 10_000


class _FastClock(Runtime):
    ahead_ms = 0

    def now_ms(self):
        return super().now_ms() + self.ahead_ms


class _Counting:
    def __init__(self, backend):
        self.requests, self._backend = 0, backend

    def __getattr__(self, name):
        self.requests += name in ("read", "write", "create", "list", "delete")
        return getattr(self._backend, name)


@dataclass
class Figures:
    """Each is for a stretch of commits: a mean where it varies from one commit to the next, or else the last value."""

    commits: int
    live_files: float
    stored_files: int
    snapshots: int
    manifests: float
    requests_per_commit: float
    cpu_ms_per_commit: float
    open_requests: float
    open_cpu_ms: float
    resident_mib: float
    cache_mib: float
    descriptors: int

    def __str__(self):
        return "  ".join(f"{name}={value:.6g}" for name, value in ((n, round(v, 1)) for n, v in vars(self).items()))


async def _open(backend):
    """The cost of opening the table with nothing cached, and how many manifests that reads."""
    counting, began = _Counting(backend), time.thread_time()
    table = await Catalog(counting, _Inline(), Budget()).open("t")
    return counting.requests, 1000 * (time.thread_time() - began), len(table.version.manifests)


class _Inline(Runtime):
    async def compute(self, work, size=None, *, bulk=False):
        return work()


async def grow(folder, kind, commits, stretches, rows_per_write):
    """The figures of each stretch. Counts and abandoned scans go on throughout."""
    clock, random, length = _FastClock(), Random(0), commits // stretches
    settings = EngineSettings(str(folder / "lake"), folder / "state", memory_bytes=BUDGET_BYTES, commit_interval_s=3600)
    async with open_backend(settings.warehouse) as backend:
        counting, results = _Counting(backend), []
        async with open_engine(settings, runtime=clock, backend=counting) as engine:
            table = await (appending if kind == "append" else keyed)(engine)
            for done in range(length, commits + 1, length):
                requests, began, files, openings = counting.requests, time.process_time(), [], []
                for number in range(length):
                    await _work(table, random, number, rows_per_write)
                    clock.ahead_ms += 10_000
                    files.append(engine.statistics()[0].files)
                    if number % 23 == 0:  # A prime, so that it meets the manifests at every point of their cycle.
                        openings.append(await _open(backend))
                open_requests, open_ms, manifests = map(statistics.mean, zip(*openings, strict=True))
                cpu_ms = 1000 * (time.process_time() - began) / length
                stored, resident_mib, descriptors = await anyio.to_thread.run_sync(_footprint, folder / "lake")
                results.append(
                    Figures(
                        commits=done,
                        live_files=statistics.mean(files),
                        stored_files=len(stored),
                        snapshots=sum(name.startswith("snapshot-") for name in stored),
                        manifests=manifests,
                        requests_per_commit=(counting.requests - requests) / length,
                        cpu_ms_per_commit=cpu_ms,
                        open_requests=open_requests,
                        open_cpu_ms=open_ms,
                        resident_mib=resident_mib,
                        cache_mib=engine.budget.cache.used / MIB,
                        descriptors=descriptors,
                    )
                )
                print(kind, results[-1], flush=True)
            assert await table.check() == []
            assert kind != "append" or await table.count() == commits * _ROWS_PER_COMMIT
    return results


async def _work(table, random, number, rows_per_write):
    keys = [random.randrange(_KEYS) for _ in range(_ROWS_PER_COMMIT)]
    for start in range(0, len(keys), rows_per_write):
        await table.write(batch(*((key, "x" * 20) for key in keys[start : start + rows_per_write])))
    await table.commit()
    if number % 10 == 0:
        async with table.scan() as plan:
            await anext(aiter(plan))
        await table.count(f"k = {keys[0]}")


def _footprint(warehouse):
    gc.collect()
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    stored = [name for _, _, names in os.walk(warehouse) for name in names]
    descriptors = []
    for _ in range(20):  # A compaction may still be under way, and what it has open for a moment is no leak.
        descriptors.append(len(os.listdir("/proc/self/fd")))
        time.sleep(0.05)
    return stored, pages * os.sysconf("SC_PAGE_SIZE") / MIB, min(descriptors)
