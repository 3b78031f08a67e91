"""A view of a table as an Arrow dataset, which is how DuckDB hands over the columns and the filter that it needs."""

import asyncio
from collections.abc import AsyncGenerator, Iterator
from dataclasses import dataclass

import anyio
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.dataset

from rtd.budget import Budget, IsStuck, Reservation, Share
from rtd.errors import UnavailableError
from rtd.realtime import TableView
from rtd.sql.pushdown import push_down

_Stream = AsyncGenerator[pa.RecordBatch, None]


class _Overdraft(Share):
    """A query's scans count their memory but never wait for it, as DuckDB may keep one open until another ends."""

    def __init__(self, budget: Budget) -> None:
        # A scan sizes its reads by the limit.
        super().__init__(budget.scans.name, budget.scans.limit, budget.cache, None)
        self._scans = budget.scans

    async def reserve(self, size: int, is_stuck: IsStuck | None = None, *_: object, **__: object) -> Reservation:
        return self._scans.take(min(size, self._scans.limit), is_stuck)

    def reserve_spare(self, size: int, is_stuck: IsStuck | None = None) -> Reservation | None:
        return self._scans.reserve_spare(size, is_stuck)

    def take(self, size: int, is_stuck: IsStuck | None = None) -> Reservation:
        return self._scans.take(size, is_stuck)


class Scans:
    """The scans of one query. They run on the event loop, one step for each batch that DuckDB's threads ask for.

    Only the event loop changes this. `failure` is the first error that a scan raised.
    """

    def __init__(self, budget: Budget) -> None:
        self.share = _Overdraft(budget)
        self.failure: Exception | None = None
        self._loop = asyncio.get_running_loop()
        self._started: set[_Stream] = set()
        self._steps: set[anyio.CancelScope] = set()
        self._cancelled = False

    def pull(self, scan: _Stream) -> Iterator[pa.RecordBatch]:
        """The scan's batches, for one of DuckDB's threads, which blocks while the event loop gets each."""
        while (batch := asyncio.run_coroutine_threadsafe(self._step(scan), self._loop).result()) is not None:
            yield batch

    def cancel(self) -> None:
        """Fail every step, under way or yet to come, so that DuckDB's threads return."""
        self._cancelled = True
        for step in self._steps:
            step.cancel()

    async def close(self) -> None:
        """Close the scans that DuckDB did not read to their end. It must have stopped."""
        with anyio.CancelScope(shield=True):
            while self._started:
                await self._started.pop().aclose()

    async def _step(self, scan: _Stream) -> pa.RecordBatch | None:
        if not self._cancelled:
            self._started.add(scan)
            with anyio.CancelScope() as step:
                self._steps.add(step)
                try:
                    return await anext(scan, None)
                except Exception as error:
                    self.failure = self.failure or error
                    raise
                finally:
                    self._steps.remove(step)
        raise UnavailableError("the query was stopped")


class ViewDataset(pyarrow.dataset.Dataset):  # type: ignore[misc]
    """DuckDB pushes filters only to subclasses of Arrow's dataset, and uses only these two of its members."""

    def __init__(self, view: TableView, scans: Scans) -> None:
        self._view = view
        self._scans = scans

    @property
    def schema(self) -> pa.Schema:
        return self._view.schema.arrow

    def scanner(self, columns: list[str] | None = None, filter: pc.Expression | None = None) -> "_Scanner":
        schema = pa.schema([self.schema.field(name) for name in (self.schema.names if columns is None else columns)])
        return _Scanner(schema, self._batches(schema.names, filter))

    def _batches(self, columns: list[str], condition: pc.Expression | None) -> Iterator[pa.RecordBatch]:
        """DuckDB does not look at a pushed filter again. rtd's scan narrows the rows, and the filter itself decides."""
        where, tested = (None, set()) if condition is None else push_down(condition, self._view.schema)
        needed = [name for name in self.schema.names if name in tested or name in columns]
        for batch in self._scans.pull(self._scan(where, needed or self.schema.names[:1])):
            if condition is None:
                yield batch.select(columns)
            else:
                yield from pa.Table.from_batches([batch]).filter(condition).select(columns).to_batches()

    async def _scan(self, where: str | None, columns: list[str]) -> _Stream:
        async with self._view.scan(where, columns, None) as scan:
            scan.share = self._scans.share
            async for batch in scan:
                yield batch


@dataclass(frozen=True)
class _Scanner:
    schema: pa.Schema
    batches: Iterator[pa.RecordBatch]

    def to_reader(self) -> pa.RecordBatchReader:
        return pa.RecordBatchReader.from_batches(self.schema, self.batches)
