"""What publishing a table for Iceberg's readers costs: in bulk upserts, and over thousands of small commits."""

import statistics
from collections.abc import Sequence
from contextlib import AsyncExitStack
from pathlib import Path
from typing import NamedTuple

from benchmarks.daemon import check_table, serve, write_all
from benchmarks.model import Model
from benchmarks.run import TABLE, Figures, Run
from benchmarks.timing import Samples
from rtd.backend import Backend, Entry, open_backend
from rtd.engine import EngineSettings, open_engine
from rtd.format.definition import TableDefinition
from rtd.format.types import Field, type_from_arrow
from tests.support.iceberg import iceberg_table

_OPTIONS = ("off", "v3", "v2")
_TURN_BATCHES = 20
_COMMITS = 5000
_TABLE_ROWS = 100_000
_COMMIT_ROWS = 100
_SAMPLE_EVERY = 50
# By default a table keeps an hour of commits, which come every 10 s and have two snapshots each.
_SNAPSHOTS_KEPT = 720
_LISTING_PAGE = 1000


async def upserts(run: Run) -> Figures:
    """The upserts of `benchmarks.writes`, to a daemon for each value of `rtd.iceberg`.

    A machine's speed can drift within seconds by far more than publishing costs. So the daemons take short turns, and
    each is suspended outside its own, lest it compact or publish on another's time.
    """
    model = Model()
    inserts = list(model.inserts(run.rows))
    batches = list(model.upserts(run.batches))
    turns = {option: Samples() for option in _OPTIONS}
    async with AsyncExitStack() as stack:
        daemons = {option: await stack.enter_async_context(serve(run.folder / option)) for option in _OPTIONS}
        tables = {}
        for option, served in daemons.items():
            table = tables[option] = await served.db.create_table(
                TABLE, model.key.schema, primary_key=["id"], options={"rtd.iceberg": option}
            )
            await write_all(table, inserts)
            await table.commit()
            await served.settle()
            served.suspend()
        for start in range(0, len(batches), _TURN_BATCHES):
            for option, served in daemons.items():
                with served.resumed(), turns[option].timing():
                    await write_all(tables[option], batches[start : start + _TURN_BATCHES])
        for option, served in daemons.items():
            with served.resumed(), turns[option].timing():
                await tables[option].commit()
        for option, served in daemons.items():
            with served.resumed():
                await check_table(tables[option], model)
            if option != "off":
                _check_published(run.folder / option, model)
    return {f"iceberg-{option}.upserts_per_s": run.rows / sum(turns[option]) for option in _OPTIONS}


class _Sample(NamedTuple):
    """The means since the last sample, and the sizes at this one."""

    requests: float
    written_kib: float
    metadata_kib: float
    folder_kib: float


async def small_commits(run: Run) -> Figures:
    """The second fifth of the commits is the early part, by when old snapshots expire, and the last fifth the late."""
    model = Model()
    warehouse = run.folder / "warehouse"
    folder = warehouse / "default.db" / TABLE / "iceberg"
    fields = tuple(Field(-1, field.name, type_from_arrow(field.type)) for field in model.key.schema)
    options = {"rtd.iceberg": "v3", "snapshot.num-retained.max": str(run.repeats(_SNAPSHOTS_KEPT))}
    samples = []
    async with open_backend(str(warehouse)) as inner:
        backend = _CountingBackend(inner)
        async with open_engine(EngineSettings(str(warehouse), run.folder / "state"), backend=backend) as engine:
            await engine.create_table(TABLE, TableDefinition(fields, ("id",), options=options))
            table = await engine.table(TABLE)
            for batch in model.inserts(_TABLE_ROWS):
                await table.write(batch)
            for _ in range(run.repeats(_COMMITS) // _SAMPLE_EVERY):
                backend.requests = 0
                backend.iceberg_bytes = 0
                for _ in range(_SAMPLE_EVERY):
                    await table.write(model.updates(_COMMIT_ROWS))
                    await table.commit()
                means = backend.requests / _SAMPLE_EVERY, backend.iceberg_bytes / _SAMPLE_EVERY / 1024
                samples.append(
                    _Sample(*means, len((await table.iceberg()).text) / 1024, await _size_kib(inner, folder))
                )
    _check_published(run.folder, model)
    fifth = len(samples) // 5
    return {
        f"{name}.commit_{measure}": statistics.mean(getattr(sample, measure) for sample in part)
        for name, part in (("early", samples[fifth : 2 * fifth]), ("late", samples[-fifth:]))
        for measure in _Sample._fields
    }


async def _size_kib(backend: Backend, folder: Path) -> float:
    path = folder.relative_to(backend.url)
    return sum([entry.size for part in ("metadata", "files") for entry in await backend.list(f"{path}/{part}")]) / 1024


def _check_published(folder: Path, model: Model) -> None:
    rows = iceberg_table(folder / "warehouse" / "default.db" / TABLE).scan().to_arrow()
    model.check(batch for batch in rows.to_batches() if batch.num_rows)


class _CountingBackend:
    """Counts the requests that S3 would get, and the bytes that are written for Iceberg. Callers may reset both."""

    def __init__(self, inner: Backend) -> None:
        self.url = inner.url
        self.creates_atomically = inner.creates_atomically
        self.requests = 0
        self.iceberg_bytes = 0
        self._inner = inner

    async def read(self, path: str, start: int = 0, end: int | None = None) -> bytes:
        self.requests += 1
        return await self._inner.read(path, start, end)

    async def write(self, path: str, data: bytes | memoryview) -> None:
        self._count_write(path, len(data))
        await self._inner.write(path, data)

    async def create(self, path: str, data: bytes) -> None:
        self._count_write(path, len(data))
        await self._inner.create(path, data)

    async def list(self, folder: str) -> Sequence[Entry]:
        entries = await self._inner.list(folder)
        self.requests += 1 + len(entries) // _LISTING_PAGE
        return entries

    async def delete(self, path: str) -> None:
        self.requests += 1
        await self._inner.delete(path)

    def _count_write(self, path: str, size: int) -> None:
        self.requests += 1
        self.iceberg_bytes += size if "/iceberg/" in path else 0
