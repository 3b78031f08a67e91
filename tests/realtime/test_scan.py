import pyarrow.compute as pc
import pytest

from rtd.errors import ConflictError, InvalidInputError, NotFoundError
from rtd.realtime import StoreStatistics, plan_scan
from tests.support.tables import drain, scan, tuples


async def in_three_sources(t):
    await t.commit(dict.fromkeys(range(100), "upper"))
    await t.commit({0: "lifted", 1: None})
    await t.commit({2: "zero", 3: None, 4: "zero"}, lift=False)
    await t.commit({4: "newer", 5: "zero"}, lift=False)
    await t.write({5: "memory", 6: None, 100: "memory"})


async def report_of(t, **arguments):
    async with await plan_scan(t.context, **arguments) as plan:
        return tuples(await drain(plan)), plan.report


@pytest.mark.parametrize("vectors", ["true", "false"])
async def test_deletion_vectors_several_level_0_runs_and_memory_merge(library, vectors):
    t = await library({"deletion-vectors.enabled": vectors})
    await in_three_sources(t)
    assert await t.rows(where="k < 8") == [(0, "lifted"), (2, "zero"), (4, "newer"), (5, "memory"), (7, "upper")]
    assert len(await t.rows()) == 98


async def test_a_value_filter_is_pushed_only_above_level_0(library):
    t = await library()
    await in_three_sources(t)
    rows, report = await report_of(t, where="v = 'lifted'")
    assert rows == [(0, "lifted")]
    upper, level_0, memory = report.upper_levels, report.level_0, report.memory
    assert (upper.files_read, upper.files_skipped, upper.rows_read) == (1, 1, 1)
    assert (level_0.files_read, level_0.rows_read, level_0.rows_passed) == (2, 5, 5)
    assert (memory.rows_read, memory.rows_passed) == (3, 3)
    assert await t.rows(where="v = 'zero'") == [(2, "zero")]


async def test_a_key_filter_is_pushed_everywhere(library):
    t = await library()
    await in_three_sources(t)
    rows, report = await report_of(t, where="k = 5")
    assert rows == [(5, "memory")]
    assert (report.level_0.files_skipped, report.level_0.rows_passed, report.memory.rows_passed) == (1, 1, 1)


async def test_a_scan_by_key_reads_one_row_group_of_one_bucket_and_a_count_reads_none(library, monkeypatch):
    monkeypatch.setattr("rtd.format.data_files.ROW_GROUP_ROWS", 10)
    t = await library({"bucket": "4"})
    await t.commit(dict.fromkeys(range(400), "a"))
    _, report = await report_of(t, where="k = 200")
    assert (report.buckets_read, report.buckets_skipped, report.upper_levels.parts_read) == (1, 3, 1)
    assert (await report_of(t, limit=3))[1].upper_levels.parts_read == 1
    await t.write({1: None, 2: "b", 400: "c"})
    async with await plan_scan(t.context, columns=[]) as plan:
        assert (len(await drain(plan)), plan.report.upper_levels.parts_read) == (400, 0)


async def test_an_explicit_snapshot_goes_under_the_memory(library):
    t = await library()
    old = await t.commit({1: "a"})
    current = await t.commit({2: "b"})
    newer = await t.commit({3: "c"}, refresh=False)
    await t.write({4: "d"})
    everything = [(1, "a"), (2, "b"), (3, "c"), (4, "d")]
    # The append before the current lift has a lower id, but the same offsets.
    for snapshot in (current - 1, current, newer):
        assert await t.rows(snapshot_id=snapshot) == everything
    with pytest.raises(ConflictError, match=f"snapshot {old} is too old"):
        await t.rows(snapshot_id=old)
    for missing in (0, 99):
        with pytest.raises(NotFoundError, match=f"no snapshot {missing}"):
            await t.rows(snapshot_id=missing)
    assert tuples(await scan(t.table, snapshot_id=old)) == [(1, "a")]
    assert not t.context.tickets.open


async def test_memory_outranks_a_tombstone_whose_sequence_number_was_used_again(library):
    t = await library()
    lift = await t.commit({1: None, 2: None, 3: None})
    await t.write({3: "back"})
    assert await t.rows(snapshot_id=lift - 1) == [(3, "back")]


async def test_a_pinned_view_outlives_commit_refresh_and_close(library):
    t = await library(key=())
    await t.write({1: "a"})
    plan = await plan_scan(t.context)
    await t.commit({2: "b"})
    await t.writer.close()
    assert t.context.statistics().memory_bytes > 0
    assert tuples(await drain(plan)) == [(1, "a")]
    await plan.close()
    assert t.context.statistics().memory_bytes == t.table.files.budget.reserved == 0


async def test_an_unused_ticket_lapses_but_an_open_reader_does_not(library, monkeypatch):
    t = await library({"realtime.read-view-ttl": "1 min"}, key=())
    for key in (1, 2):
        await t.write({key: "a"})
    unused, used = await plan_scan(t.context), await plan_scan(t.context)
    reader = used.read(used.splits[0])
    batches = [await anext(reader)]
    later = t.table.files.runtime.now_ms() + 61_000
    monkeypatch.setattr(t.table.files.runtime, "now_ms", lambda: later)
    await t.commit()
    with pytest.raises(NotFoundError, match=r"lapsed after 60 s.*read-view-ttl"):
        await anext(unused.read(unused.splits[0]))
    batches += [batch async for batch in reader]
    assert sum(map(len, batches)) == 2
    await used.close()
    assert t.table.files.budget.reserved == 0


async def test_spilled_segments_stay_readable_and_go_when_released(library, tmp_path):
    spill = tmp_path / "spill"
    spill.mkdir()
    t = await library({"realtime.spill-enabled": "true"}, spill_dir=spill)
    await t.write({1: "a", 2: "a"})
    await t.writer.seal()
    figures = t.context.statistics()
    assert (figures.sealed_rows, figures.memory_bytes, len(list(spill.iterdir()))) == (2, 0, 1)
    await t.write({2: "b"})
    async with await plan_scan(t.context) as plan:
        await t.commit()
        assert tuples(await drain(plan)) == [(1, "a"), (2, "b")]
    assert list(spill.iterdir()) == []


@pytest.mark.parametrize(
    ("key", "where", "skipped"), [((), "v = 'b'", 2), (("k",), "v = 'b'", 0), (("k",), "k = 2", 2)]
)
async def test_store_statistics_skip_batches_where_that_is_safe(library, key, where, skipped):
    t = await library({"realtime.store.stats-mode": "full"}, key=key)
    for rows in ({1: "a"}, {2: "b"}, {3: "c"}):
        await t.write(rows)
    rows, report = await report_of(t, where=where)
    assert (rows, report.memory.parts_skipped) == ([(2, "b")], skipped)


async def test_one_row_writes_are_joined_in_order(library):
    t = await library(key=())
    for key in range(300):
        await t.write({key: "a"})
    async with await plan_scan(t.context) as plan:
        assert (await drain(plan))["k"].to_pylist() == list(range(300))
        assert plan.report.memory.parts_read < 20


class ListStore:
    """The least that a store can be. It is its own view."""

    def __init__(self, layout, batches=()):
        self.batches = list(batches)

    async def write(self, rows):
        self.batches.append(rows)

    async def seal(self, end):
        pass

    def view(self):
        return ListStore(None, self.batches)

    async def read(self, start, end, hint, report):
        for batch in self.batches:
            yield batch.filter((pc.field("_REALTIME_OFFSET") >= start) & (pc.field("_REALTIME_OFFSET") < end))

    def close(self):
        pass

    def release(self, end):
        self.batches = [batch for batch in self.batches if batch["_REALTIME_OFFSET"][-1].as_py() >= end]

    def statistics(self):
        return StoreStatistics(building_rows=sum(map(len, self.batches)))


async def test_another_store_can_be_plugged_in(library):
    t = await library(store_factory=ListStore)
    await in_three_sources(t)
    assert t.context.statistics().building_rows == 3
    assert await t.rows(where="k in (4, 5, 6)") == [(4, "newer"), (5, "memory")]


@pytest.mark.parametrize("arguments", [{"columns": ["nope"]}, {"columns": ["k", "k"]}, {"limit": -1}, {"where": "k ="}])
async def test_a_bad_scan_holds_nothing(library, arguments):
    t = await library()
    with pytest.raises(InvalidInputError):
        await plan_scan(t.context, **arguments)
    assert not t.context.tickets.open
