"""The table property by which readers find the columns of a file without field ids, such as Java Paimon 0.9 writes.

A table gets it with the first such file. One mapping serves all snapshots, so it may only grow. A rename, or a new
column that takes a dropped one's name, therefore begins the history anew.
"""

import json
from collections.abc import Mapping

import pyarrow as pa
from msgspec.structs import replace

from rtd.format.data_files import numbered_field
from rtd.format.iceberg_files import named_columns
from rtd.format.iceberg_rules import field_id, members
from rtd.format.schema import TableSchema
from rtd.iceberg.schemas import Json
from rtd.iceberg.table_metadata import TableMetadata

WITHOUT_IDS = "rtd.added-files-without-ids"
"""This is in the summary of each snapshot that adds such a file."""

_PROPERTY = "schema.name-mapping.default"


def needs_mapping(metadata: TableMetadata) -> bool:
    return _PROPERTY in metadata.properties or any(WITHOUT_IDS in snapshot.summary for snapshot in metadata.snapshots)


def with_mapping(metadata: TableMetadata, schemas: Mapping[int, TableSchema]) -> TableMetadata:
    mapping = json.dumps(_mapping(schemas, schemas[metadata.current_schema_id]), separators=(",", ":"))
    return replace(metadata, properties={**metadata.properties, _PROPERTY: mapping})


def keeps_mapping(metadata: TableMetadata, schemas: Mapping[int, TableSchema], schema: TableSchema) -> bool:
    """Whether each name that the metadata maps, if it maps any, means the same under this schema."""
    if _PROPERTY not in metadata.properties or metadata.current_schema_id == schema.id:
        return True
    now = {entry["field-id"]: entry for entry in _mapping(schemas, schema)}
    return all(now.get(entry["field-id"]) == entry for entry in json.loads(metadata.properties[_PROPERTY]))


def _mapping(schemas: Mapping[int, TableSchema], schema: TableSchema) -> list[Json]:
    """Paimon's own columns and the dropped ones are in it too, since pyiceberg refuses a name that it lacks."""
    return [_entry(numbered_field(column)) for column in named_columns(schemas, schema).values()]


def _entry(field: pa.Field) -> Json:
    inner = [_entry(member) for member in members(field.type)]
    return {"field-id": field_id(field), "names": [field.name]} | ({"fields": inner} if inner else {})
