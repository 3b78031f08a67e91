"""The scans that feed DuckDB. They run on the event loop, and DuckDB's threads wait for their batches."""

import asyncio
import itertools
import math
import sys
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

import anyio
import pyarrow as pa

from rtd.budget import Budget, IsStuck, Reservation, Share
from rtd.errors import UnavailableError
from rtd.filters import Predicate
from rtd.filters.nodes import FALSE, TRUE, Node, all_of
from rtd.format.schema import TableSchema
from rtd.format.types import INTEGERS, from_stored
from rtd.lake.key_search import FEW_KEYS
from rtd.realtime import ScanPlan, TableView
from rtd.rows.routing import KEY_BYTES_MAX
from rtd.sql.narrowing import Narrowing
from rtd.sql.pushdown import Filters
from rtd.units import KIB, MIB

_Stream = AsyncGenerator[pa.RecordBatch, None]

_LOOKED_UP_KEYS_MAX = 1024
_TESTED_ROWS_MAX = 100_000
_STEP_BYTES = MIB
_BATCH_OVERHEAD_BYTES = 16 * KIB


class OutgrownError(Exception):
    """The query is no small one."""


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
    """The scans of one run of a query. They take a step whenever one of DuckDB's threads asks for rows.

    Only the event loop changes this. `failure` is the first error that a scan raised. They raise `OutgrownError` once
    it is clear that they will read more than `rows_max` rows.
    """

    def __init__(self, budget: Budget, rows_max: float, *, may_stop_early: bool) -> None:
        self.failure: Exception | None = None
        self._share = _Overdraft(budget)
        self._rows_max = rows_max
        self._may_stop_early = may_stop_early
        self._loop = asyncio.get_running_loop()
        self._plans: set[ScanPlan] = set()
        self._ended_rows = 0
        self._started: set[_Stream] = set()
        self._steps: set[anyio.CancelScope] = set()
        self._cancelled = False

    @property
    def is_reading(self) -> bool:
        """Whether DuckDB is waiting for a batch."""
        return bool(self._steps)

    @property
    def rows(self) -> int:
        """How many rows the scans have read, or are sure to."""
        return self._ended_rows + sum(map(self._rows_of, self._plans))

    def check_size(self, more_rows: int = 0) -> None:
        if self.rows + more_rows > self._rows_max:
            raise OutgrownError

    def _rows_of(self, plan: ScanPlan) -> int:
        return max(plan.report.rows_read, 0 if self._may_stop_early else plan.rows_planned)

    async def scan(
        self, view: TableView, columns: list[str], predicate: Predicate | None, hint: Predicate | None
    ) -> _Stream:
        self.check_size(0 if predicate or hint or self._may_stop_early else view.estimate_rows())
        # Under any limit, a scan begins with one read at a time.
        async with view.scan(predicate, columns, sys.maxsize if self._may_stop_early else None) as plan:
            plan.share = self._share
            plan.expect_repeats()
            if hint:
                plan.skip_by(hint)
            self._plans.add(plan)
            async for batch in plan:
                self.check_size()
                yield batch
            self._plans.remove(plan)
            self._ended_rows += plan.report.rows_read

    def pull(self, scan: _Stream) -> Iterator[pa.RecordBatch]:
        """The scan's batches, for one of DuckDB's threads, which blocks while the event loop gets each."""
        has_more = True
        while has_more:
            batches, has_more = asyncio.run_coroutine_threadsafe(self._step(scan), self._loop).result()
            yield from batches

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

    async def _step(self, scan: _Stream) -> tuple[list[pa.RecordBatch], bool]:
        """The next batches, and whether more may follow."""
        if not self._cancelled:
            self._started.add(scan)
            with anyio.CancelScope() as step:
                self._steps.add(step)
                try:
                    return await self._gather(scan)
                except Exception as error:
                    self.failure = self.failure or error
                    raise
                finally:
                    self._steps.remove(step)
        raise UnavailableError("the query was stopped")

    async def _gather(self, scan: _Stream) -> tuple[list[pa.RecordBatch], bool]:
        """A step costs as much as a small batch, so it takes several of those."""
        batches = []
        size = 0
        async for batch in scan:
            batches.append(batch)
            size += batch.get_total_buffer_size() + _BATCH_OVERHEAD_BYTES
            if self._may_stop_early or size >= _STEP_BYTES:
                return batches, True
        self._started.remove(scan)
        return batches, False


class ViewSource:
    """A view of a table in one run of a query. DuckDB's threads call `read`, and the rest runs on the event loop."""

    def __init__(self, view: TableView, scans: Scans, narrowing: Narrowing) -> None:
        self.schema = view.schema.arrow
        self.rows = max(1, view.estimate_rows())
        self._view = view
        self._scans = scans
        self._narrowing = narrowing

    def read(self, columns: list[str], filters: Filters) -> Iterator[pa.RecordBatch]:
        return self._scans.pull(self._watched(columns, filters))

    async def _watched(self, columns: list[str], filters: Filters) -> _Stream:
        schema = self._view.schema
        narrowing = self._narrowing
        joined = narrowing.conditions(ordered_by={*schema.key_names[:1], *schema.partition_keys})
        tested = [term for term in filters.terms if not filters.is_only_scan or self._is_worth_testing(term)]
        hints = [term for term in filters.terms if term not in tested]
        if (condition := all_of([*tested, *joined])) is not FALSE:
            async with aclosing(self._batches(columns, _predicate(condition), _predicate(all_of(hints)))) as batches:
                async for batch in batches:
                    if filters.is_only_scan:
                        narrowing.watch(batch)
                    yield batch
        if filters.is_only_scan:
            narrowing.finish()

    def _is_worth_testing(self, term: Node) -> bool:
        """DuckDB tests a row faster than rtd drops one, so any other term only rules out files and row groups.

        A small table's keys may narrow a join, a key's term spares a merge, and an equality is apt to leave few rows.
        """
        schema = self._view.schema
        if self.rows <= _TESTED_ROWS_MAX or term.columns.keys() <= {*schema.primary_keys, *schema.partition_keys}:
            return True
        return any(term.candidates(name) is not None for name in term.columns)

    def _batches(self, columns: list[str], predicate: Predicate | None, hint: Predicate | None) -> _Stream:
        # A lookup decodes whole rows, which for many keys pays only if most of each is wanted.
        keys_max = _LOOKED_UP_KEYS_MAX if 2 * len(columns) > len(self.schema) else FEW_KEYS
        if predicate and (keys := _named_keys(self._view.schema, predicate, keys_max)) is not None:
            return self._look_up(keys, predicate, columns)
        return self._scans.scan(self._view, columns, predicate, hint)

    async def _look_up(self, keys: pa.RecordBatch, predicate: Predicate, columns: list[str]) -> _Stream:
        async with aclosing(self._view.lookup(keys)) as found:
            async for batch in found:
                mask = predicate.mask(batch)
                yield batch.select(columns) if mask.true_count == len(mask) else batch.select(columns).filter(mask)


def _predicate(condition: Node) -> Predicate | None:
    return None if condition is TRUE else Predicate(condition)


def _named_keys(schema: TableSchema, predicate: Predicate, keys_max: int) -> pa.RecordBatch | None:
    """The primary keys that a row must have to pass, if they are few and a lookup is sure to take them."""
    fields = [schema.field(name) for name in schema.primary_keys]
    choices = []
    for field in fields:
        values = predicate.candidates(field.name) if field.type.root in (*INTEGERS, "DATE", "STRING") else None
        if not values or None in values:
            return None
        if field.type.root == "STRING" and 8 * len(fields) * max(len(str(value)) for value in values) > KEY_BYTES_MAX:
            return None
        choices.append(values)
    if not fields or math.prod(map(len, choices)) > keys_max:
        return None
    columns = zip(*itertools.product(*choices), strict=True)
    arrays = [from_stored(list(values), field.type) for field, values in zip(fields, columns, strict=True)]
    return pa.record_batch(arrays, names=list(schema.primary_keys))
