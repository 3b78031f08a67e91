"""The command that runs SQL."""

import json
import sys
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from rtd.cli.connection import RETRY_S, Url, open_database
from rtd.cli.output import EscapeOption, FormatOption, Output
from rtd.errors import InvalidInputError

if TYPE_CHECKING:
    from rtd.client.transport import Executed


def sql(
    query: Annotated[
        str, Argument(metavar="QUERY", help="One statement in DuckDB's dialect, or - for standard input.")
    ],
    parameters: Annotated[
        str | None, Option(metavar="JSON", help="A list of the values of ? and $1, or an object of those of $name.")
    ] = None,
    write: Annotated[bool, Option("--write", help="Allow a statement that writes.")] = False,
    format: FormatOption = None,
    escape_formulas: EscapeOption = True,
    url: Url = None,
) -> None:
    """Run a SQL statement over fresh tables."""
    import asyncio

    output = Output(format, escape_formulas)
    values = None if parameters is None else _parse(parameters)
    text = sys.stdin.read() if query == "-" else query
    if not write:
        with open_database(url) as db, db.sql(text, values) as batches:
            output.write(batches.schema, batches)
        return
    executed = asyncio.run(_execute(url, text, values))
    if executed.notice:
        print(f"rtd: {executed.notice}", file=sys.stderr)
    if executed.rows is not None:
        output.write_table(executed.rows)
    elif format:
        output.write_dicts(
            [{"command": executed.command, "rows": executed.count}], {"command": "utf8", "rows": "int64"}
        )
    else:
        print(executed.command if executed.count is None else f"{executed.command} {executed.count}")


def _parse(parameters: str) -> list[Any] | dict[str, Any]:
    from rtd.codecs.parameters import decode_parameters, exact_number

    try:
        document = json.loads(parameters, parse_float=exact_number)
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"--parameters is not valid JSON: {error}; write it like '[42, \"paid\"]'") from None
    return decode_parameters(document)


async def _execute(url: str | None, query: str, parameters: object) -> "Executed":
    """`Database.execute` gives only the count, and the command also shows the rows of RETURNING."""
    from rtd.client.http import HttpTransport, connection_to
    from rtd.client.session import Session

    session = Session(HttpTransport(connection_to(url, None, None)), RETRY_S)
    await session.open()
    try:
        return await session.execute(query, parameters)
    finally:
        await session.close()
