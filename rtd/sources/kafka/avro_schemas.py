"""Avro schemas, translated so that a record can be rewritten as the JSON that rtd's decoders read.

Debezium's events become what Kafka Connect's `JsonConverter` would have written, schema and all. So there is one
decoder of Debezium's types, and the converter that a connector uses makes no difference to a table. Plain records
become plain JSON, with dates and times in ISO 8601 and decimals as numbers.

fastavro reads a record and msgspec writes it, both in native code. Python touches only those values which the two
would get wrong between them, such as floats and the entries of a map.
"""

import math
import struct
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import partial
from io import BytesIO
from typing import Any, TypeAlias
from uuid import UUID

import fastavro
import msgspec
import numpy as np
from fastavro.schema import SchemaParseException

from rtd.codecs.casting.faults import show
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.types import NESTING_MAX
from rtd.sources.debezium.schemas import DECIMAL

Document: TypeAlias = dict[str, Any]
Rewrite: TypeAlias = Callable[[Any], Any]
"""Turns a value that fastavro has read, and that is not null, into the one for msgspec to write."""

# A named type is spelled out at each use, so a short schema can stand for a huge one.
_TYPES_MAX = 50_000
_CONNECT_TYPES = {
    "null": "string",
    "boolean": "boolean",
    "int": "int32",
    "long": "int64",
    "float": "float",
    "double": "double",
    "bytes": "bytes",
    "string": "string",
    "enum": "string",
    "fixed": "bytes",
}
_INSTANT = "io.debezium.time.ZonedTimestamp"
# Avro's logical types of time, each with the name that stands for the same in a Kafka Connect schema.
_TIMES = {
    ("int", "date"): "io.debezium.time.Date",
    ("int", "time-millis"): "io.debezium.time.Time",
    ("long", "time-micros"): "io.debezium.time.MicroTime",
    ("long", "local-timestamp-millis"): "io.debezium.time.Timestamp",
    ("long", "local-timestamp-micros"): "io.debezium.time.MicroTimestamp",
    ("long", "local-timestamp-nanos"): "io.debezium.time.NanoTimestamp",
    ("long", "timestamp-millis"): _INSTANT,
    ("long", "timestamp-micros"): _INSTANT,
    ("long", "timestamp-nanos"): _INSTANT,
}
_MAP_ENTRY = "io.confluent.connect.avro.MapEntry"
_DECIMAL_BYTES_MAX = 64
_SCALE_MAX = 1000


@dataclass(frozen=True)
class _Type:
    """One translated type."""

    avro: Any
    """The schema that fastavro reads by. It has no defaults, which only a reader of another schema would need."""
    connect: Document
    """The same type in a Kafka Connect schema."""
    label: str
    """What Kafka Connect calls the type when it is a branch of a union."""
    rewrite: Rewrite | None = None
    takes_bytes: bool = True


class AvroSchema:
    """The schema that some keys or values were written with. It never changes, so any thread may use it.

    `texts` are the schemas that it refers to, each after those that it needs in turn, and last the schema itself.
    """

    def __init__(self, texts: Sequence[str], *, is_plain: bool) -> None:
        translator = _Translator(is_plain)
        try:
            *_, root = [translator.translate(msgspec.json.decode(text), "", 0) for text in texts]
            self._avro = fastavro.parse_schema(root.avro)
        except InvalidInputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RecursionError, SchemaParseException) as error:
            raise InvalidInputError(f"it is not a valid Avro schema ({type(error).__name__}: {error})") from None
        self.connect = root.connect
        """The same schema, as Kafka Connect's `JsonConverter` would write it."""
        self._rewrite = root.rewrite
        self._template = b"%b"
        if not is_plain:
            self._template = b'{"schema":%b,"payload":%%b}' % msgspec.json.encode(root.connect).replace(b"%", b"%%")

    def to_json(self, data: bytes, start: int) -> bytes | None:
        """The JSON of the datum that fills `data` from `start` on, or None if the datum is null."""
        stream = BytesIO(data)
        stream.seek(start)
        try:
            datum = fastavro.schemaless_reader(stream, self._avro)
            if datum is not None and self._rewrite:
                datum = self._rewrite(datum)
        except EOFError:
            raise InvalidInputError("it ends too soon") from None
        except (ValueError, LookupError, OverflowError, struct.error) as error:
            raise InvalidInputError(str(error)) from None
        # Avro has no checks of its own, so this is often the only sign that the bytes belong to another schema.
        if stream.tell() != len(data):
            raise InvalidInputError(f"{len(data) - stream.tell()} bytes are left over")
        return None if datum is None else self._template % msgspec.json.encode(datum)


class _Translator:
    """Translates a schema after those that it refers to. It remembers their named types, and serves one thread."""

    def __init__(self, is_plain: bool) -> None:
        self._is_plain = is_plain
        self._named: dict[str, Document] = {}
        self._count = 0

    def translate(self, schema: Any, namespace: str, depth: int) -> _Type:
        self._count += 1
        if depth > NESTING_MAX:
            raise UnsupportedError(f"it contains itself, or nests deeper than the limit of {NESTING_MAX} levels")
        if self._count > _TYPES_MAX:
            raise UnsupportedError(f"it has more than {_TYPES_MAX} types once their names are spelled out")
        if isinstance(schema, list):
            return self._union([self.translate(branch, namespace, depth) for branch in _branches(schema)])
        schema = {"type": schema} if isinstance(schema, str) else schema
        kind = schema["type"]
        if kind in ("record", "enum", "fixed"):
            schema = self._define(schema, namespace)
        if _name(schema.get("connect.name", schema.get("name", ""))).startswith("io.debezium.") and self._is_plain:
            raise UnsupportedError('it is of Debezium\'s events, which need format = "debezium"')
        if kind == "record":
            return self._record(schema, depth)
        if kind == "array":
            return _array(schema, self.translate(schema["items"], namespace, depth + 1))
        if kind == "map":
            return _map(schema, self.translate(schema["values"], namespace, depth + 1))
        if kind in _CONNECT_TYPES:
            return self._scalar(schema)
        definition = self._named.get(f"{namespace}.{kind}") or self._named.get(kind)
        if definition is None:
            raise InvalidInputError(f"it uses the type {show(kind)}, which neither it nor its references define")
        return self.translate(definition, "", depth)

    def _define(self, schema: Document, namespace: str) -> Document:
        """Remember a named type, and return it under its full name."""
        name = _name(schema["name"])
        namespace = schema.get("namespace", namespace)
        full_name = f"{namespace}.{name}" if namespace and "." not in name else name
        self._named[full_name] = schema | {"name": full_name}
        return self._named[full_name]

    def _new_name(self) -> str:
        """fastavro takes each name only once."""
        self._count += 1
        return f"type{self._count}"

    def _record(self, schema: Document, depth: int) -> _Type:
        namespace, _, label = schema["name"].rpartition(".")
        members = {_name(field["name"]): self._member(field, namespace, depth + 1) for field in schema["fields"]}
        if len(members) < len(schema["fields"]):
            raise InvalidInputError(f"its record {show(label)} has two fields of one name")
        if self._is_plain and "__deleted" in members:
            raise UnsupportedError('it is of Debezium\'s flattened events, which need format = "debezium"')
        record = self._struct(members)
        is_entry = schema.get("connect.internal.type") == "MapEntry"
        connect = record.connect | {"name": schema["name"]} | _annotations(schema)
        return replace(record, connect=connect | ({"name": _MAP_ENTRY} if is_entry else {}), label=label)

    def _member(self, field: Document, namespace: str, depth: int) -> _Type:
        """A default is never filled in, but it tells the decoder which values of a `before` image may be made up."""
        member = self.translate(field["type"], namespace, depth)
        default = member.connect.get("default", field.get("default"))
        if default is None:
            return member
        if member.connect["type"] == "bytes" and isinstance(default, str):
            default = default.encode("latin-1", "replace")  # Avro spells each byte as the character of its number.
        return replace(member, connect=member.connect | {"default": default})

    def _struct(self, members: dict[str, _Type]) -> _Type:
        fields = [{"name": name, "type": member.avro} for name, member in members.items()]
        declared = [member.connect | {"field": name} for name, member in members.items()]
        rewrites = [(name, member.rewrite) for name, member in members.items() if member.rewrite]
        return _Type(
            avro={"type": "record", "name": self._new_name(), "fields": fields},
            connect={"type": "struct", "fields": declared},
            label="record",
            rewrite=partial(_rewrite_members, rewrites) if rewrites else None,
            takes_bytes=any(member.takes_bytes for member in members.values()),
        )

    def _union(self, branches: list[_Type]) -> _Type:
        """A type or null is that type, made optional. Any other union is a struct with a member for each branch."""
        others = [branch for branch in branches if branch.label != "null"]
        optional = {"optional": len(others) < len(branches)}
        if len(others) <= 1:
            [only] = others or branches
            avro = [branch.avro for branch in branches]
            return replace(only, avro=avro, connect=only.connect | optional, takes_bytes=True)
        members = {branch.label: replace(branch, connect=branch.connect | {"optional": True}) for branch in others}
        if len(members) < len(others):
            raise UnsupportedError("it has a union whose branches differ only in their namespaces")
        # A record of one field has the bytes of that field, so fastavro then tells which branch it has read.
        avro = ["null" if branch.label == "null" else self._struct({branch.label: branch}).avro for branch in branches]
        union = self._struct(members)
        return replace(union, avro=avro, connect=union.connect | optional, takes_bytes=True)

    def _scalar(self, schema: Document) -> _Type:
        kind = schema["type"]
        logical = str(schema.get("logicalType"))
        avro: Document = {key: schema[key] for key in ("type", "symbols", "size") if key in schema}
        label = kind
        if kind in ("enum", "fixed"):
            avro["name"] = self._new_name()
            label = schema["name"].rpartition(".")[2]
        connect = {"type": schema.get("connect.type", _CONNECT_TYPES[kind])} | _annotations(schema)
        takes_bytes = kind != "null" and schema.get("size") != 0
        scalar = _Type(avro, connect, label, _FLOAT_REWRITES.get(kind), takes_bytes)
        if "name" in connect and not self._is_plain:  # The name says all that the logical type would.
            return scalar
        if (kind, logical) in _TIMES:
            return self._time(scalar, _TIMES[kind, logical], logical)
        if kind in ("bytes", "fixed") and (logical == "decimal" or connect.get("name") == DECIMAL):
            return self._decimal(scalar, schema)
        if kind == "fixed" and logical == "uuid":
            return replace(scalar, connect={"type": "string"}, rewrite=lambda data: UUID(bytes=data))
        return scalar

    def _time(self, ticks: _Type, name: str, logical: str) -> _Type:
        """An instant always becomes text with its zone, since Kafka Connect's counts of time have none."""
        if name != _INSTANT and not self._is_plain:
            return replace(ticks, connect=ticks.connect | {"name": name})
        connect = {"type": "string", "name": name}
        if not logical.endswith("-nanos"):
            return replace(ticks, avro=ticks.avro | {"logicalType": logical}, connect=connect)
        # Python's own times end at microseconds.
        return replace(ticks, connect=connect, rewrite=partial(_nanos_as_text, "Z" if name == _INSTANT else ""))

    def _decimal(self, unscaled: _Type, schema: Document) -> _Type:
        """fastavro's own decimals are not used, because it rounds one that has more digits than its schema allows."""
        connect = unscaled.connect
        # Where Kafka Connect knows no precision, its converter makes one up for the logical type.
        if connect.get("name") != DECIMAL:
            parameters = {"scale": str(schema.get("scale", 0)), "connect.decimal.precision": str(schema["precision"])}
            connect = connect | {"name": DECIMAL, "parameters": parameters}
        scale = int(connect["parameters"]["scale"])
        if abs(scale) > _SCALE_MAX:
            raise UnsupportedError(f"it has a scale of {scale}, which is beyond any DECIMAL")
        return replace(unscaled, connect=connect, rewrite=partial(_as_number, scale) if self._is_plain else None)


def _name(name: object) -> str:
    if not isinstance(name, str):
        raise InvalidInputError(f"it has {show(name)} where a name should be")
    return name


def _branches(union: list[Any]) -> list[Any]:
    if any(isinstance(branch, list) for branch in union):
        raise InvalidInputError("it has a union directly in a union")
    return union


def _annotations(schema: Document) -> Document:
    """What Confluent's converter has noted of the Kafka Connect schema that it began with."""
    keys = "name", "version", "parameters", "default"
    return {key: schema[f"connect.{key}"] for key in keys if f"connect.{key}" in schema}


def _array(schema: Document, item: _Type) -> _Type:
    if not item.takes_bytes:
        raise UnsupportedError("it has an array of items that take no bytes, so a short record could fill all memory")
    avro = {"type": "array", "items": item.avro}
    if item.connect.get("name") != _MAP_ENTRY:
        connect = {"type": "array", "items": item.connect} | _annotations(schema)
        return _Type(avro, connect, "array", item.rewrite and partial(_rewrite_items, item.rewrite))
    # Avro's maps have only keys of text that cannot be null, so the converter writes any other as an array of entries.
    parts = {field["field"]: field for field in item.connect["fields"]}
    connect = {"type": "map", "keys": parts["key"], "values": parts["value"]} | _annotations(schema)
    return _Type(avro, connect, "map", partial(_rewrite_entries, item.rewrite, parts["key"]["type"] == "string"))


def _map(schema: Document, value: _Type) -> _Type:
    connect = {"type": "map", "keys": {"type": "string"}, "values": value.connect} | _annotations(schema)
    rewrite = value.rewrite and partial(_rewrite_values, value.rewrite)
    return _Type({"type": "map", "values": value.avro}, connect, "map", rewrite)


def _rewrite_members(rewrites: list[tuple[str, Rewrite]], record: Document) -> Document:
    for name, rewrite in rewrites:
        if (value := record.get(name)) is not None:
            record[name] = rewrite(value)
    return record


def _rewrite_items(rewrite: Rewrite, items: list[Any]) -> list[Any]:
    return [None if item is None else rewrite(item) for item in items]


def _rewrite_values(rewrite: Rewrite, entries: Document) -> Document:
    return {key: None if value is None else rewrite(value) for key, value in entries.items()}


def _rewrite_entries(rewrite: Rewrite | None, has_text_keys: bool, entries: list[Document]) -> object:
    """`JsonConverter` writes a map as an object if its keys are text, and otherwise as an array of pairs."""
    pairs = [(entry["key"], entry["value"]) for entry in (map(rewrite, entries) if rewrite else entries)]
    return dict(pairs) if has_text_keys and all(isinstance(key, str) for key, _ in pairs) else pairs


def _rewrite_double(number: float) -> float | str:
    """msgspec would write null for a number that JSON lacks."""
    if math.isfinite(number):
        return number
    return "NaN" if math.isnan(number) else "Infinity" if number > 0 else "-Infinity"


def _rewrite_float(number: float) -> float | str:
    """The shortest digits that give this 32-bit float, as in 0.1 for 0.10000000149011612."""
    return _rewrite_double(float(str(np.float32(number))))


_FLOAT_REWRITES: dict[str, Rewrite] = {"float": _rewrite_float, "double": _rewrite_double}


def _nanos_as_text(zone: str, ticks: int) -> str:
    return f"{np.datetime64(ticks // 10**9, 's')}.{ticks % 10**9:09}{zone}"


def _as_number(scale: int, unscaled: bytes) -> msgspec.Raw:
    if not 0 < len(unscaled) <= _DECIMAL_BYTES_MAX:
        raise ValueError("a decimal is empty, or has too many digits for a DECIMAL")
    return msgspec.Raw(format(Decimal(f"{int.from_bytes(unscaled, signed=True)}e{-scale}"), "f"))
