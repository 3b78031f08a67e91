"""Compaction's cost, shown by counts."""

import asyncio

import numpy as np
import pyarrow as pa
import pytest

from rtd.lake import compaction
from rtd.lake.check import check_table
from rtd.lake.file_reader import FileReader
from rtd.realtime import RealtimeContext, RealtimeWriter, open_table
from rtd.rows.merging.engine import Deduplicate
from rtd.units import MIB
from tests.support.tables import definition, scan, tuples


class Counted:
    def __init__(self, table):
        self.table, self.writer, self.offset = table, RealtimeWriter(RealtimeContext(table)), 0
        self.rows_written, self.data_reads = {}, 0
        read = table.files.storage.read

        async def counting(path, *span):
            self.data_reads += path.endswith(".parquet")
            return await read(path, *span)

        table.files.storage.read = counting

    @property
    def files(self):
        return [file for bucket in self.table.version.buckets.values() for file in bucket.files]

    async def commit(self, keys, kinds=None, compact=True):
        offsets, self.offset = np.arange(self.offset, self.offset + len(keys)), self.offset + len(keys)
        await self.writer.write(pa.table({"_REALTIME_OFFSET": offsets, "k": keys, "v": offsets}), kinds)
        await self.writer.commit_with_progress(await self.writer.prepare_commit_with_progress())
        await self.writer.refresh_committed_snapshot()
        candidates = set(self.table.version.buckets if compact else ())
        while True:
            self.rows_written |= {file.name: file.rows for file in self.files}
            if not candidates:
                break
            step = compaction.next_step(self.table, candidates)
            candidates -= step.buckets - (await step.run()).changed


def opened(folder, key_type="BIGINT", key=("k",), **options):
    options = ({"bucket": "1"} if key else {}) | {name.replace("_", "-"): value for name, value in options.items()}
    return open_table(folder, "t", create=definition({"k": key_type, "v": "BIGINT"}, key, options=options))


@pytest.mark.parametrize("key_type", ["BIGINT", "STRING"])
async def test_a_lift_of_upserts_neither_reads_nor_rewrites_a_file(tmp_path, key_type):
    async with opened(tmp_path, key_type) as table:
        t = Counted(table)
        for keys in (np.arange(100_000), np.arange(0, 100_000, 2)):
            await t.commit(pa.array(keys).cast(table.schema.arrow.field("k").type))
        assert (t.data_reads, sum(t.rows_written.values())) == (0, 150_000)
        assert len(await scan(table, committed=True)) == 100_000


async def test_rising_keys_move_up_without_being_rewritten(tmp_path):
    async with opened(tmp_path, target_file_size="20kb") as table:
        t = Counted(table)
        for start in range(0, 40_000, 4000):
            await t.commit(np.arange(start, start + 4000))
        assert sum(t.rows_written.values()) < 1.3 * 40_000
        assert await check_table(table) == []


@pytest.mark.parametrize("key", [("k",), ()])
async def test_small_commits_leave_a_large_file_alone_and_few_files(tmp_path, key):
    async with opened(tmp_path, key=key, **{"num-sorted-run.compaction-trigger": "5"}) as table:
        t = Counted(table)
        await t.commit(np.arange(50_000))
        (large,) = t.files
        for step in range(30):
            await t.commit(np.arange(10) * 5000 + step)
            assert len(t.files) <= 8
        assert large.name in {file.name for file in t.files}
        assert sum(t.rows_written.values()) < 50_000 + 300 * 8
        if not key:
            assert (await scan(table))["v"].to_pylist() == list(range(50_300))


async def test_full_files_that_compress_well_are_not_compacted_for_ever(tmp_path):
    async with opened(tmp_path, key=(), target_file_size="64kb") as table:
        t = Counted(table)
        await t.commit(np.zeros(40_000, np.int64))
        assert len(t.files) > 5
        assert sum(t.rows_written.values()) == 40_000


async def test_space_comes_back_when_most_rows_are_deleted(tmp_path):
    async with opened(tmp_path) as table:
        t = Counted(table)
        await t.commit(np.arange(1000))
        await t.commit(np.arange(900), np.full(900, 3))
        assert [file.rows for file in t.files] == [100]
        await t.commit(np.arange(900, 1000), np.full(100, 3))
        assert not table.version.buckets


@pytest.mark.parametrize("key_type", ["BIGINT", "STRING"])
@pytest.mark.parametrize("seed", range(8))
async def test_commits_between_a_rewrite_and_its_snapshot_stand(tmp_path, key_type, seed):
    random, expected = np.random.default_rng(seed), {}
    async with opened(tmp_path, key_type, target_file_size="1kb" if seed % 2 else "1mb", num_levels="30") as table:
        t = Counted(table)

        async def commit(numbers):
            keys = pa.array(numbers).cast(table.schema.arrow.field("k").type)
            deletes = random.random(len(keys)) < 0.2
            expected.update(zip(keys.to_pylist(), np.where(deletes, -1, t.offset + np.arange(len(keys))), strict=True))
            await t.commit(keys, 3 * deletes, compact=False)

        def some_keys():
            """A few, a stretch that may replace whole files, or all."""
            return random.permutation(np.arange(*random.choice([(0, 200), (0, 90), (90, 200)])))[
                : random.choice([9, 200])
            ]

        for _ in range(3):
            for _ in range(3):
                await commit(some_keys())
            work = compaction.everything(table)
            assert work.lets_commits_pass
            await work.rewrite()
            for _ in range(2):
                for _ in range(random.integers(3)):
                    await commit(some_keys())
                await work.catch_up(table.version)
            await work.publish()
            found = await scan(table, committed=True)
            assert sorted(tuples(found)) == sorted((key, value) for key, value in expected.items() if value >= 0)
            assert await check_table(table) == []


async def test_no_commit_may_pass_a_compaction_of_the_level_that_lifts_merge_into(tmp_path):
    async with opened(tmp_path, num_levels="3") as table:
        t = Counted(table)
        for keys in ([1, 3], [2, 4]):
            await t.commit(keys, compact=False)
        assert not compaction.everything(table).lets_commits_pass


@pytest.mark.parametrize("options", [{}, {"num-levels": "6", "num-sorted-run.compaction-trigger": "5"}])
@pytest.mark.parametrize("is_hot", [True, False])
async def test_levels_do_not_run_out_and_no_rewrite_holds_up_commits(tmp_path, monkeypatch, options, is_hot):
    rewrite, holding = compaction.Compaction.rewrite, []

    async def watched(work):
        before = set(tmp_path.rglob("*.parquet"))
        await rewrite(work)
        holding.extend(() if work.lets_commits_pass else set(tmp_path.rglob("*.parquet")) - before)

    monkeypatch.setattr(compaction.Compaction, "rewrite", watched)
    async with opened(tmp_path, **options) as table:
        t = Counted(table)
        await t.commit(np.arange(5000))
        (large,) = t.files
        for step in range(45):
            await t.commit([7] if is_hot else [step, 4000 + step])
        assert (holding, await check_table(table)) == ([], [])
        assert large.name in {file.name for file in t.files}
        assert len(await scan(table, committed=True)) == 5000


async def test_a_flush_makes_do_with_the_memory_that_a_compaction_leaves(tmp_path):
    create = definition({"k": "BIGINT", "v": "BIGINT"}, ["k"], options={"bucket": "1"})
    async with open_table(tmp_path, "t", create=create, memory_bytes=8 * MIB) as table:
        budget, keys = table.files.budget, np.random.default_rng(0).permutation(100_000)
        with budget.compactions.take(budget.compactions.limit), budget.upkeep.take(budget.compactions.limit):
            await Counted(table).commit(keys, compact=False)
        assert sorted((await scan(table, committed=True))["k"].to_pylist()) == sorted(keys)


async def test_small_buckets_that_are_nearly_due_share_one_compaction(tmp_path):
    async with opened(tmp_path, bucket="4") as table:
        t = Counted(table)
        random = np.random.default_rng(0)
        await t.commit(np.arange(1000))
        for _ in range(40):
            await t.commit(random.choice(1000, 10, replace=False))
        assert table.version.id - 2 * 41 <= 8  # Each commit is two snapshots.


async def test_hundreds_of_steps_of_one_key_cost_linear_work_and_let_other_tasks_run(tmp_path, monkeypatch):
    steps = 200
    options = {"bucket": "1", "merge-engine": "aggregation", "fields.v.aggregate-function": "product"}
    create = definition({"k": "INT", "v": "DOUBLE"}, ["k"], options=options)
    async with open_table(tmp_path, "t", create=create) as table:
        writer = RealtimeWriter(RealtimeContext(table))
        rows = pa.table({"_REALTIME_OFFSET": np.arange(steps + 1), "k": [1] * (steps + 1), "v": [2.0] * (steps + 1)})
        await writer.write(rows, [0] + [1, 2] * (steps // 2))
        await writer.commit_with_progress(await writer.prepare_commit_with_progress())
        key_range, read = FileReader.key_range.func, FileReader.read
        comparisons, reads_in_turn = [], [0]

        def counted_read(*arguments, **named):
            reads_in_turn[-1] += 1
            return read(*arguments, **named)

        async def count_turns():
            while True:
                await asyncio.sleep(0)
                reads_in_turn.append(0)

        monkeypatch.setattr(FileReader, "key_range", property(lambda file: comparisons.append(1) or key_range(file)))
        monkeypatch.setattr(FileReader, "read", counted_read)
        counting = asyncio.create_task(count_turns())
        await compaction.everything(table).run()
        counting.cancel()
        assert sum(reads_in_turn) == steps + 1
        assert max(reads_in_turn) <= 16
        assert len(comparisons) <= 8 * steps
        assert tuples(await scan(table, committed=True)) == [(1, 2.0)]


async def test_a_merge_of_many_runs_sorts_few_rows_at_a_time(tmp_path, monkeypatch):
    monkeypatch.setattr("rtd.lake.bucket_reader.ROW_GROUP_ROWS", 1000)
    merge, sizes = Deduplicate.merge, []
    async with opened(tmp_path) as table:
        t = Counted(table)
        for run in range(9):
            await t.commit(np.arange(run, 27_000, 9), compact=False)
        monkeypatch.setattr(Deduplicate, "merge", lambda engine, rows: sizes.append(len(rows)) or merge(engine, rows))
        await compaction.everything(table).run()
    assert sum(sizes) == 27_000
    assert max(sizes) <= 2000
    assert len(sizes) <= 14 + 9  # Full ranges, and the end of each run.
