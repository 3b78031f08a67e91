"""What a client is told of an error, and the SQLSTATE of each."""

import logging
from typing import NamedTuple

from rtd.access import EVERYTHING, Grant
from rtd.errors import (
    ConflictError,
    CorruptionError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    OverloadedError,
    RtdError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
    UnsupportedError,
)
from rtd.sql.names import NoTableError
from rtd.tasks import drop_tracebacks

log = logging.getLogger(__name__)

CANCELED = "57014"
OUTCOME_UNKNOWN = "40003"
PROTOCOL_VIOLATION = "08P01"
SYNTAX_ERROR = "42601"

_SQLSTATES: dict[type, str] = {
    NoTableError: "42P01",
    NotFoundError: "42704",
    UnsupportedError: "0A000",
    TooLargeError: "54000",
    InvalidInputError: "22000",
    UnauthenticatedError: "28000",
    ForbiddenError: "42501",
    ConflictError: "55000",
    OverloadedError: "53000",
    UnavailableError: "58000",
    CorruptionError: "XX001",
    RtdError: "XX000",
}


class FatalError(RtdError):
    """Ends the session. The client is told why, if it still listens."""

    status = 400

    def __init__(self, message: str, sqlstate: str) -> None:
        super().__init__(message)
        self.sqlstate = sqlstate


class Report(NamedTuple):
    """The fields of an error or a notice."""

    sqlstate: str
    message: str
    detail: str | None = None


def explain(error: Exception, grant: Grant = EVERYTHING) -> Report:
    """An error that is no fault of the client's is also logged."""
    if isinstance(error, RtdError):
        by_type = next(_SQLSTATES[kind] for kind in type(error).__mro__ if kind in _SQLSTATES)
        report = Report(getattr(error, "sqlstate", None) or by_type, grant.message_of(error))
        if error.status == 500:
            log.error("a statement failed: %s", error)
    else:
        report = Report("XX000", f"an unexpected {type(error).__name__}; the daemon's log has the details")
        log.error("a statement failed", exc_info=error)
    drop_tracebacks(error)
    return report


def kept_nothing(error: BaseException) -> bool:
    """Whether a write that ended with this error is known to have had no effect."""
    return isinstance(error, RtdError) and error.status < 500
