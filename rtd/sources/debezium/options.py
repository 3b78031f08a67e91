"""What a user can say about events. Each field is a query parameter, a flag of `rtd write` and a key of a source."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any, Self

from rtd.codecs.casting.faults import show
from rtd.codecs.decoding import ReadOptions
from rtd.codecs.decoding.options import units_by_column
from rtd.errors import InvalidInputError

_UNITS = ("ms", "us", "ns")
_CHOICES = {"decimal_mode": ("precise", "string"), "binary_mode": ("base64", "base64-url-safe", "hex")}
_HEX = "hex:"
_SWITCHES = ("ignore-unknown", "ignore-truncates")


@dataclass(frozen=True)
class EventOptions:
    """What is None is taken from the event's schema, and without one an ambiguous value is refused."""

    decimal_mode: str | None = None
    binary_mode: str | None = None
    time_unit: str | None = None
    """A unit such as `us`, or `us,born=ms` if one column differs."""
    time_zone: str | None = None
    placeholder: str = "__debezium_unavailable_value"
    ignore_unknown: bool = False
    ignore_truncates: bool = False

    def __post_init__(self) -> None:
        for name, choices in _CHOICES.items():
            if (value := getattr(self, name)) not in (None, *choices):
                raise InvalidInputError(f"{name.replace('_', '-')} takes {' or '.join(choices)}, but got {show(value)}")
        if any(unit not in _UNITS for unit in self.units.values()):
            raise InvalidInputError(f"time-unit takes ms, us or ns, as in us,born=ms, but got {show(self.time_unit)}")
        if not self.placeholder:
            raise InvalidInputError("placeholder cannot be empty")
        if self.placeholder.startswith(_HEX) and not re.fullmatch("([0-9a-fA-F]{2})+", self.placeholder[len(_HEX) :]):
            raise InvalidInputError(
                f"placeholder needs pairs of hex digits after hex:, but is {show(self.placeholder)}"
            )
        ReadOptions(time_zone=self.time_zone)  # This checks the zone's name.

    @cached_property
    def units(self) -> dict[str, str]:
        return units_by_column(self.time_unit)

    @property
    def placeholder_bytes(self) -> bytes:
        text = self.placeholder
        return bytes.fromhex(text.removeprefix(_HEX)) if text.startswith(_HEX) else text.encode()

    @classmethod
    def from_query(cls, query: Mapping[str, str]) -> Self:
        """Read the parameters in `QUERY_NAMES`, and leave any others to the caller."""
        given: dict[str, Any] = {name: query[name] for name in QUERY_NAMES.intersection(query)}
        for name in given.keys() & _SWITCHES:
            if given[name] not in ("", "true", "false"):
                raise InvalidInputError(f"{name} takes true or false, but got {show(given[name])}")
            given[name] = given[name] != "false"
        return cls(**{name.replace("-", "_"): value for name, value in given.items()})

    def to_query(self) -> dict[str, str | bool]:
        changed = (field.name for field in fields(self) if getattr(self, field.name) != field.default)
        return {name.replace("_", "-"): getattr(self, name) for name in changed}


QUERY_NAMES = frozenset(field.name.replace("_", "-") for field in fields(EventOptions))
