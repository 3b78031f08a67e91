"""Connecting: versions, options, tokens and TLS, and what a reload and a stop do to sessions."""

import socket
import struct

import psycopg
import pytest

from rtd.errors import InvalidInputError, UnavailableError
from rtd.server import load_config
from rtd.server.daemon import announce
from tests.pgwire.raw import ENDLESS, GSS_REQUEST, SSL_REQUEST, Client, query, startup
from tests.server.samples import TOKENS
from tests.server.test_tls import issue_certificate
from tests.support.daemon import Daemon, eventually, running_server
from tests.support.http import Http


def test_the_protocol_is_off_unless_it_is_configured(tmp_path):
    with running_server(tmp_path) as server:
        assert server.postgres_url is None


def test_listening_beyond_loopback_takes_tokens_or_consent():
    flags = {"postgres_listen": "0.0.0.0:5432"}
    with pytest.raises(InvalidInputError, match=r"--postgres-listen: anyone who can reach 0\.0\.0\.0:5432"):
        load_config(None, flags)
    assert load_config(None, flags | {"allow_open": True}).postgres_listen.port == 5432
    assert load_config(None, flags | {"tokens_file": "tokens"}).postgres_listen.port == 5432


@pytest.mark.parametrize(
    ("flags", "warning"),
    [
        ({"allow_open": True}, "anyone who can reach postgresql://0.0.0.0:5432 can read and drop"),
        ({"tokens_file": "tokens"}, "there is no TLS"),
    ],
)
def test_listening_beyond_loopback_without_tokens_or_tls_is_warned_of(caplog, flags, warning):
    config = load_config(None, flags | {"postgres_listen": "0.0.0.0:5432"})
    announce(config, "http://127.0.0.1:8470", "postgresql://0.0.0.0:5432")
    assert warning in caplog.text


def test_a_port_that_is_taken_stops_the_daemon_before_it_touches_anything(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        with (
            pytest.raises(UnavailableError, match="--postgres-listen"),
            running_server(tmp_path, postgres_listen=address),
        ):
            pass
    assert not list(tmp_path.iterdir())


def test_without_a_certificate_each_kind_of_encryption_is_declined_once(server):
    with Client.reach(server.postgres_url) as client:
        for request in (GSS_REQUEST, SSL_REQUEST):
            client.send(request)
            assert client.socket.recv(1) == b"N"
        assert client.ask(SSL_REQUEST) == ["E 08P01"]


def test_a_later_version_and_its_options_are_negotiated_down(server):
    with Client.reach(server.postgres_url) as client:
        replies = client.ask(startup((3, 2), **{"_pq_.new": "1"}))
    assert replies[:2] == ["v 0003000000000001" + b"_pq_.new\0".hex(), "R 00000000"]
    assert {"S integer_datetimes=on", "S standard_conforming_strings=on", "S client_encoding=UTF8"} <= set(replies)
    assert replies[-2:] == ["K", "Z I"]


def test_settings_at_startup_are_what_a_reset_goes_back_to(server):
    options = r"-c search_path=a,\ b --statement-timeout=5s -cTimeZone=Asia/Tokyo"
    with Client.log_in(server.postgres_url, options=options, application_name="tool") as client:
        replies = client.sql("set timezone = 'UTC'; reset all; show all")
    wanted = {"D search_path,a, b,", "D statement_timeout,5s,", "D TimeZone,Asia/Tokyo,", "D application_name,tool,"}
    assert wanted <= set(replies)


@pytest.mark.parametrize(
    ("packet", "sqlstate"),
    [
        (startup((2, 0)), "0A000"),
        (startup(user=""), "28000"),
        (startup(replication="database"), "0A000"),
        (startup(client_encoding="WIN1252"), "0A000"),
        (startup(nonsense="1"), "42704"),
        (startup(options="-x"), "42601"),
        (struct.pack("!i", 10_001), "08P01"),
        (b"POST / HTTP/1.1\r\n\r\n", "08P01"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_wrong_startup_is_refused(server, packet, sqlstate):
    with Client.reach(server.postgres_url) as client:
        assert client.ask(packet) == [f"E {sqlstate}"]
        assert client.error["S"] == "FATAL"


@pytest.fixture(scope="module")
def guarded(tmp_path_factory):
    """A daemon with tokens and TLS."""
    folder = tmp_path_factory.mktemp("guarded")
    write_tokens(folder, *(f"{scope} {token}" for scope, token in TOKENS.items()))
    settings = {"tokens_file": "tokens", "tls_cert": "cert.pem", "tls_key": "key.pem", "log_level": "debug"}
    with Daemon(folder, postgres=True, tls=issue_certificate(folder), **settings) as daemon:
        yield daemon


def write_tokens(folder, *lines):
    (folder / "tokens").write_text("\n".join(lines))
    (folder / "tokens").chmod(0o600)


def connect(daemon, token, sslmode="verify-full"):
    options = {"sslmode": sslmode, "sslrootcert": daemon.folder / "cert.pem", "autocommit": True}
    return psycopg.connect(daemon.postgres_url, password=token, **options)


def reload(daemon):
    before = daemon.log.count(": reloaded")
    daemon.reload()
    eventually(lambda: daemon.log.count(": reloaded") > before)


def test_the_password_is_a_token_which_is_never_logged(guarded):
    with pytest.raises(psycopg.OperationalError, match="password authentication failed"):
        connect(guarded, "stranger-0123456789abcdef")
    with connect(guarded, TOKENS["read"]) as reader, pytest.raises(psycopg.errors.InsufficientPrivilege):
        reader.execute("create table t (id int)")
    assert "listening on postgresql://127.0.0.1:" in guarded.log
    assert "0123456789abcdef" not in guarded.log


def test_with_a_certificate_nothing_is_taken_in_the_clear(guarded):
    with pytest.raises(psycopg.OperationalError, match="only encrypted connections"):
        connect(guarded, TOKENS["read"], sslmode="disable")
    with Client.reach(guarded.postgres_url) as client:
        assert client.ask(SSL_REQUEST, startup()) == ["E 08P01"]
    with Client.reach(guarded.postgres_url) as client:
        client.send(SSL_REQUEST)
        assert client.socket.recv(1) == b"S"
        client.send(startup())
        while client.socket.recv(1000):
            pass
    assert "Traceback" not in guarded.log


def test_large_messages_pass_through_tls_both_ways(guarded):
    value = "0123456789" * 300_000
    with connect(guarded, TOKENS["read"]) as reader:
        assert reader.execute("select %s::text from generate_series(1, 3)", [value]).fetchall() == [(value,)] * 3


def test_sessions_and_statements_are_counted_in_the_metrics(guarded):
    with connect(guarded, TOKENS["read"]) as reader:
        reader.execute("show jit")
        metrics = Http(guarded.url, tls=guarded.http.tls, token=TOKENS["read"]).get("/metrics").body.decode()
    values = dict(line.rsplit(" ", 1) for line in metrics.splitlines() if line.startswith("rtd_postgres"))
    assert float(values["rtd_postgres_sessions"]) >= 1
    assert float(values['rtd_postgres_statements_total{outcome="ok"}']) >= 1


def test_a_reload_renews_the_certificate_and_reaches_open_sessions(guarded):
    gone, narrowed = "leaving-0123456789abcdef", "narrowed-0123456789abcdef"
    usual = [f"{scope} {token}" for scope, token in TOKENS.items()]
    write_tokens(guarded.folder, *usual, f"read {gone}", f"admin {narrowed}")
    reload(guarded)
    with connect(guarded, gone) as first, connect(guarded, narrowed) as second:
        second.execute("create table secrets as select 1 as id")
        second.execute("declare c cursor with hold for select id from secrets")
        second.execute("prepare reading as select id from secrets; prepare writing as delete from secrets")
        write_tokens(guarded.folder, *usual, f"read {narrowed} shop.*")
        guarded.http.tls = issue_certificate(guarded.folder)
        reload(guarded)
        with pytest.raises(psycopg.OperationalError, match="revoked"):
            first.execute("select 1")
        with pytest.raises(psycopg.errors.InsufficientPrivilege):
            second.execute("fetch c")
        for sql in ("select id from secrets", "execute reading", "execute writing"):
            with pytest.raises(psycopg.errors.UndefinedTable):
                second.execute(sql)
    connect(guarded, narrowed).close()


def test_a_stop_ends_idle_busy_and_starting_sessions_and_says_why(tmp_path):
    with running_server(tmp_path, postgres=True) as server:
        starting = Client.reach(server.postgres_url)
        idle = Client.log_in(server.postgres_url)
        busy = Client.log_in(server.postgres_url)
        busy.ask(query(f"select repeat('x', 100000); {ENDLESS}"), until="D")
    for client in (starting, idle, busy):
        with client:
            assert client.ask()[-1] == "E 57P01"
