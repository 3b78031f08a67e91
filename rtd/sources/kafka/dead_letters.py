"""The table for records that their own table refuses."""

import logging
from collections.abc import Sequence
from typing import Self

import pyarrow as pa

from rtd.engine import Engine, Table
from rtd.format.definition import TableDefinition
from rtd.format.types import Field, parse_type
from rtd.sources.kafka.positions import Record

log = logging.getLogger(__name__)

# Letters are written before the position that passes them. After a crash between the two, the key keeps each once.
_KEY = {"source": "STRING", "topic": "STRING", "epoch": "INT", "kafka_partition": "INT", "kafka_offset": "BIGINT"}
_VALUES = {
    "record_time": "TIMESTAMP(3) WITH LOCAL TIME ZONE",
    "record_key": "BYTES",
    "record_value": "BYTES",
    "error": "STRING",
}
_FIELDS = tuple(Field(-1, name, parse_type(kind)) for name, kind in (_KEY | _VALUES).items())
_LAYOUT = pa.schema([field.arrow for field in _FIELDS])
_TIME_MS_MAX = 253_402_300_799_999  # The end of the year 9999. A producer may have sent anything.


class DeadLetters:
    def __init__(self, engine: Engine, table: Table, source: str, epoch: int) -> None:
        self._engine = engine
        self._table = table
        self._source = source
        self._epoch = epoch

    @classmethod
    async def open(cls, engine: Engine, name: str, source: str, epoch: int) -> Self:
        await engine.create_table(name, TableDefinition(_FIELDS, tuple(_KEY), (), {"bucket": "1"}))
        return cls(engine, await engine.table(name), source, epoch)

    async def write(self, topic: str, refused: Sequence[tuple[Record, str]]) -> None:
        def letters() -> pa.RecordBatch:
            rows = (self._letter(topic, record, error) for record, error in refused)
            return pa.record_batch(list(zip(*rows, strict=True)), _LAYOUT)

        if not refused:
            return
        await self._table.write(await self._engine.runtime.compute(letters))
        log.warning(
            "source %s put %d records in %s, the first from %s",
            self._source,
            len(refused),
            self._table.name,
            refused[0][1],
        )

    def _letter(self, topic: str, record: Record, error: str) -> tuple[object, ...]:
        time_ms = record.time_ms if 0 <= record.time_ms <= _TIME_MS_MAX else None
        place = self._source, topic, self._epoch, record.partition, record.offset
        return *place, time_ms, record.key, record.value, error.encode(errors="backslashreplace").decode()
