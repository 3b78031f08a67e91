"""Small writes, deletes and lookups: one request for several calls, and each call's part of the reply."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from operator import itemgetter
from typing import Any

import pyarrow as pa

from rtd.client.joining import Joiner
from rtd.client.layout import PlainRows
from rtd.client.session import Session
from rtd.client.transport import WriteResult
from rtd.errors import InvalidInputError, RtdError

# A cold lookup can take long, and should not hold up all that come after it.
_LOOKUPS_AT_ONCE = 4


@dataclass(slots=True)
class Found:
    """One call's part of a lookup's result."""

    whole: pa.Table
    positions: list[int] | None = None
    """None if it is the whole."""
    first: dict[str, Any] | None = None
    """The first row, if it has been converted already and no other call has it."""

    def table(self) -> pa.Table:
        return self.whole if self.positions is None else self.whole.take(pa.array(self.positions, pa.int64()))

    def row(self) -> dict[str, Any] | None:
        if self.first is not None or self.positions == []:
            return self.first
        rows: list[dict[str, Any]] = self.table().to_pylist()
        return rows[0] if rows else None


class SmallCalls:
    """The joiners of one table. Writes go one request at a time, which makes the requests as large as they can be."""

    def __init__(self, session: Session, table: str) -> None:
        self._session = session
        self._table = table
        self.writes = Joiner(session, partial(self._write, delete=False), 1)
        self.deletes = Joiner(session, partial(self._write, delete=True), 1)
        self.lookups = Joiner(session, self._look_up, _LOOKUPS_AT_ONCE)

    async def _write(self, calls: Sequence[PlainRows], *, delete: bool) -> list[WriteResult] | None:
        """The calls share one producer and sequence, so a retry repeats all of them or none."""
        if (batch := _joined(calls)) is None:
            return None
        try:
            result = await self._session.write(
                lambda producer, sequence: self._session.transport.write(
                    self._table, batch, producer, sequence, delete=delete, committed=False
                )
            )
        except InvalidInputError:
            return None
        results = []
        offset = result.offset - batch.num_rows
        for call in calls:
            offset += len(call.values)
            results.append(WriteResult(len(call.values), offset, False))
        return results

    async def _look_up(self, calls: Sequence[PlainRows]) -> list[Found] | None:
        if (keys := _joined(calls)) is None:
            return None
        try:
            found = await self._session.transport.lookup(self._table, keys)
        except RtdError:
            # It may be one key's file that fails. Each caller tries again alone, and gets the error if it is its own.
            return None
        return [Found(found)] if len(calls) == 1 else _share_out(found, calls, keys.schema.names)


def _joined(calls: Sequence[PlainRows]) -> pa.RecordBatch | None:
    return calls[0].shape.joined([row for call in calls for row in call.values])


def _share_out(found: pa.Table, calls: Sequence[PlainRows], names: list[str]) -> list[Found] | None:
    """None if the rows do not match the keys, as when the table has been made again with other columns."""
    key_of = itemgetter(*names)
    rows = found.to_pylist()
    try:
        position_of = {key_of(row): position for position, row in enumerate(rows)}
    except (KeyError, TypeError):
        return None
    unclaimed = dict(enumerate(rows))
    shares = []
    for call in calls:
        keys = dict.fromkeys(map(key_of, call.values))
        positions = [position_of[key] for key in keys if key in position_of]
        claimed = [unclaimed.pop(position, None) for position in positions]
        shares.append(Found(found, positions, claimed[0] if claimed else None))
    return None if unclaimed else shares
