"""How a route is declared. The dispatcher, the access check and the OpenAPI description all read the declaration."""

import re
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any
from urllib.parse import unquote_to_bytes

from starlette.responses import Response
from starlette.routing import compile_path

from rtd.errors import InvalidInputError, NotFoundError
from rtd.server.access import Scope
from rtd.server.replies import HttpError

if TYPE_CHECKING:
    from rtd.server.call import Call

JsonSchema = Mapping[str, Any]
Handler = Callable[["Call"], Awaitable[Response | None]]
"""Returns the reply, or None if it has streamed one."""

_TRUTHS = {"true": True, "false": False, "1": True, "0": False}


@dataclass(frozen=True)
class Parameter:
    """A query parameter. `kind` is `str`, `int` (0 or more), `bool`, `list` (text that may repeat), or its words."""

    name: str
    kind: type | tuple[str, ...]
    description: str

    def parse(self, text: str) -> object:
        if self.kind is int:
            return self.check(int(text) if text.isascii() and text.isdigit() and len(text) < 20 else text)
        if self.kind is bool:
            return self.check(_TRUTHS.get(text.lower(), text))
        return self.check(text)

    def check(self, value: object) -> object:
        if isinstance(self.kind, tuple):
            fits = value in self.kind
            wanted = " or ".join(self.kind)
        elif self.kind is int:
            fits = type(value) is int and 0 <= value < 2**63
            wanted = "a whole number from 0 to 2^63 - 1"
        else:
            fits = isinstance(value, self.kind)
            wanted = "true or false" if self.kind is bool else "text"
        if not fits:
            raise InvalidInputError(f"the parameter {self.name} must be {wanted}, not {value!r}")
        return value


@dataclass(frozen=True, eq=False)
class Route:
    method: str
    path: str
    scope: Scope
    handler: Handler
    summary: str
    parameters: Sequence[Parameter] = ()
    takes: Mapping[str, JsonSchema] = field(default_factory=dict)  # By media type, as is `gives`.
    gives: Mapping[str, JsonSchema] = field(default_factory=dict)
    reply_headers: Mapping[str, str] = field(default_factory=dict)
    is_websocket: bool = False

    @cached_property
    def name(self) -> str:
        return self.handler.__name__

    @cached_property
    def pattern(self) -> re.Pattern[str]:
        return compile_path(self.path)[0]

    @cached_property
    def _parameters_by_name(self) -> Mapping[str, Parameter]:
        return {parameter.name: parameter for parameter in self.parameters}

    def parse_query(self, query: bytes) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for pair in filter(None, query.replace(b"+", b" ").split(b"&")):
            raw_name, _, raw_value = pair.partition(b"=")
            parameter = find_parameter(self._parameters_by_name, _unquote(raw_name))
            name = parameter.name
            text = _unquote(raw_value)
            if parameter.kind is list:
                values.setdefault(name, []).append(text)
            elif name in values:
                raise InvalidInputError(f"the parameter {name} is given twice")
            else:
                values[name] = parameter.parse(text)
        return values


def find_parameter(parameters: Mapping[str, Parameter], name: str) -> Parameter:
    """`_` and `-` are alike in a name."""
    found = parameters.get(name) or parameters.get(name.replace("_", "-")) or parameters.get(name.replace("-", "_"))
    if found is None:
        raise InvalidInputError(f"there is no parameter {name!r}; this route takes {', '.join(parameters) or 'none'}")
    return found


def find_route(routes: Sequence[Route], method: str, raw_path: bytes) -> tuple[Route, dict[str, str]]:
    """The route, and the names in its path. They are unquoted after matching, so that `%2F` stays part of a name."""
    path = raw_path.decode("latin-1")
    for route in routes:
        # Some probes ask with HEAD. Elsewhere it would do a scan's work for nothing.
        fits = route.method == method or (method == "HEAD" and route.method == "GET" and route.scope is Scope.PUBLIC)
        if fits and (match := route.pattern.match(path)):
            return route, {key: _unquote(text.encode("latin-1")) for key, text in match.groupdict().items()}
    if allowed := ", ".join(sorted(route.method for route in routes if route.pattern.match(path))):
        raise HttpError(405, "method_not_allowed", f"{path} takes {allowed}, not {method}", {"allow": allowed})
    raise NotFoundError(f"there is no route {path}; /openapi.json lists them")


def _unquote(quoted: bytes) -> str:
    try:
        return (unquote_to_bytes(quoted) if b"%" in quoted else quoted).decode()
    except UnicodeDecodeError:
        raise InvalidInputError(f"{quoted.decode('latin-1')!r} in the URL is not percent-encoded UTF-8") from None
