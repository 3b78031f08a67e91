"""Writing decoded Debezium events, whether a request or a topic brought them."""

import asyncio
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from weakref import WeakValueDictionary

import anyio
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.backoff import Backoff, RetryPolicy
from rtd.codecs.casting.faults import show
from rtd.engine import Engine, OffsetMovedError, Table, WriteResult
from rtd.errors import InvalidInputError, OverloadedError
from rtd.sources.debezium import EventRows
from rtd.sources.debezium.misses import refuse_missed_deletes
from rtd.sources.unchanged import NoEarlierRowError, fill_unchanged

# A lock lasts as long as a write holds it or waits for it.
_locks: WeakValueDictionary[tuple[int, str], asyncio.Lock] = WeakValueDictionary()
# The tables where another write came between a fill and its write. Each event is set when that write has ended.
_overtaken: dict[tuple[int, str], asyncio.Event] = {}
# A table answers a write without rows only if that has a position. A duplicate's position is never stored.
_RECEIPT_ONLY = ("debezium-retry", "")
# PostgreSQL moves a row's largest values out of it until the rest fits in 2 kB, which hardly reaches shorter ones.
_LARGE_ARRAY_LENGTH_MIN = 32
_LARGE_BYTES_MIN = 256


async def write_events(
    engine: Engine,
    table: Table,
    events: EventRows,
    *,
    producer: str | None = None,
    sequence: int | None = None,
    position: tuple[str, str] | None = None,
) -> WriteResult:
    """Write the events atomically. Such writes to a table take turns, so that none makes another's fill stale."""
    async with _locked(engine, table):
        try:
            if not events.need_earlier_rows:
                return await table.write(events.rows, producer=producer, sequence=sequence, position=position)
            return await _fill_and_write(engine, table, events, producer, sequence, position)
        except NoEarlierRowError as error:
            advice = "send the row's snapshot first, or use PostgreSQL's REPLICA IDENTITY FULL or Oracle's lob.enabled"
            raise InvalidInputError(f"{events.place_of_row(error.row)}: {error}; {advice}") from None
        except InvalidInputError as error:
            placed = re.sub(r"^row (\d+)", lambda row: events.place_of_row(int(row[1]) - 1), str(error))
            raise type(error)(placed) from None


@asynccontextmanager
async def _locked(engine: Engine, table: Table) -> AsyncIterator[None]:
    lock = _locks.setdefault((id(engine), table.name), asyncio.Lock())
    with anyio.move_on_after(engine.settings.write_wait_s) as waiting:
        await lock.acquire()
    if waiting.cancelled_caught:
        raise OverloadedError(f"earlier events are still being written to {table.name}; try again shortly")
    try:
        yield
    finally:
        lock.release()


async def wait_for_debezium_retry(engine: Engine, table: Table) -> None:
    """Other writers call this first, so that a steady flow of their writes cannot keep events out for ever."""
    if (done := _overtaken.get((id(engine), table.name))) is not None:
        await done.wait()


async def _fill_and_write(
    engine: Engine,
    table: Table,
    events: EventRows,
    producer: str | None,
    sequence: int | None,
    position: tuple[str, str] | None,
) -> WriteResult:
    """The write counts only if no other has landed since the rows were read. Otherwise they are read again."""
    write = partial(table.write, producer=producer, sequence=sequence)
    latest = None if producer is None else await table.progress(producer)
    if latest is not None and sequence is not None and sequence <= latest:
        # This is a retry, and the rows that filled the original may be gone by now.
        return await write(events.rows.slice(0, 0), position=_RECEIPT_ONLY)
    old_keys = await engine.runtime.compute(partial(events.old_keys, table.schema.primary_keys), events.rows.nbytes)
    backoff = Backoff(RetryPolicy(0.001, 0.1, engine.settings.write_wait_s), engine.runtime.random)
    try:
        while True:
            async with table.view() as view:
                offset = view.offset
            rows = await fill_unchanged(engine, table, events.rows, events.unchanged, old_keys, events.dropped)
            if events.suspects:
                await refuse_missed_deletes(engine, table, events, rows)
            if events.blanks:
                await _refuse_lost_values(engine, table, events, rows, old_keys)
            filled_bytes = max(0, rows.get_total_buffer_size() - events.get_total_buffer_size())
            try:
                with engine.budget.requests.take(filled_bytes):
                    return await write(rows, position=position, if_offset=offset)
            except OffsetMovedError:
                _overtaken.setdefault((id(engine), table.name), asyncio.Event())
                if not await backoff.pause():
                    raise OverloadedError(
                        f"other writes to {table.name} kept landing while earlier rows were being read; try again"
                    ) from None
    finally:
        if (done := _overtaken.pop((id(engine), table.name), None)) is not None:
            done.set()


async def _refuse_lost_values(
    engine: Engine, table: Table, events: EventRows, rows: pa.RecordBatch, old_keys: pa.RecordBatch | None
) -> None:
    """A null that follows a large value has two readings, and the likelier one is that the value did not change."""
    earlier = await fill_unchanged(engine, table, rows, events.blanks, old_keys, events.blanks)
    for name, marks in events.blanks.items():
        if pa.types.is_list(earlier[name].type):
            is_large = pc.greater_equal(pc.list_value_length(earlier[name]), _LARGE_ARRAY_LENGTH_MIN)
        else:
            is_large = pc.greater_equal(pc.binary_length(earlier[name]), _LARGE_BYTES_MIN)
        if (lost := marks & np.asarray(is_large.fill_null(False))).any():
            raise InvalidInputError(
                f"{events.place_of_row(int(lost.argmax()))}, column {show(name)}: null would replace a large value, "
                "but Debezium also sends null if such a value did not change; "
                "give the source table REPLICA IDENTITY FULL"
            )
