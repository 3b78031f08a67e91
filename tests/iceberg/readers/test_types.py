"""Every reader gets rtd's values from a table of every allowed type."""

import math
from dataclasses import replace
from decimal import Decimal

import pyarrow as pa
import pytest

import rtd
from rtd.format.types import parse_type
from tests.iceberg.readers.checks import check_count, check_rows, scan_of, without
from tests.support.iceberg_readers import Condition

pytestmark = pytest.mark.iceberg

FIRST_US, LAST_US = -62135596800 * 10**6, 253402300800 * 10**6 - 1  # The years 1 to 9999.


def decimals(*texts):
    return [Decimal(text) for text in texts]


# Each has a low, a middle and a high value.
ORDERED = {
    "flag": ("BOOLEAN", [False, False, True]),
    "tiny": ("TINYINT", [-128, 0, 127]),
    "small": ("SMALLINT", [-(2**15), 1, 2**15 - 1]),
    "int": ("INT", [-(2**31), -1, 2**31 - 1]),
    "big": ("BIGINT", [-(2**63), 2**53 + 1, 2**63 - 1]),
    "float": ("FLOAT", [-(2.0**127), -0.0, 2.0**127]),
    "double": ("DOUBLE", [-math.inf, -0.0, math.inf]),
    "decimal_4": ("DECIMAL(9, 2)", decimals("-9999999.99", "1.28", "9999999.99")),
    "decimal_8": ("DECIMAL(18, 0)", decimals("-" + "9" * 18, "-128", "9" * 18)),
    "decimal_9": ("DECIMAL(19, 4)", decimals("-" + "9" * 15 + ".9999", "0.0001", "9" * 15 + ".9999")),
    "decimal_16": ("DECIMAL(38, 38)", decimals("-0." + "9" * 38, "-1E-38", "0." + "9" * 38)),
    "date": ("DATE", [-719162, -1, 2932896]),
    "moment": ("TIMESTAMP(6)", [FIRST_US, -1, LAST_US]),
    "coarse": ("TIMESTAMP(4)", [-100, 0, 1_700_000_000_123_400]),
    "instant": ("TIMESTAMP_LTZ(6)", [FIRST_US, 1, LAST_US]),
    "text": ("STRING", ["", "é日本" * 200, "😀" * 200]),
    "char": ("CHAR(3)", ["", "a", "é'\\"]),
    "varchar": ("VARCHAR(20)", ["\t", "z" * 17, "\U0010ffff" * 20]),
}
UNORDERED = {
    "bytes": ("BYTES", [b"", b"\0", b"\xff" * 100]),
    "binary": ("BINARY(3)", [b"a", b"", b"\xff\0\xfe"]),
    "varbinary": ("VARBINARY(3)", [b"\x80", b"\x7f", b""]),
}
NESTED = {
    "array": ("ARRAY<DOUBLE>", [[], [None], [math.nan, -0.0]]),
    "map": ("MAP<STRING, BIGINT>", [[], [("", None)], [("é", 1), ("b", -1)]]),
    "row": ("ROW<a TINYINT, `b c` STRING>", [{"a": None, "b c": None}, {"a": 1, "b c": ""}, {"a": -1, "b c": "é"}]),
    "rows": (
        "ARRAY<ROW<price DECIMAL(5, 1), days ARRAY<DATE>>>",
        [[], [{"price": None, "days": []}], [{"price": Decimal("-1.5"), "days": [-719162, None]}]],
    ),
    "maps": ("MAP<INT, MAP<DATE, ARRAY<TIMESTAMP(6)>>>", [[], [(1, [])], [(2, [(3, [LAST_US, None])])]]),
}
COLUMNS = ORDERED | UNORDERED | NESTED
LOW, MIDDLE, HIGH, NULLS, NANS = PARTS = range(5)


def value(name, part):
    kind, values = COLUMNS[name]
    if part == NANS and kind in ("FLOAT", "DOUBLE"):
        plain = math.nan
    elif part in (NULLS, NANS):
        plain = values[LOW] if name in NESTED else None
    else:
        plain = values[part]
    return pa.scalar(plain, parse_type(kind).arrow)


def rows_of(keys, turn):
    """A partition has one value of each column, so the bounds of its files tell it from the others."""
    columns = {name: pa.array([value(name, part) for part, _ in keys]) for name in COLUMNS}
    return pa.table(
        {"part": [part for part, _ in keys], "id": [n for _, n in keys], "turn": [turn] * len(keys)} | columns
    )


async def table_of_every_type(db, version):
    columns = {"part": "INT", "id": "INT", "turn": "INT"} | {name: kind for name, (kind, _) in COLUMNS.items()}
    options = {"rtd.iceberg": version, "bucket": 1}
    table = await db.create_table("t", columns, primary_key=["part", "id"], partition_by=["part"], options=options)
    await table.write(rows_of([(part, n) for part in PARTS for n in range(8)], turn=0))
    await table.commit()
    await table.write(rows_of([(LOW, 1), (HIGH, 7)], turn=1))
    await table.delete([{"part": part, "id": 0} for part in (LOW, MIDDLE, NULLS)])
    await table.commit()
    return table


async def test_all_readers_agree_on_every_type(db, version, iceberg_readers):
    table = await table_of_every_type(db, version)
    scan = await scan_of(table)
    rows = await table.read()
    assert len(rows) == 37
    assert sum(bool(task.delete_files) for task in iceberg_readers["pyiceberg"].plan(scan).plan_files()) >= 3

    check_rows(iceberg_readers, scan, rows)
    check_count(iceberg_readers, scan, rows)
    for where in (Condition("part", "=", pa.scalar(LOW)), Condition("turn", "=", pa.scalar(0))):
        check_count(iceberg_readers, scan, rows, where)


async def test_all_readers_agree_on_s3(tmp_path, s3, version, iceberg_readers):
    async with rtd.open(tmp_path, warehouse=s3.url, storage_options=s3.options, commit_interval="1h") as db:
        table = await table_of_every_type(db, version)
        scan = await scan_of(table, s3=s3)
        rows = await table.read()
    check_rows(iceberg_readers, scan, rows)


async def test_filters_on_every_type_give_the_right_rows(db, version, iceberg_readers):
    """The versions have the same bounds, so they share the conditions. Readers differ on whether NaN is greater."""
    table = await table_of_every_type(db, version)
    scan = await scan_of(table)
    rows = await table.read()
    for name in (*ORDERED, *UNORDERED):
        operator, part = ("=", MIDDLE) if version == "v3" else ("<", HIGH)
        check_rows(iceberg_readers, scan, rows, Condition(name, operator, value(name, part)))
    for name in ("double", "text"):
        check_rows(iceberg_readers, scan, rows, Condition(name, "is null" if version == "v3" else "is not null"))


async def test_bounds_leave_only_the_files_that_may_match(db, iceberg_readers):
    scan = await scan_of(await table_of_every_type(db, "v3"))

    def planned(*condition):
        tasks = iceberg_readers["pyiceberg"].plan(replace(scan, where=Condition(*condition))).plan_files()
        return {task.file.partition[0] for task in tasks}

    for name in ORDERED.keys() - {"flag", "varchar"}:
        unbounded = {NANS} if name in ("float", "double") else set()
        for part in (LOW, HIGH):
            assert planned(name, "=", value(name, part)) == {part} | unbounded, name
        assert planned(name, "is null") == {NULLS, NANS} - unbounded, name
    assert planned("flag", "=", pa.scalar(True)) == {HIGH}
    # No short text is above the highest one, so that file has no bounds.
    assert planned("varchar", "=", value("varchar", MIDDLE)) == {MIDDLE, HIGH}


@pytest.fixture
async def with_null_containers(db):
    columns = {"id": "INT", "array": "ARRAY<INT>", "map": "MAP<INT, INT>", "row": "ROW<a INT>"}
    columns |= {"rows": "ARRAY<ROW<a INT>>", "row_map": "MAP<INT, ROW<a INT>>"}
    table = await db.create_table("t", columns, options={"rtd.iceberg": "v3"})
    await table.write([{"id": 1}])
    await table.commit()
    return await scan_of(table), await table.read()


def test_a_null_array_map_or_row_stays_null(with_null_containers, iceberg_readers):
    check_rows(without(iceberg_readers, "pyiceberg", "clickhouse"), *with_null_containers)


def test_two_readers_make_null_containers_empty_as_the_manual_says(with_null_containers, iceberg_readers):
    scan, _ = with_null_containers
    assert iceberg_readers["clickhouse"].read(scan).to_pylist() == [
        {"id": 1, "array": [], "map": [], "row": {"a": None}, "rows": [], "row_map": []}
    ]
    assert iceberg_readers["pyiceberg"].read(scan).to_pylist() == [
        {"id": 1, "array": None, "map": None, "row": None, "rows": [], "row_map": []}
    ]


async def test_deletes_are_applied_across_row_groups_and_buckets(db, version, iceberg_readers):
    options = {"rtd.iceberg": version, "bucket": 2}
    table = await db.create_table("t", {"id": "BIGINT", "turn": "INT"}, primary_key=["id"], options=options)
    await table.write(pa.table({"id": range(150_000), "turn": [0] * 150_000}))
    await table.commit()
    await table.write(pa.table({"id": range(0, 150_000, 10), "turn": [1] * 15_000}))
    await table.delete(pa.table({"id": range(140_000, 145_000)}))
    await table.commit()
    scan = await scan_of(table)
    rows = await table.read()
    assert any(task.delete_files for task in iceberg_readers["pyiceberg"].plan(scan).plan_files())

    for name, reader in iceberg_readers.items():
        assert reader.read(scan).cast(rows.schema).sort_by("id") == rows.sort_by("id"), name
    # This skips the first row groups, from which positions must still be counted.
    check_count(iceberg_readers, scan, rows, Condition("id", ">", pa.scalar(139_000)))
    check_rows(iceberg_readers, scan, rows, Condition("id", ">", pa.scalar(149_900)))
