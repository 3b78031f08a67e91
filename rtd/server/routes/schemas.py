"""The larger JSON bodies, as /openapi.json describes them.

The engine and the sources make and check these documents themselves, since the embedded client needs them too.
"""

from typing import Any, Literal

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


class Setting(Schema):
    option: str
    value: str


class ColumnChange(Schema):
    """One change of a table's columns or options. It has exactly one of these members."""

    add: Column | None = None
    rename: Rename | None = None
    drop: str | None = None
    retype: Column | None = None
    set: Setting | None = None
    reset: str | None = None


class Alteration(Schema):
    changes: list[ColumnChange]
    wait: bool = Field(True, description="With false, a change of buckets is answered with 202 while its job goes on.")


class JobError(Schema):
    code: str
    message: str


class Job(Schema):
    id: str
    kind: Literal["delete", "replace", "restore", "purge", "rebucket", "expiry"]
    state: Literal["staging", "waiting", "running", "done", "failed", "cancelled"]
    started_ms: int
    done: int = Field(description="How much of `total` is done.")
    total: int = Field(description="The work that is known so far. It may grow.")
    rows: int | None = Field(description="The rows that were removed or put in, if they were counted.")
    offset: int | None = Field(description="The writes up to this offset came before the job, and the others after it.")
    snapshot_id: int | None
    duplicate: bool
    error: JobError | None


class Tag(Schema):
    name: str
    snapshot_id: int
    schema_id: int
    time_ms: int
    expires_ms: int | None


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
    stale: dict[str, str] = Field(description="The tables that may differ although the source runs, and why.")
    warnings: list[str]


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
    warnings: list[str]
    jobs: list[Job]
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
