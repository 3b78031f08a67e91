"""The habits of psycopg, asyncpg and psql that rest on the protocol and on a session's commands."""

import shutil
import subprocess

import asyncpg
import psycopg
import pytest

from tests.pgwire.raw import ENDLESS
from tests.support.prerequisites import require

SERIES = "select n from generate_series(1, %s) s(n) order by n"


def test_psycopg_prepares_pipelines_and_nests_transactions(connection):
    assert connection.info.server_version // 10000 == 16
    connection.execute("create table piped (id int primary key, note text)")
    with connection.transaction():
        connection.cursor().executemany("insert into piped values (%s, %s)", [(n, f"'{n}") for n in range(10)])
        with pytest.raises(psycopg.errors.UndefinedTable), connection.transaction():
            connection.execute("select * from nowhere")
    for n in range(10):
        assert connection.execute("select note from piped where id = %s", [n]).fetchall() == [(f"'{n}",)]


def test_psycopg_reads_through_a_named_cursor(connection):
    with connection.transaction(), connection.cursor("numbers") as cursor:
        cursor.execute(SERIES, [250])
        assert cursor.fetchmany(2) == [(1,), (2,)]
        cursor.scroll(8)
        assert [n for (n,) in cursor] == list(range(11, 251))


def test_psycopg_copies_more_than_one_chunk_each_way(connection):
    connection.execute("create table copied (id int, note text)")
    rows = b"".join(b"%d\t%s\n" % (n, b"x" * 1000) for n in range(3000))
    with connection.cursor().copy("copy copied from stdin") as copy:
        copy.write(rows)
    with connection.cursor().copy("copy (select * from copied order by id) to stdout") as copy:
        assert b"".join(copy) == rows


async def test_asyncpg_uses_a_pool_a_cursor_and_a_timeout(server):
    async with asyncpg.create_pool(server.postgres_url, min_size=1, max_size=1) as pool:
        async with pool.acquire() as connection:
            await connection.execute("set application_name = 'borrowed'")
            async with connection.transaction(readonly=True):
                assert [row["n"] async for row in connection.cursor(SERIES % "$1::int", 7, prefetch=3)] == [
                    *range(1, 8)
                ]
            with pytest.raises(TimeoutError):
                await connection.fetch(ENDLESS, timeout=0.3)
        assert await pool.fetchval("show application_name") == ""


def test_psql_runs_a_script(server):
    require(shutil.which("psql"), "needs psql")
    script = "create table scripted (id int, note text);\ncopy scripted from stdin;\n1\tone\n\\.\n"
    script += "\\set FETCH_COUNT 1\nselect * from scripted;\n\\copy scripted to stdout csv\n"
    command = ["psql", "-XAt", "-v", "ON_ERROR_STOP=1", server.postgres_url]
    done = subprocess.run(command, input=script, capture_output=True, text=True, timeout=60)
    assert (done.stdout, done.stderr) == ("CREATE TABLE\nCOPY 1\n1|one\n1,one\n", "")


@pytest.mark.parametrize("statement", ["table public.usual", "copy public.usual from stdin", "truncate public.usual"])
def test_a_table_that_is_sought_in_public_is_pointed_out(connection, statement):
    connection.execute("create table if not exists usual (id int)")
    with pytest.raises(psycopg.errors.UndefinedTable, match=r"no table public\.usual; did you mean default\.usual\?"):
        connection.execute(statement)
