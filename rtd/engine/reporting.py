"""A running table's figures, for people and for metrics."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import anyio

from rtd.engine.defaults import default_warnings
from rtd.engine.ledger import LOSS_PROPERTY
from rtd.engine.lifecycle import Closed, Failed, Recovering, Serving
from rtd.engine.monitor import Counters
from rtd.engine.ownership import Foreign
from rtd.engine.running import RunningTable
from rtd.format.buckets import BucketId, partition_folders
from rtd.format.definition import column_json
from rtd.format.manifests import DataFile
from rtd.format.snapshot import Snapshot
from rtd.format.support import warnings
from rtd.lake.bucket_reader import count_from_metadata
from rtd.lake.version import FLOOR_PROPERTY, OWNER_NAME_PROPERTY
from rtd.realtime import StoreStatistics

_BUCKETS_SHOWN = 1000


@dataclass(kw_only=True)
class TableStatistics(Counters):
    """The figures of one open table at one moment."""

    name: str
    state: str
    problem: str | None
    building_rows: int
    building_bytes: int
    sealed_rows: int
    sealed_bytes: int
    commit_lag_s: float
    log_bytes: int
    level_0_runs: int
    files: int
    offset: int
    committed_offset: int
    iceberg_snapshots_behind: int | None


@dataclass(frozen=True)
class KnownTable:
    """A table of the warehouse, which need not be open."""

    name: str
    rows_written: int
    unreadable: str | None
    """Why the last attempt to open it failed, if it did."""


_STATE_NAMES = {Closed: "closed", Recovering: "recovering", Serving: "running", Failed: "failed"}


def problem(running: RunningTable) -> str | None:
    """Why the table is failing or falling behind, if it is."""
    versions = running.versions
    damage = (
        f"{error}; restore the file, or have `rtd repair {running.name}` drop it with its rows"
        for bucket, error in (*versions.failed_lifts.items(), *versions.failed_compactions.items())
        if versions.version.bucket(bucket).has(error.file_name)
    )
    stall = versions.files.storage.stall() or running.publisher.stall()
    problems = [*running.monitor.problems(), stall, next(damage, None), versions.listing_fault]
    if LOSS_PROPERTY in versions.version.properties:
        problems.append(
            "a repair discarded rows that the source will not send again; "
            f"run `rtd mirror --recopy {running.name}`, or for Kafka drop the table and read the topic anew"
        )
    return "; ".join(filter(None, problems)) or None


def statistics(running: RunningTable) -> TableStatistics:
    session = running.session
    version = running.versions.version
    memory = session.context.statistics() if session else StoreStatistics()
    since = running.monitor.uncommitted_since
    is_keyed = bool(running.versions.schema.key_names)
    # What another daemon has published is read only on request, so the figure in memory may be old.
    iceberg = None if isinstance(running.ownership, Foreign) else running.publisher.describe()
    return TableStatistics(
        **asdict(running.monitor.counters),
        name=running.name,
        state=_STATE_NAMES.get(type(running.lifecycle), "stopped"),
        problem=problem(running),
        building_rows=memory.building_rows,
        building_bytes=memory.building_bytes,
        sealed_rows=memory.sealed_rows,
        sealed_bytes=memory.sealed_bytes,
        commit_lag_s=0.0 if since is None else anyio.current_time() - since,
        log_bytes=session.log_bytes if session else 0,
        level_0_runs=sum(version.bucket(bucket).level_0_runs for bucket in version.with_level_0) if is_keyed else 0,
        files=sum(len(bucket.files) for bucket in version.buckets.values()),
        offset=session.watermark if session else version.offsets.end,
        committed_offset=session.committed if session else version.offsets.end,
        iceberg_snapshots_behind=iceberg["snapshots_behind"] if iceberg else None,
    )


async def describe(running: RunningTable) -> dict[str, Any]:
    """The document that `rtd describe` shows. It is made from memory alone."""
    session = running.session
    in_memory = await session.context.statistics_by_bucket() if session else {}
    versions = running.versions
    figures = statistics(running)
    schema = versions.schema
    version = versions.version
    buckets = sorted({*version.buckets, *in_memory})

    def bucket_figures(bucket: BucketId) -> dict[str, Any]:
        memory = in_memory.get(bucket, StoreStatistics())
        return {
            "partition": "/".join(partition_folders(schema, bucket.partition)),
            "bucket": bucket.bucket,
            "memory_rows": memory.building_rows + memory.sealed_rows,
            "memory_bytes": memory.building_bytes + memory.sealed_bytes,
            "levels": _levels(version.bucket(bucket).files),
        }

    return {
        "name": versions.name,
        "columns": [column_json(field) for field in schema.fields],
        "primary_key": list(schema.primary_keys),
        "partition_by": list(schema.partition_keys),
        "options": dict(schema.raw_options),
        "schema_id": schema.id,
        "snapshot_id": version.id or None,
        "offset": figures.offset,
        "committed_offset": figures.committed_offset,
        "commit_lag_s": round(figures.commit_lag_s, 3),
        "state": figures.state,
        "problem": figures.problem,
        "warnings": warnings(schema) + default_warnings(schema, running.shared.settings),
        "jobs": [job.document() for job in running.jobs.active],
        "owner": version.properties.get(OWNER_NAME_PROPERTY),
        "read_only": versions.write_obstacle(),
        "iceberg": running.publisher.describe(),
        "request_bytes_max": versions.files.budget.request_bytes_max,
        "memory": {
            name: getattr(figures, name) for name in ("building_rows", "building_bytes", "sealed_rows", "sealed_bytes")
        },
        "live_rows": _live_rows(running),
        "stored_rows": version.rows,
        "log_bytes": figures.log_bytes,
        "levels": _levels(file for bucket in version.buckets.values() for file in bucket.files),
        "buckets": [bucket_figures(bucket) for bucket in buckets[:_BUCKETS_SHOWN]],
        "bucket_count": len(buckets),
    }


def _live_rows(running: RunningTable) -> int | None:
    """How many rows a scan would give, or `None` if only reading the table can tell."""
    session = running.session
    if session is None:
        return None
    schema = running.versions.schema
    version = running.versions.version
    # Memory holds its rows for a moment after their commit, so its figures would count them twice.
    uncommitted = session.stages.pipeline.rows_from(version.offsets.end) if session.stages else 0
    if uncommitted and schema.key_names:
        return None  # Each of them may add, replace or delete a row.
    total = uncommitted
    for bucket in version.buckets.values():
        rows = count_from_metadata(schema, bucket, running.versions.files.schemas)
        if rows is None:
            return None
        total += rows
    return total


def _levels(files: Iterable[DataFile]) -> list[dict[str, int]]:
    levels: dict[int, dict[str, int]] = {}
    for file in files:
        figures = levels.setdefault(file.level, {"level": file.level, "files": 0, "rows": 0, "bytes": 0})
        figures["files"] += 1
        figures["rows"] += file.rows
        figures["bytes"] += file.size
    return [levels[level] for level in sorted(levels)]


def describe_snapshot(snapshot: Snapshot) -> dict[str, Any]:
    offset = snapshot.properties.get(FLOOR_PROPERTY)
    return {
        "id": snapshot.id,
        "kind": snapshot.kind,
        "time_ms": snapshot.time_ms,
        "schema_id": snapshot.schema_id,
        "total_rows": snapshot.total_rows,
        "delta_rows": snapshot.delta_rows,
        "commit_user": snapshot.commit_user,
        "offset": None if offset is None else int(offset),
    }
