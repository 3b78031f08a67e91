"""Replaces of any size: the forms of their data, their parts, and their errors."""

import asyncio
import threading

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import rtd
from rtd.client import replacing
from tests.server.samples import turn_taken
from tests.support.daemon import eventually
from tests.support.proxy import Reply, drop_reply, forward

ROWS = [{"id": 7, "status": "a"}, {"id": 8, "status": "b"}]
FORMS = {
    "dicts": lambda: ROWS,
    "generated dicts": lambda: iter(ROWS),
    "lists of dicts with other keys": lambda: [[{"id": 7}], [], [{"status": "b", "id": 8}]],
    "table": lambda: pa.Table.from_pylist(ROWS),
    "reader": lambda: pa.Table.from_pylist(ROWS).to_reader(1),
    "batches": lambda: iter(pa.Table.from_pylist(ROWS).to_batches(1)),
    "pandas": lambda: pd.DataFrame(ROWS),
    "frames": lambda: (make([row]) for make, row in zip((pd.DataFrame, pl.DataFrame), ROWS, strict=True)),
}


async def ids(table):
    return sorted((await table.read())["id"].to_pylist())


@pytest.fixture
def server(reused_server):
    return reused_server


@pytest.fixture
async def filled(orders):
    await orders.write([{"id": 1}])
    return orders


async def test_a_replace_takes_every_form_of_data(filled):
    for form, make in FORMS.items():
        await filled.write([{"id": 1}])
        assert (await filled.replace(make())).rows == 2, form
        assert await ids(filled) == [7, 8], form
    assert (await filled.replace(filled.scan("id = 8"))).rows == 1
    assert (await filled.replace([])).rows == 0
    assert await ids(filled) == []


async def test_what_is_no_data_empties_no_table(filled):
    for data in (None, "", b"", 5, {}, [None], [(1, "a")], pd.DataFrame(index=[0, 1]), pa.array([1])):
        with pytest.raises(rtd.InvalidInputError):
            await filled.replace(data)
    assert await ids(filled) == [1]
    assert {job["state"] for job in await filled.jobs()} == {"cancelled"}


async def test_readers_see_the_old_rows_until_the_block_ends(filled):
    async with filled.replacing() as staged:
        await staged.write(ROWS)
        await staged.write([{"id": "9", "amount": "1,5"}], decimal=",")
        assert [(job["id"], job["state"]) for job in await filled.jobs()] == [(staged.id, "staging")]
        assert await ids(filled) == [1]
    assert staged.result == rtd.WriteResult(3, (await filled.describe())["offset"], False)
    assert (await filled.get(id=9))["amount"] == 1.5
    with pytest.raises(rtd.ConflictError, match="block has ended"):
        await staged.write(ROWS)


async def test_an_error_of_the_source_cancels_the_replace_and_a_retry_with_it_empties_no_table(filled):
    def failing():
        yield pa.table({"id": [2]})
        raise OSError("the export broke off")

    source = failing()
    with pytest.raises(OSError, match="broke off"):
        await filled.replace(source)
    with pytest.raises(rtd.InvalidInputError, match="used up"):
        await filled.replace(source)
    assert [job["state"] for job in await filled.jobs()] == ["cancelled", "cancelled"]
    assert await ids(filled) == [1]


async def test_a_replace_cannot_be_finished_after_a_failed_write_that_was_caught(filled):
    async def load():
        async with filled.replacing() as staged:
            await staged.write(ROWS)
            with pytest.raises(rtd.InvalidInputError):
                await staged.write([{"id": "x"}])

    with pytest.raises(rtd.ConflictError, match="a write to it failed: row 3, column 'id'"):
        await load()
    assert await ids(filled) == [1]


async def test_a_buffer_may_be_filled_again_after_each_batch(filled):
    def batches():
        buffer = np.zeros(2, np.int64)
        for start in (10, 20, 30):
            buffer[:] = start, start + 1
            yield pa.record_batch({"id": buffer})
        buffer[:] = -1

    await filled.replace(batches())
    assert await ids(filled) == [10, 11, 20, 21, 30, 31]


@pytest.mark.parametrize("in_pieces", [False, True])
@pytest.mark.parametrize(("bad", "message"), [("x", "row 2501, column 'id'"), ("-1", "row 2501 does not meet")])
async def test_an_error_counts_rows_from_the_start(filled, monkeypatch, in_pieces, bad, message):
    monkeypatch.setattr(replacing, "_PART_BYTES", 16_384)
    rows = pa.table({"id": [bad if n == 2500 else str(n) for n in range(3000)]})
    with pytest.raises(rtd.InvalidInputError, match=f"^{message}"):
        await filled.replace(rows.to_reader(400) if in_pieces else rows, "id >= 0")


async def test_columns_are_added_as_the_pieces_bring_them(filled):
    with pytest.raises(rtd.InvalidInputError, match="row 1 does not meet"):
        await filled.replace([{"id": -1, "refused": 1}], "id > 0", evolve=True)
    pieces = [[{"id": 2}], [{"id": 3, "city": "Oslo"}], pa.table({"id": [4], "city": ["Rome"], "zip": [5]})]
    await filled.replace(pieces, "id > 0", evolve=True)
    assert (await filled.read()).drop_columns(["status", "amount"]).sort_by("id").to_pylist() == [
        {"id": 2, "city": None, "zip": None},
        {"id": 3, "city": "Oslo", "zip": None},
        {"id": 4, "city": "Rome", "zip": 5},
    ]


async def test_small_batches_are_joined_into_parts_that_fit_a_request_and_land_once(link, events):
    limit = (await events.describe())["request_bytes_max"]
    rows = pa.table({"n": np.arange(limit * 5 // 16)})
    link.inject(drop_reply, path="/replaces/.*/rows", skip=1)
    assert (await events.replace(rows.to_reader(rows.num_rows // 100))).rows == rows.num_rows == await events.count()
    assert link.count("POST", "/replaces/.*/rows") == 3 + 1


async def test_one_frame_may_be_larger_than_a_request_and_its_rows_uneven(filled):
    limit = (await filled.describe())["request_bytes_max"]
    frame = pd.DataFrame({"id": range(1000), "status": ["x" * (limit // 10)] * 12 + [""] * 988})
    assert (await filled.replace(frame)).rows == await filled.count() == 1000


async def test_rows_that_trickle_in_are_sent_before_the_daemon_gives_up(events, monkeypatch):
    monkeypatch.setattr(replacing, "_HELD_S_MAX", -1)
    async with events.replacing() as staged:
        await staged.write([{"n": 1}])
        assert (await events.jobs())[0]["done"] == 1


async def test_a_part_outlasts_a_proxys_timeout_while_it_waits_for_another_job(server, link, events, monkeypatch):
    def time_out(request):
        threading.Thread(target=forward, args=[request]).start()
        eventually(lambda: server.http.get("/v1/tables/events/jobs").ok()["jobs"][-1]["state"] == "waiting")
        return Reply(504)

    monkeypatch.setattr(replacing, "POLL_S_MAX", 0.001)
    link.inject(time_out, path="/replaces/.*/rows")
    async with rtd.connect(link.endpoint, retry_s=0) as db:
        with turn_taken(server, "events"):
            call = asyncio.create_task(db.table("events").replace([{"n": 1}]))
            await asyncio.to_thread(eventually, lambda: link.count("GET", "/jobs/") > 3)
            assert link.count("POST", "/replaces/.*/rows") == 1
        assert (await call).rows == await events.count() == 1


def test_the_blocking_client_replaces_in_steps(database):
    with rtd.blocking(database) as db:
        table = db.create_table("t", {"n": "BIGINT"})
        with table.replacing("n > 0") as staged:
            staged.write([{"n": 1}])
            staged.write(pl.DataFrame({"n": [2]}))
        assert (staged.id, staged.result.rows) == (table.jobs()[0]["id"], 2)
