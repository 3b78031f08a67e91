"""A look at PostgreSQL's catalog. It is one query, so all of it is of one moment, and it locks no table."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import msgspec

from rtd.sources.postgres.connection import Connection, query
from rtd.sources.postgres.settings import TableName

_XIDS = 2**32

# A row's xmin changes whenever the row does. So it shows a change even after a later one has undone it.
# Columns that only some versions have are read through to_jsonb. Two kinds of children are not their parent's, since
# `select *` leaves them out: temporary ones, and a partition from the moment that DETACH CONCURRENTLY begins.
# OFFSET 0 keeps the planner from working out the inner types of every type in the database.
_LOOK = """
    WITH RECURSIVE tree AS (
        SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = relnamespace
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f') AND (
            c.oid = ANY(%(oids)s::oid[]) OR (nspname = ANY(%(schemas)s::text[]) AND relkind IN ('r', 'p'))
            OR (nspname, relname) IN (SELECT * FROM unnest(%(in_schemas)s::name[], %(names)s::name[]))
        )
        UNION
        SELECT inhrelid FROM tree JOIN pg_inherits ON inhparent = tree.oid
    ), relations AS (
        SELECT c.oid, columns.types, json_build_array(
            c.oid::int8, nspname, relname, relkind, relpersistence, relispartition, relreplident, relfilenode::int8,
            relnatts, coalesce(stamp, 0), coalesce(attributes, '[]'), coalesce(is_born_inside, false),
            ARRAY(
                SELECT json_build_array(inhparent::int8, xmin::text::int8) FROM pg_inherits i
                WHERE inhrelid = c.oid AND to_jsonb(i) ->> 'inhdetachpending' IS DISTINCT FROM 'true' ORDER BY inhseqno
            ),
            ARRAY(
                SELECT json_build_array(
                    coalesce((SELECT oid FROM pg_constraint WHERE conrelid = c.oid AND contype = 'p' AND indisprimary),
                        indexrelid)::int8,
                    (indkey::int2[])[0:indnkeyatts - 1], indisprimary, indisreplident, indimmediate)
                FROM pg_index WHERE indrelid = c.oid AND indisvalid AND (indisprimary OR indisreplident)
                ORDER BY indisprimary
            ),
            relam IN (SELECT oid FROM pg_am WHERE amhandler = 'heap_tableam_handler'::regproc)
        ) AS document,
        json_build_array(c.oid::int8, pg_stat_get_tuples_updated(c.oid) + pg_stat_get_tuples_deleted(c.oid),
            greatest(reltuples, pg_stat_get_live_tuples(c.oid))::int8) AS activity
        FROM tree JOIN pg_class c USING (oid) JOIN pg_namespace n ON n.oid = relnamespace
        CROSS JOIN LATERAL (
            SELECT sum(a.xmin::text::int8) AS stamp, array_agg(DISTINCT a.atttypid) AS types,
                json_agg(json_build_array(a.attnum, a.attname, a.atttypid::int8, a.atttypmod, a.attndims,
                    a.attgenerated <> '', a.atthasmissing) ORDER BY a.attnum) FILTER (WHERE NOT a.attisdropped)
                    AS attributes,
                bool_or(a.attinhcount > 0 AND a.xmin = system.xmin AND a.cmin = system.cmin AND a.xmax = 0)
                    AS is_born_inside
            FROM pg_attribute system, pg_attribute a
            WHERE system.attrelid = c.oid AND system.attnum = -1 AND a.attrelid = c.oid AND a.attnum > 0
        ) columns
        WHERE relpersistence <> 't'
    ), types AS (
        SELECT DISTINCT unnest(types) AS oid FROM relations
        UNION
        SELECT inner_type FROM types CROSS JOIN LATERAL (
            SELECT inner_type FROM pg_type t CROSS JOIN LATERAL (
                VALUES (typbasetype), (typelem)
                UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
                UNION ALL SELECT rngsubtype FROM pg_range r WHERE typtype IN ('r', 'm')
                    AND t.oid::text IN (rngtypid::text, to_jsonb(r) ->> 'rngmultitypid')
            ) inner_types(inner_type)
            WHERE t.oid = types.oid OFFSET 0
        ) of_one_type
    ), publications AS (
        SELECT p.*, p.xmin::text::int8 AS stamp, to_jsonb(p) ->> 'pubgencols' AS generated FROM pg_publication p
        WHERE pubname = ANY(%(publications)s::text[])
    )
    SELECT json_build_object(
        'relations', ARRAY(SELECT document FROM relations ORDER BY oid),
        'types', ARRAY(
            SELECT json_build_array(t.oid::int8, typtype, typbasetype::int8, typtypmod,
                CASE WHEN typoutput = 'array_out'::regproc THEN typelem::int8 ELSE 0 END, typdelim,
                ARRAY(
                    SELECT atttypid::int8 FROM (
                        SELECT attnum, atttypid FROM pg_attribute WHERE attrelid = typrelid AND attnum > 0
                        UNION ALL SELECT 0, rngsubtype FROM pg_range r WHERE typtype IN ('r', 'm')
                            AND t.oid::text IN (rngtypid::text, to_jsonb(r) ->> 'rngmultitypid')
                    ) members ORDER BY attnum
                ),
                (SELECT coalesce(json_object_agg(enumlabel, e.xmin::text::int8 ORDER BY e.oid), '{}') FROM pg_enum e
                    WHERE enumtypid = t.oid))
            FROM types JOIN pg_type t USING (oid) ORDER BY t.oid
        ),
        'publications', ARRAY(
            SELECT json_build_array(pubname, stamp, pubinsert AND pubtruncate, pubupdate, pubdelete, pubviaroot,
                coalesce(generated, 'n') <> 'n',
                ARRAY(
                    SELECT json_build_array(prrelid::int8, nspname, relname, r.oid::int8,
                        coalesce(to_jsonb(r) ->> 'prqual', to_jsonb(r) ->> 'prattrs') IS NOT NULL)
                    FROM pg_publication_rel r JOIN pg_class c ON c.oid = prrelid
                    JOIN pg_namespace n ON n.oid = relnamespace WHERE prpubid = p.oid
                        AND (%(has_all_members)s OR prrelid = ANY(ARRAY(SELECT oid FROM tree)))
                    ORDER BY prrelid
                ))
            FROM publications p ORDER BY pubname
        ),
        'version', current_setting('server_version_num')::int / 10000,
        'money', (-1234567.891)::money::text,
        'money_settings', ARRAY(
            SELECT concat(setrole, setting) FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE setting LIKE 'lc_monetary=%%' AND setrole IN (0, to_regrole(quote_ident(session_user)))
                AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
            ORDER BY 1
        ),
        'counting_since', CASE WHEN current_setting('track_counts')::bool AND NOT EXISTS (
            SELECT FROM pg_db_role_setting, unnest(setconfig) setting
            WHERE setting ~* '^track_counts=(of|f|n|0)'
                AND setdatabase IN (0, (SELECT oid FROM pg_database WHERE datname = current_database()))
        ) THEN concat(
            pg_stat_get_bgwriter_stat_reset_time(),
            (SELECT pg_stat_get_db_stat_reset_time(oid) FROM pg_database WHERE datname = current_database())
        ) END
    )::text AS catalog,
    to_json(ARRAY(SELECT activity FROM relations))::text AS activity,
    pg_current_snapshot()::text AS snapshot,
    (pg_current_wal_insert_lsn() - '0/0')::int8 AS lsn,
    (pg_current_wal_flush_lsn() - '0/0')::int8 AS flushed
"""


class Attribute(NamedTuple):
    """A column. Its number is never used again, and so stays its own through a rename."""

    number: int
    name: str
    type_oid: int
    modifier: int
    dimensions: int
    """The dimensions that an array was declared with, which PostgreSQL does not enforce."""
    is_generated: bool
    has_missing_value: bool
    """Whether rows that are older than the column have a default in it."""


class Key(NamedTuple):
    oid: int
    columns: tuple[int, ...]
    is_primary: bool
    is_identity: bool
    is_immediate: bool


class CatalogTable(NamedTuple):
    """A row of `pg_class`."""

    oid: int
    schema: str
    table: str
    kind: str
    persistence: str
    is_partition: bool
    identity: str
    file: int
    """This changes whenever the table is rewritten or truncated. A table that is only partitioned has 0."""
    highest_column: int
    stamp: int
    """This changes whenever anything about a column does."""
    attributes: tuple[Attribute, ...]
    is_born_inside: bool
    """Whether it was created as a partition or a child. Attaching a table changes the row of each of its columns."""
    parents: tuple[tuple[int, int], ...]
    """Each parent's OID, with a number that is new each time that the table is attached to it."""
    keys: tuple[Key, ...]
    is_heap: bool = True
    """Another access method may log no changes that can be decoded, or refuse all writes once it is published."""

    @property
    def name(self) -> TableName:
        return TableName(self.schema, self.table)

    @property
    def is_partitioned(self) -> bool:
        return self.kind == "p"


class CatalogType(NamedTuple):
    oid: int
    kind: str
    base: int
    modifier: int
    """These two are those of a domain."""
    item: int
    delimiter: str
    members: tuple[int, ...]
    """The types of a composite's attributes, with 0 for dropped ones, or the type of a range's bounds."""
    labels: dict[str, int]
    """An enum's labels, each with the transaction that last changed it."""


class Member(NamedTuple):
    oid: int
    schema: str
    table: str
    link: int
    """This is new each time that the table is added to the publication."""
    is_filtered: bool


class Publication(NamedTuple):
    name: str
    stamp: int
    has_appends: bool
    has_updates: bool
    has_deletes: bool
    is_via_root: bool
    has_generated: bool
    members: tuple[Member, ...]


class Catalog(msgspec.Struct, frozen=True, eq=False, dict=True):
    """The definitions that matter to one mirror."""

    relations: tuple[CatalogTable, ...]
    types: tuple[CatalogType, ...]
    publications: tuple[Publication, ...]
    version: int
    money: str
    """An amount as this session prints it."""
    money_settings: tuple[str, ...]
    """What would make a new session print it otherwise."""
    counting_since: str | None
    """This changes whenever the statistics are reset or lost. It is `None` if any role keeps none."""

    @cached_property
    def by_oid(self) -> dict[int, CatalogTable]:
        return {table.oid: table for table in self.relations}

    @cached_property
    def by_name(self) -> dict[TableName, CatalogTable]:
        return {table.name: table for table in self.relations}

    @cached_property
    def type_by_oid(self) -> dict[int, CatalogType]:
        return {kind.oid: kind for kind in self.types}

    @cached_property
    def memberships(self) -> dict[int, list[tuple[Publication, Member]]]:
        found = defaultdict(list)
        for publication in self.publications:
            for member in publication.members:
                found[member.oid].append((publication, member))
        return dict(found)

    @cached_property
    def _children(self) -> dict[int, list[CatalogTable]]:
        found = defaultdict(list)
        for table in self.relations:
            for parent, _ in table.parents:
                found[parent].append(table)
        return dict(found)

    def tree(self, root: CatalogTable) -> list[CatalogTable]:
        """A table, and after it all that `select *` takes in: its partitions, or the tables that inherit from it."""
        return list({table.oid: table for table in self._walk(root)}.values())

    def _walk(self, table: CatalogTable) -> Iterator[CatalogTable]:
        yield table
        for child in self._children.get(table.oid, ()):
            yield from self._walk(child)


class Interest(NamedTuple):
    """What a look takes in, besides the partitions and children of these tables."""

    publications: Collection[str]
    names: Collection[TableName] = ()
    oids: Collection[int] = ()
    schemas: Collection[str] = ()
    has_all_members: bool = True
    """Whether the publications list their other tables too."""


@dataclass(frozen=True, eq=False)
class Look:
    catalog: Catalog
    """It is the same object as in the earlier look, unless a definition has changed."""
    text: str
    edits: dict[int, int]
    """How many rows of each table were updated or deleted, according to the statistics."""
    rows: dict[int, int]
    """An estimate of each table's rows."""
    snapshot: str
    lsn: int
    """Every migration that the look shows was committed before this LSN."""
    flushed: int

    def sees(self, xid: int) -> bool:
        """Whether the look shows the work of a committed transaction, whose id has 32 bits as in the stream."""
        _, limit, running = self.snapshot.split(":")
        is_older = 0 < (int(limit) - xid) % _XIDS < _XIDS // 2
        return is_older and all(int(other) % _XIDS != xid for other in running.split(",") if other)


class Answer(NamedTuple):
    """A look as the server sends it."""

    catalog: str
    activity: str
    snapshot: str
    lsn: int
    flushed: int

    def parse(self, earlier: Look | None = None) -> Look:
        is_same = earlier and earlier.text == self.catalog
        catalog = earlier.catalog if earlier and is_same else msgspec.json.decode(self.catalog, type=Catalog)
        activity = msgspec.json.decode(self.activity, type=list[tuple[int, int, int]])
        edits = {oid: count for oid, count, _ in activity}
        rows = {oid: count for oid, _, count in activity}
        return Look(catalog, self.catalog, edits, rows, self.snapshot, self.lsn, self.flushed)


async def ask(connection: Connection, interest: Interest) -> Answer:
    parameters = {
        "publications": list(interest.publications),
        "in_schemas": [name.schema for name in interest.names],
        "names": [name.table for name in interest.names],
        "oids": list(interest.oids),
        "schemas": list(interest.schemas),
        "has_all_members": interest.has_all_members,
    }
    (row,) = await query(connection, _LOOK, parameters)
    return Answer(*row)
