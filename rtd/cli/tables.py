"""The commands that manage tables."""

import json
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rtd.cli.connection import AS_OF_HELP, TableName, Url, open_database, split_names, split_pairs
from rtd.cli.output import FormatOption, Output
from rtd.cli.terminal import Yes, confirm, counted, remark, say, warn_of, will_ask
from rtd.errors import CorruptionError, InvalidInputError, NotFoundError

if TYPE_CHECKING:
    from rtd.client.blocking import BlockingTable

_DEPTH_CHANGES = {"(": 1, "<": 1, ")": -1, ">": -1}


def create(
    table: TableName,
    columns: Annotated[list[str], Argument(metavar="COLUMNS...", help='Such as "id BIGINT, amount DECIMAL(10, 2)".')],
    key: Annotated[str | None, Option(metavar="A,B", help="The primary key. Without one, writes append.")] = None,
    partition_by: Annotated[str | None, Option(metavar="A,B")] = None,
    option: Annotated[list[str] | None, Option(metavar="KEY=VALUE", help="A table option. Repeatable.")] = None,
    url: Url = None,
) -> None:
    """Create a table. Repeating it is harmless."""
    schema = _columns(columns)
    options = split_pairs(option, "bucket=8")
    with open_database(url) as db:
        created = db.create_table(
            table, schema, primary_key=split_names(key), partition_by=split_names(partition_by), options=options
        )
        warn_of(created.describe())
    say(f"{table} is ready")


def tables(format: FormatOption = None, url: Url = None) -> None:
    """List the tables."""
    output = Output(format)
    with open_database(url) as db:
        output.write_dicts([{"table": name} for name in db.tables()], {"table": "string"})


def describe(
    table: TableName,
    as_json: Annotated[bool, Option("--json", help="Print everything, as JSON. The default in a pipe.")] = False,
    as_of: Annotated[str | None, Option(metavar="WHEN", help=f"Also count the rows then. {AS_OF_HELP}")] = None,
    url: Url = None,
) -> None:
    """Show a table's definition and state."""
    import anyio

    from rtd.cli.description import fetch_description, print_description

    description = anyio.run(fetch_description, url, table, as_of)
    if as_json or not sys.stdout.isatty():
        print(json.dumps(description, indent=2))
    else:
        print_description(description)


def alter(
    table: TableName,
    drop: Annotated[list[str] | None, Option(metavar="NAME", help="Drop a column.")] = None,
    rename: Annotated[list[str] | None, Option(metavar="OLD=NEW", help="Rename a column.")] = None,
    retype: Annotated[list[str] | None, Option(metavar='"NAME TYPE"', help="Widen a column.")] = None,
    add: Annotated[list[str] | None, Option(metavar='"NAME TYPE"', help="Add a column.")] = None,
    reset: Annotated[list[str] | None, Option(metavar="KEY", help="Give an option its default.")] = None,
    set_: Annotated[list[str] | None, Option("--set", metavar="KEY=VALUE", help="Set an option.")] = None,
    yes: Yes = False,
    url: Url = None,
) -> None:
    """Change a table's columns and options.

    Each flag is repeatable. The changes apply together or not at all, in the order drop, rename, retype, add, reset,
    set. A change of the option bucket rewrites the table while writes go on.
    """
    from rtd.cli.expiry import confirm_expiry
    from rtd.cli.watching import run_job

    options = split_pairs(set_, "bucket=8")
    if both := options.keys() & set(reset or ()):
        raise InvalidInputError(f"{min(both)!r} is given to both --set and --reset")
    changes: list[dict[str, Any]] = [
        *({"drop": name} for name in drop or ()),
        *({"rename": {"from": old, "to": new}} for old, new in split_pairs(rename, "old=new").items()),
        *({"retype": column} for column in _columns(retype)),
        *({"add": column} for column in _columns(add)),
        *({"reset": key} for key in reset or ()),
        *({"set": {"option": key, "value": value}} for key, value in options.items()),
    ]
    if not changes:
        raise InvalidInputError("nothing to change; give --add, --rename, --retype, --drop, --set or --reset")
    keys = {*options, *(reset or ())}
    with open_database(url) as db:
        if not keys:
            db.table(table).alter(changes)
        elif will_ask(yes=yes):
            confirm_expiry(db.table(table), changes, keys)
    if keys:  # Only a change of options can be a job.
        run_job(url, table, "Altering", lambda watched, _: watched.alter(changes))
    if "rtd.iceberg" in options:
        with open_database(url) as db:
            _warn_if_unpublished(db.table(table))
    say(f"{table} is altered")


def drop(table: TableName, yes: Yes = False, url: Url = None) -> None:
    """Delete a table and all its files."""
    confirm(f"Delete {table} and all its files?", yes=yes)
    with open_database(url) as db:
        db.drop_table(table)
    say(f"{table} is dropped")


def commit(table: TableName, url: Url = None) -> None:
    """Make every write visible to other engines now."""
    with open_database(url) as db:
        _say_snapshot(table, db.table(table).commit())
        _warn_if_unpublished(db.table(table))


def compact(table: TableName, url: Url = None) -> None:
    """Commit, and merge a table's files fully."""
    with open_database(url) as db:
        _say_snapshot(table, db.table(table).compact())


def snapshots(table: TableName, format: FormatOption = None, url: Url = None) -> None:
    """List the snapshots that a table keeps."""
    import pyarrow as pa

    output = Output(format)
    with open_database(url) as db:
        found = db.table(table).snapshots()
        tags = _tags_if_any(db.table(table))
    for snapshot in found:
        names = [tag["name"] for tag in tags if tag["snapshot_id"] == snapshot["id"]]
        snapshot |= {"time": snapshot["time_ms"], "tags": ",".join(names) or None}
    columns = {
        "id": "int64",
        "kind": "string",
        "time": pa.timestamp("ms", "UTC"),
        "schema_id": "int64",
        "total_rows": "int64",
        "delta_rows": "int64",
        "offset": "int64",
        "commit_user": "string",
        "tags": "string",
    }
    output.write_dicts(found, columns)


def _tags_if_any(table: "BlockingTable") -> list[dict[str, Any]]:
    """The snapshots are worth listing without their tags, above all when something is damaged."""
    try:
        return table.tags()
    except NotFoundError:  # An older daemon does not have the route.
        return []
    except CorruptionError as error:
        remark(f"rtd: the tags are left out: {error}")
        return []


def check(table: TableName, url: Url = None) -> None:
    """Verify a table's files. Fails if any breaks the format's rules."""
    with open_database(url) as db:
        problems = db.table(table).check()
    for problem in problems:
        say(problem)
    if problems:
        raise CorruptionError(f"{table} has {counted(len(problems), 'problem')}")
    say(f"{table} is sound")


def repair(table: TableName, yes: Yes = False, url: Url = None) -> None:
    """Discard a table's unreadable files. Their rows are lost."""
    with open_database(url) as db:
        if will_ask(yes=yes):
            problems = db.table(table).check()
            if not problems:
                say(f"{table} is sound")
                return
            for problem in problems:
                remark(problem)
            confirm(f"Discard those files of {table} that cannot be read, and lose their rows?", yes=yes)
        discarded = db.table(table).repair()
    for name in discarded:
        say(f"discarded {name}")
    if not discarded:
        say(f"{table} has no unreadable file")


def takeover(table: TableName, yes: Yes = False, url: Url = None) -> None:
    """Claim a table whose owner is dead."""
    confirm(f"Rows that the present owner has not committed will be missing from {table}. Take it over?", yes=yes)
    with open_database(url) as db:
        say(f"{table} is taken over, at snapshot {db.table(table).takeover()}")


def _warn_if_unpublished(table: "BlockingTable") -> None:
    """A failure to publish fails no command, so its user would otherwise think that Iceberg's readers see the rows."""
    described = table.describe()
    if described.get("iceberg") and described["problem"]:
        remark(f"warning: {described['problem']}")


def _say_snapshot(table: str, snapshot_id: int | None) -> None:
    say(f"{table} has no snapshot yet" if snapshot_id is None else f"{table} is at snapshot {snapshot_id}")


def _columns(texts: list[str] | None) -> list[dict[str, str]]:
    """Columns from SQL's spelling. Backticks quote a name."""
    columns = []
    for text in [part for given in texts or () for part in _split_at_outer_commas(given)]:
        match = re.fullmatch(r"\s*(?:`((?:[^`]|``)+)`|([^\s:`]+))[\s:]+(\S.*?)\s*", text, re.DOTALL)
        if not match:
            raise InvalidInputError(f'{text.strip()!r} is not a column; write it in quotes, like "id BIGINT"')
        columns.append({"name": match[2] or match[1].replace("``", "`"), "type": match[3]})
    return columns


def _split_at_outer_commas(text: str) -> list[str]:
    parts = [""]
    depth = 0
    for token in re.findall(r"`[^`]*`|.", text, re.DOTALL):
        depth += _DEPTH_CHANGES.get(token, 0)
        if token == "," and not depth:
            parts.append("")
        else:
            parts[-1] += token
    return [part for part in parts if part.strip()]
