from contextlib import asynccontextmanager, nullcontext

import pyarrow as pa
import pytest

import rtd
from rtd.realtime import TableView
from rtd.sql import Caller, Statement, open_sql


async def collect(sql, statement, caller=None):
    async with sql.run(statement, caller or Caller()) as result:
        return pa.Table.from_batches([batch async for batch in result.rows], result.rows.schema)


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
        async with open_sql(engine, **limits) if limits else nullcontext(sql) as service:
            table = await collect(service, Statement(query, parameters))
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


@pytest.fixture
def scans(monkeypatch):
    """Each scan that a query makes: what it asked for, and the scan itself."""
    made, original = [], TableView.scan

    @asynccontextmanager
    async def recording(moment, where, columns, limit):
        async with original(moment, where, columns, limit) as scan:
            made.append((where, columns, scan))
            yield scan

    monkeypatch.setattr(TableView, "scan", recording)
    return made
