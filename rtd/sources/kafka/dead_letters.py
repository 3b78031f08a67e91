"""The table of the records that could not be applied. While it has any of a topic, that topic's table is stale."""

import logging
from collections.abc import Mapping

import pyarrow as pa

from rtd.engine import Engine
from rtd.errors import NotFoundError
from rtd.format.definition import TableDefinition
from rtd.format.types import Field, parse_type
from rtd.sources.kafka.avro import with_frame
from rtd.sources.kafka.positions import TopicRecord

log = logging.getLogger(__name__)

# Letters are written before the position that passes them. After a crash between the two, the key keeps each once.
_KEY = {
    "source": "STRING",
    "topic": "STRING",
    "epoch": "INT",
    "kafka_partition": "INT",
    "kafka_offset": "BIGINT",
}
_VALUES = {
    "record_time": "TIMESTAMP(3) WITH LOCAL TIME ZONE",
    "record_key": "BYTES",
    "record_value": "BYTES",
    "error": "STRING",
}
_FIELDS = tuple(Field(-1, name, parse_type(kind)) for name, kind in (_KEY | _VALUES).items())
DEAD_LETTERS = TableDefinition(_FIELDS, tuple(_KEY), (), {"bucket": "1"})
# A producer may have sent any time, and a table takes none after the year 9999.
_TIME_MS_MAX = 253_402_300_799_999


class DeadLetters:
    """The letters of one topic. Only the source's task calls it."""

    def __init__(self, engine: Engine, table_name: str, source: str, topic: str, epoch: int) -> None:
        self._engine = engine
        self._table_name = table_name
        self._source = source
        self._topic = topic
        self._epoch = epoch
        # The names of sources and topics cannot have quotes.
        self._where = f"source = '{source}' AND topic = '{topic}'"
        self._may_exist = True

    async def refresh(self) -> None:
        """Learn whether an operator has deleted the letters. Once there are none this costs nothing."""
        if not self._may_exist:
            return
        try:
            table = await self._engine.table(self._table_name)
            async with table.scan(self._where, ["topic"], limit=1) as batches:
                self._may_exist = any([batch.num_rows async for batch in batches])
        except NotFoundError:
            self._may_exist = False

    @property
    def report(self) -> str:
        """Why the topic's table is stale and what to do, or nothing if the topic has no letters."""
        if not self._may_exist:
            return ""
        return (
            f"records of topic {self._topic} were not applied, and are in {self._table_name}. Once you have dealt with "
            f'them, run `rtd delete {self._table_name} --where "{self._where}"`'
        )

    async def write(self, refused: Mapping[TopicRecord, str]) -> None:
        """Store the records durably, each with the reason for its refusal."""

        def letters() -> pa.RecordBatch:
            rows = (self._letter(record, reason) for record, reason in refused.items())
            return pa.record_batch(list(zip(*rows, strict=True)), pa.schema([field.arrow for field in _FIELDS]))

        if not refused:
            return
        if not self._may_exist:  # Dropping the table is one way to be rid of the letters.
            await self._engine.create_table(self._table_name, DEAD_LETTERS)
        table = await self._engine.table(self._table_name)
        await table.write(await self._engine.runtime.compute(letters))
        self._may_exist = True
        first = next(iter(refused.values()))
        log.warning("source %s put %d records in %s, the first from %s", self._source, len(refused), table.name, first)

    def _letter(self, record: TopicRecord, reason: str) -> tuple[object, ...]:
        time_ms = record.time_ms if 0 <= record.time_ms <= _TIME_MS_MAX else None
        key = self._source, self._topic, self._epoch, record.partition, record.offset
        parts = with_frame("key", record.key, record.headers), with_frame("value", record.value, record.headers)
        return *key, time_ms, *parts, reason.encode(errors="backslashreplace").decode()
