"""Matching the names in input to a table's columns or a row's members."""

import itertools
import re
import unicodedata
from collections.abc import Collection, Iterator, Sequence
from functools import lru_cache

from rtd.codecs.casting.faults import show
from rtd.codecs.remedies import Remedy
from rtd.errors import InvalidInputError, TooLargeError

COLUMNS_MAX = 4096
_LISTED_MAX = 40


class NameMatchError(InvalidInputError):
    """`name` is unknown or repeated. A caller that takes options can offer the `remedies`."""

    remedies: tuple[Remedy, ...] = ()

    def __init__(self, message: str, name: str = "") -> None:
        super().__init__(message)
        self.name = name


class UnknownNameError(NameMatchError):
    """No column or member has this `name`."""

    remedies = (Remedy("leaves it out", ignore_unknown=True),)


def check_column_count(count: int) -> None:
    if count > COLUMNS_MAX:
        raise TooLargeError(f"the input has {count} columns or more; the limit is {COLUMNS_MAX}")


def fold(name: str) -> str:
    """What is left of a name without its letter case, and with `Order ID` as `order_id`."""
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name).strip().casefold())


@lru_cache(maxsize=256)
def _by_folded(known: tuple[str, ...]) -> dict[str, str | None]:
    """Each known name by its folded form, or None where several names share that form."""
    found: dict[str, str | None] = {}
    for name in known:
        found[fold(name)] = None if fold(name) in found else name
    return found


def match_names(
    given: Sequence[str], known: Collection[str], *, ignore_unknown: bool = False, noun: str = "column"
) -> dict[str, int]:
    """Where each known name is among the given ones. `noun` is what an error calls the things that are named."""
    check_column_count(len(given))
    positions: dict[str, int] = {}
    for position, name in enumerate(given):
        match = name if name in known else _by_folded(tuple(known)).get(fold(name))
        if match is None and ignore_unknown:
            continue
        if match is None:
            listed = ", ".join([other for other in known if other != "_kind"][:_LISTED_MAX])
            more = ", ..." if len(known) > _LISTED_MAX + 1 else ""
            raise UnknownNameError(f"there is no {noun} {show(name)}; the {noun}s are {listed}{more}", name)
        if match in positions:
            first = given[positions[match]]
            also = "" if first == name else f", as {show(first)} and {show(name)}"
            raise NameMatchError(f"{noun} {show(match)} is given twice{also}", name)
        positions[match] = position
    return positions


def without_repeats(names: Sequence[str]) -> list[str]:
    """`id, id` becomes `id, id_1`. A name that is there once stays as it is."""
    taken = set(names)
    numbers: dict[str, Iterator[int]] = {}
    distinct = []
    for name in names:
        if name in numbers:
            name = next(f"{name}_{number}" for number in numbers[name] if f"{name}_{number}" not in taken)
            taken.add(name)
        numbers[name] = itertools.count(1)
        distinct.append(name)
    return distinct
