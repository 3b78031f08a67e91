"""Changing a table's columns to fit the rows that are about to be written to it.

The changes are worked out from the rows, the rows are checked under the schema that would result, and only then is
the table altered. So rows that are refused leave the schema as it was. Writers that need a change take
turns, and one that finds the schema changed works its own changes out again. Other writers never wait for a turn.
"""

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
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.schema import TableSchema
from rtd.realtime.admission import admit
from rtd.rows.batches import size_of
from rtd.rows.merging import merge_engine
from rtd.units import format_size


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


async def evolve_for(table: Table, rows: pa.Table | pa.RecordBatch) -> pa.RecordBatch:
    """Add the columns and widen the types that the rows need, durably. Returns the rows as they are to be written."""
    running = table.running

    async def plan(schema: TableSchema) -> tuple[list[dict[str, Any]], pa.RecordBatch]:
        work = partial(_plan, rows, schema, running.shared.budget.request_bytes_max)
        return await running.shared.runtime.compute(work, rows.get_total_buffer_size())

    schema = (await running.serving()).schema
    changes, fitted = await plan(schema)
    if changes:
        async with running.evolving:
            while changes and (latest := (await running.serving()).schema).id != schema.id:
                schema = latest
                changes, fitted = await plan(schema)
            if changes:
                await table.alter(changes)
    return fitted


def _plan(
    rows: pa.Table | pa.RecordBatch, schema: TableSchema, bytes_max: int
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
    if evolved is not schema and (size := size_of(admit(batch, merge_engine(evolved)).rows)) > bytes_max:
        limit = format_size(bytes_max)
        raise TooLargeError(f"the rows take {format_size(size)}, and the limit for one request is {limit}")
    return evolution.changes(), batch
