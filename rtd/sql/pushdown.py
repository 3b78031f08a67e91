"""From the Arrow expression that DuckDB pushes, to a filter of rtd's that keeps at least the same rows.

Whatever has no certain translation is left out, which makes the filter wider and never narrower.

Arrow has no public way to walk an expression, so `_read` depends on how one is pickled. The public forms do not serve:

- `to_substrait` doubles in size with each term of an OR, to 50 MB for 18 terms.
- `str` leaves out the middle of a long IN list, and does not quote names. `get_partition_keys` gives only equalities.
- DuckDB's `json_serialize_plan` refuses a scan of Python's objects, and EXPLAIN does not say which table a scan reads.
- The query's own WHERE lacks what DuckDB moves through views and subqueries, and the constants that it works out.
"""

import math
from dataclasses import dataclass, field
from decimal import Decimal

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.flatbuffers import FlatTable
from rtd.filters import is_valid_filter
from rtd.format.schema import TableSchema

_OPERATORS = {"equal": "=", "not_equal": "<>", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="}
_DEPTH_MAX = 20
_JUNCTIONS = {"and_kleene": " AND ", "or_kleene": " OR "}
_MESSAGE_HEADER = 2
_SCHEMA_METADATA = 2


@dataclass(frozen=True)
class _FieldRef:
    path: tuple[str, ...]

    def __str__(self) -> str:
        return ".".join(map(quote, self.path))


@dataclass
class _Function:
    name: str
    arguments: list["_Function | _FieldRef | pa.Scalar"] = field(default_factory=list)
    options: pa.StructScalar | None = None


def quote(text: str, mark: str = '"') -> str:
    """A name, or with another mark a string, as both DuckDB and rtd's filters read it."""
    return mark + text.replace(mark, 2 * mark) + mark


def push_down(condition: pc.Expression, schema: TableSchema) -> tuple[str | None, set[str]]:
    """A filter that the condition implies, if there is one, and the columns that the condition reads."""
    root, columns = _read(condition)
    texts = [_translate(term, 0) for term in root.arguments]
    where = " AND ".join(text for text in texts if text and is_valid_filter(text, schema))
    return (where if where and is_valid_filter(where, schema) else None), columns


def _read(condition: pc.Expression) -> tuple[_Function, set[str]]:
    """The expression as a conjunction, with chains of AND and OR flattened, and its columns.

    Its pickle is an Arrow file whose metadata lists the nodes in prefix order, and whose one row holds the constants.
    """
    _, (pickled,) = condition.__reduce__()
    constants = pa.ipc.open_file(pickled).get_batch(0)
    nodes = iter(_metadata(constants.schema))
    unfinished = [_Function("and_kleene")]
    columns = set()
    for key, value in nodes:
        function = unfinished[-1]
        if key == "call" and value == function.name and value in _JUNCTIONS:
            unfinished.append(function)
        elif key == "call":
            unfinished.append(_Function(value))
            function.arguments.append(unfinished[-1])
        elif key == "end":
            unfinished.pop()
        elif key == "options":
            function.options = constants.column(int(value))[0]
        elif key == "literal":
            function.arguments.append(constants.column(int(value))[0])
        else:  # A member of a row is given as the length of its path, and then the names.
            path = (value,) if key == "field_ref" else tuple(next(nodes)[1] for _ in range(int(value)))
            function.arguments.append(_FieldRef(path))
            columns.add(path[0])
    return unfinished[0], columns


def _metadata(schema: pa.Schema) -> list[tuple[str, str]]:
    """`schema.metadata` is a dict, and would lose the keys that repeat."""
    message = FlatTable.root(memoryview(schema.serialize())[8:])
    return [(pair.text(0), pair.text(1)) for pair in message.table(_MESSAGE_HEADER).tables(_SCHEMA_METADATA)]


def _translate(node: object, depth: int, exact: bool = False) -> str | None:
    """A filter that is true wherever the node is. Under NOT it must be `exact`, and agree on false and null too."""
    if not isinstance(node, _Function) or depth > _DEPTH_MAX:
        return None
    match node.name, node.arguments:
        case name, arguments if name in _JUNCTIONS:
            texts = [_translate(argument, depth + 1, exact) for argument in arguments]
            may_widen = name == "and_kleene" and not exact
            if all(texts) or (any(texts) and may_widen):
                return f"({_JUNCTIONS[name].join(filter(None, texts))})"
        case "invert", [argument]:
            text = _translate(argument, depth + 1, exact=True)
            return text and f"(NOT {text})"
        case "is_valid", [_FieldRef() as column]:
            return f"({column} IS NOT NULL)"
        case "is_null", [_FieldRef() as column] if node.options and not node.options["nan_is_null"].as_py():
            return f"({column} IS NULL)"
        case name, [_FieldRef() as column, pa.Scalar() as value] if name in _OPERATORS:
            literal = _literal(value, exact)
            return literal and f"({column} {_OPERATORS[name]} {literal})"
        # Arrow's is_in is false for null, where SQL's IN is null; so DuckDB wraps it in this test.
        case "if_else", [
            _Function("is_valid", [_FieldRef() as column]),
            _Function("is_in", [tested], pa.StructScalar() as options),
            pa.Scalar(is_valid=False),
        ] if tested == column:
            literals = [_literal(value, exact) for value in options["value_set"].values]
            if literals and all(literals):
                return f"({column} IN ({', '.join(map(str, literals))}))"
    return None


def _literal(scalar: pa.Scalar, exact: bool) -> str | None:
    if not scalar.is_valid:
        return None
    if pa.types.is_temporal(scalar.type):
        return f"'{scalar.cast(pa.string())}'"
    match scalar.as_py():
        case bool(value) | int(value):
            return str(value).upper()
        case Decimal() as value:
            return f"{value:f}"
        # Arrow and rtd order NaN differently. The exponent makes it a DOUBLE, which is compared without rounding.
        case float(value) if math.isfinite(value) and not exact:
            return f"{value:.17e}"
        case str(value):
            return quote(value, "'")
        case bytes(value):
            return f"x'{value.hex()}'"
    return None
