"""Reading the value of one table option. Each parser raises `ValueError` for a text that it does not take."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from rtd.datetimes import DAY_S
from rtd.errors import InvalidInputError
from rtd.units import parse_option_duration

T = TypeVar("T")


def read_option(options: Mapping[str, str], key: str, parse: Callable[[str], T], default: T) -> T:
    """The option's value, or the default if it is not set. The error for a wrong value names the option."""
    if key not in options:
        return default
    try:
        return parse(options[key])
    except ValueError as error:
        raise InvalidInputError(f"option {key}: {error}") from None


def one_of(*allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in allowed:
            raise ValueError(f"{text!r} is not one of {', '.join(allowed)}")
        return text.lower()

    return parse


def boolean(text: str) -> bool:
    return one_of("true", "false")(text) == "true"


def lifetime(text: str) -> float:
    """The seconds for which something is kept.

    Java takes zero, and reads a bare number as milliseconds. A small one is likelier a slip that would lose all.
    """
    seconds = parse_option_duration(text)
    if seconds < (DAY_S if text.strip().isdecimal() else 1):
        raise ValueError(f"{text!r} is not a time of at least one second with its unit, such as 7d")
    return seconds


def integer(least: int, greatest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"[-+]?[0-9]+", text) or not least <= int(text) <= greatest:
            raise ValueError(f"{text!r} is not a whole number from {least} to {greatest}")
        return int(text)

    return parse
