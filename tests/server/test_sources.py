"""How the daemon shows a source's troubles, and guards a mirror's tables. The source is one that the test steers."""

import json

import pytest

import rtd
from rtd.codecs.media import DEBEZIUM
from rtd.errors import ConflictError, UnavailableError
from rtd.sources.source import SourceState
from tests.server.samples import metric
from tests.server.steering import stand_in_for_postgres, start
from tests.support.daemon import eventually, running_server

COLUMNS = [{"name": "id", "type": "BIGINT"}, {"name": "n", "type": "INT"}]
A = "/v1/tables/db.a"


@pytest.fixture
def server(tmp_path, monkeypatch):
    stand_in_for_postgres(monkeypatch)
    with running_server(tmp_path) as running:
        for name in ("a", "b", "free"):
            running.http.put(f"/v1/tables/db.{name}", json={"columns": COLUMNS, "primary_key": ["id"]}).ok()
        yield running


def problem_everywhere(http, table):
    """The table's problem, once every place that shows it has been found to agree."""
    problem = http.get(f"/v1/tables/{table}").ok()["problem"]
    status = http.get("/v1/status", table=table).ok()
    assert http.get("/readyz").ok()["problems"].get(table) == problem
    assert status["problems"].get(table) == status["description"]["problem"] == problem
    assert [figures["problem"] for figures in status["tables"] if figures["name"] == table] == [problem]
    assert (
        metric(http, "rtd_table_problem", table=table) == metric(http, "rtd_table_stale", table=table) == bool(problem)
    )
    return problem


def test_a_stale_table_has_a_problem_and_the_others_have_none(http):
    source = start(http, "db.a", "db.b")
    source.status.stale["db.a"] = "hunter2 was dropped; run this"
    assert problem_everywhere(http, "db.a") == "the table may differ from steered://there: *** was dropped; run this"
    assert problem_everywhere(http, "db.b") is None
    source.status.stale.clear()
    assert problem_everywhere(http, "db.a") is None


def test_a_table_that_is_not_open_shows_that_it_is_stale(http):
    start(http, "db.closed", "db.fine").status.stale["db.closed"] = "it is gone"
    assert list(http.get("/readyz").ok()["problems"]) == ["db.closed"]
    assert (
        metric(http, "rtd_table_problem", table="db.closed") == metric(http, "rtd_table_stale", table="db.closed") == 1
    )
    assert metric(http, "rtd_table_stale", table="db.fine") == 0


@pytest.mark.parametrize(
    ("fault", "state", "words"),
    [
        (None, "starting", "source m is starting"),
        (UnavailableError("hunter2 is down"), "retrying", "once this fault has passed: *** is down"),
        (ConflictError("hunter2 is wrong"), "stopped", "`rtd mirror --restart m`, for this cause: *** is wrong"),
    ],
)
@pytest.mark.parametrize("tables", [(), ("db.a", "db.b")])
def test_all_tables_of_a_source_that_is_held_up_have_a_problem(server, http, tables, fault, state, words):
    source = start(http, *tables, state=SourceState.STARTING)
    if fault:
        source.fault = fault
        server.portal.call(source.failing.set)
    eventually(lambda: http.get("/v1/sources/m").ok()["state"] == state)
    problems = http.get("/readyz").ok()["problems"]
    assert list(problems) == list(tables or ["source m"])
    for name, problem in problems.items():
        assert "may differ" in problem
        assert words in problem
        assert metric(http, "rtd_table_problem", table=name) == 1
    for table in tables:
        assert problem_everywhere(http, table) == problems[table]
    assert http.get("/v1/tables/db.free").ok()["problem"] is None


def test_a_description_has_only_the_tables_own_troubles_and_no_secret(http):
    status = start(http, "db.a", "db.b", "db.ab").status
    status.stale = {"db.a": "hunter2 at s3://key:secret@bucket", "db.b": "another cause"}
    status.warnings = ["db.a.n is text.", "db.ab was renamed.", "hunter2 is trusted at db.internal."]
    (source,) = http.get(A).ok()["sources"]
    assert source["stale"] == {"db.a": "*** at s3://***@bucket"}
    assert source["warnings"] == ["db.a.n is text.", "*** is trusted at db.internal."]
    whole = http.get("/v1/sources/m").ok()
    assert (len(whole["stale"]), len(whole["warnings"])) == (2, 3)
    assert b"hunter2" not in http.get("/v1/status").body


@pytest.mark.parametrize("changes", [{"password": 31415926}, {"url": ["postgresql:///shop?password=31415926"]}])
def test_a_secret_of_the_wrong_type_is_not_repeated(http, changes):
    message = http.request("PATCH", "/v1/sources/any", json=changes).error(400)
    assert "must be a valid string" in message
    assert "31415926" not in message


def test_a_mirrors_table_takes_no_write_by_any_route(server, http):
    begun_earlier = http.post(f"{A}/replaces").ok()["id"]
    start(http, "db.a")
    event = json.dumps({"op": "c", "after": {"id": 1}}).encode()
    for refusal in (
        http.post(f"{A}/rows", json=[{"id": 1}]),
        http.post(f"{A}/rows", json=[{"id": 1}], op="delete"),
        http.post(f"{A}/rows", json=[{"id": 1, "new": 2}], evolve="true"),
        http.post(f"{A}/rows", body=event, headers={"content-type": DEBEZIUM}),
        http.post(f"{A}/replaces/{begun_earlier}/rows", json=[{"id": 1, "new": 2}], evolve="true"),
    ):
        assert "by the mirror m; change the rows there" in refusal.error(409)
    with rtd.blocking(rtd.connect(server.url)) as db:  # The client sends small requests over the stream.
        for change in (db.table("db.a").write, db.table("db.a").delete):
            with pytest.raises(ConflictError, match="by the mirror m"):
                change([{"id": 1}])
        assert db.table("db.a").count() == db.table("db.a").lookup([{"id": 1}]).num_rows == 0
        db.table("db.free").write([{"id": 1}])
    assert http.get(A).ok()["columns"] == http.get("/v1/tables/db.free").ok()["columns"]
    http.request("DELETE", "/v1/sources/m").ok()
    http.post(f"{A}/rows", json=[{"id": 1}]).ok()


@pytest.mark.parametrize("query", ["", "?evolve=true", "?op=replace"])
def test_a_write_is_refused_if_a_mirror_takes_the_table_while_its_body_arrives(http, query):
    body = b'[{"id": 1}]'
    head = f"POST {A}/rows{query} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    with http.connect() as client, client.makefile("rb") as reply:
        client.sendall(f"{head}Content-Length: {len(body)}\r\nExpect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in reply.readline() + reply.readline()
        start(http, "db.a")
        client.sendall(body)
        assert b" 409 " in reply.readline()


def test_a_mirrors_table_takes_only_the_alters_that_keep_its_rows(http):
    def alter(*changes):
        return http.request("PATCH", A, json={"changes": changes})

    def setting(option, value):
        return {"set": {"option": option, "value": value}}

    start(http, "db.a")
    harmless = setting("snapshot.time-retained", "2 h")
    for change in (
        {"add": {"name": "note", "type": "STRING"}},
        {"drop": "n"},
        {"rename": {"from": "n", "to": "m"}},
        {"retype": {"name": "n", "type": "BIGINT"}},
    ):
        assert "change the columns there" in alter(harmless, change).error(409)
    for option, value in (
        ("record-level.expire-time", "1 d"),
        ("partition.expiration-time", "1 d"),
        ("ignore-delete", "true"),
        ("deduplicate.ignore-delete", "true"),
        ("sequence.field", "n"),
        ("merge-engine", "first-row"),
        ("fields.n.aggregate-function", "sum"),
    ):
        assert f"do without the option {option}" in alter(setting(option, value)).error(409)
    assert http.get(A).ok()["schema_id"] == 0
    alter({"set": "nonsense"}).error(400)
    alter(harmless, {"reset": "ignore-delete"}).ok()
    http.post(f"{A}/compact").ok()
    http.request("DELETE", A).ok()
