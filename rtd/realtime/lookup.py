"""Rows by primary key, across memory, level 0 and the levels above."""

from collections.abc import AsyncGenerator
from contextlib import ExitStack, aclosing
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rtd.format.buckets import BucketId
from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.schema import TableSchema
from rtd.format.types import to_stored
from rtd.format.words import as_arrow
from rtd.lake.bucket_lookup import BucketLookup, TooWideError, cached_lookup
from rtd.lake.point_reads import FEW_KEYS, NotCachedError
from rtd.lake.report import ScanReport, SourceReport
from rtd.lake.version import Version
from rtd.realtime.memory import may_have_key
from rtd.realtime.read_ahead import Job, Step, read_ahead
from rtd.rows.batches import concat, retractions, size_of
from rtd.rows.casting import conform_keys
from rtd.rows.keys import Key
from rtd.rows.order import rank
from rtd.rows.routing import check_key_sizes, route
from rtd.units import KIB

if TYPE_CHECKING:
    from rtd.realtime.view import TableView

Wanted = list[tuple[BucketId, pa.RecordBatch]]

# No more than this is copied out of the cache on the event loop, and without a reservation.
_AT_ONCE_BYTES_MAX = 256 * KIB
_GUESSED_ROW_BYTES = 4 * KIB


def locate_keys(
    keys: pa.Table | pa.RecordBatch, schema: TableSchema, version: Version
) -> tuple[pa.RecordBatch, Wanted]:
    """The checked keys, and those to look for in each bucket. If rtd cannot tell their bucket, any may have them."""
    rows = conform_keys(keys, schema)
    check_key_sizes(rows, schema)
    is_hashed = version.hashes_keys(schema)
    if not is_hashed and not set(schema.partition_keys) <= set(schema.primary_keys):
        return rows, [(bucket, rows) for bucket in version.buckets]
    order, buckets = route(rows, schema)
    wanted = [(bucket, rows if order is None else rows.take(as_arrow(order[at]))) for bucket, at in buckets]
    if is_hashed:
        return rows, wanted
    return rows, [
        (other, part) for bucket, part in wanted for other in version.buckets if other.partition == bucket.partition
    ]


async def lookup(view: "TableView", wanted: Wanted) -> AsyncGenerator[pa.RecordBatch, None]:
    """The rows that exist, each once, in no particular order, and in batches that fit the budget. Close it when done.

    A few keys whose rows are cached or in memory are answered in one batch, with no task and no wait.
    """
    if sum(keys.num_rows for _, keys in wanted) <= FEW_KEYS:
        rows, wanted = await _at_once(view, wanted)
        if rows is not None:
            yield rows
    if wanted:
        budget = view.table.budget
        with ExitStack() as held:
            jobs = [Job(4 * size_of(keys), partial(_locate, view, bucket, keys, held)) for bucket, keys in wanted]
            async with aclosing(read_ahead(jobs, budget.scans, budget.results)) as batches:
                async for rows in batches:
                    yield rows


async def _at_once(view: "TableView", wanted: Wanted) -> tuple[pa.RecordBatch | None, Wanted]:
    """The rows of the buckets that need no I/O and no merge, and the buckets that do."""
    found: list[pa.RecordBatch] = []
    left: Wanted = []
    room = _AT_ONCE_BYTES_MAX
    for bucket, keys in wanted:
        try:
            rows, size = _newest_rows(view, bucket, keys, await _in_memory(view, bucket, keys))
        except NotCachedError:
            left.append((bucket, keys))
            continue
        if size > room:
            left.append((bucket, keys))
        else:
            found += rows
            room -= size
    # Even one row is copied, since a slice would keep its whole row group alive, and pass for that large.
    return pa.concat_batches(found) if found else None, left


def _newest_rows(
    view: "TableView", bucket: BucketId, wanted: pa.RecordBatch, in_memory: pa.RecordBatch | None
) -> tuple[list[pa.RecordBatch], int]:
    """The live rows of a few keys, and a bound on their size. Raises `NotCachedError`."""
    schema = view.engine.schema
    keys = dict.fromkeys(_keys_of(wanted, schema))
    if in_memory is None:
        return cached_lookup(view.table, view.engine, bucket, view.files(bucket), list(keys))
    if not view.engine.newest_wins:
        raise NotCachedError
    newest = {key: row for row, key in enumerate(_keys_of(in_memory, schema))}
    others = [key for key in keys if key not in newest]
    rows, size = cached_lookup(view.table, view.engine, bucket, view.files(bucket), others)
    is_gone = retractions(in_memory)
    values = in_memory.select(schema.arrow.names)
    return [*rows, *(values.slice(row, 1) for row in newest.values() if not is_gone[row])], size + size_of(values)


def _keys_of(rows: pa.RecordBatch, schema: TableSchema) -> list[Key]:
    return list(zip(*[to_stored(rows.column(name)) for name in schema.key_names], strict=True))


async def _locate(view: "TableView", bucket: BucketId, wanted: pa.RecordBatch, held: ExitStack) -> Step:
    reader = await view.reader(bucket, None, ScanReport())
    keys = await view.table.runtime.compute(partial(reader.distinct_keys, wanted), 16 * wanted.num_rows)
    runs = []
    if (in_memory := await _in_memory(view, bucket, wanted)) is not None:
        # The copy of uncommitted rows counts with them.
        held.enter_context(view.table.budget.buffers.take(size_of(in_memory)))
        runs = await view.runs(bucket, reader, in_memory)
    located = await BucketLookup.locate(view.table, reader, keys, runs)
    bytes_max = view.table.budget.scans.limit // 12

    def job(part: slice, allowance: int) -> Job:
        """How wide the rows are shows only as they are read. If they pass the allowance, the job is made anew."""
        is_limited = part.stop - part.start > 1

        async def run() -> Step:
            nonlocal is_limited
            try:
                rows = await located.rows(part, allowance if is_limited else None)
            except TooWideError:
                if allowance < bytes_max:
                    return Step(then=[job(part, bytes_max)])
                middle = (part.start + part.stop) // 2
                return Step(then=[job(slice(part.start, middle), allowance), job(slice(middle, part.stop), allowance)])
            is_limited = False  # If it runs again, it must give the same rows.
            return Step(rows)

        return Job(3 * allowance, run)

    return Step(then=[job(slice(0, len(keys)), min(_GUESSED_ROW_BYTES * len(keys), bytes_max))])


async def _in_memory(view: "TableView", bucket: BucketId, wanted: pa.RecordBatch) -> pa.RecordBatch | None:
    """The uncommitted versions of these keys that can matter, oldest first, with the system columns."""
    stored = await view.stored(bucket, None, SourceReport())
    if not stored:
        return None
    schema = view.engine.schema
    count = sum(map(len, stored))
    keys = wanted.select(schema.key_names) if schema.partition_keys else wanted
    if wanted.num_rows == 1 and view.engine.newest_wins:
        search = partial(_last_in_memory, stored, keys)
        rows = await view.table.runtime.compute(search, count // 8 + 512 * len(stored))
    else:
        search = partial(_all_in_memory, stored, keys)
        rows = await view.table.runtime.compute(search, 16 * wanted.num_rows + count)
    return None if rows is None or not rows.num_rows else view.to_query(rows, (*SYSTEM_FIELDS, *schema.fields))


def _last_in_memory(stored: list[pa.RecordBatch], wanted: pa.RecordBatch) -> pa.RecordBatch | None:
    for batch in reversed(stored):
        (hits,) = may_have_key(batch, wanted).nonzero()
        if len(hits):
            return batch.slice(int(hits[-1]), 1)
    return None


def _all_in_memory(stored: list[pa.RecordBatch], wanted: pa.RecordBatch) -> pa.RecordBatch:
    names = wanted.schema.names
    positions = np.flatnonzero(may_have_key(concat([batch.select(names) for batch in stored]), wanted))
    starts = np.cumsum([0, *map(len, stored)])
    cuts = positions.searchsorted(starts)
    parts = [stored[at].take(positions[cuts[at] : cuts[at + 1]] - starts[at]) for at in np.flatnonzero(np.diff(cuts))]
    rows = concat(parts) if parts else stored[0].slice(0, 0)
    if len(names) == 1 or wanted.num_rows == 1 or not parts:
        return rows
    # Each column matched some key, but perhaps not the same one.
    codes = rank([pa.concat_arrays([rows.column(name), wanted.column(name)]) for name in names]).codes
    return rows.filter(np.isin(codes[: rows.num_rows], codes[rows.num_rows :]))
