"""Every check that a write must pass. Nothing that passes can fail later, in a store, a replay, a merge or a flush."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.codecs.casting import conform
from rtd.errors import InvalidInputError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.format.schema import TableSchema
from rtd.format.words import flags
from rtd.rows.batches import Changes
from rtd.rows.merging import MergeEngine
from rtd.rows.routing import check_key_sizes, check_partitions


def admit(
    data: pa.Table | pa.RecordBatch, engine: MergeEngine, *, delete: bool = False, kinds: NDArray[Any] | None = None
) -> Changes:
    schema = engine.schema
    if kinds is not None:
        data = data.append_column(KIND_COLUMN, pa.array(KIND_SPELLINGS).take(kinds.astype(np.int8)))
    if delete and not schema.primary_keys:
        raise InvalidInputError("the table has no primary key, so its rows cannot be deleted")
    changes = conform(data, schema, delete=delete)
    if changes.kinds is not None and not schema.primary_keys:
        row = int(np.flatnonzero(changes.kinds)[0])
        kind = KIND_SPELLINGS[changes.kinds[row]]
        raise InvalidInputError(f"row {row + 1}, column {KIND_COLUMN!r}: a table without a primary key takes no {kind}")
    if changes.kinds is not None:
        engine.check(changes.rows, changes.kinds)
    if changes.kinds is not None and not schema.options.ignore_delete:
        for name in schema.options.sequence_fields:
            # Other NOT NULL columns of a retraction may be filled with a zero, but here that would decide who wins.
            if not schema.field(name).type.nullable:
                _refuse_all_null(data, [name], f"column {name!r} is NOT NULL, and sequence.field orders rows by it")
        if delete:
            _refuse_idle_deletes(data, schema)
    check_key_sizes(changes.rows, schema)
    check_partitions(changes.rows, schema)
    return changes


def _refuse_idle_deletes(data: pa.Table | pa.RecordBatch, schema: TableSchema) -> None:
    """On some tables a key alone deletes nothing. Whoever asked for a delete must not be told that it was done."""
    options = schema.options
    if options.sequence_fields:
        needed = options.sequence_fields
        reason = f"a delete needs column {needed[0]!r} besides the key, since sequence.field orders rows by it"
    elif options.merge_engine != "deduplicate" and not options.remove_on_delete:
        needed = tuple(name for name in schema.by_name if name not in schema.primary_keys)
        reason = (
            f"a delete here retracts values, and has none; {options.merge_engine}.remove-record-on-delete removes rows"
        )
    else:
        return
    _refuse_all_null(data, needed, reason)


def _refuse_all_null(data: pa.Table | pa.RecordBatch, names: Sequence[str], reason: str) -> None:
    wanted = set(map(str.lower, names))
    idle = np.ones(data.num_rows, np.bool_)
    for name, column in zip(data.schema.names, data.columns, strict=True):
        if name.lower() in wanted:
            idle &= flags(column.is_null())
    if idle.any():
        raise InvalidInputError(f"row {idle.argmax() + 1}: {reason}")
