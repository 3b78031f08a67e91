"""Statements in a real daemon with little memory: beside one another, and when it is killed."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psycopg
import pytest

from tests.support.daemon import Daemon, eventually

pytestmark = pytest.mark.sql

ROWS = 80_000
"""More than fit in one request, so that a statement of them all is staged."""
SELECT = f"select g as id, 1 as n, repeat(md5(g::text), 8) as s from generate_series(1, {ROWS}) as g"


@pytest.fixture(scope="module")
def daemon(tmp_path_factory):
    with Daemon(tmp_path_factory.mktemp("daemon"), postgres=True, memory="128MiB") as running:
        yield running


def execute(daemon, *texts):
    """The first row of each statement's result, if it has one."""
    with psycopg.connect(daemon.postgres_url, autocommit=True) as connection:
        return [cursor.description and cursor.fetchone() for cursor in map(connection.execute, texts)]


def copy(daemon, table):
    with (
        psycopg.connect(daemon.postgres_url, autocommit=True) as connection,
        connection.cursor().copy(f"copy {table} from stdin") as stream,
    ):
        stream.write("".join(f"{key}\t1\t{'x' * 256}\n" for key in range(ROWS)))


def total(daemon, table):
    try:
        return execute(daemon, f"select coalesce(sum(n), 0) from {table}")[0][0]
    except psycopg.errors.UndefinedTable:
        return None


def kill_during(daemon, write, table, pattern):
    """Kill the daemon as soon as the table has another such file, and say whether the write was acknowledged."""
    folder = Path(daemon.warehouse, "default.db", table)
    old = set(folder.glob(pattern))
    with ThreadPoolExecutor() as pool:
        running = pool.submit(write)
        eventually(lambda: running.done() or set(folder.glob(pattern)) - old, timeout_s=120)
        daemon.restart()
    assert isinstance(running.exception(), psycopg.OperationalError | None)
    return running.exception() is None


@pytest.mark.parametrize("pattern", ["bucket-*/data-*", "snapshot/snapshot-*"], ids=["staging", "swapping"])
@pytest.mark.parametrize("command", ["insert", "copy", "update", "create"])
def test_a_kill_leaves_all_of_a_large_statement_or_none(daemon, command, pattern):
    table = f"{command}_{pattern[0]}"
    create = f"create table {table} (primary key (id)) with ('bucket' = '2') as {SELECT}"
    if command != "create":
        # The first write claims the table, by a snapshot of its own.
        execute(daemon, create + " limit 0" * (command != "update"), f"insert into {table} values (-1, 0)")
    text = {"insert": f"insert into {table} {SELECT}", "update": f"update {table} set n = 2 * n", "create": create}

    def write():
        return execute(daemon, text[command]) if command in text else copy(daemon, table)

    before = total(daemon, table)
    is_acknowledged = kill_during(daemon, write, table, pattern)
    after = (before or 0) + ROWS
    assert total(daemon, table) in ([after] if is_acknowledged else [before, after])


def test_the_files_of_a_table_that_never_came_to_be_are_no_part_of_a_later_one(daemon):
    assert not kill_during(daemon, lambda: execute(daemon, f"create table t as {SELECT}"), "t", "bucket-*/data-*")
    left = list(Path(daemon.warehouse, "default.db", "t").glob("bucket-*/data-*"))
    assert left
    assert execute(daemon, "select count(*) from information_schema.tables where table_name = 't'") == [(0,)]
    execute(daemon, "create table t (n int primary key)", "insert into t values (5)")
    assert daemon.http.post("/v1/tables/t/purge").status == 200
    assert total(daemon, "t") == 5
    assert not any(path.exists() for path in left)


def test_a_counter_gives_each_value_once_beside_other_writes_and_alters(daemon):
    execute(daemon, "create table counter (id int primary key, n int)")
    upsert = "insert into counter values (0, 1) on conflict (id) do update set n = counter.n + 1 returning n"
    others = [
        text for n in range(1, 4) for text in (f"insert into counter values ({n})", f"alter table counter add c{n} int")
    ]
    with ThreadPoolExecutor(9) as pool:
        beside = pool.submit(execute, daemon, *others)
        results = list(pool.map(lambda _: execute(daemon, *[upsert] * 4), range(8)))
    beside.result()
    assert sorted(row[0] for rows in results for row in rows) == list(range(1, 33))


def test_columns_that_are_set_together_come_from_one_row_of_their_subquery(daemon):
    execute(daemon, "create table pairs (id int primary key, a int, b int)", "insert into pairs values (1)")
    any_row = "select g, g from generate_series(1, 10000) as g order by random() limit 1"
    assert execute(daemon, f"update pairs set (a, b) = ({any_row}) returning a = b") == [(True,)]
