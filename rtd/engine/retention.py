"""Dropping the partitions and the rows that a table's options call too old.

A job claims the table and pauses its writes, so both chores first find out whether anything is due. Looking does not
count as use of the table, which can therefore still close. Ages go by `Runtime.steady_ms`.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import anyio

from rtd.engine.table import Table
from rtd.errors import ConflictError
from rtd.format.ages import earliest_of, earliest_within, older_than, partition_time_ms
from rtd.format.buckets import bucket_folder, partition_folders, partition_texts
from rtd.format.manifests import DataFile
from rtd.format.retention import PartitionRetention, RowRetention, partition_retention, row_retention
from rtd.format.schema import TableSchema
from rtd.lake.file_reader import FileReader
from rtd.lake.files import TableFiles
from rtd.lake.version import Version

_ENTRY_BYTES = 2048
_LOOK_AHEAD_S = 86400
_ROW_LOOK_INTERVAL_S = 10.0
_ROW_EXPIRY_INTERVAL_S_MIN = 5.0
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
    files = versions.files
    runtime = files.runtime
    version = versions.version
    schema = versions.schema
    retention = partition_retention(schema)
    if retention is None or not version.buckets:
        return Outlook()
    modified_ms = {} if retention.goes_by_values else await _true_file_times(files, version, retention)
    judge = partial(_judge, version, schema, retention, modified_ms, runtime.steady_ms())
    found = await runtime.compute(judge, _ENTRY_BYTES * len(version.buckets), bulk=True)

    def choose(version: Version, schema: TableSchema) -> set[bytes]:
        """A write or an alter may have saved a partition since. Only those found above are judged again."""
        retention = partition_retention(schema)
        if retention is None:
            return set()
        suspects = {bucket: files for bucket, files in version.buckets.items() if bucket.partition in found.expired}
        return _judge(Version(buckets=suspects), schema, retention, modified_ms, runtime.steady_ms()).expired

    if found.expired:
        await table.jobs.expire_partitions(choose)
    return Outlook(found.next_due_ms, retention.check_interval_s, _undated_problem(schema, found.undated))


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
    """When each partition's newest file was written. A file whose true time is not known counts as new."""
    times: dict[bytes, float] = {}
    for bucket, files in version.buckets.items():
        for file in files.files:
            written_ms = (modified_ms.get(file.name) or math.inf) if _may_be_younger(file) else file.created_ms
            times[bucket.partition] = max(times.get(bucket.partition, 0), written_ms, file.created_ms)
    return times


def _may_be_younger(file: DataFile) -> bool:
    """A compaction dates a file by the deletes that it holds, though its other rows may have been written since."""
    return not file.created_ms or bool(file.source and file.retractions)


async def _true_file_times(files: TableFiles, version: Version, retention: PartitionRetention) -> dict[str, int]:
    """Storage's times of the files that may be younger than their manifests say, by name."""
    times: dict[str, int] = {}
    cutoff_ms = files.runtime.steady_ms() - 1000 * retention.lifetime_s
    for bucket, held in version.buckets.items():
        doubtful = [file.name for file in held.files if _may_be_younger(file)]
        if not doubtful:
            continue
        newest_ms = max(file.created_ms for file in held.files)
        if newest_ms >= cutoff_ms:  # The partition stays in any case, so the listing can wait.
            times |= dict.fromkeys(doubtful, newest_ms)
        else:
            entries = await files.storage.list(bucket_folder(files.schema, bucket))
            times |= {entry.name: entry.modified_ms for entry in entries}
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
    version = versions.version
    schema = versions.schema
    retention = row_retention(schema)
    if retention is None:
        return Outlook()
    cutoff_s = runtime.steady_ms() // 1000 - retention.lifetime_s
    look = partial(_earliest_by_statistics, versions.files, version, schema, retention)
    earliest_s = await runtime.compute(look, _ENTRY_BYTES * len(version.buckets), bulk=True)
    pause_s = _ROW_LOOK_INTERVAL_S if version.buckets else 0
    if earliest_s < cutoff_s:
        # Statistics also cover rows that have been replaced or deleted, so only the rows themselves can tell.
        earliest_s = await _earliest_by_rows(table, retention, cutoff_s)
        share_s = retention.lifetime_s / _ROW_EXPIRIES_PER_LIFETIME
        pause_s = min(max(share_s, _ROW_EXPIRY_INTERVAL_S_MIN), _ROW_EXPIRY_INTERVAL_S_MAX)
    if earliest_s < cutoff_s and versions.schema == schema:
        await _remove_rows(table, older_than(retention.column, cutoff_s))
    return Outlook(1000 * (earliest_s + retention.lifetime_s + 1), pause_s)


async def _remove_rows(table: Table, where: str) -> None:
    """The scheduler cancels this when the options change. A job outlives its caller, so it must be told as well."""
    try:
        await table.jobs.expire_rows(where)
    except anyio.get_cancelled_exc_class():
        for job in table.running.jobs.active:
            if job.kind == "expiry":
                job.cancel(ConflictError("the table's options have changed, or the daemon is stopping"))
        raise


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
