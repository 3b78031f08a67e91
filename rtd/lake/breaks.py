"""The steps in a table's schemas that old rows cannot follow.

After an alter, the rows of every earlier schema can be read under the new one. A reload replaces all rows, and so may
bring a schema of which that is not true. Such a step is a *break*. The snapshots before it stay readable under their
own schemas, but none of their rows may join those that came after it.
"""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from rtd.format.reloading import is_reload
from rtd.format.schema import TableSchema
from rtd.lake.option_changes import Schemas


class Break(NamedTuple):
    """The first schema that the earlier rows do not fit, and why."""

    schema_id: int
    reason: str


def find_break(schemas: Schemas, start: int, end: int) -> Break | None:
    """The first break on the way from the schema `start` to the schema `end`."""
    on_the_way = (schemas[number] for number in range(start, end + 1) if number in schemas)
    for before, after in itertools.pairwise(on_the_way):
        for reason in _misfits(before, after):
            return Break(after.id, reason)
    return None


def until_break(schemas: Schemas, start: int) -> Schemas:
    """The schemas without those that the rows of the schema `start` do not fit."""
    found = find_break(schemas, start, max(schemas))
    return {number: schema for number, schema in schemas.items() if found is None or number < found.schema_id}


def has_other_key(before: TableSchema, after: TableSchema) -> bool:
    return _key_ids(before) != _key_ids(after)


def _key_ids(schema: TableSchema) -> list[int]:
    return [schema.field(name).id for name in schema.primary_keys]


def _misfits(before: TableSchema, after: TableSchema) -> Iterator[str]:
    if has_other_key(before, after):
        yield "the primary key has changed"
    if not is_reload(before, after):  # An alter that drops a column and adds its namesake means old rows to lack it.
        return
    for column in after.fields:
        old = before.by_id.get(column.id)
        namesake = before.by_name.get(column.name)
        if old is None and namesake and namesake.id not in after.by_id and str(namesake.type) != str(column.type):
            yield f"column {column.name!r} has gone from {namesake.type} to {column.type}"
        if not column.type.nullable and (old is None or old.type.nullable):
            yield f"column {column.name!r} has become NOT NULL"
    ordering = (*before.options.sequence_fields, *itertools.chain(*before.options.sequence_groups))
    for name in ordering:
        if name in before.by_name and before.field(name).id not in after.by_id:
            yield f"column {name!r}, which ordered the versions of a row, is gone"
