"""TPC-H through `POST /v1/sql`, in turn with DuckDB on the generated Parquet files."""

import fcntl
import json
import math
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from pathlib import Path

import duckdb
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.daemon import Served, serve, write_all
from benchmarks.model import WrongResultError
from benchmarks.profiling import profiled
from benchmarks.run import Figures, Run
from benchmarks.timing import Samples

_KEYS = {
    "region": ["r_regionkey"],
    "nation": ["n_nationkey"],
    "supplier": ["s_suppkey"],
    "customer": ["c_custkey"],
    "part": ["p_partkey"],
    "partsupp": ["ps_partkey", "ps_suppkey"],
    "orders": ["o_orderkey"],
    "lineitem": ["l_orderkey", "l_linenumber"],
}
_RUNS = 2
_LOAD_BATCH_ROWS = 100_000
_QUERIES_PACKAGE = "duckdb-extension-tpch==1.5.5"
_PRINT_QUERIES = """
import duckdb, json, pathlib, sys
connection = duckdb.connect()
connection.load_extension(str(next(pathlib.Path(sys.argv[1]).rglob("tpch.duckdb_extension"))))
print(json.dumps(connection.sql("SELECT query FROM tpch_queries() ORDER BY query_nr").fetchnumpy()["query"].tolist()))
"""


async def tpch(run: Run) -> Figures:
    queries = _queries()
    files = run.folder / "parquet"
    _generate(files, run.scale)
    seconds = defaultdict[str, list[Samples]](list)
    async with serve(run.folder) as served:
        await _load(served, files)
        figures = {"tpch.loaded_peak_mib": served.peak_mib}
        with duckdb.connect() as reference, profiled(run.profile, "tpch", served.pid):
            for name in _KEYS:
                reference.read_parquet(str(files / f"{name}.parquet")).create_view(name)
            for number, query in enumerate(queries, 1):
                ours = Samples()
                theirs = Samples()
                for _ in range(_RUNS):
                    with theirs.timing():
                        expected = reference.sql(query).to_arrow_table()
                    with ours.timing():
                        found = await served.db.sql(query)
                    check_answer(number, found, expected)
                seconds["rtd"].append(ours)
                seconds["duckdb"].append(theirs)
        figures["tpch.peak_mib"] = served.peak_mib
    worst = max(range(len(queries)), key=lambda at: min(seconds["rtd"][at]) / min(seconds["duckdb"][at]))
    for system, samples in seconds.items():
        figures[f"{system}.tpch_s"] = statistics.geometric_mean(map(min, samples))
        figures[f"{system}.first_tpch_s"] = statistics.geometric_mean(runs[0] for runs in samples)
        figures[f"{system}.worst_tpch_s"] = min(samples[worst])
        figures |= {f"{system}.q{number}_s": min(runs) for number, runs in enumerate(samples, 1)}
    return figures


def check_answer(number: int, found: pa.Table, expected: pa.Table) -> None:
    """The same columns, and the same rows in the same order. Floats may differ by the order of their additions."""
    if found.schema.names != expected.schema.names or found.num_rows != expected.num_rows:
        raise WrongResultError(f"query {number} gave {found.shape} of {found.schema.names}, and not {expected.shape}")
    for name in expected.schema.names:
        for row, (got, wanted) in enumerate(zip(found[name].to_pylist(), expected[name].to_pylist(), strict=True), 1):
            are_floats = isinstance(got, float) and isinstance(wanted, float)
            if not (math.isclose(got, wanted, rel_tol=1e-9) if are_floats else got == wanted):
                raise WrongResultError(f"query {number} gave {got!r} for {name} in row {row}, and not {wanted!r}")


def _generate(files: Path, scale: float) -> None:
    generator = Path(sys.executable).with_name("tpchgen-cli")
    subprocess.run([generator, "parquet", "--quiet", "-s", str(scale), "-o", files], check=True)


async def _load(served: Served, files: Path) -> None:
    for name, key in _KEYS.items():
        with pq.ParquetFile(files / f"{name}.parquet") as file:
            table = await served.db.create_table(name, file.schema_arrow, primary_key=key)
            await write_all(table, file.iter_batches(_LOAD_BATCH_ROWS))
        await table.commit()
    await served.settle()


def _queries() -> list[str]:
    """The 22 queries. Their package needs an older DuckDB, so the first call on a machine installs the two apart."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rtd-tpch"
    cache.mkdir(parents=True, exist_ok=True)
    packages = cache / sys.implementation.cache_tag
    finished = packages / "finished"
    with (cache / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not finished.exists():
            install = [sys.executable, "-m", "pip", "install", "--quiet", "--upgrade", "--target", str(packages)]
            subprocess.run([*install, _QUERIES_PACKAGE], check=True)
            finished.touch()
    command = [sys.executable, "-c", _PRINT_QUERIES, str(packages)]
    queries: list[str] = json.loads(subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(packages)}))
    return queries
