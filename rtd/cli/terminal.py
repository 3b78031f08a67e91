"""Talking to a person."""

import re
import sys

import typer

from rtd.errors import InvalidInputError

# Controls start escape sequences, and the bidirectional marks reorder what is shown around them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with everything that would steer a terminal spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def remark(text: str) -> None:
    """Tell the user something on standard error, where it does not mix with the output."""
    print(printable(text), file=sys.stderr, flush=True)


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def will_ask(*, yes: bool) -> bool:
    """Ask only on a terminal: a script has decided already."""
    return not yes and sys.stdin.isatty()


def confirm(question: str, *, yes: bool) -> None:
    if will_ask(yes=yes) and not typer.confirm(printable(question), err=True):
        raise InvalidInputError("cancelled; nothing was changed")
