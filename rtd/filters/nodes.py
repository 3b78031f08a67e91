"""The typed tree of a filter.

There is no NOT node: `negated` pushes it down to the leaves, which SQL's three-valued logic allows. So every question
about statistics is "can this be true?", and an unknown answer is always "yes".
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, reduce
from itertools import product
from typing import Any, TypeAlias

import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.stats import Bounds
from rtd.format.types import Stored, stored_type

Values: TypeAlias = pa.Array | pa.Scalar
Candidates = frozenset[Stored] | None

_POINTS_MAX = 16
_NULL = pa.scalar(None, pa.bool_())


class Node:
    """An expression, which never changes. `negated` and the methods after it are only for boolean expressions.

    `Predicate` says what those methods mean. The answers here are right for any node, and subclasses give better ones.
    """

    type: pa.DataType = pa.bool_()
    children: tuple["Node", ...] = ()

    @cached_property
    def columns(self) -> Mapping[str, pa.DataType]:
        return {name: kind for child in self.children for name, kind in child.columns.items()}

    @cached_property
    def steps(self) -> int:
        """The work of one evaluation. A shared child counts each time that it is used."""
        return 1 + sum(child.steps for child in self.children)

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        raise NotImplementedError

    def negated(self) -> "Node":
        return OneOf(self, (False,))

    def may_match(self, bounds: Mapping[str, Bounds]) -> bool:
        """Where the bounds leave only a few possible rows, as a partition's do, try them."""
        choices = [_points(bounds.get(name), kind) for name, kind in self.columns.items()]
        known = [points for points in choices if points is not None]
        if len(known) < len(choices) or math.prod(map(len, known)) > _POINTS_MAX:
            return True
        rows = list(product(*known))
        arrays = [array_of([row[at] for row in rows], kind) for at, kind in enumerate(self.columns.values())]
        return bool(self.evaluate(pa.record_batch(arrays, list(self.columns))).true_count)

    def restricted_to(self, columns: frozenset[str]) -> "Node":
        return self if self.columns.keys() <= columns else TRUE

    def candidates(self, column: str) -> Candidates:
        return None


@dataclass(frozen=True, eq=False)
class ColumnRef(Node):
    name: str
    type: pa.DataType

    @cached_property
    def columns(self) -> Mapping[str, pa.DataType]:
        return {self.name: self.type}

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return rows.column(self.name)


@dataclass(frozen=True, eq=False)
class Constant(Node):
    value: pa.Scalar
    type: pa.DataType

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return self.value

    def negated(self) -> Node:
        return truth(pc.invert(self.value).as_py())

    def may_match(self, bounds: Mapping[str, Bounds]) -> bool:
        return bool(self.value.as_py())

    def restricted_to(self, columns: frozenset[str]) -> Node:
        return truth(self.value.as_py())

    def candidates(self, column: str) -> Candidates:
        return None if self.value.as_py() else frozenset()


TRUE = Constant(pa.scalar(True), pa.bool_())
FALSE = Constant(pa.scalar(False), pa.bool_())
UNKNOWN = Constant(_NULL, pa.bool_())


def truth(value: bool | None) -> Constant:
    return {True: TRUE, False: FALSE, None: UNKNOWN}[value]


@dataclass(frozen=True, eq=False)
class FunctionCall(Node):
    """`function` must be picklable, take scalars as well as arrays, and never raise."""

    function: Callable[..., Values]
    type: pa.DataType
    children: tuple[Node, ...]

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return self.function(*(argument.evaluate(rows) for argument in self.children))


def call(function: Callable[..., Values], kind: pa.DataType, *arguments: Node) -> Node:
    return folded(FunctionCall(function, kind, arguments))


def folded(node: Node) -> Node:
    """The node's value, if it needs no column."""
    if node.columns:
        return node
    value = node.evaluate(pa.record_batch({}))
    return truth(value.as_py()) if node.type == pa.bool_() else Constant(value, value.type)


@dataclass(frozen=True, eq=False)
class _Test(Node):
    """A test of one operand. If that is a plain column, its statistics can answer."""

    operand: Node

    @property
    def children(self) -> tuple[Node, ...]:  # type: ignore[override]
        return (self.operand,)

    @cached_property
    def _column(self) -> str | None:
        operand = self.operand
        return operand.name if isinstance(operand, ColumnRef) and not pa.types.is_nested(operand.type) else None

    @cached_property
    def _is_float(self) -> bool:
        return bool(pa.types.is_floating(self.operand.type))

    def may_match(self, bounds: Mapping[str, Bounds]) -> bool:
        if self._column is None:
            return super().may_match(bounds)
        return self._column not in bounds or self._may_hold(bounds[self._column])

    def _may_hold(self, bounds: Bounds) -> bool:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class IsNull(_Test):
    inverted: bool = False

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return (pc.is_valid if self.inverted else pc.is_null)(self.operand.evaluate(rows))

    def negated(self) -> Node:
        return replace(self, inverted=not self.inverted)

    def _may_hold(self, bounds: Bounds) -> bool:
        return bounds.nulls != (bounds.rows if self.inverted else 0)

    def candidates(self, column: str) -> Candidates:
        return frozenset([None]) if column == self._column and not self.inverted else None


@dataclass(frozen=True, eq=False)
class Beyond(_Test):
    """The operand lies above, or else below, a stored value other than NaN."""

    limit: Any
    above: bool
    inclusive: bool

    @cached_property
    def _scalar(self) -> pa.Scalar:
        return array_of([self.limit], self.operand.type)[0]

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        values = self.operand.evaluate(rows)
        if not self.above:
            return (pc.less_equal if self.inclusive else pc.less)(values, self._scalar)
        if self._is_float:  # NaN is below nothing, so this puts it above everything.
            return pc.invert((pc.less if self.inclusive else pc.less_equal)(values, self._scalar))
        return (pc.greater_equal if self.inclusive else pc.greater)(values, self._scalar)

    def negated(self) -> Node:
        return replace(self, above=not self.above, inclusive=not self.inclusive)

    def _may_hold(self, bounds: Bounds) -> bool:
        if bounds.nulls == bounds.rows:
            return False
        edge = bounds.high if self.above else bounds.low
        if edge is None:
            return True
        return self.inclusive if edge == self.limit else bool(edge > self.limit) == self.above


@dataclass(frozen=True, eq=False)
class OneOf(_Test):
    """The operand is among sorted, distinct stored values, none of them NaN. A null operand gives null."""

    values: tuple[Any, ...]
    inverted: bool = False

    @cached_property
    def _array(self) -> pa.Array:
        # Arrow looks floats up by their bits, so it needs both zeros.
        zeros = [0.0, -0.0] if self._is_float and 0 in self.values else []
        return array_of([*self.values, *zeros], self.operand.type)

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        values = self.operand.evaluate(rows)
        if len(self.values) == 1:
            return (pc.not_equal if self.inverted else pc.equal)(values, self._array[0])
        found = pc.is_in(values, value_set=self._array)
        if isinstance(values, pa.Scalar) or values.null_count:
            found = pc.if_else(pc.is_valid(values), found, _NULL)
        return pc.invert(found) if self.inverted else found

    def negated(self) -> Node:
        return replace(self, inverted=not self.inverted)

    def _may_hold(self, bounds: Bounds) -> bool:
        if bounds.nulls == bounds.rows:
            return False
        first = 0 if bounds.low is None else bisect_left(self.values, bounds.low)
        overlaps = first < len(self.values) and (bounds.high is None or self.values[first] <= bounds.high)
        return not (overlaps and _is_point(bounds)) if self.inverted else overlaps

    def candidates(self, column: str) -> Candidates:
        # A set cannot hold both zeros, which are equal but are stored and hashed apart.
        is_finite = column == self._column and not self.inverted and not (self._is_float and 0 in self.values)
        return frozenset(self.values) if is_finite else None


@dataclass(frozen=True, eq=False)
class _All(Node):
    children: tuple[Node, ...]

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return reduce(pc.and_kleene, (term.evaluate(rows) for term in self.children))

    def negated(self) -> Node:
        return any_of(term.negated() for term in self.children)

    def may_match(self, bounds: Mapping[str, Bounds]) -> bool:
        return all(term.may_match(bounds) for term in self.children)

    def restricted_to(self, columns: frozenset[str]) -> Node:
        return all_of(term.restricted_to(columns) for term in self.children)

    def candidates(self, column: str) -> Candidates:
        known = [values for term in self.children if (values := term.candidates(column)) is not None]
        return known[0].intersection(*known[1:]) if known else None


@dataclass(frozen=True, eq=False)
class _Any(Node):
    children: tuple[Node, ...]

    def evaluate(self, rows: pa.RecordBatch) -> Values:
        return reduce(pc.or_kleene, (term.evaluate(rows) for term in self.children))

    def negated(self) -> Node:
        return all_of(term.negated() for term in self.children)

    def may_match(self, bounds: Mapping[str, Bounds]) -> bool:
        return any(term.may_match(bounds) for term in self.children)

    def restricted_to(self, columns: frozenset[str]) -> Node:
        return any_of(term.restricted_to(columns) for term in self.children)

    def candidates(self, column: str) -> Candidates:
        known = [values for term in self.children if (values := term.candidates(column)) is not None]
        return known[0].union(*known[1:]) if len(known) == len(self.children) else None


def all_of(terms: Iterable[Node]) -> Node:
    return _join(_All, terms, neutral=TRUE, decisive=FALSE)


def any_of(terms: Iterable[Node]) -> Node:
    return _join(_Any, terms, neutral=FALSE, decisive=TRUE)


def _join(junction: Callable[[tuple[Node, ...]], Node], terms: Iterable[Node], neutral: Node, decisive: Node) -> Node:
    kept = tuple(term for term in terms if term is not neutral)
    if decisive in kept:
        return decisive
    if len(kept) > 1:
        return folded(junction(kept))
    return kept[0] if kept else neutral


def array_of(values: list[Stored], kind: pa.DataType) -> pa.Array:
    return pa.array(values, stored_type(kind)).view(kind)


def _is_point(bounds: Bounds) -> bool:
    return bounds.low is not None and bounds.low == bounds.high


def _points(bounds: Bounds | None, kind: pa.DataType) -> list[Stored] | None:
    """Every value that a column can hold, if the bounds leave at most one beside null."""
    if bounds is None or pa.types.is_nested(kind):
        return None
    if bounds.nulls == bounds.rows:
        return [None]
    if not _is_point(bounds):
        return None
    return [bounds.low] if bounds.nulls == 0 else [bounds.low, None]
