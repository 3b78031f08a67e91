"""Files from before a change that Iceberg cannot follow, and each way in which they could reach its readers."""

from datetime import datetime, time
from decimal import Decimal
from pathlib import Path

import pyarrow as pa
import pytest

import rtd
from rtd.engine.evolution import write_evolving
from rtd.errors import ConflictError, UnsupportedError
from rtd.sql import open_sql
from tests.support.iceberg import iceberg_table
from tests.support.iceberg_readers import plain_rows
from tests.support.reloading import reload
from tests.support.statements import Runner
from tests.support.tables import create, read

ICEBERG = {"rtd.iceberg": "v3"}
ON = {"set": {"option": "rtd.iceberg", "value": "v3"}}
OFF = {"set": {"option": "rtd.iceberg", "value": "off"}}
TO_DOUBLE = {"retype": {"name": "v", "type": "DOUBLE"}}
REBUCKET = {"set": {"option": "bucket", "value": "3"}}
KEYS = pytest.mark.parametrize("key", [["k"], []], ids=["keyed", "append"])


@pytest.fixture
async def engine(tmp_path):
    async with rtd.open(tmp_path, commit_interval="1h") as db:
        yield db._session.transport.engine


def folder_of(table):
    return Path(table.running.versions.files.storage.url)


async def assert_shown(table, count):
    rows = await read(table, committed=True)
    assert len(rows) == count
    assert plain_rows(iceberg_table(folder_of(table)).scan().to_arrow()) == plain_rows(rows)
    assert (await table.describe())["problem"] is None
    assert await table.check() == []


async def filled(engine, key, kind="INT", value=7):
    """A table of 40 rows. All of its files but the last are so large that a compaction would leave them as they are."""
    options = {"target-file-size": "100 b"} | ({"bucket": "1"} if key else {})
    table = await create(engine, {"k": "BIGINT", "v": kind}, key, options=options)
    await table.commit_write(await table.write(pa.table({"k": range(40), "v": [value] * 40})))
    return table


def data_files(table):
    return {file.name for files in table.running.versions.version.buckets.values() for file in files.files}


@KEYS
@pytest.mark.parametrize(
    ("kind", "value", "change"),
    [
        ("INT", 7, TO_DOUBLE),
        ("TIMESTAMP(3)", datetime(2024, 2, 29, 1, 2, 3), {"retype": {"name": "v", "type": "TIMESTAMP(6)"}}),
        ("DECIMAL(5, 1)", Decimal("1.5"), {"retype": {"name": "v", "type": "DECIMAL(9, 3)"}}),
        ("TIME(3)", time(1, 2), {"drop": "v"}),
    ],
    ids=["double", "timestamp", "scale", "dropped"],
)
async def test_the_compaction_that_a_refusal_advises_ends_it(engine, key, kind, value, change):
    table = await filled(engine, key, kind, value)
    with pytest.raises(UnsupportedError, match=r"column 'v'.*in an alter of their own, and then run `rtd compact"):
        await table.alter([change, ON])
    await table.alter([change])
    with pytest.raises(UnsupportedError, match=r"column 'v'.*`rtd compact default.t` rewrites them"):
        await table.alter([ON])
    before = await read(table)
    await table.compact()
    assert await read(table) == before  # An append table's order is kept too.
    await table.alter([ON])
    await assert_shown(table, 40)


@KEYS
async def test_the_advice_is_the_same_for_rows_that_only_the_alter_commits(engine, key):
    table = await create(engine, {"k": "BIGINT", "v": "INT"}, key)
    await table.write(pa.table({"k": [1], "v": [7]}))
    with pytest.raises(UnsupportedError, match=r"column 'v'.*in an alter of their own"):
        await table.alter([TO_DOUBLE, ON])


@KEYS
@pytest.mark.parametrize(
    ("option", "version"), [("deletion-vectors.bitmap64", "v3"), ("index-file-in-data-file-dir", "v2")]
)
async def test_vectors_from_before_the_option_are_shown(engine, key, option, version):
    options = {"deletion-vectors.enabled": "true", option: "true"}
    table = await create(engine, {"k": "BIGINT"}, key, options=options)
    await table.write(pa.table({"k": range(400)}))
    await table.jobs.delete_where("k IN (3, 5)")
    assert any(files.dead_rows for files in table.running.versions.version.buckets.values())
    await table.alter([{"set": {"option": "rtd.iceberg", "value": version}}])
    await assert_shown(table, 398)


@KEYS
async def test_a_promotion_needs_no_rewrite(engine, key):
    table = await filled(engine, key)
    await table.compact()
    files = data_files(table)
    await table.alter([{"retype": {"name": "v", "type": "BIGINT"}}, {"rename": {"from": "v", "to": "w"}}, ON])
    await table.compact()
    assert data_files(table) == files
    await assert_shown(table, 40)


@KEYS
async def test_a_restore_rewrites_what_iceberg_would_misread(engine, key):
    table = await filled(engine, key)
    earlier = table.running.versions.version.id
    await table.alter([TO_DOUBLE])
    await table.truncate()
    await table.alter([ON])
    await table.jobs.restore(earlier)
    await assert_shown(table, 40)


async def test_a_job_that_staged_such_files_is_refused_and_changes_nothing(engine):
    table = await filled(engine, ["k"])
    job = await table.jobs.begin_replace()
    await table.jobs.stage(job["id"], pa.table({"k": [1], "v": [1]}))
    await table.alter([TO_DOUBLE])
    await table.compact()
    await table.alter([ON])
    with pytest.raises(ConflictError, match="during the job, which must begin again"):
        await table.jobs.finish_replace(job["id"])
    await assert_shown(table, 40)


async def test_a_change_of_buckets_may_switch_the_option_on_and_off(engine):
    table = await filled(engine, ["k"])
    with pytest.raises(UnsupportedError, match="in an alter of their own"):
        await table.alter([TO_DOUBLE, REBUCKET, ON])
    await table.alter([TO_DOUBLE])
    await table.alter([REBUCKET, ON])
    await assert_shown(table, 40)
    await table.alter([{"set": {"option": "bucket", "value": "1"}}, OFF])
    assert not [path for path in (folder_of(table) / "iceberg").rglob("*") if path.is_file()]


async def test_evolving_adds_and_widens_as_far_as_iceberg_follows(engine):
    table = await create(engine, {"k": "INT", "v": "INT"}, ["k"], options=ICEBERG)
    at = pa.array([1], pa.timestamp("ms"))
    rows = pa.table({"k": [1], "v": [2**40], "at": at, "ats": pa.ListArray.from_arrays([0, 1], at)})
    await table.commit_write(await write_evolving(table, rows))
    assert [str(field.type) for field in table.schema.fields[1:]] == ["BIGINT", "TIMESTAMP(6)", "ARRAY<TIMESTAMP(6)>"]
    schema = table.schema
    with pytest.raises(UnsupportedError, match=r"'v' cannot go from BIGINT to DECIMAL.* in Iceberg"):
        await write_evolving(table, pa.table({"k": [2], "v": [0.5]}))
    assert table.schema is schema
    await table.commit_write(await write_evolving(table, pa.table({"k": [2], "clock": [time(1)]})))
    assert str(table.schema.fields[-1].type) == "STRING"
    await assert_shown(table, 2)


async def test_a_reload_may_bring_any_type_and_key_that_iceberg_allows(engine):
    table = await create(engine, {"k": "INT", "v": "INT"}, ["k"], options=ICEBERG)
    await table.commit_write(await table.write(pa.table({"k": [1], "v": [1]})))
    for columns, key, rows in (
        ({"k": "INT", "v": "DOUBLE"}, ["k"], [(1, 0.5), (2, 1.5)]),
        ({"k": "STRING", "v": "DOUBLE"}, [], [("a", 0.5)] * 3),
        ({"k": "STRING", "v": "BIGINT"}, ["v"], [("a", 1)]),
    ):
        await reload(table, columns, key, rows)
        await assert_shown(table, len(rows))
    with pytest.raises(UnsupportedError, match=r"rtd\.iceberg does not allow column 'k'"):
        await reload(table, {"k": "TIME(3)", "v": "BIGINT"}, ["v"], [])
    await assert_shown(table, 1)


async def test_sql_creates_and_alters_under_the_same_rules(engine):
    async with open_sql(engine) as sql:
        run = Runner(sql)
        creation = "CREATE TABLE t WITH ('rtd.iceberg' = 'v2') AS SELECT range::INT AS v, {} AS moment FROM range(3)"
        with pytest.raises(UnsupportedError, match=r"rtd\.iceberg does not allow column 'moment'"):
            await run(creation.format("TIME '01:02'"))
        assert await engine.list_tables() == []
        await run(creation.format("TIMESTAMP '2024-02-29 01:02'"))
        table = await engine.table("t")
        await assert_shown(table, 3)
        retype = "ALTER TABLE t ALTER v TYPE DOUBLE"
        with pytest.raises(UnsupportedError, match="'v' cannot go from INT to DOUBLE in Iceberg"):
            await run(retype)
        await run.all("ALTER TABLE t RESET ('rtd.iceberg')", retype)
        with pytest.raises(UnsupportedError, match="rtd compact"):
            await run("ALTER TABLE t SET ('rtd.iceberg' = 'v3')")
        await table.compact()
        await run.all("ALTER TABLE t SET ('rtd.iceberg' = 'v3')", "DELETE FROM t WHERE v = 1")
        await assert_shown(table, 2)


async def test_only_a_table_that_is_created_with_the_option_numbers_its_fields_from_1(engine):
    columns = {"r": "ROW<a INT>", "k": "INT"}
    for name, options, ids in (("plain", {}, [0, 2]), ("shown", ICEBERG, [1, 3])):
        table = await create(engine, columns, ["k"], options=options, name=name)
        assert ([field.id for field in table.schema.fields], table.schema.highest_field_id) == (ids, ids[-1])
