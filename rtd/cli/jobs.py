"""The commands that change a whole table by a job, and the one that lists and cancels jobs."""

import shlex
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rtd.cli.connection import AS_OF_HELP, TableName, Url, open_database
from rtd.cli.output import FormatOption, Output
from rtd.cli.terminal import Yes, confirm, count_to_ask, counted, remark, rows_in_words, say, will_ask
from rtd.errors import ConflictError, InvalidInputError

if TYPE_CHECKING:
    from rtd.client.blocking import BlockingTable
    from rtd.client.transport import Document


def delete(
    table: TableName,
    where: Annotated[str, Option(metavar="SQL", help="A condition, such as \"day < '2024-01-01'\", or true for all.")],
    yes: Yes = False,
    url: Url = None,
) -> None:
    """Delete the rows that meet a condition, all at once."""
    from rtd.cli.watching import run_job

    if not where.strip():
        raise InvalidInputError("--where is empty; to delete every row, give --where true")
    if will_ask(yes=yes):
        with open_database(url) as db:
            count = count_to_ask(db.table(table), where)
        if count == 0:
            say(f"no row of {table} meets the condition")
            return
        confirm(f"Delete {rows_in_words(count)} from {table}?", yes=yes)
    rows = run_job(url, table, "Deleting", lambda watched, _: watched.delete_where(where))["rows"]
    say(f"deleted {'the matching partitions' if rows is None else counted(rows, 'row')} from {table}")


def restore(
    table: TableName,
    when: Annotated[str | None, Argument(metavar="[WHEN]", help=AS_OF_HELP, show_default=False)] = None,
    as_of: Annotated[str | None, Option(metavar="WHEN", help="The same, as other commands spell it.")] = None,
    yes: Yes = False,
    url: Url = None,
) -> None:
    """Bring back the rows that a table had earlier.

    This makes a new snapshot, so it can be undone too.
    """
    from rtd.cli.watching import run_job

    if when is not None and as_of is not None:
        raise InvalidInputError("give the moment to restore only once, either after the table or with --as-of")
    as_of = when or as_of
    if not as_of:
        raise InvalidInputError("say what to restore with --as-of: a snapshot's id, a tag or a time")
    with open_database(url) as db:
        handle = db.table(table)
        if will_ask(yes=yes):
            then = rows_in_words(count_to_ask(handle, as_of=as_of))
            now = rows_in_words(count_to_ask(handle))
            confirm(f"{table} has {now}, and had {then} as of {as_of}. Restore those in their place?", yes=yes)
        earlier_id = handle.describe()["snapshot_id"] or 0
        job = run_job(url, table, "Restoring", lambda watched, _: watched.restore(as_of))
        swap_id = _snapshot_of(handle, job, earlier_id)
    if swap_id is None:
        say(f"{table} has the rows of {as_of}, and is at snapshot {job['snapshot_id']}")
        return
    say(f"{table} is restored to {as_of}, as snapshot {swap_id}")
    say(f"to undo this while snapshot {swap_id - 1} is kept: rtd restore {shlex.quote(table)} --as-of {swap_id - 1}")


def _snapshot_of(table: "BlockingTable", job: "Document", earlier_id: int) -> int | None:
    """The snapshot that a job has made, if it had anything to change. The one before it has all earlier writes."""
    for snapshot in table.snapshots():
        if snapshot["id"] > earlier_id and (snapshot["kind"], snapshot["offset"]) == ("OVERWRITE", job["offset"]):
            return int(snapshot["id"])
    return None


def purge(table: TableName, yes: Yes = False, url: Url = None) -> None:
    """Erase deleted rows from every file, for good.

    The table's whole history goes with them. Its live rows stay.
    """
    from rtd.cli.watching import run_job

    if will_ask(yes=yes):
        with open_database(url) as db:
            live = rows_in_words(count_to_ask(db.table(table)))
            history = counted(len(db.table(table).snapshots()), "snapshot")
        confirm(
            f"{table} has {live}, which it keeps. Erase for good all that were deleted or replaced, "
            f"and its history of {history}?",
            yes=yes,
        )
    job = run_job(url, table, "Purging", lambda watched, _: watched.purge())
    say(f"{table} is purged, and is at snapshot {job['snapshot_id']}")


def jobs(
    table: TableName,
    cancel: Annotated[str | None, Option(metavar="ID", help="Stop this job. Fails if it has taken effect.")] = None,
    format: FormatOption = None,
    url: Url = None,
) -> None:
    """List a table's running and recent jobs, or cancel one."""
    import pyarrow as pa

    output = Output(format)
    with open_database(url) as db:
        if cancel is not None:
            _report_cancelled(db.table(table).cancel(cancel), table)
            return
        found = db.table(table).jobs()
    rows = [job | {"started": job["started_ms"], "error": job["error"] and job["error"]["message"]} for job in found]
    columns = {
        "id": "string",
        "kind": "string",
        "state": "string",
        "done": "int64",
        "total": "int64",
        "rows": "int64",
        "started": pa.timestamp("ms", "UTC"),
        "error": "string",
    }
    output.write_dicts(rows, columns)


def _report_cancelled(job: "Document", table: str) -> None:
    from rtd.cli.watching import stopped_in_time

    if job["state"] == "done":
        raise ConflictError(f"it is too late to cancel: the {job['kind']} has taken effect")
    if job["state"] == "failed":
        remark(f"the {job['kind']} had failed already: {job['error']['message']}")
    else:
        say(stopped_in_time(job, table))
