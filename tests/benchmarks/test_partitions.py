"""The check of a partitioned table covers the column that the model does not know."""

import pytest

import rtd
from benchmarks.model import Model, WrongResultError
from benchmarks.partitions import check_with_days, with_days


async def test_rows_pass_only_under_their_own_days(tmp_path):
    model = Model()
    rows = with_days(next(model.inserts(30)), 3)
    async with rtd.open(tmp_path) as db:
        table = await db.create_table("orders", rows.schema, primary_key=["day", "id"], partition_by=["day"])
        await table.write(rows, ack="committed")
        await check_with_days(table, model, 3)
        with pytest.raises(WrongResultError, match="another day"):
            await check_with_days(table, model, 2)
