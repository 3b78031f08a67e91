"""Fitting a table's columns to the Avro schemas of the records that are about to be written to it.

The engine's own evolution goes by values. A schema is the better guide, since it has a column's exact type before the
column has any value, and since Debezium's values cannot be decoded until their column has a type.
"""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import msgspec

from rtd.codecs.casting.names import fold
from rtd.engine import Table
from rtd.errors import InvalidInputError
from rtd.format.alteration import altered, widens
from rtd.format.iceberg_rules import allowed_type
from rtd.format.kinds import KIND_COLUMN
from rtd.format.schema import TableSchema
from rtd.format.types import DataType
from rtd.runtime import Runtime
from rtd.sources.debezium import Records, declared_table
from rtd.sources.kafka.avro_schemas import AvroSchema, Document

log = logging.getLogger(__name__)


async def fit_table(table: Table, avro: AvroSchema, runtime: Runtime, *, is_plain: bool) -> None:
    """Add and widen columns, durably. Whatever no alter can mend is left for the decoder to refuse, with its record."""
    while True:
        schema = table.schema
        changes = await runtime.compute(partial(_changes, schema, avro, is_plain))
        if not changes:
            return
        try:
            await table.alter(changes)
        except InvalidInputError:
            if table.schema.id == schema.id:  # Otherwise another alter came first.
                raise
        else:
            log.info("table %s follows the schema of its records: %s", table.name, changes)
            return


def _changes(schema: TableSchema, avro: AvroSchema, is_plain: bool) -> list[dict[str, Any]]:
    return [change for change in _wanted_changes(schema, avro, is_plain) if _is_possible(schema, change)]


def _wanted_changes(schema: TableSchema, avro: AvroSchema, is_plain: bool) -> Iterator[dict[str, Any]]:
    by_folded = {fold(field.name): field for field in schema.fields}
    for name, kind in _columns(avro, is_plain).items():
        field = schema.by_name.get(name) or by_folded.get(fold(name))
        if field is None:
            yield {"add": {"name": name, "type": (allowed_type(kind) if schema.options.iceberg else kind).to_json()}}
        elif (wider := _widened(field.type, kind)) != field.type:
            yield {"retype": {"name": field.name, "type": wider.to_json()}}


def _is_possible(schema: TableSchema, change: dict[str, Any]) -> bool:
    """A key cannot be widened, for example, but the values that fit it can still be written."""
    try:
        altered(schema, [change], 0)
    except InvalidInputError:
        return False
    return True


def _widened(old: DataType, declared: DataType) -> DataType:
    new = replace(declared, nullable=old.nullable)
    if old.root == new.root == "DECIMAL":
        scale = max(old.scale, new.scale)
        whole_digits = max(old.precision - old.scale, new.precision - new.scale)
        new = replace(new, precision=whole_digits + scale, scale=scale)
    return new if widens(old, new) else old


@lru_cache(maxsize=256)
def _columns(avro: AvroSchema, is_plain: bool) -> dict[str, DataType]:
    """The type of each of a row's fields that has one. The fields that flattening adds are no columns of the source."""
    members = {field["field"]: field for field in avro.connect.get("fields", ())}
    if is_plain:
        fields = [field for name, field in members.items() if name != KIND_COLUMN]
    elif "op" in members and "fields" in members.get("after", ()):
        fields = members["after"]["fields"]
    else:
        fields = [field for name, field in members.items() if not name.startswith("__")]
    origin = members.get("source", {}).get("name", "")
    connector = origin.removeprefix("io.debezium.connector.").partition(".")[0]
    types = {field["field"]: _column_type(field, connector) for field in fields}
    return {name: kind for name, kind in types.items() if kind}


def _column_type(field: Document, connector: str) -> DataType | None:
    """The type that the field would get in a table that rtd creates, or None if the user has to choose one."""
    schema = {"type": "struct", "fields": [{"field": "after", "type": "struct", "fields": [field]}]}
    payload = {"op": "c", "after": {field["field"]: None}, "source": {"connector": connector}}
    event = msgspec.json.encode({"schema": schema, "payload": payload})
    try:
        declared = declared_table(Records([event], str), {})
    except InvalidInputError:
        return None
    return declared[0][0].type if declared and declared[0] else None
