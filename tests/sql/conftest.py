from contextlib import nullcontext

import pyarrow as pa
import pytest

import rtd
from rtd.sql import Caller, Statement, open_sql


@pytest.fixture
async def db(tmp_path):
    async with rtd.open(tmp_path, commit_interval="1h", retry_s=0) as database:
        yield database


@pytest.fixture
def engine(db):
    return db._session.transport.engine


@pytest.fixture
def sql(db):
    return db._session.transport._sql


@pytest.fixture
def ask(engine, sql):
    async def rows(query, parameters=(), **limits):
        async with (
            open_sql(engine, **limits) if limits else nullcontext(sql) as service,
            service.run(Statement(query, parameters), Caller()) as result,
        ):
            table = pa.Table.from_batches([batch async for batch in result.rows], result.rows.schema)
        return list(zip(*(column.to_pylist() for column in table.columns), strict=True))

    return rows


@pytest.fixture
async def orders(db):
    """Ids 0 to 999: half of them in files, and half in memory."""
    table = await db.create_table(
        "orders", {"id": "BIGINT", "customer": "INT", "note": "STRING"}, primary_key=["id"], options={"bucket": 8}
    )
    rows = [{"id": n, "customer": n % 3, "note": f"note {n}"} for n in range(1000)]
    await table.write(rows[::2], ack="committed")
    await table.write(rows[1::2])
    return table
