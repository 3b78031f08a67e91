"""The types of PostgreSQL that rtd speaks, and which of them stands for each of Arrow's."""

from dataclasses import dataclass

import pyarrow as pa

from rtd.codecs.casting.arrays import is_list
from rtd.format.types import DataType, Field
from rtd.sql.statement import StatementError

_LENGTH_MAX = 10_485_760
"""The longest `varchar(n)` that PostgreSQL has."""


@dataclass(frozen=True)
class PgType:
    oid: int
    name: str
    """As `pg_type` has it, such as `int4`."""
    sql_name: str
    """As `format_type` gives it, such as `integer`."""
    size: int
    """PostgreSQL's `typlen`: the bytes of a value, or a negative number if that varies."""
    duckdb: str
    """The type of DuckDB's that holds its values. A bare DECIMAL has three places, so never cast a numeric to it."""
    array_oid: int = 0
    element: "PgType | None" = None

    @property
    def array(self) -> "PgType":
        """An array of arrays has the same type as one of their elements."""
        return BY_OID[self.array_oid] if self.array_oid else self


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
TIMETZ = PgType(1266, "timetz", "time with time zone", 12, "TIMETZ", 1270)

INT2VECTOR = PgType(22, "int2vector", "int2vector", -1, "SMALLINT[]", 1006, INT2)
OIDVECTOR = PgType(30, "oidvector", "oidvector", -1, "UINTEGER[]", 1013, OID)
XID = PgType(28, "xid", "xid", 4, "UINTEGER", 1011)
REGPROC = PgType(24, "regproc", "regproc", 4, "VARCHAR", 1008)
REGCLASS = PgType(2205, "regclass", "regclass", 4, "VARCHAR", 2210)
REGTYPE = PgType(2206, "regtype", "regtype", 4, "VARCHAR", 2211)
REGNAMESPACE = PgType(4089, "regnamespace", "regnamespace", 4, "VARCHAR", 4090)
PG_NODE_TREE = PgType(194, "pg_node_tree", "pg_node_tree", -1, "VARCHAR")
ACLITEM = PgType(1033, "aclitem", "aclitem", 12, "VARCHAR", 1034)
UNKNOWN = PgType(705, "unknown", "unknown", -2, "VARCHAR")
VOID = PgType(2278, "void", "void", 4, "VARCHAR")

VECTORS = (INT2VECTOR, OIDVECTOR)
"""These are arrays that count from 0, and whose text is numbers between spaces."""
OID_ALIASES = (REGPROC, REGCLASS, REGTYPE, REGNAMESPACE)
"""The text of these is the name of an object, and their binary form is its OID."""

_SCALARS = [kind for kind in globals().values() if isinstance(kind, PgType)]
_ARRAYS = [
    PgType(kind.array_oid, f"_{kind.name}", f"{kind.sql_name}[]", -1, f"{kind.duckdb}[]", element=kind)
    for kind in _SCALARS
    if kind.array_oid
]
BY_OID = {kind.oid: kind for kind in (*_SCALARS, *_ARRAYS)}


@dataclass(frozen=True)
class Column:
    """A column of a result or of a table, as a client is told of it."""

    name: str
    type: PgType
    modifier: int = -1
    """PostgreSQL's `typmod`, which holds a length, a precision or a scale."""


_BY_ARROW_ID = {
    arrow.id: kind
    for kind, arrows in {
        BOOL: (pa.bool_(),),
        INT2: (pa.int8(), pa.uint8(), pa.int16()),
        INT4: (pa.uint16(), pa.int32()),
        INT8: (pa.int64(),),
        OID: (pa.uint32(),),
        FLOAT4: (pa.float16(), pa.float32()),
        FLOAT8: (pa.float64(),),
        BYTEA: (pa.binary(), pa.large_binary(), pa.binary_view(), pa.binary(1)),
        DATE: (pa.date32(), pa.date64()),
        TIME: (pa.time32("ms"), pa.time64("us")),
        INTERVAL: (pa.month_day_nano_interval(), pa.duration("us")),
    }.items()
    for arrow in arrows
}
_BY_EXTENSION = {"arrow.uuid": UUID, "arrow.json": JSON, "arrow.bool8": BOOL}
# Arrow's form of these types does not tell them from others.
_BY_DUCKDB = {
    "HUGEINT": NUMERIC,
    "UHUGEINT": NUMERIC,
    "BIGNUM": NUMERIC,
    "UUID": UUID,
    "JSON": JSON,
    "BIT": TEXT,
    "TIME WITH TIME ZONE": TIMETZ,
}


def column_of(field: pa.Field) -> Column:
    """The column that holds every value of an Arrow field exactly.

    Maps, structs and lists of anything nested are JSON, since PostgreSQL's arrays cannot be ragged. Times in
    nanoseconds are text, since drivers drop or misread what follows the sixth digit.
    """
    return Column(field.name, *_describe(field.type, duckdb_type(field)))


def duckdb_type(field: pa.Field) -> str:
    """DuckDB's name for the type of a result's field, or of its elements if it is a list. It is empty if unknown."""
    name: str = (field.metadata or {}).get(b"duckdb", b"").decode()
    return name.partition("[")[0]


def table_column(field: Field) -> Column:
    """A table's column as the catalog lists it. Its values have the same forms as those of `column_of`."""
    column = column_of(field.arrow)
    if column.type.element:
        element = _declared(field.type.children[0].type, Column(field.name, column.type.element, column.modifier))
        return Column(field.name, element.type.array, element.modifier)
    return _declared(field.type, column)


def _declared(kind: DataType, column: Column) -> Column:
    """Add the length or precision, which Arrow's types do not have."""
    if kind.root in ("CHAR", "VARCHAR") and kind.precision <= _LENGTH_MAX:
        return Column(column.name, BPCHAR if kind.root == "CHAR" else VARCHAR, kind.precision + 4)
    if column.type is TIME:
        return Column(column.name, TIME, min(kind.precision, 3))  # Paimon keeps milliseconds, whatever is declared.
    if column.type in (TIMESTAMP, TIMESTAMPTZ) and kind.precision < 6:
        return Column(column.name, column.type, kind.precision)
    return column


def _describe(arrow: pa.DataType, duckdb: str) -> tuple[PgType, int]:
    if duckdb == "VARIANT":
        raise StatementError("a VARIANT cannot be sent; cast it to JSON or to text", "0A000")
    if pa.types.is_dictionary(arrow) or pa.types.is_run_end_encoded(arrow):
        return _describe(arrow.value_type, duckdb)
    if is_list(arrow):
        element, modifier = _describe(arrow.value_type, duckdb)
        return (JSON, -1) if pa.types.is_nested(arrow.value_type) or element.element else (element.array, modifier)
    if duckdb in _BY_DUCKDB:
        return _BY_DUCKDB[duckdb], -1
    if isinstance(arrow, pa.BaseExtensionType):
        known = NUMERIC if getattr(arrow, "type_name", "") == "bignum" else _BY_EXTENSION.get(arrow.extension_name)
        return (known, -1) if known else _describe(arrow.storage_type, "")
    if pa.types.is_struct(arrow) or pa.types.is_map(arrow):
        return JSON, -1
    if pa.types.is_decimal(arrow):
        return NUMERIC, _numeric_modifier(arrow.precision, arrow.scale)
    if pa.types.is_uint64(arrow):
        return NUMERIC, _numeric_modifier(20, 0)
    if getattr(arrow, "unit", "") == "ns":
        return TEXT, -1
    if pa.types.is_timestamp(arrow):
        return TIMESTAMPTZ if arrow.tz else TIMESTAMP, -1
    return _BY_ARROW_ID.get(arrow.id, TEXT), -1


def _numeric_modifier(precision: int, scale: int) -> int:
    return (precision << 16 | scale & 0x7FF) + 4
