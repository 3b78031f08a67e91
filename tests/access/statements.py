"""SQL of every kind, in which `{t}` is the table that is tried."""

SPELLINGS = ("shop.hush", '"shop"."hush"', "SHOP.Hush", "hush", '"default".hush', "hush_db.hush", '"hush_db.hush"')

# These only read the table, and write nothing outside the database `mine`.
READING = [
    "select * from {t}",
    "select count(*) from shop.orders o left join {t} h using (id)",
    "select (select max(note) from {t}) from shop.orders",
    "select * from shop.orders where exists (select 1 from {t})",
    "select * from shop.orders o, lateral (select note as n from {t} h where h.id = o.id) l",
    "with c as (select id from {t}) select * from c",
    "with recursive c(n) as (select id from {t} union all select n + 1 from c where n < 2) select * from c",
    "select id from shop.orders union all select id from {t}",
    "select id from shop.orders order by (select min(id) from {t}) limit (select count(*) from {t})",
    "insert into mine.own select id, note from {t}",
    "insert into mine.own values (1, (select max(note) from {t}))",
    "insert into mine.own values (1, 'x') on conflict (id) do update set note = (select max(note) from {t})",
    "insert into mine.own values (1, 'x') returning (select max(note) from {t})",
    "with c as (select id, note from {t}) insert into mine.own select * from c",
    "update mine.own set note = h.note from {t} h where own.id = h.id",
    "update mine.own set note = (select max(note) from {t})",
    "delete from mine.own using {t} h where own.id = h.id + 9",
    "delete from mine.own where id in (select id + 9 from {t})",
    "merge into mine.own o using {t} h on o.id = h.id when matched then update set note = h.note",
    "create table if not exists mine.made as select * from {t}",
]
READING_IN_DUCKDB = [
    "describe {t}",
    "describe select * from {t}",
    "summarize {t}",
    "from {t} at (version => 'kept')",
    "pivot {t} on note in ('open') using count(*)",
]
# For each kind of statement that writes, the scope that it takes on its target, and its forms.
WRITING = {
    "INSERT": (
        "write",
        "insert into {t} (id, note) values (5, 'x')",
        "insert into {t} (id) values (1) on conflict (id) do update set note = 'x' returning *",
        "insert into {t} (id) values (1) on conflict do nothing",
    ),
    "UPDATE": ("write", "update {t} set note = 'x'", "update {t} set note = 'x' where false returning *"),
    "DELETE": ("write", "delete from {t}", "delete from {t} where id = 1 returning *"),
    "MERGE": ("write", "merge into {t} t using (select 1 as id) s on t.id = s.id when matched then delete"),
    "Truncate": ("write", "truncate {t}"),
    "CreateTable": (
        "admin",
        "create table {t} (id int)",
        "create table if not exists {t} (id int)",
        "create table {t} as select 1 as id",
    ),
    "AlterTable": (
        "admin",
        "alter table {t} add column more int",
        "alter table {t} drop column note",
        "alter table {t} rename column note to text",
        "alter table if exists {t} add column more int",
    ),
    "DropTable": ("admin", "drop table {t}", "drop table if exists {t}"),
    "CreateIndex": ("admin", "create index by_id on {t} (id)"),
}
# An error about a column would show that the table is there.
MISTAKEN = ["select nothing from {t}", "update {t} set nothing = 1", "insert into {t} (nothing) values (1)"]
# This kind names a database, and no table.
ON_DATABASES = {"CreateSchema": ("create schema {d}", "create schema if not exists {d}")}
# None of these sends a hidden name, but each invites a hint or a listing.
PRYING = [
    "select * from hus",
    "select * from shop.hus",
    "select * from hus_db.orders",
    "select hus_pay from shop.orders",
    "select hus.id from shop.orders",
    "insert into shop.hus values (1)",
    "drop table shop.hus",
    "select * from information_schema.nothing",
    "select * from duckdb_tables()",
    "select * from duckdb_views",
    "select * from sqlite_master",
    "select * from query_table('shop.hu' || 'sh')",
    "show all tables",
]
# PostgreSQL's functions that look a table up.
BY_NAME = [
    "select '{}'::regclass",
    "select to_regclass('{}')",
    "select has_table_privilege('{}', 'select')",
    "select pg_relation_size('{}')",
    "select obj_description('{}'::regclass, 'pg_class')",
]
BY_OID = [
    "select {}::regclass::text",
    "select has_table_privilege({}, 'select')",
    "select pg_relation_size({})",
    "select pg_table_is_visible({})",
]
