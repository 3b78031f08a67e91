"""Choosing among the forms of a function or an operator by the types of its arguments, much as PostgreSQL does.

A signature reads like `substr substring(text, int4) text`. Besides types, its arguments may be `any`, `array`, and
`element`, which is unified with the array's elements. A last one that ends in `...` repeats, and one that ends in `!`
must be a literal or a parameter. The result may be `same` as the first argument, a `list` of it, or its `element`.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from rtd.pgwire import types
from rtd.pgwire.dialect.casts import BY_NAME, convert, element_of, is_implicit, list_of, settled, unify
from rtd.pgwire.dialect.constants import null
from rtd.pgwire.dialect.typed import FLOATS, INTEGERS, MOMENTS, OPAQUE, UNKNOWN, Value, array_of, fill, unsupported
from rtd.pgwire.types import PgType
from rtd.sql.statement import StatementError

T = TypeVar("T")

Rule = str | Callable[..., str | Value]
"""A template for `fill`, or a function of the arguments that gives a template or the finished value."""

_SIGNATURE = re.compile(r"(.+?)\((.*)\) ?(\w*)")
_PREFERRED = (types.TEXT, types.FLOAT8, types.TIMESTAMPTZ)
# DuckDB often gives a wider type of these than PostgreSQL does.
_CAST_RESULTS = (*INTEGERS, *FLOATS, *MOMENTS)


@dataclass(frozen=True)
class Form(Generic[T]):
    parameters: Sequence[str]
    result: str
    rule: T

    def parameters_for(self, count: int) -> list[str] | None:
        """One for each of so many arguments, if it takes that many."""
        names = [name.removesuffix("...") for name in self.parameters]
        if self.parameters and self.parameters[-1].endswith("...") and count >= len(names) - 1:
            return [*names[:-1], *[names[-1]] * (count - len(names) + 1)]
        return names if len(names) == count else None

    def value(self, sql: str, arguments: Sequence[Value]) -> Value:
        if self.result == "same":
            return arguments[0].as_sql(sql)
        if self.result in ("list", "element"):
            return (list_of if self.result == "list" else element_of)(arguments[0], sql)
        kind = BY_NAME.get(self.result, OPAQUE)
        return Value(f"CAST({sql} AS {kind.duckdb})" if kind in _CAST_RESULTS else sql, kind)


class Overloads(Generic[T]):
    """Rules by their signatures. Among forms that fit equally well, the first wins."""

    def __init__(self, rules: Mapping[str, T]) -> None:
        self._forms: dict[str, list[Form[T]]] = {}
        for signature, rule in rules.items():
            match = _SIGNATURE.fullmatch(signature)
            assert match, signature
            form = Form(match[2].split(", ") if match[2] else [], match[3], rule)
            for name in match[1].split():
                self._forms.setdefault(name, []).append(form)

    def __contains__(self, name: str) -> bool:
        return name in self._forms

    def choose(self, name: str, arguments: Sequence[Value]) -> tuple[Form[T], list[Value]]:
        """The form that fits best, and the arguments in the types that it takes."""
        known = {value.type for value in arguments} if not name.isidentifier() else set()
        fitting = []
        for form in self._forms.get(name, ()):
            if (parameters := form.parameters_for(len(arguments))) is not None:
                pairs = zip(arguments, parameters, strict=True)
                costs = [_cost(value.type, parameter.rstrip("!"), known) for value, parameter in pairs]
                if None not in costs:
                    fitting.append((sum(filter(None, costs)), form, parameters))
        if not fitting:
            raise undefined(name, arguments)
        _, form, parameters = min(fitting, key=lambda fit: fit[0])
        return form, _converted(name, arguments, parameters)


def apply(rules: Overloads[Rule], name: str, given: Sequence[Value]) -> Value:
    form, arguments = rules.choose(name, given)
    for value, parameter in zip(arguments, form.parameters, strict=False):
        if parameter.endswith("!") and value.constant and value.constant() is None:
            return null(BY_NAME.get(form.result, arguments[-1].type))
    outcome = form.rule if isinstance(form.rule, str) else form.rule(*arguments)
    if isinstance(outcome, Value):
        return outcome
    return form.value(fill(outcome, *(value.sql for value in arguments)), arguments)


def undefined(name: str, arguments: Sequence[Value]) -> StatementError:
    kinds = [value.type.sql_name for value in arguments]
    if name.isidentifier():
        return StatementError(f"function {name}({', '.join(kinds)}) does not exist", "42883")
    return StatementError(f"operator does not exist: {' '.join([*kinds[:-1], name, kinds[-1]])}", "42883")


def _cost(given: PgType, parameter: str, known: set[PgType]) -> int | None:
    """An operator reads an untyped operand like its other one if it can. The types of both are in `known`."""
    if parameter in ("any", "element"):
        return 0 if given is OPAQUE else 30
    if parameter == "array":
        return 0 if given.element else {UNKNOWN: 25, OPAQUE: 10}.get(given)
    wanted = BY_NAME[parameter]
    if given is wanted or (given is UNKNOWN and wanted in known):
        return 0
    if given is UNKNOWN:
        return 1 if wanted is types.TEXT else 2 if wanted in _PREFERRED else 3
    if not is_implicit(given, wanted):
        return None
    return 10 if wanted in _PREFERRED or (given in INTEGERS and wanted is types.INT4) else 11


def _converted(name: str, arguments: Sequence[Value], parameters: Sequence[str]) -> list[Value]:
    related = [
        element_of(value, "") if parameter == "array" else value
        for value, parameter in zip(arguments, parameters, strict=True)
        if parameter in ("array", "element") and value.type is not UNKNOWN
    ]
    element = unify(related, name)[0].type if related else types.TEXT
    polymorphic = {"array": array_of(element), "element": element}
    converted = []
    for value, parameter in zip(arguments, parameters, strict=True):
        if parameter == "any" or (value.type in types.VECTORS and parameter == "array"):
            converted.append(settled(value))
        else:
            converted.append(convert(value, polymorphic.get(parameter) or BY_NAME[parameter.rstrip("!")]))
        if parameter.endswith("!") and not converted[-1].constant:
            raise unsupported(f"{name} with anything but a literal or a parameter as argument {len(converted)}")
    return converted
