"""Statements that write, through the client: their counts, and when one is sent again."""

from datetime import date
from decimal import Decimal

import anyio
import pytest

import rtd
from tests.support.daemon import Daemon, free_port
from tests.support.proxy import Reply, answer, cut_reply, drop_reply, drop_request

COUNT_UP = "update counters set n = n + 1"
BUSY = Reply(429, {"content-type": "application/json"}, b'{"error": {"code": "overloaded", "message": "busy"}}')


@pytest.fixture
def server(reused_server):
    return reused_server


@pytest.fixture
async def linked(link):
    async with rtd.connect(link.endpoint, retry_s=2) as db:
        counters = await db.create_table("counters", {"id": "INT", "n": "INT"}, primary_key=["id"])
        await counters.write([{"id": 1, "n": 0}])
        yield db


async def counted(db):
    return (await db.sql("select n from counters"))["n"][0].as_py()


async def test_a_statement_gives_its_count(db):
    assert await db.execute("create table t (id bigint primary key, day date, amount decimal(38, 2), b blob)") is None
    row = {"id": 2**63 - 1, "day": date(2024, 1, 31), "amount": Decimal("9" * 36 + ".01"), "b": b"\xff"}
    assert await db.execute("insert into t values ($id, $day, $amount, $b), (1, null, null, null)", row) == 2
    assert await db.execute("update t set amount = ? where id = ? returning *", [Decimal("1.5"), 1]) == 1
    assert await db.execute("delete from t where id = 2 returning id") == 0
    assert await db.execute("delete from t where amount = 1.5") == 1
    with pytest.raises(rtd.RtdError, match="write") as refused:
        await db.sql("delete from t")
    assert refused.value.status < 500
    assert (await db.sql("from t")).to_pylist() == [row]
    assert await db.execute("drop table t") is None


@pytest.mark.parametrize(
    ("fault", "n"), [(drop_reply, 1), (cut_reply, 1), (drop_request, 0), (answer(503, stored=True), 1)]
)
async def test_a_statement_whose_outcome_is_unknown_is_not_sent_again(link, linked, fault, n):
    link.inject(fault, path="/v1/sql")
    with pytest.raises(rtd.UnavailableError, match="the statement may have taken effect, so it is not repeated"):
        await linked.execute(COUNT_UP)
    assert link.count(path="/v1/sql") == 1
    assert await counted(linked) == n


async def test_a_statement_is_sent_again_after_429(link, linked):
    link.inject(lambda _: BUSY, path="/v1/sql", times=2)
    assert await linked.execute(COUNT_UP) == 1
    assert await counted(linked) == 1


async def test_a_statement_that_found_no_daemon_is_said_not_to_have_been_sent():
    async with rtd.connect(f"http://127.0.0.1:{free_port()}") as db:
        with pytest.raises(rtd.UnavailableError, match="the statement was not sent: cannot reach"):
            await db.execute(COUNT_UP)


async def test_a_statement_waits_for_a_daemon_that_is_restarting(tmp_path):
    with Daemon(tmp_path) as daemon:
        async with rtd.connect(daemon.url) as db:
            await db.create_table("t", {"n": "INT"})
            daemon.kill()
            await anyio.sleep(0.1)  # The client sees that its connection has closed.
            daemon.start(wait=False)
            assert await db.execute("insert into t values (1)") == 1
            assert await db.table("t").count() == 1
