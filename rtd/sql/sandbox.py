"""A DuckDB of its own for one query, which sees the given tables and nothing else. Every call blocks.

DuckDB is locked away from files, the network and extensions. A screen of the query's tree, from DuckDB's own parser,
closes what that leaves open: its settings and catalog, its spill folder, and the functions that run text as a query.
"""

import json
import re
import shutil
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from rtd.codecs.casting.names import without_repeats
from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.sql.pushdown import quote
from rtd.sql.statement import DUCKDB, Dialect, Parameters, Reference
from rtd.units import KIB, format_size

QUERY_LENGTH_MAX = 256 * KIB
_BATCH_ROWS = 16_384
# Names without a database get a schema that no database of rtd's can be called.
_BARE_NAMES = '"bare names"'
# This tells this process's spill folders from those that a crash left.
_PROCESS = uuid.uuid4().hex

TABLE_FUNCTIONS = ("generate_series", "json_each", "json_tree", "range", "unnest")
_QUERY_NODES = {"SELECT_NODE", "SET_OPERATION_NODE", "RECURSIVE_CTE_NODE", "CTE_NODE"}
_REFUSED_FUNCTIONS = {"current_setting", "getenv", "getvariable", "json_serialize_plan", "sleep_ms", "write_log"}
_ONE_SELECT = "rtd runs one SELECT at a time, and no other statement"


@dataclass(frozen=True)
class Limits:
    memory_bytes: int
    threads: int
    spill_root: Path
    spill_bytes: int


class Sandbox:
    """The query's thread calls `open`, `screen`, `start`, `next_batch` and `close`, in that order.

    Only that thread changes the sandbox. Any other may call `interrupt`.
    """

    _text: str
    _names: list[str]

    def __init__(self, limits: Limits) -> None:
        self._limits = limits
        self._spill = limits.spill_root / f"{_PROCESS}-{uuid.uuid4().hex}"
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._reader: pa.RecordBatchReader | None = None

    def open(self, dialect: Dialect = DUCKDB, time_zone: str = "UTC") -> None:
        self._limits.spill_root.mkdir(exist_ok=True)
        for folder in self._limits.spill_root.iterdir():
            if not folder.name.startswith(_PROCESS):
                with suppress(FileNotFoundError):  # Another query was quicker.
                    shutil.rmtree(folder)
        self._connection = duckdb.connect(
            config={
                "memory_limit": f"{self._limits.memory_bytes}B",
                "threads": self._limits.threads,
                "temp_directory": str(self._spill),
                "max_temp_directory_size": f"{self._limits.spill_bytes}B",
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                **dialect.settings,
            }
        )
        for macro in dialect.macros:
            self._connection.execute(macro)
        self._connection.execute("SET GLOBAL TimeZone = ?", [time_zone])
        self._connection.execute(
            f"CREATE SCHEMA {_BARE_NAMES}; USE {_BARE_NAMES}; "
            "SET enable_progress_bar = false; SET enable_external_access = false; SET lock_configuration = true"
        )

    def screen(self, text: str) -> list[Reference]:
        """Take the query if it may run, and return the tables that it names."""
        assert self._connection is not None
        if len(text) > QUERY_LENGTH_MAX:
            raise TooLargeError(f"the query is longer than the limit of {QUERY_LENGTH_MAX:,} characters")
        if found := re.search("[\0\ud800-\udfff]", text):
            raise InvalidInputError(f"the query is not valid text at character {found.start() + 1}")
        try:
            with self._translating():
                self._text = _quote_default(text)
                ((tree,),) = self._connection.execute("SELECT json_serialize_sql(?)", [self._text]).fetchall()
            return screen(json.loads(tree))
        except RecursionError:
            raise TooLargeError("the query nests too deeply") from None

    def start(self, views: Mapping[Reference, object], parameters: Parameters = ()) -> pa.Schema:
        assert self._connection is not None
        with self._translating():
            for number, (reference, dataset) in enumerate(views.items()):
                self._connection.register(f"source {number}", dataset)
                if len(reference) > 1:
                    self._connection.execute(f"CREATE SCHEMA IF NOT EXISTS {quote(reference[0])}")
                self._connection.execute(f'CREATE VIEW {".".join(map(quote, reference))} AS FROM "source {number}"')
            self._reader = self._connection.sql(self._text, params=parameters or None).to_arrow_reader(_BATCH_ROWS)
            # A JSON object or a data frame would keep only one of the columns that share a name.
            self._names = without_repeats(self._reader.schema.names)
            return pa.schema(map(pa.Field.with_name, self._reader.schema, self._names))

    def next_batch(self) -> pa.RecordBatch | None:
        assert self._reader is not None
        with self._translating():
            batch = next(self._reader, None)
        return None if batch is None else batch.rename_columns(self._names)

    def interrupt(self) -> None:
        if self._connection is not None:
            self._connection.interrupt()

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
        if self._connection is not None:
            self._connection.close()
        self._connection = None
        self._reader = None
        if self._spill.exists():
            shutil.rmtree(self._spill)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        """Once rows flow, DuckDB's errors come through Arrow's C stream, which keeps their text but not their type."""
        try:
            yield
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            message = str(error).partition("\n\nLINE ")[0].strip()
            if message.startswith("Out of Memory Error"):
                memory = format_size(self._limits.memory_bytes)
                spill = format_size(self._limits.spill_bytes)
                raise TooLargeError(
                    f"the query needs more than its {memory} of memory and {spill} of disk; "
                    "narrow it, or give the engine more memory"
                ) from error
            raise InvalidInputError(message) from error


def _quote_default(text: str) -> str:
    """`default.orders` is how rtd lists a table, but DEFAULT is a reserved word."""
    if "default" not in text.lower():
        return text
    encoded = text.encode()
    for start, kind in reversed(duckdb.tokenize(text)):
        if kind != duckdb.token_type.string_const and encoded[start : start + 8].lower() == b"default.":
            encoded = encoded[:start] + b'"default".' + encoded[start + 8 :]
    return encoded.decode()


def screen(parsed: dict[str, Any]) -> list[Reference]:
    """The tables that the query reads, given the output of `json_serialize_sql`. Raises if it may not run."""
    if parsed["error"] and parsed["error_type"] == "parser":
        raise InvalidInputError(f"the query is not valid SQL: {parsed['error_message']}")
    if parsed["error"] or len(parsed["statements"]) != 1:
        raise InvalidInputError(_ONE_SELECT)
    return list(dict.fromkeys(_references(parsed["statements"], frozenset())))


def _references(tree: object, defined: frozenset[str]) -> Iterator[Reference]:
    """`defined` holds the names that a WITH has given at this place. Any other name must be a table of rtd's."""
    if isinstance(tree, list):
        for item in tree:
            yield from _references(item, defined)
    if not isinstance(tree, dict):
        return
    _check(tree)
    if tree.get("type") == "BASE_TABLE":
        reference = tuple(tree["qualified_name"]["path"])
        if len(reference) > 1 or _folded(reference[0]) not in defined:
            yield reference
    for entry in tree.get("cte_map", {}).get("map", ()):
        yield from _references(entry["value"], defined)
        defined |= {_folded(entry["key"])}
    for key, child in tree.items():
        if key == "right" and tree.get("type") == "RECURSIVE_CTE_NODE":
            yield from _references(child, defined | {_folded(tree["cte_name"])})
        elif key != "cte_map":
            yield from _references(child, defined)


def _check(node: dict[str, Any]) -> None:
    kind = node.get("type")
    if isinstance(kind, str) and kind.endswith("_NODE") and kind not in _QUERY_NODES:
        raise InvalidInputError(_ONE_SELECT)
    if kind == "SHOW_REF" and not node["query"]:
        raise InvalidInputError(f"{_ONE_SELECT}; `rtd tables` and `rtd describe` show what there is")
    if kind == "TABLE_FUNCTION" and (name := node["function"].get("function_name", "")).lower() not in TABLE_FUNCTIONS:
        raise UnsupportedError(f"a query cannot use {name}; it can read rtd's tables and {', '.join(TABLE_FUNCTIONS)}")
    if (name := node.get("function_name", "").lower()) in _REFUSED_FUNCTIONS or name.startswith("pg_"):
        raise UnsupportedError(f"a query cannot use {name}")


def _folded(name: str) -> str:
    """DuckDB ignores the case of ASCII letters only."""
    return name.encode().lower().decode()
