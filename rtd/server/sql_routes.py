"""The route that runs SQL."""

from rtd.codecs.media import JSON
from rtd.errors import InvalidInputError
from rtd.server.access import Scope
from rtd.server.bodies import read_document
from rtd.server.call import Call
from rtd.server.routing import Route
from rtd.server.shapes import ANYTHING, TEXT, list_of, record
from rtd.server.streaming import ESCAPE_FORMULAS, ROW_TYPES, RowStream, negotiate
from rtd.sql import run_query


async def sql(call: Call) -> None:
    media_type = negotiate(call.headers.get("accept"))
    document = await read_document(call)
    query = document.get("query")
    if len(document) != 1 or not isinstance(query, str):
        raise InvalidInputError('the body must be like {"query": "select count(*) from orders"}')
    with call.service.until_stop():
        async with run_query(call.service.engine, query) as rows:
            stream = RowStream(call, media_type, rows.schema, {})
            async for batch in rows:
                await stream.write(batch)
        await stream.finish()


ROUTES = (
    Route(
        "POST",
        "/v1/sql",
        Scope.READ,
        sql,
        "Run one SELECT over fresh tables",
        (ESCAPE_FORMULAS,),
        takes={JSON: record(query=TEXT)},
        gives=dict.fromkeys(ROW_TYPES, ANYTHING) | {JSON: list_of({"type": "object"})},
    ),
)
