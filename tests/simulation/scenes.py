"""Short ways to stage a scenario on the table t(k, v), whose key is k unless it is an append table."""

from dataclasses import replace

import anyio
import pyarrow as pa

from rtd.format.definition import TableDefinition
from rtd.format.kinds import REALTIME_OFFSET, RowKind
from rtd.format.snapshot import DurableOffsets
from rtd.lake import compaction
from rtd.lake.version import Edit
from rtd.realtime import RealtimeContext, RealtimeWriter
from tests.support.tables import create, definition, read, scan, tuples

COLUMNS = {"k": "BIGINT", "v": "STRING"}
FOLDER = "default.db/t"
EXPIRE_HARD = {"snapshot.num-retained.min": "1", "snapshot.time-retained": "1 s"}


def batch(*pairs):
    return pa.record_batch({"k": [key for key, _ in pairs], "v": [value for _, value in pairs]})


def numbered(start, stop, value="x"):
    return batch(*((key, value) for key in range(start, stop)))


async def keyed(engine, options=None, name="t"):
    return await create(engine, COLUMNS, ["k"], options={"bucket": "1", **(options or {})}, name=name)


async def appending(engine, options=None, name="t"):
    return await create(engine, COLUMNS, options=options, name=name)


async def rows(table, **arguments):
    return sorted(tuples(await read(table, **arguments)))


async def keys(table, **arguments):
    return [key for key, *_ in await rows(table, **arguments)]


def logged_keys(logs):
    return [key for log in logs for changes in log.changes() for key in changes["k"].to_pylist()]


def snapshot_ids(world):
    prefix = f"{FOLDER}/snapshot/snapshot-"
    return sorted(int(path.removeprefix(prefix)) for path in world.store.files if path.startswith(prefix))


async def until(condition, timeout_s=600, step_s=0.01):
    with anyio.fail_after(timeout_s):
        while not condition():  # noqa: ASYNC110 (what is waited for is any state at all)
            await anyio.sleep(step_s)


async def lake_table(world, options=None, key=("k",), user="lake"):
    """The table without a daemon. It is made if it is not there."""
    catalog = world.catalog(user)
    if f"{FOLDER}/schema/schema-0" not in world.store.files:
        options = {"bucket": "1" if key else "-1", **(options or {})}
        await catalog.create("t", TableDefinition.from_json(definition(COLUMNS, key, options=options)))
    return await catalog.open("t")


async def lake_rows(world, **arguments):
    return sorted(tuples(await scan(await lake_table(world), committed=True, **arguments)))


async def staged(table, *pairs, delete=False):
    """An edit that adds these rows, whose files are written."""
    return await staged_rows(table, batch(*pairs), [RowKind.DELETE] * len(pairs) if delete else None)


async def staged_rows(table, rows, kinds=None):
    context = RealtimeContext(table)
    start = table.version.offsets.end
    changes = rows.append_column(REALTIME_OFFSET, pa.array(range(start, start + len(rows))))
    async with RealtimeWriter(context) as writer:
        await writer.write(changes, kinds)
        progress = await writer.prepare_commit_with_progress()
    files = [entry for part in progress for entry in part.files]
    return Edit("APPEND", files, [entry for part in progress for entry in part.changelog])


async def add(table, *pairs, delete=False):
    await table.commit(table.version, await staged(table, *pairs, delete=delete))
    await compaction.lift(table)


async def foreign_table(world):
    """The table as Spark commits to it: with no regard for an owner, and with none of rtd's properties."""
    table = await lake_table(world, user="spark")
    table.commit_user = "spark"
    table._version = replace(table.version, properties={}, offsets=DurableOffsets())
    return table


async def foreign_commit(world, *pairs, delete=False):
    await add(await foreign_table(world), *pairs, delete=delete)
