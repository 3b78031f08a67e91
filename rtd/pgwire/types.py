"""The types of PostgreSQL that rtd speaks, and which of them stands for each of Arrow's."""

from dataclasses import dataclass

import pyarrow as pa


@dataclass(frozen=True)
class PgType:
    oid: int
    name: str
    """As `pg_type` has it, such as `int4`."""
    sql_name: str
    """As `format_type` gives it, such as `integer`."""
    size: int
    """The bytes of a binary value, or -1 if that varies."""
    duckdb: str
    """The type of DuckDB's that holds its values."""
    array_oid: int = 0
    element: "PgType | None" = None

    @property
    def array(self) -> "PgType":
        """An array of arrays has the same type as one of their elements."""
        return self if self.element else BY_OID[self.array_oid]


BOOL = PgType(16, "bool", "boolean", 1, "BOOLEAN", 1000)
BYTEA = PgType(17, "bytea", "bytea", -1, "BLOB", 1001)
CHAR = PgType(18, "char", '"char"', 1, "VARCHAR", 1002)
NAME = PgType(19, "name", "name", 64, "VARCHAR", 1003)
INT8 = PgType(20, "int8", "bigint", 8, "BIGINT", 1016)
INT2 = PgType(21, "int2", "smallint", 2, "SMALLINT", 1005)
INT4 = PgType(23, "int4", "integer", 4, "INTEGER", 1007)
TEXT = PgType(25, "text", "text", -1, "VARCHAR", 1009)
OID = PgType(26, "oid", "oid", 4, "UINTEGER", 1028)
JSON = PgType(114, "json", "json", -1, "JSON", 199)
FLOAT4 = PgType(700, "float4", "real", 4, "FLOAT", 1021)
FLOAT8 = PgType(701, "float8", "double precision", 8, "DOUBLE", 1022)
BPCHAR = PgType(1042, "bpchar", "character", -1, "VARCHAR", 1014)
VARCHAR = PgType(1043, "varchar", "character varying", -1, "VARCHAR", 1015)
DATE = PgType(1082, "date", "date", 4, "DATE", 1182)
TIME = PgType(1083, "time", "time without time zone", 8, "TIME", 1183)
TIMESTAMP = PgType(1114, "timestamp", "timestamp without time zone", 8, "TIMESTAMP", 1115)
TIMESTAMPTZ = PgType(1184, "timestamptz", "timestamp with time zone", 8, "TIMESTAMPTZ", 1185)
INTERVAL = PgType(1186, "interval", "interval", 16, "INTERVAL", 1187)
NUMERIC = PgType(1700, "numeric", "numeric", -1, "DECIMAL", 1231)
UUID = PgType(2950, "uuid", "uuid", 16, "UUID", 2951)
JSONB = PgType(3802, "jsonb", "jsonb", -1, "JSON", 3807)

_SCALARS = [kind for kind in globals().values() if isinstance(kind, PgType)]
_ARRAYS = [
    PgType(kind.array_oid, f"_{kind.name}", f"{kind.sql_name}[]", -1, f"{kind.duckdb}[]", element=kind)
    for kind in _SCALARS
]
BY_OID = {kind.oid: kind for kind in (*_SCALARS, *_ARRAYS)}


@dataclass(frozen=True)
class Column:
    """A column of a result or of a table, as a client is told of it."""

    name: str
    type: PgType
    modifier: int = -1
    """PostgreSQL's `typmod`, which holds a length, a precision or a scale."""


def column_of(field: pa.Field) -> Column:
    """The column that holds the values of an Arrow field. Maps and structs are JSON."""
    kind = field.type  # SKELETON: incomplete.
    if pa.types.is_decimal(kind):
        return Column(field.name, NUMERIC, (kind.precision << 16 | kind.scale) + 4)
    if pa.types.is_list(kind):
        return Column(field.name, column_of(kind.value_field).type.array)
    if pa.types.is_timestamp(kind):
        return Column(field.name, TIMESTAMPTZ if kind.tz else TIMESTAMP)
    plain = {pa.bool_(): BOOL, pa.int8(): INT2, pa.int16(): INT2, pa.int32(): INT4, pa.int64(): INT8, pa.uint32(): OID}
    plain |= {pa.float32(): FLOAT4, pa.float64(): FLOAT8, pa.binary(): BYTEA, pa.date32(): DATE}
    return Column(field.name, TIME if pa.types.is_time(kind) else plain.get(kind, TEXT))
