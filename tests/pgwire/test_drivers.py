import asyncpg


def test_psycopg_queries_by_both_protocols(connection):
    assert connection.execute("select 1 as n").fetchall() == [(1,)]
    assert connection.execute("select %s || '!'", ["hi"]).fetchall() == [("hi!",)]
    with connection.transaction():
        connection.execute("set time zone 'europe/paris'")
    assert connection.execute("show timezone").fetchall() == [("Europe/Paris",)]
    assert connection.info.parameter_status("TimeZone") == "Europe/Paris"
    assert connection.info.server_version // 10000 == 16


async def test_asyncpg_prepares_and_fetches(server):
    connection = await asyncpg.connect(server.postgres_url)
    try:
        async with connection.transaction():
            assert await connection.fetchval("select $1::text", "x") == "x"
    finally:
        await connection.close()
