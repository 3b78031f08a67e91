"""Whether a revision's rows, written like any others, would leave each key just as the revision says.

Under plain `deduplicate` they always do. Under other engines and options it depends on the rows: a new key or a higher
sequence is fine, a smaller maximum or a null in a partial update is not. So the engine is tried on the old rows.
"""

from collections.abc import Sequence
from contextlib import aclosing
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa

from rtd.engine.conflicts import KeySet
from rtd.format.data_files import SYSTEM_FIELDS
from rtd.format.support import column_functions
from rtd.format.words import as_arrow
from rtd.lake.bucket_reader import ScanReport, SourceReport, live
from rtd.realtime import TableView
from rtd.rows.batches import Changes, concat, keep, retractions, size_of
from rtd.rows.merging import MergeEngine, merge_engine
from rtd.staging.revising import keys_by_bucket

_ROWS_AT_ONCE = 16 * 1024


async def is_exact_as_a_write(view: TableView, parts: Sequence[Changes]) -> bool:
    options = view.schema.options
    is_deduplicate = options.merge_engine == "deduplicate"
    # Some engines' readers fail on the deletes of `remove-record-on-delete`, so those do not count as a way.
    if any(part.has_retractions for part in parts) and (options.ignore_delete or not is_deduplicate):
        return False
    if is_deduplicate and not options.sequence_fields:
        return True
    for part in parts:
        for start in range(0, part.rows.num_rows, _ROWS_AT_ONCE):
            if not await _merges_exactly(view, part.slice(start, start + _ROWS_AT_ONCE)):
                return False
    return True


async def _merges_exactly(view: TableView, new: Changes) -> bool:
    schema = view.schema
    keys = new.rows.select(schema.primary_keys)
    async with aclosing(view.lookup(keys)) as batches:
        old = [Changes(rows, None) async for rows in batches if rows.num_rows]
    # Floats are rounded at each step, so these two depend on which of the stored versions a compaction folds first.
    if old and schema.options.folds and {"sum", "product"}.intersection(column_functions(schema).values()):
        return False
    if sum(part.rows.num_rows for part in old) < keys.num_rows and await _has_retractions(view, keys):
        return False
    engine = merge_engine(replace(schema, partition_keys=()))  # It then merges rows of all partitions at once.
    size = sum(size_of(part.rows) for part in (*old, new))
    return await view.table.runtime.compute(partial(_gives_new_rows, engine, old, new), size)


def _gives_new_rows(engine: MergeEngine, old: Sequence[Changes], new: Changes) -> bool:
    rows = _stored(new, engine, sequence=1)
    merged = engine.merge(concat([*(_stored(part, engine, sequence=0) for part in old), *engine.runs(rows)]))
    names = engine.schema.arrow.names
    # A merge leaves the only version of a key as it is, so this just sorts the new rows.
    return bool(live(merged).select(names).equals(live(engine.merge(rows)).select(names)))


def _stored(changes: Changes, engine: MergeEngine, sequence: int) -> pa.RecordBatch:
    count = changes.rows.num_rows
    kinds = np.zeros(count, np.int8) if changes.kinds is None else changes.kinds
    columns = [as_arrow(np.full(count, sequence, np.int64)), pa.array(kinds), *changes.rows.columns]
    fields = [*(field.arrow for field in SYSTEM_FIELDS), *engine.schema.arrow]
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema(fields))


async def _has_retractions(view: TableView, keys: pa.RecordBatch) -> bool:
    """Whether a retraction of any of these keys may be stored. No lookup shows it, yet it may outrank a new row."""
    runtime = view.table.runtime
    wanted = KeySet([keys], view.schema, runtime)
    if view.uncommitted:
        view = replace(view, uncommitted=await view.uncommitted.narrowed(keys))
    for bucket, sought in await runtime.compute(partial(keys_by_bucket, keys, view.schema), 16 * keys.num_rows):
        for rows in await view.stored(bucket, None, SourceReport()):
            are_retractions = retractions(rows)
            if are_retractions.any() and await wanted.touches(keep(rows.select(keys.schema.names), are_retractions)):
                return True
        if any(file.retractions != 0 for file in view.files(bucket).files):
            reader = await view.reader(bucket, (), ScanReport())
            if await reader.locate(sought, [file for file in reader.files if file.file.retractions != 0]):
                return True
    return False
