"""What the commands that talk to a daemon have in common.

A command takes `url: Url = None`, and passes it to `open_database` or, if it is async, to `rtd.connect`. The token
and the CA come from RTD_TOKEN and RTD_CA_FILE, since other users can see a command's arguments. `main` prints any
`RtdError` or `OSError` as one line.
"""

from typing import TYPE_CHECKING, Annotated

import typer

import rtd
from rtd.errors import InvalidInputError

if TYPE_CHECKING:
    from rtd.client.blocking import BlockingDatabase

RETRY_S = 10
"""Someone is waiting at a prompt, so a command gives up sooner than a program's client."""


def _here_or_before(context: typer.Context, url: str | None) -> str | None:
    """`--url` may stand after the command's name or before it."""
    before: str | None = context.find_root().params.get("url")
    return url or before


Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        metavar="URL",
        help="The daemon. [default: RTD_URL, or http://127.0.0.1:8470]",
        callback=_here_or_before,
    ),
]
TableName = Annotated[str, typer.Argument(metavar="TABLE", help="name, or database.name", show_default=False)]
AS_OF_HELP = "A snapshot's id, a tag, or a time such as 2024-01-31T09:30Z."


def open_database(url: str | None, retry_s: float = RETRY_S) -> "BlockingDatabase":
    return rtd.blocking(rtd.connect(url, retry_s=retry_s))


def split_names(names: str | None) -> list[str]:
    """The names in `a,b`."""
    return [name.strip() for name in names.split(",")] if names else []


def split_pairs(pairs: list[str] | None, form: str) -> dict[str, str]:
    """The mapping in repeated `key=value` arguments. `form` shows the user how to write one."""
    found: dict[str, str] = {}
    for pair in pairs or ():
        key, equals, value = pair.partition("=")
        if not equals:
            raise InvalidInputError(f"{pair!r} has no '='; write it like {form}")
        if not key:
            raise InvalidInputError(f"{pair!r} has no name before its '='; write it like {form}")
        if key in found:
            raise InvalidInputError(f"{key!r} is given twice")
        found[key] = value
    return found
