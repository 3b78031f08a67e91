"""Which tables Iceberg's readers can take from Paimon's data files, and which changes of columns they can follow.

Those readers merge nothing, and find each column by the field id in the Parquet file. So these rules go by the Arrow
fields that the files are written with.
"""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

import pyarrow as pa

from rtd.errors import UnsupportedError
from rtd.format.data_files import numbered_field
from rtd.format.options import ICEBERG
from rtd.format.schema import TableSchema
from rtd.format.types import TIMESTAMPS, DataType, Field

_PRIMITIVES = {
    pa.bool_(): "boolean",
    pa.int8(): "int",
    pa.int16(): "int",
    pa.int32(): "int",
    pa.int64(): "long",
    pa.float32(): "float",
    pa.float64(): "double",
    pa.date32(): "date",
    pa.timestamp("us"): "timestamp",
    pa.timestamp("us", "UTC"): "timestamptz",
    pa.string(): "string",
    pa.binary(): "binary",
}
_PROMOTIONS = {("int", "long"), ("float", "double")}
_RESERVED_NAMES = {"_file", "_pos", "_deleted", "_spec_id", "_partition", "_row_id", "_last_updated_sequence_number"}


def primitive_name(kind: pa.DataType) -> str | None:
    """The Iceberg type that is stored as this one is, if there is one. A nested type has none."""
    if pa.types.is_decimal(kind):
        return f"decimal({kind.precision}, {kind.scale})"
    return _PRIMITIVES.get(kind)


def field_id(field: pa.Field) -> int:
    return int(field.metadata[b"PARQUET:field_id"])


def members(kind: pa.DataType) -> list[pa.Field]:
    """The fields directly inside a type."""
    if pa.types.is_map(kind):
        return [kind.key_field, kind.item_field]
    return [kind.field(index) for index in range(kind.num_fields)]


def location_obstacles(url: str) -> Iterator[str]:
    """Why Iceberg's readers would get wrong rows from any table below this folder."""
    if "*" in url or "?" in url:
        yield (
            f"{ICEBERG} does not allow * or ? in the path {url}: ClickHouse takes it for a pattern, and finds no rows; "
            "move the warehouse"
        )


def check_location(schema: TableSchema, url: str) -> None:
    if schema.options.iceberg:
        for obstacle in location_obstacles(url):
            raise UnsupportedError(obstacle)


def table_obstacles(schema: TableSchema) -> Iterator[str]:
    """Why Iceberg's readers would get wrong rows from a table of this schema."""
    if schema.primary_keys and not schema.has_lifts:
        yield (
            f"{ICEBERG} needs deletion vectors in a table with a primary key: without them the files hold several "
            "versions of a row, which Iceberg's readers cannot merge; create the table with "
            "deletion-vectors.enabled=true, which an alter cannot set"
        )
    for column in schema.fields:
        if reason := column_obstacle(column):
            yield f"{ICEBERG} does not allow column {column.name!r}, which is {column.type}: {reason}"
    yield from _name_obstacles(schema)


def _name_obstacles(schema: TableSchema) -> Iterator[str]:
    known: dict[str, str] = {}
    for name in _full_names(map(numbered_field, schema.fields)):
        if name in _RESERVED_NAMES:
            yield f"{ICEBERG} does not allow column {name!r}: readers give their own values under that name; rename it"
        # DuckDB would take one for the other in silence, and Java refuses a schema that has a full name twice.
        if name.lower() in known:
            yield (
                f"{ICEBERG} does not allow column {name!r} beside {known[name.lower()]!r}: Iceberg's readers join "
                "nested names with a dot, and some ignore their case; rename one"
            )
        known[name.lower()] = name


def _full_names(fields: Iterable[pa.Field], prefix: str = "") -> Iterator[str]:
    for field in fields:
        yield prefix + field.name
        yield from _full_names(members(field.type), f"{prefix}{field.name}.")


def column_obstacle(column: Field) -> str | None:
    for kind in column.type.walk():
        if kind.root == "TIME":
            return "Paimon stores a time in milliseconds and Iceberg in microseconds; use STRING"
        if kind.root == "MULTISET":
            return "Iceberg has no such type; use MAP"
        if not kind.is_nested and primitive_name(kind.arrow) is None:
            return "only timestamps of precision 4 to 6 are stored in Iceberg's microseconds; use precision 6"
    ids = [field_id(field) for field in _walk(numbered_field(column))]
    if len(set(ids)) < len(ids):
        return "Paimon gives the parts of this map's key the same field ids as other parts; use a simpler key"
    return None


def allowed_type(kind: DataType) -> DataType:
    """The type to choose in place of one that rtd has inferred. It holds all of that one's values."""
    if kind.root == "TIME":
        return DataType("STRING", nullable=kind.nullable)
    if kind.root in TIMESTAMPS:
        return replace(kind, precision=6)
    return replace(kind, children=tuple(replace(child, type=allowed_type(child.type)) for child in kind.children))


def misfits(old: TableSchema, new: TableSchema) -> Iterator[str]:
    """Why Iceberg's readers could not read files of the old schema under the new one, for each such column."""
    for column in new.fields:
        earlier = old.by_id.get(column.id)
        if not column.type.nullable and (earlier is None or earlier.type.nullable):
            yield f"column {column.name!r} cannot become NOT NULL in Iceberg"
        elif earlier and earlier.type != column.type and not _keeps_values(earlier, column):
            yield f"column {column.name!r} cannot go from {earlier.type} to {column.type} in Iceberg"


def reuses_a_name(schemas: Mapping[int, TableSchema], since_id: int, new: TableSchema) -> bool:
    """Whether a column has taken, since that schema, a name that another column had then or earlier.

    ClickHouse takes a file's names from the snapshot that added it, and would filter its rows by the other column. So
    such a change needs a snapshot that adds all files anew.
    """
    if since_id == new.id:
        return False
    unchanged = {(column.name, column.id) for column in schemas[since_id].fields}
    taken = {column.name: column.id for column in new.fields if (column.name, column.id) not in unchanged}
    earlier = (column for schema in list(schemas.values()) if schema.id <= since_id for column in schema.fields)
    return any(taken.get(column.name, column.id) != column.id for column in earlier)


def _keeps_values(old: Field, new: Field) -> bool:
    before = {field_id(field): field.type for field in _walk(numbered_field(old))}
    return all(_promotes(before.get(field_id(field), field.type), field.type) for field in _walk(numbered_field(new)))


def _promotes(old: pa.DataType, new: pa.DataType) -> bool:
    if pa.types.is_nested(old) or pa.types.is_nested(new):
        return bool(old.id == new.id)
    if pa.types.is_decimal(old) and pa.types.is_decimal(new):
        return bool(old.scale == new.scale and old.precision <= new.precision)
    names = primitive_name(old), primitive_name(new)
    return names[0] == names[1] or names in _PROMOTIONS


def _walk(field: pa.Field) -> Iterator[pa.Field]:
    yield field
    for member in members(field.type):
        yield from _walk(member)
