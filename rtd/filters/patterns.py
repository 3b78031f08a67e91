"""LIKE and prefixes. A fixed start becomes a range, so that it prunes files."""

import sys
from functools import partial
from itertools import takewhile

import pyarrow as pa
import pyarrow.compute as pc

from rtd.errors import InvalidInputError, TooLargeError
from rtd.filters.nodes import Beyond, Node, OneOf, all_of, call, folded

PATTERN_LENGTH_MAX = 1000
_WILDCARDS = {"%": ".*", "_": "."}


def like(operand: Node, pattern: str, escape: str, *, ignore_case: bool) -> Node:
    """Arrow's own `match_like` gives wrong answers for some patterns with a backslash, so this builds the regex."""
    pieces = _split(pattern, escape)
    if ignore_case:
        operand = call(pc.utf8_lower, pa.string(), operand)
        pieces = pc.utf8_lower(pa.array(pieces, pa.string())).to_pylist()
    prefix = "".join(takewhile(lambda piece: not _is_wildcard(piece), pieces))
    rest = pieces[len(prefix) :]
    if not rest:
        return folded(OneOf(operand, (prefix,)))
    if set(rest) == {"%%"}:
        return starts_with(operand, prefix)
    regex = "".join(_WILDCARDS[piece[0]] if _is_wildcard(piece) else f"\\x{{{ord(piece):x}}}" for piece in pieces)
    # Without needless anchors, RE2 can skip ahead and stop early.
    regex = regex.removeprefix(".*") if pieces[0] == "%%" else rf"\A{regex}"
    regex = regex.removesuffix(".*") if pieces[-1] == "%%" else rf"{regex}\z"
    matches = call(partial(pc.match_substring_regex, pattern=f"(?s){regex}"), pa.bool_(), operand)
    return all_of([starts_with(operand, prefix), matches]) if prefix and not ignore_case else matches


def starts_with(operand: Node, prefix: str) -> Node:
    terms = [Beyond(operand, prefix, above=True, inclusive=True)]
    if stem := prefix.rstrip(chr(sys.maxunicode)):
        following = 0xE000 if stem[-1] == "\ud7ff" else ord(stem[-1]) + 1  # Surrogates are no characters.
        terms.append(Beyond(operand, stem[:-1] + chr(following), above=False, inclusive=False))
    return all_of(map(folded, terms))


def _split(pattern: str, escape: str) -> list[str]:
    """One piece for each character to match. A wildcard is doubled, which tells it from the plain character."""
    if len(pattern) > PATTERN_LENGTH_MAX:
        raise TooLargeError(f"a LIKE pattern is longer than the limit of {PATTERN_LENGTH_MAX} characters")
    if len(escape) > 1:
        raise InvalidInputError("ESCAPE takes one character")
    pieces = []
    characters = iter(pattern)
    for character in characters:
        if character != escape:
            pieces.append(character * 2 if character in _WILDCARDS else character)
        elif escaped := next(characters, None):
            pieces.append(escaped)
        else:
            raise InvalidInputError(f"the LIKE pattern {pattern[:60]!r} ends with its escape character")
    return pieces


def _is_wildcard(piece: str) -> bool:
    return len(piece) == 2
