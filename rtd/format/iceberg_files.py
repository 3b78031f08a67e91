"""Whether Iceberg's readers get the right values from a data file that is old, or that another engine wrote.

Paimon's readers find a column by the name that it had when the file was written, and convert its values. Iceberg's go
by the field ids in the file, and convert next to nothing. Java Paimon 0.9 writes no ids, and then they go by name.
"""

from collections.abc import Iterable, Iterator, Mapping
from enum import Enum, auto

import pyarrow as pa

from rtd.format.data_files import file_columns, numbered_field
from rtd.format.iceberg_rules import column_obstacle, members, misfits, primitive_name
from rtd.format.schema import TableSchema
from rtd.format.types import Field

_ID = b"PARQUET:field_id"


class Likeness(Enum):
    """How a file's columns compare with those that rtd would have written."""

    SAME = auto()
    WITHOUT_IDS = auto()
    OTHER = auto()


def likeness(stored: pa.Schema, written: TableSchema) -> Likeness:
    """`stored` is what the footer of a file of the schema `written` says. A thin file lacks the copies of its keys."""
    ours = {column.name: numbered_field(column) for column in file_columns(written)}
    if not ours.keys() >= set(stored.names):
        return Likeness.OTHER
    found_ids, found_types = zip(*_parts(stored), strict=True)
    ids, types = zip(*_parts(ours[name] for name in stored.names), strict=True)
    if found_types != types:
        return Likeness.OTHER
    if found_ids == ids:
        return Likeness.SAME
    return Likeness.OTHER if any(found_ids) else Likeness.WITHOUT_IDS


def _parts(fields: Iterable[pa.Field]) -> Iterator[tuple[bytes | None, object]]:
    """The id and the type of each field, and of each field inside it."""
    for field in fields:
        kind = field.type
        names = kind.names if pa.types.is_struct(kind) else None
        yield (field.metadata or {}).get(_ID), primitive_name(kind) or (kind.id, names)
        yield from _parts(members(kind))


def schema_obstacles(written: TableSchema, schema: TableSchema) -> Iterator[str]:
    """Why Iceberg's readers would misread any file of the one schema under the other."""
    for reason in misfits(written, schema):
        yield f"some files are from before a change of type, and {reason}"
    # Some readers refuse a whole file for one column that they do not know, even if they were not asked for it.
    for column in written.fields:
        if column.id not in schema.by_id and column_obstacle(column):
            yield f"some files still hold the dropped column {column.name!r}, and Iceberg does not allow {column.type}"


def named_columns(schemas: Mapping[int, TableSchema], newest: TableSchema) -> dict[str, Field]:
    """The column that each name in a file without ids stands for. A dropped one keeps its name until that is taken."""
    by_id: dict[int, Field] = {}
    for schema in (*(schemas[number] for number in sorted(schemas) if number < newest.id), newest):
        for column in file_columns(schema):
            by_id.pop(column.id, None)  # So the columns stay in the order of their last use.
            by_id[column.id] = column
    return {column.name: column for column in by_id.values()}


def misnamed(written: TableSchema, named: Mapping[str, Field]) -> str | None:
    """A column of this schema's files that readers would not find by name, or would take for another."""
    for column in file_columns(written):
        now = named.get(column.name)
        if now is None or now.id != column.id or (column.type.is_nested and now.type != column.type):
            return column.name
    return None
