"""One topic's records, written to its table together with the position after them, or else to the dead letters."""

import logging
import re
from collections.abc import Iterator, Set
from dataclasses import replace
from functools import partial

import msgspec
import pyarrow as pa
from anyio.to_thread import run_sync

from rtd.codecs.casting import conform
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError, NotFoundError, UnavailableError
from rtd.format.schema import TableSchema
from rtd.sources.debezium import Decoder, EventRows, TruncateError
from rtd.sources.debezium.writing import write_events
from rtd.sources.kafka.admin import Admin
from rtd.sources.kafka.avro import AvroReader
from rtd.sources.kafka.compaction import CompactionWatch, IdleNote, Sample
from rtd.sources.kafka.consumer import Consumer, Fetched
from rtd.sources.kafka.dead_letters import DeadLetters
from rtd.sources.kafka.decoding import RecordDecoder
from rtd.sources.kafka.evolution import fit_table
from rtd.sources.kafka.positions import TopicPosition, TopicRecord, TopicState, resume
from rtd.sources.kafka.registry import SchemaRegistry
from rtd.sources.kafka.settings import KafkaSettings

log = logging.getLogger(__name__)


class TopicWriter:
    """Writes one topic for as long as one consumer lasts.

    Only the source's task calls it, beginning with `load` and then `resume`.
    """

    position: TopicPosition
    """How far the topic has been dealt with. Its offsets are always durable, if the table exists."""
    watch: CompactionWatch

    def __init__(self, engine: Engine, source: str, settings: KafkaSettings, topic: str) -> None:
        self._engine = engine
        self._source = source
        self._settings = settings
        self._topic = topic
        self._table_name = settings.topics[topic]
        self._position_name = f"{source}/{topic}"
        self._table: Table | None = None
        self._stored: TopicPosition | None = None
        self._decoder = RecordDecoder(settings, topic, engine.budget.request_bytes_max)
        self.letters: DeadLetters | None = None
        if settings.dead_letter:
            self.letters = DeadLetters(engine, settings.dead_letter, source, topic, settings.epoch)

    @property
    def takes_deletes(self) -> bool:
        """Whether a delete would remove a row from the table, or may do so once it is created."""
        if self._table is None:
            return True
        return bool(self._table.schema.primary_keys) and not self._table.schema.options.ignore_delete

    async def load(self) -> TopicPosition | None:
        """Open the table, and return its stored position if it has one. This needs no broker."""
        if self.letters:
            await self.letters.refresh()
        try:
            self._table = await self._engine.table(self._table_name)
        except NotFoundError:
            if self._settings.format != "debezium":
                problem = f"there is no table {self._table_name} for topic {self._topic}; create it"
                raise UnavailableError(problem) from None
            return None
        text = await self._table.position(self._position_name)
        self._stored = None if text is None else TopicPosition.parse(text)
        return self._stored

    async def resume(self, consumer: Consumer, admin: Admin, note: IdleNote) -> None:
        """Find where to go on, and raise if the topic does not continue where it was left."""
        topic = self._topic
        runtime = self._engine.runtime
        stored = self._stored and await note.applied(topic, self._stored)
        extents = await run_sync(consumer.extents, topic)
        if stored and not extents:
            raise UnavailableError(f"topic {topic} has been read before, but is not at {self._settings.servers} now")
        ids = await run_sync(admin.topic_ids, [topic])
        checkable = stored.checkable(extents) if stored else {}
        found = await run_sync(consumer.first_records, topic, checkable) if checkable else []
        state = TopicState(topic, ids.get(topic, ""), runtime.now_ms(), extents, found)
        self.position, accepted = resume(state, stored, self._settings.epoch)
        self.watch = CompactionWatch(runtime, admin, topic, found)
        # Storing the position now lets a later loss be noticed, and shows that the table takes writes at all.
        if self._table and self.position.marks:
            await self._store_position(self._table, self.position)
        if accepted:
            log.warning("source %s goes on with epoch %d, though %s", self._source, self.position.epoch, accepted)

    def add_sample(self, sample: Sample) -> None:
        """Learn where the topic ended at some time. This writes nothing, so an idle table stays idle."""
        self.watch.add(sample)
        self.position = self.watch.advanced(self.position)

    async def write(self, fetched: Fetched, registry: SchemaRegistry | None) -> int:
        """Returns the number of changes written."""
        runtime = self._engine.runtime
        is_plain = self._settings.format != "debezium"
        avro = await AvroReader.fetch(registry, runtime, fetched.records, is_plain=is_plain) if registry else None
        self._decoder = replace(self._decoder, avro=avro)
        self._table = self._table or await self._create_table(fetched.records)
        if self._table is None:  # No event has had a row yet, so there is nothing for these to delete.
            self.position = self.position.after(fetched.records).reaching(fetched.ends)
            return 0
        # A doubt is in the position before the gap is passed, so whichever write passes the gap also stores it.
        self.position = await self.watch.checked(self.position, fetched)
        if self._settings.format == "debezium":
            # If the table cannot take events at all, that is no record's fault and must not make dead letters.
            Decoder(self._table.schema, self._settings.event_options)
        for schema in avro.value_schemas if avro and self._settings.evolve else ():
            await fit_table(self._table, schema, runtime, is_plain=is_plain)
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
        if self.letters and dead is None:
            refused = await self._engine.runtime.compute(lambda: dict(self._undecodable(table.schema, records)))
            await self.letters.write(refused)
            return await self._write_or_halve(table, records, refused.keys())
        if half := len(records) // 2:
            count = await self._write_or_halve(table, records[:half], dead)
            return count + await self._write_or_halve(table, records[half:], dead)
        [record] = records
        if isinstance(error, TruncateError):
            await self._truncate(table, record)
        elif self.letters:
            await self.letters.write({record: self._explain(record, error)})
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
        rows = await self._engine.runtime.compute(partial(self._decoder.decode, table.schema, records))
        if isinstance(rows, EventRows):
            position = msgspec.structs.replace(position, caveat=position.caveat or rows.caveat)
        stored = self._position_name, position.to_text()
        with self._engine.budget.requests.take(rows.get_total_buffer_size()):
            if isinstance(rows, EventRows):
                result = await write_events(self._engine, table, rows, position=stored)
            else:
                result = await table.write(rows, position=stored)
        self.position = position
        return result.rows

    def _undecodable(self, schema: TableSchema, records: list[TopicRecord]) -> Iterator[tuple[TopicRecord, str]]:
        """The records that can be refused without a write, each with its reason."""
        try:
            rows = self._decoder.decode(schema, records)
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

    async def _truncate(self, table: Table, record: TopicRecord) -> None:
        if len(self.position.marks) > 1 or list(self._settings.topics.values()).count(self._table_name) > 1:
            raise TruncateError(
                f"{self._decoder.place(record)}: a truncate (op t) has no order among several partitions or topics; "
                "set ignore_truncates to keep the rows, or read a new snapshot into a new table"
            )
        position = self.position.after([record])
        await table.truncate((self._position_name, position.to_text()))
        self.position = position

    async def _store_position(self, table: Table, position: TopicPosition) -> None:
        nothing = pa.RecordBatch.from_pylist([], table.schema.arrow)
        await table.write(nothing, position=(self._position_name, position.to_text()))
        self.position = position

    async def _create_table(self, records: list[TopicRecord]) -> Table | None:
        """Create the table that the events describe, if any of them has a row."""
        try:
            definition = await self._engine.runtime.compute(partial(self._decoder.definition, records))
            if definition is None:
                return None
            await self._engine.create_table(self._table_name, definition)
        except InvalidInputError as error:
            raise UnavailableError(f"waiting for table {self._table_name}, which rtd cannot create: {error}") from None
        return await self._engine.table(self._table_name)

    def _explain(self, record: TopicRecord, error: InvalidInputError) -> str:
        """The error's text, with the record's place instead of a line or a row of its batch."""
        place = self._decoder.place(record)
        problem = re.sub(r"^(line|row) \d+[:,]? ", "", str(error))
        return problem if problem.startswith(place) else f"{place}: {problem}"
