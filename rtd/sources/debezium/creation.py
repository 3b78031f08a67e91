"""The table that events describe: a type for each column that holds what its schema can carry, and the key."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.names import match_names
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.types import DataType, Field, parse_type
from rtd.sources.debezium.events import UPSERTS, Event, Records, is_metadata, parse_event
from rtd.sources.debezium.flattening import id_columns
from rtd.sources.debezium.schemas import DECIMAL, STRUCTURED, TICKS, VARIABLE_DECIMAL, Declared, declarations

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
# Timestamps in milliseconds get six digits too, so that the column outlasts a change of the source's precision.
_COUNTED = {"DATE": "DATE", "TIME": "TIME(3)", "TIMESTAMP": "TIMESTAMP(6)"}
_DAY_MS = 86_400_000
_DATES = ("io.debezium.time.IsoDate", f"{STRUCTURED}Date")
# The schemas of these timestamps do not say how many digits they have.
_SPELLED_TIMESTAMPS = {
    "io.debezium.time.IsoTimestamp": "TIMESTAMP(6)",
    f"{STRUCTURED}Timestamp": "TIMESTAMP(6)",
    "io.debezium.time.ZonedTimestamp": "TIMESTAMP(6) WITH LOCAL TIME ZONE",
    f"{STRUCTURED}ZonedTimestamp": "TIMESTAMP(6) WITH LOCAL TIME ZONE",
}
_CONNECTORS_WITH_NANOSECONDS = ("sqlserver", "oracle", "db2")
_CONTAINERS = {"array": ("ARRAY", ("element",)), "map": ("MAP", ("key", "value"))}
_DIGITS_MAX = 38
# PostgreSQL keeps a scale of at most 1,000 in 11 bits, and Debezium reads those without their sign.
_POSTGRES_SCALE_MAX = 1000
_POSTGRES_SCALES = 2048
_STRING = DataType("STRING")


class NoTypeError(UnsupportedError):
    """The events do not say enough to choose a column's type, so the user must."""


def declared_table(
    records: Records, chosen: Mapping[str, DataType]
) -> tuple[tuple[Field, ...], tuple[str, ...] | None] | None:
    """The columns and the key of the first event that has a row, if any has. `chosen` types win over the schema's.

    The key is None if the event came without one, and empty if it said that the source has none.
    """
    found = _first_with_row(records)
    if found is None:
        return None
    index, event = found
    try:
        fields, key = _described(event, chosen, records)
    except InvalidInputError as error:
        raise placed(error, records.place(index)) from None
    if event.key is not None:
        return fields, key
    has_null_key = records.keys[index] is None if records.keys else not event.is_bare and "key" in event.document
    return fields, () if has_null_key else None


def _first_with_row(records: Records) -> tuple[int, Event] | None:
    """The records of transactions and schema changes count as rows only if there are no others, as on their topics."""
    first_metadata = None
    for index in range(len(records)):
        event = parse_event(records, index, ("event_count", "ddl"))
        if event.is_flattened and is_metadata(event.value or {}):
            first_metadata = first_metadata or (index, event)
        # A flattened delete may declare only a few of the columns.
        elif event.op in UPSERTS or (event.before is not None and not event.is_flattened):
            return index, event
    return first_metadata


def _described(
    event: Event, chosen: Mapping[str, DataType], records: Records
) -> tuple[tuple[Field, ...], tuple[str, ...]]:
    _, _, row = declarations(None, event.value_schema, event.is_flattened)
    if row is None:
        raise InvalidInputError(
            "the event has no schema, so the types of its columns cannot be known; "
            "create the table first, or send the schema (schemas.enable=true)"
        )
    sample = event.after or event.before or {}
    ids = id_columns(event.key, sample) if event.is_flattened and not row.is_table_row else ()
    names = [name for name in row.members if name != "__deleted"]
    given = list(chosen.values())
    types = {name: given[at] for name, at in match_names(list(chosen), names).items()}
    for name in names:
        if name in ids and row.members[name].members:
            types.setdefault(name, _STRING)  # A key cannot be nested, so it holds the object's JSON.
        elif name not in types:
            has_nanoseconds = event.connector in _CONNECTORS_WITH_NANOSECONDS or _shows_nanoseconds(sample.get(name))
            column = _Column(name, bool(ids), has_nanoseconds, records)
            types[name] = column.type_for(row.members[name])
    return tuple(Field(-1, name, types[name]) for name in names), ids or tuple(event.key or ())


def _shows_nanoseconds(value: object) -> bool:
    if isinstance(value, dict):
        return value.get("precision") in (7, 8, 9)
    return isinstance(value, str) and re.search(r"\.[0-9]{7}", value) is not None


@dataclass(frozen=True)
class _Column:
    """What is known of a column besides its schema."""

    name: str
    is_of_documents: bool
    """MongoDB declares each document by itself, so the next may have a larger number or a longer array."""
    has_nanoseconds: bool
    """Whether its timestamps may have over six digits. rtd writes no TIMESTAMP that holds those."""
    records: Records
    """The events that are at hand."""

    def type_for(self, declared: Declared) -> DataType:
        name = declared.name
        if name in TICKS:
            root, unit = TICKS[name]
            is_beyond_time = root == "TIME" and (unit != "ms" or self._leaves_the_day())
            return _STRING if unit == "ns" or is_beyond_time else parse_type(_COUNTED[root])
        if name in _DATES:
            return DataType("DATE")
        if name in _SPELLED_TIMESTAMPS:
            return _STRING if self.has_nanoseconds else parse_type(_SPELLED_TIMESTAMPS[name])
        if name in (DECIMAL, VARIABLE_DECIMAL):
            return self._decimal_for(declared)
        if self.is_of_documents and declared.type == "int32":
            return DataType("BIGINT")
        if declared.type in _PLAIN:
            return parse_type(_PLAIN[declared.type])
        if name.startswith(STRUCTURED) or (self.is_of_documents and declared.is_array_as_document):
            return _STRING
        if not declared.members:
            raise NoTypeError(f"column {show(self.name)} is {show(name or declared.type)}, which is not supported")
        root, names = _CONTAINERS.get(declared.type, ("ROW", tuple(declared.members)))
        inner = map(self.type_for, declared.members.values())
        return DataType(root, children=tuple(Field(-1, part, kind) for part, kind in zip(names, inner, strict=True)))

    def _leaves_the_day(self) -> bool:
        """Whether an event has milliseconds here that are no time of day, as PostgreSQL's 24:00 is not."""
        for index in range(len(self.records)):
            with suppress(InvalidInputError):  # A bad event is refused when it is decoded.
                value = (parse_event(self.records, index, ()).after or {}).get(self.name)
                if isinstance(value, int) and not 0 <= value < _DAY_MS:
                    return True
        return False

    def _decimal_for(self, declared: Declared) -> DataType:
        if declared.scale > _POSTGRES_SCALE_MAX:
            declared = replace(declared, scale=declared.scale - _POSTGRES_SCALES)
        # A scale may be negative, or greater than the precision, but not in a DECIMAL.
        scale = max(declared.scale, 0)
        precision = max((declared.precision or _DIGITS_MAX) - declared.scale, 0) + scale
        if declared.name == VARIABLE_DECIMAL or not 0 < precision <= _DIGITS_MAX:
            raise NoTypeError(
                f"column {show(self.name)} is a decimal that no one DECIMAL is sure to hold, although STRING is; "
                "create the table first"
            )
        return DataType("DECIMAL", precision=precision, scale=scale)
