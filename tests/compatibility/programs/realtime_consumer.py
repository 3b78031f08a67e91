"""A consumer of a queue, written against the release's docs/realtime.md, with a store of its own for one table.

Run with `first`, it commits a part of the queue and gives up the rest. Run with `second` in the same folder, it
replays the queue and commits all of it.
"""

import asyncio
import sys
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from rtd import ConflictError, UnavailableError
from rtd.realtime import (
    ArrowRealtimeStore,
    PartitionBucket,
    RealtimeContext,
    RealtimeWriter,
    RowKind,
    StoreStatistics,
    open_table,
    plan_scan,
)

OFFSET = "_REALTIME_OFFSET"
BUCKETS = [PartitionBucket((("region", region),), 0) for region in ("east", "west")]

# Offsets have gaps, keys repeat, and a key always lies in the same region.
QUEUE = [{OFFSET: 2 * n, "id": n % 10, "region": ("east", "west")[n % 2], "n": n} for n in range(24)]
KINDS = [RowKind.DELETE if n % 7 == 6 else RowKind.INSERT for n in range(24)]
CUT = 31

VIEWS = []


class ListView:
    def __init__(self, batches):
        self.batches = batches
        self.is_closed = False

    async def read(self, start, end, hint, report):
        assert not self.is_closed
        for batch in self.batches:
            rows = batch.filter((pc.field(OFFSET) >= start) & (pc.field(OFFSET) < end))
            if rows.num_rows:
                yield rows
            else:
                report.parts_skipped += 1

    def close(self):
        self.is_closed = True


class ListStore:
    """Has the members of `RealtimeStore` and no others."""

    def __init__(self, layout):
        self._schema = layout.store_write
        self._rows = pa.RecordBatch.from_pylist([], self._schema)
        self._sealed_end = 0

    async def write(self, rows):
        assert rows.schema == self._schema
        self._rows = pa.concat_batches([self._rows, rows])
        offsets = self._rows[OFFSET].to_pylist()
        assert offsets == sorted(set(offsets))

    async def seal(self, end):
        self._sealed_end = max(self._sealed_end, end)

    def view(self):
        VIEWS.append(ListView([self._rows]))
        return VIEWS[-1]

    def release(self, end):
        self._rows = self._rows.slice(self._count_below(end))

    def statistics(self):
        sealed = self._count_below(self._sealed_end)
        building = self._rows.num_rows - sealed
        return StoreStatistics(building, 64 * building, sealed, 64 * sealed, memory_bytes=64 * self._rows.num_rows)

    def _count_below(self, end):
        return sum(offset < end for offset in self._rows[OFFSET].to_pylist())


def expected(is_keyed, up_to=1000):
    """The values of `n` in the table, once it has the queue's offsets below `up_to`."""
    latest = {}
    for event, kind in zip(QUEUE, KINDS, strict=True):
        if event[OFFSET] < up_to:
            latest[event["id"] if is_keyed else event["n"]] = (event["n"], kind)
    return sorted(n for n, kind in latest.values() if not is_keyed or kind == RowKind.INSERT)


async def values(batches):
    return sorted([n async for batch in batches for n in batch["n"].to_pylist()])


async def scan(source, **arguments):
    async with await plan_scan(source, **arguments) as plan:
        return await values(plan)


async def raises(kind, call):
    try:
        await call
    except kind:
        return True
    return False


async def first_run(table, context, is_keyed):
    system = ["_SEQUENCE_NUMBER", "_VALUE_KIND"] if is_keyed else []
    columns = ["id", "region", "n"]
    assert context.layout.input.names == [OFFSET, *columns]
    assert context.layout.store_write.names == [*system, OFFSET, *columns]
    assert context.layout.commit.names == [*system, *columns]
    assert context.layout.query.names == [*(system or ["_VALUE_KIND"]), *columns]

    writer = RealtimeWriter(context)
    await writer.write(pa.Table.from_pylist(QUEUE), KINDS if is_keyed else None)
    assert await scan(context) == expected(is_keyed)
    assert await scan(context, up_to=CUT) == expected(is_keyed, CUT)
    assert await scan(table) == []
    assert len(await scan(context, limit=3, columns=["n"])) == 3

    await writer.seal(11)
    assert (context.statistics().sealed_rows, context.statistics().building_rows) == (6, 18)
    earlier = await writer.prepare_commit_with_progress(11)
    later = await writer.prepare_commit_with_progress(CUT)
    assert sorted(part.bucket for part in later) == BUCKETS
    assert {part.bucket: part.previous_end for part in later} == {part.bucket: part.end for part in earlier}
    assert all(part.previous_end <= part.start < part.end <= CUT for part in later)
    assert await raises(ConflictError, writer.commit_with_progress(later))

    # A plan keeps its moment through a commit, which may be repeated.
    async with await plan_scan(context, where="region = 'east'") as plan:
        snapshot_id = await writer.commit_with_progress(earlier + later, up_to=CUT, properties={"job": "consumer"})
        assert await writer.commit_with_progress(earlier + later, up_to=CUT) == snapshot_id
        await writer.refresh_committed_snapshot(snapshot_id)
        (split,) = plan.splits
        assert await values(plan.read(split)) == [n for n in expected(is_keyed) if n % 2 == 0]
        assert (plan.report.buckets_read, plan.report.buckets_skipped) == (1, 1)
        assert plan.report.memory.rows_read > 0

    assert [context.durable_offsets.of(bucket) for bucket in BUCKETS] == [CUT, CUT]
    assert (context.statistics().sealed_rows, context.statistics().building_rows) == (0, 8)
    assert await scan(context) == expected(is_keyed)
    assert await scan(context, committed=True) == expected(is_keyed, CUT)
    assert await scan(table, snapshot_id=snapshot_id) == expected(is_keyed, CUT)
    context.close()
    assert await raises(UnavailableError, writer.seal())


async def second_run(table, context, is_keyed):
    assert [context.durable_offsets.of(bucket) for bucket in BUCKETS] == [CUT, CUT]
    assert await scan(context) == expected(is_keyed, CUT)
    async with RealtimeWriter(context) as writer:
        await writer.write(pa.Table.from_pylist(QUEUE), KINDS if is_keyed else None, replay=True)
        assert await scan(context) == expected(is_keyed)
        await writer.commit_with_progress(await writer.prepare_commit_with_progress(), lift=True)
        await writer.refresh_committed_snapshot()
    assert [context.durable_offsets.of(bucket) for bucket in BUCKETS] == [45, 47]
    assert await scan(table, committed=True) == expected(is_keyed)
    assert context.statistics() == StoreStatistics()


async def main():
    run = {"first": first_run, "second": second_run}[sys.argv[1]]
    stores = {
        "default": ({}, None),
        "spilling": ({"realtime.spill-enabled": "true", "realtime.store.stats-mode": "full"}, None),
        "arrow": ({"realtime.read-view-ttl": "1 min"}, ArrowRealtimeStore),
        "custom": ({}, ListStore),
    }
    for name, (options, store_factory) in stores.items():
        for is_keyed in (True, False):
            definition = {
                "columns": [
                    {"name": "id", "type": "BIGINT"},
                    {"name": "region", "type": "STRING"},
                    {"name": "n", "type": "INT"},
                ],
                "primary_key": ["id", "region"] if is_keyed else [],
                "partition_by": ["region"],
                "options": options | ({"bucket": "1"} if is_keyed else {}),
            }
            async with open_table("lake", f"{name}_{is_keyed}", create=definition, memory_bytes=2**26) as table:
                await run(table, RealtimeContext(table, store_factory=store_factory, spill_dir="spill"), is_keyed)

    assert VIEWS, "the custom store was not used"
    assert all(view.is_closed for view in VIEWS)
    print("done")


Path("spill").mkdir(exist_ok=True)
asyncio.run(main())
