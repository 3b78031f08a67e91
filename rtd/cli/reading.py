"""The commands that print a table's rows."""

import signal
from collections.abc import Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from rtd.cli.connection import AS_OF_HELP, TableName, Url, open_database, split_names, split_pairs
from rtd.cli.output import EscapeOption, FormatOption, Output
from rtd.errors import InvalidInputError, NotFoundError

if TYPE_CHECKING:
    import pyarrow as pa

    from rtd.client.blocking import BlockingFollower


def scan(
    table: TableName,
    where: Annotated[str | None, Option(metavar="SQL", help="A condition, such as \"status = 'paid'\".")] = None,
    columns: Annotated[str | None, Option(metavar="A,B", help="[default: all]")] = None,
    limit: Annotated[int | None, Option(metavar="N", help="At most this many rows.")] = None,
    as_of: Annotated[str | None, Option(metavar="WHEN", help=f"The table as it was then. {AS_OF_HELP}")] = None,
    snapshot: Annotated[int | None, Option(metavar="ID", help="With --committed, the table as it was then.")] = None,
    committed: Annotated[bool, Option("--committed", help="Only what other engines see.")] = False,
    format: FormatOption = None,
    escape_formulas: EscapeOption = True,
    url: Url = None,
) -> None:
    """Print a table's rows, the newest writes included."""
    output = Output(format, escape_formulas)
    with open_database(url) as db:
        names = split_names(columns) or None
        rows = db.table(table).scan(where, names, limit=limit, snapshot=snapshot, committed=committed, as_of=as_of)
        with rows as batches:
            output.write(batches.schema, batches, whole=limit is not None)


def get(
    table: TableName,
    key: Annotated[list[str], Argument(metavar="KEY...", help="column=value for each column of the primary key.")],
    format: FormatOption = None,
    escape_formulas: EscapeOption = True,
    url: Url = None,
) -> None:
    """Print the row with a primary key. Fails if there is none."""
    output = Output(format, escape_formulas)
    with open_database(url) as db:
        found = db.table(table).lookup([split_pairs(key, "id=42")])
    if not found.num_rows:
        raise NotFoundError(f"{table} has no row with {' '.join(key)}")
    output.write_table(found)


def tail(
    table: TableName,
    start: Annotated[int | None, Option("--from", metavar="OFFSET", help="[default: now]")] = None,
    initial: Annotated[bool, Option("--initial", help="Print the current rows first.")] = False,
    follow: Annotated[bool, Option(help="Wait for more changes.")] = True,
    format: FormatOption = None,
    escape_formulas: EscapeOption = True,
    url: Url = None,
) -> None:
    """Follow a table's changes, until Ctrl-C."""
    if not (follow or initial or start is not None):
        raise InvalidInputError("--no-follow would print nothing; add --from OFFSET or --initial")
    output = Output(format, escape_formulas)
    with open_database(url, retry_s=60) as db, db.table(table).changes(start, initial=initial, follow=follow) as feed:
        output.write(feed.schema, _until_interrupted(feed) if follow else feed, whole=True)


def _until_interrupted(feed: "BlockingFollower") -> Iterator["pa.RecordBatch"]:
    """Ctrl-C is how following ends, so the output is finished properly: Parquet needs its footer.

    One that comes while a batch is being written takes effect after it. A second does not wait.
    """
    is_interrupted = False

    def put_off(*_: object) -> None:
        nonlocal is_interrupted
        is_interrupted = True
        signal.signal(signal.SIGINT, usual)

    usual = signal.getsignal(signal.SIGINT)
    with suppress(KeyboardInterrupt):
        for batch in feed:
            signal.signal(signal.SIGINT, put_off)
            try:
                yield batch
            finally:
                signal.signal(signal.SIGINT, usual)
            if is_interrupted:
                return
