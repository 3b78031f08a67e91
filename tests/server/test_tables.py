from pathlib import Path
from urllib.parse import quote

import pytest

from tests.server.samples import ORDERS, ROWS, by_id


def test_a_table_is_created_listed_described_and_dropped(http):
    created = http.put("/v1/tables/shop.items", json=ORDERS).ok()
    assert (created["name"], created["created"], created["primary_key"]) == ("shop.items", True, ["id"])
    assert http.put("/v1/tables/shop.items", json=ORDERS).ok()["created"] is False
    assert "shop.items" in http.get("/v1/tables").ok()["tables"]
    assert http.get("/v1/tables/shop.items").ok()["columns"][0] == {"name": "id", "type": "BIGINT NOT NULL"}

    assert http.request("DELETE", "/v1/tables/shop.items").ok() == {"dropped": "shop.items"}
    assert "shop.items" not in http.get("/v1/tables").ok()["tables"]
    assert "shop.items" in http.get("/v1/tables/shop.items").error(404)


def test_a_bare_name_is_in_the_default_database(http):
    assert http.put("/v1/tables/bare", json=ORDERS).ok()["name"] == "default.bare"
    assert http.request("DELETE", "/v1/tables/bare").ok() == {"dropped": "default.bare"}


def test_another_definition_is_a_conflict(http, orders):
    assert "bucket" in http.put(orders, json=ORDERS | {"options": {"bucket": "9"}}).error(409)


def test_an_alter_replies_with_the_new_schema_and_keeps_the_rows(http, orders):
    http.post(f"{orders}/rows", json=ROWS[:1]).ok()
    changes = [{"rename": {"from": "note", "to": "text"}}, {"drop": "n"}, {"add": {"name": "paid", "type": "BOOLEAN"}}]
    altered = http.request("PATCH", orders, json={"changes": changes}).ok()
    assert [column["name"] for column in altered["columns"]] == ["id", "text", "paid"]
    assert http.get(f"{orders}/rows").rows == [{"id": 1, "text": "one", "paid": None}]


def test_commits_and_compactions_show_as_snapshots_of_a_sound_table(http, orders):
    http.post(f"{orders}/rows", json=ROWS).ok()
    committed = http.post(f"{orders}/commit").ok()["snapshot_id"]
    assert by_id(http.get(f"{orders}/rows", committed="true").rows) == ROWS
    assert http.post(f"{orders}/compact").ok()["snapshot_id"] >= committed
    assert committed in [snapshot["id"] for snapshot in http.get(f"{orders}/snapshots").ok()["snapshots"]]
    assert http.post(f"{orders}/check").ok() == {"problems": []}


@pytest.mark.parametrize(
    ("method", "body", "cause"),
    [
        ("PUT", b"", "not valid JSON"),
        ("PUT", b'{"columns": [', "not valid JSON"),
        ("PUT", b"\xff\xfe\xfd", "not valid JSON"),
        ("PUT", b"[]", "JSON object"),
        ("PUT", b"[" * 100_000, "nested too deeply"),
        ("PUT", b'{"columns": [], "columns": []}', "twice"),
        ("PUT", b'{"columns": [{"name": "\\ud800", "type": "INT"}]}', "surrogate"),
        ("PUT", b'{"columns": [{"name": "a", "type": "WHOLE"}]}', "WHOLE"),
        ("PUT", b'{"columns": [{"name": "a", "type": "INT"}], "options": {"buckt": "2"}}', "buckt"),
        ("PATCH", b"{}", '"changes"'),
        ("PATCH", b'{"changes": ["drop"]}', '"changes"'),
        ("PATCH", b'{"changes": [], "force": true}', '"changes"'),
        ("PATCH", b'{"changes": [{"drop": "n"}, {"drop": "nothing"}]}', "nothing"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_definition_or_change_is_refused_and_changes_nothing(http, orders, method, body, cause):
    before = http.get("/v1/tables").ok(), http.get(orders).ok()["columns"]
    path = orders if method == "PATCH" else "/v1/tables/never"
    assert cause in http.request(method, path, body=body, headers={"content-type": "application/json"}).error(400)
    assert (http.get("/v1/tables").ok(), http.get(orders).ok()["columns"]) == before


@pytest.mark.parametrize(
    "name",
    ["..", ".", "../x", "../../x.y", "a/b", "/tmp/x", "a\\b", "a\0b", "a\r\nb: c", ".x", "x.", "a.b.c", "x" * 5000],
)
def test_a_name_cannot_be_a_path(server, http, name):
    folder = Path(server.warehouse).parent
    before = set(folder.rglob("*"))
    path = "/v1/tables/" + quote(name, safe="").replace(".", "%2E")
    http.put(path, json=ORDERS).error(400)
    http.post(f"{path}/rows", json=ROWS).error(400)
    http.request("DELETE", path).error(400)
    assert set(folder.rglob("*")) == before


def test_unknown_routes_and_methods_get_the_error_form(http, orders):
    assert "/openapi.json" in http.get("/v2/tables").error(404)
    http.get(f"{orders}/rows/").error(404)
    wrong = http.request("DELETE", f"{orders}/rows")
    assert "GET, POST" in wrong.error(405)
    assert wrong.headers["allow"] == "GET, POST"
    assert "UTF-8" in http.get("/v1/tables/%ff").error(400)


def test_head_works_as_a_probe(http):
    reply = http.request("HEAD", "/healthz")
    assert (reply.status, reply.body) == (200, b"")


def test_a_bug_is_a_500_that_is_logged_but_not_shown(server, http, monkeypatch, caplog):
    async def broken():
        raise KeyError("inner workings")

    monkeypatch.setattr(server.engine, "list_tables", broken)
    assert "inner workings" not in http.get("/v1/tables").error(500)
    assert "inner workings" in caplog.text


def test_other_systems_type_names_make_a_table_that_takes_their_values(http):
    given = {"id": "UUID", "note": "TEXT", "paid": "BOOL", "at": "TIMESTAMPTZ"}
    columns = [{"name": name, "type": kind} for name, kind in given.items()]
    http.put("/v1/tables/other_names", json={"columns": columns, "primary_key": ["id"]}).ok()
    described = [column["type"] for column in http.get("/v1/tables/other_names").ok()["columns"]]
    assert described == ["STRING NOT NULL", "STRING", "BOOLEAN", "TIMESTAMP(6) WITH LOCAL TIME ZONE"]
    row = {"id": "123e4567-e89b-12d3-a456-426614174000", "note": "a", "paid": True, "at": "2024-01-01T12:00:00+02:00"}
    http.post("/v1/tables/other_names/rows", json=[row]).ok()
    assert http.get("/v1/tables/other_names/rows").rows == [row | {"at": "2024-01-01T10:00:00Z"}]
