"""The command that loads files."""

import dataclasses
import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from typing import Annotated, Any

from typer import Argument, Option

from rtd.cli.connection import TableName, Url, open_database, split_names, split_pairs
from rtd.cli.terminal import Yes
from rtd.codecs import media
from rtd.errors import InvalidInputError


class InputFormat(StrEnum):
    CSV = "csv"
    TSV = "tsv"
    JSON = "json"
    JSONL = "jsonl"
    ARROW = "arrow"
    PARQUET = "parquet"
    DEBEZIUM = "debezium"

    @property
    def media_type(self) -> str:
        return media.NDJSON if self is InputFormat.JSONL else str(getattr(media, self.name))


def _valued(metavar: str, help: str, *flags: str) -> Any:
    return Option(*flags, metavar=metavar, help=help, show_default=False)


class _NoPandas:
    """An import hook that says pandas is not installed."""

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "pandas":
            raise ModuleNotFoundError("a load has no use for pandas")


@contextmanager
def _without_pandas() -> Iterator[None]:
    """If pandas is installed, Arrow imports it just to see that a list is no Series. That takes a third of a second."""
    finder = _NoPandas()
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)


def write(
    table: TableName,
    files: Annotated[list[str] | None, Argument(metavar="[FILE]...", help="None, or -, is standard input.")] = None,
    create: Annotated[bool, Option("--create", help="If the table is missing, make it to fit the files.")] = False,
    key: Annotated[str | None, _valued("A,B", "With --create: the primary key. Without one, writes append.")] = None,
    partition_by: Annotated[str | None, _valued("A,B", "With --create: the partition columns.")] = None,
    option: Annotated[list[str] | None, _valued("KEY=VALUE", "With --create: a table option. Repeatable.")] = None,
    types: Annotated[list[str] | None, _valued("COLUMN=TYPE", "A new column's type. Repeatable.", "--type")] = None,
    evolve: Annotated[bool, Option("--evolve", help="Add columns and widen types as the files need.")] = False,
    delete: Annotated[bool, Option("--delete", help="Delete the rows with these keys.")] = False,
    replace: Annotated[bool, Option("--replace", help="Swap these rows for the table's, all at once.")] = False,
    where: Annotated[str | None, _valued("SQL", "With --replace: only the rows that meet this condition.")] = None,
    allow_empty: Annotated[bool, Option("--allow-empty", help="With --replace: take input without rows.")] = False,
    yes: Yes = False,
    resume: Annotated[str | None, _valued("ID", "Continue an interrupted load of the same files.")] = None,
    format: Annotated[InputFormat | None, Option(help="[default: by content and name]", show_default=False)] = None,
    delimiter: Annotated[str | None, _valued("CHAR", "One character, or tab. [default: detected]")] = None,
    encoding: Annotated[str | None, _valued("NAME", "Such as cp1252. [default: UTF-8 or UTF-16]")] = None,
    skip_rows: Annotated[int | None, _valued("N", "Lines above the header. [default: detected]")] = None,
    skip_footer: Annotated[int | None, _valued("N", "Lines below the last row.")] = None,
    names: Annotated[str | None, _valued("A,B", "The columns of a file without a header.")] = None,
    null: Annotated[list[str] | None, _valued("TEXT", "Null's spelling, in place of NA and NULL. Repeatable.")] = None,
    decimal: Annotated[str | None, _valued(".|,", "The decimal mark. [default: detected]")] = None,
    date_order: Annotated[str | None, _valued("dmy|mdy", "How to read 01/02/2024. [default: detected]")] = None,
    time_zone: Annotated[str | None, _valued("ZONE", "The zone of timestamps that have none, such as UTC.")] = None,
    time_unit: Annotated[str | None, _valued("UNIT", "Of epoch numbers: s, ms, us or ns; or as us,born=ms.")] = None,
    cut_digits: Annotated[bool, Option("--cut-digits", help="Cut times to their column's precision.")] = False,
    trim: Annotated[bool, Option("--trim", help="Drop the spaces around CSV text.")] = False,
    no_quotes: Annotated[bool, Option("--no-quotes", help="Read CSV quotes as ordinary characters.")] = False,
    ignore_unknown: Annotated[bool, Option("--ignore-unknown", help="Leave out columns that the table lacks.")] = False,
    decimal_mode: Annotated[str | None, _valued("MODE", "Debezium: precise or string.")] = None,
    binary_mode: Annotated[str | None, _valued("MODE", "Debezium: base64, base64-url-safe or hex.")] = None,
    placeholder: Annotated[str | None, _valued("TEXT", "Debezium: its unavailable.value.placeholder.")] = None,
    ignore_truncates: Annotated[bool, Option("--ignore-truncates", help="Debezium: pass truncates by.")] = False,
    url: Url = None,
) -> None:
    """Load CSV, TSV, JSON, JSON Lines, Parquet, Arrow or Debezium files, compressed or not.

    Every file is checked whole before a table is created or a row is sent.
    """
    # What the imports make lasts until the end, so collecting it now and at exit would waste a fifth of a second.
    gc.disable()
    from rtd.allocator import tune_malloc
    from rtd.cli.loading.creation import Creation
    from rtd.cli.loading.events import EventLoad
    from rtd.cli.loading.load import Load
    from rtd.cli.loading.replacing import ReplacingLoad
    from rtd.codecs.decoding import ReadOptions
    from rtd.sources.debezium import EventOptions

    gc.freeze()
    gc.enable()
    tune_malloc()
    if not create and (key or partition_by or option or (types and not evolve)):
        raise InvalidInputError("--key, --partition-by, --option and --type describe a new table; add --create")
    if not replace and (where is not None or allow_empty):
        raise InvalidInputError("--where and --allow-empty need --replace")
    if where is not None and not where.strip():
        raise InvalidInputError("--where is empty; to replace every row, leave it out")
    if replace and (delete or format is InputFormat.DEBEZIUM):
        raise InvalidInputError("--replace does not go with --delete or --format debezium")
    if replace and resume is not None:
        raise InvalidInputError("an interrupted --replace leaves nothing to go on from; run it again without --resume")
    if create and delete:
        raise InvalidInputError("--delete needs a table that exists; leave out --create")
    if evolve and (delete or ignore_unknown or format is InputFormat.DEBEZIUM):
        raise InvalidInputError("--evolve does not go with --delete, --ignore-unknown or --format debezium")
    options = ReadOptions(
        delimiter=delimiter,
        encoding=encoding,
        skip_rows=skip_rows,
        skip_footer=skip_footer,
        names=tuple(split_names(names)) or None,
        null=tuple(null) if null else None,
        decimal=decimal,
        date_order=date_order,
        time_zone=time_zone,
        time_unit=None if format is InputFormat.DEBEZIUM else time_unit,
        cut_digits=cut_digits,
        trim=trim,
        no_quotes=no_quotes,
        ignore_unknown=ignore_unknown,
    )
    creation = Creation(
        split_names(key),
        split_names(partition_by),
        split_pairs(option, "bucket=8"),
        split_pairs(types, "zip=STRING"),
        evolve,
        makes_table=create,
    )
    media_type = format.media_type if format else None
    load = Load(table, options, media_type, delete, creation if create or types else None, evolve=evolve)
    if replace:
        load = ReplacingLoad(
            table, options, media_type, False, load.creation, where, allow_empty, yes, url, evolve=evolve
        )
    event_options = EventOptions(
        decimal_mode=decimal_mode,
        binary_mode=binary_mode,
        time_unit=time_unit if format is InputFormat.DEBEZIUM else None,
        placeholder=EventOptions.placeholder if placeholder is None else placeholder,
        ignore_truncates=ignore_truncates,
    )
    if format is InputFormat.DEBEZIUM:
        if delete or options != ReadOptions(time_zone=time_zone, ignore_unknown=ignore_unknown):
            raise InvalidInputError("--delete and the flags for reading text do not apply to --format debezium")
        event_options = dataclasses.replace(event_options, time_zone=time_zone, ignore_unknown=ignore_unknown)
        load = EventLoad(table, options, format.media_type, False, load.creation, event_options, url)
    elif given := event_options.to_query():
        raise InvalidInputError(f"--{min(given)} needs --format debezium")
    with _without_pandas(), open_database(url) as db:
        load.run(db, files or ["-"], resume)
