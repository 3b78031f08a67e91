"""The daemon's default for `rtd.iceberg`, and what people are shown of a table's Iceberg metadata."""

import errno
import json

import pytest

import rtd
from rtd.cli.description import print_description
from rtd.lake.storage import RETRY_NEVER
from tests.server.samples import check_against, keyed, metric
from tests.support.daemon import eventually, running_server


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    """Its table `earlier` is from before the default was set."""
    folder = tmp_path_factory.mktemp("server")
    with running_server(folder) as earlier:
        earlier.http.put("/v1/tables/earlier", json=keyed()).ok()
    with running_server(folder, iceberg="v3") as running:
        yield running


def format_of(description):
    return description["iceberg"] and description["iceberg"]["format"]


def execute(http, query):
    http.post("/v1/sql", json={"query": query, "write": True}).ok()


def printed(http, table, capsys):
    print_description(http.get(f"/v1/tables/{table}").ok())
    return " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("stated", "expected"), [(None, "v3"), ("v2", "v2"), ("off", None)])
def test_a_new_table_gets_the_default_unless_it_states_the_option(http, stated, expected):
    for is_new in (True, False):
        created = http.put(f"/v1/tables/stated_{stated}", json=keyed(stated)).ok()
        assert (created["created"], format_of(created), created["warnings"]) == (is_new, expected, [])
        assert created["options"]["rtd.iceberg"] == (stated or "v3")


@pytest.mark.parametrize("rest", ["(id bigint primary key)", "as select 1 as id", "as select 1 as id with no data"])
def test_sql_creates_tables_with_the_default(http, rest):
    execute(http, f"create table by_sql {rest}")
    described = http.get("/v1/tables/by_sql").ok()
    assert (format_of(described), described["iceberg"]["snapshot_id"]) == ("v3", described["snapshot_id"])
    http.get("/iceberg/v1/namespaces/default/tables/by_sql").ok()
    execute(http, "drop table by_sql")


def test_creating_an_earlier_table_again_changes_nothing(http):
    for stated in (None, "off"):
        again = http.put("/v1/tables/earlier", json=keyed(stated)).ok()
        assert (again["created"], again["iceberg"], again["schema_id"], again["warnings"]) == (False, None, 0, [])
    assert "rtd.iceberg (off), not (v3)" in http.put("/v1/tables/earlier", json=keyed("v3")).error(409)


@pytest.mark.parametrize(
    ("name", "unfit", "cause"),
    [
        ("timed", {"note": "TIME"}, "column 'note'"),
        ("merged", {"deletion-vectors.enabled": "false"}, "deletion-vectors.enabled"),
    ],
)
def test_a_table_that_cannot_take_the_default_goes_without_and_says_why(http, caplog, name, unfit, cause):
    path = f"/v1/tables/{name}"
    assert cause in http.put(path, json=keyed("v3", **unfit)).error(400)
    for _ in range(2):
        created = http.put(path, json=keyed(**unfit)).ok()
        (warning,) = created["warnings"]
        assert (created["iceberg"], created["problem"], cause in warning) == (None, None, True)
        assert "rtd.iceberg" not in created["options"]
    assert caplog.messages.count(f"table default.{name}: {warning}") == 1

    opting_out = {"changes": [{"set": {"option": "rtd.iceberg", "value": "off"}}]}
    assert http.request("PATCH", path, json=opting_out).ok()["warnings"] == []


def test_a_table_that_is_created_with_unfit_rows_goes_without_too(http, caplog):
    execute(http, "create table filled as select time '10:00:00' as opens")
    described = http.get("/v1/tables/filled").ok()
    assert (described["iceberg"], described["live_rows"]) == (None, 1)
    assert f"table default.filled: {described['warnings'][0]}" in caplog.messages


async def test_an_embedded_engine_takes_the_default_as_an_argument(tmp_path):
    async with rtd.open(tmp_path, iceberg="v2") as db:
        assert format_of(await (await db.create_table("t", {"id": "BIGINT"})).describe()) == "v2"
    async with rtd.open(tmp_path) as db:
        assert format_of(await (await db.create_table("t", {"id": "BIGINT"})).describe()) == "v2"
        assert format_of(await (await db.create_table("u", {"id": "BIGINT"})).describe()) is None
    with pytest.raises(rtd.InvalidInputError, match="iceberg must be one of v3, v2, off, not 'yes'"):
        rtd.open(tmp_path, iceberg="yes")


def test_the_state_is_described_as_openapi_says(http, capsys):
    http.put("/v1/tables/shown", json=keyed()).ok()
    http.post("/v1/tables/shown/rows", json=[{"id": 1}], ack="committed").ok()
    http.put("/v1/tables/shown/tags/main").ok()
    openapi = http.get("/openapi.json").ok()
    state = http.get("/v1/tables/shown").ok()["iceberg"]
    assert state.keys() == openapi["components"]["schemas"]["IcebergState"]["properties"].keys()
    for path, url in [("/v1/tables/{table}", "/v1/tables/shown"), ("/v1/status", "/v1/status?table=shown")]:
        content = openapi["paths"][path]["get"]["responses"]["200"]["content"]["application/json"]
        check_against(openapi, http.get(url).ok(), content)
    shown = printed(http, "shown", capsys)
    assert f"iceberg v3, up to date location {state['location']} metadata {state['metadata_location']}" in shown
    assert "left out tag main: Iceberg keeps this name" in shown
    assert "iceberg" not in printed(http, "earlier", capsys)
    assert metric(http, "rtd_iceberg_snapshots_behind", table="default.shown") == 0
    assert metric(http, "rtd_iceberg_snapshots_behind", table="default.earlier") is None


def test_a_failure_to_publish_is_a_problem_everywhere_until_it_heals(server, http, monkeypatch, capsys):
    name = "default.failing"
    loading = "/iceberg/v1/namespaces/default/tables/failing"
    http.put(f"/v1/tables/{name}", json=keyed()).ok()
    http.post(f"/v1/tables/{name}/rows", json=[{"id": 1}], ack="committed").ok()
    before = http.get(loading).ok()
    backend = type(server.engine.notes._storage.backend)
    create = backend.create

    async def failing(self, path, data):
        if "/iceberg/" in path:
            raise OSError(errno.EACCES, "refused by https://user:password-1234@store.test")
        return await create(self, path, data)

    with monkeypatch.context() as patches:
        patches.setattr(backend, "create", failing)
        patches.setattr("rtd.engine.publisher.RETRY_BRIEFLY", RETRY_NEVER)
        http.post(f"/v1/tables/{name}/rows", json=[{"id": 2}], ack="committed").ok()
        described = http.get(f"/v1/tables/{name}").ok()
        behind = described["snapshot_id"] - before["metadata"]["current-snapshot-id"]
        status = http.get("/v1/status").ok()
        for problem in (described["problem"], http.get("/readyz").ok()["problems"][name], status["problems"][name]):
            assert "Iceberg's readers may see an older version" in problem
            assert "refused by" in problem
        assert "password-1234" not in json.dumps([described, status])
        assert metric(http, "rtd_table_problem", table=name) == 1
        assert metric(http, "rtd_iceberg_snapshots_behind", table=name) == behind > 1
        assert f"iceberg v3, {behind} snapshots behind" in printed(http, name, capsys)
        assert http.get(loading).ok() == before

    eventually(lambda: not http.get("/readyz").ok()["problems"])
    assert metric(http, "rtd_iceberg_snapshots_behind", table=name) == 0
    assert http.get(loading).ok()["metadata"]["current-snapshot-id"] >= described["snapshot_id"]
