"""The command that makes, lists and deletes tags."""

from datetime import UTC, datetime
from typing import Annotated, Any

from typer import Argument, Option

from rtd.cli.connection import AS_OF_HELP, TableName, Url, open_database
from rtd.cli.output import FormatOption, Output
from rtd.cli.terminal import say
from rtd.errors import InvalidInputError


def tag(
    table: TableName,
    name: Annotated[str | None, Argument(metavar="[NAME]", help="Without one, the tags are listed.")] = None,
    as_of: Annotated[str | None, Option(metavar="WHEN", help=f"{AS_OF_HELP} [default: now]")] = None,
    retain: Annotated[str | None, Option(metavar="TIME", help="Remove the tag after this long, such as 7d.")] = None,
    delete: Annotated[bool, Option("--delete", "-d", help="Delete the tag.")] = False,
    format: FormatOption = None,
    url: Url = None,
) -> None:
    """Make, list or delete a table's tags.

    A tag names a snapshot, and keeps it from expiring. It never moves.
    """
    describes_new_tag = as_of is not None or retain is not None
    if name is None and (delete or describes_new_tag):
        raise InvalidInputError("--as-of, --retain and --delete need the tag's name")
    if delete and describes_new_tag:
        raise InvalidInputError("--as-of and --retain describe a new tag; leave out --delete")
    output = Output(format)
    with open_database(url) as db:
        handle = db.table(table)
        if name is None:
            _list(handle.tags(), output)
        elif delete:
            existed = handle.untag(name)
            say(f"tag {name} of {table} is deleted" if existed else f"{table} has no tag {name}")
        else:
            _report(handle.tag(name, as_of, retain=retain), table)


def _report(tag: dict[str, Any], table: str) -> None:
    expiry = "" if tag["expires_ms"] is None else f", until {_time(tag['expires_ms'])}"
    if tag["created"]:
        say(f"tag {tag['name']} names snapshot {tag['snapshot_id']} of {table}{expiry}")
    else:
        say(
            f"tag {tag['name']} existed already, and still names snapshot {tag['snapshot_id']} of {table} "
            f"from {_time(tag['time_ms'])}{expiry}; a tag never moves, so delete it to use the name anew"
        )


def _time(epoch_ms: int) -> str:
    return f"{datetime.fromtimestamp(epoch_ms / 1000, UTC):%Y-%m-%dT%H:%M:%SZ}"


def _list(tags: list[dict[str, Any]], output: Output) -> None:
    import pyarrow as pa

    moment = pa.timestamp("ms", "UTC")
    rows = [tag | {"time": tag["time_ms"], "expires": tag["expires_ms"]} for tag in tags]
    output.write_dicts(rows, {"name": "string", "snapshot_id": "int64", "time": moment, "expires": moment})
