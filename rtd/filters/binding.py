"""From sqlglot's tree to typed nodes: names are resolved, types checked and constants folded.

Any kind of expression that is not named here is refused.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from decimal import Decimal
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from sqlglot import exp

from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.filters import literals, operators
from rtd.filters.literals import NULL, Family, Literal, MismatchError, Operand, constant, family_of, read_as
from rtd.filters.nodes import UNKNOWN, ColumnRef, Constant, Node, OneOf, all_of, any_of, call
from rtd.filters.operators import among, equal, is_null, less, not_distinct
from rtd.format.types import Field, parse_type

DEPTH_MAX = 64
STEPS_MAX = 20_000
ARGUMENTS_MAX = 100
FALLBACK_LENGTH_MAX = 1000

_COMPARISONS: dict[type, Callable[[Operand, Operand], Node]] = {
    exp.EQ: equal,
    exp.NEQ: lambda left, right: equal(left, right).negated(),
    exp.LT: less,
    exp.GT: lambda left, right: less(right, left),
    exp.LTE: lambda left, right: less(right, left).negated(),
    exp.GTE: lambda left, right: less(left, right).negated(),
    exp.NullSafeEQ: not_distinct,
    exp.NullSafeNEQ: lambda left, right: not_distinct(left, right).negated(),
}
_ARITHMETIC: dict[type, str] = {exp.Add: "+", exp.Sub: "-", exp.Mul: "*", exp.Div: "/", exp.Mod: "%"}


def bind(tree: exp.Expression, fields: Sequence[Field]) -> Node:
    return _condition(_Binder(fields).bind(tree))


class _Binder:
    """Binds one filter, on the thread that parses it. It keeps only how deep it is in the tree."""

    def __init__(self, fields: Sequence[Field]) -> None:
        self._fields = fields
        self._depth = 0

    def bind(self, tree: exp.Expression) -> Operand:
        self._depth += 1
        if self._depth > DEPTH_MAX:
            raise TooLargeError(f"the filter's operators nest deeper than the limit of {DEPTH_MAX}")
        try:
            bound = self._translate(tree)
        except MismatchError as error:
            raise _located(error, tree) from None
        self._depth -= 1
        if isinstance(bound, Literal):
            return bound
        if tree.args.get("negate"):
            bound = _condition(bound).negated()
        if bound.steps > STEPS_MAX:
            raise TooLargeError(f"the filter takes more than the limit of {STEPS_MAX} steps to evaluate")
        return literals.literal_of(bound) if isinstance(bound, Constant) else bound

    def _translate(self, tree: exp.Expression) -> Operand:
        if compare := _COMPARISONS.get(type(tree)):
            return compare(self.bind(tree.this), self.bind(tree.expression))
        if sign := _ARITHMETIC.get(type(tree)):
            return operators.calculate(sign, _number(self.bind(tree.this)), _number(self.bind(tree.expression)))
        match tree:
            case exp.Literal():
                return Literal(Family.TEXT, tree.this) if tree.is_string else literals.number(tree.this)
            case exp.Null():
                return NULL
            case exp.Boolean():
                return Literal(Family.BOOLEAN, tree.this)
            case exp.HexString():
                return _hexadecimal(tree.this)
            case exp.Cast():
                return _cast(self.bind(tree.this), tree.to)
            case exp.Column():
                return self._column([part.name for part in tree.parts])
            case exp.Dot() if isinstance(tree.expression, exp.Identifier):
                return _member(self.bind(tree.this), tree.expression.name)
            case exp.Paren():
                return self.bind(tree.this)
            case exp.And() | exp.Or():
                terms = [_condition(self.bind(term)) for term in _chain(tree)]
                return all_of(terms) if isinstance(tree, exp.And) else any_of(terms)
            case exp.Not():
                return _condition(self.bind(tree.this)).negated()
            case exp.Is():
                subject = self.bind(tree.this)
                value = self.bind(tree.expression)
                return is_null(subject) if value == NULL else _is(_condition(subject), _condition(value))
            case exp.In() if tree.expressions:
                return among(self.bind(tree.this), [self.bind(choice) for choice in tree.expressions])
            case exp.Between():
                subject, low, high = (self.bind(tree.args[name]) for name in ("this", "low", "high"))
                return any_of([less(subject, low), less(high, subject)]).negated()
            case exp.Like() | exp.ILike():
                return self._like(tree, "")
            case exp.Escape() if isinstance(tree.this, exp.Like | exp.ILike):
                matches = self._like(tree.this, tree.expression.name)
                return matches.negated() if tree.this.args.get("negate") else matches
            case exp.Neg():
                return _negative(self.bind(tree.this))
        return self._function(tree)

    def _function(self, tree: exp.Expression) -> Operand:
        match tree:
            case exp.Lower() | exp.Upper():
                function = pc.utf8_lower if isinstance(tree, exp.Lower) else pc.utf8_upper
                return call(function, pa.string(), _text(self._sole_argument(tree)))
            case exp.Length():
                subject = self._sole_argument(tree)
                if family_of(subject) is Family.BYTES:
                    return call(pc.binary_length, pa.int32(), _expect(subject, Family.BYTES, pa.binary()))
                return call(pc.utf8_length, pa.int32(), _text(subject))
            case exp.Abs():
                return operators.absolute(_number(self._sole_argument(tree)))
            case exp.StartsWith():
                text = _text(self.bind(tree.this))
                prefix = _fixed_text(self.bind(tree.expression), "a prefix")
                return UNKNOWN if prefix is None else operators.starts_with(text, prefix)
            case exp.Coalesce():
                if len(tree.expressions) >= ARGUMENTS_MAX:
                    raise TooLargeError(f"coalesce has more than the limit of {ARGUMENTS_MAX} arguments")
                return _coalesce([self.bind(argument) for argument in (tree.this, *tree.expressions)])
        raise UnsupportedError(f"filters do not have this kind of expression: {tree.key.upper()}")

    def _sole_argument(self, tree: exp.Expression) -> Operand:
        if len(list(tree.iter_expressions())) != 1:
            raise InvalidInputError(f"{tree.key} takes one argument")
        return self.bind(tree.this)

    def _like(self, tree: exp.Expression, escape: str) -> Node:
        text = _text(self.bind(tree.this))
        pattern = _fixed_text(self.bind(tree.expression), "a LIKE pattern")
        if pattern is None:
            return UNKNOWN
        return operators.like(text, pattern, escape, ignore_case=isinstance(tree, exp.ILike))

    def _column(self, path: list[str]) -> Node:
        field = self._fields[_find(path[0], [field.name for field in self._fields], "column")]
        node: Node = ColumnRef(field.name, field.type.arrow)
        for name in path[1:]:
            node = _member(node, name)
        return node


def _located(error: MismatchError, tree: exp.Expression) -> InvalidInputError:
    """The error with the columns of the smallest expression that has any."""
    if isinstance(tree, exp.And | exp.Or):  # The columns of its other terms are not at fault.
        return InvalidInputError(str(error))
    paths = (".".join(part.name for part in column.parts) for column in tree.find_all(exp.Column, bfs=False))
    if not (names := list(dict.fromkeys(paths))):
        return error
    noun = "column" if len(names) == 1 else "columns"
    return InvalidInputError(f"{noun} {', '.join(map(repr, names))} in the filter: {error}")


def _chain(tree: exp.Expression) -> Iterator[exp.Expression]:
    """The terms of `a OR b OR ...`, without recursion: the tree is as deep as the chain is long."""
    pending = [tree]
    while pending:
        term = pending.pop()
        if type(term) is type(tree):
            pending += [term.expression, term.this]
        else:
            yield term


def _find(name: str, names: list[str], noun: str) -> int:
    found = [name] if name in names else [other for other in names if other.casefold() == name.casefold()]
    if not found:
        raise InvalidInputError(f"there is no {noun} {name[:200]!r}; the {noun}s are {', '.join(names)}")
    if len(found) > 1:
        raise InvalidInputError(f"the {noun} {name!r} is ambiguous: it could be {' or '.join(found)}")
    return names.index(found[0])


def _member(row: Operand, name: str) -> Node:
    if isinstance(row, Literal) or not pa.types.is_struct(row.type):
        raise MismatchError(f"only a ROW has members, so there is no .{name[:200]}")
    index = _find(name, [member.name for member in row.type], "member")
    return call(partial(pc.struct_field, indices=[index]), row.type[index].type, row)


def _expect(operand: Operand, family: Family, null_type: pa.DataType) -> Node:
    """The operand as a node of this family. A bare NULL has no type of its own, and gets `null_type`."""
    if isinstance(operand, Literal):
        return constant(read_as(operand, family), null_type if operand == NULL else None)
    if family_of(operand) is not family:
        raise InvalidInputError(f"expected {family}, but found {family_of(operand)} in {', '.join(operand.columns)}")
    return operand


def _text(operand: Operand) -> Node:
    return _expect(operand, Family.TEXT, pa.string())


def _number(operand: Operand) -> Node:
    return _expect(operand, Family.NUMBER, pa.int8())


def _condition(operand: Operand) -> Node:
    node = _expect(operand, Family.BOOLEAN, pa.bool_())
    return OneOf(node, (True,)) if isinstance(node, ColumnRef) else node


def _fixed_text(operand: Operand, role: str) -> str | None:
    if not isinstance(operand, Literal):
        raise UnsupportedError(f"{role} must be a constant")
    text: str | None = read_as(operand, Family.TEXT).value
    return text


def _is(condition: Node, wanted: Node) -> Node:
    """`IS TRUE` or `IS FALSE`, which is never null."""
    if not isinstance(wanted, Constant):
        raise InvalidInputError("IS takes NULL, TRUE, FALSE or DISTINCT FROM")
    return all_of([condition if wanted.value.as_py() else condition.negated(), is_null(condition).negated()])


def _hexadecimal(digits: str) -> Literal:
    try:
        return Literal(Family.BYTES, bytes.fromhex(digits))
    except ValueError:
        raise InvalidInputError(f"x'{digits[:60]}' needs two hexadecimal digits for each byte") from None


def _cast(operand: Operand, target: exp.DataType) -> Literal:
    if not isinstance(operand, Literal):
        raise UnsupportedError("filters can CAST only constants")
    name = target.this.name
    if name == "DECIMAL":  # As in DuckDB, it is (18, 3) by default, and the length of any other type is ignored.
        name += f"({','.join(size.name for size in target.expressions)})"
    return literals.cast(operand, parse_type(name).arrow)


def _negative(operand: Operand) -> Operand:
    if isinstance(operand, Literal) and operand.family is Family.NUMBER:
        value = operand.value  # The minus operator would round a Decimal.
        return replace(operand, value=value.copy_negate() if isinstance(value, Decimal) else -value)
    return operators.calculate("-", constant(Literal(Family.NUMBER, 0)), _number(operand))


def _coalesce(operands: list[Operand]) -> Operand:
    operands = [operand for operand in operands if operand != NULL]
    model = next((operand for operand in operands if isinstance(operand, Node)), None)
    if model is None:
        return operands[0] if operands else NULL
    if family_of(model) is Family.NUMBER:
        numbers = [_number(operand) for operand in operands]
        kind = operators.common_type([number.type for number in numbers])
        return call(pc.coalesce, kind, *(operators.converted(number, kind) for number in numbers))
    for operand in operands:
        if isinstance(operand, Node) and (operand.type != model.type or family_of(model) is Family.NESTED):
            raise MismatchError("coalesce takes numbers, or values of one type that is not nested")
        fallback = operand.value if isinstance(operand, Literal) else None
        if isinstance(fallback, str | bytes) and len(fallback) > FALLBACK_LENGTH_MAX:  # It is copied into every row.
            raise TooLargeError(f"a string in coalesce is longer than the limit of {FALLBACK_LENGTH_MAX}")
    nodes = [constant(operand, model.type) if isinstance(operand, Literal) else operand for operand in operands]
    return call(pc.coalesce, model.type, *nodes)
