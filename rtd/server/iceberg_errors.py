"""The form that failures take under /iceberg, where Iceberg's clients choose an exception by status and `type`."""

from starlette.responses import Response

from rtd.errors import RtdError
from rtd.server.replies import HttpError, error_reply, headers_of, json_reply, shortened

ICEBERG_ROOT = "/iceberg"

# A 404 that names no type of its own comes from the engine or the rules of access, and both speak of tables.
_TYPES = {
    401: "NotAuthorizedException",
    403: "ForbiddenException",
    404: "NoSuchTableException",
    405: "UnsupportedOperationException",
    429: "SlowDownException",
    500: "InternalServerError",
    503: "ServiceUnavailableException",
}


class IcebergError(HttpError):
    """A failure whose `code` is Iceberg's `type`."""


def is_iceberg_path(path: str) -> bool:
    return f"{path}/".startswith(f"{ICEBERG_ROOT}/")


def error_reply_at(path: str, error: RtdError, message: str) -> Response:
    """The reply to a failure, in the form that the clients of this path expect."""
    if not is_iceberg_path(path):
        return error_reply(error, message)
    kind = error.code if isinstance(error, IcebergError) else _TYPES.get(error.status, "BadRequestException")
    status = 503 if error.status == 429 else error.status  # The protocol has no 429.
    body = {"error": {"message": shortened(message), "type": kind, "code": status}}
    return json_reply(body, status, headers_of(error))
