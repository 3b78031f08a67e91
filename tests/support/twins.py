"""rtd and PostgreSQL with the same tables, so that one test can ask both."""

import subprocess
from contextlib import contextmanager
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote, urlsplit

import psycopg
import sqlalchemy as sa
from psycopg import sql

from tests.support.daemon import clean_environment, running_server
from tests.support.http import Http
from tests.support.postgres import Postgres, find_programs
from tests.support.prerequisites import require


class Column(NamedTuple):
    name: str
    rtd_type: str
    postgres_type: str
    comment: str | None = None


class Table(NamedTuple):
    schema: str
    name: str
    columns: list[Column]
    key: tuple[str, ...] = ()


ODD_COLUMN = 'it\'s "odd", 100%'
TABLES = [
    Table(
        "default",
        "orders",
        [
            Column("id", "BIGINT", "bigint", "The number on the receipt"),
            Column("customer", "VARCHAR(20) NOT NULL", "varchar(20) NOT NULL"),
            Column("total", "DECIMAL(10, 2)", "numeric(10, 2)", "In euros"),
            Column("placed", "TIMESTAMP(6) WITH LOCAL TIME ZONE", "timestamptz"),
            Column("tags", "ARRAY<STRING>", "text[]"),
        ],
        ("id",),
    ),
    Table("default", "events", [Column("at", "TIMESTAMP(3)", "timestamp(3)"), Column("what", "STRING", "text")]),
    Table(
        "shop",
        "lines",
        [Column("line", "INT", "int"), Column("order", "BIGINT", "bigint"), Column("price", "DOUBLE", "float8")],
        ("order", "line"),
    ),
    Table(
        "shop",
        "kinds",
        [
            Column("flag", "BOOLEAN", "boolean"),
            Column("tiny", "TINYINT", "smallint"),
            Column("small", "SMALLINT", "smallint"),
            Column("single", "FLOAT", "real"),
            Column("code", "CHAR(3)", "char(3)"),
            Column("bytes", "BYTES", "bytea"),
            Column("day", "DATE", "date"),
            Column("clock", "TIME(3)", "time(3)"),
            Column("amounts", "ARRAY<DECIMAL(5, 1)>", "numeric(5, 1)[]"),
            Column("days", "ARRAY<DATE>", "date[]"),
            Column("labels", "MAP<STRING, INT>", "json"),
        ],
    ),
    Table("Büro", "Odd-Name", [Column("Key", "INT", "int"), Column(ODD_COLUMN, "STRING", "text", "it's")], ("Key",)),
]


@dataclass(frozen=True)
class Twin:
    """In both, the user and the database are called `rtd`, and a session starts in the schema `default`."""

    url: str
    http: Http | None = None
    """rtd's own interface, which PostgreSQL lacks."""

    @property
    def jdbc_url(self):
        parts = urlsplit(self.url)
        query = f"user=rtd&password={parts.password or ''}&{parts.query}"
        return f"jdbc:postgresql://{parts.hostname}:{parts.port}/rtd?{query}"

    def connect(self):
        return psycopg.connect(self.url, autocommit=True, cursor_factory=psycopg.RawCursor)

    def engine(self, driver):
        return sa.create_engine(self.url.replace("postgresql:", f"postgresql+{driver}:"), poolclass=sa.NullPool)

    def psql(self, *commands, flags=(), input="", version=None):
        """What psql prints for commands, which must succeed."""
        programs = find_programs(version)
        require(programs, "needs PostgreSQL's programs; see docs/testing.md")
        arguments = [programs / "psql", "-XA", "-v", "ON_ERROR_STOP=1", *flags, *(f"-c{one}" for one in commands)]
        options = {"env": clean_environment() | {"LC_ALL": "C.UTF-8"}, "input": input, "timeout": 60}
        done = subprocess.run([*arguments, self.url], capture_output=True, text=True, check=False, **options)
        assert done.returncode == 0, done.stderr
        return done.stdout


def create_in_rtd(http, tables):
    for table in tables:
        columns = [{"name": one.name, "type": one.rtd_type, "description": one.comment} for one in table.columns]
        path = f"/v1/tables/{quote(table.schema)}.{quote(table.name)}"
        http.put(path, json={"columns": columns, "primary_key": table.key}).ok()


@contextmanager
def rtd_twin(folder):
    with running_server(folder, postgres=True) as server:
        create_in_rtd(server.http, TABLES)
        yield Twin(server.postgres_url, server.http)


@contextmanager
def postgres_twin():
    with Postgres(fsync="off", search_path='"default"', timezone="UTC") as server:
        with server.connect() as connection:
            connection.execute(sql.SQL("CREATE USER rtd PASSWORD {}").format(server.password))
            connection.execute("CREATE DATABASE rtd OWNER rtd")
        twin = Twin(server.url("rtd", "rtd"))
        with twin.connect() as connection:
            connection.execute("DROP SCHEMA public")
            for table in TABLES:
                _create_in_postgres(connection, table)
        yield twin


def _create_in_postgres(connection, table):
    def quoted(*parts):
        return sql.Identifier(*parts).as_string()

    name = quoted(table.schema, table.name)
    parts = [f"{quoted(column.name)} {column.postgres_type}" for column in table.columns]
    if table.key:
        parts.append(f"PRIMARY KEY ({', '.join(map(quoted, table.key))})")
    connection.execute(f"CREATE SCHEMA IF NOT EXISTS {quoted(table.schema)}")
    connection.execute(f"CREATE TABLE {name} ({', '.join(parts)})")
    for column in table.columns:
        connection.execute(f"COMMENT ON COLUMN {name}.{quoted(column.name)} IS {sql.quote(column.comment)}")
