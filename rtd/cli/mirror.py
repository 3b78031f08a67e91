"""The command that adds, changes, lists, verifies and removes mirrors. `sources` does its talking and showing."""

import os
import re
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from rtd.cli.connection import Url, split_pairs
from rtd.cli.output import FormatOption
from rtd.cli.sources import SourceCalls, list_sources, report, verify_tables
from rtd.cli.terminal import Yes, confirm, remark, say
from rtd.errors import InvalidInputError

_HOW_TO_ADD = "write it like rtd mirror postgresql://user@host/database --table public.orders, or with --schema public"
_ONE_ACTION = "give a database with --table or --schema, or one of --restart, --remove, --recopy and --verify"


class Confirmation(StrEnum):
    LOGGED = "logged"
    COMMITTED = "committed"


def _repeatable(flag: str, metavar: str, help: str) -> Any:
    return Option(flag, metavar=metavar, help=f"{help} Repeatable.")


def mirror(
    database: Annotated[
        str | None, Argument(metavar="[DATABASE]", help="postgresql://user@host/database. Reads PGPASSWORD.")
    ] = None,
    table: Annotated[list[str] | None, _repeatable("--table", "SCHEMA.TABLE[=NAME]", "A table to mirror.")] = None,
    schema: Annotated[list[str] | None, _repeatable("--schema", "SCHEMA", "Mirror its tables, later ones too.")] = None,
    without: Annotated[list[str] | None, _repeatable("--without", "TABLE", "Take a table out. Its rows stay.")] = None,
    exclude: Annotated[list[str] | None, _repeatable("--exclude", "COLUMN", "Leave out schema.table.column.")] = None,
    include: Annotated[list[str] | None, _repeatable("--include", "COLUMN", "Undo an --exclude.")] = None,
    type_: Annotated[
        list[str] | None, _repeatable("--type", "COLUMN=TYPE", "Choose a column's type. =none forgets the choice.")
    ] = None,
    confirm_: Annotated[
        Confirmation | None, Option("--confirm", help="When PostgreSQL may discard a change. [default: logged]")
    ] = None,
    name: Annotated[
        str | None, Option("--name", metavar="NAME", help="[default: after the first table or schema]")
    ] = None,
    wait: Annotated[bool, Option(help="Show progress until the copy is done.")] = True,
    recopy: Annotated[str | None, Option(metavar="TABLE", help="Copy a table again, behind its old rows.")] = None,
    verify: Annotated[
        str | None, Option(metavar="NAME", help="Compare a mirror, or one table, with PostgreSQL. Takes --table.")
    ] = None,
    restart: Annotated[str | None, Option(metavar="NAME", help="Start a source again.")] = None,
    remove: Annotated[str | None, Option(metavar="NAME", help="Remove a source and drop its slot.")] = None,
    force: Annotated[bool, Option("--force", help="Remove it even if the slot cannot be dropped.")] = False,
    yes: Yes = False,
    format: FormatOption = None,
    url: Url = None,
) -> None:
    """Keep live copies of PostgreSQL tables.

    The daemon does the work, and carries on after a restart. With no arguments, this lists its sources.

    For a mirror that exists, the flags add to its settings, and --name is enough to find it. Until a mirror is
    removed, its slot holds the log that rtd has not read yet.
    """
    types = split_pairs(type_, "public.orders.total=STRING")
    given = {
        "url": database,
        "password": _password_for(database),
        "tables": table if recopy is None and verify is None else None,
        "schemas": schema,
        "without": without,
        "exclude": exclude,
        "include": include,
        "types": {column: None if kind.lower() == "none" else kind for column, kind in types.items()},
        "confirm": confirm_,
    }
    changes = {key: value for key, value in given.items() if value}
    # An empty value, as from a script's unset variable, must not pass for a flag that was left out.
    actions = [action for action in (restart, remove, recopy, verify) if action is not None]
    is_named_twice = name is not None and (restart is not None or remove is not None or bool(actions and table))
    if len(actions) + bool(changes) > 1 or is_named_twice or (force and remove is None):
        raise InvalidInputError(_ONE_ACTION)
    calls = SourceCalls(url)
    if remove is not None:
        confirm(f"Remove {remove}? Its tables stay, but no longer follow.", yes=yes)
        _remove(calls, remove, force)
    elif restart is not None:
        calls.to_source("POST", restart, "restart")
        report(calls, restart, wait=wait)
    elif recopy is not None:
        name, tables = (recopy, table) if table else (name or calls.source_of(recopy), [recopy])
        calls.started(name)
        for chosen in tables:
            calls.to_source("POST", name, "tables", chosen, "recopy")
        report(calls, name, wait=wait)
    elif verify is not None:
        is_source = bool(table) or (name is None and calls.exists(verify))
        name, chosen_tables = (verify, table) if is_source else (name or calls.source_of(verify), [verify])
        verify_tables(calls, name, chosen_tables)
    elif without and len(changes) == 1:
        _take_out(calls, name, without)
    elif changes:
        report(calls, _change(calls, name, changes), wait=wait)
    elif name is not None:
        report(calls, name, wait=wait)
    else:
        list_sources(calls, format)


def _password_for(database: str | None) -> str | None:
    if database and not re.search(r"://[^/@]*:[^/@]+@|[?&]password=", database):
        return os.environ.get("PGPASSWORD")
    return None


def _change(calls: SourceCalls, name: str | None, changes: dict[str, Any]) -> str:
    """Add a mirror or add to one, and return its name. Only adding keeps a forgotten --exclude in force."""
    first = [*changes.get("tables", ()), *changes.get("schemas", ())][:1]
    can_be_new = "url" in changes and bool(first)
    if name is None:
        if not can_be_new:
            raise InvalidInputError(f"{_HOW_TO_ADD}; to change a mirror, give its --name")
        name = _name_after(first[0])
    if can_be_new and not calls.exists(name):
        calls.to_source("PUT", name, body={"type": "postgres", **changes})
    else:
        calls.to_source("PATCH", name, body=changes)
    return name


def _name_after(table: str) -> str:
    words = re.findall(r"[a-z0-9]+", table.rpartition("=")[2].lower().removeprefix("public."))
    name = "_".join(words)
    return (name if name[:1].isalpha() else f"mirror_{name}")[:40]


def _take_out(calls: SourceCalls, name: str | None, tables: list[str]) -> None:
    """This does not wait for the mirror to follow again, since PostgreSQL may be down."""
    owners = {table: calls.source_of(table) if name is None else name for table in tables}
    mirrored = {table for table in tables if owners[table] in (source["name"] for source in calls.listing(table))}
    for owner in dict.fromkeys(owners.values()):
        own = [table for table in owners if owners[table] == owner]
        calls.to_source("PATCH", owner, body={"without": own})
        for table in own:
            if table in mirrored:
                say(f"{owner} no longer mirrors {table}, whose rows stay in rtd")
            else:
                say(f"{owner} has no table {table} at present, and will pass it by")


def _remove(calls: SourceCalls, name: str, force: bool) -> None:
    reply = calls.to_source("DELETE", name, query={"force": force})
    if reply["failure"]:
        remark(f"its slot may be left, holding PostgreSQL's log: drop rtd_{name}_* there. {reply['failure']}")
    if reply["declared"]:
        remark(f"now take [sources.{name}] out of the configuration file")
    say(f"{name} is removed")
