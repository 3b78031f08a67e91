"""The commands that read the daemon's configuration and run on its machine: `rtd serve` and `rtd log export`."""

from itertools import chain
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from rtd.cli.output import EscapeOption, FormatOption, Output
from rtd.errors import ConflictError, NotFoundError

ConfigFile = Annotated[Path | None, Option("--config", metavar="FILE", help="A TOML file of settings.")]
StateDir = Annotated[str | None, Option(metavar="DIR", help="A local folder for the log. [default: ./rtd-data/state]")]


def serve(
    config: ConfigFile = None,
    warehouse: Annotated[
        str | None, Option(metavar="URL", help="A folder, or s3://bucket/path. [default: ./rtd-data/warehouse]")
    ] = None,
    state_dir: StateDir = None,
    listen: Annotated[str | None, Option(metavar="HOST:PORT", help="[default: 127.0.0.1:8470]")] = None,
    postgres_listen: Annotated[
        str | None, Option(metavar="HOST:PORT", help="Also speak PostgreSQL's protocol here. [default: off]")
    ] = None,
    memory: Annotated[str | None, Option(metavar="SIZE", help="The memory budget. [default: 1GiB]")] = None,
    commit_interval: Annotated[
        str | None, Option(metavar="TIME", help="How soon other engines see a write. [default: 10s]")
    ] = None,
    iceberg: Annotated[
        str | None, Option(metavar="v3|v2|off", help="Make new tables Iceberg tables too. [default: off]")
    ] = None,
) -> None:
    """Run the daemon.

    Flags beat RTD_* variables, which beat the file.
    """
    from rtd import server

    flags = {
        "warehouse": warehouse,
        "state_dir": state_dir,
        "listen": listen,
        "postgres_listen": postgres_listen,
        "memory": memory,
        "commit_interval": commit_interval,
        "iceberg": iceberg,
    }
    server.run(server.load_config(config, flags))


def export(
    log: Annotated[
        str | None, Argument(metavar="[LOG]", help="A table's name, or a log's path. Leave it out to list the logs.")
    ] = None,
    state_dir: StateDir = None,
    config: ConfigFile = None,
    offsets: Annotated[bool, Option(help="Leave out _offset to get rows that `rtd write` takes.")] = True,
    format: FormatOption = None,
    escape_formulas: EscapeOption = True,
) -> None:
    """Print the changes in a log, such as one that was set aside after a takeover."""
    from rtd.format.kinds import OFFSET_COLUMN
    from rtd.server import load_config
    from rtd.wal import list_logs

    output = Output(format, escape_formulas)
    folder = load_config(config, {"state_dir": state_dir}).state_dir
    if not folder.is_dir():
        raise NotFoundError(f"there is no state directory at {folder}; name one with --state-dir")
    logs = list_logs(folder)
    if log is None:
        rows = [{"table": found.table, "set_aside": found.set_aside, "path": str(found.path)} for found in logs]
        output.write_dicts(rows, {"table": "string", "set_aside": "bool", "path": "string"})
        return
    names = (log, f"default.{log}")
    path = Path(log).resolve()
    matches = [found for found in logs if found.table in names or found.path.resolve() == path]
    if not matches:
        raise NotFoundError(f"{folder} has no log of {log}; leave out the name to list its logs")
    if len(matches) > 1:
        raise ConflictError(f"{log} has several logs; name one of {', '.join(str(found.path) for found in matches)}")
    batches = (batch if offsets else batch.drop_columns([OFFSET_COLUMN]) for batch in matches[0].changes())
    if (first := next(batches, None)) is None:
        raise NotFoundError(f"the log at {matches[0].path} holds no rows")
    output.write(first.schema, chain([first], batches))
