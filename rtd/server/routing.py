"""How a route and its parameters are declared.

Starlette matches the paths, and pydantic checks the parameters. FastAPI would join the two for us, but it reads a
declared body before the token is checked or memory is reserved, and takes 0.2 ms over the parameters of one write.
"""

import inspect
import re
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache
from typing import Annotated, Any, Self, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, WrapValidator
from starlette.responses import Response

from rtd.access import Scope
from rtd.codecs.media import JSON
from rtd.errors import InvalidInputError

Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Response | None]])
Content = Mapping[str, Any]
"""The Python type of a body, for each media type that it may have."""


def _spelled_as(pattern: str, wanted: str) -> WrapValidator:
    """Left to itself, pydantic would also read "1.0" as an integer and "y" as true."""

    def validate(value: object, convert: Callable[[object], object]) -> object:
        if isinstance(value, str) and not re.fullmatch(pattern, value.lower()):
            raise ValueError(f"must be {wanted}")
        try:
            return convert(value)
        except ValidationError:
            raise ValueError(f"must be {wanted}") from None

    return WrapValidator(validate)


Count = Annotated[int, Field(ge=0, lt=2**63), _spelled_as("[0-9]{1,19}", "a whole number from 0 to 2^63 - 1")]
Switch = Annotated[bool, _spelled_as("true|false|1|0", "true or false")]
# A script whose variable is unset must not replace every row.
Condition = Annotated[str, _spelled_as(r"(?s)\s*\S.*", "a SQL condition (true stands for every row)")]
AsOf = Annotated[int | str, _spelled_as("(?s).+", "a snapshot's id, a tag or a time")]


class Parameters(BaseModel):
    """The parameters of a route, from its query or from a JSON body. An unknown one is refused.

    No error repeats the value of a field that has `repr=False`.
    """

    model_config = ConfigDict(extra="forbid", defer_build=True)

    @classmethod
    def parse(cls, given: Mapping[str, object], *, strict: bool = False) -> Self:
        """With `strict`, which suits JSON, a number or a boolean may not be written as text."""
        try:
            return cls.model_validate(given, strict=strict)
        except ValidationError as invalid:
            error = invalid.errors()[0]
        name = error["loc"][0]
        if error["type"] == "extra_forbidden":
            known = ", ".join(cls.documented_names().values()) or "none"
            raise InvalidInputError(f"there is no parameter {name!r}; this route takes {known}")
        if error["type"] == "missing":
            raise InvalidInputError(f"the parameter {name} is needed")
        demand = error["msg"].removeprefix("Value error, ").replace("Input should", "must")
        is_secret = any(key == name and not member.repr for key, member in cls.model_fields.items())
        raise InvalidInputError(f"the parameter {name} {demand}" + ("" if is_secret else f", not {error['input']!r}"))

    @classmethod
    @cache
    def documented_names(cls) -> dict[str, str]:
        """The documented name of each parameter, by its spelling with underscores."""
        documented = [field.alias or name for name, field in cls.model_fields.items()]
        return {name.replace("-", "_"): name for name in documented}


class Reach(Enum):
    """The tables on which a route's scope is needed."""

    TABLE = auto()
    """The one in the path. To a token that may not read it, it does not exist."""
    NEW_TABLE = auto()
    """The name in the path, whether or not a table has it."""
    ANY_TABLE = auto()
    """Any at all. The handler must leave out whatever `request.grant` does not allow."""
    ALL_TABLES = auto()


class Needs(Enum):
    """A route's rule of access, which is applied before its handler runs."""

    NOTHING = Scope.PUBLIC, Reach.ANY_TABLE
    READ_TABLE = Scope.READ, Reach.TABLE
    WRITE_TABLE = Scope.WRITE, Reach.TABLE
    ADMIN_TABLE = Scope.ADMIN, Reach.TABLE
    ADMIN_NEW_TABLE = Scope.ADMIN, Reach.NEW_TABLE
    READ_ANY = Scope.READ, Reach.ANY_TABLE
    READ_ALL = Scope.READ, Reach.ALL_TABLES
    ADMIN_ALL = Scope.ADMIN, Reach.ALL_TABLES

    def __init__(self, scope: Scope, reach: Reach) -> None:
        self.scope = scope
        self.reach = reach


@dataclass(frozen=True, eq=False)
class Route:
    """One method of one path. The fields from `takes` on only describe it, for /openapi.json and in errors."""

    method: str
    path: str
    needs: Needs
    handler: Callable[..., Awaitable[Response | None]]
    query: type[Parameters]
    is_websocket: bool
    takes: Content
    gives: Content
    reply_headers: Mapping[str, str]
    needs_body: bool
    may_accept: bool
    """Whether it replies 202 when it is asked not to wait for its job."""

    def __post_init__(self) -> None:
        names_table = "{table}" in self.path
        if self.needs.reach is not Reach.ALL_TABLES and names_table == (self.needs.reach is Reach.ANY_TABLE):
            raise ValueError(f"{self.needs} does not fit the path {self.path}")

    @property
    def name(self) -> str:
        """The label of the route's metrics, and its `operationId`. Users rely on both."""
        return self.handler.__name__

    def check_not_of_body(self, query: Mapping[str, object]) -> None:
        """Refuse a query's parameter that belongs in the JSON body, by saying where it goes."""
        body = self.takes.get(JSON)
        if query and isinstance(body, type) and issubclass(body, BaseModel):
            for name in query:
                if name in body.model_fields:
                    raise InvalidInputError(f"the parameter {name} belongs in the JSON body, and not in the URL")


class RouteList:
    """A decorator that declares routes, and lists them in `declared`.

    A handler takes the request, and also `query: SomeParameters` if it has any. It returns the reply, or None once it
    has streamed one. The first paragraph of its docstring is the route's public summary.
    """

    def __init__(self) -> None:
        self.declared: list[Route] = []

    def __call__(
        self,
        method: str,
        path: str,
        needs: Needs,
        *,
        takes: type[BaseModel] | Content | None = None,
        gives: type[BaseModel] | Content | None = None,
        reply_headers: Mapping[str, str] | None = None,
        is_websocket: bool = False,
        needs_body: bool = True,
        may_accept: bool = False,
    ) -> Callable[[Handler], Handler]:
        def declare(handler: Handler) -> Handler:
            query = inspect.get_annotations(handler).get("query", Parameters)
            described = _content(takes), _content(gives), reply_headers or {}, needs_body, may_accept
            self.declared.append(Route(method, path, needs, handler, query, is_websocket, *described))
            return handler

        return declare


def _content(body: type[BaseModel] | Content | None) -> Content:
    return {JSON: body} if isinstance(body, type) else body or {}
