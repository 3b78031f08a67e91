"""What every merge engine offers, and the two engines that pick one whole version of each key."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.errors import InvalidInputError
from rtd.format.kinds import KEY_PREFIX, KIND_SPELLINGS, SEQUENCE_NUMBER, VALUE_KIND
from rtd.format.schema import TableSchema
from rtd.format.words import as_arrow, contiguous
from rtd.rows.batches import as_batch, concat, keep, pick, retractions
from rtd.rows.merging.history import History
from rtd.rows.order import Mask, rank

_JOINED_ROWS_MAX = 16 * 1024
_POSITION = KEY_PREFIX + "position"  # No table may have a column of this name.


class MergeEngine(ABC):
    """The rules by which one schema merges rows. An engine never changes, so threads may share it."""

    newest_wins = False
    """Whether a key's latest row replaces the older ones, so that they need not be read."""
    folds_retractions = True
    """Whether versions that include a retraction can be merged without the key's older ones."""

    def __init__(self, schema: TableSchema) -> None:
        self.schema = schema
        self.columns: tuple[str, ...] = schema.key_names
        """The user columns that every merge needs."""

    @abstractmethod
    def merge(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """One row for each key, in key order. A retraction among them means that the key is absent. Never raises."""

    def merge_batches(self, batches: Sequence[pa.RecordBatch]) -> pa.RecordBatch:
        """As `merge`, of the batches joined. They hold all of the table's columns."""
        return self.merge(concat(batches))

    def check(self, rows: pa.RecordBatch, kinds: NDArray[np.int8]) -> None:  # noqa: B027
        """Refuse input that no reader could merge later. By default every kind of row is taken."""

    def rows_needing_lookup(self, rows: pa.RecordBatch) -> pa.RecordBatch | None:
        """The new rows, if any, whose meaning depends on whether their key exists already."""
        return None

    def runs(self, rows: pa.RecordBatch, existing: pa.RecordBatch | None = None) -> list[pa.RecordBatch]:
        """New rows as sorted runs, oldest first, that merge into older rows just as the rows would one by one.

        `existing` has those keys of `rows_needing_lookup` that exist, in key order.
        """
        merged = self.merge(rows)
        return [merged] if merged.num_rows else []

    def without_ignored(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        """The rows without those that the table's options say to ignore."""
        return keep(rows, ~retractions(rows)) if self.schema.options.ignore_delete else rows

    def _refuse(self, kinds: NDArray[np.int8], refused: Mask, reason: str) -> None:
        if refused.any() and not self.schema.options.ignore_delete:
            row = int(refused.argmax())
            raise InvalidInputError(f"row {row + 1} is a retraction ({KIND_SPELLINGS[kinds[row]]}), but {reason}")


class Deduplicate(MergeEngine):
    """The latest version of a key wins, or the one that is greatest by `sequence.field`."""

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


class FirstRow(MergeEngine):
    """The first version of a key stays for ever."""

    def merge(self, rows: pa.RecordBatch) -> pa.RecordBatch:
        history = History.of(self.without_ignored(rows), self.schema.key_names)
        return pick(history.rows, history.order[history.starts])

    def check(self, rows: pa.RecordBatch, kinds: NDArray[np.int8]) -> None:
        reason = "a first-row table takes none; create it with ignore-delete=true to skip them"
        self._refuse(kinds, kinds & 1 == 1, reason)
