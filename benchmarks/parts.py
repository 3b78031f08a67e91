"""Which measurements make up each part, and running each in a process of its own."""

import asyncio
import shutil
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Coroutine, Iterator, Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from typing import Any, TypeAlias

from benchmarks import floors, latency, memory, partitions, peers, reads, s3, small_requests, writes
from benchmarks.orders import Key
from benchmarks.run import Figures, Run

Measurement: TypeAlias = Callable[[Run], Coroutine[Any, Any, Figures]]

SPEED_PARTS = (
    "upserts",
    "keys",
    "appends",
    "partitions",
    "latency",
    "requests",
    "scans",
    "lookups",
    "sizes",
    "tenfold",
    "s3",
)
MEMORY_PARTS = ("memory", "recovery")
PEERS_IN_TARGETS = {"upserts": ("lance", "paimon"), "scans": ("lance", "paimon"), "lookups": ("duckdb",)}

_WRITE_ROUNDS = 3
_AFTER_UPSERTS = {"upserts", "keys", "latency", "scans", "lookups", "tenfold"}


def measure(run: Run, peer_names: Sequence[str]) -> tuple[Figures, list[str]]:
    """The figures, and the measurements that failed. Those give no figure, and the others go on.

    A figure that is measured more than once is its median.
    """
    figures: Figures = {}
    samples = defaultdict[str, list[float]](list)
    failures = []
    for name, measurement in _measurements(run, peer_names, figures):
        print(f"{name} ...", end=" ", file=sys.stderr, flush=True)
        began = time.perf_counter()
        run.folder.mkdir()
        try:
            with ProcessPoolExecutor(1, get_context("spawn")) as pool:
                found = pool.submit(_in_child, measurement, run).result()
        except Exception:
            traceback.print_exc()
            failures.append(name)
        else:
            for key, value in found.items():
                samples[key].append(value)
                figures[key] = statistics.median(samples[key])
            shown = ", ".join(f"{key} {value:,.{0 if value >= 1000 else 3}f}" for key, value in found.items())
            print(f"({time.perf_counter() - began:.0f} s) {shown}", file=sys.stderr)
        shutil.rmtree(run.folder)
    return figures, failures


def _measurements(run: Run, peer_names: Sequence[str], figures: Figures) -> Iterator[tuple[str, Measurement]]:
    """Lazy, since what follows the upserts needs their table and their rate."""
    for _ in range(_WRITE_ROUNDS):  # They take turns, so that a drift in the machine's speed meets them all.
        if run.parts & _AFTER_UPSERTS:
            yield "upserts", partial(writes.upserts, key=Key.INTEGER)
        if "upserts" in run.parts and "lance" in peer_names:  # The one peer that comes close.
            yield "lance upserts", partial(peers.upserts, name="lance")
        if "keys" in run.parts:
            yield "UUID keys", partial(writes.upserts, key=Key.UUID)
            yield "composite keys", partial(writes.upserts, key=Key.COMPOSITE)
        if "appends" in run.parts:
            yield "appends", writes.appends
            yield "Parquet write", floors.parquet_write
        if "partitions" in run.parts:
            yield "365 partitions", partial(partitions.scattered, partitioned=True)
            yield "no partitions", partial(partitions.scattered, partitioned=False)
    top_rate = figures.get("rtd.upserts_per_s", 0)
    plan: list[tuple[str, str, Measurement]] = [
        ("latency", "write then read", partial(latency.latency, top_rate=top_rate)),
        ("requests", "small requests", small_requests.small_requests),
        ("scans", "full scan", partial(reads.scan, filtered=False)),
        ("scans", "filtered scan", partial(reads.scan, filtered=True)),
        ("scans", "Parquet read", floors.parquet_read),
        ("lookups", "lookups", reads.lookups),
        ("sizes", "three sizes", writes.acknowledgements),
        ("s3", "S3", s3.s3),
        ("tenfold", "streamed scan", reads.streamed_scan),
        ("tenfold", "ten times the table", writes.tenfold),
        ("memory", "small budget", memory.small_budget),
        ("recovery", "recovery", memory.recovery),
    ]
    for part, name, measurement in plan:
        if part in run.parts and (top_rate or part not in _AFTER_UPSERTS):
            yield name, measurement
    for name in peer_names:
        yield name, partial(peers.measure, name=name)


def _in_child(measurement: Measurement, run: Run) -> Figures:
    return asyncio.run(measurement(run))
