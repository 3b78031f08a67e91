"""The ASGI application. It has no middleware stack, as a one-row write pays for every layer."""

import logging
import time

from starlette import types as asgi

from rtd.errors import InvalidInputError
from rtd.server import plan_routes, row_routes, source_routes, sql_routes, status_routes, stream_route, table_routes
from rtd.server.call import Call, Service
from rtd.server.replies import BROKEN, HangUp, error_reply
from rtd.server.routing import Route, find_route

log = logging.getLogger(__name__)

# Matched in order, so the busiest come first.
ROUTES: tuple[Route, ...] = (
    *row_routes.ROUTES,
    *stream_route.ROUTES,
    *sql_routes.ROUTES,
    *table_routes.ROUTES,
    *plan_routes.ROUTES,
    *source_routes.ROUTES,
    *status_routes.ROUTES,
)


class Application:
    def __init__(self, service: Service) -> None:
        self._service = service

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        service = self._service
        began = time.perf_counter()
        is_websocket = scope["type"] == "websocket"
        method = "GET" if is_websocket else scope["method"]
        path = scope["path"]
        name = "unknown"
        status = BROKEN
        call = None
        try:
            try:
                route, names = find_route(service.routes, method, scope["raw_path"])
                name = route.name
                headers = {key.decode("latin-1"): value.decode("latin-1") for key, value in scope["headers"]}
                service.access.check(headers, route.scope)
                query = route.parse_query(scope["query_string"])
                if route.is_websocket != is_websocket:
                    raise InvalidInputError(f"{path} {'is not' if is_websocket else 'must be opened as'} a WebSocket")
                call = Call(service, route, path, names, query, headers, receive, send)
                reply = await route.handler(call)
            except HangUp:
                raise
            except Exception as failure:
                error = service.explain(failure, f"{method} {path}")
                if call is not None and call.streaming:
                    log.warning("%s %s: broke off the reply: %s", method, path, failure)
                    raise HangUp from failure
                reply = error_reply(error, service.redact(str(error)))
            if reply is not None:
                await reply(scope, receive, send)
                status = reply.status_code
            else:
                status = 101 if is_websocket else 200
        except HangUp:
            if not is_websocket:  # The connection of a WebSocket is closed when its handler returns.
                raise
        finally:
            seconds = time.perf_counter() - began
            service.metrics.observe(name, status, seconds)
            log.debug("%s %s %d %.1f ms", method, path, status, seconds * 1000)
