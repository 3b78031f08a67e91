"""Fills in the cells that a change leaves out because they did not change, as PostgreSQL's TOAST values are."""

from collections.abc import Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting import conform_keys
from rtd.codecs.casting.faults import row_number
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.tables import cast_column
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, RowKind
from rtd.format.schema import TableSchema
from rtd.format.words import flags, is_bytes
from rtd.rows.batches import as_batch
from rtd.rows.order import Indices, Mask, rank
from rtd.units import format_size

# The size of stored rows is not known beforehand, so lookups start small and grow.
_FIRST_LOOKUP_ROWS = 8
# A change follows either an earlier row of its batch, given by its index, or one of these.
_IN_TABLE = -1
_DELETED = -2


class NoEarlierRowError(InvalidInputError):
    """A cell is said to be unchanged, and there is nothing that it could be unchanged from."""

    def __init__(self, row: int, column: str, key: Mapping[str, object]) -> None:
        spelled = ", ".join(f"{name}={str(value)[:80]}" for name, value in key.items())
        super().__init__(f"column {column!r} is left out as unchanged, but there is no earlier row with {spelled}")
        self.row = row
        """The row's index in its batch."""


async def fill_unchanged(
    engine: Engine,
    table: Table,
    rows: pa.RecordBatch,
    unchanged: Mapping[str, Mask],
    old_keys: pa.RecordBatch | None = None,
    optional: Mapping[str, Mask] | None = None,
) -> pa.RecordBatch:
    """`rows`, with each cell marked in `unchanged` taken from that row's previous version, here or else in the table.

    `rows` are changes in order, with `_kind`, and hold null in the marked cells. Marks on
    deletes are ignored. `old_keys` has for every row the key that it had before, if any key changed; the old key's
    delete may come before or after the new row. The result is stale once anything else has written these keys.
    The marked cells that are also in `optional` stay null if there is no previous version.

    Raises `NoEarlierRowError`, or `TooLargeError` if the result would not fit in one write: then pass fewer rows.
    """
    unchanged = {name: marks for name, marks in unchanged.items() if marks.any()}
    if not unchanged:
        return rows
    bytes_max = engine.budget.request_bytes_max
    history = await engine.runtime.compute(partial(_History, table.schema, rows, unchanged, old_keys), rows.nbytes)
    stored = await look_up(table, history.wanted, list(history.marks), bytes_max)
    return await engine.runtime.compute(partial(history.fill, stored, optional or {}, bytes_max))


async def look_up(table: Table, keys: pa.RecordBatch, columns: list[str], bytes_max: int) -> pa.Table:
    """The keys and these columns of the rows that have the keys, or `TooLargeError`."""
    names = [*keys.schema.names, *columns]
    parts = [table.schema.arrow.empty_table().select(names)]
    start = 0
    step = _FIRST_LOOKUP_ROWS
    size = 0
    while start < keys.num_rows:
        found = await table.lookup(keys.slice(start, step))
        parts.append(found.select(names))
        size += parts[-1].nbytes
        _check_size(size, bytes_max)
        start += step
        step = max(1, min(4 * step, step * bytes_max // (4 * found.nbytes + 1)))
    return pa.concat_tables(parts)


class _History:
    """Which row each change of a batch follows. `wanted` has the keys of those that only the table can supply."""

    def __init__(
        self, schema: TableSchema, rows: pa.RecordBatch, unchanged: Mapping[str, Mask], old_keys: pa.RecordBatch | None
    ) -> None:
        self._schema = schema
        self._rows = rows
        is_delete = are_deletes(rows)
        self.marks = {name: marks & ~is_delete for name, marks in unchanged.items() if (marks & ~is_delete).any()}
        for name in self.marks:
            if not schema.primary_keys or name in schema.primary_keys:
                raise InvalidInputError(f"column {name!r} is left out as unchanged, and no key tells from which row")
        keys = conform_keys(rows.select(schema.primary_keys), schema)
        self._origins = keys if old_keys is None else conform_keys(old_keys, schema)
        own, origin = key_codes(keys, self._origins)
        self._previous = latest_before(own, origin, ~is_delete)
        # A key change deletes the old key itself, so only a row that keeps its key is cut off by a delete.
        self._previous[(latest_before(own, origin, is_delete) > self._previous) & (own == origin)] = _DELETED
        needy = np.flatnonzero(np.logical_or.reduce(list(self.marks.values())) & (self._previous == _IN_TABLE))
        self.wanted = self._origins.take(needy[np.unique(origin[needy], return_index=True)[1]])

    def fill(self, stored: pa.Table, optional: Mapping[str, Mask], bytes_max: int) -> pa.RecordBatch:
        rows = self._rows
        count = rows.num_rows
        found = as_batch(stored)
        # The stored rows are numbered after the batch's, so that one index can name a row of either.
        origin, present = key_codes(self._origins, found)
        place = np.full(count + len(present), _IN_TABLE)
        place[present] = count + np.arange(len(present))
        previous = np.where(self._previous == _IN_TABLE, place[origin], self._previous)
        size = rows.nbytes
        for name, marks in self.marks.items():
            if name in optional:
                marks = marks & ~(optional[name] & (previous < 0))
            if (orphans := marks & (previous < 0)).any():
                row = int(orphans.argmax())
                raise NoEarlierRowError(row, name, self._origins.slice(row, 1).to_pylist()[0])
            # A marked cell points to the row before, whose cell may be marked too. Any other points to itself.
            donors = _roots(np.append(np.where(marks, previous, np.arange(count)), place[present]))[:count]
            # The column may have been widened since the rows were decoded.
            given = cast_column(rows.column(name), name, self._schema.field(name).type, Spelling(), row_number)
            values = pa.concat_arrays([given, found.column(name)])
            size += _size_of(values, donors[marks])
            _check_size(size, bytes_max)
            rows = rows.set_column(rows.schema.get_field_index(name), name, values.take(donors))
        return rows


def are_deletes(rows: pa.RecordBatch) -> Mask:
    return flags(pc.equal(rows.column(KIND_COLUMN), KIND_SPELLINGS[RowKind.DELETE]))


def key_codes(keys: pa.RecordBatch, others: pa.RecordBatch) -> tuple[Indices, Indices]:
    """A small number for each row of both batches. Two rows have the same number if they have the same key."""
    ranks = rank([pa.concat_arrays([keys.column(name), others.column(name)]) for name in keys.schema.names])
    codes = np.unique(ranks.codes, return_inverse=True)[1]
    return codes[: keys.num_rows], codes[keys.num_rows :]


def latest_before(own: Indices, wanted: Indices, eligible: Mask) -> Indices:
    """For each row, the last eligible row before it whose own code is the one wanted, or else a negative number."""
    count = len(own)
    rows = np.arange(count)
    events = np.append(-1, np.sort((own * count + rows)[eligible]))
    latest = events[events.searchsorted(wanted * count + rows) - 1]
    return np.where(latest // count == wanted, latest % count, _IN_TABLE)


def _roots(parents: Indices) -> Indices:
    """Follow each chain to its end. Every round halves its length."""
    while ((grandparents := parents[parents]) != parents).any():
        parents = grandparents
    return parents


def _size_of(values: pa.Array, picks: Indices) -> int:
    """The bytes that taking these values needs, without taking them."""
    distinct, repeats = np.unique(picks, return_counts=True)
    if is_bytes(values.type):
        return int(pc.binary_length(values).fill_null(0).to_numpy()[distinct] @ repeats)
    return sum(times * values.take(distinct[repeats == times]).nbytes for times in np.unique(repeats).tolist())


def _check_size(size: int, bytes_max: int) -> None:
    if size > bytes_max:
        raise TooLargeError(
            f"with their unchanged values the rows pass {format_size(bytes_max)}, the limit for a write"
        )
