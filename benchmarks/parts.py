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

from benchmarks import (
    bursts,
    floors,
    iceberg,
    jobs,
    latency,
    many_tables,
    memory,
    partitions,
    peers,
    reads,
    s3,
    small_requests,
    small_sql,
    text_files,
    tpch,
    writes,
)
from benchmarks.orders import Key
from benchmarks.run import PURGED, RELEASE, Figures, Run

Measurement: TypeAlias = Callable[[Run], Coroutine[Any, Any, Figures]]

SPEED_PARTS = (
    "upserts",
    "keys",
    "appends",
    "partitions",
    "latency",
    "requests",
    "scans",
    "cold",
    "lookups",
    "sizes",
    "tenfold",
    "jobs",
    "tenfold-jobs",
    "text",
    "tpch",
    "sql",
    "s3",
    "iceberg",
    "trickle",
    "idle",
)
MEMORY_PARTS = ("memory", "recovery", "bursts")
PEER_NAMES = (*peers.PEERS, RELEASE)
PEERS_IN_TARGETS = {
    "upserts": ("lance", "clickhouse", "paimon", RELEASE),
    "scans": ("lance", "paimon"),
    "cold": (RELEASE,),
    "lookups": ("duckdb",),
}

_ROUNDS = 3
_SCAN_ROUNDS = 5
_ICEBERG_ROUNDS = 5
_AFTER_UPSERTS = {"upserts", "keys", "latency", "scans", "cold", "lookups", "tenfold"}
_PEER_READS = {"latency", "scans", "lookups"}
# Their upserts come close enough to rtd's that they take turns with it.
_CLOSE_PEERS = ("lance", "clickhouse")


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
    """Lazy, since what follows the upserts needs their table and their rate.

    What is compared takes turns, so that a drift in the machine's speed meets both sides.
    """
    yield from _writes(run, peer_names)
    top_rate = figures.get("rtd.upserts_per_s", 0)
    parts = run.parts if top_rate else run.parts - _AFTER_UPSERTS
    if "scans" in parts:
        yield from _scans()
    if "cold" in parts:
        for _ in range(_ROUNDS):
            yield "cold lookup", partial(reads.cold_lookup, system="rtd")
            if f"{RELEASE}.upserts_per_s" in figures:
                yield "released cold lookup", partial(reads.cold_lookup, system=RELEASE)
    if "iceberg" in parts:
        for _ in range(_ICEBERG_ROUNDS):
            yield "upserts with and without Iceberg", iceberg.upserts
    plan: list[tuple[str, str, Measurement]] = [
        ("latency", "write then read", partial(latency.latency, top_rate=top_rate)),
        ("requests", "small requests", small_requests.small_requests),
        ("lookups", "lookups", reads.lookups),
        ("sizes", "three sizes", writes.acknowledgements),
        ("text", "CSV", partial(text_files.load, form="csv")),
        ("text", "JSON Lines", partial(text_files.load, form="json")),
        ("tpch", "TPC-H", tpch.tpch),
        ("sql", "small SQL", small_sql.small_sql),
        ("s3", "S3", s3.s3),
        ("iceberg", "small commits with Iceberg", iceberg.small_commits),
        ("tenfold", "streamed scan", reads.streamed_scan),
        ("tenfold", "ten times the table", writes.tenfold),
        ("jobs", "dropping partitions", jobs.drop_partitions),
        ("jobs", "delete by condition", partial(jobs.delete_rows, is_keyed=True)),
        ("jobs", "delete from an append table", partial(jobs.delete_rows, is_keyed=False)),
        ("jobs", "change of buckets", jobs.change_buckets),
        ("tenfold-jobs", "jobs at ten times the size", jobs.tenfold),
        ("trickle", "slowly written tables", many_tables.trickle),
        ("idle", "idle tables", many_tables.idle),
        ("memory", "small budget", memory.small_budget),
        ("recovery", "recovery", memory.recovery),
        ("bursts", "followers", bursts.followers),
        ("bursts", "wide lookup", bursts.wide_lookup),
        ("bursts", "cold lookups at once", bursts.cold_lookups),
        ("bursts", "many partitions", bursts.many_partitions),
    ]
    for part, name, measurement in plan:
        if part in parts:
            yield name, measurement
    for name in peers.PEERS:
        if name in peer_names and (run.parts & _PEER_READS or f"{name}.upserts_per_s" not in figures):
            yield name, partial(peers.measure, name=name)


def _writes(run: Run, peer_names: Sequence[str]) -> Iterator[tuple[str, Measurement]]:
    compared = bool(run.parts & {"upserts", "keys", "latency", "tenfold"})
    for turn in range(_ROUNDS):
        # Parts that need the table of the upserts, and not their rate, make do with one round.
        if compared or (turn == 0 and run.parts & _AFTER_UPSERTS):
            yield "upserts", partial(writes.upserts, key=Key.INTEGER)
        if RELEASE in peer_names and ("upserts" in run.parts or (turn == 0 and "cold" in run.parts)):
            yield "released upserts", writes.released_upserts
        for name in _CLOSE_PEERS:
            if "upserts" in run.parts and name in peer_names:
                yield f"{name} upserts", partial(peers.upserts, name=name)
        if "keys" in run.parts:
            yield "UUID keys", partial(writes.upserts, key=Key.UUID)
            yield "composite keys", partial(writes.upserts, key=Key.COMPOSITE)
        if "appends" in run.parts:
            yield "appends", writes.appends
            yield "Parquet write", floors.parquet_write
        if "partitions" in run.parts:
            yield "365 partitions", partial(partitions.scattered, partitioned=True)
            yield "no partitions", partial(partitions.scattered, partitioned=False)


def _scans() -> Iterator[tuple[str, Measurement]]:
    """A process has only one first scan, so each is a measurement of its own. The first round also times repeats."""
    yield "Parquet files", floors.parquet_files
    yield "purge", writes.purge
    for turn in range(_SCAN_ROUNDS):
        for name, filtered in (("full scan", False), ("filtered scan", True)):
            yield name, partial(reads.scan, system="rtd", filtered=filtered, repeat=turn == 0)
            yield f"purged {name}", partial(reads.scan, system=PURGED, filtered=filtered, repeat=False)
            yield f"Parquet {name}", partial(floors.parquet_scan, filtered=filtered, repeat=turn == 0)


def _in_child(measurement: Measurement, run: Run) -> Figures:
    return asyncio.run(measurement(run))
