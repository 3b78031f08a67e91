"""What PostgreSQL's catalog says of a table. No query here takes a lock on the table."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

from psycopg import sql

from rtd.errors import InvalidInputError, NotFoundError, UnsupportedError
from rtd.format.types import DataType, Field
from rtd.sources.postgres.connection import Connection, query
from rtd.sources.postgres.settings import TableName

TEXT = DataType("STRING")
_NUMERIC = 1700
# Built-in types have fixed OIDs. A type that is not here is kept as PostgreSQL's text, which loses nothing.
_TYPES = {
    16: DataType("BOOLEAN"),
    17: DataType("BYTES"),
    20: DataType("BIGINT"),
    21: DataType("SMALLINT"),
    23: DataType("INT"),
    26: DataType("BIGINT"),
    700: DataType("FLOAT"),
    701: DataType("DOUBLE"),
    1082: DataType("DATE"),
    1114: DataType("TIMESTAMP", precision=6),
    1184: DataType("TIMESTAMP_LTZ", precision=6),
}

# It is one query, so that all of the answer is of one moment. The functions alone see later changes: for a table that
# has just been dropped they give null. Generated columns are left out, since pgoutput does not send them.
_TABLE = """
    WITH RECURSIVE root AS (
        SELECT c.* FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE nspname = %s AND relname = %s
    ), tree AS (
        SELECT oid, relkind FROM root
        UNION ALL
        SELECT c.oid, c.relkind FROM tree JOIN pg_inherits ON inhparent = tree.oid JOIN pg_class c ON c.oid = inhrelid
        WHERE tree.relkind = 'p'
    )
    SELECT root.oid, relkind, relreplident, parts.*, index.indimmediate,
        (has_table_privilege(root.oid, 'SELECT') AND has_schema_privilege(relnamespace, 'USAGE')) IS NOT FALSE
            AS is_readable,
        ARRAY(SELECT relid::oid FROM pg_partition_ancestors(root.oid) WHERE relid <> root.oid) AS ancestors,
        row_security_active(root.oid) AS is_filtered,
        ARRAY(
            SELECT attname::text FROM unnest(index.indkey) WITH ORDINALITY AS part(number, place)
            JOIN pg_attribute ON attrelid = root.oid AND attnum = number
            WHERE place <= index.indnkeyatts ORDER BY place
        ) AS key,
        ARRAY(
            SELECT json_build_array(attname, atttypid::bigint, atttypmod, attndims,
                atthasdef OR atthasmissing OR attnotnull OR typdefaultbin IS NOT NULL)
            FROM pg_attribute JOIN pg_type t ON t.oid = atttypid
            WHERE attrelid = root.oid AND attnum > 0 AND NOT attisdropped AND attgenerated = '' ORDER BY attnum
        ) AS columns,
        ARRAY(
            SELECT pubname::text FROM pg_publication p JOIN pg_publication_rel ON prpubid = p.oid
            WHERE prrelid = root.oid
        ) AS publications
    FROM root
    LEFT JOIN pg_index index ON indrelid = root.oid
        AND CASE relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END
    CROSS JOIN (
        SELECT coalesce(bool_and(c.relkind = 'r' AND relpersistence = 'p'), true) AS is_logged,
            coalesce(string_agg(DISTINCT relreplident::text, ''), '') AS identities,
            coalesce(sum(greatest(reltuples, 0)), 0)::bigint AS rows,
            coalesce(sum(pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid)), 0)::bigint AS edits,
            coalesce(sum(relfilenode::bigint), 0)::bigint AS files,
            coalesce(bool_or(relfilenode <> pg_relation_filenode(c.oid)), false) AS is_rewritten
        FROM tree JOIN pg_class c USING (oid) WHERE c.relkind <> 'p'
    ) parts
"""
_TYPE = """
    SELECT typbasetype, typtypmod,
        CASE WHEN typoutput = 'array_out'::regproc AND typdelim = ',' THEN typelem END AS item
    FROM pg_type WHERE oid = %s
"""


class UpstreamColumn(NamedTuple):
    name: str
    type_oid: int
    modifier: int
    dimensions: int = 0
    """The dimensions that an array was declared with, which PostgreSQL does not enforce."""
    has_default: bool = False


@dataclass(frozen=True)
class UpstreamTable:
    name: TableName
    oid: int
    is_partitioned: bool
    columns: tuple[UpstreamColumn, ...]
    key: tuple[str, ...]
    has_identity: bool
    """Without a replica identity, publishing updates and deletes would make them fail in PostgreSQL itself."""
    rows: int
    """An estimate of the number of rows."""
    edits: int
    """How many rows were updated or deleted, according to the statistics."""
    files: int
    """A number that changes whenever the table is rewritten."""
    is_rewritten: bool
    """Whether the table was rewritten after this transaction's snapshot, in which it may then look empty."""
    ancestors: tuple[int, ...]
    """The tables that it is a partition of."""
    publications: tuple[str, ...]

    @property
    def sql(self) -> sql.Composed:
        """The table's name in a statement. It takes in partitions, and leaves out tables that inherit from it."""
        return sql.SQL("{}" if self.is_partitioned else "ONLY {}").format(sql.Identifier(*self.name))


async def describe(connection: Connection, name: TableName) -> UpstreamTable:
    """Describe a table as it is now. If it cannot be mirrored, raise an error that gives the fix."""
    found = await query(connection, _TABLE, name)
    if not found:
        raise NotFoundError(f"PostgreSQL has no table {name}; spell it as the catalog does, with no quotes")
    table = found[0]
    columns = tuple(UpstreamColumn(*column) for column in table.columns)
    _check(table, name, columns, connection.info.user)
    return UpstreamTable(
        name=name,
        oid=table.oid,
        is_partitioned=table.relkind == "p",
        columns=columns,
        key=tuple(table.key),
        # REPLICA IDENTITY FULL does not count for a partitioned table, since a later partition would lack it.
        has_identity=bool(table.key) or (table.relreplident == "f" and table.relkind != "p"),
        rows=table.rows,
        edits=table.edits,
        files=table.files,
        is_rewritten=table.is_rewritten,
        ancestors=tuple(table.ancestors),
        publications=tuple(table.publications),
    )


def _check(table: Any, name: TableName, columns: tuple[UpstreamColumn, ...], user: str) -> None:
    quoted, schema, role = (sql.Identifier(*parts).as_string() for parts in (name, [name.schema], [user]))
    if table.relkind not in "rp" or not table.is_logged:
        raise UnsupportedError(f"{name} is a view, or is unlogged or foreign, so PostgreSQL does not log its changes")
    if not table.is_readable:
        raise InvalidInputError(
            f"{user} may not read {name}; run GRANT USAGE ON SCHEMA {schema} TO {role}; "
            f"GRANT SELECT ON {quoted} TO {role}"
        )
    if table.is_filtered:
        raise InvalidInputError(f"row security hides rows of {name} from {user}; run ALTER ROLE {role} BYPASSRLS")
    if not table.key:
        return
    if not table.indimmediate:
        raise UnsupportedError(f"the key of {name} is DEFERRABLE, so two rows may share it; make it NOT DEFERRABLE")
    if not set(table.key) <= {column.name for column in columns}:
        raise UnsupportedError(f"the key of {name} has a generated column, which PostgreSQL does not replicate")
    if not set(table.identities + table.relreplident) <= set("df" if table.relkind == "p" else "dfi"):
        raise InvalidInputError(
            f"{name} does not log its key; run ALTER TABLE {quoted} REPLICA IDENTITY DEFAULT, on any partitions too"
        )


async def fields_of(connection: Connection, columns: Iterable[UpstreamColumn]) -> list[Field]:
    return [
        Field(-1, name, TEXT if dimensions > 1 else await _type_of(connection, oid, modifier))
        for name, oid, modifier, dimensions, _ in columns
    ]


async def _type_of(connection: Connection, oid: int, modifier: int) -> DataType:
    if oid == _NUMERIC:
        precision, scale = divmod(modifier - 4, 2**16)
        return DataType("DECIMAL", precision=precision, scale=scale) if scale <= precision <= 38 else TEXT
    if oid in _TYPES:
        return _TYPES[oid]
    for kind in await query(connection, _TYPE, [oid]):
        if kind.typbasetype:
            return await _type_of(connection, kind.typbasetype, kind.typtypmod)
        if kind.item:
            return DataType("ARRAY", children=(Field(-1, "element", await _type_of(connection, kind.item, modifier)),))
    return TEXT
