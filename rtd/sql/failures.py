"""From DuckDB's errors to rtd's, each with the SQLSTATE that PostgreSQL gives for the same fault.

Errors that come through Arrow's C stream keep only their text, so the text is what decides.
"""

import re

from rtd.errors import RtdError, TooLargeError
from rtd.sql.statement import StatementError


class OutOfMemoryError(TooLargeError):
    """DuckDB has used up the memory or the disk that the query was given."""

    @property
    def is_of_disk(self) -> bool:
        return "max_temp_directory_size" in str(self)


_RAISED = re.compile(r"Invalid Input Error: ([0-9A-Z]{5}): (.*)", re.DOTALL)
_BROKEN = ("INTERNAL Error", "FATAL Error")

# The first pattern that matches at the start of the message wins.
_SQLSTATES = {
    r"(Parser|Syntax) Error": "42601",
    r"Catalog Error: [\w ]*(Function|Macro) with name": "42883",
    r"Catalog Error: Table with name": "42P01",
    r"Catalog Error": "42704",
    r"Not implemented Error: Unknown TimeZone": "22023",
    r"Not implemented Error": "0A000",
    r"Parameter Not (Resolved|Allowed) Error": "42P18",
    r"Binder Error: Ambiguous reference to table": "42P09",
    r"Binder Error: Ambiguous": "42702",
    r"Binder Error: Referenced table": "42P01",
    r"Binder Error: (Referenced column|Could not find key|.* does not have a column|Column .* (not found|not exist))": (
        "42703"
    ),
    r"Binder Error: .*(GROUP BY clause|cannot contain aggregates|aggregate function calls)": "42803",
    r"Binder Error: .*window function": "42P20",
    r"Binder Error: (No function matches|Could not choose a best|Cannot compare|Macro .* does not support)": "42883",
    r"Binder Error: (Cannot mix|Cannot deduce|Cannot create a list|Cannot concatenate)": "42804",
    r"Binder Error: \w+ term out of range": "42P10",
    r"Binder Error: LIMIT/OFFSET cannot be negative": "2201W",
    r"Binder Error: (Set operations can only|Subquery returns|VALUES lists)": "42601",
    r"(Binder|Mismatch Type|Invalid type) Error": "42000",
    r"[\w ]+ Error: Division by zero": "22012",
    r"Invalid Input Error: More than one row": "21000",
    r"Invalid Input Error: Could not parse string .* according to format": "22007",
    r"Invalid Input Error: Malformed JSON": "22P02",
    r"Conversion Error: Unimplemented type for cast": "42846",
    r"Conversion Error: (date|time|timestamp)( field value)? out of range": "22008",
    r"Conversion Error: (invalid (date|time|timestamp) field|Could not convert string .* to (INTERVAL|TIME))": "22007",
    r"Conversion Error: (Type .* out of range|Could not cast value|Casting value .* out of range)": "22003",
    r"Conversion Error: Could not convert string ['\"] *[-+]?[0-9]+ *['\"] to (U?INT|DECIMAL)": "22003",
    r"Conversion Error": "22P02",
    r"Out of Range Error: cannot take logarithm": "2201E",
    r"Out of Range Error: cannot take square root": "2201F",
    r"(Out of Range|Decimal) Error": "22003",
    r"Invalid Input Error": "22023",
}


def has_broken_duckdb(error: Exception) -> bool:
    """Whether DuckDB refuses all further work after this error."""
    return str(error).startswith(_BROKEN)


def translate(error: Exception) -> RtdError:
    message = str(error).partition("\n\nLINE ")[0].strip()
    if message.startswith("Out of Memory Error"):
        return OutOfMemoryError(message)
    if raised := _RAISED.match(message):
        return StatementError(raised[2], raised[1])
    if has_broken_duckdb(error):  # The rest is a stack trace.
        return StatementError(f"DuckDB failed on this query: {message.splitlines()[0]}", "XX000")
    states = (state for pattern, state in _SQLSTATES.items() if re.match(pattern, message, re.IGNORECASE))
    return StatementError(message, next(states, "22000"))
