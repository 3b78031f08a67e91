"""Staging the first rows of a table that does not exist yet."""

from collections.abc import AsyncIterable, Awaitable, Callable

import pyarrow as pa

from rtd.engine.gathering import Gathering, write_piece
from rtd.engine.settings import Shared
from rtd.engine.swapping import clean_up
from rtd.lake.version import Edit, replacing
from rtd.lake.version_set import VersionSet
from rtd.rows.merging import merge_engine
from rtd.staging.area import StagingArea
from rtd.staging.change import Progress
from rtd.staging.reloading import Reloading
from rtd.staging.replacement import refuse_retractions


async def fill(
    versions: VersionSet,
    batches: AsyncIterable[pa.RecordBatch],
    shared: Shared,
    publish: Callable[[Edit], Awaitable[None]],
) -> int:
    """Write the rows as files, give `publish` the edit that adds them, and return their number.

    After an error the files are deleted, unless a snapshot that names them has been sent.
    """
    schema = versions.schema
    area = StagingArea(versions)
    try:
        change = Reloading(area, schema, schema.fields, Progress())
        with Gathering(batches, merge_engine(schema), shared, versions.files.storage.stall) as gathering:
            while not gathering.is_at_end:
                piece = await gathering.next_piece()
                for changes in piece.parts:
                    refuse_retractions(changes)
                await write_piece(piece, change.add, versions)
        with area.publishing(change.staged):
            await publish(replacing(versions.version, change.staged))
        return gathering.rows
    finally:
        await clean_up(area)
