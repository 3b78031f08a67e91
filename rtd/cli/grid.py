"""Rows as a table for people. Every cell is plain text to Rich, and harmless to the terminal.

Rich's own `Table` needs all its rows before it prints any, so it could not show a scan or a feed as it arrives.
"""

import sys
from collections.abc import Iterable

import pyarrow as pa
from rich.cells import cell_len
from rich.console import Console
from rich.text import Text

from rtd.cli.terminal import printable
from rtd.format.types import is_number

_GAP = "  "
_PAGE_ROWS = 1000
_CROWDED_WIDTH_MAX = 32


class _Console(Console):
    def on_broken_pipe(self) -> None:
        raise BrokenPipeError


def print_rows(schema: pa.Schema, batches: Iterable[pa.RecordBatch], rows_max: int | None) -> None:
    """Print rows as they come, up to `rows_max`."""
    grid = _Grid(schema)
    shown = 0
    for batch in batches:
        if batch.schema != grid.schema:
            grid = _Grid(batch.schema)
        wanted = batch if rows_max is None else batch.slice(0, rows_max - shown)
        for start in range(0, wanted.num_rows, _PAGE_ROWS):
            grid.print(wanted.slice(start, _PAGE_ROWS))
        shown += wanted.num_rows
        if wanted.num_rows < batch.num_rows:
            grid.note(f"the first {shown} rows; add --format table for all of them")
            return
    if not shown:
        grid.print(pa.RecordBatch.from_pylist([], schema))
        grid.note("no rows")


class _Grid:
    """Columns only ever widen, and the heading is printed again when they do."""

    def __init__(self, schema: pa.Schema) -> None:
        self.schema = schema
        self._console = _Console(highlight=False, markup=False, emoji=False, soft_wrap=True)
        self._names = [Text(printable(name), "bold") for name in schema.names]
        self._numeric = [is_number(kind) for kind in schema.types]
        self._needed = [cell_len(name.plain) for name in self._names]
        self._widths: list[int] | None = None

    def print(self, batch: pa.RecordBatch) -> None:
        columns = [_cells(column) for column in batch.columns]
        self._needed = [
            max([needed, *(cell.cell_len for cell in cells)])
            for needed, cells in zip(self._needed, columns, strict=True)
        ]
        widths = self._fit()
        if widths != self._widths:
            self._widths = widths
            if hidden := self._names[len(widths) :]:
                self.note(f"too wide to show: {', '.join(name.plain for name in hidden)}")
            self._console.print(self._line(self._names, widths))
            self._console.print(Text(_GAP.join("─" * width for width in widths), "dim"))
        if batch.num_rows:
            self._console.print(Text("\n").join(self._line(row, widths) for row in zip(*columns, strict=True)))

    def note(self, text: str) -> None:
        self._console.print(Text(f"({text})", "dim"))

    def _fit(self) -> list[int]:
        """The widths of the columns that fit the terminal: long text is cut first, then the last columns go."""
        room = self._console.width + len(_GAP)
        if not sys.stdout.isatty() or sum(width + len(_GAP) for width in self._needed) <= room:
            return self._needed
        widths: list[int] = []
        for needed, numeric in zip(self._needed, self._numeric, strict=True):
            width = needed if numeric else min(needed, _CROWDED_WIDTH_MAX)
            room -= width + len(_GAP)
            if room < 0 and widths:
                break
            widths.append(width)
        return widths

    def _line(self, cells: Iterable[Text], widths: list[int]) -> Text:
        fitted = []
        for cell, width, numeric in zip(cells, widths, self._numeric, strict=False):
            text = cell.copy()
            text.truncate(width, overflow="ellipsis")
            text.align("right" if numeric else "left", width)
            fitted.append(text)
        line = Text(_GAP).join(fitted)
        line.rstrip()
        return line


def _cells(column: pa.Array) -> list[Text]:
    kind = column.type
    # Arrow spells any date, whereas Python's stop at the year 9999.
    by_arrow = is_number(kind) or pa.types.is_boolean(kind) or pa.types.is_date(kind) or pa.types.is_timestamp(kind)
    values = (column.cast(pa.string()) if by_arrow else column).to_pylist()
    return [Text("NULL", "dim") if value is None else Text(printable(_spell(value))) for value in values]


def _spell(value: object) -> str:
    match value:
        case bytes():
            return "0x" + value.hex()
        case list():
            return f"[{', '.join(map(_spell, value))}]"
        case dict():
            return f"{{{', '.join(map(_spell, value.items()))}}}"
        case tuple() if len(value) == 2:
            return f"{_spell(value[0])}: {_spell(value[1])}"
    return "NULL" if value is None else str(value)
