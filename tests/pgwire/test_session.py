"""Cancelling, timeouts, limits, and what rtd refuses although PostgreSQL would not."""

import select
import struct

import pytest

from rtd.pgwire import dialect
from tests.pgwire.raw import (
    COPY_DONE,
    ENDLESS,
    SYNC,
    Client,
    bind,
    close,
    execute,
    limited,
    message,
    parse,
    query,
    run,
    startup,
)
from tests.support.daemon import eventually

MANY = "select n, repeat('x', 200) as filler from generate_series(1, 5000000) s(n)"


@pytest.fixture
def client(server):
    with Client.log_in(server.postgres_url) as client:
        yield client


def cancel_until_answered(client):
    """A cancel that overtakes its statement is lost, as in PostgreSQL."""
    while not select.select([client.socket], [], [], 0.05)[0]:
        client.cancel()
    return client.ask()


@pytest.mark.parametrize("messages", [query(ENDLESS), run(ENDLESS) + SYNC], ids=["simple", "extended"])
def test_a_cancel_stops_the_query_and_not_the_session(client, messages):
    client.send(messages)
    assert cancel_until_answered(client)[-2:] == ["E 57014", "Z I"]
    assert client.error["M"] == "canceling statement due to user request"
    client.cancel()
    assert client.sql("select 1")[-2] == "C SELECT 1"


def test_a_cancel_needs_the_secret_and_a_timeout_needs_none(client):
    client.sql("set statement_timeout = 300")
    client.send(query(ENDLESS))
    while not select.select([client.socket], [], [], 0.05)[0]:
        client.cancel(client.key[:4] + bytes(byte ^ 1 for byte in client.key[4:]))
    assert client.ask()[-2:] == ["E 57014", "Z I"]
    assert client.error["M"] == "canceling statement due to statement timeout"


def test_a_cursor_whose_fetch_was_cancelled_does_not_go_on_past_lost_rows(client):
    client.sql(f"declare c cursor with hold for {MANY}")
    client.ask(query("fetch all c"), until="D")
    client.cancel()
    assert client.ask()[-2:] == ["E 57014", "Z I"]
    assert client.sql("fetch c")[-2:] == ["E 55000", "Z I"]


def test_a_cancelled_copy_keeps_nothing(client):
    client.sql("create table cancelled (id int)")
    client.ask(query("copy cancelled from stdin"), until="G")
    client.send(message("d", b"1\n"))
    assert cancel_until_answered(client) == ["E 57014", "Z I"]
    assert client.ask(COPY_DONE, query("select count(*) from cancelled"))[1] == "D 0"


def test_a_write_that_times_out_is_never_said_to_have_failed_if_it_was_kept(client):
    client.sql("create table raced (id int primary key)")
    failed = set()
    for key in range(1, 16):
        client.ask(parse(f"insert into raced values ({key})", f"s{key}"), SYNC)
        client.sql(f"set statement_timeout = {key}")
        outcome = client.ask(bind(name=f"s{key}"), execute(), SYNC)[1]
        assert outcome in ("C INSERT 0 1", "E 57014", "E 40003")
        failed |= {f"D {key}"} if outcome == "E 57014" else set()
        client.sql("reset all")
    assert not failed & set(client.sql("select id from raced"))


def test_a_query_whose_client_has_gone_is_cancelled(server):
    with limited(server) as (url, host):
        with Client.log_in(url) as client:
            client.ask(query(f"select repeat('x', 100000); {ENDLESS}"), until="D")
        eventually(lambda: host.counters.sessions == 0)


def test_a_client_that_stops_reading_is_dropped(server, caplog):
    with limited(server, client_timeout_s=0.3) as (url, host), Client.log_in(url) as client:
        client.send(query(MANY))
        eventually(lambda: host.counters.sessions == 0)
    assert "had not read for 0.3 s" in caplog.text
    assert server.engine.budget.results.used == 0


def test_a_client_that_stalls_in_its_startup_or_in_a_message_is_dropped(server):
    with limited(server, client_timeout_s=0.2) as (url, _):
        with Client.reach(url) as client:
            assert client.ask(startup()[:-1]) in (["E 57014"], ["E 08P01"])
        with Client.log_in(url) as client:
            assert client.ask(b"Q" + struct.pack("!i", 1 << 20) + b"select") == ["E 08P01"]
        eventually(lambda: server.engine.budget.requests.used == 0)


def test_an_idle_session_ends(server, client):
    assert client.sql("begin; set idle_in_transaction_session_timeout = 1")[-1] == "Z T"
    assert client.ask() == ["E 25P03"]
    with limited(server, idle_s=0.05) as (url, _), Client.log_in(url) as other:
        assert other.ask() == ["E 57P05"]


def test_an_idle_session_loses_its_unfinished_queries_and_is_told_so(server):
    queries = server.engine.budget.queries
    with limited(server, suspended_s=0.2) as (url, _), Client.log_in(url) as client:
        assert client.sql(f"declare c cursor with hold for {MANY}; move c")[-2] == "C MOVE 1"
        held = queries.used
        eventually(lambda: queries.used < held)
        assert client.sql("fetch c")[-2:] == ["E 55000", "Z I"]


def test_a_busy_session_loses_a_cursor_that_it_has_forgotten(server):
    with limited(server, suspended_s=0.5) as (url, _), Client.log_in(url) as client:
        assert client.sql(f"declare c cursor with hold for {MANY}") == ["C DECLARE CURSOR", "Z I"]
        eventually(lambda: client.sql("show jit") and server.engine.budget.queries.used == 0)
        assert client.sql("fetch c")[-2:] == ["E 55000", "Z I"]


def test_a_full_server_refuses_sessions_but_takes_cancels(server):
    with limited(server, sessions=1) as (url, host), Client.log_in(url) as client:
        with Client.reach(url) as other:
            assert other.ask(startup()) == ["E 53300"]
        client.send(query(ENDLESS))
        assert cancel_until_answered(client)[-2] == "E 57014"
        client.sql("select 1; show nonsense")
        assert host.counters.connections == {"accepted": 1, "refused": 1}
        assert host.counters.statements == {"ok": 1, "failed": 1, "cancelled": 1}


def test_connections_that_do_not_log_in_are_bounded(server):
    with limited(server, startups=1) as (url, _), Client.reach(url), Client.reach(url) as second:
        assert second.ask() == ["E 53300"]


def test_a_message_past_the_limit_is_refused_at_its_header_and_the_session_goes_on(server, client):
    size = server.engine.budget.request_bytes_max // 2 + 1
    assert client.ask(b"Q" + struct.pack("!i", size + 4)) == ["E 54000", "Z I"]
    assert client.ask(bytes(size), query("show jit"))[1] == "D off"


def test_large_messages_and_statements_count_against_the_budget(server):
    requests = server.engine.budget.requests
    large = parse(f"unlisten * -- {'x' * (1 << 20)}", "s")
    with Client.log_in(server.postgres_url) as client:
        client.send(large[:-1])
        eventually(lambda: requests.used >= 2 << 20)
        client.ask(large[-1:], SYNC)
        assert 1 << 19 < requests.used < 1 << 20
    eventually(lambda: requests.used == 0)


def test_a_session_keeps_only_so_much(server):
    limits = {"statements": 2, "portals": 3, "named_bytes": 1000, "savepoints": 1, "custom_settings": 1}
    with limited(server, unfinished_queries=1, **limits) as (url, _), Client.log_in(url) as client:
        statements = [parse("show all", name) for name in ("", "a", "b", "c")]
        assert client.ask(*statements, SYNC) == ["1", "1", "1", "E 54000", "Z I"]
        assert client.ask(close("S", "b"), parse("show all --" + "-" * 1000, "b"), SYNC) == ["3", "E 54000", "Z I"]
        assert client.ask(*(bind(portal=name) for name in "pqrs"), SYNC) == ["2", "2", "2", "E 54000", "Z I"]
        suspended = [bind(portal=name) + execute(name, 1) for name in "pq"]
        assert client.ask(*suspended, SYNC)[-2:] == ["E 54000", "Z I"]
        assert client.sql("set a.x = 1; set a.y = 1") == ["C SET", "E 54000", "Z I"]
        assert client.sql(f"set a.x = '{'x' * 5000}'") == ["E 54000", "Z I"]
        assert client.sql("begin; savepoint a; savepoint b")[-2:] == ["E 54000", "Z E"]


@pytest.mark.parametrize(
    ("sql", "sqlstate"),
    [
        ("set datestyle = 'German'", "0A000"),
        ("set client_encoding = 'LATIN1'", "0A000"),
        ("set intervalstyle = iso_8601", "0A000"),
        ("set bytea_output = escape", "0A000"),
        ("set standard_conforming_strings = off", "0A000"),
        ("set role somebody", "0A000"),
        ("set time zone 5.123", "22023"),
        ("set time zone 'GMT+25:30'", "22023"),
        ("listen news", "0A000"),
        ("declare c scroll cursor with hold for select 1", "0A000"),
        ("fetch backward 1 from c", "55000"),
        ("copy t from 'rows.csv'", "42501"),
        ("copy (select 1) to program 'true'", "42501"),
        ("copy t from stdin where id > 1", "0A000"),
    ],
)
def test_what_would_not_be_honoured_is_refused(client, sql, sqlstate):
    assert client.sql(sql) == [f"E {sqlstate}", "Z I"]


@pytest.mark.parametrize("zone", ["'Asia/Tokyo'", "9", "interval '+09:00' hour to minute", "'UTC-9'", "'GMT-09:00'"])
def test_the_time_zone_is_honoured_however_it_is_spelled(client, zone):
    replies = client.sql(f"set time zone {zone}; select timestamptz '2024-01-01 00:00:00+00'")
    assert "D 2024-01-01 09:00:00+09" in replies


def test_the_search_path_finds_tables(client):
    client.sql("create table shop.near as select 'shop' as place; create table near as select 'default' as place")
    for path, place in [("shop, public", "shop"), ('"$user", shop', "default"), ("public", "default")]:
        assert f"D {place}" in client.sql(f"set search_path = {path}; select place from near")
    assert client.sql("set search_path = ''; select place from near")[-2] == "E 42P01"


def test_an_unexpected_exception_is_logged_and_not_told(client, monkeypatch, caplog):
    monkeypatch.setattr(dialect, "prepare", lambda *_: {}["a private detail"])
    assert client.sql("select 1") == ["E XX000", "Z I"]
    assert "private" not in client.error["M"]
    assert "a private detail" in caplog.text
