"""The command that adds, lists, restarts and removes mirrors."""

import os
import re
import time
from typing import Annotated, Any
from urllib.parse import quote

from typer import Argument, Option

from rtd.cli.connection import Url
from rtd.cli.output import Format, FormatOption
from rtd.cli.terminal import Yes, confirm, printable, remark
from rtd.errors import ConflictError, InvalidInputError

_POLL_S = 0.1
_REMARK_INTERVAL_S = 2.0


def mirror(
    database: Annotated[
        str | None, Argument(metavar="[DATABASE]", help="postgresql://user@host/database. Reads PGPASSWORD.")
    ] = None,
    table: Annotated[
        list[str] | None, Option(metavar="SCHEMA.TABLE[=NAME]", help="A table to mirror. Repeatable.")
    ] = None,
    name: Annotated[str | None, Option("--name", metavar="NAME", help="[default: after the first table]")] = None,
    wait: Annotated[bool, Option(help="Show progress until the copy is done.")] = True,
    restart: Annotated[str | None, Option(metavar="NAME", help="Start a source again.")] = None,
    remove: Annotated[str | None, Option(metavar="NAME", help="Remove a source and drop its slot.")] = None,
    force: Annotated[bool, Option("--force", help="Remove it even if the slot cannot be dropped.")] = False,
    yes: Yes = False,
    format: FormatOption = None,
    url: Url = None,
) -> None:
    """Keep live copies of PostgreSQL tables.

    The daemon does the work, and carries on after a restart. With no arguments, this lists its sources.

    Until a mirror is removed, its slot holds the log that rtd has not read yet, and PostgreSQL refuses updates and
    deletes on any of its tables whose primary key gets dropped.
    """
    if sum(map(bool, (database or table or name, restart, remove or force))) > 1 or (force and not remove):
        raise InvalidInputError("give a database with --table, or --restart NAME, or --remove NAME")
    if remove:
        confirm(f"Remove {remove}? Its tables stay, but cannot catch up later.", yes=yes)
        _remove(url, remove, force)
    elif restart:
        _call(url, "POST", f"{_path(restart)}/restart")
        _report(url, restart, wait)
    elif database and table:
        name = name or _name_after(table[0])
        settings = {"type": "postgres", "url": database, "tables": table}
        if os.environ.get("PGPASSWORD") and not re.search(r"://[^/@]*:[^/@]+@|[?&]password=", database):
            settings["password"] = os.environ["PGPASSWORD"]
        _call(url, "PUT", _path(name), body=settings)
        _report(url, name, wait)
    elif database or table or name:
        raise InvalidInputError("write it like rtd mirror postgresql://user@host/database --table public.orders")
    else:
        _list(url, format)


def _name_after(table: str) -> str:
    words = re.findall(r"[a-z0-9]+", table.rpartition("=")[2].lower().removeprefix("public."))
    name = "_".join(words)
    return (name if name[:1].isalpha() else f"mirror_{name}")[:40]


def _report(url: str | None, name: str, wait: bool) -> None:
    """Say how a source is. With `wait`, show its progress first, until it follows or stops."""
    said = None
    said_at = 0.0
    while (source := _call(url, "GET", _path(name)))["state"] not in ("following", "stopped") and wait:
        news = source["progress"] or (source["last_error"] if source["state"] == "retrying" else None)
        if news and news != said and time.monotonic() - said_at > _REMARK_INTERVAL_S:
            remark(f"{source['state']}: {news}")
            said = news
            said_at = time.monotonic()
        time.sleep(_POLL_S)
    if source["state"] == "stopped":
        raise ConflictError(f"{name} has stopped: {source['last_error']}")
    print(printable(f"{name} is {source['state']}: {source['upstream']} into {', '.join(source['tables'])}"))


def _remove(url: str | None, name: str, force: bool) -> None:
    reply = _call(url, "DELETE", _path(name), query={"force": force})
    if reply["failure"]:
        remark(f"its slot may be left, holding PostgreSQL's log: drop rtd_{name}_* there. {reply['failure']}")
    if reply["declared"]:
        remark(f"now take [sources.{name}] out of the configuration file")
    print(printable(f"{name} is removed"))


def _list(url: str | None, asked: Format | None) -> None:
    import pyarrow as pa

    from rtd.cli.output import Output

    output = Output(asked)
    sources = [
        source | {"tables": ", ".join(source["tables"])} for source in _call(url, "GET", "/v1/sources")["sources"]
    ]
    names: tuple[str, ...] = ("name", "upstream", "tables", "state", "lag_s", "position", "progress")
    # An error is a few sentences, which no column on a terminal has room for.
    is_for_people = output.format is Format.TABLE
    names += () if is_for_people else ("last_error",)
    schema = pa.schema([(name, pa.float64() if name == "lag_s" else pa.string()) for name in names])
    output.write_table(pa.Table.from_pylist(sources, schema))
    for source in sources:
        if is_for_people and source["last_error"]:
            print("\n" + printable(f"Last error of {source['name']}: {source['last_error']}"))


def _path(name: str) -> str:
    if not name.strip("."):
        raise InvalidInputError(f"{name!r} is not a source's name")
    return f"/v1/sources/{quote(name, safe='')}"


def _call(url: str | None, method: str, path: str, **request: Any) -> dict[str, Any]:
    """One request to the daemon. The client's public calls do not cover sources."""
    import asyncio

    from rtd.client.connection import PATIENT
    from rtd.client.http import connection_to

    async def call() -> dict[str, Any]:
        connection = connection_to(url, None, None)
        await connection.open()
        try:
            return await connection.call(method, path, timeouts=PATIENT, **request)
        finally:
            await connection.close()

    return asyncio.run(call())
