import asyncio

import pytest

from rtd.format.definition import TableDefinition
from rtd.sources.debezium import EventOptions, decode_body, decoder
from rtd.sources.debezium.writing import write_events
from tests.support.debezium import lines
from tests.support.tables import definition, read, running, tuples


@pytest.fixture(params=["python", "arrow"])
def decode(request, monkeypatch):
    """Decodes events for a table. Every case runs once for each parser, however few its events."""
    monkeypatch.setattr(decoder, "_COLUMNAR_EVENTS_MIN", 1 if request.param == "arrow" else 1 << 30)

    def run(columns, *events, key=("id",), partition_by=(), table_options=None, **options):
        table = TableDefinition.from_json(definition({"id": "INT"} | columns, key, partition_by, table_options))
        return decode_body(lines(*events), table.to_schema("", 0), EventOptions(**options), limit_bytes=1 << 24)

    return run


@pytest.fixture
async def engine(tmp_path):
    """The engine runs in a task of its own, since a fixture is set up and torn down by different tasks."""
    started = asyncio.Future()
    done = asyncio.Event()

    async def keep_running():
        async with running(tmp_path) as engine:
            started.set_result(engine)
            await done.wait()

    task = asyncio.create_task(keep_running())
    await asyncio.wait([started, task], return_when=asyncio.FIRST_COMPLETED)
    yield started.result() if started.done() else task.result()
    done.set()
    await task


@pytest.fixture(params=["python", "arrow"])
def send(request, engine, monkeypatch):
    """Writes events to a table as one request, and returns the table's rows. It too runs once for each parser."""
    monkeypatch.setattr(decoder, "_COLUMNAR_EVENTS_MIN", 1 if request.param == "arrow" else 1 << 30)

    async def run(table, *events, **options):
        decoded = decode_body(lines(*events), table.schema, EventOptions(**options), limit_bytes=1 << 24)
        await write_events(engine, table, decoded)
        return tuples(await read(table))

    return run
