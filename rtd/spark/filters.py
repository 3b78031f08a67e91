"""From Spark's filters to one of rtd's that keeps at least the same rows. Spark still applies all of its own."""

import re
from collections.abc import Iterable, Sequence
from datetime import date, datetime
from decimal import Decimal

from pyspark.sql import datasource as spark

from rtd.filters import is_valid_filter
from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, INTEGERS, TEXTS, Field

_OPERATORS: dict[type, str] = {
    spark.EqualTo: "=",
    spark.EqualNullSafe: "IS NOT DISTINCT FROM",
    spark.LessThan: "<",
    spark.LessThanOrEqual: "<=",
    spark.GreaterThan: ">",
    spark.GreaterThanOrEqual: ">=",
}
_PATTERNS: dict[type, str] = {spark.StringStartsWith: "{}%", spark.StringEndsWith: "%{}", spark.StringContains: "%{}%"}


def narrow(where: str | None, filters: Iterable[spark.Filter], fields: Sequence[Field]) -> str | None:
    """`where`, and those of the filters that mean exactly the same to rtd and stay within its limits."""
    schema = TableSchema(0, tuple(fields), -1, (), (), {})
    translated = (_translate(condition, schema) for condition in filters)
    terms = [text for text in translated if text and is_valid_filter(text, schema)]
    # The line break ends any comment.
    narrowed = " AND ".join(([] if where is None else [f"({where}\n)"]) + terms)
    return narrowed if terms and is_valid_filter(narrowed, schema) else where


def _translate(condition: spark.Filter, schema: TableSchema) -> str | None:
    if isinstance(condition, spark.Not):
        inner = _translate(condition.child, schema)
        return inner and f"(NOT {inner})"
    path: Sequence[str] = getattr(condition, "attribute", ())
    value = getattr(condition, "value", None)
    kind = type(condition)
    if len(path) != 1 or path[0] not in schema.by_name:
        return None
    column = _quoted(path[0], '"')
    root = schema.field(path[0]).type.root
    if kind in (spark.IsNull, spark.IsNotNull):
        return f"({column} IS {'NULL' if kind is spark.IsNull else 'NOT NULL'})"
    if kind in _OPERATORS and (literal := _literal(value, root)):
        return f"({column} {_OPERATORS[kind]} {literal})"
    if kind is spark.In and value:
        literals = [_literal(member, root) or "" for member in value]
        return f"({column} IN ({', '.join(literals)}))" if all(literals) else None
    if kind in _PATTERNS and isinstance(value, str) and root in TEXTS:
        pattern = _PATTERNS[kind].format(re.sub("[!%_]", r"!\g<0>", value))
        return f"({column} LIKE {_quoted(pattern)} ESCAPE '!')"
    return None


def _literal(value: object, root: str) -> str | None:
    """The value as a filter spells it, if it suits a column of this type.

    No float does, since in a long IN list Spark tells -0.0 from 0.0, and rtd never does.
    """
    match value:
        case bool():
            return str(value).upper() if root == "BOOLEAN" else None
        case int() | Decimal() if root in (*INTEGERS, "DECIMAL"):
            return f"{Decimal(value):f}"
        case str() if root in TEXTS:
            return _quoted(value)
        case bytes() | bytearray() if root in BINARIES:
            return f"x'{value.hex()}'"
        case datetime():
            return _quoted(value.isoformat()) if root == ("TIMESTAMP_LTZ" if value.tzinfo else "TIMESTAMP") else None
        case date() if root == "DATE":
            return _quoted(value.isoformat())
    return None


def _quoted(text: str, quote: str = "'") -> str:
    return quote + text.replace(quote, 2 * quote) + quote
