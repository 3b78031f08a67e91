"""Independent readers of Iceberg tables, behind the same two calls.

    def test_it(iceberg_readers):
        for reader in iceberg_readers.values():
            assert plain_rows(reader.read(Scan(f"{table_folder}/iceberg"))) == plain_rows(expected)

pyiceberg and Polars run in this process. ClickHouse and DuckDB each get a process, which lasts for the session.
"""

import fcntl
import json
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from unittest.mock import patch

import pyarrow as pa

from rtd.format.types import TICKS_PER_SECOND
from tests.support.s3 import Bucket

READERS = ("pyiceberg", "polars", "polars-native", "duckdb", "clickhouse")

# The extensions are built for one version of DuckDB, which is not the one that rtd's own SQL needs.
_DUCKDB_VERSION = "1.5.5"
_DUCKDB_PACKAGES = ("duckdb", "duckdb-extensions", *(f"duckdb-extension-{n}" for n in ("avro", "httpfs", "iceberg")))
_INSTALL_TIMEOUT_S = 900


class ReaderError(AssertionError):
    """DuckDB or ClickHouse refused a statement."""


class Condition(NamedTuple):
    """A comparison of a column with an Arrow scalar. `is null` and `is not null` take no value."""

    column: str
    operator: str
    value: pa.Scalar | None = None


@dataclass(frozen=True)
class Scan:
    location: str
    """A table's `iceberg` folder."""
    where: Condition | None = None
    snapshot_id: int | None = None
    s3: Bucket | None = None


def plain_rows(rows):
    """Arrow rows as sorted text, which is the same whichever Arrow types a reader chooses for the same values.

    It tells -0.0 from 0.0, takes NaN as equal to NaN, and holds dates that Python's own cannot.
    """
    columns = [[_plain(value) for value in column] for column in rows.columns]
    return sorted(repr(dict(zip(rows.column_names, row, strict=True))) for row in zip(*columns, strict=True))


def _plain(scalar):
    kind = scalar.type
    if not scalar.is_valid:
        return None
    if pa.types.is_struct(kind):
        return {name: _plain(scalar[name]) for name in kind.names}
    if pa.types.is_nested(kind):
        return [_plain(item) for item in scalar.values]
    if pa.types.is_timestamp(kind):
        return f"{scalar.value * (10**9 // TICKS_PER_SECOND[kind.unit])} ns"
    if pa.types.is_date32(kind):
        return f"{scalar.value} days"
    value = scalar.as_py()
    return value.encode() if isinstance(value, str) else value  # ClickHouse has one type for text and bytes.


def pyiceberg_properties(s3):
    if s3 is None:
        return {}
    return {
        "s3.endpoint": s3.endpoint,
        "s3.access-key-id": s3.env["AWS_ACCESS_KEY_ID"],
        "s3.secret-access-key": s3.env["AWS_SECRET_ACCESS_KEY"],
        "s3.region": s3.env["AWS_DEFAULT_REGION"],
    }


class PyIceberg:
    def read(self, scan):
        return self.plan(scan).to_arrow()

    def count(self, scan):
        return self.plan(scan).count()

    def plan(self, scan):
        """pyiceberg's own scan, whose `plan_files` shows what the bounds have pruned."""
        from pyiceberg.table import StaticTable

        table = StaticTable.from_metadata(scan.location, pyiceberg_properties(scan.s3))
        return table.scan(self._expression(scan.where), snapshot_id=scan.snapshot_id)

    @staticmethod
    def _expression(where):
        from pyiceberg import expressions

        if where is None:
            return expressions.AlwaysTrue()
        if where.value is None:
            return (expressions.IsNull if where.operator == "is null" else expressions.NotNull)(where.column)
        comparison = {"=": expressions.EqualTo, "<": expressions.LessThan, ">": expressions.GreaterThan}
        is_temporal = pa.types.is_temporal(where.value.type)
        return comparison[where.operator](where.column, where.value.value if is_temporal else where.value.as_py())


class Polars:
    """It plans a scan with `pyiceberg`, or with its own `plugin`."""

    def __init__(self, planner):
        self._planner = planner

    def read(self, scan):
        return self._collect(scan, lambda frame: frame).to_arrow()

    def count(self, scan):
        import polars as pl

        return self._collect(scan, lambda frame: frame.select(pl.len())).item()

    def _collect(self, scan, select):
        import polars as pl

        with patch.dict(os.environ, POLARS_ICEBERG_PLANNER=self._planner):
            options = pyiceberg_properties(scan.s3) or None
            frame = pl.scan_iceberg(scan.location, snapshot_id=scan.snapshot_id, storage_options=options)
            return select(frame.filter(self._expression(scan.where)) if scan.where else frame).collect()

    @staticmethod
    def _expression(where):
        import polars as pl

        column = pl.col(where.column)
        if where.value is None:
            return column.is_null() if where.operator == "is null" else column.is_not_null()
        return {"=": column.eq, "<": column.lt, ">": column.gt}[where.operator](pl.lit(where.value.as_py()))


class _SqlReader:
    """An engine in a process of its own. Subclasses spell its tables and its values."""

    def __init__(self, process):
        self._process = process

    def read(self, scan):
        return self._select("*", scan)

    def count(self, scan):
        return self._select("count(*)", scan)[0][0].as_py()

    def sql(self, statement):
        """The rows of any statement, or `None` if it has none."""
        self._process.stdin.write(json.dumps(statement).encode() + b"\n")
        self._process.stdin.flush()
        line = self._process.stdout.readline()
        assert line, f"the reader's process has ended, at: {statement}"
        if isinstance(reply := json.loads(line), str):
            raise ReaderError(f"{reply}\nin: {statement}")
        return pa.ipc.open_stream(self._process.stdout.read(reply)).read_all() if reply else None

    def _where(self, where):
        if where is None:
            return ""
        value = "" if where.value is None else self._literal(where.value)
        column = self._quoted(where.column, '"')
        return f"WHERE {column} {where.operator} {value}"

    def _quoted(self, text, quote="'"):
        return quote + text.replace(quote, 2 * quote) + quote


class DuckDb(_SqlReader):
    def _select(self, what, scan):
        if scan.s3:
            env = scan.s3.env
            self.sql(
                f"CREATE OR REPLACE SECRET s3 (TYPE s3, ENDPOINT '{scan.s3.endpoint.removeprefix('http://')}', "
                f"KEY_ID '{env['AWS_ACCESS_KEY_ID']}', SECRET '{env['AWS_SECRET_ACCESS_KEY']}', "
                f"REGION '{env['AWS_DEFAULT_REGION']}', URL_STYLE 'path', USE_SSL false)"
            )
        snapshot = "" if scan.snapshot_id is None else f", snapshot_from_id = {scan.snapshot_id}"
        table = f"iceberg_scan({self._quoted(scan.location)}{snapshot})"
        return self.sql(f"SELECT {what} FROM {table} {self._where(scan.where)}")

    def _literal(self, value):
        """DuckDB gives quoted text the type of the column that it is compared with."""
        if pa.types.is_binary(value.type):
            return self._quoted("".join(f"\\x{byte:02x}" for byte in value.as_py()))
        return self._quoted(_text(value))


class ClickHouse(_SqlReader):
    def _select(self, what, scan):
        table = f"icebergLocal({self._quoted(scan.location.removeprefix('file://'))})"
        if scan.s3:
            url = f"{scan.s3.endpoint}/{scan.location.removeprefix('s3://')}"
            arguments = (url, scan.s3.env["AWS_ACCESS_KEY_ID"], scan.s3.env["AWS_SECRET_ACCESS_KEY"])
            table = f"icebergS3({', '.join(map(self._quoted, arguments))})"
        snapshot = "" if scan.snapshot_id is None else f"SETTINGS iceberg_snapshot_id = {scan.snapshot_id}"
        return self.sql(f"SELECT {what} FROM {table} {self._where(scan.where)} {snapshot}")

    def _literal(self, value):
        if pa.types.is_binary(value.type):
            return f"unhex('{value.as_py().hex()}')"
        if pa.types.is_timestamp(value.type):
            return f"fromUnixTimestamp64Micro({value.value})"
        return self._quoted(_text(value))

    def _quoted(self, text, quote="'"):
        return super()._quoted(text.replace("\\", "\\\\"), quote)


def _text(value):
    return format(value.as_py(), "f") if pa.types.is_decimal(value.type) else value.cast(pa.string()).as_py()


@contextmanager
def open_readers(folder):
    """Yield each of `READERS` by its name. ClickHouse reads only the local tables that are below `folder`."""
    with ExitStack() as processes:

        def start(python, engine):
            command = [python, "-I", Path(__file__).with_name("iceberg_sql.py"), engine]
            process = subprocess.Popen(command, cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            return processes.enter_context(process)

        yield {
            "pyiceberg": PyIceberg(),
            "polars": Polars("pyiceberg"),
            "polars-native": Polars("plugin"),
            "duckdb": DuckDb(start(duckdb_python(), "duckdb")),
            "clickhouse": ClickHouse(start(sys.executable, "clickhouse")),
        }


def duckdb_python():
    """The Python that has DuckDB with its extensions. The first call installs it under ~/.cache/rtd-readers."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "rtd-readers"
    cache.mkdir(parents=True, exist_ok=True)
    name = f"duckdb-{_DUCKDB_VERSION}-{sys.implementation.cache_tag}"
    python = cache / name / "bin/python"
    finished = cache / name / "finished"
    with (cache / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (finished.exists() and python.exists()):
            packages = [f"{package}=={_DUCKDB_VERSION}" for package in _DUCKDB_PACKAGES]
            _run(sys.executable, "-m", "venv", "--clear", cache / name)
            _run(python, "-I", "-m", "pip", "install", "--quiet", "--no-compile", *packages, "pyarrow")
            finished.touch()
    return python


def _run(*command):
    ran = subprocess.run(command, capture_output=True, text=True, timeout=_INSTALL_TIMEOUT_S)
    if ran.returncode != 0:
        raise RuntimeError(f"Cannot install DuckDB. `{' '.join(map(str, command))}` failed:\n{ran.stdout}{ran.stderr}")
