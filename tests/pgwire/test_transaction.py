"""Where rtd's transactions differ from PostgreSQL's, the client is told so."""

import itertools
import threading
from contextlib import asynccontextmanager, suppress

import anyio
import psycopg
import pytest

from rtd.errors import UnavailableError
from rtd.sql import Sql
from tests.pgwire.raw import SYNC, Client, limited, query, run
from tests.support.daemon import eventually

_numbers = itertools.count()


@pytest.fixture
def client(server):
    """A session with a database of its own, which has an empty table `t`."""
    with Client.log_in(server.postgres_url, search_path=f"d{next(_numbers)}") as client:
        assert client.sql("create table t (id int primary key)") == ["C CREATE TABLE", "Z I"]
        yield client


def count(client):
    return int(client.sql("select count(*) from t")[1].removeprefix("D "))


def test_others_see_a_write_before_its_commit(server, client):
    path = client.sql("show search_path")[1].removeprefix("D ")
    assert client.sql("begin; insert into t values (1)")[-1] == "Z T"
    with Client.log_in(server.postgres_url, search_path=path) as other:
        assert count(other) == 1
    assert client.sql("commit") == ["C COMMIT", "Z I"]


@pytest.mark.parametrize("ending", ["rollback", "abort", "rollback and chain"])
def test_a_rollback_after_writes_is_an_error_that_ends_the_block(client, ending):
    client.sql("begin; set a.x = 1; insert into t values (1); savepoint s; insert into t values (2), (3)")
    assert client.sql(ending) == ["E 0A000", "Z I"]
    assert "2 statements that wrote stay in effect" in client.error["M"]
    assert count(client) == 3
    assert client.sql("show a.x") == ["E 42704", "Z I"]
    assert "D" not in client.error


def test_a_rollback_to_a_savepoint_before_a_write_fails_the_block(client):
    client.sql("begin; insert into t values (1); savepoint s; insert into t values (2), (3)")
    assert client.sql("rollback to s") == ["E 0A000", "Z E"]
    assert "since the savepoint, 1 statement that wrote stays in effect" in client.error["M"]
    assert client.sql("rollback") == ["E 0A000", "Z I"]
    assert "2 statements that wrote stay in effect" in client.error["M"]
    assert count(client) == 3


def test_a_driver_that_only_logs_a_refused_rollback_cannot_commit(connection):
    connection.execute("create table nested (id int)")
    connection.execute("begin")
    with suppress(LookupError), connection.transaction():
        connection.execute("insert into nested values (1)")
        raise LookupError
    with pytest.raises(psycopg.NotSupportedError, match="1 statement that wrote stays"):
        connection.execute("commit")


def test_the_commit_of_a_failed_block_does_not_claim_a_rollback(client):
    assert client.sql("begin; insert into t values (1); select * from nowhere")[-2:] == ["E 42P01", "Z E"]
    assert "1 earlier statement that wrote stays in effect" in client.error["D"]
    assert client.sql("select 1") == ["E 25P02", "Z E"]
    assert client.sql("commit") == ["E 0A000", "Z I"]
    assert "It had failed with: there is no table" in client.error["M"]
    assert count(client) == 1


def test_a_rollback_to_a_savepoint_succeeds_if_nothing_was_written_since(client):
    client.sql("begin; insert into t values (1); savepoint s; delete from t where id = 2")
    assert client.sql("insert into t values (null)")[-1] == "Z E"
    assert client.sql("rollback to s; commit") == ["C ROLLBACK", "C COMMIT", "Z I"]


@pytest.mark.parametrize(
    ("sql", "has_written"),
    [
        ("create table u (id int)", True),
        ("create table u as select * from t", True),
        ("create table if not exists t (id int)", False),
        ("drop table if exists u", False),
        ("update t set id = id where false", False),
        ("truncate t", True),
        ("alter table t add column n int", True),
        ("copy (insert into t values (1) returning id) to stdout", True),
        ("prepare p as insert into t values (1); execute p", True),
        ("with w as (select 1 as id) insert into t select id from w", True),
    ],
)
def test_a_definition_counts_as_a_write_unless_it_was_skipped(client, sql, has_written):
    assert client.sql(f"begin; {sql}; rollback")[-2] == ("E 0A000" if has_written else "C ROLLBACK")


def test_an_error_in_a_script_or_a_pipeline_says_that_earlier_writes_stay(client):
    assert client.sql("insert into t values (1); show nonsense")[-2:] == ["E 42704", "Z I"]
    assert "1 earlier statement that wrote stays in effect" in client.error["D"]

    writes = [run(f"insert into t values ({key})") for key in (2, 3, "null", 4)]
    assert client.ask(*writes, SYNC)[-1] == "Z I"
    assert "2 earlier statements that wrote stay in effect" in client.error["D"]
    assert count(client) == 3


def test_a_write_whose_outcome_is_unknown_says_so_and_cannot_be_rolled_back(client, monkeypatch):
    def fail(_sql, _statement, caller):
        caller.before_commit()
        raise UnavailableError("storage at https://user:hunter2hunter2@example.invalid is silent")

    client.ask(run("begin"), SYNC)
    monkeypatch.setattr(Sql, "run", fail)
    assert client.sql("insert into t values (1)") == ["E 40003", "Z E"]
    assert "may or may not have taken effect" in client.error["M"]
    assert "hunter2" not in client.error["M"]
    assert client.sql("rollback") == ["E 0A000", "Z I"]


@pytest.mark.parametrize(
    "write",
    [
        "insert into t select * from ({}) as s",
        "insert into t select * from ({}) as s on conflict do nothing",
        "delete from t where id in ({})",
        "create table u as {}",
    ],
)
def test_a_write_that_is_cancelled_while_it_is_worked_out_is_known_to_have_kept_nothing(client, write):
    endless = "select max(g % 7) as id from generate_series(1, 100000000000000) as g"
    client.sql("insert into t values (6)")
    assert client.sql(f"begin; set local statement_timeout = 100; {write.format(endless)}")[-2:] == ["E 57014", "Z E"]
    assert client.sql("rollback") == ["C ROLLBACK", "Z I"]
    assert count(client) == 1


@pytest.fixture
def slow_insert(monkeypatch):
    """Starts an INSERT that is kept, and only reported after a delay."""
    real_run = Sql.run

    def start(client, delay_s):
        is_kept = threading.Event()

        @asynccontextmanager
        async def slow_run(*arguments):
            async with real_run(*arguments) as result:
                is_kept.set()
                await anyio.sleep(delay_s)
                yield result

        client.sql("create table if not exists t (id int primary key)")
        monkeypatch.setattr(Sql, "run", slow_run)
        client.send(query("insert into t values (1)"))
        assert is_kept.wait(60)
        monkeypatch.undo()

    return start


def test_a_cancel_that_comes_too_late_does_not_say_that_nothing_was_kept(client, slow_insert):
    slow_insert(client, 3600)
    client.cancel()
    assert client.ask() == ["E 40003", "Z I"]
    assert count(client) == 1


@pytest.mark.parametrize(
    ("delay_s", "grace_s", "replies"), [(0.2, 60, ["C INSERT 0 1", "Z I", "E 57P01"]), (3600, 0.05, ["E 40003"])]
)
def test_a_stop_gives_a_write_a_while_to_finish(server, slow_insert, delay_s, grace_s, replies):
    with limited(server, stop_grace_s=grace_s) as (url, _):
        client = Client.log_in(url)
        slow_insert(client, delay_s)
    with client:
        assert client.ask(until="E") == replies


def test_a_connection_that_is_lost_in_a_block_with_writes_is_logged(client, caplog):
    client.sql("begin; insert into t values (1)")
    client.socket.close()
    eventually(lambda: "ended inside a transaction" in caplog.text)


@pytest.mark.parametrize(
    "sql",
    [
        "begin isolation level serializable",
        "start transaction read only, isolation level repeatable read",
        "set default_transaction_isolation = 'serializable'",
        "set session characteristics as transaction isolation level repeatable read",
        "set transaction snapshot '1'",
        "prepare transaction 'x'",
        "commit prepared 'x'",
        "rollback prepared 'x'",
        "set constraints all deferred",
    ],
)
def test_what_a_transaction_cannot_give_is_refused(server, sql):
    with Client.log_in(server.postgres_url) as client:
        assert client.sql(sql)[-2:] == ["E 0A000", "Z I"]
