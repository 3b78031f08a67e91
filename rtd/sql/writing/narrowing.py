"""What a statement's condition says for certain about the target's rows, so that the others need not be read.

Only terms that compare a column with constants of exactly its type count, and only for the types that DuckDB and rtd's
filters compare alike. Leaving a term out is always safe, since the whole condition is still applied.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from datetime import date, time
from decimal import Decimal
from typing import Any, NamedTuple

import pyarrow as pa

from rtd.filters import is_valid_filter
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS, Field
from rtd.rows.routing import KEY_BYTES_MAX
from rtd.sql.names import folded, quote
from rtd.sql.writing.assignment import cast, find_name
from rtd.sql.writing.constants import NOT_PLAIN, Bindings, constant, exactly
from rtd.sql.writing.tokens import Token, Tokens, split, words

_KEYS_MAX = 4096
_TERMS_MAX = 16
_BOUNDS_MAX = 512
_MIRRORED = {"=": "=", "<>": "<>", "!=": "<>", "<": ">", "<=": ">=", ">": "<", ">=": "<="}
# At the level of these words, an AND may belong to something other than a conjunction.
_OPAQUE = {"OR", "CASE", "SELECT", "FROM", "VALUES", "WITH", "TABLE", "LAMBDA", "->", ","}
_VALUE_WORDS = ("NULL", "TRUE", "FALSE")


class Term(NamedTuple):
    column: Field
    operator: str
    values: Sequence[Any] = ()

    def spelled(self, values: Sequence[str]) -> str:
        operands = f"({', '.join(values)})" if self.operator == "IN" else " AND ".join(values)
        return f"{quote(self.column.name)} {self.operator} {operands}".strip()


@dataclass(frozen=True)
class Range:
    """The same rows, as a filter of rtd's and as a condition of DuckDB's with its parameters."""

    filter: str = "true"
    condition: str = "true"
    bindings: Bindings = field(default_factory=dict)


def terms_of(condition: Tokens, alias: str, schema: TableSchema, bindings: Bindings) -> list[Term]:
    """Terms that hold for every row of the target for which the condition does."""
    terms = []
    for conjunct in _conjuncts(condition):
        for operand, operator, others in _comparisons(conjunct):
            column = _column(operand, alias, schema)
            if column is None or column.type.root in FLOATS:
                continue
            values = [exactly(constant(other, bindings), column.type) for other in others]
            if not any(value is NOT_PLAIN or value is None for value in values):
                terms.append(Term(column, operator, values))
    return terms


def keys_of(terms: Sequence[Term], schema: TableSchema, count_max: int = _KEYS_MAX) -> pa.Table | None:
    """All keys that the terms leave, if they are few and a lookup is sure to take them."""
    listed = {term.column.name: term.values for term in terms if term.operator in ("=", "IN")}
    choices = [listed.get(name, ()) for name in schema.primary_keys]
    if not choices or not 0 < math.prod(map(len, choices)) <= count_max:
        return None
    if any(isinstance(value, str | bytes) and 4 * len(value) > KEY_BYTES_MAX for value in itertools.chain(*choices)):
        return None
    columns = zip(*itertools.product(*choices), strict=True)
    fields = [schema.by_name[name].arrow for name in schema.primary_keys]
    return pa.table(
        [pa.array(values, key.type) for values, key in zip(columns, fields, strict=True)], pa.schema(fields)
    )


def is_only_key(condition: Tokens, schema: TableSchema) -> bool:
    """Whether a condition that has `keys_of` says nothing else, so that every row with such a key meets it."""
    return len(list(_conjuncts(condition))) == len(schema.primary_keys)


def range_of(terms: Sequence[Term], schema: TableSchema) -> Range:
    filters: list[str] = []
    conditions = []
    bindings: dict[str, object] = {}
    for term in terms[:_TERMS_MAX]:
        if len(bindings) + len(term.values) > _BOUNDS_MAX:
            continue
        text = term.spelled([_literal(value) for value in term.values])
        if is_valid_filter(" AND ".join([*filters, text]), schema):
            filters.append(text)
            values = {f"rtd_bound_{number}": value for number, value in enumerate(term.values, len(bindings))}
            conditions.append(term.spelled([cast(f"${name}", term.column.type) for name in values]))
            bindings |= values
    return Range(" AND ".join(filters), " AND ".join(conditions), bindings) if filters else Range()


def _conjuncts(condition: Tokens) -> Iterator[Tokens]:
    """The parts that AND joins. One that cannot be taken apart for certain is given as empty."""
    found = words(condition)
    if found == ["("]:
        yield from _conjuncts(condition[0].inner)
        return
    if _OPAQUE.intersection(found):
        yield ()
        return
    start = 0
    betweens = 0
    for at, word in enumerate([*found, "AND"]):
        if word == "BETWEEN":
            betweens += 1
        elif word == "AND" and betweens:
            betweens -= 1
        elif word == "AND":
            yield from _conjuncts(condition[start:at]) if found[start:at] == ["("] else [condition[start:at]]
            start = at + 1


def _comparisons(conjunct: Tokens) -> Iterator[tuple[Tokens, str, list[Tokens]]]:
    """Each way to read the conjunct as an operand, an operator, and what the operand is compared with."""
    found = words(conjunct)
    for at, word in enumerate(found):
        left = conjunct[:at]
        right = conjunct[at + 1 :]
        if word in _MIRRORED:
            yield left, "<>" if word == "!=" else word, [right]
            yield right, _MIRRORED[word], [left]
        elif word == "IN" and words(right) == ["("] and right[0].inner and right[0].inner[0].word not in _OPAQUE:
            yield left, "IN", split(right[0].inner)
        elif word == "BETWEEN" and words(right).count("AND") == 1:
            middle = words(right).index("AND")
            yield left, "BETWEEN", [right[:middle], right[middle + 1 :]]
        elif found[at:] in (["IS", "NULL"], ["IS", "NOT", "NULL"]):
            yield left, " ".join(found[at:]), []
        else:
            continue
        return


def _column(operand: Tokens, alias: str, schema: TableSchema) -> Field | None:
    match operand:
        case [table, Token(word="."), column] if folded(table.name or "") == folded(alias):
            name = column.name
        case [column] if column.word not in _VALUE_WORDS:
            name = column.name
        case _:
            return None
    return schema.by_name.get(find_name(name, schema.by_name) or "") if name else None


def _literal(value: object) -> str:
    match value:
        case bool() | int():
            return str(value).upper()
        case Decimal():
            return f"{value:f}"
        case bytes():
            return f"x'{value.hex()}'"
        case date() | time():
            return quote(value.isoformat(), "'")
    return quote(str(value), "'")
