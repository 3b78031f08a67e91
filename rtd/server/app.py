"""The ASGI application: Starlette finds a request's path, and `_Resource` answers it."""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from urllib.parse import parse_qsl, quote, unquote

from starlette import routing
from starlette import types as asgi
from starlette.responses import Response

from rtd.errors import InvalidInputError, NotFoundError, RtdError
from rtd.server.iceberg_errors import ICEBERG_ROOT, IcebergError, error_reply_at, is_iceberg_path
from rtd.server.replies import BROKEN, HangUp, HttpError
from rtd.server.request import Request, Service
from rtd.server.routing import Needs, Parameters, Reach, Route

log = logging.getLogger(__name__)


def make_application(service: Service) -> asgi.ASGIApp:
    routes_by_path = defaultdict(list)
    for route in service.routes:
        routes_by_path[route.path].append(route)
    resources = {path: _Resource(service, routes) for path, routes in routes_by_path.items()}
    router = routing.Router(
        [kind(path, resources[path]) for kind in (routing.Route, routing.WebSocketRoute) for path in resources],
        redirect_slashes=False,
        default=_Resource(service, []),
    )

    async def application(scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        # Paths are matched before they are decoded, so that a %2F stays a part of its name.
        scope["path"] = scope["raw_path"].decode("latin-1")
        await router(scope, receive, send)

    return application


class _Resource:
    """The routes of one path. It checks each request, runs its handler, words any failure, and counts the outcome."""

    def __init__(self, service: Service, routes: Sequence[Route]) -> None:
        self._service = service
        self._routes = {route.method: route for route in routes}

    async def __call__(self, scope: asgi.Scope, receive: asgi.Receive, send: asgi.Send) -> None:
        began = time.perf_counter()
        request = Request(self._service, scope, receive, send)
        is_websocket = scope["type"] == "websocket"
        method = scope.get("method", "GET")
        name = "unknown"
        status = BROKEN
        try:
            try:
                route = self._route_for(method, request.path)
                name = route.name
                reply = await _handle(route, request, is_websocket)
            except HangUp:
                raise
            except Exception as failure:
                reply = self._reply_to_failure(failure, method, request)
            if reply is None:
                status = 101 if is_websocket else 200
            else:
                await reply(scope, receive, send)
                status = reply.status_code
        except HangUp:
            if not is_websocket:  # The connection of a WebSocket is closed when its handler returns.
                raise
        finally:
            self._service.metrics.observe(name, status, time.perf_counter() - began, f"{method} {request.path}")

    def _route_for(self, method: str, path: str) -> Route:
        if not self._routes:
            raise _no_route(path)
        if method in self._routes:
            return self._routes[method]
        # Some probes ask with HEAD. On other routes than theirs, it would do a scan's work for nothing.
        if method == "HEAD" and "GET" in self._routes and self._routes["GET"].needs is Needs.NOTHING:
            return self._routes["GET"]
        allowed = ", ".join(sorted(self._routes))
        raise HttpError(405, "method_not_allowed", f"{path} takes {allowed}, not {method}", {"allow": allowed})

    def _reply_to_failure(self, failure: Exception, method: str, request: Request) -> Response:
        error = self._service.explain(failure, f"{method} {request.path}")
        if request.has_begun_reply:
            log.warning("%s %s: broke off the reply: %s", method, request.path, failure)
            raise HangUp from failure
        return error_reply_at(request.path, error, request.message_of(error))


def _no_route(path: str) -> RtdError:
    fault = f"there is no route {path}"
    if is_iceberg_path(path):
        return IcebergError(404, "NotFoundException", f"{fault}; the catalog's URI ends with {ICEBERG_ROOT}")
    if path == "/v1/config":  # An Iceberg client asks this first.
        return NotFoundError(f"{fault}; for Iceberg's catalog, add {ICEBERG_ROOT} to the URI")
    return NotFoundError(f"{fault}; /openapi.json lists them")


async def _handle(route: Route, request: Request, is_websocket: bool) -> Response | None:
    request.grant = request.service.access.admit(request.headers, route.needs.scope)
    if route.needs.reach is Reach.ALL_TABLES:
        request.grant.check_everywhere(route.needs.scope)
    # Starlette's own decoding would replace bad bytes, and so change a name or a filter in silence.
    try:
        request.names = {key: unquote(text, errors="strict") for key, text in request.path_params.items()}
        pairs = parse_qsl(request.scope["query_string"].decode(), keep_blank_values=True, errors="strict")
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{quote(error.object)!r} in the URL is not percent-encoded UTF-8") from None
    request.parameters = _by_documented_name(pairs, route.query)
    route.check_not_of_body(request.parameters)
    query = route.query.parse(request.parameters)
    if route.is_websocket != is_websocket:
        raise InvalidInputError(f"{request.path} {'is not' if is_websocket else 'must be opened as'} a WebSocket")
    # A WebSocket opens whether or not its table exists, and so only each of its messages can be checked.
    if route.needs.reach in (Reach.TABLE, Reach.NEW_TABLE) and not is_websocket:
        request.check_table(route.needs.scope, is_new=route.needs.reach is Reach.NEW_TABLE)
    if route.query is Parameters:
        return await route.handler(request)
    return await route.handler(request, query)


def _by_documented_name(pairs: list[tuple[str, str]], model: type[Parameters]) -> dict[str, str | list[str]]:
    """In a name, `_` and `-` are alike. Only `null` may be given more than once."""
    texts_by_name = defaultdict(list)
    for name, text in pairs:
        texts_by_name[model.documented_names().get(name.replace("-", "_"), name)].append(text)
    for name, texts in texts_by_name.items():
        if len(texts) > 1 and name != "null":
            raise InvalidInputError(f"the parameter {name} is given twice")
    return {name: texts if name == "null" else texts[0] for name, texts in texts_by_name.items()}
