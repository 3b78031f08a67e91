"""What a user can say about input, by a flag of `rtd write`, a query parameter or an argument in Python."""

import codecs
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypedDict, Unpack
from zoneinfo import ZoneInfo

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError
from rtd.format.types import TICKS_PER_SECOND

# Python calls these text encodings, but no file is in them, and some take quadratic time.
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined", "utf-7")


class ValueOptions(TypedDict, total=False):
    """The options that concern values. The others concern the layout of a text file, which Python does not send."""

    null: str | list[str] | tuple[str, ...] | None
    decimal: str | None
    date_order: str | None
    time_zone: str | None
    time_unit: str | None
    cut_digits: bool
    ignore_unknown: bool


@dataclass(frozen=True)
class ReadOptions:
    """An option that is None is found out from the input, which is refused if it is ambiguous."""

    delimiter: str | None = None
    encoding: str | None = None
    skip_rows: int | None = None
    skip_footer: int | None = None
    names: tuple[str, ...] | None = None
    null: tuple[str, ...] | None = None
    decimal: str | None = None
    date_order: str | None = None
    time_zone: str | None = None
    trim: bool = False
    no_quotes: bool = False
    ignore_unknown: bool = False
    # The ID of an interrupted load depends on the repr, and must outlast an upgrade. So later fields stay out of it.
    time_unit: str | None = field(default=None, repr=False)
    cut_digits: bool = field(default=False, repr=False)
    settles: bool = field(default=True, repr=False)
    """Whether one value may settle how its column's others are read. Only rtd's own callers set it."""

    def __post_init__(self) -> None:
        if self.delimiter in ("tab", "\\t"):
            object.__setattr__(self, "delimiter", "\t")
        mark = self.delimiter
        if mark is not None and (len(mark) != 1 or not mark.isascii() or mark in '"\r\n\0'):
            raise _bad_option("delimiter", mark, "one ASCII character, or tab")
        if self.decimal not in (None, ".", ","):
            raise _bad_option("decimal", self.decimal, "'.' or ','")
        if self.date_order not in (None, "dmy", "mdy"):
            raise _bad_option("date_order", self.date_order, "dmy or mdy")
        for name, count in (("skip_rows", self.skip_rows), ("skip_footer", self.skip_footer)):
            if count is not None and count < 0:
                raise _bad_option(name, count, "a count of 0 or more")
        if self.encoding is not None and not _is_charset(self.encoding):
            raise _bad_option("encoding", self.encoding, "a name such as utf-8, utf-16 or cp1252")
        if self.time_zone is not None:
            _check_time_zone(self.time_zone)
        if not TICKS_PER_SECOND.keys() >= set(self.time_units.values()):
            raise _bad_option("time_unit", self.time_unit, "s, ms, us or ns, as in ms or us,born=ms")

    @cached_property
    def time_units(self) -> dict[str, str]:
        return units_by_column(self.time_unit)

    def check_columns(self, names: Collection[str]) -> None:
        """Refuse options that name a column which is not among the table's."""
        for name in sorted(self.time_units.keys() - {"", *names}):
            raise OptionError(f"there is no column {show(name)}", Remedy("takes the table's own names", time_unit=...))

    @classmethod
    def from_arguments(cls, **given: Unpack[ValueOptions]) -> "ReadOptions":
        if not given:
            return DEFAULT_OPTIONS
        for name in sorted(given.keys() - ValueOptions.__annotations__.keys()):
            raise TypeError(f"unexpected argument {name!r}; the options are {', '.join(ValueOptions.__annotations__)}")
        values: dict[str, Any] = dict(given)
        if (null := given.get("null")) is not None:
            values["null"] = tuple(null) if isinstance(null, list | tuple | set) else (null,)
            if not all(isinstance(text, str) for text in values["null"]):
                raise _bad_option("null", null, "a text, or a list of them")
        return cls(**values)

    @classmethod
    def from_query(cls, query: Mapping[str, Any]) -> "ReadOptions":
        """Read the parameters in `QUERY_NAMES`, and leave any others to the caller. `null` is a list of texts."""
        given: dict[str, Any] = {}
        for name in QUERY_NAMES.intersection(query):
            text = query[name]
            if name == "null":
                given[name] = tuple(text)
            elif name == "names":
                given[name] = tuple(text.split(","))
            elif name in ("skip-rows", "skip-footer"):
                if not (text.isascii() and text.isdigit() and len(text) < 10):
                    raise InvalidInputError(f"{name} takes a count, but got {show(text)}")
                given[name] = int(text)
            elif name in ("trim", "no-quotes", "ignore-unknown", "cut-digits"):
                if text.lower() not in ("", "true", "1", "false", "0"):
                    raise InvalidInputError(f"{name} takes true or false, but got {show(text)}")
                given[name] = text.lower() not in ("false", "0")
            else:
                given[name] = text
        return cls(**{name.replace("-", "_"): value for name, value in given.items()}) if given else DEFAULT_OPTIONS

    def spelling(self, column: str = "") -> Spelling:
        return Spelling(
            frozenset(self.null or ()),
            self.decimal,
            self.date_order,
            self.time_zone,
            time_unit=self.time_unit_of(column),
            cut_digits=self.cut_digits,
            settles=self.settles,
        )

    def time_unit_of(self, column: str) -> str | None:
        return self.time_units.get(column) or self.time_units.get("")


def units_by_column(time_unit: str | None) -> dict[str, str]:
    """Reads a text such as `us,born=ms`. The empty name stands for all other columns."""
    items = () if time_unit is None else (item.rpartition("=") for item in time_unit.split(","))
    return {column.strip(): unit.strip() for column, _, unit in items}


def _bad_option(name: str, value: object, allowed: str) -> OptionError:
    return OptionError(f"{show(value)} is not allowed", Remedy(f"takes {allowed}", **{name: ...}))


def _is_charset(name: str) -> bool:
    try:
        "".encode(name)  # This fails for codecs that are not for text, such as zlib.
    except (LookupError, ValueError):
        return False
    return codecs.lookup(name).name not in _NOT_CHARSETS


def _check_time_zone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise _bad_option("time_zone", name, "a name such as UTC or Europe/Paris") from None


DEFAULT_OPTIONS = ReadOptions()
QUERY_NAMES = frozenset(option.name.replace("_", "-") for option in fields(ReadOptions)) - {"settles"}
