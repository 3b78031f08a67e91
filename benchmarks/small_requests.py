"""One-row writes and lookups through the daemon, against PostgreSQL. Both clients run on this process's event loop."""

import asyncio
import os
import tempfile
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, Protocol, TypeAlias

import asyncpg
import numpy as np
import pyarrow as pa

from benchmarks.daemon import serve
from benchmarks.model import Model, WrongResultError, check_lookup
from benchmarks.profiling import profiled
from benchmarks.run import TABLE, Figures, Run
from benchmarks.timing import Samples, freeze_heap
from tests.support.postgres import Postgres

Row: TypeAlias = dict[str, Any]

_COLUMNS = ["id", "amount", "note"]
_LOADED_ROWS = 100_000
_ROUNDS = 5
# The requests of each kind in one round, by the number of tasks that share them.
_REQUESTS = {1: 1000, 64: 8000}
_CREATE = "CREATE TABLE orders (id bigint PRIMARY KEY, amount double precision, note text)"
_UPSERT = (
    "INSERT INTO orders VALUES ($1, $2, $3) "
    "ON CONFLICT (id) DO UPDATE SET amount = excluded.amount, note = excluded.note"
)


class _Client(Protocol):
    """What one task calls."""

    def write(self, row: Row) -> Awaitable[object]: ...

    def get(self, *, id: int) -> Awaitable[Any]: ...


class _PostgresClient:
    """asyncpg prepares each statement once for a connection, and each statement is a transaction."""

    def __init__(self, connection: asyncpg.Connection) -> None:
        self._connection = connection

    def write(self, row: Row) -> Awaitable[object]:
        done: Awaitable[object] = self._connection.execute(_UPSERT, row["id"], row["amount"], row["note"])
        return done

    def get(self, *, id: int) -> Awaitable[Any]:
        found: Awaitable[Any] = self._connection.fetchrow("SELECT * FROM orders WHERE id = $1", id)
        return found


async def small_requests(run: Run) -> Figures:
    model = Model()
    loaded = pa.Table.from_batches(model.inserts(run.scaled(_LOADED_ROWS))).select(_COLUMNS)
    async with serve(run.folder) as served, _postgres(run, loaded) as connections:
        table = await served.db.create_table(TABLE, loaded.schema, primary_key=["id"])
        await table.write(loaded)
        await table.commit()
        await served.settle()
        systems: dict[str, Sequence[_Client]] = {
            "rtd": [table] * len(connections),
            "postgres": [_PostgresClient(connection) for connection in connections],
        }
        await _round(run, model, systems, defaultdict(Samples))  # Fills caches, and prepares the statements.
        samples = defaultdict[str, Samples](Samples)
        with profiled(run.profile, "requests", served.pid):
            for _ in range(_ROUNDS):
                await _round(run, model, systems, samples)
        expected = model.rows(np.arange(model.size)).select(_COLUMNS)
        check_lookup(await table.read(), expected)
        records = await connections[0].fetch("SELECT * FROM orders")
        check_lookup(pa.Table.from_pylist([dict(record) for record in records]), expected)
    return {name: len(seconds) / sum(seconds) for name, seconds in samples.items()}


async def _round(
    run: Run, model: Model, systems: dict[str, Sequence[_Client]], samples: defaultdict[str, Samples]
) -> None:
    """Give the systems the same requests in turn, and add the seconds for each request to their samples.

    Lookups follow writes, so that they meet recent rows as well as committed ones.
    """
    for tasks, requests in _REQUESTS.items():
        count = run.repeats(requests)
        rows = model.upsert(count).select(_COLUMNS).to_pylist()
        expected = model.rows(model.pick(count)).select(_COLUMNS).to_pylist()
        freeze_heap()
        for name, clients in systems.items():
            seconds, _ = await _share_out(clients[:tasks], lambda client, row: client.write(row), rows)
            samples[f"{name}.writes_{tasks}_requests_per_s"].append(seconds / count)
        for name, clients in systems.items():
            seconds, found = await _share_out(clients[:tasks], lambda client, row: client.get(id=row["id"]), expected)
            samples[f"{name}.lookups_{tasks}_requests_per_s"].append(seconds / count)
            for answer, row in zip(found, expected, strict=True):
                if answer is None or dict(answer) != row:
                    raise WrongResultError(f"{name} found {answer}, and not {row}")


async def _share_out(
    clients: Sequence[_Client], request: Callable[[_Client, Row], Awaitable[Any]], rows: list[Row]
) -> tuple[float, list[Any]]:
    """The seconds for one request about each row, and the answers. Each client has one request in flight."""
    answers: list[Any] = [None] * len(rows)
    left = enumerate(rows)

    async def work(client: _Client) -> None:
        for place, row in left:
            answers[place] = await request(client, row)

    samples = Samples()
    with samples.timing():
        async with asyncio.TaskGroup() as tasks:
            for client in clients:
                tasks.create_task(work(client))
    return samples[0], answers


@asynccontextmanager
async def _postgres(run: Run, rows: pa.Table) -> AsyncIterator[list[asyncpg.Connection]]:
    """A connection for each task, to a new server that holds the rows."""
    async with AsyncExitStack() as stack:
        # The tests' server logs more than PostgreSQL does by default.
        server = stack.enter_context(Postgres(_postgres_parent(run), wal_level="replica"))
        connections = []
        for _ in range(max(_REQUESTS)):
            connections.append(await asyncpg.connect(server.url()))
            stack.push_async_callback(connections[-1].close)
        first = connections[0]
        for setting in ("fsync", "synchronous_commit"):
            if await first.fetchval(f"SHOW {setting}") != "on":
                raise RuntimeError(f"PostgreSQL runs without {setting}")
        await first.execute(_CREATE)
        await first.copy_records_to_table("orders", records=[tuple(row.values()) for row in rows.to_pylist()])
        await first.execute("VACUUM ANALYZE orders")
        await first.execute("CHECKPOINT")
        yield connections


def _postgres_parent(run: Run) -> Path:
    """A folder on rtd's disk. Under root the server runs as `nobody`, who is surest to reach the temporary folder."""
    temporary = Path(tempfile.gettempdir())
    if temporary.stat().st_dev == run.folder.stat().st_dev:
        return temporary
    if os.geteuid() == 0:
        run.root.chmod(0o711)
    return run.folder
