"""Today's daemon goes on from the warehouse and the state directory that a release has left."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.compatibility.running import TODAY, kafka_source, run
from tests.compatibility.tables import KINDS, Table, in_order
from tests.support.daemon import Daemon, eventually
from tests.support.kafka import Cluster
from tests.support.rust_reader import read_table

pytestmark = pytest.mark.compatibility

(PARTITIONED,) = [kind for kind in KINDS if kind.name == "partitioned"]

# The Python client invents such names, 32 hex digits, for writes that name no producer.
INVENTED = [f"{number:032x}" for number in range(4)]


def fill(table):
    """Leave files at several levels, history segments, and producers both in snapshots and in the log alone."""
    table.create()
    table.write("early", 0)
    table.write(INVENTED[0], 1)
    table.post("commit")
    table.write("steady", 2)
    table.post("compact")
    table.write("steady", 3, deletes=True)
    table.post("commit")
    if table.kind.is_altered:
        table.alter()
    table.write(INVENTED[1], 4, deletes=True)
    table.post("commit")

    # Requests that arrive together may share a record of the log.
    with ThreadPoolExecutor() as threads:
        list(threads.map(table.write, [*INVENTED[1:], "late"], [5, 6, 7, 8]))
    table.write("steady", 9, deletes=True)

    described = table.http.get(table.path).ok()
    assert 0 < described["committed_offset"] < described["offset"], "there must be rows both in files and in the log"
    assert_holds_what_was_written(table)


def committed_rows(table, **query):
    return in_order(table.http.get(f"{table.path}/rows", committed="true", **query).rows)


def past_of(table):
    """What an upgrade must leave as it is: the definition, and the rows of each snapshot."""
    described = table.http.get(table.path).ok()
    definition = {key: described[key] for key in ("columns", "primary_key", "partition_by", "options", "schema_id")}
    snapshots = table.http.get(f"{table.path}/snapshots").ok()["snapshots"]
    return definition, {snapshot["id"]: committed_rows(table, snapshot=snapshot["id"]) for snapshot in snapshots}


def assert_holds_what_was_written(table):
    http = table.http
    rows = table.expected_rows()
    feed = table.expected_feed()

    assert in_order(http.get(f"{table.path}/rows").rows) == rows
    assert in_order(http.get(f"{table.path}/rows", where="n < 500").rows) == [row for row in rows if row["n"] < 500]
    assert http.get(f"{table.path}/count").ok() == {"count": len(rows)}
    assert http.get(table.path).ok()["offset"] == len(feed)
    if table.kind.key:
        keys = {change["id"]: {name: change[name] for name in table.kind.key} for change in feed}
        assert in_order(http.post(f"{table.path}/lookup", json=list(keys.values())).rows) == rows

    # The starts lie in the oldest segment, within a committed request, and within the last request.
    for start in (0, 30, len(feed) - 5):
        assert http.get(f"{table.path}/changes", follow="false", **{"from": start}).rows == feed[start:]

    for request in {request.producer: request for request in table.requests}.values():
        assert http.get(f"{table.path}/producers/{request.producer}").ok() == {"sequence": request.sequence}
        reply = table.send(request.producer, request.sequence, request.changes)
        assert (reply["duplicate"], reply["offset"]) == (True, request.end), request.producer


def assert_goes_on(table, past):
    assert_holds_what_was_written(table)
    definition, snapshots = past
    definition_now, snapshots_now = past_of(table)
    assert definition_now == definition
    assert {number: snapshots_now.get(number) for number in snapshots} == snapshots
    assert table.post("check") == {"problems": []}
    if not table.kind.is_altered:
        assert table.create()["created"] is False

    table.write("steady", 10, deletes=True)
    table.write(INVENTED[0], 11)
    assert_holds_what_was_written(table)
    for action in ("commit", "compact"):
        table.post(action)
        assert committed_rows(table) == table.expected_rows()
        assert table.post("check") == {"problems": []}
    assert_holds_what_was_written(table)
    assert table.http.get(table.path).ok()["problem"] is None


def assert_another_engine_reads(table, location, s3=None):
    found = read_table(location, s3=s3).select(["id", "n"]).to_pylist()
    assert in_order(found) == [{"id": row["id"], "n": row["n"]} for row in table.expected_rows()]


def upgrade(daemon):
    daemon.release = None
    daemon.restart()


@pytest.fixture(scope="module", params=["killed", "stopped"])
def upgraded(request, release, tmp_path_factory):
    """Today's daemon, and for each kind a table that the release filled, with its past."""
    with Daemon(tmp_path_factory.mktemp(request.param), release=release) as daemon:
        tables = {}
        for kind in KINDS:
            table = Table(daemon.http, kind)
            fill(table)
            tables[kind.name] = (table, past_of(table))
        if request.param == "stopped":
            assert daemon.stop() == 0
        upgrade(daemon)
        yield daemon, tables


@pytest.mark.parametrize("name", [kind.name for kind in KINDS])
def test_a_table_goes_on(upgraded, name):
    daemon, tables = upgraded
    table, past = tables[name]
    assert_goes_on(table, past)
    assert_another_engine_reads(table, Path(daemon.warehouse, "default.db", name))
    assert not list(Path(daemon.state_dir).glob("set-aside/**/*.log"))


def test_a_table_on_s3_goes_on(release, s3, tmp_path):
    with Daemon(tmp_path, release=release, warehouse=s3.url, env=s3.env) as daemon:
        table = Table(daemon.http, PARTITIONED)
        fill(table)
        past = past_of(table)
        upgrade(daemon)
        assert_goes_on(table, past)
        assert_another_engine_reads(table, f"{s3.url}/default.db/partitioned", s3)


def test_a_log_can_be_exported_and_survives_a_second_kill(release, tmp_path):
    with Daemon(tmp_path, release=release) as daemon:
        table = Table(daemon.http, PARTITIONED)
        fill(table)
        committed_offset = daemon.http.get(table.path).ok()["committed_offset"]
        daemon.kill()

        arguments = ["log", "export", "partitioned", "--state-dir", daemon.state_dir, "--format", "jsonl"]
        exported = run(TODAY, TODAY.rtd, *arguments, cwd=tmp_path)
        assert [json.loads(line) for line in exported.splitlines()] == table.expected_feed()[committed_offset:]

        upgrade(daemon)
        table.write("steady", 10, deletes=True)
        daemon.restart()
        assert_holds_what_was_written(table)


def test_a_source_goes_on_from_its_position(release, tmp_path):
    def send_and_wait(numbers):
        cluster.send("numbers", *({"n": number} for number in numbers))
        eventually(lambda: numbers[-1] in stored())

    def stored():
        return sorted(row["n"] for row in daemon.http.get("/v1/tables/numbers/rows").rows)

    config = tmp_path / "rtd.toml"
    with Cluster() as cluster:
        cluster.create("numbers")
        with Daemon(tmp_path, release=release) as daemon:
            daemon.http.put("/v1/tables/numbers", json={"columns": [{"name": "n", "type": "INT"}]}).ok()
            config.write_text(kafka_source("numbers", cluster))
            daemon.arguments = ["--config", str(config)]
            daemon.restart()
            send_and_wait(range(10))
            daemon.http.post("/v1/tables/numbers/commit").ok()
            send_and_wait(range(10, 20))

            upgrade(daemon)
            send_and_wait(range(20, 30))
            assert stored() == list(range(30))
