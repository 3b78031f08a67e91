"""From the Arrow expression that DuckDB pushes, to a filter of rtd's that keeps at least the same rows.

Whatever has no certain translation is left out, which makes the filter wider and never narrower.
"""

import math
from dataclasses import dataclass, field
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from rtd.client.flatbuffers import FlatTable
from rtd.errors import InvalidInputError
from rtd.filters import parse_filter
from rtd.format.schema import TableSchema

_OPERATORS = {"equal": "=", "not_equal": "<>", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_DEPTH_MAX = 20
_HEADER = _CUSTOM_METADATA = 2  # Fields of an Arrow message, and of the schema in it.


@dataclass(frozen=True)
class _Column:
    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join('"' + name.replace('"', '""') + '"' for name in self.path)


@dataclass
class _Call:
    name: str
    arguments: list["_Call | _Column | pa.Scalar"] = field(default_factory=list)
    options: pa.StructScalar | None = None


def push_down(condition: pc.Expression, schema: TableSchema) -> tuple[str | None, set[str]]:
    """A filter that the condition implies, if there is one, and the columns that the condition reads."""
    root, columns = _read(condition)
    terms = [text for term in root.arguments if (text := _translate(term, 0)) and _is_valid(text, schema)]
    where = " AND ".join(terms)
    return (where if len(terms) == 1 or (terms and _is_valid(where, schema)) else None), columns


def _is_valid(text: str, schema: TableSchema) -> bool:
    """Some values have no spelling in a filter, such as the year 10000, and filters have a limit to their size."""
    try:
        parse_filter(text, schema)
    except InvalidInputError:
        return False
    return True


def _read(condition: pc.Expression) -> tuple[_Call, set[str]]:
    """The expression as a conjunction, with chains of AND and OR flattened, and its columns.

    An expression shows its structure only when pickled: an Arrow file whose metadata lists the nodes in prefix order,
    and whose one row holds the constants.
    """
    _, (pickled,) = condition.__reduce__()
    constants = pa.ipc.open_file(pickled).get_batch(0)
    nodes = iter(_metadata(constants.schema))
    calls = [_Call("and_kleene")]
    columns = set()
    for key, value in nodes:
        call = calls[-1]
        if key == "call":
            chained = value == call.name and value in ("and_kleene", "or_kleene")
            calls.append(call if chained else _Call(value))
            if not chained:
                call.arguments.append(calls[-1])
        elif key == "end":
            calls.pop()
        elif key == "options":
            call.options = constants.column(int(value))[0]
        elif key == "literal":
            call.arguments.append(constants.column(int(value))[0])
        else:
            path = (value,) if key == "field_ref" else tuple(next(nodes)[1] for _ in range(int(value)))
            call.arguments.append(_Column(path))
            columns.add(path[0])
    return calls[0], columns


def _metadata(schema: pa.Schema) -> list[tuple[str, str]]:
    """`schema.metadata` is a dict, and would lose the keys that repeat."""
    message = FlatTable.root(memoryview(schema.serialize())[8:])
    return [(pair.text(0), pair.text(1)) for pair in message.table(_HEADER).tables(_CUSTOM_METADATA)]


def _translate(node: object, depth: int, exact: bool = False) -> str | None:
    """A filter that is true wherever the node is. Under NOT it must be `exact`, and agree on false and null too."""
    if not isinstance(node, _Call) or depth > _DEPTH_MAX:
        return None
    match node.name, node.arguments:
        case "and_kleene" | "or_kleene", arguments:
            terms = [text for argument in arguments if (text := _translate(argument, depth + 1, exact))]
            is_and = node.name == "and_kleene"
            if len(terms) == len(arguments) or (terms and is_and and not exact):
                return f"({(' AND ' if is_and else ' OR ').join(terms)})"
        case "invert", [argument]:
            text = _translate(argument, depth + 1, exact=True)
            return text and f"(NOT {text})"
        case "is_valid", [_Column() as column]:
            return f"({column} IS NOT NULL)"
        case "is_null", [_Column() as column] if node.options and not node.options["nan_is_null"].as_py():
            return f"({column} IS NULL)"
        case name, [_Column() as column, pa.Scalar() as value] if name in _OPERATORS:
            literal = _literal(value, exact)
            return literal and f"({column} {_OPERATORS[name]} {literal})"
        # Arrow's is_in is false for null, where SQL's IN is null; so DuckDB wraps it in this test.
        case "if_else", [_Call("is_valid", [_Column() as column]), member, pa.Scalar(is_valid=False)]:
            if isinstance(member, _Call) and member.name == "is_in" and member.arguments == [column] and member.options:
                literals = [_literal(value, exact) for value in member.options["value_set"].values]
                if literals and all(literals):
                    return f"({column} IN ({', '.join(map(str, literals))}))"
    return None


def _literal(scalar: pa.Scalar, exact: bool) -> str | None:
    if not scalar.is_valid:
        return None
    if pa.types.is_temporal(scalar.type):
        return f"'{scalar.cast(pa.string())}'"
    match scalar.as_py():
        case bool(value):
            return "TRUE" if value else "FALSE"
        case int(value):
            return str(value)
        case Decimal() as value:
            return f"{value:f}"
        # Arrow and rtd order NaN differently. The exponent makes it a DOUBLE, which is compared without rounding.
        case float(value) if math.isfinite(value) and not exact:
            return f"{value:.17e}"
        case str(value):
            return "'" + value.replace("'", "''") + "'"
        case bytes(value):
            return f"x'{value.hex()}'"
    return None
