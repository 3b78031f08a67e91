"""The write route, when its body is Debezium's events."""

from rtd.codecs import decoding
from rtd.codecs.media import DEBEZIUM
from rtd.engine import Table, WriteResult
from rtd.errors import InvalidInputError
from rtd.server.bodies import Body
from rtd.server.call import Call
from rtd.server.routing import Parameter
from rtd.sources import debezium
from rtd.sources.debezium.writing import write_events

_EVENTS_ONLY = debezium.QUERY_NAMES - decoding.QUERY_NAMES
_ROWS_ONLY = (decoding.QUERY_NAMES - debezium.QUERY_NAMES) | {"op"}

# `EventOptions` checks their values.
EVENT_OPTIONS = tuple(
    Parameter(name, str, f"How to read Debezium's events, as `rtd write --{name}`.") for name in sorted(_EVENTS_ONLY)
)


def has_events(call: Call) -> bool:
    """Also refuses the parameters that this kind of body would ignore."""
    is_events = call.headers.get("content-type", "").partition(";")[0].strip().lower() == DEBEZIUM
    if misplaced := (_ROWS_ONLY if is_events else _EVENTS_ONLY).intersection(call.query):
        fault = "does not apply to" if is_events else "needs"
        raise InvalidInputError(f"the parameter {min(misplaced)} {fault} Content-Type {DEBEZIUM}")
    return is_events


async def write_body_of_events(call: Call, table: Table) -> WriteResult:
    query = call.query
    encoding = call.headers.get("content-encoding")
    options = debezium.EventOptions.from_query(query)
    async with Body(call) as body:
        events = await body.decode(
            lambda data, limit: debezium.decode_body(data, table.schema, options, limit_bytes=limit, encoding=encoding)
        )
        engine = call.service.engine
        return await write_events(engine, table, events, producer=query.get("producer"), sequence=query.get("sequence"))
