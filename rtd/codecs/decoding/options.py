"""What a user can say about text input. Each field is a flag of `rtd write` and a query parameter of the same name."""

import codecs
from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any
from zoneinfo import ZoneInfo

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.remedies import OptionError, Remedy
from rtd.errors import InvalidInputError

# Python calls these text encodings, but no file is in them, and some take quadratic time.
_NOT_CHARSETS = ("idna", "punycode", "unicode-escape", "raw-unicode-escape", "undefined", "utf-7")


@dataclass(frozen=True)
class ReadOptions:
    """None means: find it out from the input, and refuse if it is ambiguous."""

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
        if self.encoding is not None:
            _check_encoding(self.encoding)
        if self.time_zone is not None:
            _check_time_zone(self.time_zone)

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
            elif name in ("trim", "no-quotes", "ignore-unknown"):
                if text.lower() not in ("", "true", "1", "false", "0"):
                    raise InvalidInputError(f"{name} takes true or false, but got {show(text)}")
                given[name] = text.lower() not in ("false", "0")
            else:
                given[name] = text
        return cls(**{name.replace("-", "_"): value for name, value in given.items()}) if given else DEFAULT_OPTIONS

    def spelling(self) -> Spelling:
        return Spelling(frozenset(self.null or ()), self.decimal, self.date_order, self.time_zone)


def _bad_option(name: str, value: object, allowed: str) -> OptionError:
    return OptionError(f"{show(value)} is not allowed", Remedy(f"takes {allowed}", **{name: ...}))


def _check_encoding(name: str) -> None:
    try:
        "".encode(name)
        if codecs.lookup(name).name not in _NOT_CHARSETS:
            return
    except (LookupError, ValueError):
        pass  # Refused below.
    raise _bad_option("encoding", name, "a name such as utf-8, utf-16 or cp1252")


def _check_time_zone(name: str) -> None:
    try:
        ZoneInfo(name)
    except (LookupError, ValueError, OSError):
        raise _bad_option("time_zone", name, "a name such as UTC or Europe/Paris") from None


DEFAULT_OPTIONS = ReadOptions()
QUERY_NAMES = frozenset(field.name.replace("_", "-") for field in fields(ReadOptions))
