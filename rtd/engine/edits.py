"""The atomic changes of any size that SQL makes: adding rows, and revising rows by what they hold."""

from collections.abc import AsyncIterable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pyarrow as pa

from rtd.engine.commands import OffsetMovedError
from rtd.realtime import TableView

if TYPE_CHECKING:
    from rtd.engine.table import Table


@dataclass(frozen=True)
class Revision:
    """What is to become of a table's rows, as worked out from one view of it.

    With a primary key, `batches` have all of the table's columns and `_kind`. A row of kind `-D` is an old row that
    goes. A row of kind `+I` is what its key holds afterwards, exactly, whatever the merge engine. No key comes twice.

    Without a primary key, the rows that meet the filter `removes` go, and `batches` are added. They have all of the
    table's columns and no `_kind`, and need not meet the filter.
    """

    batches: AsyncIterable[pa.RecordBatch]
    removes: str | None = None
    """A filter of rtd's, in which `true` stands for every row. With `None` no row goes."""


Revise = Callable[[TableView], AbstractAsyncContextManager[Revision]]


class TableEdits:
    """Any number of tasks may call it at once. Each call is atomic, and is durable when it returns."""

    def __init__(self, table: "Table") -> None:
        self._table = table

    async def insert(self, batches: AsyncIterable[pa.RecordBatch]) -> int:
        """Do what one `Table.write` of all of these rows would do, and return their number."""
        rows = [batch async for batch in batches]  # SKELETON: no bound.
        return (await self._table.write(pa.Table.from_batches(rows))).rows if rows else 0

    async def revise(self, revise: Revise) -> None:
        """Carry out a revision without losing any concurrent write.

        If writes get in its way, `revise` is called again with a later view, and only its last revision counts.
        """
        while True:  # SKELETON: it may starve, has no bound, and is exact only under `deduplicate`.
            async with self._table.view() as view, revise(view) as revision:
                rows = [batch async for batch in revision.batches]
            try:
                if revision.removes is not None:
                    await self._table.jobs.delete_where(revision.removes)
                    view.offset = (await self._table.standing()).offset
                if rows:
                    await self._table.write(pa.Table.from_batches(rows), if_offset=view.offset)
                return
            except OffsetMovedError:
                continue
