"""The functions that do something. DuckDB cannot call them, so they run just before their statement does."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NamedTuple

import anyio
from sqlglot import exp

from rtd.errors import TooLargeError, UnsupportedError
from rtd.pgwire.catalog.functions import keeping
from rtd.pgwire.catalog.nodes import Operand, again, cast, equals, function_name, node_of
from rtd.pgwire.context import Context
from rtd.sql.service import TIME_LIMIT_S
from rtd.sql.statement import StatementError

Evaluate = Callable[[exp.Expr], Awaitable[Sequence[Sequence[Any]]]]
"""Runs a rewritten query with the values of the statement's parameters, and gives its rows."""

_CALLS_MAX = 1000


async def _set_config(context: Context, name: str | None, value: str | None, is_local: bool | None) -> str:
    if name is None:
        raise StatementError("SET requires parameter name", "22004")
    return context.set_config(name, value, bool(is_local))


async def _cancel(context: Context, process_id: int | None) -> bool | None:
    return None if process_id is None else context.cancel_backend(process_id, False)


async def _terminate(context: Context, process_id: int | None) -> bool | None:
    return None if process_id is None else context.cancel_backend(process_id, True)


async def _sleep(_: Context, seconds: float | None) -> str | None:
    if seconds is None:
        return None
    if not seconds <= TIME_LIMIT_S:
        raise TooLargeError(f"pg_sleep takes at most {TIME_LIMIT_S:g} s")
    await anyio.sleep(max(seconds, 0))
    return ""


class Effect(NamedTuple):
    parameters: tuple[str, ...]
    result: str
    perform: Callable[..., Awaitable[Operand]]


EFFECTS = {
    "set_config": Effect(("text", "text", "boolean"), "text", _set_config),
    "pg_cancel_backend": Effect(("int",), "boolean", _cancel),
    "pg_terminate_backend": Effect(("int",), "boolean", _terminate),
    "pg_sleep": Effect(("double precision",), "text", _sleep),
}


async def settle(tree: exp.Expr, calls: list[exp.Expr], context: Context, evaluate: Evaluate | None) -> None:
    """Put its outcome in the place of each call, whose arguments have their types. Without `evaluate` none is made."""
    for call in calls:
        item = call.parent if isinstance(call.parent, exp.Alias) else call
        is_listed = isinstance(tree, exp.Select) and item.parent is tree and item.arg_key == "expressions"
        if not is_listed or any(tree.args.get(clause) for clause in ("group", "having", "distinct", "limit", "offset")):
            raise UnsupportedError(
                f"{call.name} can only be a column of a SELECT that does not group or limit its rows"
            )
    for call in calls:
        effect = EFFECTS[function_name(call)]
        outcomes: dict[Any, Operand] = {}
        for arguments in await _arguments(tree, call, evaluate) if evaluate else ():
            outcomes[arguments[0]] = await effect.perform(context, *arguments)
        call.replace(cast(_outcome(call, outcomes, is_performed=evaluate is not None), effect.result))


async def _arguments(tree: exp.Expr, call: exp.Expr, evaluate: Evaluate) -> Sequence[Sequence[Any]]:
    """Those of the call, for each row of the statement."""
    query = tree.copy()
    query.set("expressions", [again(argument) for argument in call.expressions])
    query.set("order", None)
    query.set("limit", exp.Limit(expression=node_of(_CALLS_MAX + 1)))
    rows = await evaluate(query)
    if len(rows) > _CALLS_MAX:
        raise TooLargeError(f"one statement can call {call.name} at most {_CALLS_MAX} times")
    return rows


def _outcome(call: exp.Expr, outcomes: dict[Any, Operand], *, is_performed: bool) -> exp.Expr:
    if not is_performed:
        return keeping(call.expressions, exp.Null())
    if len(set(outcomes.values())) <= 1:
        return node_of(next(iter(outcomes.values()), None))
    first = call.expressions[0]
    branches = [exp.If(this=equals(again(first), key), true=node_of(value)) for key, value in outcomes.items()]
    return exp.Case(ifs=branches)
