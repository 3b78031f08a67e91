"""Kafka Connect's schemas, which say what an event's numbers and strings stand for."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rtd.codecs.casting.faults import show
from rtd.errors import InvalidInputError
from rtd.format.types import NESTING_MAX

DECIMAL = "org.apache.kafka.connect.data.Decimal"
VARIABLE_DECIMAL = "io.debezium.data.VariableScaleDecimal"
ZONED_TIMESTAMP = "io.debezium.time.ZonedTimestamp"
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
"""The integers that count time: what they are, and their unit."""
WALL_CLOCK_TEXTS = {
    "io.debezium.time.IsoDate": "DATE",
    "io.debezium.time.IsoTime": "TIME",
    "io.debezium.time.IsoTimestamp": "TIMESTAMP",
}
"""These end in a Z although their values have no zone."""

_PRECISION = "connect.decimal.precision"
_INNER = {"array": ("items",), "map": ("keys", "values")}


@dataclass(frozen=True)
class Declared:
    type: str
    name: str
    members: Mapping[str, "Declared"]
    """A struct's fields, an array's `items`, or a map's `keys` and `values`."""
    scale: int = 0
    precision: int | None = None


def member(declared: Declared | None, name: str) -> Declared | None:
    return declared.members.get(name) if declared else None


def parse_schema(document: Any, depth: int = 0) -> Declared:
    if depth > NESTING_MAX:
        raise InvalidInputError(f"the schema nests deeper than the limit of {NESTING_MAX} levels")
    try:
        kind = document["type"]
        name = document.get("name") or ""
        inner = {part: document[part] for part in _INNER.get(kind, ())}
        inner |= {field["field"]: field for field in document["fields"]} if kind == "struct" else {}
        scale = 0
        precision = None
        if name == DECIMAL:
            scale = int(document["parameters"]["scale"])
            precision = document["parameters"].get(_PRECISION)
            precision = None if precision is None else int(precision)
        if not all(isinstance(text, str) for text in (kind, name, *inner)):
            raise TypeError("a name is not text")
    except (LookupError, TypeError, ValueError, AttributeError):
        raise InvalidInputError(f"{show(document)} is not a Kafka Connect schema") from None
    return Declared(kind, name, {part: parse_schema(of, depth + 1) for part, of in inner.items()}, scale, precision)
