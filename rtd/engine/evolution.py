"""Changing a table's columns to fit the rows that are about to be written to it.

The changes are worked out from the rows, the rows are checked under the schema that would result, and only then is
the table altered. So rows that are refused leave the schema as it was. Writers that need a change take
turns, and one that finds the schema changed works its own changes out again. Other writers never wait for a turn.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import pyarrow as pa

from rtd.codecs.casting.faults import row_number
from rtd.codecs.casting.names import match_names
from rtd.codecs.casting.tables import plain_form, target_of, validated
from rtd.codecs.decoding.evolution import evolution_for
from rtd.codecs.decoding.options import DEFAULT_OPTIONS
from rtd.codecs.decoding.parts import Part
from rtd.engine.commands import Sequences, WriteResult
from rtd.engine.ledger import duplicate_of
from rtd.engine.table import Table
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.realtime.admission import admit
from rtd.rows.batches import Changes
from rtd.rows.merging import merge_engine
from rtd.staging.removal import Condition
from rtd.staging.replacement import check_new_rows

Check = Callable[[Changes, TableSchema], None]
"""Raises unless the rows will be taken once the table has this schema. It runs in a thread."""


async def write_evolving(
    table: Table,
    rows: pa.Table | pa.RecordBatch,
    *,
    producer: str | None = None,
    sequence: int | None = None,
    first_sequence: int | None = None,
    borrowed: bool = False,
) -> WriteResult:
    """`Table.write` after `evolve_for`. A duplicate is skipped whole, so it does not change the columns either."""
    if sequences := Sequences.of(producer, sequence, first_sequence):
        set_aside_count = table.running.shared.logs.set_aside_count(table.name)
        latest = (await table.running.serving()).ledger.last_write(sequences.producer)
        if duplicate := duplicate_of(sequences, latest, set_aside_count):
            return duplicate
    rows = await evolve_for(table, rows)
    return await table.write(
        rows, producer=producer, sequence=sequence, first_sequence=first_sequence, borrowed=borrowed
    )


async def replace_evolving(
    table: Table,
    rows: pa.Table | pa.RecordBatch,
    where: str | None = None,
    *,
    producer: str | None = None,
    sequence: int | None = None,
) -> dict[str, Any]:
    """`TableJobs.replace` after `evolve_for`. The condition may name the new columns."""
    sequences = Sequences.of(producer, sequence)
    latest = await table.progress(sequences.producer) if sequences else None
    if sequences is None or latest is None or sequences.last > latest:
        rows = await evolve_for(table, rows, lambda new, schema: check_new_rows(new, Condition(where or "", schema)))
    return await table.jobs.replace(rows, where, producer=producer, sequence=sequence)


async def stage_evolving(
    table: Table,
    job_id: str,
    rows: pa.Table | pa.RecordBatch,
    *,
    producer: str | None = None,
    sequence: int | None = None,
    first_sequence: int | None = None,
) -> dict[str, Any]:
    """`TableJobs.stage` after `evolve_for`. The columns change at once, and stay even if the replace is cancelled."""
    Sequences.of(producer, sequence, first_sequence)
    if condition := table.jobs.condition_of(job_id):

        def check(new: Changes, schema: TableSchema) -> None:
            for name in sorted(condition.predicate.columns):
                if schema.by_name.get(name) != table.schema.by_name.get(name):
                    raise InvalidInputError(f"the rows would widen the condition's column {name!r}; alter it first")
            condition.check_columns(schema)
            check_new_rows(new, condition)

        rows = await evolve_for(table, rows, check)
    return await table.jobs.stage(job_id, rows, producer=producer, sequence=sequence, first_sequence=first_sequence)


async def evolve_for(table: Table, rows: pa.Table | pa.RecordBatch, check: Check | None = None) -> pa.RecordBatch:
    """Add the columns and widen the types that the rows need, durably. Returns the rows as they are to be written."""
    running = table.running

    async def plan(schema: TableSchema) -> tuple[list[dict[str, Any]], pa.RecordBatch]:
        work = partial(_plan, rows, schema, table.check_size, check)
        return await running.shared.runtime.compute(work, rows.get_total_buffer_size())

    schema = (await running.serving()).schema
    changes, fitted = await plan(schema)
    if changes:
        async with running.evolving:
            while changes:
                if (latest := (await running.serving()).schema).id != schema.id:
                    schema = latest
                    changes, fitted = await plan(schema)
                    continue
                try:
                    await table.alter(changes)
                    break
                except InvalidInputError:  # The alter of a caller who has left may have come first.
                    if table.schema.id == schema.id:
                        raise
    return fitted


def _plan(
    rows: pa.Table | pa.RecordBatch,
    schema: TableSchema,
    check_size: Callable[[pa.RecordBatch], int],
    check: Check | None,
) -> tuple[list[dict[str, Any]], pa.RecordBatch]:
    """The changes, and the rows without the columns that are too empty to be added."""
    batch = validated(rows, row_number)
    if not batch.num_rows:
        return [], pa.RecordBatch.from_pylist([], schema.arrow)
    if plain_form(batch.schema, schema) is not None and not target_of(schema).limited:
        return [], batch
    part = Part(batch.schema.names, batch.columns, batch.num_rows, row_number, DEFAULT_OPTIONS.spelling())
    evolution = evolution_for([part], schema)
    evolved = evolution.evolved()
    positions = match_names(batch.schema.names, target_of(evolved).types, ignore_unknown=True)
    if not positions:
        raise InvalidInputError("the rows have none of the table's columns, and no value for a new one")
    batch = batch.select(list(positions.values()))
    if evolved is not schema:
        admitted = admit(batch, merge_engine(evolved))
        check_size(admitted.rows)
        if check:
            check(admitted, evolved)
    return evolution.changes(), batch
