"""Kafka Connect's schemas, which say what an event's numbers and strings stand for, and so a column's type."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rtd.codecs.casting.faults import show
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.types import NESTING_MAX, DataType, Field, parse_type

DECIMAL = "org.apache.kafka.connect.data.Decimal"
VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
TICKS = {
    "io.debezium.time.Date": ("DATE", "days"),
    "org.apache.kafka.connect.data.Date": ("DATE", "days"),
    "io.debezium.time.Time": ("TIME", "ms"),
    "org.apache.kafka.connect.data.Time": ("TIME", "ms"),
    "io.debezium.time.MicroTime": ("TIME", "us"),
    "io.debezium.time.NanoTime": ("TIME", "ns"),
    "io.debezium.time.Timestamp": ("TIMESTAMP", "ms"),
    "org.apache.kafka.connect.data.Timestamp": ("TIMESTAMP", "ms"),
    "io.debezium.time.MicroTimestamp": ("TIMESTAMP", "us"),
    "io.debezium.time.NanoTimestamp": ("TIMESTAMP", "ns"),
}
"""The names of the integers that count time, each with what it stands for and its unit."""
WALL_CLOCK_TEXTS = {
    "io.debezium.time.IsoDate": "DATE",
    "io.debezium.time.IsoTime": "TIME",
    "io.debezium.time.IsoTimestamp": "TIMESTAMP",
}
"""The names of the texts that end in a Z, although their values have no zone."""

_INNER = {"array": ("items",), "map": ("keys", "values")}
_PLAIN = {
    "boolean": "BOOLEAN",
    "string": "STRING",
    "bytes": "BYTES",
    "int8": "TINYINT",
    "int16": "SMALLINT",
    "int32": "INT",
    "int64": "BIGINT",
    "float": "FLOAT",
    "float32": "FLOAT",
    "double": "DOUBLE",
    "float64": "DOUBLE",
}
# Milliseconds get six digits too, so that the column outlasts a change of the source's precision.
_TEMPORAL = {"DATE": "DATE", "TIME": "TIME(3)", "TIMESTAMP": "TIMESTAMP(6)"}
_CONTAINERS = {"array": ("ARRAY", ("element",)), "map": ("MAP", ("key", "value"))}


class NoTypeError(UnsupportedError):
    """The events do not say enough to choose a column's type, so the user must."""


@dataclass(frozen=True)
class Declared:
    """What a schema says of one value."""

    type: str
    name: str
    members: Mapping[str, "Declared"]
    """A struct's fields, an array's `items`, or a map's `keys` and `values`."""
    scale: int = 0
    precision: int | None = None


def member(declared: Declared | None, name: str) -> Declared | None:
    return declared.members.get(name) if declared else None


def declarations(key_schema: Any, value_schema: Any, is_flattened: bool) -> tuple[Declared | None, ...]:
    """What an event's two schemas declare for its key, its `before` and its `after`."""
    key, value = (None if schema is None else _parse_schema(schema) for schema in (key_schema, value_schema))
    return (key, value, value) if is_flattened else (key, member(value, "before"), member(value, "after"))


def _parse_schema(document: Any, depth: int = 0) -> Declared:
    if depth > NESTING_MAX:
        raise InvalidInputError(f"the schema nests deeper than the limit of {NESTING_MAX} levels")
    try:
        kind = document["type"]
        name = document.get("name") or ""
        inner = {part: document[part] for part in _INNER.get(kind, ())}
        inner |= {field["field"]: field for field in document["fields"]} if kind == "struct" else {}
        parameters = document["parameters"] if name == DECIMAL else {"scale": 0}
        scale = int(parameters["scale"])
        precision = parameters.get("connect.decimal.precision")
        precision = None if precision is None else int(precision)
        if not all(isinstance(text, str) for text in (kind, name, *inner)):
            raise TypeError("a name is not text")
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InvalidInputError(f"{show(document)} is not a Kafka Connect schema") from None
    members = {part: _parse_schema(schema, depth + 1) for part, schema in inner.items()}
    return Declared(kind, name, members, scale, precision)


def column_type(declared: Declared, column: str) -> DataType:
    """The type that holds the declared values. `column` is only for messages."""
    name = declared.name
    if name in TICKS or name in WALL_CLOCK_TEXTS:
        return parse_type(_TEMPORAL[TICKS[name][0] if name in TICKS else WALL_CLOCK_TEXTS[name]])
    if name == "io.debezium.time.ZonedTimestamp":
        return DataType("TIMESTAMP_LTZ", precision=6)
    precision = declared.precision or 38
    if name == DECIMAL and 0 <= declared.scale <= precision <= 38:
        return DataType("DECIMAL", precision=precision, scale=declared.scale)
    if name in (DECIMAL, VARIABLE_DECIMAL):
        raise NoTypeError(
            f"column {show(column)} is a decimal that no one DECIMAL is sure to hold; create the table first"
        )
    inner = [column_type(part, column) for part in declared.members.values()]
    if declared.type in _PLAIN:
        return parse_type(_PLAIN[declared.type])
    root, names = _CONTAINERS.get(declared.type, ("ROW", tuple(declared.members)))
    if not inner or name.startswith("io.debezium.time."):
        raise UnsupportedError(f"column {show(column)} is {show(name or declared.type)}, which is not supported")
    return DataType(root, children=tuple(Field(-1, part, kind) for part, kind in zip(names, inner, strict=True)))
