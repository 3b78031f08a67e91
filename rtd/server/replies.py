"""JSON replies, and the form that every failure takes outside Iceberg's catalog."""

import json
from collections.abc import Mapping

from pydantic import create_model
from starlette.responses import Response

from rtd.errors import InvalidInputError, RtdError

BROKEN = 499
"""The status under which a request is counted if its connection broke. The number is nginx's."""

_HEADERS_BY_STATUS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}
# A message may quote the request, which can be huge.
_MESSAGE_CHARACTERS_MAX = 4000

ErrorReply = create_model("ErrorReply", error=create_model("Error", code=str, message=str))


class HttpError(InvalidInputError):
    """A wrong request for which HTTP has a status of its own."""

    def __init__(self, status: int, code: str, message: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = dict(headers or {})


class HangUp(Exception):
    """Breaks the connection. Once the status has gone out, nothing else tells a client that its rows are not all."""


def json_reply(document: object, status: int = 200, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json.dumps(document).encode() + b"\n", status, headers, "application/json")


def error_reply(error: RtdError, message: str, **more: object) -> Response:
    body = {"error": {"code": error.code, "message": shortened(message)}, **more}
    return json_reply(body, error.status, headers_of(error))


def headers_of(error: RtdError) -> Mapping[str, str] | None:
    return error.headers if isinstance(error, HttpError) else _HEADERS_BY_STATUS.get(error.status)


def shortened(message: str) -> str:
    if len(message) <= _MESSAGE_CHARACTERS_MAX:
        return message
    return f"{message[: _MESSAGE_CHARACTERS_MAX // 2]} ... {message[-_MESSAGE_CHARACTERS_MAX // 2 :]}"
