"""Deletes, replaces, restores, purges and tags, through a daemon and in process."""

from datetime import UTC, datetime, timedelta

import pytest

import rtd


async def ids(table, **arguments):
    return sorted((await table.read(**arguments))["id"].to_pylist())


@pytest.fixture
async def filled(orders):
    await orders.write([{"id": n, "status": "open" if n < 3 else "paid", "amount": n} for n in range(5)])
    return orders


async def test_a_delete_by_condition_counts_its_rows(filled):
    assert await filled.delete_where("status = 'open'") == 3
    assert await filled.delete_where("status = 'open'") == 0
    assert await ids(filled) == [3, 4]
    assert [(job["kind"], job["state"], job["rows"]) for job in await filled.jobs()] == [
        ("delete", "done", 3),
        ("delete", "done", 0),
    ]


async def test_a_replace_takes_the_place_of_the_rows_of_its_condition(filled):
    result = await filled.replace([{"id": 9, "status": "open"}], "status = 'open'")
    assert (result.rows, result.duplicate) == (1, False)
    assert await ids(filled) == await ids(filled, committed=True) == [3, 4, 9]


async def test_a_tag_is_read_and_restored_and_the_restore_undone(filled):
    tag = await filled.tag("before")
    await filled.delete_where("id > 0")
    deleted = (await filled.describe())["snapshot_id"]
    assert [each["name"] for each in await filled.tags()] == ["before"]
    assert await filled.count(as_of="before") == await filled.count(as_of=tag["snapshot_id"]) == 5
    assert await ids(filled, as_of=datetime.now(UTC) + timedelta(days=1)) == [0]

    assert await filled.restore("before") > deleted
    assert await filled.count() == 5
    await filled.restore(deleted)
    assert await ids(filled) == [0]


async def test_a_purge_names_the_tag_in_its_way(filled):
    await filled.tag("before")
    await filled.delete_where("id = 1")
    with pytest.raises(rtd.ConflictError, match="before"):
        await filled.purge()
    assert await filled.untag("before") is True
    assert await filled.untag("before") is False
    assert await filled.purge() is None


async def test_an_alter_returns_once_the_buckets_have_changed(filled):
    await filled.alter([{"set": {"option": "bucket", "value": "3"}}])
    await filled.alter([{"set": {"option": "snapshot.num-retained.max", "value": "50"}}])
    options = (await filled.describe())["options"]
    assert (options["bucket"], options["snapshot.num-retained.max"]) == ("3", "50")
    await filled.alter([{"reset": "snapshot.num-retained.max"}])
    assert "snapshot.num-retained.max" not in (await filled.describe())["options"]
    assert await filled.count() == 5
