"""Refuses the deletes that would leave their row in place, because they rest on a filler. See `fillers`."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from rtd.codecs.casting.faults import show
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.rows.batches import as_batch
from rtd.rows.order import Indices, Mask, rank
from rtd.sources.debezium.rows import EventRows
from rtd.sources.unchanged import are_deletes, key_codes, latest_before, look_up

_CAUSE = (
    "Debezium fills the columns of before that are outside the replica identity, "
    "so give the source table REPLICA IDENTITY FULL"
)


async def refuse_missed_deletes(engine: Engine, table: Table, events: EventRows, rows: pa.RecordBatch) -> None:
    """`rows` are the events' rows, with their placeholders filled. The verdict is stale after any other write."""
    schema = table.schema
    key = schema.primary_keys
    sequence = [name for name in schema.options.sequence_fields if name not in key]
    compute = engine.runtime.compute
    is_suspect = np.logical_or.reduce(list(events.suspects.values()))
    stored = await look_up(table, rows.select(key).filter(is_suspect), sequence, engine.budget.request_bytes_max)
    misses, loses = await compute(partial(_outcomes, schema, rows, as_batch(stored)), rows.nbytes)
    for name in sequence:
        if name in events.suspects and (lost := loses & events.suspects[name]).any():
            raise InvalidInputError(
                f"{events.place_of_row(int(lost.argmax()))}: the delete would leave its row, which is later by "
                f"sequence.field {show(name)}. {_CAUSE}, or order by an added field such as __lsn"
            )
    in_doubt = np.column_stack([events.suspects.get(name, np.zeros_like(misses)) for name in key])
    misses &= in_doubt.any(axis=1)
    for pattern in np.unique(in_doubt[misses], axis=0):
        known = [name for name, is_doubted in zip(key, pattern, strict=True) if not is_doubted]
        chosen = misses & (in_doubt == pattern).all(axis=1)
        # A delete that is sent again finds no row either, so it is at fault only if its row is under another key.
        if known:
            relatives = await _rows_like(engine, table, rows.select(known).filter(chosen))
            chosen &= await compute(partial(_leave_a_row, rows, events.events, relatives, known), rows.nbytes)
        if chosen.any():
            doubted = ", ".join(name for name in key if name not in known)
            found = f"although one has its {', '.join(known)}" if known else "which looks made up"
            raise InvalidInputError(
                f"{events.place_of_row(int(chosen.argmax()))}: no row has the {doubted} of this event's before image, "
                f"{found}. {_CAUSE}"
            )


def _outcomes(schema: TableSchema, rows: pa.RecordBatch, stored: pa.RecordBatch) -> tuple[Mask, Mask]:
    """Which changes find no row with their key, and which find one that outranks them."""
    history = _after(stored, rows)
    count = history.num_rows
    keys = rank([history.column(name) for name in schema.primary_keys]).codes
    ages = [history.column(name) for name in schema.options.sequence_fields]
    ranks = rank(ages, schema.options.sequence_descending).codes if ages else np.zeros(count, np.uint64)
    # Strength rises with the key first, so one running maximum finds the winner so far within each key.
    by_strength = np.lexsort((ranks, keys))
    strengths = np.argsort(by_strength)
    by_time = np.argsort(keys, kind="stable")
    winners = np.full(count, by_time[0])
    winners[by_time[1:]] = by_strength[np.maximum.accumulate(strengths[by_time])[:-1]]
    is_delete = np.append(np.zeros(stored.num_rows, np.bool_), are_deletes(rows))
    finds = (winners < np.arange(count)) & (keys[winners] == keys) & ~is_delete[winners]
    return ~finds[stored.num_rows :], (finds & (strengths[winners] > strengths))[stored.num_rows :]


async def _rows_like(engine: Engine, table: Table, wanted: pa.RecordBatch) -> pa.RecordBatch:
    """The key of a stored row for each wanted part of a key that has one. This reads all of the table's keys."""
    key = table.schema.primary_keys
    found = as_batch(table.schema.arrow.empty_table().select(key))

    def with_matches(batch: pa.RecordBatch) -> pa.RecordBatch:
        candidates = _after(found, batch)
        codes, wanted_codes = key_codes(candidates.select(wanted.schema.names), _like(wanted, found))
        distinct, firsts = np.unique(codes, return_index=True)
        return candidates.take(firsts[np.isin(distinct, wanted_codes)])

    async with table.scan(columns=key) as batches:
        async for batch in batches:
            found = await engine.runtime.compute(partial(with_matches, batch), batch.nbytes)
    return found


def _leave_a_row(rows: pa.RecordBatch, events: Indices, stored: pa.RecordBatch, known: Sequence[str]) -> Mask:
    """Which changes come after a row that has the same `known` columns, and that their event does not overwrite."""
    history = _after(stored, rows)
    start = stored.num_rows
    relatives, _ = key_codes(history.select(known), history.slice(0, 0))
    keys, _ = key_codes(history, history.slice(0, 0))
    previous = latest_before(relatives, relatives, np.ones(len(keys), np.bool_))[start:]
    is_delete = np.append(np.zeros(start, np.bool_), are_deletes(rows))
    # An update's upsert directly follows its delete.
    overwrites = np.append((events[1:] == events[:-1]) & (keys[start + 1 :] == keys[previous[:-1]]), False)
    return np.asarray((previous >= 0) & ~is_delete[previous] & ~overwrites)


def _after(stored: pa.RecordBatch, rows: pa.RecordBatch) -> pa.RecordBatch:
    """The stored rows, and then the same columns of the others."""
    names = stored.schema.names
    later = _like(rows.select(names), stored)
    return pa.record_batch([pa.concat_arrays([stored[name], later[name]]) for name in names], names=names)


def _like(rows: pa.RecordBatch, stored: pa.RecordBatch) -> pa.RecordBatch:
    """A column may have been widened since the rows were decoded."""
    return pa.record_batch({name: rows[name].cast(stored[name].type) for name in rows.schema.names})
