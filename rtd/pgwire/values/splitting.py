"""What splitting COPY's input gives in every format."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from rtd.pgwire.values.cells import Vector, from_offsets
from rtd.pgwire.values.readers import CellError
from rtd.sql.statement import StatementError


@dataclass(frozen=True)
class Rows:
    """The whole rows at the start of some input."""

    columns: list[pa.Array]
    """The cells of each column. The list may be empty if there are no rows."""
    sizes: Vector
    """The bytes that each row took."""
    lines: Vector
    """How many lines come before each row, and before the rest of the input."""
    end: int
    """Where the rest of the input starts."""
    is_last: bool
    """Whether the mark for the end of the data followed the rows."""


def malformed(line: int, problem: str) -> CellError:
    """An error whose index counts the lines before the bad one."""
    return CellError(line, StatementError(problem, "22P04"))


def cut_cells(octets: Vector, starts: Vector, ends: Vector, is_null: Vector | None = None) -> pa.Array:
    """Copy out spans that follow each other. Seen with the gaps between them, they are already an array."""
    offsets = np.zeros(2 * len(starts) + 1, np.int64)
    offsets[1::2] = starts
    offsets[2::2] = ends
    return from_offsets(offsets, octets).take(pa.array(np.arange(1, len(offsets), 2), mask=is_null))
