"""Rows on standard output, and the options that shape them.

Arrow is imported only once there are rows, so that every command can import this.
"""

import sys
from collections.abc import Iterable, Mapping, Sequence
from enum import StrEnum
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rtd.codecs import media
from rtd.errors import InvalidInputError

if TYPE_CHECKING:
    import pyarrow as pa

# A terminal shows this much of a result, unless the user asks for more.
_SHOWN_ROWS = 100


class Format(StrEnum):
    TABLE = "table"
    CSV = "csv"
    JSONL = "jsonl"
    ARROW = "arrow"
    PARQUET = "parquet"


_MEDIA_TYPES = {
    Format.CSV: media.CSV,
    Format.JSONL: media.NDJSON,
    Format.ARROW: media.ARROW,
    Format.PARQUET: media.PARQUET,
}
FormatOption = Annotated[
    Format | None, typer.Option("--format", help="[default: table on a terminal, csv otherwise]", show_default=False)
]
EscapeOption = Annotated[
    bool,
    typer.Option(
        "--escape-formulas/--no-escape-formulas", help="In CSV, put ' before text that a spreadsheet would run."
    ),
]


class Output:
    """Make it before the work begins, so that a format which cannot be shown is refused at once."""

    def __init__(self, asked: Format | None, escape_formulas: bool = True) -> None:
        self.format = asked or (Format.TABLE if sys.stdout.isatty() else Format.CSV)
        self._escape_formulas = escape_formulas
        self._shown_rows = None if asked else _SHOWN_ROWS
        if self.format in (Format.ARROW, Format.PARQUET) and sys.stdout.isatty():
            raise InvalidInputError(f"{self.format} is binary; send it to a file or a pipe")

    def write_dicts(self, rows: Sequence[Mapping[str, Any]], columns: Mapping[str, "str | pa.DataType"]) -> None:
        """Write these columns of the rows. Each has an Arrow type, or the name of one."""
        import pyarrow as pa

        self.write_table(pa.Table.from_pylist(rows, pa.schema(columns)))

    def write_table(self, table: "pa.Table") -> None:
        self.write(table.schema, table.to_batches(), whole=True)

    def write(self, schema: "pa.Schema", batches: Iterable["pa.RecordBatch"], *, whole: bool = False) -> None:
        """Write each batch as it comes. Unless `whole`, only the first rows are shown if no format was asked for."""
        if self.format is Format.TABLE:
            from rtd.cli.grid import print_rows

            print_rows(schema, batches, None if whole else self._shown_rows)
            return
        from rtd.codecs.encoding import open_encoder

        media_type = _MEDIA_TYPES[self.format]
        encoder = open_encoder(media_type, schema, escape_formulas=self._escape_formulas)
        for batch in batches:
            if batch.schema != schema:
                if self.format is not Format.JSONL:
                    raise InvalidInputError(f"the columns changed, which {self.format} cannot show; use --format jsonl")
                schema = batch.schema
                _put(encoder.finish())
                encoder = open_encoder(media_type, schema, escape_formulas=self._escape_formulas)
            _put(encoder.encode(batch))
        _put(encoder.finish())


def _put(data: bytes | memoryview) -> None:
    # With PYTHONUNBUFFERED the stream is raw, and may take only a part.
    rest = memoryview(data).cast("B")
    while rest:
        rest = rest[sys.stdout.buffer.write(rest) :]
    sys.stdout.buffer.flush()
