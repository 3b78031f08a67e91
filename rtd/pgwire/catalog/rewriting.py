"""Replacing the catalog's functions and casts in a statement's tree, from its leaves to its root."""

import asyncio
from collections.abc import Iterator
from functools import partial
from itertools import islice

from sqlglot import exp

from rtd.errors import UnsupportedError
from rtd.pgwire.catalog import effects
from rtd.pgwire.catalog.effects import EFFECTS, Evaluate
from rtd.pgwire.catalog.functions import FUNCTIONS, SESSION_VALUES, keeping
from rtd.pgwire.catalog.nodes import cast, constant_of, function_name, node_of, target_of, when
from rtd.pgwire.catalog.places import COMPARISONS, ColumnTypes, catalog_columns, takes_oid
from rtd.pgwire.catalog.references import KINDS, PLAINLY_NAMED, Kind
from rtd.pgwire.catalog.relations import INFORMATION_SCHEMA, PG_CATALOG
from rtd.pgwire.catalog.scene import Needs, scene_of
from rtd.pgwire.catalog.tables import TABLE_FUNCTIONS
from rtd.pgwire.context import Context
from rtd.sql.listing import DEFAULT_DATABASE
from rtd.sql.statement import StatementError

_CONVERSIONS = {f"to_{name}": kind for name, kind in KINDS.items()}
_LOCKS = {
    f"pg_{attempt}advisory_{span}lock{mode}"
    for attempt in ("", "try_")
    for span in ("", "xact_")
    for mode in ("", "_shared")
}
_NAMES = {"current_schema", "current_schemas"}.union(
    FUNCTIONS, SESSION_VALUES, EFFECTS, TABLE_FUNCTIONS, KINDS, _CONVERSIONS, _LOCKS
)
_VISITED: tuple[type, ...] = (exp.Func, exp.Column, *COMPARISONS)
_INLINE_NODES_MAX = 500
_LASTING = "catalog lasting"
_KIND = "catalog kind"
"""A node that is an object's OID has the object's kind under this key of its `meta`."""


def is_needed(tree: exp.Expr) -> bool:
    """Whether `rewrite` may change the tree."""
    return any(map(_is_ours, tree.walk()))


async def rewrite(tree: exp.Expr, context: Context, evaluate: Evaluate | None = None) -> exp.Expr:
    """Put what DuckDB can run in the place of the catalog's functions and of casts such as `::regclass`.

    The tree is in PostgreSQL's dialect before and after, and is changed in place. Its outputs must have their names
    already. `evaluate` is given only when the statement is about to run, since `set_config` and its like then act.
    """
    is_small = next(islice(tree.walk(), _INLINE_NODES_MAX, None), None) is None
    types, nodes = await context.sql.engine.runtime.compute(partial(_survey, tree), 0 if is_small else None)
    rewriter = _Rewriter(types, context)
    for number, node in enumerate(nodes, start=1):
        await rewriter.visit(node)
        if not number % _INLINE_NODES_MAX:
            await asyncio.sleep(0)
    await effects.settle(tree, rewriter.effects, context, evaluate)
    tree.meta[_LASTING] = rewriter.is_lasting and not rewriter.effects
    return tree


def is_lasting(tree: exp.Expr) -> bool:
    """Whether what `rewrite` gave holds for any session at any time, as it has nothing of its context in it."""
    return bool(tree.meta.get(_LASTING))


def _survey(tree: exp.Expr) -> tuple[ColumnTypes, list[exp.Expr]]:
    """The nodes that may have to change, each after its children."""
    _unqualify(tree)
    nodes = [node for node in _parents_first(tree) if isinstance(node, _VISITED)]
    return ColumnTypes(tree), nodes[::-1]


def _is_ours(node: exp.Expr) -> bool:
    if isinstance(node, exp.Table):
        return bool(catalog_columns(node))
    return function_name(node) in _NAMES or target_of(node).removesuffix("[]") in KINDS


def _unqualify(tree: exp.Expr) -> None:
    for dot in list(tree.find_all(exp.Dot)):
        if function_name(dot.expression) in _NAMES and dot.this.name.lower() in (PG_CATALOG, INFORMATION_SCHEMA):
            dot.replace(dot.expression)


def _parents_first(tree: exp.Expr) -> Iterator[exp.Expr]:
    """Its reverse has each node after its children, and those from left to right."""
    waiting = [tree]
    while waiting:
        yield (node := waiting.pop())
        waiting.extend(node.iter_expressions())


class _Rewriter:
    """Rewrites the nodes of one tree. It collects the calls that have effects, and notes any use of the context."""

    def __init__(self, types: ColumnTypes, context: Context) -> None:
        self.effects: list[exp.Expr] = []
        self.is_lasting = True
        self._types = types
        self._context = context

    async def visit(self, node: exp.Expr) -> None:
        """The node's children have been visited."""
        name = function_name(node)
        if name in TABLE_FUNCTIONS:
            _read_table(node, name)
        elif name in EFFECTS:
            _count_arguments(node, len(EFFECTS[name].parameters))
            node.set("expressions", list(map(cast, node.expressions, EFFECTS[name].parameters)))
            self.effects.append(node)
        elif name in _NAMES:
            _put(node, name, await self._call(node, name))
        elif isinstance(node, exp.Cast):
            await self._visit_cast(node)
        elif isinstance(node, exp.Column) and (kind := KINDS.get(self._types.of(node))) and takes_oid(node):
            node.replace(await self._reference(node, kind, node.copy()))
        elif isinstance(node, COMPARISONS):
            await self._visit_comparison(node)

    async def _visit_cast(self, node: exp.Cast) -> None:
        target = target_of(node)
        if kind := KINDS.get(target):
            node.replace(await self._reference(node, kind, node.this))
        elif target.removesuffix("[]") in KINDS:
            raise UnsupportedError(f"a cast to {target} is not supported; cast each element")

    async def _visit_comparison(self, node: exp.Expr) -> None:
        """What is compared with a `regclass` is read as one."""
        operands = [node.this, *(node.expressions if isinstance(node, exp.In) else [node.expression])]
        inner = (operand.unnest() if isinstance(operand, exp.Paren) else operand for operand in operands)
        if kind := next((operand.meta[_KIND] for operand in inner if _KIND in operand.meta), None):
            for operand in operands:
                if not isinstance(operand, exp.Any | exp.All | exp.Subquery):
                    place = operand.replace(exp.Null())
                    place.replace(await self._oid(kind, operand))

    async def _reference(self, place: exp.Expr, kind: Kind, value: exp.Expr) -> exp.Expr:
        """What stands for a cast of the value to the kind's type."""
        return _as_wanted(place, kind, await self._oid(kind, value))

    async def _oid(self, kind: Kind, value: exp.Expr, *, may_be_missing: bool = False) -> exp.Expr:
        if self._types.of(value) == "oid":
            return cast(value, "oid")
        self.is_lasting &= not kind.is_looked_up(value)
        return await kind.oid_of(value, self._context, may_be_missing=may_be_missing)

    async def _call(self, node: exp.Expr, name: str) -> exp.Expr:
        arguments = node.expressions if isinstance(node, exp.Anonymous) else []
        if name in _LOCKS:
            raise UnsupportedError(f"{name} is not supported, as rtd has no advisory locks")
        if name in FUNCTIONS:
            return await self._function(node, name)
        _count_arguments(node, 0 if name in SESSION_VALUES or name == "current_schema" else 1)
        if name in SESSION_VALUES:
            self.is_lasting = False
            type_name, value_in = SESSION_VALUES[name]
            return cast(value_in(self._context), type_name)
        if name in KINDS:
            return await self._reference(node, KINDS[name], arguments[0])
        if kind := _CONVERSIONS.get(name):
            return _as_wanted(node, kind, await self._oid(kind, arguments[0], may_be_missing=True))
        return await self._search_path(*arguments)

    async def _function(self, node: exp.Expr, name: str) -> exp.Expr:
        given = list(node.expressions)
        _count_arguments(node, *FUNCTIONS[name])
        function = FUNCTIONS[name][len(given)]
        if name == "current_setting" and (value := self._context.settings.get((constant_of(given[0]) or "").lower())):
            self.is_lasting = False
            return keeping(list(map(cast, given[1:], function.parameters[1:])), cast(value, "text"))
        arguments = [await self._argument(*pair) for pair in zip(given, function.parameters, strict=True)]
        result = node_of(function.body(*arguments))
        return result if function.result == "any" else keeping(arguments, cast(result, function.result))

    async def _argument(self, value: exp.Expr, parameter: str) -> exp.Expr:
        if kind := KINDS.get(parameter) or PLAINLY_NAMED.get(parameter):
            return await self._oid(kind, value)
        return value if parameter == "any" else cast(value, parameter)

    async def _search_path(self, with_implicit: exp.Expr | None = None) -> exp.Expr:
        """`current_schemas`, or without an argument `current_schema`."""
        self.is_lasting = False
        is_usual = tuple(self._context.search_path) == (DEFAULT_DATABASE,)
        scene = await scene_of(self._context, Needs.SESSION if is_usual else Needs.NAMES)
        if with_implicit is None:
            return cast(next(iter(scene.searched(with_implicit=False)), None), "name")
        paths = (scene.searched(with_implicit=choice) for choice in (True, False))
        arrays = [cast(exp.Array(expressions=list(map(node_of, path))), "name[]") for path in paths]
        if isinstance(with_implicit, exp.Boolean):
            return arrays[not with_implicit.this]
        return when(cast(with_implicit, "boolean"), *arrays)


def _as_wanted(place: exp.Expr, kind: Kind, oid: exp.Expr) -> exp.Expr:
    if not takes_oid(place):
        return kind.name_of(oid)
    oid.meta[_KIND] = kind
    return oid


def _count_arguments(node: exp.Expr, *allowed: int) -> None:
    if len(node.expressions) not in allowed:
        raise StatementError(f"function {function_name(node)} does not take {len(node.expressions)} arguments", "42883")


def _read_table(node: exp.Expr, name: str) -> None:
    if not isinstance(table := node.parent, exp.Table):
        raise UnsupportedError(f"{name} can only stand in FROM")
    table.set("this", exp.to_identifier(TABLE_FUNCTIONS[name]))
    table.set("db", exp.to_identifier(PG_CATALOG))
    _name_table(table, name)


def _put(node: exp.Expr, name: str, value: exp.Expr) -> None:
    """A call in FROM gives its name to the table that it stands for."""
    if isinstance(table := node.parent, exp.Table):
        _name_table(table, name)
    node.replace(value)


def _name_table(table: exp.Table, name: str) -> None:
    table.set("alias", table.args.get("alias") or exp.TableAlias(this=exp.to_identifier(name)))
