"""A database's tables as they are now. Steps are drawn from these, so no model of PostgreSQL's DDL is needed."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# No partition is made for this value, so only a default partition takes it.
_UNLISTED = 99
_TABLES = """
    SELECT c.oid, relnamespace::regnamespace::text, relname, relpersistence = 'p', pg_get_expr(relpartbound, c.oid),
        (SELECT attname FROM pg_partitioned_table JOIN pg_attribute ON attrelid = partrelid AND attnum = partattrs[0]
            WHERE partrelid = c.oid),
        (SELECT conname FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p'),
        (SELECT json_agg(json_build_array(
                attname, format_type(atttypid, atttypmod), attnotnull,
                EXISTS (SELECT FROM pg_index WHERE indrelid = c.oid AND indisunique AND attnum = ANY(indkey)),
                (SELECT pg_get_expr(adbin, adrelid) FROM pg_attrdef
                    WHERE adrelid = c.oid AND adnum = attnum AND attgenerated <> '')
            ) ORDER BY attnum) FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped),
        ARRAY(SELECT inhparent FROM pg_inherits WHERE inhrelid = c.oid ORDER BY inhseqno)
    FROM pg_class c WHERE c.oid >= 16384 AND relkind IN ('r', 'p') ORDER BY 2, 3
"""


def quote(name):
    return name if re.fullmatch(r"[a-z]\w*", name) else '"' + name.replace('"', '""') + '"'


class Column(NamedTuple):
    name: str
    type: str
    is_required: bool
    is_key: bool
    """Whether it is in a unique index."""
    expression: str | None
    """What it is generated from."""

    def __str__(self):
        return quote(self.name)


@dataclass(eq=False)
class Table:
    oid: int
    schema: str
    name: str
    is_logged: bool
    bound: str | None
    """The clause that makes it a partition."""
    partitioned_by: str | None
    primary_key: str | None
    """The constraint's name."""
    columns: list[Column]
    parent: "Table | None" = None
    children: "list[Table]" = field(default_factory=list)

    def __str__(self):
        return f"{self.schema}.{self.name}"

    @property
    def root(self):
        return self.parent.root if self.parent else self

    @property
    def tree(self):
        """The tables whose rows `select *` returns."""
        return [self, *(table for child in self.children for table in child.tree)]

    @property
    def stored(self):
        """The columns that are not generated."""
        return [column for column in self.columns if column.expression is None]

    @property
    def partition_values(self):
        """The values of the partition column for which the table has a place."""
        if self.partitioned_by:
            return [value for child in self.children for value in child.partition_values]
        return [int(value) for value in re.findall(r"\d+", self.bound or "")] or [_UNLISTED]


def read_tables(connection):
    tables, parents = {}, {}
    for oid, *facts, columns, inherited in connection.execute(_TABLES, prepare=True):
        tables[oid] = Table(oid, *facts, [Column(*column) for column in columns or ()])
        parents[oid] = inherited
    for oid, table in tables.items():
        for parent in parents[oid]:
            table.parent = tables[parent]
            table.parent.children.append(table)
    return list(tables.values())
