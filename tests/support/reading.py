"""Filling a table through the library, and counting what reading it asks of storage."""

from contextlib import aclosing

import anyio
import numpy as np
import pyarrow as pa

from rtd.realtime import RealtimeContext, RealtimeWriter
from rtd.realtime.view import TableView


async def commit_rows(table, columns, *, lift=True):
    context = RealtimeContext(table)
    writer = RealtimeWriter(context)
    rows = pa.table(columns)
    offsets = context.durable_offsets.end + np.arange(len(rows))
    await writer.write(rows.add_column(0, "_REALTIME_OFFSET", pa.array(offsets)))
    await writer.commit_with_progress(await writer.prepare_commit_with_progress(), lift=lift)
    await writer.refresh_committed_snapshot()
    await writer.close()


async def lookup_batches(table, keys):
    with await TableView.pin(table, refresh=False) as view:
        async with aclosing(view.lookup(pa.table(keys))) as batches:
            async for batch in batches:
                yield batch


async def look_up(table, keys):
    return pa.Table.from_batches([batch async for batch in lookup_batches(table, keys)], table.schema.arrow)


class DataReads:
    """Records a table's reads of data files from now on, and makes each take `delay_s`."""

    def __init__(self, table, delay_s=0):
        self.spans = []
        self.bytes = 0
        self.most_at_once = 0
        self._under_way = 0
        self._delay_s = delay_s
        backend = table.files.storage.backend
        self._read = backend.read
        backend.read = self._recorded

    async def _recorded(self, path, start=0, end=None):
        if not path.endswith(".parquet"):
            return await self._read(path, start, end)
        self.spans.append((path, start, end))
        self._under_way += 1
        self.most_at_once = max(self.most_at_once, self._under_way)
        try:
            await anyio.sleep(self._delay_s)
            data = await self._read(path, start, end)
        finally:
            self._under_way -= 1
        self.bytes += len(data)
        return data
