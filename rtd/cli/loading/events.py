"""`rtd write --format debezium`.

Events are checked here but sent as they are, since only the daemon can fill a placeholder without a race.
"""

import asyncio
import io
import re
from collections.abc import Generator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa

from rtd.cli.connection import RETRY_S
from rtd.cli.loading.creation import Creation
from rtd.cli.loading.inputs import Input
from rtd.cli.loading.load import Load
from rtd.cli.loading.sending import Spool, WritePart
from rtd.client.blocking import BlockingTable
from rtd.client.connection import Encoded, Query
from rtd.client.http import HttpTransport, connection_to, table_path
from rtd.client.session import Session
from rtd.client.transport import WriteResult
from rtd.codecs.decoding.streams import blocks_of
from rtd.codecs.media import DEBEZIUM
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, RowKind
from rtd.format.schema import TableSchema
from rtd.rows.batches import Changes
from rtd.sources.debezium import Decoder, EventOptions, NoTypeError, Records, declared_table, read_records
from rtd.units import GIB

_LAYOUT = pa.schema({"event": pa.binary(), "place": pa.string()})
# A key change is a delete, its tombstone and an insert, which must go in one request.
_HELD_MAX = 2


@dataclass(frozen=True)
class EventLoad(Load):
    """A load whose spool holds events in place of rows. Only those that change a row are kept and counted."""

    event_options: EventOptions
    url: str | None

    def _infer_and_check(
        self, creation: Creation, inputs: Sequence[Input], spools: ExitStack
    ) -> tuple[TableDefinition, Spool]:
        definition = self._declared(creation, inputs)
        return definition, self._check(inputs, definition.to_schema("", 0), spools)

    def _declared(self, creation: Creation, inputs: Sequence[Input]) -> TableDefinition:
        types = creation.chosen_types()
        for source in inputs:
            with source.reading("Looking at", _read_events) as blocks:
                try:
                    declared = next(filter(None, (declared_table(records, types) for records in blocks)), None)
                except NoTypeError as error:
                    raise OptionError(str(error), Remedy("also chooses a column's type", type=...)) from None
            if declared:
                fields, key = declared
                if key is None and not creation.key:
                    raise InvalidInputError(f"{source.name}: the events come without their keys, so pass --key")
                return replace(creation, key=creation.key or key or ()).guessed(fields)
        raise InvalidInputError("no event has a row, so the table's columns cannot be known")

    def _check(self, inputs: Sequence[Input], schema: TableSchema, spools: ExitStack) -> Spool:
        spool = spools.enter_context(closing(Spool(_LAYOUT)))
        for source in inputs:
            self._check_events(source, schema, spool)
        return spool

    def _check_events(self, source: Input, schema: TableSchema, spool: Spool) -> None:
        decoder = Decoder(schema, self.event_options)
        held = pa.RecordBatch.from_pylist([], _LAYOUT)
        with source.reading("Checking", _read_events) as blocks:
            for records in blocks:
                decoded = decoder.decode([records], GIB)
                kept = np.unique(decoded.events).tolist()
                events = [records.values[at] for at in kept]
                places = [f"{source.name}: {records.place(at)}" for at in kept]
                batch = pa.concat_batches([held, pa.record_batch([events, places], _LAYOUT)])
                is_delete = decoded.rows[KIND_COLUMN][-1:].to_pylist() in ([], [KIND_SPELLINGS[RowKind.DELETE]])
                cut = max(0, batch.num_rows - _HELD_MAX * is_delete)
                spool.add(Changes(batch[:cut], None))
                held = batch[cut:]
        spool.add(Changes(held, None))

    def _writer(self, table: BlockingTable) -> WritePart:
        connection = connection_to(self.url, None, None)
        path = table_path(table.name, "/rows")

        async def post(body: Encoded, producer: str, sequence: int) -> None:
            async def attempt() -> WriteResult:
                query: Query = {**self.event_options.to_query(), "producer": producer, "sequence": sequence}
                return WriteResult(**await connection.call("POST", path, query, body))

            session = Session(HttpTransport(connection), RETRY_S)
            await session.open()
            try:
                await session.write_as(attempt)
            finally:
                await session.close()

        def write(part: pa.RecordBatch, producer: str, sequence: int) -> None:
            try:
                asyncio.run(post(Encoded(DEBEZIUM, b"\n".join(part["event"].to_pylist())), producer, sequence))
            except InvalidInputError as error:
                placed = re.sub(r"^line (\d+)", lambda line: str(part["place"][int(line[1]) - 1]), str(error))
                raise type(error)(placed) from None

        return write

    def _fingerprint(self, inputs: Sequence[Input], *more: object) -> str:
        return super()._fingerprint(inputs, self.event_options)


def _read_events(file: io.BufferedIOBase) -> Generator[Records]:
    yield from read_records(blocks_of(file))
