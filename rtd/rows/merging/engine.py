"""What every merge engine offers."""

from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.errors import InvalidInputError
from rtd.format.kinds import KIND_SPELLINGS
from rtd.format.schema import TableSchema
from rtd.rows.batches import concat, keep, retractions
from rtd.rows.order import Mask


class MergeEngine(ABC):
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

    @abstractmethod
    def check(self, rows: pa.RecordBatch, kinds: NDArray[np.int8]) -> None:
        """Refuse input that no reader could merge later."""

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
