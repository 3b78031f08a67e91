"""JSON Schemas of the bodies that routes take and give, for the OpenAPI description."""

from rtd.server.routing import JsonSchema

TEXT: JsonSchema = {"type": "string"}
INTEGER: JsonSchema = {"type": "integer"}
NUMBER: JsonSchema = {"type": "number"}
BOOLEAN: JsonSchema = {"type": "boolean"}
ANYTHING: JsonSchema = {}


def nullable(shape: JsonSchema) -> JsonSchema:
    return {**shape, "type": [shape["type"], "null"]}


def list_of(shape: JsonSchema) -> JsonSchema:
    return {"type": "array", "items": shape}


def map_of(shape: JsonSchema) -> JsonSchema:
    return {"type": "object", "additionalProperties": shape}


def record(optional: dict[str, JsonSchema] | None = None, /, **required: JsonSchema) -> JsonSchema:
    return {"type": "object", "properties": required | (optional or {}), "required": list(required)}


ERROR = record(error=record(code=TEXT, message=TEXT))
SNAPSHOT_ID = record(snapshot_id=nullable(INTEGER))

_COLUMN = record(name=TEXT, type={"type": ["string", "object"], "examples": ["BIGINT NOT NULL", "ARRAY<INT>"]})
_LAYOUT = {"primary_key": list_of(TEXT), "partition_by": list_of(TEXT), "options": map_of(TEXT)}
_LEVELS = list_of(record(level=INTEGER, files=INTEGER, rows=INTEGER, bytes=INTEGER))

DEFINITION = record(_LAYOUT, columns=list_of(_COLUMN))
ALTERATION = record(
    changes=list_of(
        {
            "oneOf": [
                record(add=_COLUMN),
                record(rename=record(**{"from": TEXT, "to": TEXT})),
                record(drop=TEXT),
                record(retype=_COLUMN),
            ]
        }
    )
)
SOURCE = record(
    name=TEXT,
    type=TEXT,
    upstream=TEXT,
    tables=list_of(TEXT),
    declared=BOOLEAN,
    state=TEXT,
    position=nullable(TEXT),
    position_number=nullable(INTEGER),
    lag_s=nullable(NUMBER),
    backlog=nullable(INTEGER),
    rows=INTEGER,
    progress=nullable(TEXT),
    restarts=INTEGER,
    last_error=nullable(TEXT),
)
DESCRIPTION = record(
    {"sources": list_of(SOURCE)},
    name=TEXT,
    columns=list_of(_COLUMN),
    **_LAYOUT,
    schema_id=INTEGER,
    snapshot_id=nullable(INTEGER),
    offset=INTEGER,
    committed_offset=INTEGER,
    commit_lag_s=NUMBER,
    state=TEXT,
    problem=nullable(TEXT),
    owner=nullable(TEXT),
    read_only=nullable(TEXT),
    request_bytes_max=INTEGER,
    memory=record(building_rows=INTEGER, building_bytes=INTEGER, sealed_rows=INTEGER, sealed_bytes=INTEGER),
    live_rows=nullable(INTEGER),
    stored_rows=INTEGER,
    log_bytes=INTEGER,
    levels=_LEVELS,
    buckets=list_of(record(partition=TEXT, bucket=INTEGER, memory_rows=INTEGER, memory_bytes=INTEGER, levels=_LEVELS)),
    bucket_count=INTEGER,
)
SNAPSHOT = record(
    id=INTEGER,
    kind=TEXT,
    time_ms=INTEGER,
    schema_id=INTEGER,
    total_rows=nullable(INTEGER),
    delta_rows=nullable(INTEGER),
    commit_user=TEXT,
    offset=nullable(INTEGER),
)
