"""`rtd mirror` from the first command to the last, and what the daemon shows meanwhile."""

import json

import anyio
import pytest

from rtd.sources.postgres.source import PostgresSource
from rtd.sources.postgres.table import MirroredTable
from tests.server.samples import check_against, metric
from tests.sources.postgres.commands import command_for
from tests.support.daemon import eventually, running_server
from tests.support.postgres import Postgres, mirrored

TABLES = """
    CREATE TABLE users (id int PRIMARY KEY, name text, secret text, token text, balance numeric);
    INSERT INTO users VALUES (1, 'Ann', 'hidden-value', 'hidden-token', 1.5);
    CREATE TABLE notes (id int PRIMARY KEY, day date);
    INSERT INTO notes VALUES (1, '2024-01-31')
"""


@pytest.fixture
def rtd(mirror, monkeypatch, capsys):
    mirror.sql(TABLES)
    return command_for(mirror.http, monkeypatch, capsys)


def columns(mirror, table):
    return {column["name"]: column["type"] for column in mirror.http.get(f"/v1/tables/{table}").ok()["columns"]}


def problems(http):
    return http.get("/readyz").ok()["problems"]


def test_an_exclusion_lasts_until_it_is_undone_by_name(mirror, rtd, tmp_path):
    start = ("mirror", mirror.url, "--schema", "public")
    ran = rtd(*start, "--exclude", "public.users.secret", "--exclude", "users.token")
    assert ran.ok().startswith("public is following: ")
    assert "warning: " in ran.err
    assert "public.users.balance" in ran.err

    rtd(*start).ok()
    rtd(*start, "--exclude", "public.users.name").ok()
    mirror.http.put("/v1/sources/public", json={"type": "postgres", "url": mirror.url, "confirm": "committed"}).ok()
    rtd("mirror", "--without", "public.users").ok()
    rtd("mirror", "--name", "public", "--table", "users").ok()
    assert list(columns(mirror, "public.users")) == ["id", "balance"]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"hidden-" in path.read_bytes()]

    rtd("mirror", "--name", "public", "--include", "users.token").ok()
    assert mirrored(mirror.http, "public.users").to_pylist() == [{"id": 1, "token": "hidden-token", "balance": "1.5"}]


def test_the_command_waits_for_the_copy_that_a_new_setting_needs(mirror, rtd, monkeypatch):
    rtd("mirror", mirror.url, "--name", "m", "--table", "users", "--exclude", "users.token").ok()
    review = MirroredTable.review

    async def late_review(table):
        await anyio.sleep(1)
        await review(table)

    monkeypatch.setattr(MirroredTable, "review", late_review)
    rtd("mirror", "--name", "m", "--include", "users.token").ok()
    assert "token" in columns(mirror, "public.users")


def test_a_type_can_be_chosen_and_the_choice_forgotten(mirror, rtd, tmp_path):
    rtd("mirror", mirror.url, "--name", "m", "--table", "users").ok()
    ran = rtd("mirror", "--name", "m", "--type", "public.users.balance=DECIMAL(9, 2)")
    assert (ran.status, columns(mirror, "public.users")["balance"]) == (0, "DECIMAL(9, 2)")
    assert "warning" not in ran.err
    rtd("mirror", "--name", "m", "--type", "public.users.balance=none").ok()
    assert "types" not in json.loads((tmp_path / "state/sources.json").read_text())["sources"]["m"]


def test_a_stale_table_is_named_everywhere_and_the_advice_mends_it(mirror, rtd):
    rtd("mirror", mirror.url, "--name", "m", "--schema", "public").ok()
    mirror.sql("INSERT INTO notes VALUES (2, 'infinity')")
    advice = "rtd mirror --name m --type public.notes.day=STRING"
    eventually(lambda: advice in problems(mirror.http).get("public.notes", ""))
    assert list(problems(mirror.http)) == ["public.notes"]
    assert metric(mirror.http, "rtd_table_stale", table="public.notes") == 1
    assert advice in json.loads(rtd("describe", "public.notes", "--json").ok())["problem"]
    assert json.loads(rtd("describe", "public.users", "--json").ok())["sources"][0]["stale"] == {}

    ran = rtd("mirror", "--name", "m")
    assert ran.failure() == "rtd: 1 table of m may differ: public.notes"
    assert advice in ran.err
    assert json.loads(rtd("mirror", "--format", "jsonl").ok())["stale"] == "public.notes"
    assert "following, 1 stale" in rtd("mirror", "--format", "table").ok()
    ran = rtd("mirror", "--verify", "m")
    assert ran.failure() == "rtd: could not verify public.notes"
    assert "public.users equals" in ran.out

    rtd(*advice.split()[1:]).ok()
    assert problems(mirror.http) == {}
    assert sorted(mirrored(mirror.http, "public.notes")["day"].to_pylist()) == ["2024-01-31", "infinity"]


@pytest.mark.parametrize("choice", [("--schema", "public"), ("--table", "users", "--table", "notes")])
def test_a_table_that_was_dropped_is_taken_out_and_keeps_its_rows(mirror, rtd, choice):
    rtd("mirror", mirror.url, "--name", "m", *choice).ok()
    assert "by the mirror m" in mirror.http.post("/v1/tables/public.notes/rows", json=[{"id": 2}]).error(409)
    mirror.sql("DROP TABLE notes")
    eventually(lambda: "rtd mirror --without public.notes" in problems(mirror.http).get("public.notes", ""))
    assert (
        rtd("mirror", "--without", "public.notes").ok() == "m no longer mirrors public.notes, whose rows stay in rtd\n"
    )
    assert rtd("mirror", "--name", "m").ok().endswith(" into public.users\n")
    assert problems(mirror.http) == {}
    mirror.http.post("/v1/tables/public.notes/rows", json=[{"id": 2}]).ok()
    assert mirrored(mirror.http, "public.notes").num_rows == 2


def test_a_table_that_comes_back_has_what_it_missed(mirror, rtd):
    rtd("mirror", mirror.url, "--name", "m", "--table", "users", "--table", "notes=shop.memos").ok()
    rtd("mirror", "--without", "notes", "--name", "m").ok()
    assert "last table; remove the mirror with `rtd mirror --remove" in rtd("mirror", "--without", "users").failure()
    mirror.sql("INSERT INTO notes VALUES (2, NULL)")
    mirror.catch_up()
    rtd("mirror", "--name", "m", "--table", "notes=shop.memos").ok()
    assert mirror.check("public.notes", "shop.memos").num_rows == 2


def test_a_table_is_copied_again_by_any_of_its_names(mirror, rtd):
    def copies():
        snapshots = mirror.http.get("/v1/tables/shop.memos/snapshots").ok()["snapshots"]
        return [snapshot["kind"] for snapshot in snapshots].count("OVERWRITE")

    rtd("mirror", mirror.url, "--name", "m", "--table", "notes=shop.memos").ok()
    for spelling in (["shop.memos"], ["public.notes"], ["m", "--table", "notes"], ["notes", "--name", "m"]):
        before = copies()
        rtd("mirror", "--recopy", *spelling).ok()
        assert copies() == before + 1
    assert "name one of its tables" in rtd("mirror", "--recopy", "m").failure()
    assert "source m has no table 'users'" in rtd("mirror", "--recopy", "m", "--table", "users").failure()


def test_a_schemas_tables_are_guarded_while_their_mirror_has_yet_to_find_them(mirror, rtd, monkeypatch):
    http = mirror.http
    http.put("/v1/tables/public.own", json={"columns": [{"name": "id", "type": "INT"}]}).ok()
    rtd("mirror", mirror.url, "--name", "m", "--schema", "public").ok()
    with monkeypatch.context() as patch:
        patch.setattr(PostgresSource, "run", lambda _: anyio.sleep_forever())
        mirror.restart()
        assert "m is starting" in http.post("/v1/tables/public.users/rows", json=[{"id": 2}]).error(503)
        assert "m is starting" in http.get("/v1/tables/public.users").ok()["problem"]
        assert list(problems(http)) == ["source m"]
    rtd("mirror", "--without", "notes").ok()
    rtd("mirror", "--recopy", "users").ok()
    http.post("/v1/tables/public.own/rows", json=[{"id": 2}]).ok()


def test_flags_that_do_not_go_together_change_nothing(mirror, rtd):
    for arguments in (
        [mirror.url],
        ["--table", "users"],
        ["--exclude", "users.secret"],
        [mirror.url, "--table", "users", "--verify", "m"],
        ["--recopy", "users", "--type", "users.id=BIGINT"],
        ["--restart", "m", "--table", "users"],
        ["--remove", "m", "--name", "m"],
        ["--verify", ""],
        ["--force"],
        ["--name", "m", "--table", "users"],
        [mirror.url, "--table", "users", "--exclude", "users.secert"],
    ):
        rtd("mirror", *arguments).failure()
    assert mirror.http.get("/v1/sources").ok() == {"sources": []}


def test_the_routes_of_a_mirrors_tables_answer_as_openapi_describes_them(mirror, rtd):
    mirror.start("users")
    openapi = mirror.http.get("/openapi.json").ok()
    for method, route, body in (
        ("post", "/tables/{table}/verify", None),
        ("post", "/tables/{table}/recopy", None),
        ("patch", "", {"tables": ["notes"], "types": {"users.balance": None}}),
    ):
        spec = openapi["paths"]["/v1/sources/{source}" + route][method]
        if body:
            check_against(openapi, body, spec["requestBody"]["content"]["application/json"])
        reply = mirror.http.request(method.upper(), "/v1/sources/m" + route.format(table="users"), json=body).ok()
        check_against(openapi, reply, spec["responses"]["200"]["content"]["application/json"])


def test_a_schemas_tables_are_stale_and_can_be_taken_out_while_postgres_is_down(tmp_path, monkeypatch, capsys):
    with Postgres(fsync="off") as postgres:
        with running_server(tmp_path) as server, postgres.connect() as connection:
            connection.execute(TABLES)
            command_for(server.http, monkeypatch, capsys)("mirror", postgres.url(), "--schema", "public").ok()
        postgres.stop()
        with running_server(tmp_path) as server:
            http = server.http
            eventually(lambda: http.get("/v1/sources/public").ok()["state"] == "retrying")
            assert sorted(problems(http)) == ["public.notes", "public.users"]
            assert "source public is retrying" in http.get("/v1/tables/public.users").ok()["problem"]
            http.post("/v1/tables/public.users/rows", json=[{"id": 2}]).error(409)
            command_for(http, monkeypatch, capsys)("mirror", "--without", "notes").ok()
            eventually(lambda: list(problems(http)) == ["public.users"])
