"""Iceberg's REST catalog, request by request. test_iceberg_clients.py reads rows through it."""

import base64
import json
import re
from pathlib import Path
from urllib.parse import quote

import pytest

from rtd.errors import CorruptionError, OverloadedError, UnavailableError
from rtd.server.routes import ICEBERG_ROUTES
from tests.server.samples import iceberg_error, keyed
from tests.support.daemon import running_server
from tests.support.http import read_reply

V1 = "/iceberg/v1"
SHOP = f"{V1}/namespaces/shop"
SHOWN = ["a", "b-2", "c", "orders", "größe"]


@pytest.fixture(scope="module", autouse=True)
def tables(server):
    for name in SHOWN:
        server.http.put(f"/v1/tables/shop.{quote(name)}", json=keyed("v3")).ok()
    for name, iceberg in [("shop.plain", None), ("shop.declined", "off"), ("hr.staff", None), ("x.y", "v2")]:
        server.http.put(f"/v1/tables/{name}", json=keyed(iceberg)).ok()


def names_in(reply):
    return [identifier["name"] for identifier in reply["identifiers"]]


def write(http, table, key):
    http.post(f"/v1/tables/{table}/rows", json=[{"id": key}], ack="committed").ok()


def test_the_configuration_names_the_reads_and_nothing_of_storage(http):
    config = http.get(f"{V1}/config", warehouse="s3://any/thing").ok()
    assert config == http.get(f"{V1}/config").ok()
    assert (config["defaults"], config["overrides"]) == ({}, {})
    assert "GET /v1/{prefix}/namespaces/{namespace}/tables/{table}" in config["endpoints"]
    for endpoint in config["endpoints"]:
        method, path = endpoint.replace("/{prefix}", "").split()
        reply = http.request(method, "/iceberg" + path.format(namespace="shop", table="orders", view="v"))
        assert reply.status == (404 if "{view}" in path else {"GET": 200, "HEAD": 204}[method]), endpoint


def test_each_database_is_a_namespace_without_children(http):
    everything = {"namespaces": [["default"], ["hr"], ["shop"], ["x"]], "next-page-token": None}
    assert http.get(f"{V1}/namespaces").ok() == http.get(f"{V1}/namespaces", parent="").ok() == everything
    assert http.get(f"{V1}/namespaces", parent="shop").ok()["namespaces"] == []
    assert http.get(SHOP).ok() == {"namespace": ["shop"], "properties": {}}
    assert names_in(http.get(f"{V1}/namespaces/hr/tables").ok()) == []


@pytest.mark.parametrize("name", ["none", "SHOP", "shop\x1forders", "shop.orders", "../shop"])
def test_a_missing_namespace_is_named_as_one(http, name):
    path = f"{V1}/namespaces/{quote(name, safe='')}"
    replies = [http.get(f"{V1}/namespaces", parent=name), *(http.get(path + end) for end in ("", "/tables", "/views"))]
    for reply in replies:
        assert repr(name) in iceberg_error(reply, 404, "NoSuchNamespaceException")
    assert http.request("HEAD", path).status == 404


def test_only_tables_with_the_option_are_there(http):
    listing = http.get(f"{SHOP}/tables").ok()
    assert listing["identifiers"] == [{"namespace": ["shop"], "name": name} for name in sorted(SHOWN)]
    http.get(f"{SHOP}/tables/{quote('größe')}").ok()
    for name in ("plain", "declined"):
        assert "rtd.iceberg" in iceberg_error(http.get(f"{SHOP}/tables/{name}"), 404, "NoSuchTableException")
        assert http.request("HEAD", f"{SHOP}/tables/{name}").status == 404


@pytest.mark.parametrize(
    "path", ["shop/tables/none", "none/tables/a", "shop%1Forders/tables/snapshots", "shop/tables/orders.files"]
)
def test_any_name_that_is_no_table_is_a_missing_table(http, path):
    iceberg_error(http.get(f"{V1}/namespaces/{path}"), 404, "NoSuchTableException")


def test_a_table_comes_and_goes_with_its_option(http):
    http.put("/v1/tables/x.switched", json=keyed()).ok()
    for value, is_there in [("v2", True), ("off", False), ("v3", True)]:
        change = {"set": {"option": "rtd.iceberg", "value": value}}
        http.request("PATCH", "/v1/tables/x.switched", json={"changes": [change]}).ok()
        assert ("switched" in names_in(http.get(f"{V1}/namespaces/x/tables").ok())) == is_there
        assert http.request("HEAD", f"{V1}/namespaces/x/tables/switched").status == (204 if is_there else 404)
    http.request("DELETE", "/v1/tables/x.switched").ok()
    assert names_in(http.get(f"{V1}/namespaces/x/tables").ok()) == ["y"]
    assert http.request("HEAD", f"{V1}/namespaces/x/tables/switched").status == 404


def test_a_listing_opens_no_table(server, tmp_path):
    with running_server(tmp_path, warehouse=server.warehouse) as other:
        assert names_in(other.http.get(f"{SHOP}/tables").ok()) == sorted(SHOWN)
        assert other.http.get("/v1/status").ok()["tables"] == []


@pytest.mark.parametrize("size", [1, 2, 4, 5, 6])
@pytest.mark.parametrize(("path", "key"), [(f"{SHOP}/tables", "identifiers"), (f"{V1}/namespaces", "namespaces")])
def test_pages_add_up_to_the_listing(http, path, key, size):
    whole = http.get(path).ok()
    assert http.get(path, pageSize=size).ok() == http.get(path, pageToken="").ok() == whole
    pages = []
    token = ""
    while token is not None:
        reply = http.get(path, pageToken=token, pageSize=size).ok()
        pages.append(reply[key])
        token = reply["next-page-token"]
    assert pages == [whole[key][start : start + size] for start in range(0, len(whole[key]), size)]


def test_a_page_goes_on_after_a_table_that_was_dropped(http):
    http.put("/v1/tables/x.a", json=keyed("v3")).ok()
    first = http.get(f"{V1}/namespaces/x/tables", pageToken="", pageSize=1).ok()
    http.request("DELETE", "/v1/tables/x.a").ok()
    second = http.get(f"{V1}/namespaces/x/tables", pageToken=first["next-page-token"], pageSize=1).ok()
    assert (names_in(first), names_in(second)) == (["a"], ["y"])


@pytest.mark.parametrize(
    ("path", "name", "value"),
    [
        ("tables", "pageSize", 0),
        ("tables", "pageSize", -1),
        ("tables", "pageSize", "many"),
        ("tables", "pageToken", "orders"),
        ("tables", "pageToken", "ff"),
        ("tables/orders", "snapshots", "some"),
    ],
)
def test_a_wrong_parameter_is_named(http, path, name, value):
    assert name in iceberg_error(http.get(f"{SHOP}/{path}", **{name: value}), 400, "BadRequestException")


def test_a_table_is_loaded_as_its_current_file_has_it(http):
    write(http, "shop.a", 1)
    headers = {"x-iceberg-access-delegation": "vended-credentials"}
    loaded = http.get(f"{SHOP}/tables/a", headers=headers, **{"referenced-by": "shop\x1fview"}).ok()
    described = http.get("/v1/tables/shop.a").ok()
    location = described["iceberg"]["metadata_location"]
    stored = json.loads(Path(location.removeprefix("file://")).read_bytes())
    assert loaded == {"metadata-location": location, "metadata": stored, "config": {}}
    assert stored["current-snapshot-id"] == described["snapshot_id"]


def test_engines_are_told_to_delete_no_file_even_before_the_first_commit(http):
    assert http.get(f"{SHOP}/tables/orders").ok()["metadata"]["properties"]["gc.enabled"] == "false"


def test_refs_leave_out_the_snapshots_that_nothing_names(http):
    write(http, "shop.c", 1)
    tagged = http.put("/v1/tables/shop.c/tags/kept").ok()["snapshot_id"]
    write(http, "shop.c", 2)
    write(http, "shop.c", 3)
    whole, named = (http.get(f"{SHOP}/tables/c", snapshots=mode).ok()["metadata"] for mode in ("all", "refs"))
    assert [snapshot["snapshot-id"] for snapshot in named["snapshots"]] == [tagged, whole["current-snapshot-id"]]
    assert len(whole["snapshots"]) > 2
    assert named | {"snapshots": whole["snapshots"]} == whole


def test_an_etag_holds_until_the_metadata_changes(http):
    path = f"{SHOP}/tables/b-2"

    def status(known, **query):
        return http.get(path, headers={"if-none-match": known}, **query).status

    etag = http.get(path).headers["etag"]
    unchanged = http.get(path, headers={"if-none-match": etag})
    assert (unchanged.status, unchanged.headers["etag"], unchanged.body) == (304, etag, b"")
    assert [status(known) for known in (f'"other", W/{etag}', "*", '"other"')] == [304, 304, 200]
    assert status(etag, snapshots="refs") == 200

    http.request("DELETE", "/v1/tables/shop.b-2").ok()
    http.put("/v1/tables/shop.b-2", json=keyed("v3")).ok()
    assert status(etag) == 200
    etag = http.get(path).headers["etag"]
    write(http, "shop.b-2", 1)
    assert status(etag) == 200


def test_a_report_of_metrics_is_taken(http):
    report = {"report-type": "scan-report"}
    assert http.post(f"{SHOP}/tables/orders/metrics", json=report).status == 204
    iceberg_error(http.post(f"{SHOP}/tables/none/metrics", json=report), 404, "NoSuchTableException")
    iceberg_error(http.post(f"{SHOP}/tables/orders/metrics", body=b"{"), 400, "BadRequestException")


def test_there_are_no_views(http):
    assert http.get(f"{SHOP}/views").ok() == {"identifiers": [], "next-page-token": None}
    iceberg_error(http.get(f"{SHOP}/views/orders"), 404, "NoSuchViewException")


def test_a_daemon_without_tokens_takes_any_oauth_secret(http):
    basic = {"authorization": "Basic " + base64.b64encode(b"id:").decode()}
    assert http.post(f"{V1}/oauth/tokens", body=b"grant_type=client_credentials", headers=basic).ok()["access_token"]
    refusal = http.post(f"{V1}/oauth/tokens", body=b"grant_type=password")
    assert (refusal.status, refusal.json["error"]) == (400, "unsupported_grant_type")


@pytest.mark.parametrize(
    "request_line",
    [
        "POST namespaces",
        "DELETE namespaces/shop",
        "POST namespaces/shop/properties",
        "POST namespaces/shop/tables",
        "POST namespaces/shop/register",
        "POST namespaces/shop/tables/orders",
        "DELETE namespaces/shop/tables/orders?purgeRequested=true",
        "POST namespaces/shop/tables/orders/unregister",
        "POST tables/rename",
        "POST transactions/commit",
        "POST namespaces/shop/views",
        "POST namespaces/shop/register-view",
        "POST namespaces/shop/views/v",
        "DELETE namespaces/shop/views/v",
        "POST views/rename",
    ],
)
def test_every_write_is_refused(http, request_line):
    method, path = request_line.split()
    assert "read-only" in iceberg_error(http.request(method, f"{V1}/{path}", json={}), 403, "ForbiddenException")
    assert http.request("HEAD", f"{SHOP}/tables/orders").status == 204


def test_what_is_not_served_is_refused_in_icebergs_form(http):
    iceberg_error(http.post(f"{SHOP}/tables/orders/plan"), 406, "UnsupportedOperationException")
    for end in ("tables/orders/credentials", "tables/orders/plan/1", "functions", "functions/f"):
        iceberg_error(http.get(f"{SHOP}/{end}"), 403, "ForbiddenException")
    for end in ("sign", "tasks"):
        iceberg_error(http.post(f"{SHOP}/tables/orders/{end}"), 403, "ForbiddenException")
    for path in ("/iceberg", "/iceberg/", "/iceberg/v2/config", f"{V1}/prefix/namespaces"):
        assert path in iceberg_error(http.get(path), 404, "NotFoundException")
    wrong_method = http.put(SHOP)
    iceberg_error(wrong_method, 405, "UnsupportedOperationException")
    assert "GET" in wrong_method.headers["allow"]
    iceberg_error(http.get(f"{V1}/namespaces/%FF"), 400, "BadRequestException")
    iceberg_error(http.get(SHOP, headers={"origin": "http://other.test"}), 403, "ForbiddenException")
    with http.connect() as connection:
        connection.sendall(f"GET {SHOP} HTTP/1.1\r\nlong: {'x' * 70_000}\r\n\r\n".encode())
        iceberg_error(read_reply(connection), 431, "BadRequestException")


def test_other_paths_keep_rtds_form(http):
    assert "add /iceberg to the URI" in http.get("/v1/config").error(404)
    http.get("/icebergs").error(404)


@pytest.mark.parametrize(
    ("error", "status", "kind"),
    [
        (OverloadedError, 503, "SlowDownException"),
        (UnavailableError, 503, "ServiceUnavailableException"),
        (CorruptionError, 500, "InternalServerError"),
        (KeyError, 500, "InternalServerError"),
    ],
)
def test_a_fault_of_the_daemon_is_told_in_icebergs_form(server, http, monkeypatch, error, status, kind):
    async def failing(name):
        raise error("it broke")

    monkeypatch.setattr(server.engine, "table", failing)
    reply = http.get(f"{SHOP}/tables/orders")
    iceberg_error(reply, status, kind)
    assert reply.headers["retry-after"] == (None if status == 500 else "1")


def test_the_manual_names_every_route_that_is_served(http):
    manual = (Path(__file__).parents[2] / "docs/iceberg-catalog.md").read_text()
    served = {route.path for route in ICEBERG_ROUTES if route.name in ("iceberg_config", "iceberg_token")}
    served |= {re.sub(r"\w+ /v1/{prefix}", V1, line) for line in http.get(f"{V1}/config").ok()["endpoints"]}
    assert [path for path in served if f"`{path.removeprefix(V1)}`" not in manual] == []
