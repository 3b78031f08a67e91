"""Odd values and names, which end up in paths and in Avro's schemas."""

from decimal import Decimal

import pyarrow as pa
import pytest

import rtd
from rtd.format.types import parse_type
from tests.iceberg.readers.checks import check_count, check_rows, scan_of, without
from tests.support.iceberg_readers import Condition

pytestmark = pytest.mark.iceberg

KINDS = {
    "BOOLEAN": [False, True],
    "TINYINT": [-128, 127],
    "SMALLINT": [-1, 300],
    "INT": [-(2**31), 0],
    "BIGINT": [-(2**63), 2**63 - 1],
    "DATE": [-719162, 2932896],
    "TIMESTAMP(6)": [-1, 253402300799999999],
    "TIMESTAMP_LTZ(6)": [-1, 1_700_000_000_000_000],
    "DECIMAL(2, 0)": [Decimal(-99), Decimal(99)],
    "DECIMAL(38, 10)": [Decimal("-" + "9" * 28 + ".5"), Decimal("1.28")],
    "VARCHAR(5)": ["", "é"],
}
TEXTS = ["", " ", "__DEFAULT_PARTITION__", "a b+c", "100%", "a%20b", "#?:/=", "é日本😀", "*{a}[b]", "'\"\\\n", ".."]


async def partitioned_by_text(db, version, texts):
    """Each partition has a replaced row, so its delete file must name the data file just as the manifest does."""
    options = {"rtd.iceberg": version, "bucket": 1}
    columns = {"id": "INT", "p": "STRING", "turn": "INT"}
    table = await db.create_table("t", columns, primary_key=["id", "p"], partition_by=["p"], options=options)
    for turn, ids in enumerate((range(5), [2])):
        await table.write([{"id": n, "p": text, "turn": turn} for text in texts for n in ids])
        await table.commit()
    return table


async def test_every_type_of_partition_is_read_and_pruned(db, version, iceberg_readers):
    columns = {f"p{n}": kind for n, kind in enumerate(KINDS)}
    values = {name: pa.array([*KINDS[kind], None], parse_type(kind).arrow) for name, kind in columns.items()}
    options = {"rtd.iceberg": version}
    table = await db.create_table("t", {"id": "INT"} | columns, partition_by=list(columns), options=options)
    await table.write(pa.table({"id": range(3)} | values))
    await table.commit()
    scan = await scan_of(table)
    rows = await table.read()

    check_rows(iceberg_readers, scan, rows)
    for name, column in values.items():
        where = Condition(name, "=", column[0]) if version == "v3" else Condition(name, "is null")
        check_rows(iceberg_readers, scan, rows, where)
        assert len(iceberg_readers["pyiceberg"].plan(await scan_of(table, where=where)).plan_files()) == 1


async def test_odd_partition_values(db, version, iceberg_readers):
    table = await partitioned_by_text(db, version, TEXTS)
    scan = await scan_of(table)
    rows = await table.read()
    check_rows(iceberg_readers, scan, rows)
    check_count(iceberg_readers, scan, rows)
    for text in ("", "a%20b"):
        check_rows(iceberg_readers, scan, rows, Condition("p", "=", pa.scalar(text)))


async def test_odd_partition_values_on_s3(tmp_path, s3, version, iceberg_readers):
    async with rtd.open(tmp_path, warehouse=s3.url, storage_options=s3.options, commit_interval="1h") as db:
        table = await partitioned_by_text(db, version, ["", "".join(TEXTS[3:])])
        scan = await scan_of(table, s3=s3)
        rows = await table.read()
    check_rows(iceberg_readers, scan, rows)


async def test_odd_column_names(db, iceberg_readers):
    partitions = ["a b", "1st", "é😀", 'q"%-']
    names = [*partitions, "a.b", "_path", "pos", "file_path", "select"]
    options = {"rtd.iceberg": "v3", "bucket": 1}
    columns = {"id": "INT"} | dict.fromkeys(names, "STRING")
    key = ["id", *partitions]
    table = await db.create_table("t", columns, primary_key=key, partition_by=partitions, options=options)
    for ids in (range(8), [2]):
        await table.write([{"id": n} | {name: f"{name} {n % 2}" for name in names} for n in ids])
        await table.commit()
    scan = await scan_of(table)
    rows = await table.read()
    check_rows(iceberg_readers, scan, rows)
    for name in partitions:
        check_rows(iceberg_readers, scan, rows, Condition(name, "=", pa.scalar(f"{name} 0")))
    check_rows(without(iceberg_readers, "pyiceberg"), scan, rows, Condition("a.b", "=", pa.scalar("a.b 0")))


async def test_an_odd_warehouse_path(tmp_path, version, iceberg_readers):
    async with rtd.open(tmp_path, warehouse=tmp_path / "a b%20é+:=&'[1] 100%", commit_interval="1h") as db:
        table = await partitioned_by_text(db, version, ["a"])
        check_rows(iceberg_readers, await scan_of(table), await table.read())
