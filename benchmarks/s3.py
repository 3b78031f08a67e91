"""The daemon on S3: moto on loopback, behind a proxy that delays and counts the requests."""

import asyncio
import statistics
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager
from pathlib import Path

from benchmarks.daemon import Served, check_table, serve
from benchmarks.model import Model
from benchmarks.profiling import profiled
from benchmarks.run import Figures, Run
from benchmarks.timing import Samples
from tests.support.proxy import FaultProxy, delay
from tests.support.s3 import Bucket, run_moto

_DELAY_S = 0.02
_ROUNDS = 4
_WRITE_ROWS = 1000
_COMMITS = 5


@contextmanager
def proxied_bucket() -> Iterator[tuple[Bucket, FaultProxy]]:
    with run_moto() as endpoint, Bucket.temporary(endpoint) as bucket, FaultProxy(endpoint) as proxy:
        yield bucket.through(proxy), proxy


@asynccontextmanager
async def serve_bucket(folder: Path, bucket: Bucket, **settings: str) -> AsyncIterator[Served]:
    # The variable for S3 alone would outrank the general one, if the caller's shell had set it.
    env = bucket.env | {"AWS_ENDPOINT_URL_S3": bucket.endpoint}
    async with serve(folder, env, release=None, warehouse=bucket.url, **settings) as served:
        yield served


async def s3(run: Run) -> Figures:
    with proxied_bucket() as (bucket, proxy):
        proxy.inject(delay(_DELAY_S), times=None)
        async with serve_bucket(run.folder / "remote", bucket) as remote:
            async with serve(run.folder / "local") as local:
                figures = await _acknowledgements(run, {"s3": remote, "local": local})
            for name, rows in (("small", run.scaled(250_000)), ("large", 10 * run.scaled(250_000))):
                figures |= await _commits(run, remote, proxy, name, rows)
    return figures


async def _acknowledgements(run: Run, daemons: dict[str, Served]) -> Figures:
    """Each write goes to both daemons in turn, while they commit the round before."""
    model = Model()
    samples = {name: Samples() for name in daemons}
    tables = {name: await served.create(model) for name, served in daemons.items()}
    claim = next(model.inserts(_WRITE_ROWS))  # A table's first write claims it, and so does wait for the store.
    for table in tables.values():
        await table.write(claim)
    for _ in range(_ROUNDS):
        batches = list(model.inserts(run.repeats(100) * _WRITE_ROWS, _WRITE_ROWS))
        commits = asyncio.gather(*(table.commit() for table in tables.values()))
        for turn, batch in enumerate(batches):
            for name in sorted(tables, reverse=bool(turn % 2)):
                with samples[name].timing():
                    await tables[name].write(batch)
        await commits
    for table in tables.values():
        await table.commit()
        await check_table(table, model)
    return {f"{name}.ack_ms": times.median_ms for name, times in samples.items()}


async def _commits(run: Run, served: Served, proxy: FaultProxy, name: str, rows: int) -> Figures:
    model = Model()
    counts = []
    samples = Samples()
    table = await served.load(model, rows, name)
    with profiled(run.profile, f"s3-commits-{name}", served.pid):
        for batch in model.upserts(_COMMITS):
            await served.settle()
            before = proxy.count(path=rf"\.db/{name}/")
            await table.write(batch)
            with samples.timing():
                await table.commit()
            counts.append(proxy.count(path=rf"\.db/{name}/") - before)
    await check_table(table, model)
    return {f"s3.{name}_commit_requests": statistics.median(counts), f"s3.{name}_commit_ms": samples.median_ms}
