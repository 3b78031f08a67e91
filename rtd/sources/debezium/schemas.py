"""Kafka Connect's schemas, which say what an event's numbers and strings stand for."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from rtd.codecs.casting.faults import show
from rtd.errors import InvalidInputError
from rtd.format.types import NESTING_MAX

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
STRUCTURED = "io.debezium.time.Structured"
"""How the names of the objects of `time.precision.mode=structured` begin."""

_INNER = {"array": ("items",), "map": ("keys", "values")}


@dataclass(frozen=True)
class Declared:
    """What a schema says of one value."""

    type: str
    name: str
    members: Mapping[str, "Declared"]
    """A struct's fields, an array's `items`, or a map's `keys` and `values`."""
    scale: int = 0
    precision: int | None = None
    default: Any = None

    @property
    def is_table_row(self) -> bool:
        """Whether this is a relational connector's row, which has every column unless a transform has dropped some."""
        return self.name.endswith(".Value")

    @property
    def is_array_as_document(self) -> bool:
        return self.type == "struct" and are_positions(self.members)


def are_positions(names: Iterable[str]) -> bool:
    """Whether these are the members `_0`, `_1` and so on, which MongoDB's `array.encoding=document` gives an array."""
    return all(name == f"_{position}" for position, name in enumerate(names))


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
    return Declared(kind, name, members, scale, precision, document.get("default"))
