"""The errors that many kinds of statement have in common."""

from rtd.errors import UnsupportedError
from rtd.sql.statement import StatementError


class RefusedError(StatementError, UnsupportedError):
    """The statement asks for something that rtd would not enforce or keep."""

    def __init__(self, what: str, remedy: str = "") -> None:
        super().__init__(f"rtd does not support {what}" + (f"; {remedy}" if remedy else ""), "0A000")


def syntax_error(problem: str) -> StatementError:
    return StatementError(f"the statement is not valid SQL: {problem}", "42601")
