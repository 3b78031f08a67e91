"""Rows by primary key, across memory, level 0 and the levels above.

There are two paths. A few keys whose rows are in memory or cached are answered *at once*, on the event loop. All other
keys are grouped by bucket, and found by jobs that `read_ahead` runs.
"""

from collections.abc import AsyncGenerator, Callable, Iterable, Mapping
from contextlib import ExitStack, aclosing
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

import numpy as np
import pyarrow as pa

from rtd.codecs.casting import conform_keys
from rtd.codecs.casting.tables import target_of
from rtd.format.buckets import BucketId
from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.schema import TableSchema
from rtd.format.types import INTEGERS, to_stored
from rtd.format.words import as_arrow
from rtd.lake.bucket_lookup import BucketLookup, NotCachedError, TooWideError, cached_lookup
from rtd.lake.bucket_reader import ScanReport, SourceReport
from rtd.lake.key_search import FEW_KEYS
from rtd.lake.version import Version
from rtd.realtime.memory import may_have_key, positions_with_keys
from rtd.realtime.read_ahead import Job, Step, read_ahead
from rtd.rows.batches import concat, empty, retractions, size_of
from rtd.rows.keys import Key
from rtd.rows.order import rank
from rtd.rows.routing import KEY_BYTES_MAX, check_key_sizes, route, route_keys
from rtd.tasks import drop_tracebacks
from rtd.units import KIB

if TYPE_CHECKING:
    from rtd.realtime.view import TableView


# No more than this is copied out of the cache on the event loop, and without a reservation.
_AT_ONCE_BYTES_MAX = 256 * KIB
_GUESSED_ROW_BYTES = 4 * KIB


async def lookup(view: "TableView", keys: pa.Table | pa.RecordBatch) -> AsyncGenerator[pa.RecordBatch, None]:
    """The rows that exist, each once, in no particular order, and in batches that fit the budget. Close it when done.

    A few keys whose rows are cached or in memory are answered in one batch, with no task and no wait.
    """
    compute = view.table.runtime.compute
    schema = view.engine.schema
    with view.ticket:
        is_few = keys.num_rows <= FEW_KEYS
        keys = _checked(keys, schema) if is_few else await compute(partial(_checked, keys, schema), 16 * keys.num_rows)
        if is_few and _can_route(view):
            found, left = await _at_once(view, zip(*map(to_stored, keys.columns), strict=True), lambda: keys)
            if found:
                # Even one row is copied, since a slice would keep its whole row group alive, and pass for that large.
                yield pa.concat_batches(found)
            if not left:
                return
            keys = keys.take(as_arrow(np.array(left)))
        wanted = await compute(partial(_by_bucket, keys, schema, view.version), 16 * keys.num_rows)
        if view.uncommitted:
            view = replace(view, uncommitted=await view.uncommitted.narrowed(keys))
        budget = view.table.budget
        with ExitStack() as held:
            jobs = [Job(4 * size_of(part), partial(_locate, view, bucket, part, held)) for bucket, part in wanted]
            async with aclosing(read_ahead(jobs, budget.scans, budget.results, view.table.storage.stall)) as batches:
                async for rows in batches:
                    yield rows


async def row_at_once(view: "TableView", key: Mapping[str, object]) -> pa.RecordBatch | None:
    """The row of one key, or an empty batch. It is `None` if that takes a cast, I/O or a merge.

    The key stays out of Arrow, whose fixed costs would be a third of the whole. The row is a slice, not to be kept.
    """
    schema = view.engine.schema
    stored = _as_stored(key, schema)
    if stored is None or not _can_route(view):
        return None
    found, left = await _at_once(view, [stored], lambda: target_of(schema).key_shortcut.batch([key]))
    if left:
        return None
    return found[0] if found else empty(schema.arrow)


def _as_stored(key: Mapping[str, object], schema: TableSchema) -> Key | None:
    """The key, if it has just the primary key's columns, and each is a string or an integer that surely fits."""
    values: list[int | str] = []
    for name in schema.primary_keys:
        value = key.get(name)
        kind = schema.by_name[name].type
        if type(value) is int:
            fits = kind.root in INTEGERS and value.bit_length() < kind.arrow.bit_width
        elif type(value) is str:
            fits = kind.root == "STRING" and 4 * len(value) <= KEY_BYTES_MAX
        else:
            return None
        if not fits:
            return None
        values.append(value)
    return tuple(values) if values and len(values) == len(key) else None


def _checked(keys: pa.Table | pa.RecordBatch, schema: TableSchema) -> pa.RecordBatch:
    rows = conform_keys(keys, schema)
    check_key_sizes(rows, schema)
    return rows


def _names_partition(schema: TableSchema) -> bool:
    """Whether a primary key says which partition its row is in. Other engines can make tables where it does not."""
    return all(name in schema.primary_keys for name in schema.partition_keys)


def _can_route(view: "TableView") -> bool:
    """Whether a primary key tells which one bucket its row is in."""
    return view.version.hashes_keys(view.engine.schema) and _names_partition(view.engine.schema)


def _by_bucket(keys: pa.RecordBatch, schema: TableSchema, version: Version) -> list[tuple[BucketId, pa.RecordBatch]]:
    """The keys to look for in each bucket. If rtd cannot tell their bucket, any may have them."""
    if not _names_partition(schema):
        return [(bucket, keys) for bucket in version.buckets]
    order, buckets = route(keys, schema)
    wanted = [(bucket, keys if order is None else keys.take(as_arrow(order[at]))) for bucket, at in buckets]
    if version.hashes_keys(schema):
        return wanted
    return [
        (other, part) for bucket, part in wanted for other in version.buckets if other.partition == bucket.partition
    ]


async def _at_once(
    view: "TableView", keys: Iterable[Key], as_batch: Callable[[], pa.RecordBatch]
) -> tuple[list[pa.RecordBatch], list[int]]:
    """The rows of those keys that need no I/O and no merge, as slices, and the positions of the keys that do.

    Each call into Arrow costs as much as Python takes for a key, so a few keys are handled as Python's values.
    """
    schema = view.engine.schema
    positions = {key: at for at, key in enumerate(keys)}
    found: list[pa.RecordBatch] = []
    left: list[int] = []
    memory = view.uncommitted
    if memory and (newest := memory.newest(positions)):
        memory = newest.rest
        for key, row in newest.rows.items():
            at = positions.pop(key)
            if not view.engine.newest_wins:
                left.append(at)
            elif row is not None:
                found.append(row)
    elif memory:
        memory = await memory.narrowed(as_batch())
    room = _AT_ONCE_BYTES_MAX
    for bucket, primary_keys in route_keys(positions, schema).items():
        in_memory = None
        if memory and (stored := await memory.read(bucket, view.version.offsets, None, SourceReport())):
            places = np.array([positions[key] for key in primary_keys])
            batch = as_batch()
            in_memory = await _versions_in(view, stored, batch if len(batch) == 1 else batch.take(as_arrow(places)))
        try:
            rows, size = _newest_rows(view, bucket, primary_keys, in_memory)
        except NotCachedError:
            rows = []
            size = room + 1
        if size > room:
            left += [positions[key] for key in primary_keys]
        else:
            found += rows
            room -= size
    return found, left


def _newest_rows(
    view: "TableView", bucket: BucketId, primary_keys: list[Key], in_memory: pa.RecordBatch | None
) -> tuple[list[pa.RecordBatch], int]:
    """The live rows of a few distinct keys, and about their size. Raises `NotCachedError`."""
    schema = view.engine.schema
    keys = primary_keys
    if schema.partition_keys:
        places = [schema.primary_keys.index(name) for name in schema.key_names]
        keys = [tuple(key[at] for at in places) for key in primary_keys]
    if in_memory is None:
        return cached_lookup(view.table, view.engine, bucket, view.files(bucket), keys)
    if not view.engine.newest_wins:
        raise NotCachedError
    columns = [to_stored(in_memory.column(name)) for name in schema.key_names]
    newest = {key: row for row, key in enumerate(zip(*columns, strict=True))}
    others = [key for key in keys if key not in newest]
    rows, size = cached_lookup(view.table, view.engine, bucket, view.files(bucket), others)
    is_gone = retractions(in_memory)
    values = in_memory.select(schema.arrow.names)
    return [*rows, *(values.slice(row, 1) for row in newest.values() if not is_gone[row])], size + size_of(values)


async def _locate(view: "TableView", bucket: BucketId, wanted: pa.RecordBatch, held: ExitStack) -> Step:
    """The first job of a bucket, which finds where the keys' rows are. The jobs that follow from it read them."""
    reader = await view.reader(bucket, None, ScanReport())
    keys = await view.table.runtime.compute(partial(reader.distinct_keys, wanted), 16 * wanted.num_rows)
    runs = []
    stored = await view.stored(bucket, None, SourceReport())
    if (in_memory := await _versions_in(view, stored, wanted)) is not None:
        # This copy of uncommitted rows is counted in the buffers, as the rows themselves are.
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
            except TooWideError as error:
                drop_tracebacks(error)
                if allowance < bytes_max:
                    return Step(then=[job(part, bytes_max)])
                middle = (part.start + part.stop) // 2
                return Step(then=[job(slice(part.start, middle), allowance), job(slice(middle, part.stop), allowance)])
            is_limited = False  # If it runs again, it must give the same rows.
            return Step(rows)

        return Job(3 * allowance, run)

    return Step(then=[job(slice(0, len(keys)), min(_GUESSED_ROW_BYTES * len(keys), bytes_max))])


async def _versions_in(
    view: "TableView", stored: list[pa.RecordBatch], wanted: pa.RecordBatch
) -> pa.RecordBatch | None:
    """The versions of these keys that can matter among a bucket's uncommitted rows, with the system columns."""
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
    parts = [stored[at].take(as_arrow(positions)) for at, positions in positions_with_keys(stored, wanted)]
    rows = concat(parts) if parts else stored[0].slice(0, 0)
    if len(names) == 1 or wanted.num_rows == 1 or not parts:
        return rows
    # Each column matched some key, but perhaps not the same one.
    codes = rank([pa.concat_arrays([rows.column(name), wanted.column(name)]) for name in names]).codes
    return rows.filter(np.isin(codes[: rows.num_rows], codes[rows.num_rows :]))
