"""A release's tables as Iceberg tables, and what that release makes of them afterwards."""

from pathlib import Path

import pyarrow as pa
import pytest

from tests.compatibility.tables import KINDS, Table, in_order
from tests.support.daemon import Daemon
from tests.support.iceberg import iceberg_table
from tests.support.iceberg_readers import plain_rows

pytestmark = pytest.mark.compatibility

REFUSED = dict.fromkeys(("merge_on_read", "sequence_field", "partial_update", "aggregation"), "deletion-vectors")
REFUSED["other_types"] = "column 'clock'"


def alter(table, change):
    return table.http.request("PATCH", table.path, json={"changes": [change]})


def switch(table, value):
    return alter(table, {"set": {"option": "rtd.iceberg", "value": value}})


def fill(table):
    """Leave files at several levels, deletion vectors, and rows that are only in the log."""
    table.create()
    for step in range(4):
        table.write("steady", step, deletes=step > 1)
        table.post("compact" if step == 1 else "commit")
    if table.kind.is_altered:
        table.alter()
    table.write("steady", 4, deletes=True)


def assert_shown(daemon, table):
    shown = iceberg_table(Path(daemon.warehouse, "default.db", table.kind.name)).scan().to_arrow()
    reply = table.http.get(f"{table.path}/rows", headers={"accept": "application/vnd.apache.arrow.stream"})
    ours = pa.ipc.open_stream(reply.body).read_all()
    assert len(ours) == len(table.expected_rows())
    assert plain_rows(shown) == plain_rows(ours)
    assert table.post("check") == {"problems": []}


def restart_as(daemon, release):
    assert daemon.stop() == 0
    daemon.release = release
    daemon.start()


def test_each_table_of_a_release_is_shown_exactly_or_refused_with_the_reason(release, tmp_path):
    with Daemon(tmp_path, release=release) as daemon:
        tables = [Table(daemon.http, kind) for kind in KINDS]
        for table in tables:
            fill(table)
        daemon.release = None
        daemon.restart()
        for number, table in enumerate(tables):
            reply = switch(table, "v2" if number % 2 else "v3")
            if cause := REFUSED.get(table.kind.name):
                assert cause in reply.error(400)
                continue
            reply.ok()
            assert_shown(daemon, table)
            table.write("steady", 5, deletes=True)
            table.post("commit")
            assert_shown(daemon, table)


def test_a_release_reads_a_table_with_the_option_and_writes_it_once_that_is_reset(release, tmp_path):
    (kind,) = [kind for kind in KINDS if kind.name == "partitioned"]
    with Daemon(tmp_path, iceberg="v3") as daemon:
        table = Table(daemon.http, kind)
        fill(table)
        restart_as(daemon, release)
        assert in_order(daemon.http.get(f"{table.path}/rows").rows) == table.expected_rows()
        refused = daemon.http.post(f"{table.path}/rows", json=[{"id": 1, "day": "2024-01-02"}])
        assert "rtd.iceberg" in refused.error(400)

        restart_as(daemon, None)
        assert_shown(daemon, table)
        alter(table, {"reset": "rtd.iceberg"}).ok()
        restart_as(daemon, release)
        table.write("steady", 5, deletes=True)
        table.post("compact")
        assert in_order(daemon.http.get(f"{table.path}/rows").rows) == table.expected_rows()
