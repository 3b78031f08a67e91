"""Talking to a person."""

import re
import signal
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rtd.errors import CorruptionError, InvalidInputError

if TYPE_CHECKING:
    from rtd.client.blocking import BlockingTable

Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask for confirmation.")]

# Controls start escape sequences, and the bidirectional marks reorder what is shown around them.
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str) -> str:
    """`text` with everything that would steer a terminal spelled out, as in `\\x1b`."""
    return _UNPRINTABLE.sub(lambda match: match[0].encode("unicode_escape").decode(), text)


def say(text: str) -> None:
    print(printable(text))


def remark(text: str) -> None:
    """Tell the user something on standard error, where it does not mix with the output."""
    print(printable(text), file=sys.stderr, flush=True)


def warn_of(described: Mapping[str, Any]) -> None:
    """Show the warnings of a table or a source. An older daemon sends none."""
    for warning in described.get("warnings", ()):
        remark(f"warning: {warning}")


def counted(number: int, noun: str) -> str:
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def will_ask(*, yes: bool) -> bool:
    """Ask only on a terminal: a script has decided already."""
    return not yes and sys.stdin.isatty()


def count_to_ask(table: "BlockingTable", where: str | None = None, as_of: str | None = None) -> int | None:
    """How many rows a question is about. Damage must not stand in the way of the command that would replace it."""
    try:
        return table.count(where, as_of=as_of)
    except CorruptionError as error:
        remark(f"rtd: the rows were not counted: {error}")
        return None


def rows_in_words(count: int | None) -> str:
    return "an unknown number of rows" if count is None else counted(count, "row")


def confirm(question: str, *, yes: bool) -> None:
    if will_ask(yes=yes) and not typer.confirm(printable(question), err=True):
        raise InvalidInputError("cancelled; nothing was changed")


@contextmanager
def terminate_as_interrupt() -> Iterator[None]:
    """In the block SIGTERM acts as Ctrl-C does, so that a command can clean up and say how far it came."""
    before = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, before)
