"""What both parsers make of events: columns, in runs that share their schemas."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.sources.debezium.connect import Declared

Values: TypeAlias = pa.Array | list[Any]
"""An Arrow array, or a list of parsed JSON."""

CREATE, READ, UPDATE, DELETE, TRUNCATE, MESSAGE = OPS = "c", "r", "u", "d", "t", "m"
ROW = "*"
"""A flattened row that does not say whether it is new."""
TOMBSTONE = "0"
NO_LSN = -1


@dataclass(frozen=True)
class Images:
    """The `before`, `after` or key of each event of a run."""

    columns: Mapping[str, Values]
    present: NDArray[np.bool_]
    declared: Declared | None

    def take(self, name: str, events: NDArray[np.intp]) -> Values:
        values = self.columns[name]
        if len(events) == len(values):
            return values
        return [values[at] for at in events.tolist()] if isinstance(values, list) else values.take(events)

    def has(self, name: str) -> NDArray[np.bool_]:
        values = self.columns[name]
        if isinstance(values, list):
            return np.array([value is not None for value in values], np.bool_)
        return np.asarray(values.is_valid())


@dataclass(frozen=True)
class Run:
    ops: NDArray[np.str_]
    before: Images
    after: Images
    key: Images
    lsns: NDArray[np.int64]
    """PostgreSQL's log position, which the two halves of a key change share."""
    is_flattened: bool
