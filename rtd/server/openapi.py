"""The OpenAPI description: the routes' declarations, with the JSON Schemas that pydantic makes of their types."""

import inspect
import re
from functools import cache
from typing import Any

from pydantic import TypeAdapter

from rtd.access import Scope
from rtd.codecs.media import JSON
from rtd.server.iceberg_errors import is_iceberg_path
from rtd.server.replies import ErrorReply
from rtd.server.routing import Content, Route

_PATH_NAMES = {
    "table": "`database.name`, or a bare name in the database `default`.",
    "producer": "A producer's name.",
    "job": "A job's id.",
    "tag": "A tag's name.",
    "source": "A source's name.",
    "plan": "A plan's id.",
    "run": "A number from 0 to 2^32 - 1 that names one run of the plan.",
}
_MORE = "Under /iceberg there is also a read-only Iceberg REST catalog, which Iceberg's own OpenAPI file describes."
_TOKEN = {"type": "http", "scheme": "bearer", "description": "Needed if the daemon has a tokens file."}


@cache
def describe_routes(routes: tuple[Route, ...], version: str) -> dict[str, Any]:
    models: dict[str, Any] = {}
    paths: dict[str, dict[str, Any]] = {}
    for route in sorted(routes, key=lambda route: route.path):
        if not is_iceberg_path(route.path):
            paths.setdefault(route.path, {})[route.method.lower()] = _operation(route, models)
    error = {"description": "A failure", "content": _content({JSON: ErrorReply}, models)}
    return {
        "openapi": "3.1.0",
        "info": {"title": "rtd", "summary": "Real-time Apache Paimon tables", "description": _MORE, "version": version},
        "paths": paths,
        "components": {"securitySchemes": {"token": _TOKEN}, "responses": {"error": error}, "schemas": models},
    }


def _operation(route: Route, models: dict[str, Any]) -> dict[str, Any]:
    in_path = [
        {"name": name, "in": "path", "required": True, "description": _PATH_NAMES[name], "schema": {"type": "string"}}
        for name in re.findall(r"{(\w+)}", route.path)
    ]
    in_query = [
        {"name": name, "in": "query", "description": schema.pop("description"), "schema": schema}
        for name, schema in _schema(route.query, models)["properties"].items()
    ]
    headers = {name: {"description": text, "schema": {"type": "integer"}} for name, text in route.reply_headers.items()}
    if route.is_websocket:
        success: dict[str, Any] = {"101": {"description": "The connection is now a WebSocket"}}
    else:
        success = {"200": {"description": "Success", "headers": headers, "content": _content(route.gives, models)}}
    if route.may_accept:
        success["202"] = {"description": "The job has begun", "content": _content(route.gives, models)}
    operation = {
        "operationId": route.name,
        "summary": (inspect.getdoc(route.handler) or "").partition("\n\n")[0],
        "security": [] if route.needs.scope is Scope.PUBLIC else [{"token": [route.needs.scope.name.lower()]}],
        "parameters": in_path + in_query,
        "responses": success | {"default": {"$ref": "#/components/responses/error"}},
    }
    if route.takes:
        operation["requestBody"] = {"required": route.needs_body, "content": _content(route.takes, models)}
    return operation


def _content(content: Content, models: dict[str, Any]) -> dict[str, Any]:
    return {media_type: {"schema": _schema(body, models)} for media_type, body in content.items()}


def _schema(python_type: Any, models: dict[str, Any]) -> dict[str, Any]:
    """Return the type's schema, and add the models to which it refers to `models`."""
    schema = TypeAdapter(python_type).json_schema(ref_template="#/components/schemas/{model}")
    models.update(schema.pop("$defs", {}))
    return schema
