"""Assigning values to columns as PostgreSQL does: finding the columns, casting, rounding, and the checks.

In a query a value is first `cast` and then `fitted`. The two are apart because `fitted` repeats its argument, which a
user's expression must not be. Rows that come out of the query are then `conformed`.
"""

import re
from collections.abc import Iterable, Mapping, Sequence

import pyarrow as pa

from rtd.codecs.casting.dates import TEMPORALS
from rtd.codecs.casting.scalars import has_limits
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.tables import cast_column
from rtd.codecs.remedies import OptionError
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, INTEGERS, TEXTS, TIMESTAMPS, DataType, Field
from rtd.sql.names import folded, quote
from rtd.sql.statement import ConstraintError, StatementError
from rtd.sql.writing.constants import Bindings, constant
from rtd.sql.writing.errors import syntax_error
from rtd.sql.writing.tokens import Tokens, spelled, words

_DUCKDB_NAMES = {**dict.fromkeys(TEXTS, "VARCHAR"), **dict.fromkeys(BINARIES, "BLOB"), "TIMESTAMP_LTZ": "TIMESTAMPTZ"}
_INEXACT_NUMBER = re.compile(r"\s*[+-]?[0-9]*(\.[0-9]*([eE][+-]?[0-9]+)?|[eE][+-]?[0-9]+)\s*")


def find_name(name: str, names: Iterable[str]) -> str | None:
    """SQL ignores case, so a name that no column has exactly may still mean one."""
    namesakes = [other for other in names if folded(other) == folded(name)]
    return name if name in namesakes else namesakes[0] if len(namesakes) == 1 else None


def column_name(name: str, names: Iterable[str]) -> str:
    names = list(names)
    found = find_name(name, names)
    if found is None:
        raise StatementError(f"there is no column {name!r}; the columns are {', '.join(names)}", "42703")
    return found


def find_columns(schema: TableSchema, names: Iterable[str], repeat_state: str = "42701") -> list[Field]:
    fields: dict[str, Field] = {}
    for name in names:
        field = schema.by_name.get(name) or schema.by_name[column_name(name, schema.by_name)]
        if field.name in fields:
            raise StatementError(f"the column {field.name!r} is given twice", repeat_state)
        fields[field.name] = field
    return list(fields.values())


def inserted_columns(schema: TableSchema, names: Sequence[str], count: int) -> list[Field]:
    """The columns that get an INSERT's values. Without names, they are the first."""
    fields = find_columns(schema, names) if names else list(schema.fields[:count])
    if len(fields) != count:
        raise syntax_error(f"{count} values are given for {len(fields)} columns")
    return fields


def duckdb_type(kind: DataType) -> str:
    inner = [duckdb_type(child.type) for child in kind.children]
    match kind.root:
        case "ARRAY":
            return f"{inner[0]}[]"
        case "MULTISET":
            return f"MAP({inner[0]}, INT)"
        case "MAP":
            return f"MAP({inner[0]}, {inner[1]})"
        case "ROW":
            members = (f"{quote(child.name)} {text}" for child, text in zip(kind.children, inner, strict=True))
            return f"STRUCT({', '.join(members)})"
        case "DECIMAL":
            return f"DECIMAL({kind.precision}, {kind.scale})"
    return _DUCKDB_NAMES.get(kind.root, kind.root)


def cast(expression: str, kind: DataType) -> str:
    return f"CAST({expression} AS {duckdb_type(kind)})"


def cast_value(value: Tokens, kind: DataType, bindings: Bindings) -> str:
    """A user's expression as a value of this type. No column has a default, so DEFAULT is null."""
    if words(value) == ["DEFAULT"]:
        return cast("NULL", kind)
    if kind.root in INTEGERS and type(text := constant(value, bindings)) is str and _INEXACT_NUMBER.fullmatch(text):
        raise StatementError(f"{text[:80]!r} is not an integer", "22P02")  # DuckDB would round it.
    return cast(f"({spelled(value)})", kind)


def fitted_columns(fields: Sequence[Field]) -> str:
    """A select list that gives the values `v0`, `v1` and so on as these columns."""
    return ", ".join(f"{fitted(f'v{at}', field.type)} AS {quote(field.name)}" for at, field in enumerate(fields))


def fitted(value: str, kind: DataType) -> str:
    """Round a time to its column's precision, and drop the trailing spaces that a text has no room for."""
    if kind.root in TEXTS and kind.precision:
        fits = f"length(rtrim({value}, ' ')) <= {kind.precision}"
        return f"CASE WHEN {fits} THEN left({value}, {kind.precision}) ELSE {value} END"
    if kind.root in TIMESTAMPS and kind.precision < 6:
        return _rounded(value, kind.precision)
    if kind.root == "TIME":
        # A time that would round up to the next day stays the last of its own.
        digits = min(kind.precision, 3)
        last = f"TIME '23:59:59.{'9' * digits}0'"
        day = "DATE '2000-01-01'"
        return f"CASE WHEN {value} > {last} THEN {last} ELSE CAST({_rounded(f'{day} + {value}', digits)} AS TIME) END"
    return value


def _rounded(timestamp: str, digits: int) -> str:
    step = 10 ** (6 - digits)
    return f"time_bucket(to_microseconds({step}), {timestamp} + to_microseconds({step // 2}))"


def conformed(columns: Mapping[str, pa.Array], count: int, schema: TableSchema) -> pa.RecordBatch:
    """`count` rows in the table's own types, with null in the columns that are not given."""
    arrays = []
    for field in schema.fields:
        array = columns[field.name] if field.name in columns else pa.nulls(count, field.type.arrow)
        if array.null_count and (not field.type.nullable or field.name in schema.primary_keys):
            raise ConstraintError(f"a row has null in column {field.name!r}, which is NOT NULL", "23502")
        arrays.append(in_column_type(array, field))
    return pa.RecordBatch.from_arrays(arrays, schema=schema.arrow)


def conformed_batch(batch: pa.RecordBatch, schema: TableSchema) -> pa.RecordBatch:
    return conformed(dict(zip(batch.schema.names, batch.columns, strict=True)), batch.num_rows, schema)


def in_column_type(array: pa.Array, field: Field) -> pa.Array:
    """The values in the column's own Arrow type. Raises if one does not fit."""
    kind = field.type
    if array.type == kind.arrow and not has_limits(kind):
        return array
    try:
        return cast_column(array, field.name, kind, Spelling(), lambda _: "a row")
    except InvalidInputError as error:
        # The remedies are options of a write, which SQL does not have.
        problem = error.problem if isinstance(error, OptionError) else str(error)
        roots = {part.root for part in kind.walk()}
        state = "22001" if " is longer than " in problem else "22008" if roots.intersection(TEMPORALS) else "22000"
        raise StatementError(problem, state) from None
