"""The route that runs SQL."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from pydantic import Field, create_model
from starlette.responses import Response

from rtd.codecs.media import JSON
from rtd.codecs.parameters import decode_parameters, exact_number
from rtd.errors import InvalidInputError, RtdError
from rtd.server.bodies import read_document
from rtd.server.listener import STOP_GRACE_S
from rtd.server.replies import json_reply
from rtd.server.request import Request
from rtd.server.routes.rows import ROWS_OUT, ReplyQuery
from rtd.server.routing import Needs, Parameters, RouteList
from rtd.server.row_replies import RowStream, negotiate
from rtd.sql import Caller, Result, Statement

route = RouteList()
Executed = create_model("Executed", command=str, rows=int | None, notice=(str | None, None))

# A write may finish during a stop. It is given up while there is still time to tell its client so.
_WRITE_GRACE_S = STOP_GRACE_S / 2


class Sql(Parameters):
    query: str = Field(description="One statement in DuckDB's dialect.")
    parameters: list[Any] | dict[str, Any] = Field(
        default_factory=list,
        description="The values of `?` and `$1` in a list, or those of `$name` in an object.",
        examples=[[42, "paid", {"type": "date", "value": "2024-01-31"}]],
    )
    write: bool = Field(False, description="Allow a statement that writes. The token must allow it too.")


@route(
    "POST",
    "/v1/sql",
    Needs.READ_ANY,
    takes=Sql,
    gives=ROWS_OUT | {JSON: list[dict[str, Any]] | Executed},
    reply_headers={"rtd-rows": "With RETURNING, the number of rows that the statement has written."},
)
async def sql(request: Request, query: ReplyQuery) -> Response | None:
    """Run one statement over fresh tables. It is read-only, unless the body says `write`."""
    service = request.service
    media_type = negotiate(request.headers.get("accept"))
    statement, may_write = await _read_statement(request)
    caller = Caller(request.grant, may_write)
    with service.refusing_at_stop("the statement", _WRITE_GRACE_S) if may_write else service.until_stop():
        async with service.sql.run(statement, caller) as result:
            if result.rows is None:
                notice = {"notice": result.notice} if result.notice else {}
                return json_reply({"command": result.command, "rows": result.count, **notice})
            with _never_refused_once_written(result):
                headers = {"rtd-rows": result.count}
                schema = result.rows.schema
                stream = RowStream(request, media_type, schema, headers, escape_formulas=query.escape_formulas)
                async for batch in result.rows:
                    await stream.write(batch)
        with _never_refused_once_written(result):
            await stream.finish()
    return None


async def _read_statement(request: Request) -> tuple[Statement, bool]:
    document = await read_document(request, parse_float=exact_number)
    if not isinstance(document.get("query"), str):
        raise InvalidInputError('the body must be like {"query": "select count(*) from orders"}')
    given = document.pop("parameters", None)
    asked = Sql.parse({name: value for name, value in document.items() if value is not None}, strict=True)
    if given is None:
        return Statement(asked.query), asked.write
    size = int(request.headers.get("content-length", 0)) or None
    parameters = await request.service.engine.runtime.compute(partial(decode_parameters, given), size)
    return Statement(asked.query, parameters), asked.write


@contextmanager
def _never_refused_once_written(result: Result) -> Iterator[None]:
    """A failure to send the rows of RETURNING must not become a 4xx, since that would say that nothing was kept."""
    try:
        yield
    except RtdError as error:
        if result.count is None:
            raise
        raise RtdError(f"the {result.command} has taken effect, but its rows cannot be sent: {error}") from error
