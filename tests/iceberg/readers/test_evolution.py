"""Old files are read, and filtered, under a later schema."""

from decimal import Decimal

import pyarrow as pa
import pytest

from rtd.format.types import parse_type
from tests.iceberg.readers.checks import check_rows, scan_of
from tests.support.iceberg_readers import Condition

pytestmark = pytest.mark.iceberg

PRICES = [Decimal("-1.28"), Decimal("2.50")]
PROMOTIONS = [
    ("TINYINT", "INT", [-5, 7]),
    ("SMALLINT", "BIGINT", [-5, 7]),
    ("INT", "BIGINT", [-5, 7]),
    ("FLOAT", "DOUBLE", [-0.1, 0.1]),
    ("DECIMAL(5, 2)", "DECIMAL(18, 2)", PRICES),
    ("DECIMAL(12, 2)", "DECIMAL(30, 2)", PRICES),
    ("DECIMAL(20, 2)", "DECIMAL(38, 2)", PRICES),
    ("TIMESTAMP(4)", "TIMESTAMP(6)", [-100, 500]),
    ("VARCHAR(3)", "STRING", ["a", "b"]),
    ("VARBINARY(3)", "BYTES", [b"a", b"b"]),
]
# The options at creation, and the version afterwards.
SETTINGS = {
    "on throughout": ({"rtd.iceberg": "v3"}, "v3"),
    "switched on afterwards": ({}, "v2"),
    "with the first snapshot gone": ({"rtd.iceberg": "v2", "rtd.iceberg.snapshots-max": 1}, "v2"),
}


@pytest.fixture(params=SETTINGS.values(), ids=list(SETTINGS))
def altered(request, db):
    """Makes a table of these rows, and then applies each list of changes."""
    options, version = request.param

    async def make(columns, rows, *alters):
        table = await db.create_table("t", columns, primary_key=["id"], options=options | {"bucket": 1})
        await table.write(rows)
        await table.commit()
        for changes in alters:
            await table.alter(changes)
        if not options:
            await table.alter([{"set": {"option": "rtd.iceberg", "value": version}}])
        return table

    return make


def rename(old, new):
    return {"rename": {"from": old, "to": new}}


async def test_every_promotion(altered, iceberg_readers):
    names = [f"c{n}" for n in range(len(PROMOTIONS))]
    cases = dict(zip(names, PROMOTIONS, strict=True))
    values = {name: pa.array(pair * 5, parse_type(old).arrow) for name, (old, _, pair) in cases.items()}
    table = await altered(
        {"id": "INT"} | {name: old for name, (old, _, _) in cases.items()},
        pa.table({"id": range(10)} | values),
        [{"retype": {"name": name, "type": new}} for name, (_, new, _) in cases.items()],
    )
    check_rows(iceberg_readers, await scan_of(table), await table.read())

    await table.write([{"id": 9, "c2": 2**40}])
    await table.commit()
    scan = await scan_of(table)
    rows = (await table.read()).sort_by("id")
    check_rows(iceberg_readers, scan, rows)
    for name in names:
        check_rows(iceberg_readers, scan, rows, Condition(name, "=", rows[name][0]))


async def test_columns_are_found_by_id_and_not_by_name(altered, iceberg_readers):
    columns = dict.fromkeys(["id", "a", "b", "again", "old"], "INT") | {"nested": "ROW<x INT, y ARRAY<INT>>"}
    rows = [{"id": n, "a": n, "b": 100 + n, "again": 5, "old": n, "nested": {"x": n, "y": [n]}} for n in range(10)]
    table = await altered(
        columns,
        rows,
        [rename("old", "new"), rename("nested", "moved"), {"drop": "again"}],
        [rename("a", "spare"), rename("b", "a"), rename("spare", "b")],
        [{"add": {"name": "again", "type": "INT"}}],
    )
    conditions = [
        None,
        Condition("a", "=", pa.scalar(101)),
        Condition("new", "<", pa.scalar(3)),
        Condition("again", "is null"),
    ]
    for _ in ("straight after the alter", "after a commit"):
        scan = await scan_of(table)
        expected = await table.read()
        for where in conditions:
            check_rows(iceberg_readers, scan, expected, where)
        await table.write([{"id": 2, "a": 101, "again": 6, "moved": {"x": None, "y": []}}])
        await table.commit()
