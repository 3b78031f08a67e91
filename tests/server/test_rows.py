import gzip
import io
import json
from pathlib import Path

import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest

from rtd.codecs.media import ARROW, CSV, JSON, NDJSON, PARQUET, TSV
from tests.server.samples import ORDERS, ROWS, arrow_bytes, by_id, wide_rows, write_arrow


def parquet_bytes(table):
    sink = io.BytesIO()
    pq.write_table(table, sink)
    return sink.getvalue()


def delimited_rows(body, delimiter):
    return pyarrow.csv.read_csv(
        io.BytesIO(body), parse_options=pyarrow.csv.ParseOptions(delimiter=delimiter)
    ).to_pylist()


BODIES = {
    JSON: json.dumps(ROWS).encode(),
    NDJSON: "\n".join(map(json.dumps, ROWS)).encode(),
    CSV: 'id,note,n\n1,one,10\n2,"é, ""two""",\n3,x,30\n'.encode(),
    TSV: 'id\tnote\tn\n1\tone\t10\n2\t"é, ""two"""\t\n3\tx\t30\n'.encode(),
    ARROW: arrow_bytes(pa.Table.from_pylist(ROWS)),
    PARQUET: parquet_bytes(pa.Table.from_pylist(ROWS)),
}
READERS = {
    JSON: json.loads,
    NDJSON: lambda body: [json.loads(line) for line in body.splitlines()],
    CSV: lambda body: delimited_rows(body, ","),
    TSV: lambda body: delimited_rows(body, "\t"),
    ARROW: lambda body: pa.ipc.open_stream(body).read_all().to_pylist(),
    PARQUET: lambda body: pq.read_table(io.BytesIO(body)).to_pylist(),
}


@pytest.fixture
def filled(http, orders):
    http.post(f"{orders}/rows", json=ROWS).ok()
    return orders


@pytest.mark.parametrize("media_type", BODIES)
def test_rows_travel_in_and_out_in_every_format(http, orders, media_type):
    headers = {"content-type": f"{media_type.upper()}; charset=utf-8", "accept": media_type}
    assert READERS[media_type](http.get(f"{orders}/rows", headers=headers).body) == []
    written = http.post(f"{orders}/rows", body=BODIES[media_type], headers=headers).ok()
    assert written == {"rows": 3, "offset": 3, "duplicate": False}

    scanned = http.get(f"{orders}/rows", headers=headers)
    assert scanned.headers.get_content_type() == media_type
    assert by_id(READERS[media_type](scanned.body)) == ROWS


@pytest.mark.parametrize("media_type", BODIES)
def test_a_large_result_is_streamed_whole_and_a_small_one_has_a_length(http, orders, media_type):
    write_arrow(http, orders, wide_rows(0, 5000)).ok()
    large = http.get(f"{orders}/rows", headers={"accept": media_type})
    assert sorted(row["id"] for row in READERS[media_type](large.body)) == list(range(5000))
    assert large.headers["transfer-encoding"] == "chunked" or media_type == PARQUET
    small = http.get(f"{orders}/rows", headers={"accept": media_type}, where="id = 7")
    assert int(small.headers["content-length"]) == len(small.body)


@pytest.mark.parametrize(
    ("accept", "chosen"),
    [
        ("", NDJSON),
        ("*/*", NDJSON),
        ("text/html,application/xml;q=0.9,*/*;q=0.8", NDJSON),
        ("application/json, text/plain, */*", JSON),
        (f"{JSON};q=0.5, {ARROW}", ARROW),
        (f"{NDJSON};q=0, */*", ARROW),
        ("text/*", CSV),
    ],
)
def test_accept_is_negotiated(http, filled, accept, chosen):
    assert http.get(f"{filled}/rows", headers={"accept": accept}).headers.get_content_type() == chosen


def test_an_accept_that_cannot_be_met_lists_what_can(http, filled):
    assert ARROW in http.get(f"{filled}/rows", headers={"accept": "text/html"}).error(406)


def test_upserts_and_deletes_are_readable_at_once(http, filled):
    http.post(f"{filled}/rows", json=[{"_kind": "+U", "id": 1, "note": "new"}, {"_kind": "-D", "id": 2}]).ok()
    assert http.post(f"{filled}/rows", json=[{"id": 3}], op="delete").ok()["offset"] == 6
    expected = [{"id": 1, "note": "new", "n": None}]
    assert http.get(f"{filled}/rows").rows == expected
    assert http.post(f"{filled}/lookup", json=[{"id": 1}, {"id": 2}, {"id": 99}]).rows == expected
    assert http.get(f"{filled}/rows", committed="true").rows == []


def test_a_retry_is_a_duplicate(http, orders):
    assert http.get(f"{orders}/producers/a%2Fb%20%C3%A9").ok() == {"sequence": None}
    replies = [http.post(f"{orders}/rows", json=ROWS, producer="a/b é", sequence=7).ok() for _ in range(2)]
    assert [reply["duplicate"] for reply in replies] == [False, True]
    assert http.get(orders).ok()["offset"] == 3
    assert http.get(f"{orders}/producers/a%2Fb%20%C3%A9").ok() == {"sequence": 7}


def test_ack_committed_waits_for_the_snapshot(http, orders):
    http.post(f"{orders}/rows", json=ROWS, ack="committed").ok()
    assert by_id(http.get(f"{orders}/rows", committed="true").rows) == ROWS


def test_a_scan_filters_projects_limits_and_says_what_it_saw(http, filled):
    snapshot = http.post(f"{filled}/commit").ok()["snapshot_id"]
    http.post(f"{filled}/rows", json=[{"id": 4, "n": 40}]).ok()
    reply = http.get(f"{filled}/rows", where="n > 10 AND id <> 1 + 2", columns="n,id")
    assert [list(row.items()) for row in reply.rows] == [[("n", 40), ("id", 4)]]
    assert int(reply.headers["rtd-snapshot"]) >= snapshot
    assert reply.headers["rtd-offset"] == "4"
    assert len(http.get(f"{filled}/rows", limit=2).rows) == 2
    assert by_id(http.get(f"{filled}/rows", snapshot=snapshot, committed="true").rows) == ROWS
    assert http.get(f"{filled}/count", where="n > 10").ok() == {"count": 2}
    assert http.get(f"{filled}/count", committed="true").ok() == {"count": 3}


def test_a_filter_too_long_for_a_url_is_posted(http, filled):
    where = f"id IN ({', '.join(map(str, range(3, 15_000)))})"
    assert "/scan" in http.get(f"{filled}/rows", where=where).error(431)
    assert http.post(f"{filled}/scan", json={"where": where, "columns": ["id"], "limit": None}).rows == [{"id": 3}]


def test_csv_escapes_formulas_unless_told_not_to(http, orders):
    http.post(f"{orders}/rows", json=[{"id": -1, "note": "=1+1"}]).ok()
    for query, note in (({}, "'=1+1"), ({"escape_formulas": "false"}, "=1+1")):
        reply = http.get(f"{orders}/rows", headers={"accept": CSV}, columns="id,note", **query)
        assert READERS[CSV](reply.body) == [{"id": -1, "note": note}]


def test_compressed_and_chunked_bodies_are_read(http, orders):
    packed = gzip.compress(BODIES[CSV])
    headers = {"content-type": CSV, "content-encoding": "gzip"}
    http.post(f"{orders}/rows", body=iter([packed[:10], packed[10:]]), headers=headers).ok()
    assert by_id(http.get(f"{orders}/rows").rows) == ROWS


def test_read_options_and_the_charset_settle_how_text_is_read(http, orders):
    body, headers = "id|note|n\n1|nil|1\n2|é|?\n".encode("cp1252"), {"content-type": f"{CSV}; charset=cp1252"}
    http.post(f"{orders}/rows?delimiter=%7C&null=nil&null=%3F", body=body, headers=headers).ok()
    assert by_id(http.get(f"{orders}/rows").rows) == [
        {"id": 1, "note": None, "n": 1},
        {"id": 2, "note": "é", "n": None},
    ]


@pytest.mark.parametrize(
    ("media_type", "body", "causes"),
    [
        (JSON, b'[{"id": 8}, {"id": 9, "n": "many"}]', ["'n'", "row 2", "many"]),
        (JSON, b'[{"id": 8}, {"id": 9, "n": 3000000000}]', ["'n'", "row 2"]),
        (JSON, b'[{"id": 8}, {"id": null}]', ["'id'", "row 2", "null"]),
        (JSON, b'[{"note": "no key"}]', ["'id'"]),
        (JSON, b'[{"id": 8}, {"id": 9, "colour": "red"}]', ["'colour'"]),
        (JSON, b'[{"id": 8}, {"id": 9, "_kind": "+X"}]', ["_kind", "row 2"]),
        (JSON, b'[{"id": 8}, {"id": ', ["JSON"]),
        (NDJSON, b'{"id": 8}\n{"id": 9\n', ["line 2"]),
        (CSV, b"id,n\n8,1\n9,many\n", ["'n'", "many"]),
        (CSV, b"id,n\n8,1\n9,1,1\n", ["line 3"]),
        (ARROW, BODIES[ARROW][:-40], ["Arrow"]),
        (ARROW, b"not arrow at all", ["Arrow"]),
        (PARQUET, BODIES[PARQUET][:-10], ["Parquet"]),
        ("application/xml", b"<id>8</id>", ["application/xml", NDJSON]),
        ("application/x-www-form-urlencoded", b'[{"id": 8}]', ["curl", "-H 'Content-Type: application/json'"]),
    ],
    ids=lambda value: str(value)[-24:],
)
def test_bad_rows_are_refused_by_cause_and_none_is_kept(server, http, filled, media_type, body, causes):
    message = http.post(f"{filled}/rows", body=body, headers={"content-type": media_type}).error(400)
    assert [cause for cause in causes if cause not in message] == [], message
    assert server.engine.budget.requests.used == 0
    assert http.post(f"{filled}/rows", json=ROWS[:1]).ok()["offset"] == 4
    assert by_id(http.get(f"{filled}/rows").rows) == ROWS


@pytest.mark.parametrize(
    ("method", "target", "cause"),
    [
        ("GET", "rows?where=id+%3D%3D%3D", "filter"),
        ("GET", "rows?where=colour+%3D+1", "colour"),
        ("GET", "count?where=colour+%3D+1", "colour"),
        ("GET", "rows?columns=id,colour", "colour"),
        ("GET", "rows?wher=id+%3D+1", "'wher'"),
        ("GET", "rows?limit=-1", "limit"),
        ("GET", "rows?limit=%D9%A1", "limit"),
        ("GET", "rows?limit=9999999999999999999", "limit"),
        ("GET", "rows?limit=1&limit=2", "twice"),
        ("GET", "rows?committed=yes", "true or false"),
        ("GET", "rows?committed", "true or false"),
        ("GET", "rows?where=%ff", "UTF-8"),
        ("GET", "changes?from=start", "from"),
        ("POST", "rows?op=remove", "delete"),
        ("POST", "rows?ack=commited", "committed"),
        ("POST", "rows?producer=p", "sequence"),
        ("POST", "rows?sequence=1", "producer"),
        ("POST", "rows?skip-rows=some", "skip-rows"),
        ("POST", "commit?force=true", "takes none"),
    ],
)
def test_bad_parameters_are_refused_by_name(http, filled, method, target, cause):
    assert cause in http.request(method, f"{filled}/{target}", json=[{"id": 8}]).error(400)
    assert http.get(filled).ok()["offset"] == 3


@pytest.mark.parametrize(
    "body", [{"wher": "id = 1"}, {"where": 1}, {"limit": True}, {"limit": "1"}, {"columns": [1]}, {"committed": "no"}]
)
def test_bad_posted_scan_parameters_are_refused_by_name(http, filled, body):
    assert next(iter(body)) in http.post(f"{filled}/scan", json=body).error(400)


def test_partition_values_stay_inside_the_table(server, http):
    definition = ORDERS | {"primary_key": ["id", "note"], "partition_by": ["note"]}
    rows = [{"id": id, "note": note, "n": None} for id, note in enumerate(["..", "../../../x", "/tmp/x", "a=b", "%2F"])]
    http.put("/v1/tables/parted.t", json=definition).ok()
    http.post("/v1/tables/parted.t/rows", json=rows, ack="committed").ok()
    assert by_id(http.get("/v1/tables/parted.t/rows", committed="true").rows) == rows
    assert len(list(Path(server.warehouse, "parted.db/t").glob("note=*/bucket-*/*.parquet"))) == len(rows)


def test_past_changes_can_be_read_to_their_end(http, filled):
    http.post(f"{filled}/rows", json=[{"id": 1}], op="delete").ok()
    reply = http.get(f"{filled}/changes?from=2&follow=false")
    assert reply.headers["rtd-offset"] == "2"
    assert [(row["_offset"], row["_kind"], row["id"]) for row in reply.rows] == [(2, "+I", 3), (3, "-D", 1)]


def test_a_follower_gets_the_current_rows_and_then_each_change(http, filled):
    with http.open("GET", f"{filled}/changes?initial=true") as feed:
        assert feed.headers["rtd-offset"] == "3"
        initial = [json.loads(feed.readline()) for _ in ROWS]
        assert by_id(initial) == [{"_offset": None, "_kind": "+I", **row} for row in ROWS]
        http.post(f"{filled}/rows", json=[{"id": 4}]).ok()
        assert json.loads(feed.readline()) == {"_offset": 3, "_kind": "+I", "id": 4, "note": None, "n": None}


def test_a_follower_gets_the_schema_before_any_change(http, orders):
    with http.open("GET", f"{orders}/changes", headers={"accept": ARROW}) as feed:
        assert pa.ipc.open_stream(feed).schema.names == ["_offset", "_kind", "id", "note", "n"]


def test_formats_that_need_an_end_cannot_be_followed(http, orders):
    assert NDJSON in http.get(f"{orders}/changes", headers={"accept": PARQUET}).error(406)


def test_parameters_are_taken_as_people_spell_them(http, orders):
    http.post(f"{orders}/rows", json=ROWS, op="upsert").ok()
    assert http.get(f"{orders}/rows?columns=n,+id&where=id=1").rows == [{"n": 10, "id": 1}]
    assert by_id(http.get(f"{orders}/rows?where=").rows) == ROWS
    assert http.get(f"{orders}/count?where=+&committed=0").ok() == {"count": 3}
    assert http.get(f"{orders}/count?where=&committed=1").ok() == {"count": 0}


def test_a_name_with_spaces_wins_and_an_upsert_needs_a_key(http):
    path = "/v1/tables/spaced"
    http.put(path, json={"columns": [{"name": name, "type": "INT"} for name in ("a", " a", "b")]}).ok()
    assert "no primary key" in http.post(f"{path}/rows", json={"b": 0}, op="upsert").error(400)
    http.post(f"{path}/rows", json={"a": 1, " a": 2, "b": 3}).ok()
    assert http.get(f"{path}/rows", columns=" a, b").rows == [{" a": 2, "b": 3}]


@pytest.mark.parametrize("mark", "_-")
def test_underscores_and_hyphens_are_alike_in_parameters(http, orders, mark):
    query = f"skip{mark}rows=1&ignore{mark}unknown=1&null=x&null=y&producer=p&sequence=2&first{mark}sequence=1"
    http.post(f"{orders}/rows?{query}", body=b"a,b,c,d\nid,note,n,z\n1,=a,y,0\n", headers={"content-type": CSV}).ok()
    assert http.get(f"{orders}/rows?escape{mark}formulas=0", headers={"accept": CSV}).body == b"id,note,n\n1,=a,\n"
    assert "twice" in http.get(f"{orders}/rows?escape_formulas=0&escape-formulas=1").error(400)
