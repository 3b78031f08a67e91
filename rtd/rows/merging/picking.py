"""The engines that pick one whole version of each key."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.format.kinds import KEY_PREFIX, SEQUENCE_NUMBER, VALUE_KIND
from rtd.format.schema import TableSchema
from rtd.format.words import as_arrow, contiguous
from rtd.rows.batches import as_batch, pick
from rtd.rows.merging.engine import MergeEngine
from rtd.rows.merging.history import History
from rtd.rows.order import rank

_JOINED_ROWS_MAX = 16 * 1024
_POSITION = KEY_PREFIX + "position"  # No table may have a column of this name.


class Deduplicate(MergeEngine):
    def __init__(self, schema: TableSchema) -> None:
        super().__init__(schema)
        self.newest_wins = not schema.options.sequence_fields and not schema.options.ignore_delete
        self.columns += schema.options.sequence_fields

    def merge(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        rows = self.without_ignored(rows)
        options = self.schema.options
        if rows.num_rows < 2:
            return rows
        ages = [rows.column(name) for name in options.sequence_fields]
        history = History.of(rows, self.schema.key_names, rank(ages, options.sequence_descending) if ages else None)
        return pick(rows, history.order[history.lasts])

    def merge_batches(self, batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        """Join one column at a time. A joined copy of all would take as much fresh memory again, which is slow."""
        table = pa.Table.from_batches(batches)
        if table.num_rows < _JOINED_ROWS_MAX:
            return super().merge_batches(batches)
        deciding = as_batch(table.select([SEQUENCE_NUMBER, VALUE_KIND, *dict.fromkeys(self.columns)]))
        winners = self.merge(deciding.append_column(_POSITION, as_arrow(np.arange(table.num_rows))))
        positions = winners.column(_POSITION)
        columns = [
            winners.column(name) if name in deciding.schema.names else contiguous(table.column(name)).take(positions)
            for name in table.schema.names
        ]
        return pa.RecordBatch.from_arrays(columns, schema=table.schema)

    def check(self, rows: pa.RecordBatch, kinds: NDArray[np.int8]) -> None:
        """Every kind of row is welcome."""


class FirstRow(MergeEngine):
    def merge(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        history = History.of(self.without_ignored(rows), self.schema.key_names)
        return pick(history.rows, history.order[history.starts])

    def check(self, rows: pa.RecordBatch, kinds: NDArray[np.int8]) -> None:
        self._refuse(
            kinds, kinds & 1 == 1, "a first-row table takes none; create it with ignore-delete=true to skip them"
        )
