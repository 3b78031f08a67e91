"""Loading CSV and JSON Lines with `rtd write --create`, as a whole process, in turn with DuckDB's load."""

import asyncio
import os
import select
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import duckdb
import pyarrow as pa

from benchmarks.daemon import check_table, peak_mib_of, serve
from benchmarks.model import Model
from benchmarks.run import Figures, Run
from tests.support.daemon import RTD, clean_environment

_ROWS = 1_000_000
_ROUNDS = 5
_POLL_S = 0.05
_DUCKDB_LOAD = """
import duckdb, sys
duckdb.execute(f"CREATE TABLE orders AS FROM read_{sys.argv[1]}(?)", [sys.argv[2]])
assert duckdb.sql("SELECT count(*) FROM orders").fetchall() == [(int(sys.argv[3]),)]
"""


async def load(run: Run, form: str) -> Figures:
    """`form` is `csv` or `json`. A last round loads ten times the rows."""
    samples = defaultdict[str, list[float]](list)
    rows = run.scaled(_ROWS)
    file = run.folder / f"orders.{form}"
    async with serve(run.folder) as served:

        async def by_rtd(system: str, name: str, model: Model) -> None:
            command = [RTD, "write", name, file, "--create", "--key", "id", "--url", served.daemon.url]
            seconds, peak_mib = await asyncio.to_thread(_measure, command)
            samples[f"{system}.{form}_load_s"].append(seconds)
            samples[f"{system}.{form}_load_peak_mib"].append(peak_mib)
            await check_table(served.db.table(name), model, committed=False)
            await served.db.drop_table(name)
            await served.settle()

        model = _write_file(file, form, rows)
        for turn in range(run.repeats(_ROUNDS)):
            seconds, _ = await asyncio.to_thread(_measure, [sys.executable, "-c", _DUCKDB_LOAD, form, file, str(rows)])
            samples[f"duckdb.{form}_load_s"].append(seconds)
            await by_rtd("rtd", f"orders_{turn}", model)
        await by_rtd("tenfold", "large", _write_file(file, form, 10 * rows))
    return {name: statistics.median(values) for name, values in samples.items()}


def _write_file(file: Path, form: str, rows: int) -> Model:
    model = Model()
    with duckdb.connect() as connection:
        connection.execute("SET enable_progress_bar = false")
        connection.register("orders", pa.RecordBatchReader.from_batches(model.key.schema, model.inserts(rows)))
        connection.execute(f"COPY orders TO ? (FORMAT {form})", [str(file)])
    return model


def _measure(command: list[str | Path]) -> tuple[float, float]:
    """A process's seconds, and its peak resident MiB.

    The peak is read while it runs, since the figure that `wait` gives would include this process's own.
    """
    began = time.perf_counter()
    peak_mib = 0.0
    with subprocess.Popen(command, env=clean_environment(), stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as child:
        assert child.stderr
        exited = os.pidfd_open(child.pid)
        try:
            while not select.select([exited], [], [], _POLL_S)[0]:
                peak_mib = peak_mib_of(child.pid) or peak_mib
        finally:
            os.close(exited)
        seconds = time.perf_counter() - began
        if child.wait():
            raise RuntimeError(f"{command[:3]} failed: {child.stderr.read().decode()}")
    return seconds, peak_mib
