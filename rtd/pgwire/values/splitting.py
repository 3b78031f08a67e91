"""What splitting COPY's input gives in every format."""

from dataclasses import dataclass

import pyarrow as pa

from rtd.pgwire.values.cells import Vector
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
