"""The routes of jobs and tags."""

import gzip
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pyarrow as pa
import pytest

from rtd.codecs.media import ARROW, CSV, DEBEZIUM, JSON, NDJSON, PARQUET
from rtd.errors import UnavailableError
from rtd.staging.replacement import Replacement
from tests.server.samples import ORDERS, ROWS, TOKENS, arrow_bytes, check_against, turn_taken
from tests.support.daemon import eventually, running_server
from tests.support.http import Http


@pytest.fixture
def filled(http, orders):
    http.post(f"{orders}/rows", json=ROWS).ok()
    return orders


def name_of(path):
    return path.rpartition("/")[2]


def ids(http, table, **query):
    return sorted(row["id"] for row in http.get(f"{table}/rows", **query).rows)


def columns(http, table):
    return {column["name"]: column["type"] for column in http.get(table).ok()["columns"]}


def ended(http, table, job):
    eventually(lambda: http.get(f"{table}/jobs/{job['id']}").ok()["state"] in ("done", "failed", "cancelled"))
    return http.get(f"{table}/jobs/{job['id']}").ok()


@pytest.mark.parametrize(
    ("route", "request_", "rows"),
    [
        ("delete", {"json": {"where": "id > 1", "producer": "p", "sequence": 1}}, 2),
        ("delete", {"json": {"where": "id > 5", "producer": "p", "sequence": 1}}, 0),
        ("rows", {"json": [{"id": 4}], "op": "replace", "producer": "p", "sequence": 1}, 1),
    ],
)
def test_a_repeated_job_spares_the_writes_that_came_after_it(http, filled, route, request_, rows):
    first = http.post(f"{filled}/{route}", **request_).ok()
    http.post(f"{filled}/rows", json=[{"id": 9}]).ok()
    again = http.post(f"{filled}/{route}", **request_).ok()
    assert [(job["rows"], job["duplicate"]) for job in (first, again)] == [(rows, False), (rows, True)]
    assert 9 in ids(http, filled)


def test_without_waiting_a_job_is_accepted_shown_and_cancelled(server, http, filled):
    openapi = http.get("/openapi.json").ok()
    with turn_taken(server, name_of(filled)):
        replies = [http.post(f"{filled}/delete", json={"where": f"id = {n}", "wait": False}) for n in (1, 2)]
        accepted = openapi["paths"]["/v1/tables/{table}/delete"]["post"]["responses"]["202"]
        check_against(openapi, replies[0].json, accepted["content"][JSON])
        assert [reply.status for reply in replies] == [202, 202]
        assert [job["state"] for job in http.get(filled).ok()["jobs"]] == ["running", "waiting", "waiting"]
        assert http.request("DELETE", f"{filled}/jobs/{replies[0].json['id']}").ok()["state"] == "cancelled"
    assert ended(http, filled, replies[1].json)["rows"] == 1
    assert ids(http, filled) == [1, 3]


def test_a_change_of_buckets_is_a_job_and_another_alter_is_none(server, http, filled):
    def alter(option, value, **more):
        return http.request("PATCH", filled, json={"changes": [{"set": {"option": option, "value": value}}], **more})

    assert alter("snapshot.time-retained", "2h", wait=False).ok()["job"] is None
    described = alter("bucket", "3").ok()
    assert (described["options"]["bucket"], described["job"]["state"]) == ("3", "done")
    with turn_taken(server, name_of(filled)):
        accepted = alter("bucket", "5", wait=False)
        assert (accepted.status, accepted.json["options"]["bucket"]) == (202, "3")
    assert ended(http, filled, accepted.json["job"])["state"] == "done"
    assert "true or false" in alter("bucket", "6", wait="no").error(400)
    assert http.get(filled).ok()["options"]["bucket"] == "5"


@pytest.mark.parametrize(
    ("route", "request_", "message"),
    [
        ("delete", {}, "needs a JSON object"),
        ("delete", {"json": {}}, "where is needed"),
        ("delete", {"json": {"where": " "}}, "needs a condition"),
        ("delete", {"json": {"where": "nope = 1"}}, "nope"),
        ("delete", {"json": {"where": "true", "wiat": False}}, "no parameter 'wiat'"),
        ("delete", {"json": {"where": "true", "producer": "p"}}, "together"),
        ("delete", {"where": "id = 1"}, "where belongs in the JSON body"),
        ("replaces", {"where": "id = 1"}, "where belongs in the JSON body"),
        ("purge", {"wait": "false"}, "wait belongs in the JSON body"),
        ("restore", {"json": {"as_of": True}}, "a snapshot's id, a tag or a time"),
        ("restore", {"json": {"as_of": None}}, "as_of is needed"),
        ("replaces", {"json": {"where": ""}}, "must be a SQL condition"),
        ("replaces", {"json": {"abandon_after_s": 0}}, "above 0"),
        ("rows", {"json": ROWS, "where": "id = 1"}, "needs op=replace"),
        ("rows", {"json": ROWS, "op": "delete", "where": "id = 1"}, "needs op=replace"),
        ("rows", {"json": ROWS, "op": "replace", "where": " "}, "must be a SQL condition"),
        ("rows", {"json": ROWS, "op": "replace", "where": "id < 3"}, "row 3 does not meet"),
        ("rows", {"json": ROWS, "op": "replace", "producer": "p", "sequence": 1, "first_sequence": 1}, "not apply"),
        ("rows", {"body": b"{}", "op": "replace", "headers": {"content-type": DEBEZIUM}}, "cannot read Content-Type"),
    ],
)
def test_a_bad_request_is_explained_and_changes_nothing(http, filled, route, request_, message):
    assert message in http.post(f"{filled}/{route}", **request_).error(400)
    assert ids(http, filled) == [1, 2, 3]


@pytest.mark.parametrize("media_type", [JSON, NDJSON, CSV, ARROW, PARQUET])
def test_a_blank_body_empties_no_table(http, filled, media_type):
    for body in (b"", b"\n", b" \r\n", b"\xef\xbb\xbf", gzip.compress(b""), b"null"):
        for query in ({}, {"evolve": "true"}, {"names": "id"}, {"ignore-unknown": "true"}):
            http.post(f"{filled}/rows", body=body, headers={"content-type": media_type}, op="replace", **query).error(
                400
            )
    assert ids(http, filled) == [1, 2, 3]


def test_a_body_that_says_it_has_no_rows_removes_the_old_ones(http, filled):
    assert http.post(f"{filled}/rows", json=[], op="replace", where="id = 1").ok()["rows"] == 0
    assert ids(http, filled) == [2, 3]
    http.post(f"{filled}/rows", body=b"id,note\n", headers={"content-type": CSV}, op="replace", where="id = 2").ok()
    http.post(f"{filled}/rows", json=[], op="replace", where="id = 4", evolve="true").ok()
    assert ids(http, filled) == [3]
    nothing = arrow_bytes(pa.table({"id": pa.array([], pa.int64())}))
    http.post(f"{filled}/rows", body=nothing, headers={"content-type": ARROW}, op="replace").ok()
    assert ids(http, filled) == []


def test_a_staged_replace_takes_parts_of_any_format_once_each(http, filled):
    staged = f"{filled}/replaces/{http.post(f'{filled}/replaces', json={'where': 'id > 1'}).ok()['id']}"
    assert "row 1 does not meet" in http.post(f"{staged}/rows", json=[{"id": 0}]).error(400)
    assert '{"rows": 0}' in http.post(f"{staged}/finish").error(400)
    part = {"body": b"id;note\n7;a\n8;b\n", "headers": {"content-type": CSV}, "delimiter": ";"}
    for duplicate in (False, True):
        assert http.post(f"{staged}/rows", producer="p", sequence=1, **part).ok() == {"rows": 2, "duplicate": duplicate}
    assert "2 rows are staged" in http.post(f"{staged}/finish", json={"rows": 4}).error(400)
    assert ids(http, filled) == [1, 2, 3]

    assert http.post(f"{staged}/finish").ok() == http.post(f"{staged}/finish", json={"rows": 2}).ok()
    assert ids(http, filled) == [1, 7, 8]
    http.post(f"{staged}/rows", json=ROWS).error(409)


def test_a_refused_replace_changes_no_column(http, filled):
    before = columns(http, filled)
    staged = f"{filled}/replaces/{http.post(f'{filled}/replaces', json={'where': 'n > 0'}).ok()['id']}"
    outside = [{"id": 1, "n": 0, "city": "Oslo"}]
    for where, message in [("n > 0", "does not meet"), ("n >", "end"), ("nope = 1", "nope")]:
        assert message in http.post(f"{filled}/rows", json=outside, op="replace", where=where, evolve="true").error(400)
    assert "does not meet" in http.post(f"{staged}/rows", json=outside, evolve="true").error(400)
    assert "widen" in http.post(f"{staged}/rows", json=[{"id": 1, "n": 2**40}], evolve="true").error(400)
    assert columns(http, filled) == before

    http.post(f"{staged}/rows", json=[{"id": 5, "n": 1, "city": "Oslo"}], evolve="true").ok()
    http.post(f"{staged}/finish").ok()
    http.post(f"{staged}/rows", json=[{"id": 6, "n": 1, "late": 1}], evolve="true").error(409)
    http.post(f"{filled}/rows", json=[{"id": 6, "zip": "x"}], op="replace", where="zip = 'x'", evolve="true").ok()
    assert list(columns(http, filled)) == [*before, "city", "zip"]
    assert ids(http, filled) == [2, 5, 6]


def test_scans_counts_and_plans_read_as_of_a_tag(http, filled):
    tag = http.put(f"{filled}/tags/before").ok()
    http.post(f"{filled}/delete", json={"where": "id > 1"}).ok()
    assert ids(http, filled, as_of="before") == ids(http, filled, as_of=tag["snapshot_id"]) == [1, 2, 3]
    assert len(http.post(f"{filled}/scan", json={"as_of": tag["snapshot_id"]}).rows) == 3
    assert http.get(f"{filled}/count", as_of="before").ok() == {"count": 3}
    plan = http.post(f"{filled}/plans", json={"as_of": "before"}).ok()["plan"]
    assert http.put(f"/v1/plans/{plan}/leases/1").ok()["snapshot_id"] == tag["snapshot_id"]
    http.request("DELETE", f"/v1/plans/{plan}/leases/1").ok()
    assert "no tag" in http.get(f"{filled}/count", as_of="after").error(404)
    http.get(f"{filled}/count", as_of="").error(400)


def test_a_writer_can_neither_evolve_by_a_replace_nor_cancel_an_admins_job(tmp_path, tokens_file):
    table = "/v1/tables/t"
    with running_server(tmp_path, tokens_file=tokens_file) as server:
        admin, writer = (Http(server.url, token=TOKENS[scope]) for scope in ("admin", "write"))
        admin.put(table, json=ORDERS).ok()
        staged = writer.post(f"{table}/replaces").ok()["id"]
        writer.post(f"{table}/rows", json=ROWS, op="replace", evolve="true").error(403)
        writer.post(f"{table}/replaces/{staged}/rows", json=ROWS, evolve="true").error(403)
        assert writer.request("DELETE", f"{table}/jobs/{staged}").ok()["state"] == "cancelled"
        with turn_taken(server, "t") as purge:
            writer.request("DELETE", f"{table}/jobs/{purge.id}").error(403)
            assert admin.request("DELETE", f"{table}/jobs/{purge.id}").ok()["state"] == "cancelled"


def test_a_jobs_error_shows_no_secret(http, filled, monkeypatch):
    async def fail(*_):
        raise UnavailableError("cannot reach s3://user:hunter2hunter2@store.test")

    monkeypatch.setattr(Replacement, "plan", fail)
    job = http.post(f"{filled}/replaces").ok()["id"]
    replies = [http.post(f"{filled}/replaces/{job}/finish", json={"rows": 0})]
    replies += [http.get(path) for path in (filled, f"{filled}/jobs", f"{filled}/jobs/{job}")]
    replies.append(http.get("/v1/status", table=name_of(filled)))
    for reply in replies:
        assert b"s3://***@store.test" in reply.body
        assert b"hunter2" not in reply.body


def test_a_stop_answers_the_requests_that_wait_for_jobs(tmp_path):
    table = "/v1/tables/t"
    with ThreadPoolExecutor(6) as pool, ExitStack() as outer:
        with running_server(tmp_path) as server:
            http = server.http
            http.put(table, json=ORDERS).ok()
            http.post(f"{table}/rows", json=ROWS).ok()
            staged = [f"{table}/replaces/{http.post(f'{table}/replaces').ok()['id']}" for _ in range(2)]
            outer.enter_context(turn_taken(server, "t"))
            more_buckets = {"changes": [{"set": {"option": "bucket", "value": "7"}}]}
            waiting = [
                pool.submit(http.post, f"{table}/delete", json={"where": "true"}),
                pool.submit(http.post, f"{table}/purge"),
                pool.submit(http.post, f"{table}/rows", json=[], op="replace"),
                pool.submit(http.post, f"{staged[0]}/rows", json=ROWS),
                pool.submit(http.post, f"{staged[1]}/finish", json={"rows": 0}),
                pool.submit(http.request, "PATCH", table, json=more_buckets),
            ]
            eventually(lambda: [job["state"] for job in http.get(table).ok()["jobs"]].count("waiting") == len(waiting))
        for reply in waiting:
            assert "the daemon is stopping" in reply.result().error(503)
