"""A table's stream, through a WebSocket client that shares no code with rtd's own."""

import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor

import anyio
import pyarrow as pa
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from rtd.engine import Table
from rtd.server.routes import stream as stream_route
from rtd.units import KIB
from tests.server.samples import ORDERS, ROWS, TOKENS, arrow_bytes, by_id, metric, wide_rows, write_arrow
from tests.support.daemon import Daemon, eventually, running_server


def open_stream(url, path, *, token=None, subprotocols=("rtd.v1",), **options):
    headers = {"authorization": f"Bearer {token}"} if token else {}
    return connect(
        f"{url.replace('http', 'ws')}{path}",
        subprotocols=subprotocols,
        additional_headers=headers,
        proxy=None,
        **options,
    )


def message(rows, **head):
    return json.dumps(head).encode() + b"\n" + arrow_bytes(pa.Table.from_pylist(rows))


def reply_to(socket, sent):
    socket.send(sent)
    head, _, rows = socket.recv(30).partition(b"\n")
    return json.loads(head) | ({"found": by_id(pa.ipc.open_stream(rows).read_all().to_pylist())} if rows else {})


def ask(socket, rows, **head):
    return reply_to(socket, message(rows, **head))


def refusal(*arguments, **options):
    with pytest.raises(InvalidStatus) as refused, open_stream(*arguments, **options):
        pass
    return refused.value.response.status_code, json.loads(refused.value.response.body)["error"]["message"]


def test_writes_deletes_and_lookups_are_answered_and_counted_as_on_their_routes(server, http, orders):
    def counted(route):
        return metric(http, "rtd_http_requests_total", route=route, status="200") or 0

    writes = counted("write")
    lookups = counted("lookup")
    with open_stream(server.url, f"{orders}/stream") as socket:
        written = {"status": 200, "rows": 3, "offset": 3}
        assert ask(socket, ROWS, op="write", producer="p", sequence=1) == written
        assert ask(socket, ROWS, op="write", producer="p", sequence=1) == written | {"duplicate": True}
        assert ask(socket, [{"id": 1}], op="delete") == {"status": 200, "rows": 1, "offset": 4}
        assert ask(socket, [{"id": id} for id in range(5)], op="lookup") == {"status": 200, "found": ROWS[1:]}
        assert ask(socket, [{"id": 1}], op="lookup") == {"status": 200, "found": []}
    assert (counted("write"), counted("lookup")) == (writes + 3, lookups + 2)
    assert server.engine.budget.requests.used == 0


@pytest.mark.parametrize(
    ("sent", "cause"),
    [
        ("text", "binary"),
        (b"", "not a request"),
        (b'{"op": "get"}', "primary key"),
        (b'{"op": "get", "key": {"n": 1}}', "primary key"),
        (b"[" * 50_000, "not a request"),
        (message(ROWS, op="truncate"), "op"),
        (message(ROWS, op="write", ack="committed"), "ack"),
        (message(ROWS, op="write", producer="p"), "sequence"),
        (message(ROWS, op="write", producer="p", sequence=-1), "sequence"),
        (message(ROWS, op="write")[:-20], "cut short"),
        (message([{"id": "x"}], op="write"), "column 'id'"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_keeps_nothing_and_the_stream_goes_on(server, orders, sent, cause):
    with open_stream(server.url, f"{orders}/stream") as socket:
        reply = reply_to(socket, sent)
        assert (reply["status"], reply["error"]["code"]) == (400, "invalid_input")
        assert cause in reply["error"]["message"]
        assert ask(socket, ROWS, op="write")["offset"] == 3


def test_a_get_is_json_both_ways(server, http):
    columns = [{"name": "id", "type": "INT"}, {"name": "day", "type": "DATE"}]
    http.put("/v1/tables/days", json={"columns": columns, "primary_key": ["id"]}).ok()
    row = {"id": 1, "day": "2024-02-29"}
    http.post("/v1/tables/days/rows", json=row).ok()
    with open_stream(server.url, "/v1/tables/days/stream") as socket:
        assert reply_to(socket, b'{"op": "get", "key": {"id": 1}}') == {
            "status": 200,
            "row": row,
            "types": {"day": "date"},
        }
        assert reply_to(socket, b'{"op": "get", "key": {"id": 2}}') == {"status": 200}


def test_a_get_finds_what_a_lookup_does_wherever_the_row_lies(server, http):
    columns = [{"name": "shop", "type": "STRING"}, {"name": "id", "type": "TINYINT"}, {"name": "n", "type": "INT"}]
    definition = {"columns": columns, "primary_key": ["shop", "id"], "partition_by": ["id"]}
    http.put("/v1/tables/stock", json=definition).ok()
    keys = [{"id": id, "shop": shop} for shop in ("", "é") for id in (-128, -127, 0, 127)]
    expected = [None] * len(keys)

    def get(key):
        return reply_to(socket, json.dumps({"op": "get", "key": key}).encode())

    def check():
        for _ in ("cold", "cached"):
            assert [get(key).get("row") for key in keys] == expected

    with open_stream(server.url, "/v1/tables/stock/stream") as socket:
        check()
        for n, copies in enumerate((1, 200, 1)):  # The rows of large writes are not indexed.
            expected = [key | {"n": n} for key in keys]
            http.post("/v1/tables/stock/rows", json=expected * copies).ok()
            check()
            http.post("/v1/tables/stock/rows?op=delete", json=keys[n]).ok()
            expected[n] = None
            check()
            http.post("/v1/tables/stock/commit").ok()
            check()
        for bad in ({"id": 128}, {"id": "0"}, {"shop": 0}, {"n": 0}):
            assert get(keys[2] | bad)["status"] == 400
        assert get({"id": 0})["status"] == 400
        assert get({"id": 0, "shop": "é" * 9000})["status"] == 413


def test_a_get_of_a_cached_row_with_a_list_sends_that_row_alone_and_within_the_limit(server, http):
    columns = [{"name": "id", "type": "INT"}, {"name": "tags", "type": "ARRAY<STRING>"}]
    http.put("/v1/tables/posts", json={"columns": columns, "primary_key": ["id"], "options": {"bucket": "1"}}).ok()
    tags = [[], None, ["x" * 1100 * KIB], *([["a", "b"]] * 5000)]
    write_arrow(http, "/v1/tables/posts", pa.table({"id": range(len(tags)), "tags": tags})).ok()
    http.post("/v1/tables/posts/commit").ok()
    with open_stream(server.url, "/v1/tables/posts/stream") as socket:
        for _ in ("cold", "read", "cached"):
            for id in (0, 1):
                socket.send(json.dumps({"op": "get", "key": {"id": id}}).encode())
                reply = socket.recv(30)
                assert len(reply) < KIB
                rows = pa.ipc.open_stream(reply.partition(b"\n")[2]).read_all()
                assert rows.to_pylist() == [{"id": id, "tags": tags[id]}]
            assert reply_to(socket, b'{"op": "get", "key": {"id": 2}}')["status"] == 413


def test_requests_that_are_sent_ahead_are_answered_in_order(server, orders):
    with open_stream(server.url, f"{orders}/stream") as socket:
        for _ in range(10):
            socket.send(message(ROWS[:1], op="write"))
        assert [json.loads(socket.recv(30))["offset"] for _ in range(10)] == list(range(1, 11))


@pytest.mark.parametrize("request_", [b'{"op": "get", "key": {"id": 1}}', b"nonsense"])
def test_requests_that_are_sent_ahead_leave_other_tasks_their_turns(server, orders, monkeypatch, request_):
    async def counted(call, sent):
        all_sent.wait(30)
        answered_by_turn[-1] += 1
        asyncio.get_running_loop().call_soon(answered_by_turn.append, 0)
        return await answer(call, sent)

    answer = stream_route._answer
    all_sent = threading.Event()
    answered_by_turn = [0]
    with open_stream(server.url, f"{orders}/stream") as socket:
        ask(socket, ROWS, op="write")
        monkeypatch.setattr(stream_route, "_answer", counted)
        for _ in range(200):
            socket.send(request_)
        all_sent.set()
        assert len({socket.recv(30) for _ in range(200)}) == 1
    assert max(answered_by_turn) <= 16


def test_requests_and_replies_have_a_size_limit(server, http, orders):
    write_arrow(http, orders, wide_rows(0, 2000)).ok()
    with open_stream(server.url, f"{orders}/stream") as socket:
        assert ask(socket, [{"id": id} for id in range(2000)], op="lookup")["status"] == 413
        with pytest.raises(ConnectionClosed):
            ask(socket, [{"id": 1, "note": "x" * 128 * KIB}], op="write")
    assert http.get(orders).ok()["offset"] == 2000


def test_opening_takes_a_known_version_the_right_path_and_the_daemons_own_site(server, http, orders):
    path = f"{orders}/stream"
    assert "101" in http.get("/openapi.json").ok()["paths"]["/v1/tables/{table}/stream"]["get"]["responses"]
    assert "WebSocket" in http.get(path).error(400)
    assert refusal(server.url, path, subprotocols=["rtd.v2"])[0] == 400
    assert refusal(server.url, f"{orders}/count") == (400, f"{orders}/count is not a WebSocket")
    assert refusal(server.url, path, origin="https://other.test")[0] == 403
    with http.connect() as connection:
        assert "allowed_hosts" in refusal("http://rebound.test", path, sock=connection)[1]
    with open_stream(server.url, "/v1/tables/nowhere/stream", subprotocols=["rtd.v2", "rtd.v1"]) as socket:
        assert ask(socket, ROWS, op="write")["status"] == 404


def test_each_request_takes_its_scope_and_a_reload_revokes_an_open_stream(tmp_path, tokens_file):
    path = "/v1/tables/t/stream"
    with Daemon(tmp_path, tokens_file=tokens_file) as daemon:
        daemon.http.put("/v1/tables/t", json=ORDERS, headers={"authorization": f"Bearer {TOKENS['admin']}"}).ok()
        assert refusal(daemon.url, path)[0] == 401
        with (
            open_stream(daemon.url, path, token=TOKENS["read"]) as reader,
            open_stream(daemon.url, path, token=TOKENS["write"]) as writer,
        ):
            assert [ask(reader, ROWS, op=op)["status"] for op in ("write", "delete", "lookup")] == [403, 403, 200]
            assert ask(writer, ROWS, op="write")["offset"] == 3
            tokens_file.write_text(f"read {TOKENS['write']}\n")
            daemon.reload()
            eventually(lambda: "reloaded" in daemon.log)
            assert [ask(socket, ROWS, op="lookup")["status"] for socket in (reader, writer)] == [401, 200]
            assert ask(writer, ROWS, op="write")["status"] == 403
            assert daemon.stop() == 0
        assert "ERROR" not in daemon.log


def test_errors_keep_secrets_and_details_to_themselves(tmp_path, monkeypatch):
    async def fail(*_, **__):
        raise KeyError("detail")

    monkeypatch.setenv("AWS_SESSION_TOKEN", "s3cr3t-s3cr3t")
    with running_server(tmp_path) as server, open_stream(server.url, "/v1/tables/t/stream") as socket:
        server.http.put("/v1/tables/t", json=ORDERS).ok()
        assert "'***'" in ask(socket, [{"id": "s3cr3t-s3cr3t"}], op="write")["error"]["message"]
        monkeypatch.setattr(Table, "write", fail)
        assert ask(socket, ROWS, op="write")["error"] == {
            "code": "internal",
            "message": "an unexpected KeyError; the daemon's log has the details",
        }


def test_an_idle_stream_is_closed(tmp_path):
    with (
        running_server(tmp_path, client_timeout="300ms") as server,
        open_stream(server.url, "/v1/tables/t/stream") as socket,
        pytest.raises(ConnectionClosed),
    ):
        socket.recv(30)


def test_a_stop_closes_idle_streams_and_answers_the_request_under_way(tmp_path, monkeypatch):
    write = Table.write
    arrived = []
    stopping = []

    async def held(*arguments, **options):
        arrived.append(True)
        while not stopping:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        return await write(*arguments, **options)

    def use(url):
        with open_stream(url, "/v1/tables/t/stream") as idle, open_stream(url, "/v1/tables/t/stream") as busy:
            busy.send(message(ROWS, op="write"))
            with pytest.raises(ConnectionClosed):
                idle.recv(30)
            stopping.append(True)
            return json.loads(busy.recv(30))

    monkeypatch.setattr(Table, "write", held)
    with ThreadPoolExecutor(1) as pool:
        with running_server(tmp_path) as server:
            server.http.put("/v1/tables/t", json=ORDERS).ok()
            reply = pool.submit(use, server.url)
            eventually(lambda: arrived)
        assert reply.result() == {"status": 200, "rows": 3, "offset": 3}
