"""Buckets in which several data files have deleted rows, so that one Puffin file holds several vectors."""

import random

import numpy as np
import pyarrow as pa
import pytest

import rtd
from rtd.iceberg import snapshots
from tests.iceberg.readers.checks import check_count, check_rows, scan_of, without

pytestmark = pytest.mark.iceberg


@pytest.mark.parametrize("deleted_counts", [(900, 5), (900, 30, 500, 5), (7, 7, 7, 7)], ids=str)
async def test_each_file_loses_its_own_rows(db, iceberg_readers, monkeypatch, deleted_counts):
    encode = snapshots.encode_puffin

    def encode_out_of_order(url, vectors):
        """A file's entries can end up in several manifests, and readers then meet the later ones first."""
        data, entries = encode(url, vectors)
        return data, [*entries[2:], *entries[:2]]

    monkeypatch.setattr(snapshots, "encode_puffin", encode_out_of_order)
    table = await db.create_table("t", {"id": "INT"}, primary_key=["id"], options={"rtd.iceberg": "v3", "bucket": 1})
    deleted = []
    for number, count in enumerate(deleted_counts):
        ids = range(5000 * number, 5000 * (number + 1))
        await table.write(pa.table({"id": ids}), ack="committed")
        deleted += random.Random(number).sample(ids, count)
    await table.delete(pa.table({"id": deleted}), ack="committed")

    scan = await scan_of(table)
    assert len(list(iceberg_readers["pyiceberg"].plan(scan).plan_files())) == len(deleted_counts)
    rows = await table.read()
    check_count(iceberg_readers, scan, rows)
    check_rows({"duckdb": iceberg_readers["duckdb"]}, scan, rows)


@pytest.mark.parametrize("store", ["disk", "moto"])
async def test_all_readers_follow_random_upserts_and_deletes(tmp_path, request, store, version, iceberg_readers):
    """The readers keep their caches from one commit to the next, and the vectors have all of Roaring's forms."""
    s3 = request.getfixturevalue("s3") if store == "moto" else None
    place = {"warehouse": s3.url, "storage_options": s3.options} if s3 else {}
    # Polars' own planner refuses a file of position deletes that marks several data files.
    readers = iceberg_readers if version == "v3" else without(iceberg_readers, "polars-native")
    rng = np.random.default_rng(1)
    keys = 200_000
    most_marked = 0
    async with rtd.open(tmp_path, commit_interval="1h", **place) as db:
        columns = {"id": "BIGINT", "turn": "BIGINT"}
        table = await db.create_table("t", columns, primary_key=["id"], options={"rtd.iceberg": version, "bucket": 2})
        await table.write(pa.table({"id": np.arange(keys), "turn": np.zeros(keys, int)}))
        for turn, count in enumerate((20_000, 400, 4_000, 30_000, 40, 4_000), 1):
            first = rng.integers(keys)
            await table.write(pa.table({"id": rng.choice(keys, count, replace=False), "turn": np.full(count, turn)}))
            await table.delete(pa.table({"id": np.arange(first, first + count // 4)}), ack="committed")

            scan = await scan_of(table, s3=s3)
            expected = (await table.read()).sort_by("id")
            for name, reader in readers.items():
                rows = reader.read(scan).sort_by("id")
                assert rows.columns == expected.columns, f"{name} is wrong after turn {turn}"
            marked = sum(bool(task.delete_files) for task in readers["pyiceberg"].plan(scan).plan_files())
            most_marked = max(most_marked, marked)
    assert most_marked >= 6
