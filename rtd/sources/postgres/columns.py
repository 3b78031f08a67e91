"""Keeping an rtd table's columns in step with a definition's. Nothing here does I/O."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import msgspec

from rtd.format.alteration import widens
from rtd.format.definition import column_json
from rtd.format.schema import TableSchema
from rtd.format.types import DataType, Field
from rtd.sources.postgres.definition import CopyNeededError, Definition
from rtd.sources.postgres.upstream import UpstreamTable


def chosen_types(definition: Definition, schema: TableSchema, upstream: UpstreamTable) -> dict[int, DataType]:
    """The types that are to stay as they were chosen, by the columns' numbers in `upstream`."""
    types = {field.id: field.type for field in schema.fields}
    chosen = [column for column in definition.columns if column.is_chosen and column.field_id in types]
    chosen = [column for column in chosen if not column.is_configured or column.name in upstream.chosen]
    if definition.oid == upstream.root.oid:
        return {column.number: types[column.field_id or 0] for column in chosen}
    return by_number({column.name: types[column.field_id or 0] for column in chosen}, upstream)


def by_number(types: dict[str, DataType], upstream: UpstreamTable) -> dict[int, DataType]:
    return {column.number: types[column.name] for column in upstream.columns if column.name in types}


def alteration(definition: Definition, wanted: Sequence[Field], schema: TableSchema) -> list[dict[str, Any]]:
    """The changes that give a table the `wanted` columns, which are in the definition's order.

    Columns are known by their ids, so this also finishes an alter whose definition a crash has kept from being stored.
    """
    present = {field.id: field for field in schema.fields}
    kept = []
    added = []
    for column, field in zip(definition.columns, wanted, strict=True):
        if column.field_id is None:
            added.append(field)
        elif column.field_id in present:
            kept.append((present.pop(column.field_id), field))
        else:
            raise CopyNeededError(f"its column {column.name!r} has been dropped in rtd")
    changes: list[dict[str, Any]] = [{"drop": field.name} for field in present.values()]
    # Columns may have swapped names. No name in PostgreSQL is as long as these.
    renamed = [
        (old.name, f"renaming column {old.id}".ljust(64, "_"), new.name) for old, new in kept if old.name != new.name
    ]
    changes += [{"rename": {"from": old, "to": between}} for old, between, _ in renamed]
    changes += [{"rename": {"from": between, "to": new}} for _, between, new in renamed]
    for old, new in kept:
        if replace(old.type, nullable=True) == new.type:
            continue
        # Of the types that rtd can widen, only a decimal is sure to read the old text as the new type would.
        if old.type.root != "DECIMAL" or not widens(old.type, new.type):
            raise CopyNeededError(f"column {new.name!r} is now {new.type}")
        changes.append({"retype": column_json(new)})
    return changes + [{"add": column_json(field)} for field in added]


def bound(definition: Definition, schema: TableSchema, upstream: UpstreamTable) -> Definition:
    """The definition, with each column tied to the one that has its name in the schema."""
    columns = []
    for column in definition.columns:
        field = schema.field(column.name)
        is_chosen = replace(field.type, nullable=True) != upstream.default_type(column.number)
        is_configured = column.name in upstream.chosen
        columns.append(
            msgspec.structs.replace(column, field_id=field.id, is_chosen=is_chosen, is_configured=is_configured)
        )
    return msgspec.structs.replace(definition, columns=tuple(columns))
