"""One topic's records, written to its table together with the position after them, or else to the dead letters."""

import logging
import re
from collections.abc import Iterator, Mapping, Set
from functools import partial, reduce

import pyarrow as pa
import pyarrow.compute as pc
from anyio.to_thread import run_sync

from rtd.codecs import media
from rtd.codecs.casting import conform
from rtd.codecs.casting.faults import show
from rtd.codecs.decoding import ReadOptions, decode
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError, NotFoundError, UnavailableError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.format.types import Field, parse_type
from rtd.sources.debezium import Decoder, EventRows, Records, TruncateError, declared_table
from rtd.sources.debezium.writing import write_events
from rtd.sources.kafka.consumer import Consumer, Fetched
from rtd.sources.kafka.positions import TopicPosition, TopicRecord, resume
from rtd.sources.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)

# Letters are written before the position that passes them. After a crash between the two, the key keeps each once.
_LETTER_KEY = {
    "source": "STRING",
    "topic": "STRING",
    "epoch": "INT",
    "kafka_partition": "INT",
    "kafka_offset": "BIGINT",
}
_LETTER_VALUES = {
    "record_time": "TIMESTAMP(3) WITH LOCAL TIME ZONE",
    "record_key": "BYTES",
    "record_value": "BYTES",
    "error": "STRING",
}
_LETTER_FIELDS = tuple(Field(-1, name, parse_type(kind)) for name, kind in (_LETTER_KEY | _LETTER_VALUES).items())
DEAD_LETTERS = TableDefinition(_LETTER_FIELDS, tuple(_LETTER_KEY), (), {"bucket": "1"})
# A producer may have sent any time, and a table takes none after the year 9999.
_TIME_MS_MAX = 253_402_300_799_999


class TopicWriter:
    """Writes one topic for as long as one consumer lasts. Only the source's task calls it, and `resume` comes first."""

    position: TopicPosition
    """How far the topic has been dealt with. This is always durable, if the table exists."""

    def __init__(self, engine: Engine, source: str, settings: KafkaSettings, topic: str) -> None:
        self._engine = engine
        self._source = source
        self._settings = settings
        self._topic = topic
        self._table_name = settings.topics[topic]
        self._position_name = f"{source}/{topic}"
        self._table: Table | None = None

    async def resume(self, consumer: Consumer) -> None:
        """Find where to go on, and raise if the topic does not continue where it was left."""
        topic = self._topic
        stored = await self._load_position()
        extents = await run_sync(consumer.extents, topic)
        if stored and not extents:
            raise UnavailableError(f"topic {topic} has been read before, but is not at {self._settings.servers} now")
        checkable = stored.checkable(extents) if stored else {}
        found = await run_sync(consumer.first_records, topic, checkable) if checkable else []
        self.position, accepted = resume(topic, stored, self._settings.epoch, extents, found)
        # Storing the position now lets a later loss be noticed, and shows that the table takes writes at all.
        if self._table and self.position.marks:
            await self._store_position(self._table, self.position)
        if accepted:
            epoch = self.position.epoch
            log.warning("source %s goes on with epoch %d, though topic %s %s", self._source, epoch, topic, accepted)

    async def write(self, fetched: Fetched) -> int:
        """Returns the number of changes written."""
        self._table = self._table or await self._create_table(fetched.records)
        if self._table is None:  # No event has had a row yet, so there is nothing for these to delete.
            self.position = self.position.after(fetched.records).reaching(fetched.ends)
            return 0
        if self._settings.format == "debezium":
            # If the table cannot take events at all, that is no record's fault and must not make dead letters.
            Decoder(self._table.schema, self._settings.event_options)
        count = await self._write_or_halve(self._table, fetched.records, None) if fetched.records else 0
        position = self.position.reaching(fetched.ends)
        if position != self.position:
            await self._store_position(self._table, position)
        return count

    async def _write_or_halve(self, table: Table, records: list[TopicRecord], dead: Set[TopicRecord] | None) -> int:
        """Halving finds a bad record whichever check it fails, and all records before it are written.

        That costs many writes. So the records that decoding alone refuses first become dead letters together, and are
        then left out as `dead`, which is None until that has been done.
        """
        try:
            return await self._write_whole(table, records, dead or frozenset())
        except InvalidInputError as refusal:
            error = refusal
        if self._settings.dead_letter and dead is None:
            refused = await self._engine.runtime.compute(lambda: dict(self._undecodable(table.schema, records)))
            await self._write_dead_letters(refused)
            return await self._write_or_halve(table, records, refused.keys())
        if half := len(records) // 2:
            count = await self._write_or_halve(table, records[:half], dead)
            return count + await self._write_or_halve(table, records[half:], dead)
        [record] = records
        if isinstance(error, TruncateError):
            await self._truncate(table, record)
        elif self._settings.dead_letter:
            await self._write_dead_letters({record: self._explain(record, error)})
            await self._store_position(table, self.position.after(records))
        else:
            raise type(error)(f"{self._explain(record, error)}. To pass such records, set dead_letter")
        return 0

    async def _write_whole(self, table: Table, records: list[TopicRecord], dead: Set[TopicRecord]) -> int:
        position = self.position.after(records)
        if dead:
            records = [record for record in records if record not in dead]
        if not records:
            await self._store_position(table, position)
            return 0
        stored = self._position_name, position.to_text()
        rows = await self._engine.runtime.compute(partial(self._decode, table.schema, records))
        with self._engine.budget.requests.take(rows.get_total_buffer_size()):
            if isinstance(rows, EventRows):
                result = await write_events(self._engine, table, rows, position=stored)
            else:
                result = await table.write(rows, position=stored)
        self.position = position
        return result.rows

    def _decode(self, schema: TableSchema, records: list[TopicRecord]) -> EventRows | pa.Table:
        """Records share a batch by chance, so no value may settle how another's date or decimal mark is read."""
        settings = self._settings
        limit_bytes = self._engine.budget.request_bytes_max
        if settings.format == "json":
            return decode_plain(records, schema, settings.read_options, limit_bytes)
        decoder = Decoder(schema, settings.event_options, date_order=settings.date_order, settles=False)
        return decoder.decode([self._events(records)], limit_bytes)

    def _undecodable(self, schema: TableSchema, records: list[TopicRecord]) -> Iterator[tuple[TopicRecord, str]]:
        """The records that can be refused without a write, each with its reason."""
        try:
            rows = self._decode(schema, records)
            if not isinstance(rows, EventRows):
                conform(rows, schema)
            return
        except InvalidInputError as refusal:
            error = refusal
        if half := len(records) // 2:
            yield from self._undecodable(schema, records[:half])
            yield from self._undecodable(schema, records[half:])
        elif not isinstance(error, TruncateError):
            yield records[0], self._explain(records[0], error)

    async def _write_dead_letters(self, refused: Mapping[TopicRecord, str]) -> None:
        def letters() -> pa.RecordBatch:
            rows = (self._letter(record, reason) for record, reason in refused.items())
            return pa.record_batch(list(zip(*rows, strict=True)), pa.schema([field.arrow for field in _LETTER_FIELDS]))

        if refused and self._settings.dead_letter:
            table = await self._engine.table(self._settings.dead_letter)
            await table.write(await self._engine.runtime.compute(letters))
            first = next(iter(refused.values()))
            log.warning(
                "source %s put %d records in %s, the first from %s", self._source, len(refused), table.name, first
            )

    def _letter(self, record: TopicRecord, reason: str) -> tuple[object, ...]:
        time_ms = record.time_ms if 0 <= record.time_ms <= _TIME_MS_MAX else None
        key = self._source, self._topic, self._settings.epoch, record.partition, record.offset
        return *key, time_ms, record.key, record.value, reason.encode(errors="backslashreplace").decode()

    async def _truncate(self, table: Table, record: TopicRecord) -> None:
        if len(self.position.marks) > 1 or list(self._settings.topics.values()).count(self._table_name) > 1:
            raise TruncateError(
                f"{self._place(record)}: a truncate (op t) has no order among several partitions or topics; "
                "set ignore_truncates to keep the rows, or read a new snapshot into a new table"
            )
        position = self.position.after([record])
        await table.truncate((self._position_name, position.to_text()))
        self.position = position

    async def _load_position(self) -> TopicPosition | None:
        try:
            self._table = await self._engine.table(self._table_name)
        except NotFoundError:
            if self._settings.format == "json":
                problem = f"there is no table {self._table_name} for topic {self._topic}; create it"
                raise UnavailableError(problem) from None
            return None
        text = await self._table.position(self._position_name)
        return None if text is None else TopicPosition.parse(text)

    async def _store_position(self, table: Table, position: TopicPosition) -> None:
        nothing = pa.RecordBatch.from_pylist([], table.schema.arrow)
        await table.write(nothing, position=(self._position_name, position.to_text()))
        self.position = position

    async def _create_table(self, records: list[TopicRecord]) -> Table | None:
        """Create the table that the events describe, if any of them has a row."""
        try:
            declared = await self._engine.runtime.compute(lambda: declared_table(self._events(records), {}))
            if declared is None:
                return None
            fields, key = declared
            if key is None:
                raise InvalidInputError("the records' keys are not JSON, so they do not name the primary key")
            await self._engine.create_table(self._table_name, TableDefinition(fields, key))
        except InvalidInputError as error:
            raise UnavailableError(f"waiting for table {self._table_name}, which rtd cannot create: {error}") from None
        return await self._engine.table(self._table_name)

    def _events(self, records: list[TopicRecord]) -> Records:
        values = [b"null" if record.value is None else record.value for record in records]
        return Records(values, lambda index: self._place(records[index]), [record.key for record in records])

    def _explain(self, record: TopicRecord, error: InvalidInputError) -> str:
        """The error's text, with the record's place instead of a line or a row of its batch."""
        place = self._place(record)
        problem = re.sub(r"^(line|row) \d+[:,]? ", "", str(error))
        return problem if problem.startswith(place) else f"{place}: {problem}"

    def _place(self, record: TopicRecord) -> str:
        return f"topic {self._topic}, partition {record.partition}, offset {record.offset}"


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
