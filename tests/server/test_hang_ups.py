"""A client may leave at any moment. That is no fault of the daemon's, so the log says nothing of it."""

import itertools
import json
import socket
import struct
import time
from contextlib import contextmanager

import anyio
import pyarrow as pa
import pytest
from websockets.frames import Frame, Opcode

from rtd.codecs.messages import PROTOCOL
from rtd.server.config import Address
from rtd.server.listener import accept, bind
from rtd.server.replies import json_reply
from tests.server.samples import arrow_bytes
from tests.support.daemon import running_server
from tests.support.tables import definition

WRITE = "POST /v1/tables/t/rows HTTP/1.1\r\nhost: localhost\r\ncontent-type: text/csv\r\n"
WHOLE_WRITE = WRITE + "content-length: 5\r\n\r\nid\n1\n"
UPGRADE = (
    "GET /v1/tables/t/stream HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\nupgrade: websocket\r\n"
    "sec-websocket-version: 13\r\nsec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n"
)
STREAM = UPGRADE + f"sec-websocket-protocol: {PROTOCOL}\r\n\r\n"
# The pauses make the client leave at different stages of its request.
PAUSES_S = (0, 0, 0, 0.0001, 0.0003, 0.001, 0.003, 0.01) * 2
REQUESTS = {
    "half a head": WRITE,
    "half a body": WRITE + "content-length: 50\r\n\r\nid\n1\n",
    "half a chunk": WRITE + "transfer-encoding: chunked\r\n\r\n9\r\nid\n",
    "a body that was announced": WRITE + "content-length: 50\r\nexpect: 100-continue\r\n\r\n",
    "a write": WHOLE_WRITE,
    "a bad write": WRITE + "content-length: 5\r\n\r\nid\nx\n",
    "a scan": "GET /v1/tables/t/rows HTTP/1.1\r\n\r\n",
    "a feed": "GET /v1/tables/t/changes HTTP/1.1\r\n\r\n",
    "no such route": "GET /nowhere HTTP/1.1\r\n\r\n",
    "pipelined writes": WHOLE_WRITE * 3,
    "a request behind a feed": "GET /v1/tables/t/changes HTTP/1.1\r\n\r\nGET /healthz HTTP/1.1\r\n\r\n",
    "a stream": STREAM,
    "a stream that is refused": UPGRADE + "\r\n",
}


def leave(connection, pause_s, resets):
    if resets:
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    time.sleep(pause_s)
    connection.close()


@contextmanager
def quiet_server(folder, caplog):
    """The log is judged once the server has stopped, since only then has every request ended."""
    with running_server(folder) as server:
        server.http.put("/v1/tables/t", json=definition({"id": "BIGINT"}, ["id"])).ok()
        yield server.http
        server.http.post("/v1/tables/t/rows", json=[{"id": 1}]).ok()
    assert caplog.text == ""


@pytest.mark.parametrize("sent", REQUESTS.values(), ids=REQUESTS)
def test_a_client_that_hangs_up_leaves_nothing_in_the_log(tmp_path, caplog, sent):
    with quiet_server(tmp_path, caplog) as http:
        for pause_s, resets in itertools.product(PAUSES_S, (False, True)):
            connection = http.connect()
            connection.sendall(sent.encode())
            leave(connection, pause_s, resets)


@pytest.mark.parametrize("operation", ["write", "lookup", "nonsense"])
def test_a_client_that_leaves_a_stream_with_requests_unanswered_leaves_nothing_in_the_log(tmp_path, caplog, operation):
    message = json.dumps({"op": operation}).encode() + b"\n" + arrow_bytes(pa.table({"id": [1]}))
    frame = Frame(Opcode.BINARY, message).serialize(mask=True)
    with quiet_server(tmp_path, caplog) as http:
        for pause_s, resets in itertools.product(PAUSES_S, (False, True)):
            connection = http.connect()
            connection.sendall(STREAM.encode())
            assert connection.recv(4096).startswith(b"HTTP/1.1 101")
            connection.sendall(frame * 5 + frame[:20])
            leave(connection, pause_s, resets)


async def test_a_reply_that_is_ready_only_after_its_client_has_left_is_dropped_in_silence(caplog):
    arrived = anyio.Event()
    answered = anyio.Event()

    async def answer_late(scope, receive, send):
        with anyio.CancelScope(shield=True):
            arrived.set()
            while (await receive())["type"] != "http.disconnect":
                pass
            try:
                await json_reply({})(scope, receive, send)
            finally:
                answered.set()

    with bind(Address("127.0.0.1", 0), 30) as listener:
        async with accept(listener, answer_late, None, 30):
            async with await anyio.connect_tcp(*listener.getsockname()) as client:
                await client.send(b"GET / HTTP/1.1\r\n\r\n")
                await arrived.wait()
            await answered.wait()
    assert caplog.text == ""
