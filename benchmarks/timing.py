"""Clocks, and batches that are ready before one starts."""

import gc
import os
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import pyarrow as pa

from benchmarks.model import Model, Tally, check_tally
from benchmarks.run import Figures

_SCAN_REPEATS = 5
_SCAN_PATIENCE_S = 5.0


class Samples(list[float]):
    """Durations, in seconds."""

    @contextmanager
    def timing(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self.append(time.perf_counter() - began)

    @property
    def median_ms(self) -> float:
        return statistics.median(self) * 1000

    def percentile_ms(self, percent: int) -> float:
        return sorted(self)[min(len(self) - 1, len(self) * percent // 100)] * 1000


def freeze_heap() -> None:
    """Keep the collector's passes over the prepared input out of the timings."""
    gc.collect()
    gc.freeze()


async def time_scans(
    scan: Callable[[], Awaitable[list[pa.RecordBatch]]], model: Model, *, filtered: bool, repeat: bool = True
) -> Figures:
    """Seconds for the first scan, and with `repeat` the median of the repeats. A very slow scan stands for both."""
    samples = Samples()
    expected = model.tally(filtered=filtered)
    while len(samples) <= (_SCAN_REPEATS if repeat else 0) and sum(samples) < _SCAN_PATIENCE_S:
        with samples.timing():
            batches = await scan()
        if len(samples) == 1:
            model.check(batches, filtered=filtered)
        check_tally(_tally(batches), expected)
        del batches
    name = "filtered" if filtered else "scan"
    figures = {f"first_{name}_s": samples[0]}
    if repeat:
        figures[f"{name}_s"] = statistics.median(samples[1:] or samples)
    return figures


def _tally(batches: list[pa.RecordBatch]) -> Tally:
    tally = Tally()
    for batch in batches:
        tally.add(batch)
    return tally


def spool(batches: Iterable[pa.RecordBatch], schema: pa.Schema, path: Path) -> Path:
    """Put batches in a file, and sync it so that its write-back falls into no timing."""
    with pa.OSFile(str(path), "wb") as file:
        with pa.ipc.new_stream(file, schema) as writer:
            for batch in batches:
                writer.write_batch(batch)
        os.fsync(file.fileno())
    return path


def unspool(path: Path) -> Iterator[pa.RecordBatch]:
    with pa.OSFile(str(path)) as file:
        yield from pa.ipc.open_stream(file)
