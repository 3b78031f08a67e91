import asyncio
from datetime import date

import pytest

import rtd
from tests.support.proxy import Hold


async def test_rows_go_in_batches_and_in_order(link, events):
    async with events.writer(rows_max=100, delay_s=3600) as writer:
        row = {}
        for n in range(1050):
            row["n"] = n
            await writer.write(row)
            assert len(writer.unsent) <= 200
    assert link.count("POST", "/rows") == 11
    assert [n async for batch in events.changes(0, follow=False) for n in batch["n"].to_pylist()] == list(range(1050))


async def test_a_lone_row_is_sent_after_the_delay(orders):
    async with orders.changes() as feed, orders.writer(delay_s=0.01) as writer, asyncio.timeout(30):
        await writer.write({"id": 1})
        assert (await anext(aiter(feed)))["id"].to_pylist() == [1]


async def test_writes_and_deletes_keep_their_order(orders):
    async with orders.writer(delay_s=3600) as writer:
        await writer.write({"id": 1})
        await writer.delete({"id": 1})
        await writer.delete({"id": 2})
        await writer.write({"id": 2})
        await writer.flush()
        assert (await orders.read(columns=["id"])).to_pylist() == [{"id": 2}]


async def test_a_failure_ends_the_writer_and_keeps_the_rows(orders):
    writer = orders.writer()

    async def produce():
        async with writer:
            await writer.write({"id": 1})
            await writer.write({"id": "two"})

    with pytest.raises(rtd.InvalidInputError, match="two"):
        await produce()
    with pytest.raises(rtd.InvalidInputError, match="two"):
        await writer.write({"id": 3})
    assert (writer.unsent, await orders.count()) == ([{"id": 1}, {"id": "two"}], 0)


async def test_a_cancelled_flush_doubles_nothing(link, events):
    held = Hold()
    link.inject(held, method="POST", path="/rows")
    async with events.writer() as writer:
        await writer.write({"n": 1})
        flushing = asyncio.create_task(writer.flush())
        await asyncio.to_thread(held.arrived.wait)
        flushing.cancel()
        await asyncio.to_thread(held.deliver)
    assert await events.count() == 1


@pytest.mark.parametrize(
    ("column", "settling", "ambiguous"),
    [
        ("day", "13/02/2024", "01/02/2024"),
        ("day", "02/13/2024", "01/02/2024"),
        ("n", "5,5", "1,234"),
        ("n", "5.5", "1,234"),
        ("n", 5.5, "1,234"),
        ("days", ["13/02/2024"], ["01/02/2024"]),
        ("days", '["13/02/2024"]', '["01/02/2024"]'),
    ],
)
async def test_rows_that_share_a_batch_do_not_settle_each_others_values(db, column, settling, ambiguous):
    table = await db.create_table("t", {"day": "DATE", "n": "DOUBLE", "days": "ARRAY<DATE>"})
    refused = []
    async with table.writer(delay_s=3600, on_refused=lambda row, error: refused.append((row, str(error)))) as writer:
        await writer.write({column: settling})
        await writer.write({column: ambiguous})
    [(row, message)] = refused
    assert row == {column: ambiguous}
    assert "is ambiguous" in message
    await table.write([{column: settling}, {column: ambiguous}])  # One call is one input.
    assert await table.count() == 3


async def test_values_with_one_reading_are_read_alone_and_options_settle_the_others(db):
    table = await db.create_table("t", {"day": "DATE", "n": "DOUBLE"})
    async with table.writer(delay_s=3600) as writer:
        await writer.write({"day": "13/02/2024", "n": "5,5"})
        await writer.write({"day": "02/13/2024", "n": "1.234"})
    async with table.writer(date_order="dmy", decimal=",") as writer:
        await writer.write({"day": "01/02/2024", "n": "1.234"})
    rows = (await table.read()).to_pydict()
    assert rows == {"day": [date(2024, 2, 13), date(2024, 2, 13), date(2024, 2, 1)], "n": [5.5, 1.234, 1234]}


async def test_refused_rows_go_to_the_callback_and_the_rest_land_in_order(link, events):
    bad = {0: {"n": "x"}, 500: {"m": 1}, 501: {"n": 2**70}, 999: {"n": 1, "_kind": "-D"}}
    refused = []

    async def keep(row, error):
        await asyncio.sleep(0)
        refused.append(row)

    async with events.writer(delay_s=3600, on_refused=keep) as writer:
        for n in range(1000):
            await writer.write(bad.get(n, {"n": n}))
    assert (refused, writer.unsent) == (list(bad.values()), [])
    landed = [n async for batch in events.changes(0, follow=False) for n in batch["n"].to_pylist()]
    assert landed == [n for n in range(1000) if n not in bad]
    assert link.count("POST", "/rows") < 60


async def test_a_callback_that_fails_ends_the_writer_and_loses_no_row(orders):
    def fail(row, error):
        raise OSError("the dead letters' disk is full")

    writer = orders.writer(delay_s=3600, on_refused=fail)

    async def produce():
        async with writer:
            for id in (1, "two", 3):
                await writer.write({"id": id})

    with pytest.raises(OSError, match="disk is full"):
        await produce()
    assert (writer.unsent, await orders.count()) == ([{"id": "two"}, {"id": 3}], 1)
