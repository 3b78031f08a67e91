"""rtd and PostgreSQL with the same tables, and a way to ask either for all that a client can see of a statement."""

from typing import NamedTuple

import psycopg
import pytest
from psycopg.adapt import Transformer
from psycopg.generators import execute
from psycopg.pq import DiagnosticField, ExecStatus

from tests.support.postgres import Postgres

TABLES = """
set time zone 'America/New_York';
create table t (
    id int primary key, n int, small smallint, big bigint, price numeric(10, 2), ratio float8, name text,
    code varchar(5), flag boolean, day date, at timestamp, moment timestamptz, tags int[]
);
insert into t values
    (1, 10, 1, 9000000000000000000, 1.25, 0.5, 'Ann', 'ab', true, '2020-03-08', '2020-03-08 01:30:15.123456',
     '2020-03-08 12:00:00.5+00', '{1,2}'),
    (2, 20, 1, 9000000000000000001, 20.10, 2.5, 'Bob', 'CD', false, '2021-01-03', '2021-01-03 23:59:59',
     '2021-07-01 02:00+00', '{3,NULL}'),
    (3, 35, 2, -5, -3.33, -1, 'é_%', '', true, '1999-12-31', '1969-12-31 23:59:58.5', '2020-11-01 06:30+00', '{}');
insert into t (id) values (4);
create table u (id int primary key, label text);
insert into u values (1, 'one'), (2, 'two'), (9, 'nine')
"""


class Answer(NamedTuple):
    state: str | None = None
    parameters: list | None = None
    columns: list | None = None
    rows: list | None = None
    status: bytes | None = None


class Peer:
    def __init__(self, connection):
        self.connection = connection
        self.complaint = None

    def ask(self, text, values=()):
        """Prepares, describes and runs it. Rows are sorted unless the statement ends with an order of its own."""
        session = self.connection.pgconn
        self.complaint = None
        result = self._outcome(session.send_prepare, text.encode())
        if result.status != ExecStatus.FATAL_ERROR:
            described = self._outcome(session.send_describe_prepared)
            result = self._outcome(
                session.send_query_prepared, [None if value is None else value.encode() for value in values]
            )
        if result.status == ExecStatus.FATAL_ERROR:
            self.complaint = result.error_message.decode()
            return Answer(result.error_field(DiagnosticField.SQLSTATE).decode())
        loader = Transformer(self.connection)
        loader.set_pgresult(result)
        rows = loader.load_rows(0, result.ntuples, tuple)
        if ")" in text.rpartition("order by")[2] or "order by" not in text:
            rows.sort(key=lambda row: [(value is None, str(value).rstrip("0.")) for value in row])
        parameters = [described.param_type(at) for at in range(described.nparams)]
        columns = [(described.fname(at), described.ftype(at)) for at in range(described.nfields)]
        return Answer(None, parameters, columns, rows, result.command_status)

    def _outcome(self, send, *arguments):
        """Some of libpq's blocking calls keep the GIL, which the server in this process needs."""
        send(b"", *arguments)
        return self.connection.wait(execute(self.connection.pgconn))[-1]


def _filled(connection):
    for statement in TABLES.split(";"):
        connection.execute(statement)
    return Peer(connection)


@pytest.fixture(scope="module")
def ours(server):
    with psycopg.connect(server.postgres_url, autocommit=True) as connection:
        yield _filled(connection)


@pytest.fixture(scope="module")
def theirs():
    with Postgres(fsync="off") as postgres, postgres.connect() as connection:
        yield _filled(connection)
