"""The table that events describe, when they carry their schema."""

from collections.abc import Mapping

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.names import match_names
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.types import DataType, Field, parse_type
from rtd.sources.debezium.connect import DECIMAL, TICKS, VARIABLE_DECIMAL, WALL_CLOCK_TEXTS, ZONED_TIMESTAMP, Declared
from rtd.sources.debezium.events import declarations, parse_event
from rtd.sources.debezium.records import Records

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


def declared_table(
    records: Records, chosen: Mapping[str, DataType]
) -> tuple[tuple[Field, ...], tuple[str, ...] | None] | None:
    """The columns and the key of the first event that has a row, if any has. `chosen` types win over the schema's.

    The key is None if the event came without one, and empty if it said that the source has none.
    """
    for index in range(len(records)):
        event = parse_event(records, index, ())
        if event.after is None and event.before is None:
            continue
        try:
            row = declarations(None, event.value_schema, event.is_flattened)[2]
            if row is None:
                raise InvalidInputError(
                    "the event has no schema, so the types of its columns cannot be known; "
                    "create the table first, or send the schema (schemas.enable=true)"
                )
            names = [name for name in row.members if name != "__deleted"]
            given = list(chosen.values())
            types = {name: given[at] for name, at in match_names(list(chosen), names).items()}
            fields = tuple(Field(-1, name, types.get(name) or _type_of(row.members[name], name)) for name in names)
        except InvalidInputError as error:
            raise placed(error, records.place(index)) from None
        if event.key is not None:
            return fields, tuple(event.key)
        says_none = records.keys[index] is None if records.keys else not event.is_bare and "key" in event.document
        return fields, () if says_none else None
    return None


def _type_of(declared: Declared, column: str) -> DataType:
    name = declared.name
    if name in TICKS or name in WALL_CLOCK_TEXTS:
        return parse_type(_TEMPORAL[TICKS[name][0] if name in TICKS else WALL_CLOCK_TEXTS[name]])
    if name == ZONED_TIMESTAMP:
        return DataType("TIMESTAMP_LTZ", precision=6)
    if name == DECIMAL and 0 <= declared.scale <= (precision := declared.precision or 38) <= 38:
        return DataType("DECIMAL", precision=precision, scale=declared.scale)
    if name in (DECIMAL, VARIABLE_DECIMAL):
        raise NoTypeError(
            f"column {show(column)} is a decimal that no one DECIMAL is sure to hold; create the table first"
        )
    inner = [_type_of(part, column) for part in declared.members.values()]
    if declared.type in _PLAIN:
        return parse_type(_PLAIN[declared.type])
    root, names = _CONTAINERS.get(declared.type, ("ROW", tuple(declared.members)))
    if not inner or name.startswith("io.debezium.time."):
        raise UnsupportedError(f"column {show(column)} is {show(name or declared.type)}, which is not supported")
    return DataType(root, children=tuple(Field(-1, part, kind) for part, kind in zip(names, inner, strict=True)))
