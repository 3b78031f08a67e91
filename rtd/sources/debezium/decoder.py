"""Turns a stream of events into a table's changes, a chunk at a time."""

from bisect import bisect_right
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rtd.codecs.casting.faults import Place, show
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.tables import target_of
from rtd.codecs.decoding.bodies import unpacked
from rtd.codecs.decoding.sizes import Allowance
from rtd.codecs.decoding.streams import BLOCK_BYTES
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.schema import TableSchema
from rtd.sources.debezium.columnar import parse_columnar
from rtd.sources.debezium.events import (
    DELETE,
    MESSAGE,
    ROW,
    TOMBSTONE,
    TRUNCATE,
    Records,
    Run,
    parse_runs,
    read_records,
)
from rtd.sources.debezium.options import EventOptions
from rtd.sources.debezium.rows import EventRows, RunReader

_CHUNK_CELLS_MAX = 1 << 18
_CHUNK_EVENTS_MAX = 4096
_COLUMNAR_EVENTS_MIN = 32


class TruncateError(UnsupportedError):
    """A truncate is a snapshot of its own, so it cannot be one of a batch's changes."""


class Decoder:
    """Decodes one stream of events for one table. It remembers earlier events, so its calls must come in order.

    `date_order` and `settles` are as in `Spelling`. They matter only for dates that are text, but not ISO 8601.
    """

    def __init__(
        self, schema: TableSchema, options: EventOptions, *, date_order: str | None = None, settles: bool = True
    ) -> None:
        engine = schema.options.merge_engine
        if engine != "deduplicate":
            raise UnsupportedError(f"an event replaces its whole row, which merge-engine={engine} does not do")
        if unknown := options.units.keys() - {"", *schema.by_name}:
            raise InvalidInputError(f"time-unit names the column {show(min(unknown))}, which the table does not have")
        self._spelling = Spelling(decimal=".", date_order=date_order, time_zone=options.time_zone, settles=settles)
        self._schema = schema
        self._options = options
        self._last_op = ""
        self._caveat = ""

    def decode(self, blocks: Iterable[Records], limit_bytes: int) -> EventRows:
        """The rows of all these events, which follow those of the last call."""
        allowance = Allowance(limit_bytes)
        row_bytes = target_of(self._schema).row_bytes
        step = min(_CHUNK_EVENTS_MAX, _CHUNK_CELLS_MAX // len(self._schema.fields))
        # Events are numbered across the blocks. Each block has the number of its first event, and names its own.
        starts = [0]
        places: list[Place] = []
        parts = []

        def place(event: int) -> str:
            block = bisect_right(starts, event) - 1
            return places[block](event - starts[block])

        for records in blocks:
            places.append(records.place)
            for at in range(0, len(records), step):
                for part in self._decode_chunk(records.slice(at, at + step), starts[-1] + at, place):
                    allowance.spend(max(len(part.events) * row_bytes, part.get_total_buffer_size()))
                    parts.append(part)
            starts.append(starts[-1] + len(records))
        return replace(EventRows.joined(parts, self._schema, place), caveat=self._caveat)

    def _decode_chunk(self, records: Records, start: int, place: Place) -> list[EventRows]:
        types = {field.name: field.type for field in self._schema.fields}
        if len(records) >= _COLUMNAR_EVENTS_MIN and (run := parse_columnar(records, types)):
            # Arrow's columns are stricter than JSON's values, so only the plain reader may refuse an event.
            with suppress(InvalidInputError, pa.ArrowException):
                return [self._decode_run(run, start, place)]
        parts = []
        for run in parse_runs(records, types):
            parts.append(self._decode_run(run, start, place))
            start += len(run.ops)
        return parts

    def _decode_run(self, run: Run, start: int, place: Place) -> EventRows:
        if TRUNCATE in run.ops and not self._options.ignore_truncates:
            raise TruncateError(
                f"{place(start + int((run.ops == TRUNCATE).argmax()))}: a truncate (op t) cannot be applied in order "
                "with other changes here; empty the table yourself, and set ignore-truncates to pass it"
            )
        # Where keys are left out, a delete's tombstone is a bare null. It adds nothing, so it is passed like a message.
        follows_delete = np.append(self._last_op, run.ops[:-1]) == DELETE
        ops = np.where((run.ops == TOMBSTONE) & ~run.key.present & follows_delete, MESSAGE, run.ops)
        rows = RunReader(replace(run, ops=ops), self._schema, self._options, self._spelling, start, place).read()
        self._last_op = run.ops[-1]
        self._caveat = self._caveat or self._caveat_of(run, start, place)
        return rows

    def _caveat_of(self, run: Run, start: int, place: Place) -> str:
        if TRUNCATE in run.ops:
            return f"{place(start + int((run.ops == TRUNCATE).argmax()))} is a truncate, which was skipped as asked"
        if not self._schema.primary_keys and ROW in run.ops:
            return (
                f"{place(start + int((run.ops == ROW).argmax()))} was appended, but may be an update, "
                "which only the transform's add.fields=op would show"
            )
        return ""


def decode_body(
    body: bytes, schema: TableSchema, options: EventOptions, *, limit_bytes: int, encoding: str | None = None
) -> EventRows:
    """Decode a request's lines, of which each is an event's value, or `{"key": …, "value": …}`."""
    text = unpacked(body, encoding, limit_bytes)
    blocks = (text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES))
    return Decoder(schema, options).decode(read_records(blocks), limit_bytes)
