"""One stream of events, decoded for one table."""

from bisect import bisect_right
from collections.abc import Iterable, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa

from rtd.codecs.casting.faults import Place, show
from rtd.codecs.casting.target import target_of
from rtd.codecs.decoding.bodies import unpacked
from rtd.codecs.decoding.sizes import Allowance
from rtd.codecs.decoding.streams import BLOCK_BYTES
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.schema import TableSchema
from rtd.sources.debezium.events import parse_runs
from rtd.sources.debezium.options import EventOptions
from rtd.sources.debezium.records import Records, read_records
from rtd.sources.debezium.regular import parse_regular
from rtd.sources.debezium.rows import EventRows, RunReader
from rtd.sources.debezium.runs import DELETE, MESSAGE, TOMBSTONE, TRUNCATE, Run

_CHUNK_CELLS_MAX = 1 << 18
_CHUNK_EVENTS_MAX = 4096
_ARROW_EVENTS_MIN = 32


class TruncateError(UnsupportedError):
    """A truncate is a snapshot of its own, so it cannot be one of a batch's changes."""


class Decoder:
    def __init__(self, schema: TableSchema, options: EventOptions) -> None:
        if schema.options.merge_engine != "deduplicate":
            engine = schema.options.merge_engine
            raise UnsupportedError(f"an event replaces its whole row, which merge-engine={engine} does not do")
        for name in options.units.keys() - {"", *schema.by_name}:
            raise InvalidInputError(f"time-unit names the column {show(name)}, which the table does not have")
        self._schema = schema
        self._options = options
        self._last_op = ""

    def decode(self, blocks: Iterable[Records], limit_bytes: int) -> EventRows:
        """The rows of all these events, which follow those of the last call."""
        schema = self._schema
        allowance = Allowance(limit_bytes)
        step = min(_CHUNK_EVENTS_MAX, _CHUNK_CELLS_MAX // len(schema.fields))
        starts = [0]
        parts = []
        places: list[Place] = []

        def place(event: int) -> str:
            block = bisect_right(starts, event) - 1
            return places[block](event - starts[block])

        for records in blocks:
            start = starts[-1]
            places.append(records.place)
            starts.append(start + len(records))
            for at in range(0, len(records), step):
                for part in self._chunk(records.slice(at, at + step), start + at, place):
                    allowance.spend(max(len(part.events) * target_of(schema).row_bytes, part.get_total_buffer_size()))
                    parts.append(part)
        return EventRows.joined(parts, schema, place)

    def _chunk(self, records: Records, start: int, place: Place) -> list[EventRows]:
        types = {field.name: field.type for field in self._schema.fields}
        last_op = self._last_op
        if len(records) >= _ARROW_EVENTS_MIN and (run := parse_regular(records, types)):
            try:
                return list(self._read([run], start, place))
            except (InvalidInputError, pa.ArrowException):
                self._last_op = last_op  # Arrow's columns are stricter than JSON's values, so Python has the last word.
        return list(self._read(parse_runs(records, types), start, place))

    def _read(self, runs: Iterable[Run], start: int, place: Place) -> Iterator[EventRows]:
        for run in runs:
            ops = run.ops
            if TRUNCATE in ops and not self._options.ignore_truncates:
                raise TruncateError(
                    f"{place(start + int((ops == TRUNCATE).argmax()))}: a truncate (op t) cannot be applied in order "
                    "with other changes here; empty the table yourself, and set ignore-truncates to pass it"
                )
            # Where keys are left out, a delete's tombstone is a bare null. It adds nothing to the delete.
            is_echo = (ops == TOMBSTONE) & ~run.key.present & (np.append(self._last_op, ops[:-1]) == DELETE)
            self._last_op = ops[-1]
            yield RunReader(
                replace(run, ops=np.where(is_echo, MESSAGE, ops)), self._schema, self._options, start, place
            ).read()
            start += len(ops)


def decode_body(
    body: bytes, schema: TableSchema, options: EventOptions, *, limit_bytes: int, encoding: str | None = None
) -> EventRows:
    """A request's lines, of which each is an event's value, or `{"key": …, "value": …}`."""
    text = unpacked(body, encoding, limit_bytes)
    blocks = (text[start : start + BLOCK_BYTES] for start in range(0, len(text), BLOCK_BYTES))
    return Decoder(schema, options).decode(read_records(blocks), limit_bytes)
