import json
import re
import stat
import subprocess
from contextlib import suppress

import pytest
from psycopg.errors import ObjectInUse

from rtd.errors import InvalidInputError
from rtd.server.config import load_config
from rtd.sources.postgres import watching
from tests.server.samples import check_against
from tests.support.daemon import RTD, Daemon, clean_environment, eventually, running_server
from tests.support.postgres import Postgres, assert_mirrored, catch_up
from tests.support.prerequisites import ROOT

TABLE = "CREATE TABLE t (id int PRIMARY KEY); INSERT INTO t VALUES (1)"


def test_a_mirror_from_the_command_outlives_the_daemon_and_is_removed_with_its_slot(
    postgres, database, tmp_path, caplog
):
    caplog.set_level("DEBUG")
    outputs = []

    def rtd(*arguments):
        environment = clean_environment() | {"RTD_URL": daemon.url, "PGPASSWORD": postgres.password}
        done = subprocess.run([RTD, *arguments], env=environment, capture_output=True, text=True, check=False)
        outputs.append(done.stdout + done.stderr)
        assert done.returncode == 0, done.stderr
        return done.stdout

    url = f"postgresql://postgres@127.0.0.1:{postgres.port}/{database}"
    with postgres.connect(database) as connection, running_server(tmp_path) as daemon:
        connection.execute(TABLE)
        assert rtd("mirror", url, "--table", "public.t") == f"t is following: {url} into public.t\n"
    with postgres.connect(database) as connection:
        connection.execute("INSERT INTO t VALUES (2)")
    with postgres.connect(database) as connection, running_server(tmp_path) as daemon:
        catch_up(daemon.http, connection, "t")
        assert assert_mirrored(daemon.http, connection, "public.t").num_rows == 2

        assert json.loads(rtd("mirror", "--format", "jsonl"))["state"] == "following"
        assert daemon.http.get("/v1/tables/public.t").ok()["sources"][0]["position"]
        assert daemon.http.get("/v1/status").ok()["sources"][0]["lag_s"] >= 0
        metrics = daemon.http.get("/metrics").body.decode()
        for figure in ("lag_seconds", "position", "rows_total"):
            assert f'rtd_source_{figure}{{source="t"}}' in metrics
        stored = tmp_path / "state/sources.json"
        assert stat.S_IMODE(stored.stat().st_mode) == 0o600
        daemon.http.post("/v1/tables/public.t/commit").ok()
        files = [path for path in tmp_path.rglob("*") if path.is_file() and path != stored]
        assert not [path for path in files if postgres.password.encode() in path.read_bytes()]

        assert rtd("mirror", "--remove", "t") == "t is removed\n"
        assert connection.execute("SELECT slot_name FROM pg_replication_slots").fetchall() == []
        assert connection.execute("SELECT pubname FROM pg_publication").fetchall() == []
        assert json.loads(stored.read_text()) == {"version": 1, "sources": {}}
        assert_mirrored(daemon.http, connection, "public.t")
    assert postgres.password not in "".join([*outputs, metrics, caplog.text])


def test_the_routes_answer_as_openapi_describes_them(mirror):
    mirror.sql(TABLE)
    openapi = mirror.http.get("/openapi.json").ok()
    settings = {"type": "postgres", "url": mirror.url, "tables": ["t"]}
    for method, route in (("put", ""), ("get", ""), ("post", "/restart"), ("delete", "")):
        spec, body = openapi["paths"]["/v1/sources/{source}" + route][method], settings if method == "put" else None
        if body:
            check_against(openapi, body, spec["requestBody"]["content"]["application/json"])
        reply = mirror.http.request(method.upper(), f"/v1/sources/m{route}", json=body).ok()
        check_against(openapi, reply, spec["responses"]["200"]["content"]["application/json"])
    assert "no source 'm'" in mirror.http.get("/v1/sources/m").error(404)
    assert "configuration file" in mirror.put(type="kafka").error(400)


def test_an_interrupted_copy_starts_over_and_misses_no_change(mirror):
    mirror.sql(f"{TABLE}; CREATE TABLE log AS SELECT generate_series(1, 150000) n, repeat('x', 50) note")
    mirror.put("t", "log").ok()
    progress = eventually(lambda: re.search(r"public.log: [\d,]+", mirror.describe()["progress"] or ""))
    mirror.sql("INSERT INTO log VALUES (0, 'during'); INSERT INTO t VALUES (2)")
    mirror.restart()
    mirror.sql("INSERT INTO log VALUES (0, 'after')")
    assert mirror.check("public.log").num_rows == 150_002, progress
    mirror.check("public.t")


def test_a_copy_waits_for_open_transactions_and_can_be_removed_meanwhile(mirror, postgres, database):
    mirror.sql("CREATE TABLE log (n int)")
    with postgres.connect(database) as other, other.transaction():
        other.execute("INSERT INTO log VALUES (1)")
        mirror.put("log").ok()
        eventually(mirror.slots)
        assert "open transactions" in mirror.describe()["progress"]
        mirror.http.request("DELETE", "/v1/sources/m").ok()
        assert mirror.slots() == []
        mirror.put("log").ok()
        eventually(mirror.slots)
        other.execute("INSERT INTO log VALUES (2)")
    assert mirror.check("public.log").num_rows == 2


def test_a_table_can_be_added_to_a_mirror(mirror):
    mirror.sql(f"{TABLE}; CREATE TABLE log AS SELECT 1 n")
    mirror.start("t")
    mirror.sql("INSERT INTO log VALUES (2)")
    assert "also writes public.t" in mirror.put("log").error(409)
    other = mirror.http.put("/v1/sources/other", json={"type": "postgres", "url": mirror.url, "tables": ["t"]})
    assert "source m does" in other.error(409)
    mirror.start("t", "log")
    mirror.sql("INSERT INTO log VALUES (3)")
    assert mirror.check("public.log").num_rows == 3


def test_what_cannot_be_mirrored_is_refused_before_anything_is_made(mirror):
    mirror.sql("""
        CREATE VIEW v AS SELECT 1; CREATE UNLOGGED TABLE u (n int); CREATE TABLE d (id int PRIMARY KEY DEFERRABLE);
        CREATE TABLE n (id int PRIMARY KEY); ALTER TABLE n REPLICA IDENTITY NOTHING;
        CREATE TABLE r (_kind text); CREATE TABLE taken (n int)
    """)
    mirror.http.put("/v1/tables/public.taken", json={"columns": [{"name": "n", "type": "INT"}]}).ok()
    mirror.http.post("/v1/tables/public.taken/rows", json=[{"n": 1}]).ok()
    for table, status, message in (
        ("missing", 404, "no table public.missing"),
        ("v", 400, "is a view"),
        ("u", 400, "unlogged"),
        ("d", 400, "DEFERRABLE"),
        ("n", 400, 'ALTER TABLE "public"."n" REPLICA IDENTITY DEFAULT'),
        ("r", 400, "'_kind' is reserved"),
        ("taken", 409, "rows that are not this mirror's"),
    ):
        assert message in mirror.put(table).error(status)
    assert mirror.slots() == mirror.sql("SELECT 1 FROM pg_publication").fetchall() == []
    assert mirror.http.get("/v1/tables").ok() == {"tables": ["public.taken"]}
    assert mirror.http.get("/v1/sources").ok() == {"sources": []}


def test_a_key_that_rtd_has_no_type_for_is_kept_as_text(mirror):
    mirror.sql("CREATE TABLE f (x float8 PRIMARY KEY); INSERT INTO f VALUES (1.5)")
    assert "public.f.x is in the key" in mirror.start("f")["warnings"][0]
    assert mirror.http.get("/v1/tables/public.f/rows").rows == [{"x": "1.5"}]


def test_each_missing_right_comes_with_its_fix(mirror, postgres, database):
    mirror.sql(f"{TABLE}; CREATE ROLE reader LOGIN PASSWORD 'open-sesame'")
    wrong = mirror.put("t", url=postgres.url(database, "reader", "not-sesame")).error(400)
    assert "correct the user or the password" in wrong
    assert "sesame" not in wrong
    mirror.url = postgres.url(database, "reader", "open-sesame")
    assert "ALTER ROLE ... REPLICATION" in mirror.put("t").error(400)
    mirror.sql("ALTER ROLE reader REPLICATION; ALTER TABLE t ENABLE ROW LEVEL SECURITY")
    mirror.sql(re.search("run (GRANT.*)", mirror.put("t").error(400))[1])
    mirror.sql(re.search("run (ALTER.*)", mirror.put("t").error(400))[1])
    mirror.sql(re.search("administrator run: (.*)", mirror.put("t").error(400))[1])
    mirror.start("t")
    mirror.check("public.t")
    mirror.http.request("DELETE", "/v1/sources/m").ok()
    assert mirror.slots() == []


def test_a_lost_slot_leads_to_a_new_copy(mirror):
    mirror.sql(TABLE)
    mirror.start("t")
    mirror.http.request("DELETE", "/v1/sources/m").ok()
    mirror.sql("INSERT INTO t VALUES (2)")
    mirror.start("t")
    assert mirror.check("public.t").num_rows == 2

    def drop_slot():
        mirror.sql("SELECT pg_terminate_backend(active_pid) FROM pg_replication_slots")
        with suppress(ObjectInUse):
            return mirror.sql("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").fetchall()

    eventually(drop_slot)
    mirror.sql("INSERT INTO t VALUES (3)")
    assert mirror.check("public.t").num_rows == 3


def test_a_table_that_is_replaced_upstream_is_copied_again(mirror):
    mirror.sql(f"{TABLE}, (2)")
    mirror.start("t")
    mirror.sql(f"DROP TABLE t; {TABLE}")
    assert mirror.check("public.t").num_rows == 1


def test_a_table_that_is_replaced_in_the_midst_of_a_look_is_copied_again(mirror, monkeypatch):
    ask = watching.ask
    replaced = []

    async def ask_then_replace(*arguments):
        monkeypatch.setattr(watching, "ask", ask)
        answer = await ask(*arguments)
        replaced.append(mirror.sql(f"DROP TABLE t; {TABLE}"))
        return answer

    mirror.sql(f"{TABLE}, (2)")
    mirror.start("t")
    monkeypatch.setattr(watching, "ask", ask_then_replace)
    eventually(lambda: replaced)
    assert mirror.check("public.t").num_rows == 1


def test_a_wrong_wal_level_and_a_restart_of_postgres(tmp_path):
    with Postgres(wal_level="replica", fsync="off") as postgres, running_server(tmp_path) as server:
        http, settings = server.http, {"type": "postgres", "url": postgres.url(), "tables": ["t"]}
        assert "ALTER SYSTEM SET wal_level = logical" in http.put("/v1/sources/m", json=settings).error(400)
        postgres.stop()
        postgres.settings["wal_level"] = "logical"
        with postgres.start().connect() as connection:
            connection.execute(TABLE)
            http.put("/v1/sources/m", json=settings).ok()
            catch_up(http, connection, "m")
        postgres.stop()
        assert "source m is kept" in http.request("DELETE", "/v1/sources/m").error(503)
        eventually(lambda: http.get("/v1/sources/m").ok()["state"] == "retrying")
        assert 'rtd_source_error{error="PostgreSQL' in http.get("/metrics").body.decode()
        with postgres.start().connect() as connection:
            connection.execute("INSERT INTO t VALUES (2)")
            catch_up(http, connection, "m")
            assert_mirrored(http, connection, "public.t")
        postgres.stop()
        assert "PostgreSQL" in http.request("DELETE", "/v1/sources/m", force="true").ok()["failure"]
        assert http.get("/v1/sources").ok() == {"sources": []}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ('url = "postgresql://u:top@secret@127.0.0.1/db"\ntables = ["t"]', "url: write it like"),
        ('url = "postgresql://u:top/secret@127.0.0.1/db"\ntables = ["t"]', "url: write it like"),
        ('url = "postgresql://u:secret%zz@127.0.0.1/db"\ntables = ["t"]', "url: write it like"),
        ('url = "postgresql://u:secret@127.0.0.1/db"\ntable = ["t"]', "table: no such setting, did you mean tables"),
        ('url = "postgresql://u:secret@127.0.0.1/db"\ntables = ["t", "public.t"]', "public.t is given twice"),
    ],
)
def test_bad_settings_are_named_without_the_password(tmp_path, settings, message):
    (tmp_path / "rtd.toml").write_text(f'[sources.shop]\ntype = "postgres"\n{settings}')
    with pytest.raises(InvalidInputError, match=f"source shop: .*{message}") as raised:
        load_config(tmp_path / "rtd.toml", {})
    assert "secret" not in str(raised.value).replace(str(tmp_path), "")


def test_the_example_configuration_mirrors(postgres, database, tmp_path):
    example = (ROOT / "configs/mirror.toml").read_text()
    (tmp_path / "rtd.toml").write_text(re.sub('postgresql://[^"]*', postgres.url(database), example))
    with postgres.connect(database) as connection:
        connection.execute("CREATE SCHEMA billing; CREATE TABLE billing.invoices AS SELECT 1 n")
        connection.execute("CREATE TABLE orders AS SELECT 2 n; CREATE TABLE customers AS SELECT 3 n")
        with Daemon(tmp_path, "--config", "rtd.toml") as daemon:
            assert catch_up(daemon.http, connection, "shop")["declared"]
            assert_mirrored(daemon.http, connection, "billing.invoices", "shop.invoices")


@pytest.mark.iceberg
def test_a_mirrors_tables_get_the_daemons_default_for_iceberg_if_they_can(postgres, database, tmp_path):
    with postgres.connect(database) as connection, running_server(tmp_path, iceberg="v2") as daemon:
        connection.execute(f"{TABLE}; CREATE TABLE u (id int PRIMARY KEY, at timestamp(3)); INSERT INTO u VALUES (1)")
        settings = {"tables": ["public.t", "public.u"], "types": {"public.u.at": "TIMESTAMP(3)"}}
        daemon.http.put("/v1/sources/m", json={"type": "postgres", "url": postgres.url(database)} | settings).ok()
        catch_up(daemon.http, connection, "m")
        fit, unfit = (daemon.http.get(f"/v1/tables/{name}").ok() for name in settings["tables"])
        assert (fit["iceberg"]["format"], fit["live_rows"], fit["problem"]) == ("v2", 1, None)
        assert (unfit["iceberg"], unfit["live_rows"], unfit["problem"]) == (None, 1, None)
        assert "column 'at'" in unfit["warnings"][0]
        daemon.http.request("DELETE", "/v1/sources/m").ok()
