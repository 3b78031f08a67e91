"""Parsing a type in the spelling of DuckDB, PostgreSQL or Paimon."""

from dataclasses import replace

from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.format.types import NESTING_MAX, DataType, Field, parse_type
from rtd.sql.statement import StatementError
from rtd.sql.writing.errors import RefusedError, syntax_error
from rtd.sql.writing.tokens import Reader, spelled

_MEMBERS = {"ARRAY": ("element",), "MULTISET": ("element",), "MAP": ("key", "value")}
# Without a size these names mean what they do in DuckDB, where Paimon's defaults would cut values short.
_UNSIZED = {
    **dict.fromkeys(("VARCHAR", "NVARCHAR", "BPCHAR"), "STRING"),
    **dict.fromkeys(("BLOB", "BINARY", "VARBINARY"), "BYTES"),
    **dict.fromkeys(("DECIMAL", "NUMERIC", "DEC"), "DECIMAL(18, 3)"),
    "INT1": "TINYINT",
    "TIME": "TIME(3)",
    "TIMESTAMP_S": "TIMESTAMP(0)",
    "TIMESTAMP_MS": "TIMESTAMP(3)",
    "TIMESTAMP_US": "TIMESTAMP(6)",
    "TIMESTAMP_NS": "TIMESTAMP(9)",
}
_SIZED = {"TEXT": "VARCHAR", "STRING": "VARCHAR", "NVARCHAR": "VARCHAR", "BPCHAR": "CHAR", "BLOB": "VARBINARY"}
_SERIALS = ("SERIAL", "SMALLSERIAL", "BIGSERIAL", "SERIAL2", "SERIAL4", "SERIAL8")
_FLOAT_BITS_MAX = 24


def read_type(reader: Reader, depth: int = 0) -> DataType:
    if depth > NESTING_MAX:
        raise TooLargeError(f"a type nests deeper than the limit of {NESTING_MAX} levels")
    root = reader.accept(*_MEMBERS, "ROW", "STRUCT")
    kind = _nested(reader, "ROW" if root == "STRUCT" else root, depth + 1) if root else _scalar(reader)
    while reader.sees("[", "ARRAY"):
        depth += 1
        if reader.take().inner or depth > NESTING_MAX:
            raise RefusedError("arrays of a fixed length, or of that many dimensions")
        kind = DataType("ARRAY", children=(Field(-1, "element", kind),))
    return kind


def _nested(reader: Reader, root: str, depth: int) -> DataType:
    is_angled = reader.accept("<")
    inner = reader if is_angled else Reader(reader.group())
    members: list[tuple[str, DataType]] = []
    while not members or inner.accept(","):
        name = inner.name() if root == "ROW" else ""
        kind = read_type(inner, depth)
        members.append((name, replace(kind, nullable=not inner.accept("NOT NULL"))))
    if is_angled:
        inner.expect(">")
    else:
        inner.end()
    names = _MEMBERS.get(root) or [name for name, _ in members]
    if len(names) != len(members):
        raise syntax_error(f"{root} takes {len(names)} types, not {len(members)}")
    children = tuple(Field(-1, name, kind) for name, (_, kind) in zip(names, members, strict=True))
    return DataType(root, children=children)


def _scalar(reader: Reader) -> DataType:
    if serial := reader.accept(*_SERIALS):
        raise RefusedError(serial, "use an integer type, and give each row its value")
    name = reader.accept("DOUBLE PRECISION", "CHARACTER VARYING", "CHAR VARYING") or reader.name().upper()
    size = spelled(reader.group()) if reader.sees("(") else ""
    zone = reader.accept("WITH TIME ZONE", "WITH LOCAL TIME ZONE", "WITHOUT TIME ZONE") or ""
    if name == "FLOAT" and size.isdecimal():
        return DataType("FLOAT" if float(size) <= _FLOAT_BITS_MAX else "DOUBLE")
    text = f"{_SIZED.get(name, name)}({size})" if size else _UNSIZED.get(name, name)
    try:
        return parse_type(f"{text} {zone}".strip())
    except InvalidInputError as error:
        raise StatementError(str(error), "0A000" if isinstance(error, UnsupportedError) else "22023") from None
