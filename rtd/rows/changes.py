"""The rows of a write, as the log, the writer and the change feed pass them on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.rows.batches import concat


@dataclass(frozen=True)
class Changes:
    """The rows of a write, as the log, the writer and the change feed pass them on."""

    rows: pa.RecordBatch
    """They have exactly the table's Arrow schema, and are fully validated."""
    kinds: NDArray[np.int8] | None
    """Each row's RowKind, or None if all are inserts."""

    @staticmethod
    def joined(parts: Sequence["Changes"]) -> "Changes":
        if len(parts) == 1:
            return parts[0]
        rows = concat([part.rows for part in parts])
        if all(part.kinds is None for part in parts):
            return Changes(rows, None)
        kinds = [np.zeros(len(part.rows), np.int8) if part.kinds is None else part.kinds for part in parts]
        return Changes(rows, np.concatenate(kinds))
