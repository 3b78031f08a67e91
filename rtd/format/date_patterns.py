"""Reading a time out of text by a pattern of Java's `DateTimeFormatter`, such as `yyyyMMdd`.

`strptime` cannot stand in, because it takes fields of any width: it would read `2024111` as a date, which Java refuses.
"""

import itertools
import re
from dataclasses import dataclass
from datetime import datetime, timedelta

from rtd.errors import InvalidInputError

_MONTHS = ("Jan", "Feb", "Mar", "Apr", "May", "Jun", "Jul", "Aug", "Sep", "Oct", "Nov", "Dec")
_TOKEN = re.compile(r"'(?:[^']|'')*'|([A-Za-z])\1*|.", re.DOTALL)
_ANY_WIDTH = "[0-9]++"
_UNPADDED = frozenset("yuMdDHms")
_TWO_DIGITS = "[0-9]{2}"

# For each run of letters, the part of the time that it stands for, and the text that it takes.
_FIELDS = {
    **dict.fromkeys(("y", "u", "yyyy", "uuuu"), ("year", "[0-9]{4}")),
    **dict.fromkeys(("yy", "uu"), ("short_year", _TWO_DIGITS)),
    "MMM": ("month_name", "|".join(_MONTHS)),
    "D": ("day_of_year", _ANY_WIDTH),
    "DDD": ("day_of_year", "[0-9]{3}"),
    **{"S" * digits: ("fraction", f"[0-9]{{{digits}}}") for digits in range(1, 10)},
    **{
        letter * count: (part, text)
        for letter, part in zip("MdHms", ("month", "day", "hour", "minute", "second"), strict=True)
        for count, text in ((1, _ANY_WIDTH), (2, _TWO_DIGITS))
    },
}


@dataclass(frozen=True)
class DatePattern:
    """It reads only times that exist. Java would take February 30 for a day nearby."""

    regex: re.Pattern[str]

    @classmethod
    def of(cls, pattern: str) -> "DatePattern":
        """Raises `InvalidInputError` if the pattern has letters that rtd lacks, or could never give a date."""
        tokens = [token[0] for token in _TOKEN.finditer(pattern)]
        for pair in itertools.pairwise(token for token in tokens if token not in ("[", "]")):
            if all(token in _FIELDS and token != "MMM" for token in pair) and _UNPADDED.intersection(pair):
                raise InvalidInputError(f"{pattern!r} has a number without padding right beside another number")
        try:
            regex = re.compile("".join(map(_translate, tokens)))
        except re.error:
            raise InvalidInputError(f"{pattern!r} repeats a field, or has a bracket without its partner") from None
        parts = regex.groupindex.keys()
        has_day = "day_of_year" in parts or ("day" in parts and parts & {"month", "month_name"})
        if not has_day or not parts & {"year", "short_year"}:
            raise InvalidInputError(
                f"{pattern!r} needs a year, a month (M) and a day (d); "
                "partition.timestamp-pattern can supply a missing one, as in $month-01"
            )
        if "day_of_year" in parts and parts & {"day", "month", "month_name"}:
            raise InvalidInputError(f"{pattern!r} has D, the day of the year; the day of the month is d")
        return cls(regex)

    def parse(self, text: str) -> datetime | None:
        """The time, which has no zone, or `None` if the text does not fit."""
        match = self.regex.fullmatch(text)
        if match is None:
            return None
        try:
            return _resolve({part: value for part, value in match.groupdict().items() if value is not None})
        except (KeyError, ValueError, OverflowError):  # The date is incomplete, or does not exist.
            return None


DEFAULT_PATTERN = DatePattern(
    re.compile(
        r"(?P<year>[0-9]{4})-(?P<month>[0-9]{1,2})-(?P<day>[0-9]{1,2})"
        r"(?: (?P<hour>[0-9]{1,2}):(?P<minute>[0-9]{1,2}):(?P<second>[0-9]{1,2})(?:\.(?P<fraction>[0-9]{1,9}))?)?"
    )
)
"""What Paimon reads if no pattern is given. Java would also take `31-12-24`, as a day of the year 31."""


def _translate(token: str) -> str:
    if token in _FIELDS:
        return "(?P<{}>{})".format(*_FIELDS[token])
    if token == "[":
        return "(?:"
    if token == "]":
        return ")?+"
    if len(token) > 1 and token.startswith("'"):
        return re.escape(token[1:-1].replace("''", "'") or "'")
    if re.match("[A-Za-z'{}#]", token):
        raise InvalidInputError(
            f"rtd cannot read {token!r} in a date pattern; it has yyyy, yy, MM, MMM, dd, DDD, HH, mm, ss, SSS, "
            "'quoted text' and [optional parts]"
        )
    return re.escape(token)


def _resolve(parts: dict[str, str]) -> datetime:
    year = 2000 + int(parts["short_year"]) if "short_year" in parts else int(parts["year"])
    if "day_of_year" in parts:
        day = datetime(year, 1, 1) + timedelta(days=int(parts["day_of_year"]) - 1)
        if day.year != year:
            raise ValueError("the year has no such day")
    else:
        month = _MONTHS.index(parts["month_name"]) + 1 if "month_name" in parts else int(parts["month"])
        day = datetime(year, month, int(parts["day"]))
    hour, minute, second = (int(parts.get(part, 0)) for part in ("hour", "minute", "second"))
    microsecond = int(parts.get("fraction", "").ljust(6, "0")[:6])
    if (hour, minute, second, microsecond) == (24, 0, 0, 0):
        return day + timedelta(days=1)
    return day.replace(hour=hour, minute=minute, second=second, microsecond=microsecond)
