"""A damaged file stops the work of its own bucket only, and an operator can go on without it."""

from contextlib import asynccontextmanager

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rtd.errors import CorruptionError
from rtd.format.alteration import altered
from rtd.lake import compaction
from rtd.lake.check import check_table
from rtd.lake.compaction import BucketCompaction
from rtd.lake.damage import discarding, find_damage
from rtd.lake.expiry import expire
from rtd.lake.version_set import StaleError
from rtd.realtime import RealtimeContext, RealtimeWriter, RowKind, open_table
from tests.support.tables import definition, scan, tuples


async def discard_damaged(table):
    edit, names = await discarding(table.files, table.version, await find_damage(table.files, table.version))
    if names:
        await table.commit(table.version, edit)
    return names


class Days:
    """A table `t(day, k, v)` with one bucket for each day."""

    def __init__(self, table):
        self.table = table
        self.writer = RealtimeWriter(RealtimeContext(table))

    async def commit(self, *rows, kind=RowKind.INSERT, lift=True):
        start = self.table.version.offsets.end
        day, k, v = zip(*rows, strict=True)
        batch = pa.table({"_REALTIME_OFFSET": np.arange(start, start + len(rows)), "day": day, "k": k, "v": v})
        await self.writer.write(batch, [kind] * len(rows))
        await self.writer.commit_with_progress(await self.writer.prepare_commit_with_progress(), lift=lift)
        await self.writer.refresh_committed_snapshot()

    async def rows(self, **arguments):
        return tuples(await scan(self.table, **arguments))


@asynccontextmanager
async def opened(folder, options=None):
    columns = {"day": "INT", "k": "INT", "v": "INT"}
    create = definition(columns, ["day", "k"], ["day"], {"bucket": "1", **(options or {})})
    async with open_table(folder, "t", create=create) as table:
        yield Days(table)


def data_files(folder, day):
    return set(folder.rglob(f"day={day}/*/*.parquet"))


def cut_short(path):
    path.write_bytes(path.read_bytes()[:-20])


def flip_a_page(path):
    """The footer and the keys stay sound."""
    chunk = pq.read_metadata(path).row_group(0).column(5)
    data = bytearray(path.read_bytes())
    data[chunk.data_page_offset + chunk.total_compressed_size - 1] ^= 1
    path.write_bytes(data)


def remove(path):
    path.unlink()


@pytest.fixture
async def first_file(tmp_path):
    """The data file of day 1, in a table that no process has open."""
    async with opened(tmp_path) as t:
        await t.commit((1, 1, 10), (1, 3, 10), (2, 1, 10))
    (path,) = data_files(tmp_path, 1)
    return path


@pytest.mark.parametrize("harm", [cut_short, remove])
async def test_a_lift_publishes_the_sound_buckets_and_goes_on_once_the_file_is_back(tmp_path, first_file, harm):
    content = first_file.read_bytes()
    harm(first_file)
    async with opened(tmp_path) as t:
        with pytest.raises(CorruptionError, match=first_file.name):
            await t.commit((1, 1, 20), (2, 1, 20))
        assert await t.rows(where="day = 2", committed=True) == [(2, 1, 20)]
        assert len(t.table.version.with_level_0) == 1
        for value in (30, 40):
            await t.commit((1, 1, value), (2, 1, value), lift=False)
            before = data_files(tmp_path, 1)
            outcome = await compaction.lift(t.table)
            assert [error.file_name for error in outcome.damaged.values()] == [first_file.name]
            assert len(outcome.changed - outcome.damaged.keys()) == 1
            assert data_files(tmp_path, 1) == before
        first_file.write_bytes(content)
        assert (await compaction.lift(t.table)).damaged == t.table.failed_lifts == {}
        assert await t.rows(committed=True) == [(1, 1, 40), (1, 3, 10), (2, 1, 40)]


async def test_a_lift_that_is_tried_again_reads_only_the_damaged_file(tmp_path, first_file, monkeypatch):
    cut_short(first_file)
    async with opened(tmp_path) as t:
        for value in range(5):
            await t.commit((1, 1, value), lift=False)
        await compaction.lift(t.table)
        await t.commit((1, 1, 5), lift=False)
        backend = t.table.files.storage.backend
        read, paths = backend.read, []
        monkeypatch.setattr(backend, "read", lambda path, *span: paths.append(path) or read(path, *span))
        monkeypatch.setattr(BucketCompaction, "rewrite", lambda *_, **__: pytest.fail("level 0 was merged in vain"))
        assert (await compaction.lift(t.table)).damaged
        assert [path.rpartition("/")[2] for path in paths] == [first_file.name]


async def test_a_compaction_that_meets_damage_stops_neither_other_buckets_nor_lifts(tmp_path, first_file):
    flip_a_page(first_file)
    async with opened(tmp_path) as t:
        await t.commit((1, 1, 20), (2, 2, 20))
        outcome = await compaction.everything(t.table).run()
        assert [error.file_name for error in outcome.damaged.values()] == [first_file.name]
        assert len(outcome.changed - outcome.damaged.keys()) == 1
        await t.commit((1, 3, 30))
        assert await t.rows(committed=True) == [(1, 1, 20), (1, 3, 30), (2, 1, 10), (2, 2, 20)]


async def test_a_file_that_someone_else_compacted_away_is_not_damage(tmp_path):
    options = {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"}
    async with opened(tmp_path, options) as other:
        await other.commit((1, 1, 10), (1, 3, 10))
        await other.commit((1, 2, 10))
        async with opened(tmp_path) as t:
            await compaction.everything(other.table).run()
            await expire(other.table)
            with pytest.raises(StaleError):
                await compaction.everything(t.table).run()
            with pytest.raises(StaleError):
                await discard_damaged(t.table)


@pytest.mark.parametrize("harm", [cut_short, flip_a_page, remove])
async def test_discarding_drops_the_damaged_file_and_its_vector_only(tmp_path, first_file, harm):
    async with opened(tmp_path) as t:
        await t.commit((1, 1, 20))
        assert await discard_damaged(t.table) == []
        harm(first_file)
        assert await discard_damaged(t.table) == [first_file.name]
        assert await t.rows(committed=True) == [(1, 1, 20), (2, 1, 10)]
        assert not any(bucket.indexes for bucket in t.table.version.buckets.values())
        assert await check_table(t.table) == []


@pytest.mark.parametrize(("vectors", "left"), [("true", [(1, 2, 10)]), ("false", [(1, 1, 10), (1, 2, 10)])])
async def test_older_versions_of_lost_keys_return_only_without_deletion_vectors(tmp_path, vectors, left):
    async with opened(tmp_path, {"deletion-vectors.enabled": vectors}) as t:
        await t.commit((1, 1, 10), (1, 2, 10))
        older = data_files(tmp_path, 1)
        await t.commit((1, 1, 20))
        remove(*data_files(tmp_path, 1) - older)
        await discard_damaged(t.table)
        assert await t.rows() == left


async def test_lost_vectors_are_worked_out_again_from_the_keys(tmp_path, first_file):
    async with opened(tmp_path) as t:
        await t.commit((1, 1, 20))
        (index,) = tmp_path.rglob("index/index-*")
        cut_short(index)
        assert await discard_damaged(t.table) == [index.name]
        assert await t.rows(committed=True) == [(1, 1, 20), (1, 3, 10), (2, 1, 10)]
        assert await check_table(t.table) == []


async def test_a_retraction_is_committed_though_its_key_lies_in_a_damaged_file(tmp_path):
    options = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
    async with opened(tmp_path, options) as t:
        await t.commit((1, 1, 10), (2, 1, 10))
    (path,) = data_files(tmp_path, 1)
    content = path.read_bytes()
    cut_short(path)
    async with opened(tmp_path) as t:
        await t.commit((1, 1, 3), (2, 1, 3), kind=RowKind.UPDATE_BEFORE)
        assert await t.rows(where="day = 2") == [(2, 1, 7)]
        path.write_bytes(content)
        assert await t.rows() == [(1, 1, 7), (2, 1, 7)]


async def test_check_names_every_file_that_is_damaged_in_a_retyped_column(tmp_path):
    async with opened(tmp_path) as t:
        await t.commit((1, 1, 10))
        await t.commit((1, 2, 10))
        await t.table.commit_schema(altered(t.table.schema, [{"retype": {"name": "v", "type": "BIGINT"}}], 0))
        paths = data_files(tmp_path, 1)
        for path in paths:
            flip_a_page(path)
        problems = await check_table(t.table)
        assert [sum(path.name in problem for problem in problems) for path in paths] == [1, 1]
