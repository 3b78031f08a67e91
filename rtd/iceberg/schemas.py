"""A table's columns and partitioning in Iceberg's terms. Field ids and schema ids are Paimon's."""

import struct
from decimal import Decimal
from typing import Any

import pyarrow as pa

from rtd.format.data_files import numbered_field
from rtd.format.iceberg_rules import field_id, members, primitive_name
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS, DataType, Stored

Json = dict[str, Any]
Value = bool | int | float | str | None
"""A stored value as Iceberg counts it. A decimal is its unscaled integer."""

FIRST_PARTITION_ID = 1000

_PACKINGS = {
    "boolean": "<?",
    "int": "<i",
    "date": "<i",
    "long": "<q",
    "timestamp": "<q",
    "timestamptz": "<q",
    "float": "<f",
    "double": "<d",
}


def schema_json(schema: TableSchema) -> Json:
    fields = [
        _field_json(numbered_field(column)) | ({"doc": column.description} if column.description else {})
        for column in schema.fields
    ]
    keys = [schema.field(name) for name in schema.primary_keys]
    are_allowed = not any(key.type.nullable or key.type.is_nested or key.type.root in FLOATS for key in keys)
    identifiers = [key.id for key in keys] if are_allowed else []
    return {"type": "struct", "schema-id": schema.id, "identifier-field-ids": identifiers, "fields": fields}


def _field_json(field: pa.Field) -> Json:
    return {"id": field_id(field), "name": field.name, "required": not field.nullable, "type": _type_json(field.type)}


def _type_json(kind: pa.DataType) -> Json | str | None:
    inner = members(kind)
    if pa.types.is_struct(kind):
        return {"type": "struct", "fields": [_field_json(member) for member in inner]}
    if pa.types.is_map(kind):
        key, value = inner
        return {"type": "map", "key-id": field_id(key), "key": _type_json(key.type), **_member_json("value", value)}
    if pa.types.is_list(kind):
        return {"type": "list", **_member_json("element", inner[0])}
    return primitive_name(kind)


def _member_json(role: str, field: pa.Field) -> Json:
    return {f"{role}-id": field_id(field), role: _type_json(field.type), f"{role}-required": not field.nullable}


def partition_fields_json(schema: TableSchema) -> list[Json]:
    """Buckets are left out, since Iceberg's hash of a key is not Paimon's."""
    return [
        {"source-id": column.id, "field-id": number, "name": column.name, "transform": "identity"}
        for number, column in enumerate(schema.partition_fields, FIRST_PARTITION_ID)
    ]


def value_of(stored: Stored, kind: DataType) -> Value:
    """Bytes give `None`. No partition has them, and Java's versions order their bounds differently."""
    if isinstance(stored, Decimal):
        numerator, denominator = stored.as_integer_ratio()
        return int(numerator * 10**kind.scale // denominator)
    return None if isinstance(stored, bytes) else stored


def encode_bound(value: bool | int | float | str, kind: DataType) -> bytes:
    """Iceberg's binary form of a single value."""
    if isinstance(value, str):
        return value.encode()
    if kind.root == "DECIMAL":
        unscaled = int(value)
        return unscaled.to_bytes(max(unscaled, ~unscaled).bit_length() // 8 + 1, signed=True)
    return struct.pack(_PACKINGS[primitive_name(kind.arrow) or ""], value)
