"""Earlier snapshots, tags, and tables without rows."""

from dataclasses import replace

import pytest

from tests.iceberg.readers.checks import check_count, check_rows, scan_of

pytestmark = pytest.mark.iceberg


async def create(db, version, **options):
    options |= {"rtd.iceberg": version, "bucket": 2}
    return await db.create_table("t", {"id": "INT", "x": "INT"}, primary_key=["id"], options=options)


async def upsert(table, ids, x):
    await table.write([{"id": n, "x": x} for n in ids])
    return await table.commit()


async def test_each_snapshot_is_read_by_its_id_with_the_columns_that_it_had(db, version, iceberg_readers):
    table = await create(db, version)
    ids = [await upsert(table, range(20), 0), await upsert(table, [3, 4], 1)]
    await table.alter([{"drop": "x"}, {"add": {"name": "x", "type": "STRING"}}])
    ids.append(await upsert(table, [4, 5], "two"))
    await table.compact()

    scan = await scan_of(table)
    for snapshot_id in ids:
        check_rows(iceberg_readers, replace(scan, snapshot_id=snapshot_id), await table.read(as_of=snapshot_id))


async def test_a_tag_outlasts_the_history(db, version, iceberg_readers):
    table = await create(db, version, **{"rtd.iceberg.snapshots-max": 1})
    await upsert(table, range(20), 0)
    before = await upsert(table, [3], 1)
    await upsert(table, [4], 2)
    await table.tag("shown")
    await upsert(table, [5], 3)
    await table.tag("no-longer-shown", before)
    await table.compact()

    scan = await scan_of(table)
    references = iceberg_readers["pyiceberg"].plan(scan).table_metadata.refs
    for tag in ("shown", "no-longer-shown"):
        tagged = replace(scan, snapshot_id=references[tag].snapshot_id)
        check_rows(iceberg_readers, tagged, await table.read(as_of=tag))


async def test_a_table_without_rows_has_its_columns(db, version, iceberg_readers):
    table = await create(db, version)
    scan = await scan_of(table)

    async def check_empty():
        check_count(iceberg_readers, scan, await table.read())
        for name, reader in iceberg_readers.items():
            rows = reader.read(scan)
            assert (rows.column_names, len(rows)) == (["id", "x"], 0), name

    await check_empty()
    await upsert(table, range(4), 0)
    await table.delete([{"id": n} for n in range(4)])
    await table.commit()
    await check_empty()
    await upsert(table, range(4), 1)
    await table.delete_where("true")
    await table.commit()
    await check_empty()
    await upsert(table, range(4), 2)
    await db.execute("truncate table t")
    await check_empty()


async def test_readers_that_stay_open_follow_a_history_that_begins_anew(db, iceberg_readers):
    table = await create(db, "v3")
    await upsert(table, range(20), 0)
    scan = await scan_of(table)
    check_rows(iceberg_readers, scan, await table.read())
    for turn, version in enumerate(["off", "v3", "v2", "off", "v2"], 1):
        await table.alter([{"set": {"option": "rtd.iceberg", "value": version}}])
        if version != "off":
            check_rows(iceberg_readers, scan, await table.read())
        await upsert(table, [turn], turn)
        if version != "off":
            check_rows(iceberg_readers, scan, await table.read())
