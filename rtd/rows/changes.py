"""The rows of a write, as the log, the writer and the change feed pass them on."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.rows.batches import concat


@dataclass(frozen=True)
class Changes:
    rows: pa.RecordBatch
    """Exactly the table's Arrow schema, fully validated."""
    kinds: NDArray[np.int8] | None
    """Each row's RowKind, or None if all are inserts."""

    @staticmethod
    def joined(parts: Sequence["Changes"]) -> "Changes":
        if len(parts) == 1:
            return parts[0]
        kinds = None
        if any(part.kinds is not None for part in parts):
            kinds = np.concatenate(
                [np.zeros(len(part.rows), np.int8) if part.kinds is None else part.kinds for part in parts]
            )
        return Changes(concat([part.rows for part in parts]), kinds)
