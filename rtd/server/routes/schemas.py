"""The larger JSON bodies, as /openapi.json describes them.

The engine and the sources make and check these documents themselves, since the embedded client needs them too.
"""

from typing import Any

from pydantic import BaseModel, ConfigDict, Field


class Schema(BaseModel):
    # Building a model takes a millisecond, which the daemon's start need not pay.
    model_config = ConfigDict(defer_build=True)


class Column(Schema):
    name: str
    type: str | dict[str, Any] = Field(examples=["BIGINT NOT NULL", "ARRAY<INT>"])


class Definition(Schema):
    columns: list[Column]
    primary_key: list[str] = []
    partition_by: list[str] = []
    options: dict[str, str] = {}


class Rename(Schema):
    old_name: str = Field(alias="from")
    to: str


class ColumnChange(Schema):
    """One change of a table's columns. It has exactly one of these members."""

    add: Column | None = None
    rename: Rename | None = None
    drop: str | None = None
    retype: Column | None = None


class Alteration(Schema):
    changes: list[ColumnChange]


class SourceDescription(Schema):
    name: str
    type: str
    upstream: str
    tables: list[str]
    declared: bool
    state: str
    position: str | None
    position_number: int | None
    lag_s: float | None
    backlog: int | None
    rows: int
    progress: str | None
    restarts: int
    last_error: str | None


class MemoryFigures(Schema):
    building_rows: int
    building_bytes: int
    sealed_rows: int
    sealed_bytes: int


class LevelFigures(Schema):
    level: int
    files: int
    rows: int
    bytes: int


class BucketFigures(Schema):
    partition: str
    bucket: int
    memory_rows: int
    memory_bytes: int
    levels: list[LevelFigures]


class Description(Definition):
    name: str
    schema_id: int
    snapshot_id: int | None
    offset: int
    committed_offset: int
    commit_lag_s: float
    state: str
    problem: str | None
    owner: str | None
    read_only: str | None
    request_bytes_max: int
    memory: MemoryFigures
    live_rows: int | None
    stored_rows: int
    log_bytes: int
    levels: list[LevelFigures]
    buckets: list[BucketFigures]
    bucket_count: int
    sources: list[SourceDescription] = []


class SnapshotSummary(Schema):
    id: int
    kind: str
    time_ms: int
    schema_id: int
    total_rows: int | None
    delta_rows: int | None
    commit_user: str
    offset: int | None
