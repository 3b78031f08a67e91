"""What is remembered of recent queries: how they parse, and which of them were large. No rows are kept."""

import re
from collections.abc import Hashable
from dataclasses import replace
from itertools import chain, pairwise
from typing import Generic, TypeVar

import duckdb

from rtd.sql.parsing import Query
from rtd.sql.statement import Dialect
from rtd.units import KIB

T = TypeVar("T")

_ENTRIES_MAX = 512
_LENGTH_MAX = 8 * KIB
_SHAPE_LENGTH_MAX = KIB
_PLAIN_CONSTANT = re.compile(r"([0-9]+|'[\w .:@-]*')\s*")


class _Latest(Generic[T]):
    """A dictionary that forgets the entries that were used least recently."""

    def __init__(self) -> None:
        self._entries: dict[Hashable, T] = {}

    def get(self, key: Hashable) -> T | None:
        if (value := self._entries.pop(key, None)) is not None:
            self._entries[key] = value
        return value

    def put(self, key: Hashable, value: T) -> None:
        self._entries[key] = value
        if len(self._entries) > _ENTRIES_MAX:
            del self._entries[next(iter(self._entries))]


class RecentQueries:
    """Only the event loop uses it.

    Short queries that differ only in plain constants after `=`, as those for rows by key do, have one *shape*, and are
    parsed once for all.
    """

    def __init__(self) -> None:
        self._by_text = _Latest[Query]()
        self._by_shape = _Latest[tuple[Query, list[str]]]()
        self._were_large = _Latest[bool]()

    def parsed(self, text: str, dialect: Dialect) -> Query | None:
        if query := self._by_text.get((text, dialect)):
            return query
        shape, constants = _split(text)
        if not constants or not (found := self._by_shape.get((*shape, dialect))):
            return None
        query, pieces = found
        return replace(query, text="".join(chain(*zip(pieces, [*constants, ""], strict=True))))

    def keep(self, text: str, dialect: Dialect, query: Query) -> None:
        if len(text) <= _LENGTH_MAX:
            self._by_text.put((text, dialect), query)
        shape, constants = _split(text)
        pieces, kept_constants = _split(query.text)
        if constants and constants == kept_constants:
            self._by_shape.put((*shape, dialect), (query, pieces))

    def was_large(self, query: Query) -> bool:
        return bool(self._were_large.get(hash(query.text)))

    def note_size(self, query: Query, *, is_large: bool) -> None:
        self._were_large.put(hash(query.text), is_large)


def _split(text: str) -> tuple[list[str], list[str]]:
    """The pieces of a short text around its plain constants after `=`, and those constants."""
    if len(text) > _SHAPE_LENGTH_MAX or not text.isascii() or "=" not in text:
        return [text], []
    starts = [*(start for start, _ in duckdb.tokenize(text)), len(text)]
    pieces = []
    constants = []
    cut = 0
    for (before, start), (_, end) in pairwise(pairwise(starts)):
        if text[before:start].rstrip() == "=" and (found := _PLAIN_CONSTANT.fullmatch(text, start, end)):
            pieces.append(text[cut:start])
            constants.append(found[1])
            cut = found.end(1)
    return [*pieces, text[cut:]], constants
