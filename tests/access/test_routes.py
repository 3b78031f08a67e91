"""Every route, called with limited tokens."""

import json
from http.client import IncompleteRead

import pytest

from rtd.server.routes import ROUTES
from rtd.server.routing import Needs, RouteList
from rtd.sources.source import SourceState
from tests.access.scene import (
    DEFINITION,
    HIDDEN,
    LINES,
    READABLE,
    SECRET,
    TOKENS,
    caller,
    missing,
    scene,
    state_of_others,
    write_tokens,
)
from tests.server.samples import metric
from tests.server.steering import stand_in_for_postgres, start
from tests.server.test_stream import ask, open_stream
from tests.support.daemon import Daemon, eventually
from tests.support.http import read_reply

# Stated apart from the routes, so that a new route fails here until it is put under one of the tests below.
RULES = {
    "reads a table": "describe scan scan_by_post count lookup changes check snapshots progress producer_horizon "
    "list_jobs describe_job list_tags plan_scan",
    "writes a table": "write commit delete_where begin_replace stage finish_replace cancel_job",
    "administers a table": "alter drop compact repair takeover restore purge create_tag delete_tag",
    "creates a table": "create",
    "is for all tables": "list_sources describe_source add_source amend_source recopy_table verify_table "
    "restart_source remove_source",
    "is filtered": "list_tables metrics status readiness health openapi page page_script page_style",
    "uses a plan": "hold_lease read_memory release_lease",
    "checks each message": "stream",
    "checks each statement": "sql",  # See test_statements.py.
}
ROW = [{"id": 2, "note": "new"}]
BODIES = {
    "create": DEFINITION,
    "write": ROW,
    "stage": ROW,
    "lookup": [{"id": 1}],
    "scan_by_post": {},
    "plan_scan": {},
    "alter": {"changes": [{"add": {"name": "added", "type": "INT"}}]},
    "delete_where": {"where": "id = 1"},
    "restore": {"as_of": "kept"},
    "add_source": {"type": "postgres", "tables": ["mine.own"]},
    "amend_source": {"tables": ["mine.own"]},
}


def routes_that(*rules):
    names = " ".join(RULES[rule] for rule in rules).split()
    return [route for route in ROUTES if route.name in names]


def call(http, route, table="", *, query=None, **names):
    path = route.path.format(**{"table": table, "tag": "kept", "job": "j", "producer": "p", "source": "hush"} | names)
    query = {"follow": "false", "from": 0} if route.name == "changes" else query or {}
    return http.request(route.method, path, json=BODIES.get(route.name), **query)


def whole(reply):
    """The reply, less the headers that depend on when it was sent."""
    headers = [header for header in reply.headers.items() if header[0] not in ("date", "connection")]
    return reply.status, headers, reply.body.decode()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patches, scene(tmp_path_factory.mktemp("access")) as running:
        stand_in_for_postgres(patches)
        before = state_of_others(running)
        yield running
        assert state_of_others(running) == before


@pytest.fixture
def limited(server):
    return caller(server, "limited")


@pytest.fixture
def mirror(server):
    """A stale mirror of a readable table and of hidden ones, whose every word is a secret."""
    root = caller(server, "root")
    source = start(root, "mine.own", "shop.hush", "hush_db.hush_closed")
    source.upstream = "postgresql://hush.internal/hush"
    source.status.stale |= {"mine.own": "its key refers to hush", "shop.hush": "hush was dropped"}
    yield source
    root.request("DELETE", "/v1/sources/m").ok()


def test_every_route_has_a_rule():
    assert sorted(" ".join(RULES.values()).split()) == sorted(route.name for route in ROUTES)


@pytest.mark.parametrize(
    ("path", "needs"),
    [("/v1/tables/{table}/x", Needs.READ_ANY), ("/v1/tables/{table}/x", Needs.NOTHING), ("/v1/x", Needs.READ_TABLE)],
)
def test_a_rule_that_does_not_fit_its_path_cannot_be_declared(path, needs):
    with pytest.raises(ValueError, match="does not fit"):
        RouteList()("GET", path, needs)(call)


def test_a_hidden_table_is_answered_as_a_missing_one(server, limited):
    before = state_of_others(server)
    for route in routes_that("reads a table", "writes a table", "administers a table", "creates a table"):
        for name in (*HIDDEN, "hush", "%68ush", "shop%2Ehush", "SHOP.HUSH"):
            for http in (limited, caller(server, "reader")):
                hidden = call(http, route, name)
                absent = call(http, route, missing(name).replace("%68ush", "none"))
                assert hidden.status in (403, 404), (route.name, name)
                assert missing(str(whole(hidden))) == str(whole(absent)), (route.name, name)
        if route.name != "create":  # Nor does it differ from one that the token could read if it were there.
            hidden = call(limited, route, "shop.hush")
            assert str(whole(hidden)).replace("shop.hush", "mine.none") == str(whole(call(limited, route, "mine.none")))
    assert state_of_others(server) == before


def test_no_name_leads_out_of_a_database(limited):
    for name in ("mine.own.x", "mine...%2Fshop.db%2Fhush", "mine.%2E%2E", "mine.own%00", "mine.own%0A", "mine.*"):
        assert "is not a table name" in limited.get(f"/v1/tables/{name}/rows").error(400)


def test_a_readable_table_is_read_and_not_changed(server, limited):
    before = state_of_others(server)
    for name in ("shop.orders", "notes", "default.notes", "%6Eotes"):
        for route in routes_that("reads a table"):
            reply = call(limited, route, name)
            assert reply.status == 200 or "job" in reply.error(404), route.name
            assert not SECRET.search(reply.body.decode())
        for route in routes_that("writes a table", "administers a table", "creates a table"):
            assert call(limited, route, name).error(403).endswith("; the token has read"), route.name
    assert state_of_others(server) == before


def test_a_writable_table_takes_writes_and_nothing_more(limited):
    for route in routes_that("writes a table"):
        reply = call(limited, route, "shop.carts")
        assert reply.status == 200 or "no table" not in reply.error(404), route.name
    refusal = "this takes the admin scope on shop.carts; the token has write"
    for route in routes_that("administers a table", "creates a table"):
        assert call(limited, route, "shop.carts").error(403) == refusal
    (job,) = [job["id"] for job in limited.get("/v1/tables/shop.carts/jobs").ok()["jobs"] if job["kind"] == "replace"]
    wider = [{"id": 3, "more": 1}]
    for path, query in [("rows", {}), ("rows", {"op": "replace"}), (f"replaces/{job}/rows", {})]:
        assert limited.post(f"/v1/tables/shop.carts/{path}", json=wider, evolve="true", **query).error(403) == refusal
    limited.request("DELETE", f"/v1/tables/shop.carts/jobs/{job}").ok()


def test_an_administrator_of_a_database_does_everything_there(limited):
    limited.put("/v1/tables/mine.new", json=DEFINITION).ok()
    limited.post("/v1/tables/mine.new/rows", json=[{"id": 3, "more": 1}], evolve="true").ok()
    turns = {"create_tag": -1, "delete_tag": 1, "purge": 2, "drop": 3}
    for route in sorted(routes_that("administers a table"), key=lambda route: turns.get(route.name, 0)):
        call(limited, route, "mine.new").ok()


def test_a_job_is_not_reached_through_another_table(server, limited):
    root = caller(server, "root")
    root.put("/v1/tables/hush_db.busy", json=DEFINITION).ok()
    job = root.post("/v1/tables/hush_db.busy/replaces").ok()["id"]
    for route in ROUTES:
        if "{job}" in route.path:
            call(limited, route, "mine.own", job=job).error(404)
    root.request("DELETE", "/v1/tables/hush_db.busy").ok()


def test_a_refusal_comes_before_the_body(limited):
    for table, status in [("shop.hush", 404), ("shop.orders", 403)]:
        with limited.connect() as connection:
            head = f"POST /v1/tables/{table}/delete HTTP/1.1\r\nauthorization: Bearer {limited.token}\r\n"
            connection.sendall(f"{head}content-length: 100\r\n\r\n".encode())
            read_reply(connection).error(status)


@pytest.mark.usefixtures("mirror")
def test_sources_take_a_token_for_all_tables(limited):
    for route in routes_that("is for all tables"):
        for source in ("m", "none"):
            assert "scope on all tables" in call(limited, route, "mine.own", source=source).error(403)


@pytest.mark.parametrize("state", [SourceState.FOLLOWING, SourceState.STARTING, SourceState.RETRYING])
def test_no_listing_shows_a_hidden_table_or_a_source(server, limited, mirror, state):
    mirror.status.state = state
    mirror.status.last_error = "hush refused the connection"
    root = caller(server, "root")
    for http in (limited, caller(server, "reader"), server.http):
        for route in routes_that("is filtered"):
            reply = call(http, route)
            assert reply.status == 200 or (http.token is None and reply.status == 401)
            assert not SECRET.search(reply.body.decode()), route.name
    for path in ("/v1/tables", "/metrics", "/v1/status", "/readyz", "/v1/tables/mine.own"):
        assert SECRET.search(root.get(path).body.decode())

    assert limited.get("/v1/tables").ok() == {"tables": list(READABLE)}
    status = limited.get("/v1/status", table="mine.own").ok()
    assert [table["name"] for table in status["tables"]] == list(READABLE)
    assert [table["name"] for table in status["known_tables"]] == list(READABLE)
    assert limited.get("/v1/status", table="shop.hush").ok()["description"] is None
    described = limited.get("/v1/tables/mine.own").ok()
    assert not SECRET.search(json.dumps([status, described]))
    assert described["problem"].startswith("the table may differ from its source")
    assert limited.get("/readyz").ok()["problems"] == status["problems"] == {"mine.own": described["problem"]}
    assert metric(limited, "rtd_table_stale", table="mine.own") == metric(limited, "rtd_ready") == 1
    assert b'source="' not in limited.get("/metrics").body


@pytest.mark.usefixtures("mirror")
def test_a_mirrors_refusal_names_its_upstream_only_to_a_token_for_all_tables(server, limited):
    for route in ROUTES:
        if route.name in ("write", "delete_where", "begin_replace", "stage", "restore", "alter"):
            assert "is kept equal to its source by a mirror;" in call(limited, route, "mine.own").error(409)
            assert "hush.internal/hush by the mirror m;" in call(caller(server, "root"), route, "mine.own").error(409)


def test_a_failed_listing_names_no_hidden_table(server, limited, monkeypatch):
    backend = type(server.engine.notes._storage.backend)
    list_folder = backend.list

    async def failing(self, path):
        if path.startswith("hush_db.db/hush"):
            raise PermissionError(13, "Permission denied", f"{server.warehouse}/{path}")
        return await list_folder(self, path)

    monkeypatch.setattr(backend, "list", failing)
    monkeypatch.setattr("rtd.backoff.Backoff.next_delay_s", lambda _: None)
    assert SECRET.search(caller(server, "root").get("/v1/tables").error(503))
    assert not SECRET.search(limited.get("/v1/tables").error(503))
    assert not SECRET.search(limited.post("/v1/sql", json={"query": "from nowhere"}).body.decode())


def test_the_plan_of_a_hidden_table_is_answered_as_a_missing_one(server, limited):
    root = caller(server, "root")
    hidden = root.post("/v1/tables/shop.hush/plans", json={}).ok()["plan"]
    own = root.post("/v1/tables/shop.orders/plans", json={}).ok()["plan"]
    root.put(f"/v1/plans/{hidden}/leases/0").ok()
    for route in routes_that("uses a plan"):
        for run in (0, 1):
            absent = call(limited, route, plan="none", run=run)
            assert whole(call(limited, route, plan=hidden, run=run)) == whole(absent)
    assert root.request("DELETE", f"/v1/plans/{hidden}/leases/0").ok() == {"released": True}
    assert limited.put(f"/v1/plans/{own}/leases/0").ok()["location"].endswith("/shop.db/orders")
    assert limited.request("DELETE", f"/v1/plans/{own}/leases/0").ok() == {"released": True}


def test_a_stream_checks_each_message(server):
    def answers(table):
        with open_stream(server.url, f"/v1/tables/{table}/stream", token=TOKENS["limited"]) as socket:
            return [ask(socket, [{"id": 9}], op=op, key={"id": 1}) for op in ("get", "lookup", "write", "delete")]

    assert str(answers("shop.hush")).replace("shop.hush", "mine.none") == str(answers("mine.none"))
    assert [answer["status"] for answer in answers("hush")] == [404] * 4
    assert [answer["status"] for answer in answers("shop.orders")] == [200, 200, 403, 403]
    assert [answer["status"] for answer in answers("mine.own")] == [200] * 4


def test_a_reload_narrows_what_is_already_open(tmp_path):
    with Daemon(tmp_path, tokens_file=write_tokens(tmp_path)) as daemon:
        root = caller(daemon, "root")
        limited = caller(daemon, "limited")
        path = "/v1/tables/shop.carts"
        root.put(path, json=DEFINITION).ok()
        lease = f"/v1/plans/{limited.post(f'{path}/plans', json={}).ok()['plan']}/leases/0"
        limited.put(lease).ok()
        with (
            limited.open("GET", f"{path}/changes") as feed,
            open_stream(daemon.url, f"{path}/stream", token=limited.token) as socket,
        ):
            assert ask(socket, ROW, op="write")["status"] == 200
            assert json.loads(feed.readline())["id"] == 2
            write_tokens(tmp_path, LINES.replace("shop.carts", "shop.other"))
            daemon.reload()
            eventually(lambda: limited.get(path).status == 404)
            root.post(f"{path}/rows", json=[{"id": 3, "note": "hush"}]).ok()
            assert [ask(socket, [{"id": 3}], op=op)["status"] for op in ("lookup", "delete")] == [404, 404]
            with pytest.raises(IncompleteRead) as broken:
                feed.read()
            assert broken.value.partial == b""
        limited.put(lease).error(404)
        limited.get(f"{lease}/memory", partition="", bucket=0).error(404)
