"""A DuckDB that is kept warm and runs one query at a time, which sees the given tables and nothing else.

It is locked away from files, the network and extensions, and its settings are locked. Each query gets a connection of
its own, and all that it could leave behind ends with that. Every call blocks.
"""

import shutil
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from rtd.codecs.casting.names import without_repeats
from rtd.errors import RtdError, TooLargeError
from rtd.sql.failures import has_broken_duckdb, translate
from rtd.sql.parsing import Query, parse
from rtd.sql.pushdown import DuckSource, start_query
from rtd.sql.statement import Dialect
from rtd.units import format_size

_BATCH_ROWS = 16_384
_MEASURE_INTERVAL_S = 0.1
# This tells this process's spill folders from those that a crash left.
_PROCESS = uuid.uuid4().hex


@dataclass(frozen=True)
class Setup:
    """All that is fixed when a sandbox opens. Only a query with the same setup can use it again."""

    dialect: Dialect
    time_zone: str
    memory_bytes: int
    threads: int
    spill_root: Path
    spill_bytes: int
    """With none, a query that passes its memory fails at once."""


@dataclass(frozen=True)
class BoundQuery:
    text: str
    parameters: Mapping[str, object]
    sources: Mapping[str, pa.Table | DuckSource]
    """What DuckDB reads under each name."""


class Sandbox:
    """One thread calls `parse`, `describe`, `explain`, or `start` and then `next_batch`. After each it calls `end`.

    Only that thread changes the sandbox. Any other may call `interrupt`.
    """

    def __init__(self, setup: Setup) -> None:
        self.setup = setup
        self.is_reusable = True
        self.used_bytes = 0
        """DuckDB's memory, as `measure` last found it."""
        self.batch_bytes = 0
        """The size of the latest batch."""
        self._spill = setup.spill_root / f"{_PROCESS}-{uuid.uuid4().hex}"
        self._database: duckdb.DuckDBPyConnection | None = None
        self._connection: duckdb.DuckDBPyConnection | None = None
        self._reader: pa.RecordBatchReader | None = None
        self._schema = pa.schema([])
        self._failure: RtdError | None = None
        self._measured_at = 0.0

    @property
    def is_open(self) -> bool:
        return self._database is not None

    @property
    def has_query(self) -> bool:
        return self._connection is not None or self._reader is not None or self._failure is not None

    def parse(self, text: str) -> Query:
        def serialize(sql: str) -> str:
            return str(self.open().execute("SELECT json_serialize_sql(?)", [sql]).fetchall()[0][0])

        with self._translating():
            return parse(text, self.setup.dialect, serialize)

    def describe(self, query: BoundQuery) -> pa.Schema:
        with self._translating():
            relation = self._connect(query).sql(query.text, params=dict(query.parameters) or None)
            self._reader = relation.limit(0).to_arrow_reader(1)
            return self._result_schema(self._reader.schema, relation.columns, relation.types)

    def explain(self, query: BoundQuery) -> str:
        with self._translating():
            plans = self._connect(query).execute(f"EXPLAIN {query.text}", dict(query.parameters) or None).fetchall()
            return str(plans[-1][-1])

    def start(self, query: BoundQuery) -> pa.Schema:
        with self._translating():
            self._reader, types = start_query(self._connect(query), query.text, query.parameters, _BATCH_ROWS)
            self._schema = self._result_schema(self._reader.schema, self._reader.schema.names, types)
            return self._schema

    def next_batch(self) -> pa.RecordBatch | None:
        if self._failure:
            raise self._failure
        assert self._reader is not None
        with self._translating():
            batch = next(self._reader, None)
        self.batch_bytes = 0 if batch is None else batch.get_total_buffer_size()
        if batch is None or batch.schema.equals(self._schema, check_metadata=True):
            return batch
        return pa.RecordBatch.from_arrays(batch.columns, schema=self._schema)

    def measure(self) -> None:
        if self._connection is None:
            self.used_bytes = 0
        elif time.monotonic() > self._measured_at + _MEASURE_INTERVAL_S:
            self._measured_at = time.monotonic()
            with self._translating():
                rows = self.open().execute("SELECT sum(memory_usage_bytes) FROM duckdb_memory()").fetchall()
            self.used_bytes = rows[0][0]

    def set_aside(self) -> None:
        """Free DuckDB's memory by moving the rest of the result to a file. `next_batch` reports a failure."""
        if self._connection is None or self._reader is None:
            return
        path = self._spill / "result.arrows"
        try:
            with self._translating():
                self._spill.mkdir(exist_ok=True)
                with pa.OSFile(str(path), "wb") as file, pa.ipc.new_stream(file, self._reader.schema) as writer:
                    for batch in self._reader:
                        writer.write_batch(batch)
                        if file.tell() > self.setup.spill_bytes:
                            limit = format_size(self.setup.spill_bytes)
                            raise TooLargeError(f"the result was read too slowly, and its rest passes {limit} of disk")
                self.end()
                self._reader = pa.ipc.open_stream(pa.OSFile(str(path)))
        except RtdError as error:
            self.end()
            self._failure = error

    def interrupt(self) -> None:
        if (connection := self._connection) is not None:
            with suppress(duckdb.ConnectionException):  # The query has just ended.
                connection.interrupt()

    def end(self) -> None:
        reader, self._reader = self._reader, None
        connection, self._connection = self._connection, None
        self._failure = None
        self._measured_at = 0.0
        self.used_bytes = 0
        if reader is not None:
            reader.close()
        if connection is not None:
            connection.close()
        if self.setup.spill_bytes and self._spill.exists():  # DuckDB keeps its folder for as long as it is open.
            self.is_reusable = False

    def close(self) -> None:
        self.end()
        if self._database is not None:
            self._database.close()
            self._database = None
        if self._spill.exists():
            shutil.rmtree(self._spill)

    def open(self) -> duckdb.DuckDBPyConnection:
        if self._database is not None:
            return self._database
        setup = self.setup
        if setup.spill_bytes:
            _clear_leftovers(setup.spill_root)
        database = duckdb.connect(
            config={
                "memory_limit": f"{setup.memory_bytes}B",
                "threads": setup.threads,
                "async_threads": 0,
                "temp_directory": str(self._spill) if setup.spill_bytes else "",
                "max_temp_directory_size": f"{setup.spill_bytes}B",
                # Without this, DuckDB's allocator keeps what a query has freed for as long as DuckDB is open.
                "allocator_background_threads": True,
                "autoinstall_known_extensions": False,
                "autoload_known_extensions": False,
                "python_enable_replacements": False,
                **setup.dialect.settings,
            }
        )
        for macro in setup.dialect.macros:
            database.execute(macro)
        database.execute("SET GLOBAL TimeZone = ?", [setup.time_zone])
        database.execute("SET enable_external_access = false; SET lock_configuration = true")
        self._database = database
        return database

    def _connect(self, query: BoundQuery) -> duckdb.DuckDBPyConnection:
        self._connection = self.open().cursor()
        for name, source in query.sources.items():
            self._connection.register(name, source)
            if isinstance(source, DuckSource):
                source.begin_plan()
        return self._connection

    def _result_schema(self, schema: pa.Schema, names: list[str], types: Sequence[object]) -> pa.Schema:
        # A JSON object or a data frame would keep only one of the columns that share a name.
        fields = list(map(pa.Field.with_name, schema, without_repeats(names)))
        if self.setup.dialect.marks_types:
            fields = list(map(_marked, fields, types))
        return pa.schema(fields)

    @contextmanager
    def _translating(self) -> Iterator[None]:
        try:
            yield
        except (duckdb.Error, pa.ArrowException, OSError) as error:
            if has_broken_duckdb(error):
                self.is_reusable = False
            raise translate(error) from error


def _marked(field: pa.Field, kind: object) -> pa.Field:
    return field.with_metadata({**(field.metadata or {}), "duckdb": str(kind)})


def _clear_leftovers(spill_root: Path) -> None:
    spill_root.mkdir(exist_ok=True)
    for folder in spill_root.iterdir():
        if not folder.name.startswith(_PROCESS):
            with suppress(FileNotFoundError):  # Another query was quicker.
                shutil.rmtree(folder)
