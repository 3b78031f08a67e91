"""What large, slow, broken and vanished clients can hold, and what a failing scan sends."""

import gc
import gzip
import re
import select
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from http.client import IncompleteRead
from pathlib import Path

import pyarrow as pa
import pytest

from rtd.budget import Share
from rtd.codecs.media import ARROW, CSV
from rtd.server import body_memory
from rtd.units import KIB, MIB
from tests.server.samples import ORDERS, ROWS, arrow_bytes, metric, wide_rows, write_arrow
from tests.support.daemon import eventually, running_server
from tests.support.http import read_reply

LIMIT = 8 * MIB


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with running_server(tmp_path_factory.mktemp("server"), memory="64MiB", client_timeout="1s") as running:
        yield running


@pytest.fixture
def large(http, orders):
    """A table that is more than socket buffers hold."""
    for part in range(6):
        write_arrow(http, orders, wide_rows(part * 5000, 5000)).ok()
    return orders


def post_head(path, *headers):
    return "\r\n".join(
        [f"POST {path}/rows HTTP/1.1", "host: localhost", f"content-type: {CSV}", *headers, "", ""]
    ).encode()


def broken_off(http, route):
    return metric(http, "rtd_http_requests_total", route=route, status="499") or 0


def test_a_declared_length_over_the_limit_is_refused_before_the_body_is_sent(http, orders):
    assert http.get(orders).ok()["request_bytes_max"] == LIMIT
    with http.connect() as connection:
        connection.sendall(post_head(orders, f"content-length: {LIMIT + 1}", "expect: 100-continue"))
        assert "8 MiB" in read_reply(connection).error(413)


@pytest.mark.parametrize("way", ["whole", "chunked", "gzip", "arrow-zstd"])
def test_a_body_over_the_limit_is_refused_however_it_is_sent(server, http, orders, way):
    rows = wide_rows(0, 12_000)
    plain = arrow_bytes(rows)
    body, headers = {
        "whole": (plain, {}),
        "chunked": ((plain[start : start + MIB] for start in range(0, len(plain), MIB)), {}),
        "gzip": (gzip.compress(plain, 1), {"content-encoding": "gzip"}),
        "arrow-zstd": (arrow_bytes(rows, compression="zstd"), {}),
    }[way]
    assert "8 MiB" in http.post(f"{orders}/rows", body=body, headers={"content-type": ARROW} | headers).error(413)
    assert http.get(orders).ok()["offset"] == 0
    assert server.engine.budget.requests.used == 0


def test_bodies_of_unknown_size_all_get_through_and_overdraw_one_at_a_time(server, http, orders, monkeypatch):
    share, peak, adjust = server.engine.budget.requests, [0], Share.adjust

    def watch(self, change):
        adjust(self, change)
        peak[0] = max(peak[0], share.used)

    def write(number):
        body, headers = arrow_bytes(wide_rows(number * 4000, 4000)), {"content-type": ARROW}
        if number % 2:
            body, headers = gzip.compress(body, 1), headers | {"content-encoding": "gzip"}
        return http.post(f"{orders}/rows", body=iter([body]), headers=headers).ok()["rows"]

    monkeypatch.setattr(Share, "adjust", watch)
    with ThreadPoolExecutor(16) as pool:
        assert list(pool.map(write, range(16))) == [4000] * 16
    assert share.limit < peak[0] <= share.limit + 2 * LIMIT
    assert share.used == 0


@pytest.mark.parametrize("status", [400, 429])
def test_the_rows_of_a_refused_write_are_freed_without_the_garbage_collector(tmp_path, status):
    def large_tables():
        # `isinstance` would raise on a weak proxy whose object has gone, and any library may hold one.
        tables = [found for found in gc.get_objects() if issubclass(type(found), pa.Table | pa.RecordBatch)]
        return [table for table in tables if len(table) == 777]

    with running_server(tmp_path, write_wait="50ms") as server, ExitStack() as stack:
        server.http.put("/v1/tables/t", json=ORDERS).ok()
        server.http.post("/v1/tables/t/rows", json=ROWS).ok()
        body = arrow_bytes(pa.table({"id": [*range(776), None if status == 400 else 776], "note": ["x" * 100] * 777}))
        if status == 429:
            server.http.post("/v1/tables/t/commit").ok()
            buffers = server.engine.budget.buffers
            stack.callback(server.portal.call, server.portal.call(buffers.take, buffers.limit).release)
        gc.collect()
        gc.disable()
        stack.callback(gc.enable)
        server.http.post("/v1/tables/t/rows", body=body, headers={"content-type": ARROW}).error(status)
        eventually(lambda: not large_tables())


def test_a_write_that_waits_too_long_for_memory_is_told_to_retry(tmp_path):
    with running_server(tmp_path, write_wait="50ms") as server:
        server.http.put("/v1/tables/t", json={"columns": [{"name": "id", "type": "INT"}]}).ok()
        share = server.engine.budget.requests
        held = server.portal.call(share.take, share.limit)
        large = {"body": b"id\n1" + b" " * 3 * MIB, "headers": {"content-type": CSV}}
        refused = server.http.post("/v1/tables/t/rows", **large)
        assert "request bodies" in refused.error(429)
        assert refused.headers["retry-after"] == "1"
        assert metric(server.http, "rtd_memory_stalls_total", share="requests") == 1
        server.portal.call(held.release)
        assert server.http.post("/v1/tables/t/rows", **large).ok()["offset"] == 1


def test_small_bodies_go_past_a_full_share_within_an_allowance(tmp_path):
    with running_server(tmp_path, memory="64MiB", write_wait="50ms") as server, ExitStack() as connections:
        server.http.put("/v1/tables/t", json=ORDERS).ok()
        share = server.engine.budget.requests
        server.portal.call(share.take, share.limit)
        for _ in range(20):
            server.http.post("/v1/tables/t/rows", json=ROWS).ok()
            assert server.http.post("/v1/tables/t/lookup", json=[{"id": 1}]).rows == ROWS[:1]
        for _ in range(2):
            connections.enter_context(server.http.connect()).sendall(
                post_head("/v1/tables/t", f"content-length: {MIB}")
            )
        eventually(lambda: share.used == share.limit + 2 * MIB)
        with server.http.connect() as third:
            third.sendall(post_head("/v1/tables/t", f"content-length: {MIB}"))
            read_reply(third).error(429)


def test_a_slow_upload_holds_only_what_it_has_sent_and_keeps_nobody_waiting(tmp_path):
    with running_server(tmp_path, memory="64MiB") as server, server.http.connect() as slow:
        server.http.put("/v1/tables/t", json=ORDERS).ok()
        share = server.engine.budget.requests
        body = arrow_bytes(wide_rows(0, 8000))
        slow.sendall(post_head("/v1/tables/t", f"content-length: {len(body)}").replace(CSV.encode(), ARROW.encode()))
        slow.sendall(body[:MIB])
        eventually(lambda: share.used == MIB)
        server.http.post("/v1/tables/t/rows", json=ROWS).ok()
        write_arrow(server.http, "/v1/tables/t", wide_rows(0, 3000)).ok()
        assert share.stalls == 0
        slow.sendall(body[MIB:])
        assert read_reply(slow).ok()["rows"] == 8000


def test_a_body_that_trickles_in_is_dropped(server, http, orders, caplog):
    with http.connect() as connection:
        connection.sendall(post_head(orders, f"content-length: {MIB}") + b"id\n")
        eventually(lambda: server.engine.budget.requests.used == MIB)
        for _ in range(100):
            if select.select([connection], [], [], 0.15)[0]:
                break
            connection.sendall(b"1\n")
        else:
            pytest.fail("a steady trickle kept the request alive")
        assert "too slow" in read_reply(connection).error(408)
    assert f"dropped a client of {orders}/rows" in caplog.text
    assert server.engine.budget.requests.used == 0


def test_neither_a_long_steady_upload_nor_a_wait_for_memory_counts_as_slow(server, http, orders, monkeypatch):
    monkeypatch.setattr(body_memory, "_SMALL_BYTES_MAX", 0)
    share = server.engine.budget.requests
    held = server.portal.call(share.take, share.limit)
    with http.connect() as waiting, ThreadPoolExecutor(1) as pool:

        def slow_parts():
            yield b"id,note\n"
            for id in range(8):
                time.sleep(0.2)
                yield b"%d,%s\n" % (id, b"x" * 32 * KIB)

        first = pool.submit(http.post, f"{orders}/rows", body=slow_parts(), headers={"content-type": CSV})
        eventually(lambda: share.used > share.limit)
        waiting.sendall(post_head(orders, "transfer-encoding: chunked") + b"3\r\nid\n\r\n")
        assert first.result().ok()["rows"] == 8
        time.sleep(0.1)
        waiting.sendall(b"2\r\n9\n\r\n0\r\n\r\n")
        reply = read_reply(waiting)
    server.portal.call(held.release)
    assert reply.ok()["rows"] == 1


def test_a_body_that_is_cut_short_keeps_nothing(server, http, orders):
    with http.connect() as connection:
        connection.sendall(post_head(orders, "content-length: 100") + b"id\n1\n2\n")
        eventually(lambda: server.engine.budget.requests.used == 100)
    eventually(lambda: server.engine.budget.requests.used == 0)
    assert http.get(orders).ok()["offset"] == 0


def test_silent_connections_and_unfinished_heads_are_dropped(http):
    with http.connect() as silent, http.connect() as unfinished:
        unfinished.sendall(b"GET /healthz HTTP/1.1\r\nhost: loc")
        assert (silent.recv(1), unfinished.recv(1)) == (b"", b"")


def test_an_endless_header_and_plain_nonsense_get_the_error_form(http):
    for sent, status in (
        (b"GET / HTTP/1.1\r\nx: " + b"x" * 61 * KIB, 431),
        (b"GET /?where=a > 1 HTTP/1.1\r\n\r\n", 400),
    ):
        with http.connect() as connection:
            connection.sendall(sent)
            read_reply(connection).error(status)


def test_one_connection_serves_many_requests_and_errors(http, orders):
    with http.connect() as connection:
        for body, status in [(b"id\n1\n", 200), (b"id\nx\n", 400)] * 40:
            connection.sendall(post_head(orders, f"content-length: {len(body)}", "x-padding: " + "x" * KIB) + body)
            assert read_reply(connection).status == status


def test_of_a_repeated_header_the_last_counts(http, orders):
    head = post_head(orders, "content-length: 5").replace(b"host:", b"content-type: application/json\r\nhost:")
    with http.connect() as connection:
        connection.sendall(head + b"id\n1\n")
        assert read_reply(connection).ok()["rows"] == 1


def test_a_client_that_leaves_pipelined_scans_unread_leaves_nothing_in_the_log(tmp_path, caplog):
    with running_server(tmp_path) as server:
        server.http.put("/v1/tables/t", json=ORDERS).ok()
        write_arrow(server.http, "/v1/tables/t", wide_rows(0, 30_000)).ok()
        with server.http.connect() as connection:
            connection.sendall(b"GET /v1/tables/t/rows HTTP/1.1\r\n\r\n" * 2)
            eventually(lambda: server.engine.budget.results.used)
            time.sleep(0.3)  # This lets the reply fill the socket. If it has not, the test only shows less.
        eventually(lambda: broken_off(server.http, "scan"))
    assert caplog.text == ""


def test_a_small_reply_arrives_in_one_piece(http, orders):
    http.post(f"{orders}/rows", json=ROWS[:1]).ok()
    with http.connect() as connection:
        for path in ["/healthz", f"{orders}/rows"] * 50:
            connection.sendall(f"GET {path} HTTP/1.1\r\n\r\n".encode())
            assert connection.recv(4096).endswith(b"}\n")


def test_pipelined_requests_are_answered_in_order(http, orders):
    with http.connect() as connection, connection.makefile("rb") as replies:
        write = post_head(orders, "content-length: 5") + b"id\n1\n"
        connection.sendall(write * 3 + f"GET {orders}/count HTTP/1.1\r\nconnection: close\r\n\r\n".encode())
        assert re.findall(rb'"(?:offset|count)": (\d)', replies.read()) == [b"1", b"2", b"3", b"1"]


@pytest.mark.parametrize(("route", "target"), [("scan", "rows"), ("changes", "changes?initial=true")])
def test_a_client_that_stops_reading_is_dropped_and_holds_nothing(server, http, large, route, target, caplog):
    before = broken_off(http, route)
    with http.open("GET", f"{large}/{target}") as response:
        http.post(f"{large}/rows", json=ROWS).ok()
        eventually(lambda: broken_off(http, route) == before + 1)
        assert server.engine.budget.scans.used == server.engine.budget.results.used == 0
        assert f"dropped a client of {large}/" in caplog.text
        with pytest.raises((IncompleteRead, ConnectionError)):
            response.read()


def test_a_client_that_reads_slowly_is_dropped_only_once_its_scan_keeps_writers_out(server, http, large):
    before, budget = broken_off(http, "scan"), server.engine.budget
    for part in range(6, 16):
        if part == 14:  # The last two stay in memory.
            http.post(f"{large}/commit").ok()
        write_arrow(http, large, wide_rows(part * 5000, 5000)).ok()
    with http.open("GET", f"{large}/rows") as response, ThreadPoolExecutor(1) as pool:
        committing = pool.submit(http.post, f"{large}/commit")  # Meanwhile the reading must not pause.
        for _ in range(20):
            time.sleep(0.1)
            response.read(3 * MIB // 2)
        committing.result().ok()
        stalls = budget.buffers.stalls
        assert (broken_off(http, "scan"), budget.readers_crowd_writers) == (before, True)
        others = server.portal.call(budget.buffers.take, budget.buffers.limit - budget.buffers.used)
        try:
            writing = pool.submit(write_arrow, http, large, wide_rows(0, 500))  # A tiny one would be let in.
            eventually(lambda: budget.buffers.stalls > stalls)
            with pytest.raises((IncompleteRead, ConnectionError)):
                response.read()
            writing.result().ok()
        finally:
            server.portal.call(others.release)
    assert budget.held_for_readers == 0


@pytest.mark.parametrize("accept", [ARROW, CSV])
def test_scans_that_nobody_reads_keep_nobody_waiting(tmp_path, accept):
    path = "/v1/tables/t"
    with running_server(tmp_path, memory="64MiB", client_timeout="5m") as server, ExitStack() as unread:
        http = server.http
        budget = server.engine.budget
        http.put(path, json=ORDERS).ok()
        for part in range(6):
            write_arrow(http, path, wide_rows(part * 5000, 5000)).ok()
        http.post(f"{path}/commit").ok()
        for _ in range(50):
            assert unread.enter_context(http.open("GET", f"{path}/rows", headers={"accept": accept})).status == 200
        http.post(f"{path}/rows", json=ROWS).ok()
        assert http.post(f"{path}/lookup", json=[{"id": 1}]).rows == ROWS[:1]
        assert len(http.get(f"{path}/rows", where="id between 10000 and 10009").rows) == 10
        assert (broken_off(http, "scan"), budget.requests.stalls) == (0, 0)
        assert budget.results.used < 50 * 512 * KIB


def test_an_idle_follower_is_kept_until_it_leaves(http, orders):
    before = broken_off(http, "changes")
    with http.open("GET", f"{orders}/changes") as feed:
        time.sleep(1.6)
        http.post(f"{orders}/rows", json=ROWS[:1]).ok()
        assert b'"one"' in feed.readline()
    eventually(lambda: broken_off(http, "changes") == before + 1)


@pytest.mark.parametrize("accept", [ARROW, CSV])
def test_a_scan_that_fails_is_an_error_at_first_and_a_broken_reply_later(tmp_path, accept):
    columns = [{"name": "id", "type": "BIGINT"}, {"name": "note", "type": "STRING"}, {"name": "n", "type": "INT"}]
    with running_server(tmp_path) as server:
        server.http.put("/v1/tables/t", json={"columns": columns, "partition_by": ["n"]}).ok()
        for n in range(40):
            write_arrow(server.http, "/v1/tables/t", wide_rows(0, 1000).append_column("n", [[n] * 1000])).ok()
    with running_server(tmp_path) as server:
        order = server.http.get("/v1/tables/t/rows", columns="n").rows
    for file in Path(server.warehouse).glob(f"default.db/t/n={order[-1]['n']}/*/*.parquet"):
        file.write_bytes(bytes(file.stat().st_size))

    with running_server(tmp_path) as server:
        early = server.http.get("/v1/tables/t/rows", headers={"accept": accept}, where=f"n = {order[-1]['n']}")
        assert ".parquet" in early.error(500)
        with server.http.open("GET", "/v1/tables/t/rows", headers={"accept": accept}) as response:
            assert response.status == 200
            with pytest.raises((IncompleteRead, ConnectionError)):
                response.read()
