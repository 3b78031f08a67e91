"""Exchanges of messages that go the same way with PostgreSQL, which `make test-sql` shows."""

import os
import socket

import psycopg
import pytest

from tests.pgwire.raw import (
    COPY_DONE,
    FLUSH,
    SYNC,
    Client,
    bind,
    close,
    describe,
    execute,
    message,
    parse,
    query,
    run,
    text,
)
from tests.support.postgres import Postgres

THREE = "select n from (values (1), (2), (3)) v(n) order by n"


@pytest.fixture(scope="module", params=["rtd", pytest.param("postgres", marks=pytest.mark.sql)])
def url(request):
    if request.param == "rtd":
        yield request.getfixturevalue("server").postgres_url
    else:
        with Postgres(timezone="UTC", datestyle="ISO, MDY") as postgres:
            yield postgres.url()


@pytest.fixture
def client(url):
    """libpq logs in, and the test takes its socket over."""
    with psycopg.connect(url, autocommit=True, sslmode="disable", client_encoding="UTF8") as connection:
        with Client(socket.socket(fileno=os.dup(connection.fileno()))) as taken:
            yield taken
        connection.close()


@pytest.fixture
def table(client):
    assert client.sql("create table t (id int primary key, note text)") == ["C CREATE TABLE", "Z I"]
    yield
    assert client.sql("drop table t") == ["C DROP TABLE", "Z I"]


def play(client, script):
    """Each line is a simple query, an arrow, and the replies."""
    for line in script.strip().splitlines():
        sql, _, replies = line.strip().rpartition("->")
        assert " | ".join(client.sql(sql)) == replies.strip(), (sql, client.error)


def test_a_query_is_split_only_at_its_own_semicolons(client):
    script = r"""
        select 1 as a; select 2 as b;                 -> T a | D 1 | C SELECT 1 | T b | D 2 | C SELECT 1 | Z I
        select ';''' as ";"";"                        -> T ;"; | D ;' | C SELECT 1 | Z I
        select E'\';' as a;;                          -> T a | D '; | C SELECT 1 | Z I
        select '\' as a; select $x$;$$;$x$ as b       -> T a | D \ | C SELECT 1 | T b | D ;$$; | C SELECT 1 | Z I
        /* ; /* ; */ ; */ select 1 as a -- ; select 2 -> T a | D 1 | C SELECT 1 | Z I
                                                      -> I | Z I
        ; /* */ ; -- ping                             -> I | Z I
        select 1; select ';                           -> E 42601 | Z I
        select 1; select 'a                           -> E 42601 | Z I
        select 1; /* ;                                -> E 42601 | Z I
        select $1                                     -> E 42P02 | Z I
        select 1 as a; select * from nowhere; select 2 -> T a | D 1 | C SELECT 1 | E 42P01 | Z I
    """
    play(client, script)


def test_settings_are_set_shown_reset_and_reported(client):
    script = r"""
        set time zone 'asia/tokyo'              -> C SET | S TimeZone=Asia/Tokyo | Z I
        show time zone                          -> T TimeZone | D Asia/Tokyo | C SHOW | Z I
        reset timezone                          -> C RESET | S TimeZone=UTC | Z I
        set timezone to 'Mars/Olympus'          -> E 22023 | Z I
        SET SESSION statement_timeout = 60000   -> C SET | Z I
        show Statement_Timeout                  -> T statement_timeout | D 1min | C SHOW | Z I
        set statement_timeout = '1.5s'; show statement_timeout -> C SET | T statement_timeout | D 1500ms | C SHOW | Z I
        set statement_timeout = -1              -> E 22023 | Z I
        set search_path = "$user", 'a B', C     -> C SET | Z I
        show search_path                        -> T search_path | D "$user", "a B", c | C SHOW | Z I
        set application_name = E'a\x62'         -> C SET | S application_name=ab | Z I
        set datestyle = iso, dmy                -> C SET | S DateStyle=ISO, DMY | Z I
        set datestyle to default                -> C SET | S DateStyle=ISO, MDY | Z I
        set names 'utf-8'                       -> C SET | Z I
        set app.tenant = 7; show app.tenant     -> C SET | T app.tenant | D 7 | C SHOW | Z I
        set jit = maybe                         -> E 22023 | Z I
        set nonsense = 1                        -> E 42704 | Z I
        show nonsense                           -> E 42704 | Z I
        set server_version = '9'                -> E 55P02 | Z I
        set jit off                             -> E 42601 | Z I
        show transaction isolation level        -> T transaction_isolation | D read committed | C SHOW | Z I
        reset all                               -> C RESET | S application_name= | Z I
        set session authorization default; reset role; unlisten * -> C SET | C RESET | C UNLISTEN | Z I
    """
    play(client, script)


def test_settings_follow_the_fate_of_their_transaction(client):
    script = """
        set a.x = 1                                   -> C SET | Z I
        set a.x = 2; show nonsense                    -> C SET | E 42704 | Z I
        begin; set a.x = 3; rollback; show a.x        -> C BEGIN | C SET | C ROLLBACK | T a.x | D 1 | C SHOW | Z I
        begin; set a.x = 4; set local a.x = 5         -> C BEGIN | C SET | C SET | Z T
        savepoint s; set a.x = 6; rollback to s       -> C SAVEPOINT | C SET | C ROLLBACK | Z T
        show a.x; commit                              -> T a.x | D 5 | C SHOW | C COMMIT | Z I
        set local a.x = 7                             -> N 25P01 | C SET | Z I
        show a.x                                      -> T a.x | D 4 | C SHOW | Z I
        set client_min_messages = error; commit       -> C SET | C COMMIT | Z I
    """
    play(client, script)


def test_a_block_fails_until_it_is_rolled_back(client):
    script = """
        commit                               -> N 25P01 | C COMMIT | Z I
        savepoint s                          -> E 25P01 | Z I
        start transaction; begin             -> C START TRANSACTION | N 25001 | C BEGIN | Z T
        savepoint s; savepoint t; release s  -> C SAVEPOINT | C SAVEPOINT | C RELEASE | Z T
        savepoint u; rollback to t           -> C SAVEPOINT | E 3B001 | Z E
        select 1                             -> E 25P02 | Z E
        ;                                    -> I | Z E
        rollback to savepoint u              -> C ROLLBACK | Z T
        discard all                          -> E 25001 | Z E
        commit and chain                     -> C ROLLBACK | Z T
        end                                  -> C COMMIT | Z I
        discard all                          -> C DISCARD ALL | Z I
    """
    play(client, script)


@pytest.mark.usefixtures("table")
def test_writes_are_tagged_with_their_counts(client):
    script = """
        insert into t values (1, 'a'), (2, 'b')       -> C INSERT 0 2 | Z I
        update t set note = 'c' where id = 1          -> C UPDATE 1 | Z I
        delete from t where id = 2 returning note     -> T note | D b | C DELETE 1 | Z I
        create table u as select * from t             -> C SELECT 1 | Z I
        truncate u; drop table u                      -> C TRUNCATE TABLE | C DROP TABLE | Z I
        drop table if exists u                        -> N 00000 | C DROP TABLE | Z I
        begin; delete from t where id = 9; rollback   -> C BEGIN | C DELETE 0 | C ROLLBACK | Z I
    """
    play(client, script)


@pytest.mark.usefixtures("table")
def test_a_read_only_transaction_cannot_write(client):
    script = """
        begin read only; insert into t values (1, 'a')  -> C BEGIN | E 25006 | Z E
        rollback; begin read only; copy t from stdin    -> C ROLLBACK | C BEGIN | E 25006 | Z E
        rollback; begin read only; select id from t     -> C ROLLBACK | C BEGIN | T id | C SELECT 0 | Z T
        set transaction read write                      -> E 25001 | Z E
        rollback                                        -> C ROLLBACK | Z I
        set session characteristics as transaction read only -> C SET | S default_transaction_read_only=on | Z I
        with old as (select 1 as id) delete from t where id in (select id from old) -> E 25006 | Z I
        drop table t                                    -> E 25006 | Z I
        begin read write; delete from t; commit         -> C BEGIN | C DELETE 0 | C COMMIT | Z I
        reset all                                       -> C RESET | S default_transaction_read_only=off | Z I
    """
    play(client, script)


def test_a_cursor_moves_forward_and_ends_with_its_transaction_unless_it_is_held(client):
    script = f"""
        declare c cursor for {THREE}                  -> E 25P01 | Z I
        begin; declare c no scroll cursor for {THREE} -> C BEGIN | C DECLARE CURSOR | Z T
        fetch c; move forward 1 in c                  -> T n | D 1 | C FETCH 1 | C MOVE 1 | Z T
        fetch 5 from c; fetch all c                   -> T n | D 3 | C FETCH 1 | T n | C FETCH 0 | Z T
        declare h binary cursor with hold for {THREE}; commit -> C DECLARE CURSOR | C COMMIT | Z I
        fetch c                                       -> E 34000 | Z I
        fetch next from h                             -> T n* | D 0x00000001 | C FETCH 1 | Z I
        declare h cursor with hold for select 1       -> E 42P03 | Z I
        close h; close h                              -> C CLOSE CURSOR | E 34000 | Z I
        begin; declare h cursor with hold for select 1; rollback -> C BEGIN | C DECLARE CURSOR | C ROLLBACK | Z I
        fetch h                                       -> E 34000 | Z I
        close all                                     -> C CLOSE CURSOR ALL | Z I
    """
    play(client, script)


def test_a_statement_is_prepared_and_executed_in_sql(client):
    script = """
        prepare p (int, text) as select $1 + 1 as a, $2 as b -> C PREPARE | Z I
        execute p(2 * 3, 'x,)''')                            -> T a,b | D 7,x,)' | C SELECT 1 | Z I
        execute p('4', null)                                 -> T a,b | D 5,NULL | C SELECT 1 | Z I
        execute p(1)                                         -> E 42601 | Z I
        prepare p as select 1                                -> E 42P05 | Z I
        deallocate prepare p; execute p                      -> C DEALLOCATE | E 26000 | Z I
        deallocate all                                       -> C DEALLOCATE ALL | Z I
    """
    play(client, script)


def test_a_statement_is_described_and_each_column_has_its_own_format(client):
    sql = "select $1::int as a, $2::int as b"
    assert client.ask(parse(sql, "s"), describe("S", "s"), FLUSH, until="T") == ["1", "t 23,23", "T a,b"]
    bound = bind(b"7", b"\0\0\0\x08", name="s", formats=[0, 1], results=[1, 0])
    assert client.ask(bound, describe("P"), execute(), SYNC) == ["2", "T a*,b", "D 0x00000007,8", "C SELECT 1", "Z I"]
    assert client.ask(close("S", "s"), close("P", "none"), bound, SYNC) == ["3", "3", "E 26000", "Z I"]


def test_an_empty_statement_and_a_command_have_no_columns(client):
    replies = client.ask(parse("-- ping"), describe("S"), bind(), describe("P"), execute(), SYNC)
    assert replies == ["1", "t", "n", "2", "n", "I", "Z I"]
    replies = client.ask(parse("begin"), bind(), describe("P"), execute(), run("commit"), SYNC)
    assert replies == ["1", "2", "n", "C BEGIN", "1", "2", "C COMMIT", "Z I"]


def test_a_portal_is_suspended_at_its_row_limit_and_ends_with_its_transaction(client):
    replies = client.ask(parse(THREE), bind(), execute(rows=2), execute(rows=1), execute(rows=1), SYNC)
    assert replies == ["1", "2", "D 1", "D 2", "s", "D 3", "s", "C SELECT 0", "Z I"]
    assert client.ask(bind(portal="p"), execute("p", 1), SYNC) == ["2", "D 1", "s", "Z I"]
    assert client.ask(execute("p"), SYNC) == ["E 34000", "Z I"]

    client.sql("begin")
    client.ask(parse(THREE), bind(portal="p"), bind(portal="q"), execute("p", 1), SYNC)
    assert client.ask(execute("q", 1), execute("p"), SYNC) == ["D 1", "s", "D 2", "D 3", "C SELECT 2", "Z T"]
    replies = client.ask(parse("fetch 2 from q"), bind(), execute(rows=1), execute(), SYNC)
    assert replies[:5] == ["1", "2", "D 2", "s", "D 3"]
    assert client.ask(bind(portal="q"), SYNC) == ["E 42P03", "Z E"]


@pytest.mark.parametrize(
    ("wrong", "sqlstate"),
    [
        (parse("select 1; select 2"), "42601"),
        (parse("select 1", "s") + parse("select 2", "s"), "42P05"),
        (parse("select $1::int") + bind(), "08P01"),
        (parse("select $1::int") + bind(b"x"), "22P02"),
        (parse("select $1::int") + bind(b"1", formats=[0, 0]), "08P01"),
        (parse("select $1::int") + bind(b"1", formats=[2]), "22023"),
        (parse("select 1") + bind(results=[0, 0]), "08P01"),
        (run("reset all") + execute(), "55000"),
        (describe("X"), "08P01"),
        (describe("P", "none"), "34000"),
        (message("P", b"no end"), "08P01"),
        (message("E", text("") + b"\0\0\0\0 and more"), "08P01"),
        (message("P", b"\0select '\xff'\0\0\0"), "22021"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_after_an_error_all_is_dropped_up_to_the_next_sync(client, wrong, sqlstate):
    assert client.ask(wrong, run("select 1"), query("select 2"), SYNC)[-2:] == [f"E {sqlstate}", "Z I"]
    assert client.ask(run("select 3"), SYNC) == ["1", "2", "D 3", "C SELECT 1", "Z I"]


def test_an_error_is_sent_without_waiting_for_a_sync(client):
    assert client.ask(parse("select * from nowhere"), describe("S"), FLUSH, until="E") == ["E 42P01"]
    assert client.ask(SYNC) == ["Z I"]


def test_a_message_of_no_known_kind_ends_the_session(client):
    assert client.ask(message("?")) == ["E 08P01"]
    assert client.error["S"] == "FATAL"


@pytest.mark.usefixtures("table")
def test_rows_are_copied_in_and_out_by_both_protocols(client):
    assert client.ask(query("copy t from stdin"), until="G") == ["G"]
    assert client.ask(message("d", b"1\ta"), message("d", b"b\n2\t\\N\n"), COPY_DONE) == ["C COPY 2", "Z I"]

    sql = "COPY t (note, id) FROM STDIN WITH DELIMITER AS ';' CSV HEADER"
    assert client.ask(run(sql), SYNC, until="G") == ["1", "2", "G"]
    assert client.ask(message("d", b'note;id\n"x;y";3\n'), FLUSH, COPY_DONE, SYNC) == ["C COPY 1", "Z I"]

    sql = "copy (select id, note from t order by id) to stdout (format csv, null 'none', force_quote (note))"
    rows = ["H", 'd 1,"ab"\n', "d 2,none\n", 'd 3,"x;y"\n', "c", "C COPY 3", "Z I"]
    assert client.sql(sql) == rows
    assert client.ask(run(sql), SYNC) == ["1", "2", *rows]
    assert sorted(client.sql("copy t (id) to stdout")[1:4]) == ["d 1\n", "d 2\n", "d 3\n"]


@pytest.mark.usefixtures("table")
def test_a_copy_that_fails_keeps_nothing(client):
    row = message("d", b"1\ta\n")
    client.ask(query("copy t from stdin"), until="G")
    assert client.ask(row, message("f", text("never mind"))) == ["E 57014", "Z I"]
    assert "never mind" in client.error["M"]

    client.ask(run("copy t from stdin"), SYNC, until="G")
    assert client.ask(row, message("d", b"two\tb\n"), row, COPY_DONE, SYNC) == ["E 22P02", "Z I"]

    client.send(row, COPY_DONE)
    script = """
        select count(*) as n from t                  -> T n | D 0 | C SELECT 1 | Z I
        copy nowhere from stdin                      -> E 42P01 | Z I
        copy t from stdin (format csv, format text)  -> E 42601 | Z I
        copy t to stdout (colour 'red')              -> E 42601 | Z I
    """
    play(client, script)


def test_a_rollback_to_a_savepoint_closes_the_cursors_that_were_declared_since(client):
    script = f"""
        begin; declare a cursor for {THREE}; savepoint s -> C BEGIN | C DECLARE CURSOR | C SAVEPOINT | Z T
        declare b cursor with hold for {THREE}; move a   -> C DECLARE CURSOR | C MOVE 1 | Z T
        rollback to s; fetch a                           -> C ROLLBACK | T n | D 2 | C FETCH 1 | Z T
        fetch b                                          -> E 34000 | Z E
        rollback                                         -> C ROLLBACK | Z I
    """
    play(client, script)


@pytest.mark.parametrize(
    ("zone", "name", "noon"),
    [
        ("'GMT-05:30'", "GMT-05:30", "17:30:00+05:30"),
        ("5.5", "<+05:30>-05:30", "17:30:00+05:30"),
        ("'+05:30'", "+05:30", "06:30:00-05:30"),
        ("interval '-00:30' hour to minute", "<-00:30>+00:30", "11:30:00-00:30"),
    ],
)
def test_a_time_zone_may_be_an_offset_with_minutes(client, table, zone, name, noon):
    moment = "timestamptz '2024-01-01 12:00Z'"
    assert client.sql(f"set time zone {zone}") == ["C SET", f"S TimeZone={name}", "Z I"]
    shown = client.sql(f"select {moment}, {moment}::timestamp, timestamptz '2024-01-01 {noon[:8]}' = {moment}")
    assert shown[1] == f"D 2024-01-01 {noon},2024-01-01 {noon[:8]},t", client.error
    assert client.sql(f"insert into t select 1, {moment} returning note")[1] == f"D 2024-01-01 {noon}", client.error
    client.sql(f"create table zoned as select {moment} as z, {moment}::timestamp as t, {moment}::date as d")
    assert client.sql(f"insert into zoned select z, z, z from zoned where z = {moment}")[0] == "C INSERT 0 1"
    rows = client.sql("update zoned set z = t, t = z returning *; drop table zoned")
    assert rows[1:3] == [f"D 2024-01-01 {noon},2024-01-01 {noon[:8]},2024-01-01"] * 2, client.error
