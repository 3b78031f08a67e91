"""Every kind of SQL statement with a limited token, over HTTP and over PostgreSQL's protocol."""

import re
from contextlib import closing
from typing import get_args

import psycopg
import pytest
from psycopg.generators import execute

from rtd.pgwire.catalog.lookups import LOOKUPS
from rtd.pgwire.catalog.relations import RELATIONS
from rtd.sql.writing.row_parser import ROW_COMMANDS
from rtd.sql.writing.syntax import TableStatement
from tests.access.scene import READABLE, SECRET, TOKENS, caller, missing, scene, state_of_others
from tests.access.statements import (
    BY_NAME,
    BY_OID,
    MISTAKEN,
    ON_DATABASES,
    PRYING,
    READING,
    READING_IN_DUCKDB,
    SPELLINGS,
    WRITING,
)
from tests.server.steering import stand_in_for_postgres, start

pytestmark = pytest.mark.sql

FORMS = [form for _, *forms in WRITING.values() for form in forms]


class OverHttp:
    reading = READING + READING_IN_DUCKDB
    forbidden = 403

    def __init__(self, server, token):
        self._http = caller(server, token)

    def __call__(self, statement):
        """The error's code, or None, and all that the reply says."""
        reply = self._http.post("/v1/sql", json={"query": statement, "write": True})
        return (None if reply.status == 200 else reply.status), reply.body.decode()

    def close(self):
        pass


class OverPostgres:
    reading = (*READING, "copy {t} to stdout", "copy (select * from {t}) to stdout", "table {t}")
    forbidden = "42501"

    def __init__(self, server, token):
        self._connection = psycopg.connect(server.postgres_url, password=TOKENS[token], autocommit=True)
        self._notices = []
        self._connection.add_notice_handler(lambda notice: self._notices.append(notice.message_primary))
        self.close = self._connection.close

    def __call__(self, statement):
        self._notices.clear()
        try:
            return None, str([self._run(statement), self._notices])
        except psycopg.Error as error:
            if not error.sqlstate:
                raise
            return error.sqlstate, str([error.diag.message_primary, error.diag.message_detail, error.diag.message_hint])

    def _run(self, statement):
        with self._connection.cursor() as cursor:
            if not statement.startswith("copy"):
                cursor.execute(statement, prepare=False)
                return cursor.statusmessage, cursor.description and (cursor.description, cursor.fetchall())
            with cursor.copy(statement) as copy:
                return copy.write("7\tcopied\n") if statement.endswith("stdin") else [bytes(data) for data in copy]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches, scene(tmp_path_factory.mktemp("access"), postgres=True) as running:
        stand_in_for_postgres(patches)
        before = state_of_others(running)
        yield running
        assert state_of_others(running) == before


@pytest.fixture(params=[OverHttp, OverPostgres])
def connect(request, server):
    opened = []

    def connect(token):
        opened.append(request.param(server, token))
        return opened[-1]

    yield connect
    for one in opened:
        one.close()


def forms_for(run):
    return [*FORMS, "copy {t} (id, note) from stdin"] if isinstance(run, OverPostgres) else FORMS


def test_every_kind_of_statement_has_a_rule():
    assert {*WRITING, *ON_DATABASES} == {*ROW_COMMANDS, *(kind.__name__ for kind in get_args(TableStatement))}


def test_a_hidden_table_is_answered_as_a_missing_one(server, connect):
    run = connect("limited")
    before = state_of_others(server)
    # Whatever is cached of another token's statement must not serve the same text here.
    assert SECRET.search(connect("root")(READING[0].format(t=SPELLINGS[0]))[1])
    for form in (*run.reading, *forms_for(run), *MISTAKEN):
        for spelling in SPELLINGS:
            statement = form.format(t=spelling)
            code, said = run(statement)
            assert code or "if exists" in form, statement
            assert (code, missing(said)) == run(missing(statement)), statement
    for form in ON_DATABASES["CreateSchema"]:
        code, said = run(form.format(d="hush_db"))
        assert (run.forbidden, missing(said)) == run(form.format(d="none_db"))
        assert code == run.forbidden
    assert state_of_others(server) == before
    assert caller(server, "root").get("/v1/tables/mine.own/rows").body.count(b"hush") == 0


def test_preparing_a_statement_tells_nothing_of_a_hidden_table(server):
    def prepared(connection, statement):
        # The blocking calls would hold the GIL, which the server's thread needs.
        connection.pgconn.send_prepare(b"", statement.encode())
        (parsed,) = connection.wait(execute(connection.pgconn))
        if parsed.error_message:
            return parsed.error_message.decode()
        connection.pgconn.send_describe_prepared(b"")
        (described,) = connection.wait(execute(connection.pgconn))
        columns = [(described.fname(n), described.ftype(n)) for n in range(described.nfields)]
        return str([described.error_message, columns, [described.param_type(n) for n in range(described.nparams)]])

    with (
        psycopg.connect(server.postgres_url, password=TOKENS["root"], autocommit=True) as root,
        psycopg.connect(server.postgres_url, password=TOKENS["limited"], autocommit=True) as limited,
    ):
        for statement in (
            "select * from shop.hush where id = $1",
            "insert into shop.hush values ($1, $2, $3) returning *",
            "insert into shop.hush values ($1, $2, $3)",
            "update mine.own set note = $1 from shop.hush h where h.id = $2 returning h.*",
        ):
            told = prepared(limited, statement)
            assert prepared(root, statement) != told == prepared(limited, statement)
            assert missing(told) == prepared(limited, missing(statement))


def test_a_readable_table_is_read_and_not_changed(server, connect):
    run = connect("limited")
    before = state_of_others(server)
    for form in run.reading:
        code, said = run(form.format(t="shop.orders"))
        assert code is None, (form, said)
    assert run("drop table mine.made")[0] is None
    for form in forms_for(run):
        for spelling in ("shop.orders", "SHOP.Orders", "notes"):
            code, said = run(form.format(t=spelling))
            assert code == run.forbidden, (form, said)
    assert state_of_others(server) == before


def test_each_kind_takes_its_scope(connect):
    run = connect("limited")
    for scope, *forms in WRITING.values():
        for form in forms:
            code, said = run(form.format(t="shop.carts"))
            assert (code == run.forbidden) == (scope == "admin"), (form, said)
            run("create table if not exists mine.tried (id bigint primary key, note text)")
            code, said = run(form.format(t="mine.tried"))
            assert code != run.forbidden, (form, said)
    assert run("drop table if exists mine.tried")[0] is None


def test_no_hint_or_catalog_shows_a_hidden_table(connect):
    root = connect("root")
    run = connect("limited")
    listings = [f"information_schema.{view}" for view in ("schemata", "tables", "columns", "key_column_usage")]
    for listing in listings:
        assert SECRET.search(root(f"select * from {listing}")[1])
        code, said = run(f"select * from {listing}")
        assert code is None
        assert "shop" in said
        assert not SECRET.search(said), listing
    for statement in PRYING:
        root("select * from shop.hush, hush_db.hush as b")  # Nothing of this may be left for the next statement.
        assert not SECRET.search(run(statement)[1]), statement
    _, said = run("select table_schema || '.' || table_name from information_schema.tables")
    assert all(name in said for name in READABLE)


def test_postgresqls_catalog_holds_nothing_of_a_hidden_table(server):
    with closing(OverPostgres(server, "root")) as root, closing(OverPostgres(server, "limited")) as run:
        revealing = set()
        for name in [*map(".".join, RELATIONS), *(f"pg_catalog.{lookup.name}" for lookup in LOOKUPS)]:
            if SECRET.search(root(f"select * from {name}")[1]):
                revealing.add(name)
            code, said = run(f"select * from {name}")
            assert code is None, said
            assert not SECRET.search(said), name
        assert {"pg_catalog.pg_class", "pg_catalog.pg_attribute", "pg_catalog.pg_namespace"} <= revealing

        oid = re.search(r"\((\d+),\)", root("select 'shop.hush'::regclass::oid")[1])[1]
        for form in BY_NAME:
            assert missing(str(run(form.format("shop.hush")))) == str(run(form.format("shop.none"))), form
        for form in BY_OID:
            assert str(run(form.format(oid))).replace(oid, "99999") == str(run(form.format(99999))), form
        assert missing(str(run("set search_path = hush_db; select current_schemas(true)"))) == str(
            run("set search_path = none_db; select current_schemas(true)")
        )


def test_a_mirrors_refusal_names_its_upstream_only_to_a_token_for_all_tables(server, connect):
    root = caller(server, "root")
    start(root, "mine.own").upstream = "postgresql://hush.internal/hush"
    try:
        for statement in ("delete from mine.own", "truncate mine.own", "alter table mine.own add column more int"):
            assert "is kept equal to its source by a mirror;" in connect("limited")(statement)[1]
            assert "hush.internal/hush by the mirror m;" in connect("root")(statement)[1]
    finally:
        root.request("DELETE", "/v1/sources/m").ok()
