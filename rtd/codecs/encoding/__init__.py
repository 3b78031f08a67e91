"""Rows out, a batch at a time, in forms that `decoding` reads back as the same rows."""

from typing import Protocol

import pyarrow as pa

from rtd.codecs import media
from rtd.codecs.encoding.binary import ArrowEncoder, ParquetEncoder
from rtd.codecs.encoding.lines import DelimitedEncoder, JsonArrayEncoder, JsonLinesEncoder
from rtd.errors import InvalidInputError

__all__ = ["Encoder", "open_encoder"]


class Encoder(Protocol):
    def encode(self, batch: pa.RecordBatch) -> bytes:
        """The next bytes of the output, which may be none."""

    def finish(self) -> bytes:
        """The last bytes. The output is whole even if there was no batch."""


def open_encoder(media_type: str, schema: pa.Schema, *, escape_formulas: bool) -> Encoder:
    """`escape_formulas` puts an apostrophe before CSV and TSV text that a spreadsheet would run."""
    match media_type:
        case media.ARROW:
            return ArrowEncoder(schema)
        case media.PARQUET:
            return ParquetEncoder(schema)
        case media.NDJSON:
            return JsonLinesEncoder()
        case media.JSON:
            return JsonArrayEncoder()
        case media.CSV | media.TSV:
            return DelimitedEncoder(schema, "," if media_type == media.CSV else "\t", escape_formulas)
    raise InvalidInputError(f"rows cannot be written as {media_type!r}")
