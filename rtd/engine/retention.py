"""Dropping the partitions and the rows that a table's options call too old.

A job claims the table and pauses its writes, so both chores first find out whether anything is due. Looking does not
count as use of the table, which can therefore still close. Ages go by `Runtime.steady_ms`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

from rtd.engine.table import Table
from rtd.format.ages import earliest_of, earliest_within, older_than, partition_time_ms
from rtd.format.buckets import BucketId, bucket_folder, partition_folders, partition_texts
from rtd.format.retention import PartitionRetention, RowRetention, partition_retention, row_retention
from rtd.format.schema import TableSchema
from rtd.lake.file_reader import FileReader
from rtd.lake.files import TableFiles
from rtd.lake.version import Version
from rtd.tasks import loop_time, map_concurrently

_ENTRY_BYTES = 2048
_LOOK_AHEAD_S = 86400
_ROW_LOOK_INTERVAL_S = 10.0
_ROW_EXPIRY_INTERVAL_S_MIN = 1.0
_ROW_EXPIRY_INTERVAL_S_MAX = 86400.0
_ROW_EXPIRIES_PER_LIFETIME = 10


@dataclass(frozen=True)
class Outlook:
    """What a chore has found out about its next turn."""

    due_ms: float = math.inf
    """When there is work again if nothing is committed meanwhile, by `Runtime.steady_ms`."""
    pause_s: float = 0
    """The next turn comes no sooner than this, whatever is due or committed."""
    problem: str | None = None
    follows_commits: bool = True
    """Whether a commit may bring work sooner."""
    uncommitted_s_max: float = math.inf
    """Rows that have waited this long for a commit bring work too, however long the commit interval is."""


def uncommitted_s(table: Table) -> float:
    """For how long the table's oldest uncommitted row has waited."""
    since = table.running.monitor.uncommitted_since
    return 0 if since is None else loop_time() - since


# Partitions.


@dataclass(frozen=True)
class _Partitions:
    """A table's partitions, judged at one moment."""

    expired: set[bytes]
    """As many of those that are too old as one check may drop."""
    undated: list[bytes]
    """Those whose age cannot be told. They are kept."""
    next_due_ms: float
    """When the first of the rest is too old."""


async def expire_partitions(table: Table) -> Outlook:
    """Drop the partitions that are too old, if there are any."""
    versions = table.running.versions
    runtime = versions.files.runtime
    schema = versions.schema
    retention = partition_retention(schema)
    if retention is None:
        return Outlook()
    uncommitted_s_max = max(retention.check_interval_s, 1)
    if uncommitted_s(table) >= uncommitted_s_max:
        await table.commit_despite_damage()
    version = versions.version
    if not version.buckets:
        return Outlook(uncommitted_s_max=uncommitted_s_max)
    now_ms = runtime.steady_ms()
    modified_ms = {} if retention.goes_by_values else await _modified_times(versions.files, version, retention, now_ms)
    judge = partial(_judge, version, schema, retention, modified_ms, now_ms)
    found = await runtime.compute(judge, _ENTRY_BYTES * len(version.buckets), bulk=True)

    def choose(version: Version, schema: TableSchema) -> set[bytes]:
        """A write or an alter may have saved a partition since. Only those found above are judged again."""
        if partition_retention(schema) != retention:
            return set()
        suspects = {bucket: files for bucket, files in version.buckets.items() if bucket.partition in found.expired}
        return _judge(Version(buckets=suspects), schema, retention, modified_ms, now_ms).expired

    if found.expired:
        await table.jobs.expire_partitions(choose)
    problem = _undated_problem(schema, found.undated)
    return Outlook(found.next_due_ms, retention.check_interval_s, problem, uncommitted_s_max=uncommitted_s_max)


def _judge(
    version: Version, schema: TableSchema, retention: PartitionRetention, modified_ms: Mapping[str, int], now_ms: int
) -> _Partitions:
    times: dict[bytes, float | None]
    if retention.goes_by_values:
        partitions = {bucket.partition for bucket in version.buckets}
        times = {partition: partition_time_ms(schema, retention, partition) for partition in partitions}
    else:
        times = {**_update_times(version, modified_ms)}
    due_ms = {partition: time + 1000 * retention.lifetime_s for partition, time in times.items() if time is not None}
    overdue = [partition for partition, due in due_ms.items() if due < now_ms]
    overdue.sort(key=lambda partition: (list(partition_texts(schema, partition).values()), partition))
    expired = set(overdue[: retention.count_max])
    return _Partitions(
        expired,
        sorted(times.keys() - due_ms.keys()),
        min((due + 1 for partition, due in due_ms.items() if partition not in expired), default=math.inf),
    )


def _update_times(version: Version, modified_ms: Mapping[str, int]) -> dict[bytes, float]:
    """When each partition's newest file was written. A file that `modified_ms` lacks counts as new."""
    times: dict[bytes, float] = {}
    for bucket, files in version.buckets.items():
        for file in files.files:
            written_ms = max(file.created_ms, modified_ms.get(file.name, math.inf))
            times[bucket.partition] = max(times.get(bucket.partition, 0), written_ms)
    return times


async def _modified_times(
    files: TableFiles, version: Version, retention: PartitionRetention, now_ms: int
) -> dict[str, int]:
    """The time of each file by its name. Storage is asked for those of the partitions that look too old.

    A file may be younger than its manifest says. Java writes its local time there, which west of Greenwich lies hours
    back, and a compaction dates a file by the deletes that it holds.
    """
    times = {file.name: file.created_ms for held in version.buckets.values() for file in held.files}
    cutoff_ms = now_ms - 1000 * retention.lifetime_s
    newest_ms = _update_times(version, times)

    async def ask_storage(bucket: BucketId) -> None:
        for entry in await files.storage.list(bucket_folder(files.schema, bucket)):
            times[entry.name] = entry.modified_ms

    suspects = [bucket for bucket in version.buckets if newest_ms.get(bucket.partition, math.inf) < cutoff_ms]
    await map_concurrently(ask_storage, suspects)
    return times


def _undated_problem(schema: TableSchema, undated: list[bytes]) -> str | None:
    if not undated:
        return None
    folder = "/".join(partition_folders(schema, undated[0]))[:200]
    others = f" and {len(undated) - 1} more" if len(undated) > 1 else ""
    return (
        f"no time can be read from partition {folder}{others}, so expiry keeps it; "
        "delete its rows, or set partition.timestamp-formatter and partition.timestamp-pattern to fit"
    )


# Rows.


async def expire_rows(table: Table) -> Outlook:
    """Remove the rows that are too old, if there are any."""
    versions = table.running.versions
    runtime = versions.files.runtime
    schema = versions.schema
    retention = row_retention(schema)
    if retention is None:
        return Outlook()
    if uncommitted_s(table) >= retention.lifetime_s:
        await table.commit_despite_damage()
    version = versions.version
    now_ms = runtime.steady_ms()
    cutoff_s = now_ms // 1000 - retention.lifetime_s
    look = partial(_earliest_by_statistics, versions.files, version, schema, retention)
    earliest_s = await runtime.compute(look, _ENTRY_BYTES * len(version.buckets), bulk=True)
    pause_s = _row_expiry_interval_s(retention, (now_ms - schema.time_ms) / 1000)
    if earliest_s < cutoff_s:
        # Statistics also cover rows that have been replaced or deleted, so only the rows themselves can tell.
        earliest_s = await _earliest_by_rows(table, retention, cutoff_s)
    else:
        pause_s = min(pause_s, _ROW_LOOK_INTERVAL_S)
    if earliest_s < cutoff_s and versions.schema == schema:
        await table.jobs.expire_rows(older_than(retention.column, cutoff_s))
    return Outlook(1000 * (earliest_s + retention.lifetime_s + 1), pause_s, uncommitted_s_max=retention.lifetime_s)


def _row_expiry_interval_s(retention: RowRetention, schema_age_s: float) -> float:
    """A removal is costly, so removals are far apart. But whoever has just set the options wants to see them act."""
    interval_s = min(retention.lifetime_s / _ROW_EXPIRIES_PER_LIFETIME, schema_age_s)
    return min(max(interval_s, _ROW_EXPIRY_INTERVAL_S_MIN), _ROW_EXPIRY_INTERVAL_S_MAX)


def _earliest_by_statistics(files: TableFiles, version: Version, schema: TableSchema, retention: RowRetention) -> float:
    column = retention.column
    readers = (
        FileReader(files, schema, bucket, file) for bucket, held in version.buckets.items() for file in held.files
    )
    return min((earliest_within(reader.bounds(column.name), column) for reader in readers), default=math.inf)


async def _earliest_by_rows(table: Table, retention: RowRetention, cutoff_s: int) -> float:
    """The time of a row that is too old. If there is none, a time that no row is older than."""
    column = retention.column
    running = table.running
    horizon_s = cutoff_s + _LOOK_AHEAD_S
    earliest_s: float = horizon_s
    session = running.session or await running.serving()
    with await session.pin() as view:
        async with view.scan(older_than(column, horizon_s), [column.name]) as batches:
            async for batch in batches:
                work = partial(earliest_of, batch.column(0), column)
                earliest_s = min(earliest_s, await running.shared.runtime.compute(work, batch.nbytes, bulk=True))
                if earliest_s < cutoff_s:
                    break
    return earliest_s
