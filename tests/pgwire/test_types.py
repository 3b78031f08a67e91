import pytest

from rtd.format.types import parse_field
from rtd.pgwire.types import BY_OID, column_of, table_column
from tests.support.postgres import Postgres

TABLE_TYPES = {
    "TINYINT": "smallint",
    "FLOAT": "real",
    "DECIMAL(38, 10)": "numeric(38,10)",
    "STRING": "text",
    "VARCHAR(20)": "character varying(20)",
    "VARCHAR(2147483646)": "text",
    "CHAR(3)": "character(3)",
    "BINARY(4)": "bytea",
    "TIME(0)": "time(0) without time zone",
    "TIME(6)": "time(3) without time zone",
    "TIMESTAMP(3)": "timestamp(3) without time zone",
    "TIMESTAMP_LTZ(6)": "timestamp with time zone",
    "TIMESTAMP(9)": "text",
    "ARRAY<VARCHAR(5)>": "character varying(5)[]",
    "ARRAY<DECIMAL(4, 1)>": "numeric(4,1)[]",
    "ARRAY<ARRAY<INT>>": "json",
    "ARRAY<ROW<a INT>>": "json",
    "MULTISET<STRING>": "json",
    "MAP<INT, INT>": "json",
}


@pytest.fixture(scope="module")
def connection():
    with Postgres(fsync="off") as server, server.connect() as connection:
        yield connection


def test_types_are_postgresqls_and_tables_are_described_in_them(connection):
    query = "SELECT oid, typname, format_type(oid, NULL), typlen, typarray FROM pg_type WHERE oid = ANY(%s)"
    ours = {(kind.oid, kind.name, kind.sql_name, kind.size, kind.array_oid) for kind in BY_OID.values()}
    theirs = connection.execute(query, [list(BY_OID)]).fetchall()
    # An aclitem has 16 bytes from PostgreSQL 16 on.
    assert {(*row[:3], 12 if row[1] == "aclitem" else row[3], row[4]) for row in theirs} == ours

    for spelling, expected in TABLE_TYPES.items():
        field = parse_field({"name": "a", "type": spelling})
        column = table_column(field)
        found = connection.execute("SELECT format_type(%s::oid, %s::int)", [column.type.oid, column.modifier])
        assert found.fetchone() == (expected,)
        assert column.type.duckdb == column_of(field.arrow).type.duckdb
