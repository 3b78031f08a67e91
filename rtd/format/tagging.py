"""The options that make and remove tags by age, with Java's names and rules.

They are parsed where they are used, since a wrong one must not keep another engine's table from being read or written.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from typing import TYPE_CHECKING, TypeVar
from zoneinfo import ZoneInfo

from rtd.datetimes import DAY_S, EPOCH
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.units import parse_duration

if TYPE_CHECKING:
    from rtd.format.schema import TableSchema

T = TypeVar("T")

_MODE = "tag.automatic-creation"
_PERIOD = "tag.creation-period"
_DURATION = "tag.creation-period-duration"
_DELAY = "tag.creation-delay"
_FORMATTER = "tag.period-formatter"
_COMPLETION = "tag.automatic-completion"
_KEPT_MAX = "tag.num-retained-max"
_RETAINED = "tag.default-time-retained"
_EXPIRES = "tag.time-expire-enabled"
_SUCCESS_FILE = "tag.create-success-file"
_CALLBACKS = "tag.callbacks"
_ZONE = "sink.process-time-zone"
TAGGING_OPTIONS = (
    *(_MODE, _PERIOD, _DURATION, _DELAY, _FORMATTER, _COMPLETION, _ZONE),
    *(_KEPT_MAX, _RETAINED, _EXPIRES, _SUCCESS_FILE, _CALLBACKS),
)

_DURATION_S_MAX = 36_500 * DAY_S
_HOURS = {"daily": 24, "hourly": 1, "two-hours": 2}
_HOUR_PATTERNS = {"with_dashes": "%Y-%m-%d %H", "without_dashes": "%Y%m%d %H", "without_dashes_and_spaces": "%Y%m%d%H"}
_OFFSET = re.compile(r"(?:GMT|UTC|UT)?([+-])([01]?[0-9])(?::?([0-5][0-9]))?")


@dataclass(frozen=True)
class Periods:
    """The periods of automatic tags. A period is known by its start, on the wall clock of `zone`, and named for it."""

    length: timedelta
    delay: timedelta
    """How long after a period's end its tag is due."""
    pattern: str
    zone: tzinfo | None
    """`None` is the machine's zone, as in Java."""
    completes: bool
    """Whether the periods that were missed get tags too."""
    kept_max: int | None

    def name(self, period: datetime) -> str:
        return period.strftime(self.pattern)

    def named(self, name: str) -> datetime | None:
        """The period of an automatic tag, or `None` if this name is of another kind."""
        if "%H" not in self.pattern:  # As in Java, hourly tags still count once the period is a day.
            name = name.partition(" ")[0]
        try:
            period = datetime.strptime(name, self.pattern)
        except ValueError:
            return None
        return period if self.name(period) == name else None

    def last_due(self, now_ms: int) -> datetime:
        """The latest period whose tag is due."""
        now = datetime.fromtimestamp(now_ms // 1000, self.zone).replace(microsecond=now_ms % 1000 * 1000, tzinfo=None)
        return EPOCH + ((now - self.delay - EPOCH) // self.length - 1) * self.length

    def due_ms(self, period: datetime, fold: int = 0) -> int:
        """When a period's tag is due. `fold` chooses the second time, where the clocks go back."""
        return round(1000 * (period + self.length + self.delay).replace(tzinfo=self.zone, fold=fold).timestamp())

    def next_due_ms(self, now_ms: int) -> int:
        period = self.last_due(now_ms) + self.length
        first = self.due_ms(period)
        return first if first > now_ms else self.due_ms(period, fold=1)


def check_tagging(schema: "TableSchema") -> None:
    """Raise unless rtd can honour these options."""
    mode = _mode(schema)
    if mode not in ("none", "process-time"):
        lack = "its rows carry no watermarks" if mode == "watermark" else "it runs no batch jobs"
        raise UnsupportedError(f"rtd makes no tags for {_MODE}={mode}, since {lack}; it does for process-time")
    _periods(schema)
    default_retention_s(schema)
    expires_tags(schema)
    if _get(schema, _SUCCESS_FILE, _boolean, False):
        raise UnsupportedError(f"{_SUCCESS_FILE}=true is not supported; rtd writes no such files for its tags")
    if schema.raw_options.get(_CALLBACKS):
        raise UnsupportedError(f"{_CALLBACKS} is not supported; rtd calls no Java classes for its tags")


def has_tagging(schema: "TableSchema") -> bool:
    """Whether the options ask for tags to be made or removed by age, even in a way that rtd cannot honour."""
    return schema.raw_options.get(_MODE, "none").lower() != "none" or _RETAINED in schema.raw_options


def automatic_periods(schema: "TableSchema") -> Periods | None:
    """The periods for which rtd makes tags, if it makes any."""
    return _periods(schema) if _mode(schema) == "process-time" else None


def is_automatic_name(schema: "TableSchema", name: str) -> bool:
    """Whether some engine would give this name to an automatic tag of the table."""
    try:
        return _mode(schema) in ("process-time", "watermark") and _periods(schema).named(name) is not None
    except InvalidInputError:  # No engine makes tags by options that are wrong, and `check_tagging` reports them.
        return False


def default_retention_s(schema: "TableSchema") -> float | None:
    """How long a new tag is kept, be it automatic or not, unless its maker says."""
    return _get(schema, _RETAINED, parse_retention, None)


def expires_tags(schema: "TableSchema") -> bool:
    return _get(schema, _EXPIRES, _boolean, True)


def parse_retention(text: str) -> float:
    seconds = _duration(text).total_seconds()
    if not seconds:
        raise InvalidInputError("a tag cannot be retained for no time")
    return seconds


def _mode(schema: "TableSchema") -> str:
    return _get(schema, _MODE, _choice("none", "process-time", "watermark", "batch"), "none")


def _periods(schema: "TableSchema") -> Periods:
    period = _get(schema, _PERIOD, _choice(*_HOURS), "daily")
    formatter = _get(schema, _FORMATTER, _choice(*_HOUR_PATTERNS), "with_dashes")
    length = _get(schema, _DURATION, _whole_minutes, timedelta(hours=_HOURS[period]))
    if _DURATION in schema.raw_options:
        pattern = "%Y%m%d%H%M"
    elif period == "daily":
        pattern = "%Y-%m-%d" if formatter == "with_dashes" else "%Y%m%d"
    else:  # Java heeds the formatter for hourly tags, but not for two-hourly ones.
        pattern = _HOUR_PATTERNS[formatter if period == "hourly" else "with_dashes"]
    delay = _get(schema, _DELAY, _duration, timedelta())
    if delay >= length:
        raise InvalidInputError(f"option {_DELAY}: it must be shorter than the period, which is {length}")
    return Periods(
        length,
        delay,
        pattern,
        zone=_get(schema, _ZONE, _zone, None),
        completes=_get(schema, _COMPLETION, _boolean, False),
        kept_max=_get(schema, _KEPT_MAX, _count, None),
    )


def _get(schema: "TableSchema", key: str, parse: Callable[[str], T], default: T) -> T:
    try:
        return parse(schema.raw_options[key]) if key in schema.raw_options else default
    except ValueError as error:
        raise InvalidInputError(f"option {key}: {error}") from None


def _choice(*allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in allowed:
            raise ValueError(f"{text!r} is not one of {', '.join(allowed)}")
        return text.lower()

    return parse


def _boolean(text: str) -> bool:
    return _choice("true", "false")(text) == "true"


def _count(text: str) -> int:
    if not re.fullmatch(r"[0-9]{1,10}", text) or not 1 <= int(text) < 2**31:
        raise ValueError(f"{text!r} is not a whole number from 1 to {2**31 - 1}")
    return int(text)


def _duration(text: str) -> timedelta:
    seconds = parse_duration(text)
    if seconds > _DURATION_S_MAX:
        raise InvalidInputError(f"{text!r} is more than 100 years")
    return timedelta(milliseconds=round(1000 * seconds))


def _whole_minutes(text: str) -> timedelta:
    length = _duration(text)
    if not length or length % timedelta(minutes=1):
        raise ValueError(f"{text!r} is not one or more whole minutes, which is all that a tag's name can tell")
    return length


def _zone(text: str) -> tzinfo:
    """Java's spellings: a region, or an offset that may follow GMT or UTC."""
    if match := _OFFSET.fullmatch("+0" if text in ("Z", "UT", "UTC", "GMT") else text):
        offset = timedelta(hours=int(match[2]), minutes=int(match[3] or 0))
        if offset <= timedelta(hours=18):
            return timezone(-offset if match[1] == "-" else offset)
    try:
        return ZoneInfo(text)
    except (LookupError, ValueError, OSError):
        raise ValueError(f"{text!r} is not a time zone such as UTC, Europe/Paris or GMT-08:00") from None
