"""A running table's figures, for people and for metrics."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

import anyio

from rtd.engine.session import Counters
from rtd.engine.supervisor import Supervisor
from rtd.format.buckets import BucketId
from rtd.format.definition import column_json
from rtd.format.manifests import DataFile
from rtd.format.partitions import partition_folders
from rtd.format.snapshot import Snapshot
from rtd.lake.version import FLOOR_PROPERTY
from rtd.realtime import StoreStatistics

_BUCKETS_SHOWN = 1000


@dataclass(kw_only=True)
class TableStatistics(Counters):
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


def problem(supervisor: Supervisor) -> str | None:
    """Why the table is failing or falling behind, if it is."""
    session, failure = supervisor.session, supervisor.failure
    faults = (str(failure or ""), session.disk_fault if session else None, supervisor.table.files.storage.fault)
    return next(filter(None, (*faults, *supervisor.upkeep.faults.values())), None)


def statistics(supervisor: Supervisor) -> TableStatistics:
    session, version, log = supervisor.session, supervisor.table.version, supervisor.ownership.log
    memory = session.context.statistics() if session else StoreStatistics()
    since = session.uncommitted_since if session else supervisor.uncommitted_since
    keyed = bool(supervisor.table.schema.key_names)
    return TableStatistics(
        **asdict(supervisor.counters),
        name=supervisor.table.name,
        state=supervisor.state.value,
        problem=problem(supervisor),
        building_rows=memory.building_rows,
        building_bytes=memory.building_bytes,
        sealed_rows=memory.sealed_rows,
        sealed_bytes=memory.sealed_bytes,
        commit_lag_s=0.0 if since is None else anyio.current_time() - since,
        log_bytes=log.size if log else 0,
        level_0_runs=sum(bucket.level_0_runs for bucket in version.buckets.values()) if keyed else 0,
        files=sum(len(bucket.files) for bucket in version.buckets.values()),
        offset=session.watermark if session else version.offsets.end,
        committed_offset=session.committed if session else version.offsets.end,
    )


def describe(supervisor: Supervisor) -> dict[str, Any]:
    table, figures = supervisor.table, statistics(supervisor)
    schema, version = table.schema, table.version
    in_memory = supervisor.session.context.buckets if supervisor.session else {}
    buckets = sorted({*version.buckets, *in_memory})

    def bucket_figures(bucket: BucketId) -> dict[str, Any]:
        memory = in_memory[bucket].store.statistics() if bucket in in_memory else StoreStatistics()
        return {
            "partition": "/".join(partition_folders(schema, bucket.partition)),
            "bucket": bucket.bucket,
            "memory_rows": memory.building_rows + memory.sealed_rows,
            "memory_bytes": memory.building_bytes + memory.sealed_bytes,
            "levels": _levels(version.bucket(bucket).files),
        }

    return {
        "name": table.name,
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
        "owner": supervisor.ownership.owner,
        "read_only": table.write_obstacle(),
        "request_bytes_max": table.files.budget.request_bytes_max,
        "memory": {
            name: getattr(figures, name) for name in ("building_rows", "building_bytes", "sealed_rows", "sealed_bytes")
        },
        "log_bytes": figures.log_bytes,
        "levels": _levels(file for bucket in version.buckets.values() for file in bucket.files),
        "buckets": [bucket_figures(bucket) for bucket in buckets[:_BUCKETS_SHOWN]],
        "bucket_count": len(buckets),
    }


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
