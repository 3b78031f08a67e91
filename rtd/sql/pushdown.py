"""How DuckDB reads a table of rtd's: it learns the table's size, and hands over the columns and filters that it needs.

This is the only file that uses private parts of DuckDB, and so pyproject.toml caps DuckDB's minor version.

- `_sources`: no public way tells DuckDB a size and also takes its filters. It counts an Arrow dataset as one row, and
  so orders joins blindly, and it pushes nothing into an Arrow table.
- `_seam.submit`: the public way to stream a result binds the query twice, which is a third of DuckDB's time for a row
  by key.

DuckDB offers each filter while it plans. One that is declined stays in the plan, where it tells DuckDB which side of a
join is the smaller, and where it is evaluated faster than Arrow could. So as a rule all are declined, and only noted.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import pyarrow as pa
from duckdb import DuckDBPyConnection, _seam
from duckdb._sources import ArrowScanSource
from duckdb._sources import nodes as duck

from rtd.filters.nodes import Beyond, ColumnRef, IsNull, Node, OneOf, all_of, any_of
from rtd.format.types import to_stored

_DEPTH_MAX = 20
_ZONED = "TIMESTAMP WITH TIME ZONE"


class Filters(NamedTuple):
    """The conditions that all rows pass which DuckDB wants of one scan."""

    terms: Sequence[Node]
    is_only_scan: bool
    """If so, DuckDB tests the rows itself. If the plan scans the source several times, each scan must test them."""


class Source(Protocol):
    """A table in one query. DuckDB's threads use it."""

    schema: pa.Schema
    rows: int
    """An estimate."""

    def read(self, columns: list[str], filters: Filters) -> Iterator[pa.RecordBatch]: ...


class DuckSource(ArrowScanSource):
    """A `Source` in the form that DuckDB's `register` takes. The thread that plans the query changes it."""

    schema_is_stable = True
    obj: Source

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._scans = 0
        self._declined: list[Node] = []

    def begin_plan(self) -> None:
        """Call this between `register`, which plans a scan of its own, and `start_query`."""
        self._scans = 0

    def __arrow_c_schema__(self) -> object:
        return self.obj.schema.__arrow_c_schema__()

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """`register` takes only an object that has this method, though it then calls `stream`."""
        return self.stream(None, ())[0]

    def rows(self) -> int:
        """DuckDB asks once for each scan, and for all of them before it offers a filter."""
        self._scans += 1
        return self.obj.rows

    def accepts(self, predicate: duck.Node) -> bool:
        try:
            term = _condition(predicate, self.obj.schema)
        except _InexactError:
            return False
        # An offer does not say which scan it is for, whereas an accepted filter comes back with its scan.
        if self._scans == 1:
            self._declined.append(term)
        return self._scans != 1

    def stream(self, columns: Sequence[int] | None, filters: Sequence[duck.Node]) -> tuple[object, bool]:
        whole = self.obj.schema
        schema = whole if columns is None else pa.schema([whole.field(number) for number in columns])
        accepted = [_condition(predicate, whole) for predicate in filters]
        is_only_scan = self._scans == 1 and not accepted
        batches = self.obj.read(schema.names, Filters(self._declined if is_only_scan else accepted, is_only_scan))
        return pa.RecordBatchReader.from_batches(schema, batches).__arrow_c_stream__(), columns is not None


def start_query(
    connection: DuckDBPyConnection, text: str, parameters: Mapping[str, object], batch_rows: int
) -> tuple[pa.RecordBatchReader, list[object]]:
    """The streamed result of a query over sources that no other has read, and DuckDB's type of each column."""
    result = _seam.submit(connection, text, dict(parameters) or None, "stream", batch_rows)
    types: list[object] = [column[1] for column in result.description]
    return result.arrow_reader(), types


class _InexactError(Exception):
    """rtd might not evaluate the filter just as DuckDB does."""


def _condition(node: duck.Node, schema: pa.Schema, depth: int = 0) -> Node:
    if depth > _DEPTH_MAX:
        raise _InexactError
    match node:
        case duck.Binary(op="AND" | "OR"):
            terms = [_condition(term, schema, depth + 1) for term in _terms(node)]
            return all_of(terms) if node.op == "AND" else any_of(terms)
        case duck.Unary(op="NOT"):
            return _condition(node.operand, schema, depth + 1).negated()
        case duck.Postfix(op="IS NULL" | "IS NOT NULL"):
            return IsNull(_column(node.operand, schema), inverted=node.op == "IS NOT NULL")
        case duck.In():
            return _one_of(_column(node.operand, schema), node.values)
        case duck.Binary(op="=" | "!="):
            equal = _one_of(_column(node.left, schema), [node.right])
            return equal if node.op == "=" else equal.negated()
        case duck.Binary(op="<" | "<=" | ">" | ">="):
            column = _column(node.left, schema)
            above = node.op.startswith(">")
            limit, is_exact = _at_or_below(node.right, column.type)
            return Beyond(column, limit, above, inclusive=node.op.endswith("=") if is_exact else not above)
    raise _InexactError


def _terms(junction: duck.Binary) -> Iterator[duck.Node]:
    """The terms of a chain of AND or of OR, which may be too long for recursion."""
    pending: list[duck.Node] = [junction]
    while pending:
        node = pending.pop()
        if isinstance(node, duck.Binary) and node.op == junction.op:
            pending += [node.right, node.left]
        else:
            yield node


def _column(node: duck.Node, schema: pa.Schema) -> ColumnRef:
    if not isinstance(node, duck.Col) or len(node.parts) != 1 or node.parts[0] not in schema.names:
        raise _InexactError
    return ColumnRef(node.parts[0], schema.field(node.parts[0]).type)


def _one_of(column: ColumnRef, constants: Sequence[duck.Node]) -> Node:
    values = [_at_or_below(constant, column.type) for constant in constants]
    if not all(is_exact for _, is_exact in values):
        raise _InexactError
    return OneOf(column, tuple(sorted({value for value, _ in values})))


def _at_or_below(constant: duck.Node, kind: pa.DataType) -> tuple[Any, bool]:
    """The column's nearest stored value, and whether it equals the constant. DuckDB's times may be the finer."""
    if not isinstance(constant, duck.Lit) or not duck.exact_value(constant):
        raise _InexactError
    value: Any = constant.value
    if constant.type in (_ZONED, "TIME"):
        if kind.unit not in ("ms", "us"):
            raise _InexactError
        micros = value if constant.type == _ZONED else pa.scalar(value, pa.time64("us")).value
        stored, rest = divmod(micros, 1000 if kind.unit == "ms" else 1)
        return stored, not rest
    return (to_stored(pa.array([value], kind))[0] if pa.types.is_temporal(kind) else value), True
