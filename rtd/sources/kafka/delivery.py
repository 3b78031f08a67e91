"""One topic's records, written to its table together with the position after them."""

import re
from collections.abc import Iterator, Set
from functools import partial

import pyarrow as pa

from rtd.codecs.casting import conform
from rtd.engine import Engine, Table
from rtd.errors import InvalidInputError, NotFoundError, UnavailableError
from rtd.format.definition import TableDefinition
from rtd.format.schema import TableSchema
from rtd.sources.debezium import Decoder, EventRows, Records, TruncateError, declared_table
from rtd.sources.debezium.writing import write_events
from rtd.sources.kafka.consumer import Fetched
from rtd.sources.kafka.dead_letters import DeadLetters
from rtd.sources.kafka.plain import decode_plain
from rtd.sources.kafka.positions import Position, Record
from rtd.sources.kafka.settings import KafkaSettings


class Delivery:
    position: Position
    """Set by `begin`. Between calls it is durable, if the table exists."""

    def __init__(
        self, engine: Engine, source: str, settings: KafkaSettings, topic: str, dead_letters: DeadLetters | None
    ) -> None:
        self._engine = engine
        self._settings = settings
        self._topic = topic
        self._dead_letters = dead_letters
        self._options = settings.event_options
        self._table_name = settings.topics[topic]
        self._position_name = f"{source}/{topic}"
        self._table: Table | None = None
        self._stored: Position | None = None

    async def stored_position(self) -> Position | None:
        try:
            self._table = await self._engine.table(self._table_name)
        except NotFoundError:
            if self._settings.format == "json":
                raise UnavailableError(
                    f"there is no table {self._table_name} for topic {self._topic}; create it"
                ) from None
            return None
        text = await self._table.position(self._position_name)
        return None if text is None else Position.parse(text)

    async def begin(self, position: Position) -> None:
        """Storing it now lets a later loss be noticed, and shows that the table takes writes at all."""
        self.position = position
        if self._table and position.marks:
            await self._store(self._table)

    async def deliver(self, fetched: Fetched) -> int:
        """Returns the number of changes written."""
        table = self._table = self._table or await self._create_table(fetched.records)
        if table is None:  # There is nothing yet for these to delete.
            self.position = self.position.after(fetched.records).reaching(fetched.ends)
            return 0
        if self._settings.format == "debezium":
            Decoder(table.schema, self._options)  # What it refuses is no record's fault.
        count = await self._deliver(table, fetched.records, None) if fetched.records else 0
        self.position = self.position.reaching(fetched.ends)
        if self.position != self._stored:
            await self._store(table)
        return count

    async def _deliver(self, table: Table, records: list[Record], passed: Set[Record] | None) -> int:
        """Halving finds a bad record whichever check it fails, and all records before it are written.

        That costs many writes, so dead letters are first `passed` together, as far as decoding alone finds them.
        """
        try:
            return await self._write(table, records, passed or frozenset())
        except InvalidInputError as refusal:
            error = refusal
        if self._dead_letters and passed is None:
            refused = await self._engine.runtime.compute(lambda: list(self._sift(table.schema, records)))
            await self._dead_letters.write(self._topic, refused)
            return await self._deliver(table, records, {record for record, _ in refused})
        if half := len(records) // 2:
            return sum([await self._deliver(table, part, passed) for part in (records[:half], records[half:])])
        [record] = records
        if isinstance(error, TruncateError):
            await self._truncate(table, record)
        elif self._dead_letters is None:
            raise type(error)(f"{self._explain(record, error)}. To pass such records, set dead_letter")
        else:
            await self._dead_letters.write(self._topic, [(record, self._explain(record, error))])
            self.position = self.position.after(records)
        return 0

    async def _write(self, table: Table, records: list[Record], passed: Set[Record]) -> int:
        position = self.position.after(records)
        if passed and not (records := [record for record in records if record not in passed]):
            self.position = position
            return 0
        stored = self._position_name, position.to_text()
        rows = await self._engine.runtime.compute(partial(self._decode, table.schema, records))
        with self._engine.budget.requests.take(rows.get_total_buffer_size()):
            if isinstance(rows, EventRows):
                result = await write_events(self._engine, table, rows, position=stored)
            else:
                result = await table.write(rows, position=stored)
        self.position = self._stored = position
        return result.rows

    def _decode(self, schema: TableSchema, records: list[Record]) -> EventRows | pa.Table:
        limit_bytes = self._engine.budget.request_bytes_max
        if self._settings.format == "json":
            return decode_plain(records, schema, self._options, limit_bytes)
        return Decoder(schema, self._options).decode([self._events(records)], limit_bytes)

    def _sift(self, schema: TableSchema, records: list[Record]) -> Iterator[tuple[Record, str]]:
        try:
            if not isinstance(rows := self._decode(schema, records), EventRows):
                conform(rows, schema)
        except InvalidInputError as refusal:
            error = refusal
        else:
            return
        if half := len(records) // 2:
            yield from self._sift(schema, records[:half])
            yield from self._sift(schema, records[half:])
        elif not isinstance(error, TruncateError):
            yield records[0], self._explain(records[0], error)

    def _explain(self, record: Record, error: InvalidInputError) -> str:
        place = self._place(record)
        problem = re.sub(r"^(line|row) \d+[:,]? ", "", str(error))
        return problem if problem.startswith(place) else f"{place}: {problem}"

    async def _truncate(self, table: Table, record: Record) -> None:
        if len(self.position.marks) > 1 or list(self._settings.topics.values()).count(self._table_name) > 1:
            raise TruncateError(
                f"{self._place(record)}: a truncate (op t) has no order among several partitions or topics; "
                "set ignore_truncates to keep the rows, or read a new snapshot into a new table"
            )
        position = self.position.after([record])
        await table.truncate((self._position_name, position.to_text()))
        self.position = self._stored = position

    async def _store(self, table: Table) -> None:
        nothing = pa.RecordBatch.from_pylist([], table.schema.arrow)
        await table.write(nothing, position=(self._position_name, self.position.to_text()))
        self._stored = self.position

    async def _create_table(self, records: list[Record]) -> Table | None:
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

    def _events(self, records: list[Record]) -> Records:
        values = [b"null" if record.value is None else record.value for record in records]
        return Records(values, lambda index: self._place(records[index]), [record.key for record in records])

    def _place(self, record: Record) -> str:
        return f"topic {self._topic}, partition {record.partition}, offset {record.offset}"
