"""Small writes, deletes and lookups: one request for several calls, and each call's part of the reply."""

import copy
from collections.abc import Sequence
from functools import partial
from itertools import chain
from operator import itemgetter

import pyarrow as pa

from rtd.client.joining import Joiner
from rtd.client.schemas import PlainRows
from rtd.client.session import Session
from rtd.client.transport import Document, WriteResult
from rtd.errors import InvalidInputError, RtdError

# A cold lookup can take long, and should not hold up all that come after it.
_LOOKUPS_AT_ONCE = 4


class SmallCalls:
    """The joiners of one table. Writes go one request at a time, which makes the requests as large as they can be."""

    def __init__(self, session: Session, table: str) -> None:
        self._session = session
        self._table = table
        self.writes = Joiner(session, partial(self._write, delete=False), 1)
        self.deletes = Joiner(session, partial(self._write, delete=True), 1)
        self.gets = Joiner(session, self._get, _LOOKUPS_AT_ONCE)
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

    async def _get(self, calls: Sequence[PlainRows]) -> list[list[Document]] | None:
        """For each call a list of its row, if it exists."""
        if len(calls) == 1:
            try:
                rows = await self._session.transport.get(self._table, calls[0].values[0])
            except RtdError:
                return None
            if rows is not None:
                return [rows]
        if (found := await self._find(calls)) is None:
            return None
        rows = found.to_pylist()
        if len(calls) == 1:
            return [rows]
        if (shares := _share_out(rows, calls)) is None:
            return None
        if sum(map(len, shares)) > len(rows):  # Callers who asked for the same key each get a row of their own.
            return [[copy.deepcopy(rows[position]) for position in share] for share in shares]
        return [[rows[position] for position in share] for share in shares]

    async def _look_up(self, calls: Sequence[PlainRows]) -> list[pa.Table] | None:
        if (found := await self._find(calls)) is None:
            return None
        if len(calls) == 1:
            return [found]
        keys = found.select([name for name in found.schema.names if name in calls[0].values[0]])
        if (shares := _share_out(keys.to_pylist(), calls)) is None:
            return None
        return [found.take(pa.array(share, pa.int64())) for share in shares]

    async def _find(self, calls: Sequence[PlainRows]) -> pa.Table | None:
        if (keys := _joined(calls)) is None:
            return None
        try:
            return await self._session.transport.lookup(self._table, keys)
        except RtdError:
            # It may be one key's file that fails. Each caller tries again alone, and gets the error if it is its own.
            return None


def _joined(calls: Sequence[PlainRows]) -> pa.RecordBatch | None:
    return calls[0].shape.joined([row for call in calls for row in call.values])


def _share_out(rows: list[Document], calls: Sequence[PlainRows]) -> list[list[int]] | None:
    """The positions of each call's rows.

    None if the rows do not match the keys, as when the table has been made again with other columns.
    """
    key_of = itemgetter(*calls[0].values[0])
    try:
        position_of = {key_of(row): position for position, row in enumerate(rows)}
    except (KeyError, TypeError):
        return None
    shares = [
        [position_of[key] for key in dict.fromkeys(map(key_of, call.values)) if key in position_of] for call in calls
    ]
    return shares if len(set(chain.from_iterable(shares))) == len(rows) else None
