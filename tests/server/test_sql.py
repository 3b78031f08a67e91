import json
import threading
from contextlib import asynccontextmanager

import anyio
import pytest

from rtd.sql import Sql
from tests.support.daemon import eventually, running_server

JSON = {"content-type": "application/json"}


def test_numbers_are_read_as_sql_reads_them(http):
    numbers = "[9007199254740993, 170141183460469231731687303715884105727, 12345678901234567890.10, 1e-1]"
    query = "select [$1::text, $2::text, $3::text, typeof($4)] as seen"
    reply = http.post("/v1/sql", body=f'{{"query": "{query}", "parameters": {numbers}}}', headers=JSON)
    assert reply.rows == [{"seen": [*numbers[1:].split(", ")[:3], "DOUBLE"]}]


def test_a_query_runs_the_same_with_write(http):
    day = {"type": "date", "value": "2024-01-31"}
    reply = http.post("/v1/sql", json={"query": "select $day + 1 as day", "parameters": {"day": day}, "write": True})
    assert (reply.rows, reply.headers["rtd-rows"]) == ([{"day": "2024-02-01"}], None)


@pytest.mark.parametrize(
    ("members", "problem"),
    [
        ({"write": "true"}, "the parameter write must be a valid boolean"),
        ({"params": [1]}, "there is no parameter 'params'; this route takes query, parameters, write"),
        ({"parameters": "1"}, "the parameters must be a list"),
        ({"parameters": [{"day": "2024-01-31"}]}, "cannot bind $1: an object must be like"),
        ({"parameters": [{"type": "date", "value": "2024-02-30"}]}, "'2024-02-30' cannot be read as date"),
        ({"parameters": [{"type": "bytes", "value": "a*=="}]}, "cannot be read as bytes"),
        ({"parameters": [{"type": "decimal", "value": "x"}]}, "cannot be read as decimal"),
        ({"parameters": [{"type": "interval", "value": "P1M"}]}, "cannot be read as interval"),
        ({"parameters": [{"type": "time", "value": "01:02:03.0000001"}]}, "finer than a microsecond"),
        ({"parameters": [10**40]}, "at most 128 bits"),
    ],
)
def test_a_wrong_body_is_refused_by_its_cause(http, members, problem):
    assert problem in http.post("/v1/sql", json={"query": "select ?"} | members).error(400)


def test_a_write_replies_with_its_count_or_its_rows(http):
    def run(query, **options):
        return http.post("/v1/sql", json={"query": query, "write": True}, **options)

    assert run("create table written (id int primary key, n int)").ok() == {"command": "CREATE TABLE", "rows": None}
    inserted = run("insert into written values (1, 0), (2, 0)", headers={"accept": "text/csv"})
    assert inserted.ok() == {"command": "INSERT", "rows": 2}
    assert "none was created" in run("create index on written (n)").ok()["notice"]
    updated = run("update written set n = n + 1 where id = 2 returning id, n")
    assert (updated.rows, updated.headers["rtd-rows"]) == ([{"id": 2, "n": 1}], "1")

    # A 4xx says that nothing was kept, and so is never the answer once something was.
    run("delete from written returning id", headers={"accept": "image/png"}).error(406)
    assert http.post("/v1/sql", json={"query": "delete from written"}).status == 400
    assert http.get("/v1/tables/written/count").ok() == {"count": 2}
    assert "the DELETE has taken effect" in run("delete from written returning date '50000-01-01'").error(500)
    assert http.get("/v1/tables/written/count").ok() == {"count": 0}


@pytest.fixture
def running(monkeypatch):
    """The texts of the statements that are under way."""
    texts = []
    run = Sql.run

    @asynccontextmanager
    async def watched(self, statement, caller):
        texts.append(statement.text)
        try:
            async with run(self, statement, caller) as result:
                yield result
        finally:
            texts.remove(statement.text)

    monkeypatch.setattr(Sql, "run", watched)
    return texts


@pytest.mark.parametrize("padding", [0, 200_000, 1_000_000])
def test_a_query_is_cancelled_before_its_first_row_when_its_client_leaves(http, running, padding):
    body = json.dumps({"query": "select sum(hash(range)) from range(1000000000000)"}).encode() + b" " * padding
    with http.connect() as connection:
        # A large body that comes after its head makes the server pause its reading.
        connection.sendall(b"POST /v1/sql HTTP/1.1\r\nexpect: 100-continue\r\ncontent-length: %d\r\n\r\n" % len(body))
        assert b"100 Continue" in connection.recv(100)
        connection.sendall(body)
        eventually(lambda: running)
    eventually(lambda: not running)


def test_a_stop_tells_a_write_that_its_outcome_is_unknown(tmp_path, monkeypatch):
    begun = threading.Event()

    @asynccontextmanager
    async def endless(*_):
        begun.set()
        yield await anyio.sleep_forever()

    monkeypatch.setattr(Sql, "run", endless)
    monkeypatch.setattr("rtd.server.routes.sql._WRITE_GRACE_S", 0.05)
    replies = []
    with running_server(tmp_path) as server:
        asked = {"query": "delete from t", "write": True}
        client = threading.Thread(target=lambda: replies.append(server.http.post("/v1/sql", json=asked)))
        client.start()
        assert begun.wait(30)
    client.join()
    assert replies[0].error(503) == "the daemon is stopping, and the statement may or may not have taken effect"
