"""The OpenAPI description, made from the routes' own declarations."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from rtd.codecs.media import JSON
from rtd.server import shapes
from rtd.server.access import Scope
from rtd.server.routing import JsonSchema, Parameter, Route

_KINDS: Mapping[type, JsonSchema] = {
    str: shapes.TEXT,
    bool: shapes.BOOLEAN,
    int: {**shapes.INTEGER, "minimum": 0},
    list: shapes.list_of(shapes.TEXT),
}
_PATH_NAMES = {
    "table": "`database.name`, or a bare name in the database `default`.",
    "producer": "A producer's name.",
    "source": "A source's name.",
    "plan": "A plan's id.",
    "run": "A number from 0 to 2^32 - 1 that names one run of the plan.",
}


def shape_of(parameter: Parameter) -> JsonSchema:
    return {**shapes.TEXT, "enum": parameter.kind} if isinstance(parameter.kind, tuple) else _KINDS[parameter.kind]


def describe_routes(routes: Sequence[Route], version: str) -> dict[str, Any]:
    paths: dict[str, dict[str, Any]] = {}
    for route in sorted(routes, key=lambda route: route.path):
        paths.setdefault(route.path, {})[route.method.lower()] = _operation(route)
    return {
        "openapi": "3.1.0",
        "info": {"title": "rtd", "summary": "Real-time Apache Paimon tables", "version": version},
        "paths": paths,
        "components": {
            "securitySchemes": {
                "token": {"type": "http", "scheme": "bearer", "description": "Needed if the daemon has a tokens file."}
            },
            "responses": {"error": {"description": "A failure", "content": _content({JSON: shapes.ERROR})}},
        },
    }


def _operation(route: Route) -> dict[str, Any]:
    in_path = [
        {"name": name, "in": "path", "required": True, "description": _PATH_NAMES.get(name, ""), "schema": shapes.TEXT}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    in_query = [
        {"name": parameter.name, "in": "query", "description": parameter.description, "schema": shape_of(parameter)}
        for parameter in route.parameters
    ]
    headers = {name: {"description": text, "schema": shapes.INTEGER} for name, text in route.reply_headers.items()}
    if route.is_websocket:
        success: dict[str, Any] = {"101": {"description": "The connection is now a WebSocket"}}
    else:
        success = {"200": {"description": "Success", "headers": headers, "content": _content(route.gives)}}
    operation = {
        "operationId": route.name,
        "summary": route.summary,
        "security": [] if route.scope is Scope.PUBLIC else [{"token": [route.scope.name.lower()]}],
        "parameters": in_path + in_query,
        "responses": success | {"default": {"$ref": "#/components/responses/error"}},
    }
    return operation | ({"requestBody": {"required": True, "content": _content(route.takes)}} if route.takes else {})


def _content(by_media_type: Mapping[str, JsonSchema]) -> dict[str, Any]:
    return {media_type: {"schema": shape} for media_type, shape in by_media_type.items()}
