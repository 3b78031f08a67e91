"""Records that are plain JSON rows."""

import pyarrow as pa

from rtd.codecs import media
from rtd.codecs.casting.faults import show
from rtd.codecs.decoding import ReadOptions, decode
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.sources.debezium import EventOptions
from rtd.sources.kafka.positions import Record


def decode_plain(records: list[Record], schema: TableSchema, options: EventOptions, limit_bytes: int) -> pa.Table:
    """One row for each record. A tombstone deletes the row that its key names."""
    reading = ReadOptions(time_zone=options.time_zone, ignore_unknown=options.ignore_unknown)
    rows = decode(b"\n".join(map(_row_of, records)), media.NDJSON, schema, limit_bytes=limit_bytes, options=reading)
    if rows.num_rows != len(records):
        raise InvalidInputError("a record must hold one JSON object, and this holds more")
    return rows


def _row_of(record: Record) -> bytes:
    # With braces at both ends, no object can run on from one record into the next.
    text = ((record.key if record.value is None else record.value) or b"").strip()
    if not text.startswith(b"{") or not text.endswith(b"}"):
        what = "a tombstone's key" if record.value is None else "a record"
        raise InvalidInputError(f"{what} must be a JSON object, but this is {show(text)}")
    return b'{"_kind":"-D",' + text[1:] if record.value is None else text
