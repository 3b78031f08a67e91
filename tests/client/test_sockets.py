"""Small requests take the table's stream where it is carried, and the routes where it is not."""

import asyncio

import pyarrow as pa
import pytest

import rtd
from rtd.client import sockets
from rtd.client.connection import Connection
from rtd.server.replies import HangUp
from rtd.server.routes import stream as stream_route
from tests.server.samples import metric
from tests.server.test_tls import issue_certificate
from tests.support.daemon import running_server
from tests.support.proxy import Reply, answer, drop_request, forward

COLUMNS = {"id": "BIGINT", "note": "STRING"}


@pytest.fixture
def routes(monkeypatch):
    """The last part of the path of each write and lookup that went as an HTTP request."""
    taken = []
    send = Connection._send

    def watched(self, method, path, *rest):
        if path.endswith(("/rows", "/lookup")):
            taken.append(path.rpartition("/")[2])
        return send(self, method, path, *rest)

    monkeypatch.setattr(Connection, "_send", watched)
    return taken


def streams_ended(server):
    return metric(server.http, "rtd_http_request_duration_seconds_count", route="stream") or 0


async def use(table, count):
    for id in range(count):
        await table.write({"id": id})
        assert await table.get(id=id) == {"id": id, "note": None}


async def until_ended(server, count):
    async with asyncio.timeout(30):
        while await asyncio.to_thread(streams_ended, server) < count:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_one_stream_carries_small_requests_and_the_routes_large_ones(server, routes):
    async with rtd.connect(server.url) as db:
        table = await db.create_table("t", COLUMNS, primary_key="id")
        await use(table, 20)
        assert routes == []
        large = {"id": 1, "note": "x" * 1_500_000}
        await table.write(large)
        assert await table.get(id=1) == large
        assert routes == ["rows", "lookup"]
    await until_ended(server, 1)
    assert streams_ended(server) == 1


async def test_a_stream_has_tls_and_the_token(tmp_path, routes):
    issue_certificate(tmp_path)
    cert = tmp_path / "cert.pem"
    tokens = tmp_path / "tokens"
    tokens.write_text(f"admin {'a' * 32}\n")
    with running_server(tmp_path, tls_cert=cert, tls_key=tmp_path / "key.pem", tokens_file=tokens) as server:
        async with rtd.connect(server.url, ca_file=cert, token="a" * 32) as db:
            await use(await db.create_table("t", COLUMNS, primary_key="id"), 2)
    assert routes == []


def redirect(request):
    return Reply(307, {"location": f"{request.proxy.endpoint}/elsewhere"})


@pytest.mark.parametrize("fault", [forward, answer(404), answer(502), drop_request, redirect])
async def test_a_stream_that_is_turned_away_is_not_asked_for_at_each_call(link, routes, fault):
    link.inject(fault, path="/stream", times=None)
    async with rtd.connect(link.endpoint, retry_s=0) as db:
        table = await db.create_table("t", COLUMNS, primary_key="id")
        await use(table, 1)
        asked = link.count(path="/stream")
        await use(table, 5)
    assert (len(routes), link.count(path="/stream"), link.count(path="/elsewhere")) == (12, asked, 0)


@pytest.mark.parametrize("earlier", [0, 1])
async def test_a_write_whose_stream_breaks_before_the_reply_lands_once(server, monkeypatch, routes, earlier):
    answer = stream_route._answer
    count = 0

    async def breaking(*arguments):
        nonlocal count
        reply = await answer(*arguments)
        count += 1
        if count == earlier + 1:
            raise HangUp
        return reply

    monkeypatch.setattr(stream_route, "_answer", breaking)
    async with rtd.connect(server.url) as db:
        table = await db.create_table("t", COLUMNS)
        assert [(await table.write({"id": id})).offset for id in range(3)] == [1, 2, 3]
        assert await table.count() == 3
    assert len(routes) == (0 if earlier else 3), "only a stream that has never worked is given up"


@pytest.mark.parametrize("leaves", [True, False])
async def test_a_late_reply_is_not_taken_for_that_of_the_next_request(server, monkeypatch, leaves):
    answer = stream_route._answer
    delays = []

    async def slow(*arguments):
        await asyncio.sleep(delays.pop() if delays else 0)
        return await answer(*arguments)

    monkeypatch.setattr(stream_route, "_answer", slow)
    async with rtd.connect(server.url, retry_s=0) as db:
        table = await db.create_table("t", COLUMNS, primary_key="id")
        await use(table, 2)
        delays.append(2)
        with monkeypatch.context() as patch, pytest.raises(TimeoutError if leaves else rtd.UnavailableError):  # noqa: PT012
            patch.setattr(sockets, "_REPLY_WAIT_S", 30 if leaves else 0.05)
            await asyncio.wait_for(table.lookup(pa.table({"id": [0]})), 0.2 if leaves else 30)
        assert await table.get(id=1) == {"id": 1, "note": None}


async def test_a_stream_that_the_daemon_has_closed_fails_no_call(tmp_path):
    with running_server(tmp_path, client_timeout="500ms") as server:
        async with rtd.connect(server.url, retry_s=0) as db:
            table = await db.create_table("t", COLUMNS, primary_key="id")
            await use(table, 1)
            await until_ended(server, 1)
            await use(table, 1)


async def test_streams_are_bounded_in_number_and_closed_when_idle(server, monkeypatch, routes):
    monkeypatch.setattr(sockets, "_SOCKETS_MAX", 2)
    async with rtd.connect(server.url) as db:
        tables = [await db.create_table(f"t{number}", COLUMNS, primary_key="id") for number in range(3)]
        for table in tables:
            await use(table, 1)
        assert routes == ["rows", "lookup"]
        monkeypatch.setattr(sockets, "IDLE_S", 0)
        await until_ended(server, 2)
        await tables[2].write({"id": 1})
        assert routes == ["rows", "lookup"]
