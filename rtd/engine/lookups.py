"""Batching the small lookups that arrive together, from whichever connections, so that they share one view."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import NamedTuple

import pyarrow as pa

from rtd.codecs.casting import conform_keys
from rtd.errors import RtdError
from rtd.format.schema import TableSchema
from rtd.format.types import to_stored
from rtd.rows.batches import concat, size_of
from rtd.rows.keys import Key
from rtd.tasks import Reply
from rtd.units import MIB

Find = Callable[[pa.RecordBatch], AsyncGenerator[pa.RecordBatch, None]]

_KEYS_MAX = 8
"""A lookup of more keys gains little from being batched."""
_JOINED_KEYS_MAX = 128
_JOINED_BYTES_MAX = MIB


class _Lookup(NamedTuple):
    """One caller's keys. The reply is its rows, or `None` if it must look them up itself."""

    keys: pa.RecordBatch
    reply: Reply[pa.RecordBatch | None]


class LookupBatcher:
    """Batches the lookups of one table. It has no task of its own, and any task on the event loop may call it.

    The first lookup in a turn of the event loop goes alone and at once. The next becomes the leader of a group, which
    others may join for one turn. The leader then looks up everyone's keys, and hands each call its rows. If that fails
    in any way, or finds too much, each call goes alone after all, and so gets a result or an error of its own.
    """

    def __init__(self, find: Find) -> None:
        self._find = find
        self._is_busy_turn = False
        self._group: list[_Lookup] | None = None
        self._group_keys = 0

    def is_first_in_turn(self) -> bool:
        if self._is_busy_turn:
            return False
        self._is_busy_turn = True
        asyncio.get_running_loop().call_soon(self._end_turn)
        return True

    def _end_turn(self) -> None:
        self._is_busy_turn = False

    async def join(self, keys: pa.Table | pa.RecordBatch, schema: TableSchema) -> pa.RecordBatch | None:
        """The rows of these keys, or `None` if the caller is to look them up itself."""
        if keys.num_rows > _KEYS_MAX:
            await asyncio.sleep(0)  # Cached keys wait for nothing, so a loop of such lookups would starve other tasks.
            return None
        call = _Lookup(conform_keys(keys, schema), Reply())
        if self._group is not None and self._group_keys + keys.num_rows <= _JOINED_KEYS_MAX:
            self._group.append(call)
            self._group_keys += keys.num_rows
            return await call.reply.wait()
        group = [call]
        self._group = group
        self._group_keys = keys.num_rows
        try:
            await asyncio.sleep(0)
            self._stop_gathering(group)
            if len(group) > 1:
                await self._answer(group, schema)
        finally:
            self._stop_gathering(group)
            for member in group:
                member.reply.succeed(None)  # Those that have no rows by now go alone.
        return await call.reply.wait()

    def _stop_gathering(self, group: list[_Lookup]) -> None:
        if self._group is group:
            self._group = None

    async def _answer(self, group: list[_Lookup], schema: TableSchema) -> None:
        names = group[0].keys.schema.names
        if any(call.keys.schema.types != group[0].keys.schema.types for call in group):
            return  # The table was altered in between.
        columns = [pa.concat_arrays([call.keys.column(at) for call in group]) for at in range(len(names))]
        keys = pa.RecordBatch.from_arrays(columns, names)
        found = []
        size = 0
        try:
            async with aclosing(self._find(keys)) as batches:
                async for batch in batches:
                    found.append(batch)
                    size += size_of(batch)
                    if size > _JOINED_BYTES_MAX:
                        return
        except RtdError:  # Whoever needs what has failed will meet the error again, alone.
            return
        rows = concat(found)
        if rows.schema != schema.arrow:  # A reload may have brought another key, by which the rows were found.
            return
        row_of = {key: row for row, key in enumerate(_keys_of(rows, names))}
        wanted = iter(_keys_of(keys, names))
        for call in group:
            own = dict.fromkeys(next(wanted) for _ in range(call.keys.num_rows))
            parts = [rows.slice(row_of[key], 1) for key in own if key in row_of]
            call.reply.succeed(pa.concat_batches(parts) if parts else rows.slice(0, 0))


def _keys_of(rows: pa.RecordBatch, names: list[str]) -> list[Key]:
    return list(zip(*[to_stored(rows.column(name)) for name in names], strict=True))
