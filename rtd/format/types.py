"""Paimon's data types, their spelling in schema files, and their Arrow forms.

A *stored value* is one value as keys, partitions and statistics hold it: a bool, int, float, str, bytes or Decimal.
Dates are days, times are milliseconds, and timestamps count the unit of their Arrow type.
"""

import difflib
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from decimal import Decimal
from functools import cached_property
from typing import Any, NoReturn

import pyarrow as pa

from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError

Stored = bool | int | float | str | bytes | Decimal | None

NESTING_MAX = 32
_LENGTH_MAX = 2**31 - 1

_PLAIN = {
    "BOOLEAN": pa.bool_(),
    "TINYINT": pa.int8(),
    "SMALLINT": pa.int16(),
    "INT": pa.int32(),
    "BIGINT": pa.int64(),
    "FLOAT": pa.float32(),
    "DOUBLE": pa.float64(),
    "DATE": pa.date32(),
    "STRING": pa.string(),
    "BYTES": pa.binary(),
}
# The default, least and greatest length or precision.
_SIZED = dict.fromkeys(("CHAR", "VARCHAR", "BINARY", "VARBINARY"), (1, 1, _LENGTH_MAX)) | {
    "DECIMAL": (10, 1, 38),
    "TIME": (0, 0, 9),
    "TIMESTAMP": (6, 0, 9),
    "TIMESTAMP_LTZ": (6, 0, 9),
}
# What other systems call Paimon's types. Schema files are read with these too, so none may be a name that Paimon has.
_OTHER_NAMES = {
    "BOOLEAN": ("BOOL",),
    "SMALLINT": ("INT2", "INT16", "SHORT"),
    "INT": ("INTEGER", "INT4", "INT32"),
    # INT8 has eight bytes in PostgreSQL and eight bits in Arrow. BIGINT holds the values of both.
    "BIGINT": ("INT8", "INT64", "LONG"),
    "FLOAT": ("REAL", "FLOAT4", "FLOAT32"),
    "DOUBLE": ("FLOAT8", "FLOAT64"),
    "DECIMAL": ("NUMERIC", "DEC"),
    "STRING": ("TEXT", "TINYTEXT", "MEDIUMTEXT", "LONGTEXT", "UUID", "JSON", "JSONB"),
    "CHAR": ("CHARACTER",),
    "BYTES": ("BYTEA",),
    "TIMESTAMP": ("DATETIME", "TIMESTAMP_NTZ"),
    "TIMESTAMP_LTZ": ("TIMESTAMPTZ",),
}
_ALIASES = {name: root for root, names in _OTHER_NAMES.items() for name in names}
# These promise something that the nearest type does not do, so the user must choose it. Paimon has a BLOB of its own,
# whose values lie in separate files.
_NEAREST = {
    "BLOB": "BYTES",
    "SMALLSERIAL": "SMALLINT",
    "SERIAL": "INT",
    "BIGSERIAL": "BIGINT",
    "UINT8": "SMALLINT",
    "UINT16": "INT",
    "UINT32": "BIGINT",
    "UINT64": "DECIMAL(20, 0)",
    "NUMBER": "DECIMAL(p, s)",
    "MONEY": "DECIMAL(19, 4)",
    "ENUM": "STRING",
    "TIMETZ": "TIME",
    "LIST": "ARRAY<T>",
    "STRUCT": "ROW<name T, ...>",
}
_EXAMPLES = "some are BIGINT, DOUBLE, STRING, DECIMAL(10, 2), TIMESTAMP(6) and ARRAY<INT>"
INTEGERS = ("TINYINT", "SMALLINT", "INT", "BIGINT")
FLOATS = ("FLOAT", "DOUBLE")
TEXTS = ("STRING", "CHAR", "VARCHAR")
BINARIES = ("BYTES", "BINARY", "VARBINARY")
TIMESTAMPS = ("TIMESTAMP", "TIMESTAMP_LTZ")
_UNITS_BY_PRECISION = ("ms", "ms", "ms", "ms", "us", "us", "us", "ns", "ns", "ns")
TICKS_PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


@dataclass(frozen=True)
class Field:
    """A column, or a member of a nested type. Its id stays the same when it is renamed."""

    id: int
    name: str
    type: "DataType"
    description: str | None = None
    default: str | None = None

    @cached_property
    def arrow(self) -> pa.Field:
        return pa.field(self.name, self.type.arrow, self.type.nullable)

    def to_json(self) -> dict[str, Any]:
        optional = {"description": self.description, "defaultValue": self.default}
        given = {key: value for key, value in optional.items() if value is not None}
        return {"id": self.id, "name": self.name, "type": self.type.to_json(), **given}


@dataclass(frozen=True)
class DataType:
    """A type. `root` is its name, and `precision` is also the length of CHAR, VARCHAR, BINARY and VARBINARY.

    `children` are a ROW's members, an ARRAY's or MULTISET's `element`, or a MAP's `key` and `value`. Only the members
    of a ROW have ids.
    """

    root: str
    nullable: bool = True
    precision: int = 0
    scale: int = 0
    children: tuple[Field, ...] = ()

    @cached_property
    def arrow(self) -> pa.DataType:
        """Nested members are nullable in Arrow, whatever they declare, since a null parent has null children."""
        inner = [child.type.arrow for child in self.children]
        match self.root:
            case "CHAR" | "VARCHAR":
                return pa.string()
            case "BINARY" | "VARBINARY":
                return pa.binary()
            case "DECIMAL":
                return pa.decimal128(self.precision, self.scale)
            case "TIME":
                return pa.time32("ms")
            case "TIMESTAMP" | "TIMESTAMP_LTZ":
                unit = _UNITS_BY_PRECISION[self.precision]
                return pa.timestamp(unit, "UTC" if self.root == "TIMESTAMP_LTZ" else None)
            case "ARRAY":
                return pa.list_(inner[0])
            case "MULTISET":
                return pa.map_(inner[0], pa.int32())
            case "MAP":
                return pa.map_(*inner)
            case "ROW":
                return pa.struct([(child.name, child.type.arrow) for child in self.children])
        return _PLAIN[self.root]

    @property
    def is_nested(self) -> bool:
        return bool(self.children)

    def walk(self) -> Iterator["DataType"]:
        """This type and every type inside it."""
        yield self
        for child in self.children:
            yield from child.type.walk()

    def numbered(self, ids: Iterator[int]) -> "DataType":
        """This type with new ids for the members of its rows, depth first."""
        children = tuple(
            replace(child, id=next(ids) if self.root == "ROW" else -1, type=child.type.numbered(ids))
            for child in self.children
        )
        return replace(self, children=children)

    def to_json(self) -> str | dict[str, Any]:
        if not self.is_nested:
            return str(self)
        head = {"type": self.root + self._constraint}
        if self.root == "ROW":
            return {**head, "fields": [child.to_json() for child in self.children]}
        return {**head, **{child.name: child.type.to_json() for child in self.children}}

    def __str__(self) -> str:
        if self.root == "ROW":
            members = (f"`{child.name.replace('`', '``')}` {child.type}" for child in self.children)
            text = f"ROW<{', '.join(members)}>"
        elif self.is_nested:
            text = f"{self.root}<{', '.join(str(child.type) for child in self.children)}>"
        elif self.root == "DECIMAL":
            text = f"DECIMAL({self.precision}, {self.scale})"
        elif self.root == "TIMESTAMP_LTZ":
            text = f"TIMESTAMP({self.precision}) WITH LOCAL TIME ZONE"
        else:
            text = f"{self.root}({self.precision})" if self.root in _SIZED else self.root
        return text + self._constraint

    @property
    def _constraint(self) -> str:
        return "" if self.nullable else " NOT NULL"


_STORED_TYPES = {pa.date32().id: pa.int32(), pa.time32("ms").id: pa.int32(), pa.timestamp("ms").id: pa.int64()}


def is_number(arrow: pa.DataType) -> bool:
    return bool(pa.types.is_integer(arrow) or pa.types.is_floating(arrow) or pa.types.is_decimal(arrow))


def stored_type(arrow: pa.DataType) -> pa.DataType:
    """The Arrow type whose Python values are stored values."""
    return _STORED_TYPES.get(arrow.id, arrow)


def as_stored(array: pa.Array) -> pa.Array:
    """The same buffers, seen as an array of the stored type."""
    kind = _STORED_TYPES.get(array.type.id)
    return array if kind is None else array.view(kind)


def to_stored(array: pa.Array) -> list[Stored]:
    values: list[Stored] = as_stored(array).to_pylist()
    return values


def from_stored(values: list[Stored], kind: DataType) -> pa.Array:
    return pa.array(values, stored_type(kind.arrow)).view(kind.arrow)


_CHILD_NAMES = {"ARRAY": ("element",), "MULTISET": ("element",), "MAP": ("key", "value")}


def parse_type(spelling: object, depth: int = 0) -> DataType:
    """Read a type as a schema file has it, or in SQL's spelling, such as `MAP<STRING, ARRAY<INT>>`."""
    _check_depth(depth)
    if isinstance(spelling, str):
        return _TypeText(spelling).parse(depth)
    if isinstance(spelling, dict) and isinstance(spelling.get("type"), str):
        head = spelling["type"].upper()
        root = head.removesuffix(" NOT NULL")
        children: tuple[Field, ...] = ()
        if root == "ROW" and isinstance(spelling.get("fields"), list):
            children = tuple(parse_field(member, depth + 1) for member in spelling["fields"])
        elif root in _CHILD_NAMES:
            children = tuple(Field(-1, name, parse_type(spelling.get(name), depth + 1)) for name in _CHILD_NAMES[root])
        if children:
            return DataType(root, head == root, children=children)
    raise UnsupportedError(f"{str(spelling)[:200]} is not a type that rtd knows; {_EXAMPLES}")


def parse_field(spelling: object, depth: int = 0) -> Field:
    if not isinstance(spelling, dict) or not isinstance(spelling.get("name"), str) or "type" not in spelling:
        raise InvalidInputError(f'a column needs a "name" and a "type", but got {str(spelling)[:200]}')
    try:
        kind = parse_type(spelling["type"], depth)
    except InvalidInputError as error:
        raise type(error)(f"column {spelling['name']!r}: {error}") from None
    # The columns of a user's definition have no ids yet.
    number = spelling["id"] if isinstance(spelling.get("id"), int) else -1
    return Field(number, spelling["name"], kind, spelling.get("description"), spelling.get("defaultValue"))


def type_from_arrow(arrow: pa.DataType, depth: int = 0) -> DataType:
    """The type that holds an Arrow type's values. Nanoseconds map to microseconds, which all engines can read."""
    _check_depth(depth)
    types = pa.types

    def nested(root: str, members: list[tuple[str, pa.DataType]]) -> DataType:
        return DataType(root, children=tuple(Field(-1, name, type_from_arrow(t, depth + 1)) for name, t in members))

    if types.is_dictionary(arrow):
        return type_from_arrow(arrow.value_type, depth)
    if types.is_map(arrow):
        return nested("MAP", [("key", arrow.key_type), ("value", arrow.item_type)])
    if types.is_struct(arrow) and arrow.num_fields:
        return nested("ROW", [(member.name, member.type) for member in arrow])
    if types.is_nested(arrow) and hasattr(arrow, "value_field"):
        return nested("ARRAY", [("element", arrow.value_type)])
    if types.is_decimal(arrow) and 0 <= arrow.scale <= arrow.precision <= 38:
        return DataType("DECIMAL", precision=arrow.precision, scale=arrow.scale)
    if types.is_timestamp(arrow):
        precision = {"s": 0, "ms": 3}.get(arrow.unit, 6)
        return DataType("TIMESTAMP_LTZ" if arrow.tz else "TIMESTAMP", precision=precision)
    if types.is_time(arrow):
        return DataType("TIME", precision=0 if arrow.unit == "s" else 3)
    if types.is_fixed_size_binary(arrow):
        return DataType("BYTES")
    if arrow in _FROM_ARROW:
        return _FROM_ARROW[arrow]
    raise UnsupportedError(f"Paimon has no type for Arrow's {arrow}")


_FROM_ARROW = {arrow: DataType(root) for root, arrow in _PLAIN.items()} | {
    pa.null(): DataType("STRING"),
    pa.large_string(): DataType("STRING"),
    pa.string_view(): DataType("STRING"),
    pa.large_binary(): DataType("BYTES"),
    pa.binary_view(): DataType("BYTES"),
    pa.float16(): DataType("FLOAT"),
    pa.date64(): DataType("DATE"),
    pa.uint8(): DataType("SMALLINT"),
    pa.uint16(): DataType("INT"),
    pa.uint32(): DataType("BIGINT"),
    pa.uint64(): DataType("DECIMAL", precision=20),
}


def _check_depth(depth: int) -> None:
    if depth > NESTING_MAX:
        raise TooLargeError(f"a type nests deeper than the limit of {NESTING_MAX} levels")


def _hint(word: str) -> str:
    """What to write in place of a word that names no type."""
    if word in _NEAREST:
        return f"the nearest is {_NEAREST[word]}"
    names = [*_PLAIN, *_SIZED, *_CHILD_NAMES, "ROW", *_ALIASES]
    close = difflib.get_close_matches(word, names, n=1, cutoff=0.75)
    return f"did you mean {close[0]}?" if close else _EXAMPLES


class _TypeText:
    """A recursive-descent reader of SQL's type spelling. `_tokens` holds what is left to read, the next token last.

    sqlglot is not used, since opening any table would then have to import it, and its dialects know other types.
    """

    def __init__(self, text: str) -> None:
        self._text = text
        self._tokens: list[str] = re.findall(r"`(?:[^`]|``)*`|\w+|\S", text)[::-1]

    def parse(self, depth: int) -> DataType:
        kind = self._type(depth)
        if self._tokens:
            self._fail()
        return kind

    def _type(self, depth: int) -> DataType:
        _check_depth(depth)
        word = self._next().upper()
        root = _ALIASES.get(word, word)
        if root == "ROW" or root in _CHILD_NAMES:
            kind = DataType(root, children=self._children(root, depth + 1))
        elif root == "CHAR" and self._accept("VARYING"):
            # PostgreSQL, whose spelling this is, sets no limit unless a length is given.
            kind = self._sized("VARCHAR") if self._tokens[-1:] == ["("] else DataType("STRING")
        elif root in _SIZED:
            kind = self._sized(root)
        elif root == "DOUBLE":
            self._accept("PRECISION")
            kind = DataType(root)
        elif root in _PLAIN:
            kind = DataType(root)
        else:
            self._fail(_hint(word[:200]))
        if self._accept("["):
            self._fail(f"an array is written like ARRAY<{str(kind)[:200]}>")
        return replace(kind, nullable=not self._accept("NOT", "NULL"))

    def _children(self, root: str, depth: int) -> tuple[Field, ...]:
        children: list[Field] = []
        names = _CHILD_NAMES.get(root, ())
        self._expect("<")
        while not children or self._accept(","):
            if root == "ROW":
                name = self._next()
                name = name[1:-1].replace("``", "`") if name.startswith("`") else name
            else:
                name = names[len(children)] if len(children) < len(names) else self._fail()
            children.append(Field(-1, name, self._type(depth)))
        self._expect(">")
        return tuple(children) if len(children) >= len(names) else self._fail()

    def _sized(self, root: str) -> DataType:
        precision, least, greatest = _SIZED[root]
        scale = 0
        if self._accept("("):
            precision = self._number()
            scale = self._number() if root == "DECIMAL" and self._accept(",") else 0
            self._expect(")")
        if not least <= precision <= greatest or scale > precision:
            raise InvalidInputError(f"{self._text!r}: {root} takes {least} to {greatest}, and no scale above that")
        if root == "TIMESTAMP" and (
            self._accept("WITH", "LOCAL", "TIME", "ZONE") or self._accept("WITH", "TIME", "ZONE")
        ):
            root = "TIMESTAMP_LTZ"
        elif root in ("TIME", "TIMESTAMP"):
            self._accept("WITHOUT", "TIME", "ZONE")
        elif precision == _LENGTH_MAX and root.startswith("VAR"):
            return DataType("STRING" if root == "VARCHAR" else "BYTES")
        return DataType(root, precision=precision, scale=scale)

    def _number(self) -> int:
        token = self._next()
        return int(token) if re.fullmatch(r"[0-9]{1,10}", token) else self._fail()

    def _next(self) -> str:
        return self._tokens.pop() if self._tokens else self._fail()

    def _accept(self, *words: str) -> bool:
        found = tuple(token.upper() for token in self._tokens[: -len(words) - 1 : -1]) == words
        if found:
            del self._tokens[-len(words) :]
        return found

    def _expect(self, word: str) -> None:
        if not self._accept(word):
            self._fail()

    def _fail(self, hint: str = _EXAMPLES) -> NoReturn:
        raise UnsupportedError(f"{self._text[:200]!r} is not a type that rtd knows; {hint}")
