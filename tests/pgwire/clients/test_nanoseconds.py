"""Only other engines write timestamps with nanoseconds, so Java Paimon makes this table."""

import adbc_driver_postgresql.dbapi
import asyncpg
import psycopg
import pytest

from tests.support.twins import Twin

pytestmark = pytest.mark.interop

MOMENT = "2024-01-05 10:20:30.000000123"


async def test_clients_get_all_nine_digits_as_text(server, oracles):
    folder = f"{server.warehouse}/default.db/fine"
    kinds = {"at": "TIMESTAMP(9)", "instant": "TIMESTAMP(9) WITH LOCAL TIME ZONE"}
    fields = [{"id": at, "name": name, "type": kind} for at, (name, kind) in enumerate(kinds.items())]
    oracles.create(folder, {"fields": fields, "partitionKeys": [], "primaryKeys": [], "options": {}})
    moment = MOMENT.replace(" ", "T")
    oracles.write(folder, [{"at": moment, "instant": f"{moment}Z"}])
    query, row = "SELECT * FROM fine", (MOMENT, f"{MOMENT}+00")

    assert Twin(server.postgres_url).psql(query).splitlines()[1] == "|".join(row)
    with psycopg.connect(server.postgres_url) as connection:
        assert connection.execute(query, binary=True).fetchall() == [row]
        assert connection.execute("SELECT at::timestamp < '2024-01-06' FROM fine").fetchall() == [(True,)]
        assert connection.execute("SELECT instant::timestamptz < '2024-01-06' FROM fine").fetchall() == [(True,)]
    async with asyncpg.create_pool(server.postgres_url, min_size=1) as pool:
        assert tuple(await pool.fetchrow(query)) == row
    with adbc_driver_postgresql.dbapi.connect(server.postgres_url) as connection, connection.cursor() as cursor:
        cursor.execute(query)
        assert cursor.fetchall() == [row]
