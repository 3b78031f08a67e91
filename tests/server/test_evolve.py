import pyarrow as pa
import pytest

import rtd
from rtd.codecs.media import CSV, DEBEZIUM, JSON
from rtd.errors import ForbiddenError
from tests.codecs.samples import MEDIA_TYPES, encoded
from tests.server.samples import TOKENS
from tests.support.daemon import running_server


@pytest.fixture
def table(http):
    path = "/v1/tables/shifting"
    http.put(path, json={"columns": [{"name": "id", "type": "BIGINT"}, {"name": "n", "type": "INT"}]}).ok()
    yield path
    http.request("DELETE", path).ok()


def post(http, table, body, media_type=JSON, query=""):
    return http.post(f"{table}/rows?evolve=true{query}", body=body, headers={"content-type": media_type})


def types(http, table):
    return {column["name"]: column["type"] for column in http.get(table).json["columns"]}


@pytest.mark.parametrize("form", MEDIA_TYPES)
def test_every_format_evolves(http, table, form):
    rows = pa.table({"id": [1, 2], "n": [1, 2**40], "note": [None, "x"]})
    post(http, table, encoded(rows, form), form).ok()
    assert types(http, table) == {"id": "BIGINT", "n": "BIGINT", "note": "STRING"}
    assert http.get(f"{table}/rows", headers={"accept": JSON}).json == rows.to_pylist()


def test_a_column_waits_for_its_first_value(http, table):
    post(http, table, b"id,later\n1,\n", CSV).ok()
    assert "later" not in types(http, table)
    post(http, table, b'{"id": 1, "later": null}\n' * 5000 + b'{"id": 2, "later": 5}').ok()
    assert types(http, table)["later"] == "BIGINT"


def test_objects_become_json_text_with_their_numbers_as_written(http, table):
    post(http, table, b'{"id": 1, "doc": {"a": [1.10, 1e400, -0, 0.12345678901234567890123]}}').ok()
    [row] = http.get(f"{table}/rows", headers={"accept": JSON}).json
    assert row["doc"] == '{"a":[1.10,1e400,-0,0.12345678901234567890123]}'


@pytest.mark.parametrize(
    ("body", "media_type", "query", "cause"),
    [
        (b'{"id": 1, "new": 1, "_kind": "-D"}', JSON, "", "takes no -D"),
        (b'{"id": 1, "new": 1}', JSON, "&producer=p&sequence=1&first_sequence=2", "first_sequence"),
        (b'{"id": 1, "new": 1}', JSON, "&ignore-unknown=true", "only one of the two"),
        (b'{"id": 1, "new": 1}', JSON, "&op=delete", "leave out evolve"),
        (b'{"id": 1, "new": {"a": NaN}}', JSON, "", "NaN is not a number that JSON has"),
        (b"id,new\n1,1\nx,2\n", CSV, "", "line 3"),
        (b"id,,new\n1,1,1\n", CSV, "", "line 1: column 2 has values but no name"),
        (b"{}", DEBEZIUM, "", "evolve does not apply"),
    ],
)
def test_a_refused_request_changes_no_column(http, table, body, media_type, query, cause):
    reply = post(http, table, body, media_type, query)
    assert reply.status == 400
    assert cause in reply.body.decode()
    assert http.get(table).json["schema_id"] == 0


def test_evolve_takes_the_admin_scope(tmp_path, tokens_file):
    with running_server(tmp_path, tokens_file=tokens_file) as server:
        with rtd.blocking(rtd.connect(server.url, token=TOKENS["admin"])) as db:
            db.create_table("t", {"id": "INT"}).write({"id": 1, "a": 1}, evolve=True)
        with rtd.blocking(rtd.connect(server.url, token=TOKENS["write"])) as db, pytest.raises(ForbiddenError):
            db.table("t").write({"id": 1, "b": 1}, evolve=True)


def test_a_text_key_takes_no_json(http):
    path = "/v1/tables/named"
    http.put(path, json={"columns": [{"name": "name", "type": "STRING"}], "primary_key": ["name"]}).ok()
    refusal = http.post(f"{path}/rows", json={"name": ["a", "b"]})
    http.request("DELETE", path).ok()
    assert "not a single value" in refusal.json["error"]["message"]
