"""pyiceberg's client of the REST catalog."""

import pyarrow as pa
import pytest
from pyiceberg import exceptions
from pyiceberg.catalog.rest import RestCatalog

from tests.server.samples import TOKENS, keyed
from tests.support.daemon import Daemon, running_server
from tests.support.http import Http

pytestmark = pytest.mark.iceberg


def catalog_of(server, **properties):
    return RestCatalog("rtd", uri=f"{server.url}/iceberg", **properties)


def rows_of(table, **scan):
    return {row["id"]: row["note"] for row in table.scan(**scan).to_arrow().to_pylist()}


def upsert(http, table, notes):
    rows = [{"id": key, "note": note} for key, note in notes.items()]
    http.post(f"/v1/tables/{table}/rows", json=rows, ack="committed").ok()


@pytest.mark.parametrize("snapshots", ["all", "refs"])
@pytest.mark.parametrize("version", ["v2", "v3"])
def test_each_commit_and_tag_is_read(server, http, version, snapshots):
    name = f"{snapshots}.{version}"
    http.put(f"/v1/tables/{name}", json=keyed(version)).ok()
    catalog = catalog_of(server, warehouse="any", **{"snapshot-loading-mode": snapshots, "rest-page-size": "1"})
    assert (snapshots,) in catalog.list_namespaces()
    assert (snapshots, version) in catalog.list_tables(snapshots)
    table = catalog.load_table(name)
    assert rows_of(table) == {}
    upsert(http, name, {1: "a", 2: "b"})
    http.put(f"/v1/tables/{name}/tags/first").ok()
    upsert(http, name, {2: "c", 3: "d"})
    assert rows_of(table.refresh()) == {1: "a", 2: "c", 3: "d"}
    assert rows_of(table, snapshot_id=table.snapshot_by_name("first").snapshot_id) == {1: "a", 2: "b"}


def test_what_is_missing_or_refused_raises_the_clients_own_errors(server, http):
    http.put("/v1/tables/shop.orders", json=keyed("v2")).ok()
    catalog = catalog_of(server)
    assert (catalog.namespace_exists("shop"), catalog.namespace_exists("shop.orders")) == (True, False)
    assert (catalog.table_exists("shop.orders"), catalog.table_exists("shop.none")) == (True, False)
    assert (catalog.view_exists("shop.orders"), catalog.list_views("shop")) == (False, [])
    assert (catalog.load_namespace_properties("shop"), catalog.list_namespaces("shop")) == ({}, [])
    with pytest.raises(exceptions.NoSuchTableError, match=r"shop\.none"):
        catalog.load_table("shop.none")
    with pytest.raises(exceptions.NoSuchNamespaceError):
        catalog.list_tables("none")
    with pytest.raises(NotImplementedError, match="does not support"):
        catalog.create_table("shop.new", pa.schema([("id", pa.int64())]))
    with pytest.raises(NotImplementedError, match="does not support"):
        catalog.drop_table("shop.orders")


def test_a_token_is_sent_as_it_is_or_by_oauth(tmp_path, tokens_file):
    with running_server(tmp_path, tokens_file=tokens_file, iceberg="v3") as server:
        Http(server.url, token=TOKENS["admin"]).put("/v1/tables/t", json=keyed()).ok()
        token = TOKENS["read"]
        oauth_url = f"{server.url}/iceberg/v1/oauth/tokens"
        oauth = {"client_id": "any", "client_secret": token, "token_url": oauth_url}
        for login in (
            {"token": token},
            {"credential": f"any:{token}", "oauth2-server-uri": oauth_url},
            {"auth": {"type": "oauth2", "oauth2": oauth}},
        ):
            assert catalog_of(server, **login).list_tables("default") == [("default", "t")]
        with pytest.raises(exceptions.UnauthorizedError):
            catalog_of(server)
        with pytest.raises(exceptions.OAuthError, match="invalid_client"):
            catalog_of(server, credential="any:wrong", **{"oauth2-server-uri": oauth_url})


def test_a_daemon_that_does_not_own_a_table_on_s3_shows_each_commit(tmp_path, s3):
    storage = {
        "s3.endpoint": s3.endpoint,
        "s3.access-key-id": s3.options["key"],
        "s3.secret-access-key": s3.options["secret"],
        "s3.region": s3.options["client_kwargs"]["region_name"],
    }
    with (
        Daemon(tmp_path / "owner", "--iceberg", "v3", warehouse=s3.url, env=s3.env) as owner,
        Daemon(tmp_path / "other", warehouse=s3.url, env=s3.env) as other,
    ):
        owner.http.put("/v1/tables/shop.orders", json=keyed()).ok()
        expected = {}
        for turn in range(3):
            expected |= {0: f"turn {turn}", turn + 1: "new"}
            upsert(owner.http, "shop.orders", {0: expected[0], turn + 1: "new"})
            for daemon in (other, owner):
                catalog = catalog_of(daemon, **storage)
                assert catalog.list_tables("shop") == [("shop", "orders")]
                assert rows_of(catalog.load_table("shop.orders")) == expected

        headers = {"x-iceberg-access-delegation": "vended-credentials"}
        for path in ("config", "namespaces/shop/tables/orders"):
            reply = owner.http.get(f"/iceberg/v1/{path}", headers=headers).body.decode()
            assert [secret for secret in (s3.options["secret"], s3.endpoint) if secret in reply] == []
        change = {"set": {"option": "rtd.iceberg", "value": "off"}}
        owner.http.request("PATCH", "/v1/tables/shop.orders", json={"changes": [change]}).ok()
        assert not catalog_of(other).table_exists("shop.orders")
