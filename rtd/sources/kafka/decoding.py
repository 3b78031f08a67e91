"""One topic's records as a table's rows, without I/O."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import reduce

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs import media
from rtd.codecs.casting.faults import show
from rtd.codecs.decoding import ReadOptions, decode
from rtd.codecs.decoding.sizes import Allowance
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.sources.debezium import Decoder, EventRows, Records, declared_table
from rtd.sources.kafka.avro import AvroReader
from rtd.sources.kafka.positions import TopicRecord
from rtd.sources.kafka.settings import KafkaSettings
from rtd.units import MIB

# An Avro event is many times larger as JSON with its schema, so only this much of a batch is JSON at a time.
_BLOCK_BYTES = 4 * MIB


@dataclass(frozen=True)
class RecordDecoder:
    """Decodes any part of one batch. It has no state, so any thread may use it."""

    settings: KafkaSettings
    topic: str
    limit_bytes: int
    avro: AvroReader | None = None

    def decode(self, schema: TableSchema, records: list[TopicRecord]) -> EventRows | pa.Table:
        """Records share a batch by chance, so no value may settle how another's date or decimal mark is read."""
        settings = self.settings
        if settings.format != "debezium":
            return decode_plain(self._plain(records), schema, settings.read_options, self.limit_bytes)
        decoder = Decoder(schema, settings.event_options, date_order=settings.date_order, settles=False)
        return decoder.decode(self._blocks(records, _BLOCK_BYTES), self.limit_bytes)

    def definition(self, records: list[TopicRecord]) -> TableDefinition | None:
        """The table that the events describe, if any of them has a row."""
        # Each Avro record is a block of its own, so that a bad one after the first row does not keep the table away.
        for block in self._blocks(records, 0):
            if declared := declared_table(block, {}):
                fields, key = declared
                if key is None:
                    raise InvalidInputError("the records' keys have no fields, so they do not name the primary key")
                return TableDefinition(fields, key)
        return None

    def place(self, record: TopicRecord) -> str:
        return f"topic {self.topic}, partition {record.partition}, offset {record.offset}"

    def _plain(self, records: list[TopicRecord]) -> list[TopicRecord]:
        if self.avro is None:
            return records
        allowance = Allowance(self.limit_bytes)
        rewritten = []
        for record in records:
            key, value = self.avro.to_json(record)
            allowance.spend(len(value or key or b""))
            rewritten.append(TopicRecord(record.partition, record.offset, record.time_ms, key, value))
        return rewritten

    def _blocks(self, records: list[TopicRecord], block_bytes: int) -> Iterator[Records]:
        if self.avro is None:
            yield self._events(records, [record.key for record in records], [record.value for record in records])
            return
        keys: list[bytes | None] = []
        values: list[bytes | None] = []
        size = 0
        for end, record in enumerate(records, 1):
            try:
                key, value = self.avro.to_json(record)
            except InvalidInputError as error:
                raise placed(error, self.place(record)) from None
            keys.append(key)
            values.append(value)
            size += len(key or b"") + len(value or b"")
            if size >= block_bytes or end == len(records):
                yield self._events(records[end - len(keys) : end], keys, values)
                keys = []
                values = []
                size = 0

    def _events(self, records: list[TopicRecord], keys: list[bytes | None], values: list[bytes | None]) -> Records:
        texts = [b"null" if value is None else value for value in values]
        return Records(texts, lambda index: self.place(records[index]), keys)


def decode_plain(records: list[TopicRecord], schema: TableSchema, options: ReadOptions, limit_bytes: int) -> pa.Table:
    """One row for each record of plain JSON. A tombstone deletes the row that its key names."""
    lines = list(map(_line_of, records))
    rows = decode(b"\n".join(lines), media.NDJSON, schema, limit_bytes=limit_bytes, options=options)
    if rows.num_rows != len(records):
        raise InvalidInputError("a record must hold one JSON object, and this holds more")
    # A record that names none of the table's columns is refused alone, but among others it looks like a row of nulls.
    is_blank = reduce(pc.and_, (column.is_null() for column in rows.columns))
    for line in dict.fromkeys(lines[at] for at in pc.indices_nonzero(is_blank).to_pylist()):
        decode(line, media.NDJSON, schema, limit_bytes=limit_bytes, options=options)
    return rows


def _line_of(record: TopicRecord) -> bytes:
    # With braces at both ends, no object can run on from one record into the next.
    text = ((record.key if record.value is None else record.value) or b"").strip()
    if not text.startswith(b"{") or not text.endswith(b"}"):
        what = "a tombstone's key" if record.value is None else "a record"
        raise InvalidInputError(f"{what} must be a JSON object, but this is {show(text)}")
    return b'{"_kind":"-D",' + text[1:] if record.value is None else text
