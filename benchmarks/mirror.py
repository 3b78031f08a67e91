"""A PostgreSQL mirror: the rate of its initial copy, and its lag under pgbench at full speed.

PostgreSQL, pgbench, rtd and this program share the machine, and all keep their defaults. Lag is measured from outside:
from the time that pgbench's transaction wrote into its history row, until a follower of rtd's changes holds that row.
"""

import argparse
import asyncio
import re
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

import rtd
from tests.support.daemon import Daemon, eventually
from tests.support.postgres import PGBENCH_TABLES, Postgres, assert_mirrored, catch_up

_HISTORY = "public.pgbench_history"
_ROWS_PER_SCALE = 100_011


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--scale", type=int, default=10, help="pgbench's: 100,000 accounts each")
    parser.add_argument("--clients", type=int, default=4)
    parser.add_argument("--seconds", type=int, default=30)
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory() as folder,
        Postgres(TimeZone="UTC") as postgres,
        Daemon(Path(folder), commit_interval=None) as daemon,
        postgres.connect() as connection,
    ):
        postgres.prepare_pgbench(options.scale)
        load = ("--no-vacuum", "--client", options.clients, "--time", options.seconds)
        alone = _pgbench(postgres, load)
        connection.execute(f"TRUNCATE {_HISTORY}")
        connection.execute("CHECKPOINT")

        rows = options.scale * _ROWS_PER_SCALE
        seconds = _copy(daemon, postgres)
        print(f"initial copy   {rows:,} rows in {seconds:.2f} s: {rows / seconds:,.0f} rows/s", flush=True)

        mirrored, lags = asyncio.run(_follow(daemon, postgres, connection, load))
        print(f"pgbench        {mirrored:,.0f} transactions/s with the mirror, {alone:,.0f} without")
        for label, part in (("lag", lags), ("  last tenth", lags[-len(lags) // 10 :])):
            median, high, highest = 1000 * np.percentile(part, [50, 99, 100])
            print(f"{label:<15}median {median:,.0f} ms, 99th percentile {high:,.0f} ms, highest {highest:,.0f} ms")

        catch_up(daemon.http, connection, "bench")
        for table in PGBENCH_TABLES:
            assert_mirrored(daemon.http, connection, table)
        print(f"checked        every table equals its source, after {len(lags):,} transactions")


def _copy(daemon: Daemon, postgres: Postgres) -> float:
    """Seconds from the request until every row is durable and readable."""

    def is_following() -> bool:
        time.sleep(0.02)
        source = daemon.http.get("/v1/sources/bench").ok()
        if source["state"] == "stopped":
            raise RuntimeError(source["last_error"])
        return bool(source["state"] == "following")

    began = time.perf_counter()
    daemon.http.put(
        "/v1/sources/bench", json={"type": "postgres", "url": postgres.url(), "tables": PGBENCH_TABLES}
    ).ok()
    eventually(is_following, 3600)
    return time.perf_counter() - began


def _pgbench(postgres: Postgres, load: tuple[object, ...]) -> float:
    with postgres.pgbench(*load) as process:
        output = process.communicate()[0]
    if process.returncode:
        raise RuntimeError(output)
    return float(re.findall(r"tps = ([\d.]+)", output)[0])


async def _follow(daemon: Daemon, postgres: Postgres, connection: Any, load: tuple[object, ...]) -> tuple[float, Any]:
    """pgbench's rate, and each transaction's lag in seconds."""
    lags: list[Any] = []

    async def collect(feed: Any) -> None:
        async for batch in feed:
            lags.append(time.time() - batch["mtime"].cast(pa.int64()).to_numpy() / 1e6)

    async with (
        rtd.connect(daemon.url, token="") as db,
        db.table(_HISTORY).changes() as feed,
        asyncio.TaskGroup() as tasks,
    ):
        collecting = tasks.create_task(collect(feed))
        rate = await asyncio.to_thread(_pgbench, postgres, load)
        (total,) = connection.execute(f"SELECT count(*) FROM {_HISTORY}").fetchone()
        async with asyncio.timeout(600):
            while sum(map(len, lags)) < total:  # noqa: ASYNC110
                await asyncio.sleep(0.05)
        collecting.cancel()
    return rate, np.concatenate(lags)


if __name__ == "__main__":
    main()
