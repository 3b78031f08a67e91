"""Callers' arguments in the form that both transports take, so that a wrong one gets the same error from each."""

from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from numbers import Integral
from typing import Any

from rtd.client.transport import Document
from rtd.errors import InvalidInputError

AsOf = int | str | datetime
"""A snapshot's id, a tag's name, or a time. A `datetime` without a zone is in local time, and such text is in UTC."""


def text(what: str, value: object) -> str:
    if not isinstance(value, str):
        raise InvalidInputError(f"{what} must be text, not a {type(value).__name__}")
    if value.encode(errors="ignore").decode() != value:
        raise InvalidInputError(f"{what} is not valid Unicode: {value[:100]!a}")
    return value


def path_name(what: str, value: object) -> str:
    """A name for a path. The daemon checks names, but these would lead to another route, or to none."""
    name = text(what, value)
    if not name.strip("."):
        raise InvalidInputError(f"{name!r} cannot be {what}")
    return name


def name_list(names: Sequence[str]) -> list[str]:
    """A bare string is one name, and not a name for each of its letters."""
    return [names] if isinstance(names, str) else list(names)


def moment(as_of: object) -> int | str | None:
    if as_of is None:
        return None
    if isinstance(as_of, str):
        return text("as_of", as_of)
    if isinstance(as_of, Integral) and not isinstance(as_of, bool):
        return int(as_of)
    if not isinstance(as_of, datetime):
        raise InvalidInputError(f"as_of is a snapshot's id, a tag's name or a datetime, not a {type(as_of).__name__}")
    if as_of.tzinfo:
        return as_of.isoformat()
    try:
        # This is not `as_of.astimezone()`, because pandas refuses that for a timestamp without a zone.
        return datetime.combine(as_of.date(), as_of.time()).astimezone().isoformat()
    except (ValueError, OverflowError):
        raise InvalidInputError(f"as_of cannot be {as_of}") from None


def duration(what: str, value: object) -> str | None:
    if isinstance(value, timedelta):
        return _milliseconds(value)
    return None if value is None else text(what, value)


def option_value(value: object) -> str:
    """A table option's value as Paimon spells it."""
    if isinstance(value, timedelta):
        return _milliseconds(value)
    return str(value).lower() if isinstance(value, bool) else str(value)


def change_list(changes: Sequence[Mapping[str, Any]]) -> list[Document]:
    """An alter's changes. An option may have any value that it may have when a table is created."""
    try:
        listed = [dict(change) for change in changes]
    except (TypeError, ValueError):
        raise InvalidInputError("the changes must be a list of dicts, such as [{'drop': 'note'}]") from None
    for change in listed:
        setting = change.get("set")
        if isinstance(setting, Mapping) and setting.get("value") is not None:
            change["set"] = {**setting, "value": option_value(setting["value"])}
    return listed


def _milliseconds(length: timedelta) -> str:
    return f"{length // timedelta(milliseconds=1)} ms"
