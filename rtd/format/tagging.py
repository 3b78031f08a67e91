"""The options that make and remove tags by age, with Java's names and rules.

They are parsed where they are used, since a wrong one must not keep another engine's table from being read or written.
"""

import re
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone, tzinfo
from typing import TYPE_CHECKING
from zoneinfo import ZoneInfo

from rtd.datetimes import DAY_S, EPOCH
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.format.option_values import boolean, integer, lifetime, one_of, read_option
from rtd.units import parse_option_duration

if TYPE_CHECKING:
    from rtd.format.schema import TableSchema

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
    if read_option(schema.raw_options, _SUCCESS_FILE, boolean, False):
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
    return read_option(schema.raw_options, _RETAINED, parse_retention, None)


def expires_tags(schema: "TableSchema") -> bool:
    return read_option(schema.raw_options, _EXPIRES, boolean, True)


def parse_retention(text: str) -> float:
    """Raises `ValueError` unless a tag can be kept for this long."""
    lifetime(text)
    return _duration(text).total_seconds()


def _mode(schema: "TableSchema") -> str:
    return read_option(schema.raw_options, _MODE, one_of("none", "process-time", "watermark", "batch"), "none")


def _periods(schema: "TableSchema") -> Periods:
    period = read_option(schema.raw_options, _PERIOD, one_of(*_HOURS), "daily")
    formatter = read_option(schema.raw_options, _FORMATTER, one_of(*_HOUR_PATTERNS), "with_dashes")
    length = read_option(schema.raw_options, _DURATION, _whole_minutes, timedelta(hours=_HOURS[period]))
    if _DURATION in schema.raw_options:
        pattern = "%Y%m%d%H%M"
    elif period == "daily":
        pattern = "%Y-%m-%d" if formatter == "with_dashes" else "%Y%m%d"
    else:  # Java heeds the formatter for hourly tags, but not for two-hourly ones.
        pattern = _HOUR_PATTERNS[formatter if period == "hourly" else "with_dashes"]
    delay = read_option(schema.raw_options, _DELAY, _duration, timedelta())
    if delay >= length:
        raise InvalidInputError(f"option {_DELAY}: it must be shorter than the period, which is {length}")
    return Periods(
        length,
        delay,
        pattern,
        zone=read_option(schema.raw_options, _ZONE, _zone, None),
        completes=read_option(schema.raw_options, _COMPLETION, boolean, False),
        kept_max=read_option(schema.raw_options, _KEPT_MAX, integer(1), None),
    )


def _duration(text: str) -> timedelta:
    seconds = parse_option_duration(text)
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
