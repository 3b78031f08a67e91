"""What a flush writes, and what a commit costs, shown by counts."""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rtd.format import deletion_vectors
from rtd.format.definition import TableDefinition
from rtd.lake.version import Bucket
from rtd.realtime import RealtimeContext, RealtimeSchemaLayout, RealtimeWriter, open_table
from rtd.rows.merging import merge_engine
from tests.support.tables import definition, scan


class Days:
    """A table `t(day, k, v)` with one bucket for each day."""

    def __init__(self, table):
        self.table = table
        self.writer = RealtimeWriter(RealtimeContext(table))

    async def write(self, days, keys):
        offsets = self.table.version.offsets.end + np.arange(days * keys)
        numbers = np.arange(days * keys)
        await self.writer.write(
            pa.table({"_REALTIME_OFFSET": offsets, "day": numbers % days, "k": numbers // days, "v": offsets})
        )

    async def commit(self):
        await self.writer.commit_with_progress(await self.writer.prepare_commit_with_progress())
        await self.writer.refresh_committed_snapshot()


@pytest.fixture
async def days(tmp_path):
    create = definition({"day": "INT", "k": "BIGINT", "v": "BIGINT"}, ["day", "k"], ["day"], {"bucket": "1"})
    async with open_table(tmp_path, "t", create=create) as table:
        yield Days(table)


def calls_of(monkeypatch, owner, name):
    original = getattr(owner, name)
    calls = []
    monkeypatch.setattr(owner, name, lambda *arguments: calls.append(arguments) or original(*arguments))
    return calls


async def test_a_flushed_run_has_one_sequence_number_but_its_manifest_covers_all(library, tmp_path):
    t = await library()
    await t.write({3: "a", 1: "a"})
    await t.commit({2: "b", 3: "b"})
    ((file,),) = (bucket.files for bucket in t.table.version.buckets.values())
    assert (file.min_sequence, file.max_sequence) == (0, 3)
    stored = pq.read_table(next(tmp_path.rglob(file.name)), columns=["_SEQUENCE_NUMBER", "v"])
    assert stored.to_pydict() == {"_SEQUENCE_NUMBER": [3, 3, 3], "v": ["a", "b", "b"]}


async def test_a_bucket_is_flushed_with_one_hop_to_encode_and_one_to_write(days, monkeypatch):
    await days.write(20, 2000)
    await days.commit()
    await days.write(20, 2000)
    await days.writer.seal()
    hops = calls_of(monkeypatch, ThreadPoolExecutor, "submit")
    syncs = calls_of(monkeypatch, os, "fsync")
    await days.writer.prepare_commit_with_progress()
    assert (len(hops), len(syncs)) == (2 * 20, 2 * 20)


async def test_a_tiny_commit_costs_the_same_whatever_the_size_of_the_table(days, monkeypatch):
    for keys in (3, 2):
        await days.write(60, keys)
        await days.commit()
    await days.write(1, 1)
    syncs = calls_of(monkeypatch, os, "fsync")
    writes = calls_of(monkeypatch, days.table.files.storage.backend, "write")
    index_lines = calls_of(monkeypatch, deletion_vectors, "_index_to_record")
    looked_at = set()
    for name in ("level_0_runs", "next_sequence", "runs"):
        work_out = getattr(Bucket, name).func
        monkeypatch.setattr(Bucket, name, property(lambda files, f=work_out: looked_at.add(files.files) or f(files)))
    await days.commit()
    assert len(writes) <= 12
    assert len(syncs) <= 23
    assert len(index_lines) == 1
    assert len(looked_at) <= 3  # One bucket: before the commit, after it, and after the lift.
    assert len(await scan(days.table, committed=True)) == 180


@pytest.mark.parametrize("options", [{}, {"sequence.field": "v"}, {"ignore-delete": "true"}])
def test_merging_column_by_column_gives_the_rows_of_a_plain_merge(options):
    columns = {"k": "INT", "v": "INT", "s": "STRING"}
    schema = TableDefinition.from_json(definition(columns, ["k"], options=options)).to_schema("", 0)
    random, count = np.random.default_rng(0), 40_000
    values = [random.integers(limit, size=count) for limit in (4, 9000, 5)]
    texts = pa.array(np.arange(count).astype(str), mask=np.arange(count) % 7 == 0)
    rows = pa.record_batch([np.arange(count), *values, texts], schema=RealtimeSchemaLayout(schema).commit)
    engine = merge_engine(schema)
    assert engine.merge_batches([rows.slice(0, 15_000), rows.slice(15_000)]) == engine.merge(rows)
