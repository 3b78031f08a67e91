"""Every route of Iceberg's catalog, called with limited tokens."""

import base64
import json
from urllib.parse import urlencode

import pytest

from rtd.server.routes import ICEBERG_ROUTES
from tests.access.scene import HIDDEN, READABLE, SECRET, TOKENS, caller, missing, scene
from tests.access.test_routes import whole
from tests.server.samples import iceberg_error
from tests.support.http import Http

NAMESPACES = "/iceberg/v1/namespaces"
OAUTH = "/iceberg/v1/oauth/tokens"
GUARDED = [route for route in ICEBERG_ROUTES if route.path != OAUTH]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with scene(tmp_path_factory.mktemp("access"), iceberg="v3") as running:
        yield running


def call(http, route, name):
    namespace, table = name.split(".")
    path = route.path.format(namespace=namespace, table=table, view=table, function=table, plan="p")
    return http.request(route.method, path, json={} if route.method == "POST" else None)


def test_every_route_takes_a_token(server):
    for route in GUARDED:
        for http in (server.http, Http(server.url, token="unknown-0123456789abcdef")):
            reply = call(http, route, "shop.orders")
            assert (reply.status, reply.headers["www-authenticate"]) == (401, "Bearer"), route.name
            if route.method != "HEAD":
                iceberg_error(reply, 401, "NotAuthorizedException")


def test_what_is_hidden_is_answered_as_what_is_missing(server):
    for route in GUARDED:
        for name in HIDDEN:
            for http in (caller(server, "limited"), caller(server, "reader")):
                hidden = call(http, route, name)
                assert missing(str(whole(hidden))) == str(whole(call(http, route, missing(name)))), (route.name, name)
                if "{table}" in route.path:
                    assert hidden.status == 404, (route.name, name)


def test_a_hidden_table_does_not_differ_from_a_missing_one_that_the_token_covers(server):
    limited = caller(server, "limited")
    for route in GUARDED:
        if route.name in ("iceberg_load_table", "iceberg_table_exists", "iceberg_report_metrics"):
            hidden = str(whole(call(limited, route, "shop.hush"))).replace("shop.hush", "mine.none")
            assert hidden == str(whole(call(limited, route, "mine.none")))


@pytest.mark.parametrize(
    ("token", "expected"), [("root", HIDDEN + READABLE), ("limited", READABLE), ("reader", ["shop.orders"])]
)
def test_a_token_lists_and_loads_its_own_tables(server, token, expected):
    http = caller(server, token)
    namespaces = [name for (name,) in http.get(NAMESPACES).ok()["namespaces"]]
    assert set(namespaces) == {"default", *(name.split(".")[0] for name in expected)}
    found = []
    for namespace in namespaces:
        for identifier in http.get(f"{NAMESPACES}/{namespace}/tables").ok()["identifiers"]:
            found.append(f"{namespace}.{identifier['name']}")
            loaded = http.get(f"{NAMESPACES}/{namespace}/tables/{identifier['name']}").ok()
            described = http.get(f"/v1/tables/{found[-1]}").ok()
            assert described["iceberg"]["metadata_location"] == loaded["metadata-location"]
            assert bool(SECRET.search(json.dumps([loaded, described]))) == (found[-1] in HIDDEN)
    assert found == sorted(expected)


def test_neither_a_page_nor_a_parent_betrays_a_hidden_name(server):
    reader = caller(server, "reader")
    page = reader.get(f"{NAMESPACES}/shop/tables", pageToken="", pageSize=1).ok()
    assert page == {"identifiers": [{"namespace": ["shop"], "name": "orders"}], "next-page-token": None}
    iceberg_error(reader.get(NAMESPACES, parent="hush_db"), 404, "NoSuchNamespaceException")
    assert not SECRET.search(reader.get("/metrics").body.decode())


def test_oauth_gives_back_only_a_token_that_the_caller_has(server):
    def log_in(headers=None, **form):
        return server.http.post(OAUTH, body=urlencode({"grant_type": "client_credentials"} | form), headers=headers)

    def basic(pair):
        return {"authorization": f"Basic {base64.b64encode(pair).decode()}"}

    token = TOKENS["reader"]
    assert log_in(client_id="any", client_secret=token).ok()["access_token"] == token
    assert log_in(basic(f"any:{token}".encode())).ok()["access_token"] == token
    wrong_headers = [basic(b"any:wrong"), basic(b"\xff"), {"authorization": "Basic é"}]
    for refusal in (log_in(), log_in(client_secret=token[:-1]), log_in(client_id=token), *map(log_in, wrong_headers)):
        assert (refusal.status, refusal.json["error"]) == (401, "invalid_client")
    assert log_in(client_secret="x" * 20_000).status == 413
