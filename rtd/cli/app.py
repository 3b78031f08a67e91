"""The list of commands."""

from typing import Annotated

import typer

from rtd.cli import jobs, mirror, reading, serve, sql, tables, tags, write
from rtd.cli.connection import Url

app = typer.Typer(add_completion=False, rich_markup_mode=None, context_settings={"help_option_names": ["-h", "--help"]})


def _print_version(asked: bool) -> None:
    if asked:
        from importlib.metadata import version

        print("rtd", version("rtd-lake"))
        raise typer.Exit


@app.callback()
def rtd(
    url: Url = None,
    version: Annotated[bool, typer.Option("--version", help="Show the version.", callback=_print_version)] = False,
) -> None:
    """Real-time tables: durable writes, readable at once, kept as Apache Paimon tables."""


for _command in (
    serve.serve,
    tables.create,
    write.write,
    jobs.delete,
    reading.scan,
    reading.get,
    sql.sql,
    reading.tail,
    tables.tables,
    tables.describe,
    tables.alter,
    tables.drop,
    tables.commit,
    tables.compact,
    tables.snapshots,
    tags.tag,
    jobs.restore,
    jobs.purge,
    jobs.jobs,
    tables.check,
    tables.repair,
    tables.takeover,
    mirror.mirror,
):
    app.command()(_command)

_log = typer.Typer(help="Work on a state directory's logs, with no daemon.", rich_markup_mode=None)
_log.command()(serve.export)
app.add_typer(_log, name="log")
