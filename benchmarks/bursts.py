"""The daemon's peak memory when a little input asks for a lot of it. Each case has a new daemon with a small budget."""

import asyncio
from collections.abc import AsyncIterable
from contextlib import AsyncExitStack

import numpy as np
import pyarrow as pa

import rtd
from benchmarks.daemon import serve
from benchmarks.model import Model, Tally, WrongResultError, check_lookup, check_tally
from benchmarks.partitions import check_with_days, with_days
from benchmarks.profiling import profiled
from benchmarks.run import TABLE, Figures, Run
from rtd.units import MIB

_BUDGET = "256MiB"
_FOLLOWERS = 50
# These take 26 MiB.
_FOLLOWED_ROWS = 400_000
_FOLLOW_S_MAX = 300
_WIDE_ROWS = 1000
_WIDE_ROWS_PER_WRITE = 10
_WIDE_SCHEMA = pa.schema([pa.field("id", pa.int64(), nullable=False), pa.field("payload", pa.binary())])
_COLD_LOOKUPS = 16
_COLD_KEYS = 100
_PARTITIONS = 3000
_ROWS_PER_PARTITION = 10


async def followers(run: Run) -> Figures:
    model = Model()
    count = run.scaled(_FOLLOWED_ROWS)
    rows = next(model.inserts(count, count))
    async with serve(run.folder, memory=_BUDGET) as served, AsyncExitStack() as stack:
        table = await served.create(model)
        feeds = [await stack.enter_async_context(table.changes()) for _ in range(_FOLLOWERS)]
        with profiled(run.profile, "followers", served.pid):
            async with asyncio.timeout(_FOLLOW_S_MAX), asyncio.TaskGroup() as tasks:
                for feed in feeds:
                    tasks.create_task(_follow(feed, model.tally()))
                await table.write(rows)
        return {"bursts.followers_peak_mib": served.peak_mib}


async def _follow(feed: AsyncIterable[pa.RecordBatch], expected: Tally) -> None:
    tally = Tally()
    async for batch in feed:
        tally.add(batch)
        if tally.rows >= expected.rows:
            break
    check_tally(tally, expected)


async def wide_lookup(run: Run) -> Figures:
    ids = range(run.repeats(_WIDE_ROWS))
    async with serve(run.folder, memory=_BUDGET) as served:
        table = await served.db.create_table(TABLE, _WIDE_SCHEMA, primary_key=["id"])
        for start in ids[::_WIDE_ROWS_PER_WRITE]:
            part = ids[start : start + _WIDE_ROWS_PER_WRITE]
            await table.write(pa.record_batch([list(part), [_payload(number) for number in part]], schema=_WIDE_SCHEMA))
        await table.commit()
        written_mib = served.peak_mib
        with profiled(run.profile, "wide-lookup", served.pid):
            found = await table.lookup(pa.record_batch({"id": list(ids)}))
        looked_up_mib = served.peak_mib
    if sorted(found["id"].to_pylist()) != list(ids):
        raise WrongResultError(f"a lookup of {len(ids):,} keys gave {found.num_rows:,} rows, and not one for each")
    for number, payload in zip(found["id"].to_pylist(), found["payload"], strict=True):
        if payload.as_py() != _payload(number):
            raise WrongResultError(f"the row of key {number} came back with other bytes")
    return {"bursts.wide_written_peak_mib": written_mib, "bursts.wide_lookup_peak_mib": looked_up_mib}


def _payload(number: int) -> bytes:
    """Random bytes, so that a row is as large in a file as in memory."""
    return np.random.default_rng(number).bytes(MIB)


async def cold_lookups(run: Run) -> Figures:
    model = Model()
    async with serve(run.folder) as served:
        await served.load(model, run.rows)
        served.stop()
    picks = [model.pick(_COLD_KEYS) for _ in range(_COLD_LOOKUPS)]
    async with serve(run.folder, memory=_BUDGET) as served, AsyncExitStack() as stack:
        # Each lookup has a client of its own, since one client may join them into a single request.
        clients = [await stack.enter_async_context(rtd.connect(served.daemon.url, token="")) for _ in picks]
        with profiled(run.profile, "cold-lookups", served.pid):
            async with asyncio.TaskGroup() as tasks:
                lookups = [
                    tasks.create_task(db.table(TABLE).lookup(pa.record_batch({"id": numbers})))
                    for db, numbers in zip(clients, picks, strict=True)
                ]
        for lookup, numbers in zip(lookups, picks, strict=True):
            check_lookup(lookup.result(), model.rows(numbers))
        return {"bursts.cold_lookups_peak_mib": served.peak_mib}


async def many_partitions(run: Run) -> Figures:
    """The peak includes the commit of all the partitions."""
    model = Model()
    days = run.repeats(_PARTITIONS)
    rows = with_days(next(model.inserts(days * _ROWS_PER_PARTITION)), days)
    other = Model()
    async with serve(run.folder, memory=_BUDGET) as served:
        table = await served.db.create_table(TABLE, rows.schema, primary_key=["day", "id"], partition_by=["day"])
        await served.create(other, "other")
        with profiled(run.profile, "many-partitions", served.pid):
            await table.write(rows)
            refused = await _is_refused(served.daemon.url, "other", next(other.inserts(1)))
            await table.commit()
        await check_with_days(table, model, days)
        if not refused:
            other.check((await served.db.table("other").read()).to_batches())
        return {"bursts.partitions_peak_mib": served.peak_mib, "bursts.refused_requests": int(refused)}


async def _is_refused(url: str, name: str, rows: pa.RecordBatch) -> bool:
    """Write without the client's retries, which would hide a refusal."""
    async with rtd.connect(url, token="", retry_s=0) as db:
        try:
            await db.table(name).write(rows)
        except rtd.OverloadedError:
            return True
    return False
