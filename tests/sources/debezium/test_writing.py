import anyio
import pyarrow as pa
import pytest

from rtd.errors import OverloadedError
from rtd.sources.debezium import EventOptions, decode_body, writing
from rtd.sources.debezium.writing import write_events
from tests.simulation.world import simulated
from tests.support.debezium import UNAVAILABLE, lines
from tests.support.tables import create, read, running, tuples


@pytest.mark.parametrize("first_caller_leaves", [False, True])
async def test_concurrent_writes_never_fill_from_a_stale_row(tmp_path, first_caller_leaves):
    async with running(tmp_path) as engine:
        table = await create(engine, {"id": "INT", "a": "STRING", "b": "STRING"}, ["id"])

        async def send(a, b, scope=None):
            events = decode_body(lines({"id": 1, "a": a, "b": b}), table.schema, EventOptions(), limit_bytes=1 << 20)
            with scope or anyio.CancelScope():
                await write_events(engine, table, events)

        await send("old", "old")
        for turn in map(str, range(10)):
            scope = anyio.CancelScope()
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(send, turn, "old" if first_caller_leaves else UNAVAILABLE, scope)
                tasks.start_soon(send, UNAVAILABLE, turn)
                await anyio.lowlevel.checkpoint()
                if first_caller_leaves:
                    scope.cancel()
            assert tuples(await read(table)) == [(1, turn, turn)]


@pytest.mark.parametrize("overtakings", [1, 3, None])
async def test_a_write_that_comes_between_the_fill_and_the_events_is_not_undone(tmp_path, monkeypatch, overtakings):
    fill = writing.fill_unchanged
    written = ["old"]

    async def overtaken(engine, table, *rest):
        rows = await fill(engine, table, *rest)
        if len(written) - 1 != overtakings:
            written.append(f"other {len(written)}")
            await table.write(pa.table({"id": [1], "a": ["other"], "b": written[-1:]}))
        return rows

    monkeypatch.setattr(writing, "fill_unchanged", overtaken)
    async with running(tmp_path, write_wait_s=10 if overtakings else 0.5) as engine:
        table = await create(engine, {"id": "INT", "a": "STRING", "b": "STRING"}, ["id"])
        await table.write(pa.table({"id": [1], "a": written, "b": written}))
        body = lines({"id": 1, "a": "new", "b": UNAVAILABLE})
        events = decode_body(body, table.schema, EventOptions(), limit_bytes=1 << 20)
        if overtakings:
            await write_events(engine, table, events)
        else:
            with pytest.raises(OverloadedError, match="other writes"):
                await write_events(engine, table, events)
        assert tuples(await read(table)) == [(1, "new" if overtakings else "other", written[-1])]
        with anyio.fail_after(30):
            await writing.wait_for_debezium_retry(engine, table)


@simulated
async def test_events_behind_a_write_that_hangs_are_refused_in_time(world, monkeypatch):
    engine = await world.machine().start()
    table = await create(engine, {"id": "INT"}, ["id"])
    events = decode_body(lines({"id": 1}), table.schema, EventOptions(), limit_bytes=1 << 20)
    monkeypatch.setattr(table, "write", lambda *_, **__: anyio.sleep(60))
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(write_events, engine, table, events)
        await anyio.sleep(1)
        with anyio.fail_after(11), pytest.raises(OverloadedError, match="earlier events"):
            await write_events(engine, table, events)
