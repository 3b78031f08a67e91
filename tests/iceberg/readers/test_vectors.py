"""Buckets in which several data files have deleted rows, so that one Puffin file holds several vectors."""

import random

import pyarrow as pa
import pytest

from rtd.iceberg import snapshots
from tests.iceberg.readers.checks import check_count, check_rows, scan_of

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
