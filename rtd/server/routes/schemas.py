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
    kind: Literal["delete", "replace", "restore", "purge", "rebucket", "expiry", "copy"]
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


class Mirror(Schema):
    """A mirror's settings. For a mirror that exists, a key that is left out keeps its value."""

    type: Literal["postgres"]
    url: str = Field("", description="A libpq URL. A new mirror needs it, and tables or schemas.")
    password: str | None = Field(None, description="It is not kept when the URL changes.")
    tables: list[str] = Field([], examples=[["public.orders", "billing.invoices=shop.invoices"]])
    schemas: list[str] = Field([], description="Schemas whose tables are all mirrored, even those that are made later.")
    without: list[str] = Field([], description="Tables of those schemas that are not mirrored.")
    exclude: list[str] = Field([], description="Columns that are left out, as `schema.table.column`.")
    types: dict[str, str] = Field({}, examples=[{"public.orders.total": "DECIMAL(12, 2)"}])
    confirm: Literal["logged", "committed"] = Field(
        "logged", description="Whether PostgreSQL may discard a change once it is in rtd's log, or only in a snapshot."
    )


class Verification(Schema):
    table: str
    upstream: str = Field(description="The table's name in PostgreSQL.")
    position: str = Field(description="The LSN at which both were read.")
    equal: bool
    rows: int
    upstream_rows: int
    columns: list[str] = Field(description="Columns that are known to differ. If rows are missing, there may be more.")
    missing: list[dict[str, str]] = Field(description="Some keys that only PostgreSQL has, with their values as text.")
    extra: list[dict[str, str]] = Field(description="Some keys that only rtd has.")
    changed: list[dict[str, str]] = Field(description="Some keys whose rows differ.")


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


class IcebergState(Schema):
    """What Iceberg's readers see of a table."""

    format: Literal["v3", "v2"]
    location: str = Field(description="The folder by which readers find the table without a catalog.")
    metadata_location: str | None = Field(description="The current metadata file, once there is one.")
    snapshot_id: int | None
    snapshots_behind: int = Field(description="How many of the table's snapshots are newer than that one.")
    tags_left_out: dict[str, str] = Field(description="The tags that those readers do not see, and why.")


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
    iceberg: IcebergState | None = Field(description="It is null for a table without the option `rtd.iceberg`.")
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
