"""The commands that delete, replace, tag, restore and purge, and what interrupts them."""

import io
import json
import re
import shlex
import signal
import subprocess
import sys
import threading
from datetime import UTC, datetime, timedelta
from pathlib import Path

import pyarrow as pa
import pytest

from rtd.cli import main
from rtd.client.blocking import BlockingTable
from rtd.errors import CorruptionError
from tests.cli.test_commands import Ran, on_terminal
from tests.codecs.samples import MEDIA_TYPES, encoded
from tests.support.daemon import RTD, clean_environment, eventually
from tests.support.proxy import FaultProxy, Hold, answer, drop_reply, forward

DAYS = [{"id": id, "day": "a" if id < 3 else "b"} for id in range(5)]


class Keyboard(io.TextIOWrapper):
    def isatty(self):
        return True


@pytest.fixture
def run(server, tmp_path, monkeypatch, capsysbinary):
    """Run a command in this process. With `typed`, its standard input is a terminal."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments, stdin=b"", typed=None, url=server.url):
        monkeypatch.setattr(sys, "argv", ["rtd", "--url", url, *map(str, arguments)])
        source = io.TextIOWrapper(io.BytesIO(stdin)) if typed is None else Keyboard(io.BytesIO(typed))
        monkeypatch.setattr(sys, "stdin", source)
        with pytest.raises(SystemExit) as leaving:
            main()
        captured = capsysbinary.readouterr()
        return Ran(leaving.value.code, captured.out, captured.err.decode())

    return command


@pytest.fixture
def table(db):
    table = db.create_table("t", {"id": "BIGINT", "day": "STRING"}, primary_key=["id"], options={"bucket": 1})
    table.write(DAYS)
    return table


@pytest.fixture
def proxy(server):
    with FaultProxy(server.url) as running:
        yield running


def ids(table):
    return sorted(table.read()["id"].to_pylist())


def states(table):
    return [job["state"] for job in table.jobs()]


def test_a_script_deletes_without_being_asked(table, run):
    assert run("delete", "t", "--where", "day = 'a'").text == "deleted 3 rows from t\n"
    assert ids(table) == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "question"),
    [
        (["delete", "t", "--where", "id < 2"], "Delete 2 rows from t?"),
        (["write", "t", "new.csv", "--replace"], "Replace 5 rows of t with 1 row?"),
        (["write", "t", "new.csv", "--replace", "--where", "day = 'b'"], "Replace 2 rows of t with 1 row?"),
        (["restore", "t", "--as-of", "1"], "t has 5 rows, and had 0 rows as of 1."),
        (["purge", "t"], "t has 5 rows, which it keeps."),
    ],
)
def test_a_terminal_is_told_how_many_rows_and_asked(table, run, arguments, question):
    Path("new.csv").write_text("id,day\n9,b\n")
    declined = run(*arguments, typed=b"n\n")
    assert (declined.status, question in declined.errors, states(table)) == (1, True, [])
    assert run(*arguments, typed=b"y\n").status == 0
    assert run(*arguments, "--yes", typed=b"").text
    assert states(table) == ["done", "done"]


def test_a_real_terminal_gets_the_question_and_a_progress_bar(server, table):
    status, shown = on_terminal(server, "delete", "t", "--where", "id < 2", typed=b"y\n")
    assert status == 0
    assert re.search(r"Delete 2 rows from t\?.*Deleting.*deleted 2 rows from t", shown, re.DOTALL)


def test_setting_retention_says_how_many_rows_are_too_old(db, run):
    columns = {"id": "BIGINT", "day": "DATE", "at": "TIMESTAMP(6) WITH LOCAL TIME ZONE"}
    table = db.create_table("t", columns, primary_key=["id", "day"], partition_by=["day"])
    times = [datetime.now(UTC) - timedelta(days=age) for age in (0, 10, 100, 100)]
    table.write([{"id": id, "day": time.date(), "at": time} for id, time in enumerate(times)])
    by_row = ["--set", "record-level.expire-time=5d", "--set", "record-level.time-field=at"]
    by_partition = ["--set", "partition.expiration-time=50d"]
    by_update = [*by_partition, "--set", "partition.expiration-strategy=update-time"]
    for flags, loss in ((by_row, "5d (3 rows now)"), (by_partition, "50d (2 rows now)"), (by_update, "up to 4 rows")):
        assert loss in run("alter", "t", *flags, typed=b"n\n").errors
    assert table.describe()["schema_id"] == 0
    assert run("alter", "t", "--set", "partition.expiration-time=999d").text == "t is altered\n"
    assert run("alter", "t", "--reset", "partition.expiration-time", typed=b"").text == "t is altered\n"
    assert "partition.expiration-time" not in table.describe()["options"]


def test_an_alter_of_buckets_waits_for_its_job(table, run):
    for _ in range(2):
        assert run("alter", "t", "--set", "bucket=3").text == "t is altered\n"
        assert (table.describe()["options"]["bucket"], states(table), table.count()) == ("3", ["done"], 5)


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
def test_every_format_replaces_from_a_pipe(table, run, media_type):
    rows = encoded(pa.table({"id": [8, 9], "day": ["b", "b"]}), media_type)
    assert run("write", "t", "--replace", "--where", "day = 'b'", stdin=rows).text
    assert ids(table) == [0, 1, 2, 8, 9]


def test_a_replace_creates_evolves_and_can_be_repeated(db, run):
    Path("a.csv").write_text("id\n1\n2\n")
    Path("b.jsonl").write_text('{"id": 3, "code": "x"}')
    flags = ["--replace", "--create", "--evolve"]
    assert run("write", "t", "a.csv", *flags).status == 0
    for _ in range(2):
        assert run("write", "t", "a.csv", "b.jsonl", *flags).data == b"replaced all rows of t with 3 rows\n"
        assert ids(db.table("t")) == [1, 2, 3]
        db.table("t").write([{"id": 7}])


@pytest.mark.parametrize(
    ("rows", "flags", "cause"),
    [
        (b"id,day\n", [], "would empty t; if that is meant, add --allow-empty"),
        (b"", [], "add --allow-empty|empty"),
        (b"id,day,new\n7,a,1\n8,b,1\n", ["--where", "day = 'a'", "--evolve"], "line 3 does not meet the condition"),
        (b"id,_kind\n7,+I\n1,-D\n", [], "line 3 deletes a row"),
        (b"id\n7\nx\n", [], "line 3, column 'id'"),
        (b"id\n7\n", ["--where", "nope = 1"], "nope"),
        (b"id\n7\n", ["--where", ""], "--where is empty"),
        (b"id\n7\n", ["--resume", "x"], "without --resume"),
        (b"id\n7\n", ["--delete"], "does not go with"),
        (b"{}", ["--format", "debezium"], "does not go with"),
    ],
)
def test_a_refused_replace_changes_nothing(table, run, rows, flags, cause):
    assert re.search(cause, run("write", "t", "--replace", *flags, stdin=rows).failure())
    assert (table.count(), table.describe()["schema_id"], states(table)) == (5, 0, [])


def test_empty_input_deletes_if_that_is_meant(table, run):
    assert run("write", "t", "--replace", "--where", "day = 'a'", "--allow-empty", stdin=b"id,day\n").text
    assert ids(table) == [3, 4]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["delete", "t", "--where", " "], "--where true"),
        (["delete", "t", "--where", "nope = 1"], "nope"),
        (["delete", "t"], "--where"),
        (["write", "t", "--where", "id = 1"], "need --replace"),
        (["restore", "t", "--as-of", "nope"], "nope"),
        (["restore", "t"], "say what to restore"),
        (["restore", "t", "1", "--as-of", "2"], "only once"),
        (["alter", "t", "--set", "=4"], "no name"),
        (["alter", "t", "--set", "bucket"], "bucket=8"),
        (["alter", "t", "--set", "bucket=2", "--reset", "bucket"], "both"),
        (["alter", "t", "--set", "bucket=many"], "many"),
        (["tag", "t", "--delete"], "the tag's name"),
        (["tag", "t", "12"], "12"),
        (["jobs", "t", "--cancel", "nope"], "no job"),
    ],
)
def test_a_wrong_command_names_the_cause(table, run, arguments, cause):
    assert cause in run(*arguments).failure()
    assert (table.count(), states(table)) == (5, [])


def test_a_tag_is_made_read_listed_and_deleted(table, run):
    assert re.fullmatch(r"tag v1 names snapshot \d+ of t, until .*Z\n", run("tag", "t", "v1", "--retain", "7d").text)
    table.write([{"id": 9}])
    assert "existed already" in run("tag", "t", "v1").text
    assert run("tag", "t", "v2", "--as-of", "v1").text
    assert len(run("scan", "t", "--as-of", "v2", "--format", "jsonl").text.splitlines()) == 5
    description = json.loads(run("describe", "t", "--as-of", "v1").text)
    assert (description["live_rows"], description["rows_as_of"]) == (6, 5)
    assert "v1,v2" in run("snapshots", "t").text
    assert run("tag", "t", "v1", "--delete").text == "tag v1 of t is deleted\n"
    assert run("tag", "t", "v1", "--delete").text == "t has no tag v1\n"
    assert json.loads(run("tag", "t", "--format", "jsonl").text)["name"] == "v2"


def test_snapshots_are_listed_where_tags_cannot_be(table, run, proxy, monkeypatch):
    def damaged(*_):
        raise CorruptionError("tag-v1 is damaged")

    table.tag("v1")
    proxy.inject(answer(404), path="/tags")
    assert "APPEND" in run("snapshots", "t", url=proxy.endpoint).text
    monkeypatch.setattr(BlockingTable, "tags", damaged)
    ran = run("snapshots", "t")
    assert (ran.status, b"APPEND" in ran.data, "tag-v1 is damaged" in ran.errors) == (0, True, True)


def test_a_restore_says_how_to_undo_it_with_the_rows_that_were_not_committed(table, run):
    table.tag("v1")
    assert "undo" not in run("restore", "t", "--as-of", "v1").text
    table.write([{"id": 9}])
    undo = run("restore", "t", "v1").text.rpartition(": rtd ")[2]
    assert ids(table) == [0, 1, 2, 3, 4]
    assert run(*shlex.split(undo)).text
    assert ids(table) == [0, 1, 2, 3, 4, 9]


def test_a_job_that_fails_gives_its_cause(table, run):
    table.tag("v1")
    assert "v1" in run("purge", "t").failure()
    assert "v1" in json.loads(run("jobs", "t", "--format", "jsonl").text)["error"]


def test_a_job_is_described_and_cancelled(server, table, run):
    job = server.http.post("/v1/tables/t/replaces", json={}).ok()["id"]
    assert re.search(rf"job +{job}, replace, staging", on_terminal(server, "describe", "t")[1])
    assert "cancelled before it took effect" in run("jobs", "t", "--cancel", job).text
    table.delete_where("id = 1")
    assert "too late" in run("jobs", "t", "--cancel", table.jobs()[-1]["id"]).failure()


def test_a_lost_reply_deletes_once_and_counts_right(table, run, proxy):
    proxy.inject(drop_reply, method="POST", path="/delete")
    assert run("delete", "t", "--where", "id < 2", url=proxy.endpoint).text == "deleted 2 rows from t\n"


def test_a_replace_that_fails_midway_cancels_its_staging(table, run, proxy, monkeypatch):
    monkeypatch.setattr("rtd.client.replacing._PART_BYTES", 1)
    Path("a.csv").write_text("id\n7\n")
    proxy.inject(answer(403, "Forbidden"), method="POST", path="/rows", skip=1)
    assert "403" in run("write", "t", "a.csv", "a.csv", "--replace", url=proxy.endpoint).failure()
    assert (table.count(), states(table)) == (5, ["cancelled"])


def test_a_daemon_that_goes_silent_leaves_the_outcome_open(table, run, proxy, monkeypatch):
    monkeypatch.setattr("rtd.cli.watching.RETRY_S", 0)
    proxy.inject(answer(503, "Unavailable"), path="/jobs/", times=None)
    assert "may or may not take effect" in run("delete", "t", "--where", "id < 2", url=proxy.endpoint).errors


def test_ctrl_c_during_the_staging_leaves_the_old_rows(table, tmp_path, proxy):
    (tmp_path / "a.csv").write_text("id\n7\n")
    proxy.inject(held := Hold(), method="POST", path="/rows")
    command = [RTD, "write", "t", tmp_path / "a.csv", "--replace", "--url", proxy.endpoint]
    with subprocess.Popen(
        command, stdin=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True, env=clean_environment()
    ) as process:
        assert held.arrived.wait(60)
        process.terminate()
        said = process.communicate(timeout=60)[1]
    held.deliver()
    assert (process.returncode, "cancelled before it took effect" in said) == (130, True)
    assert (table.count(), states(table)) == (5, ["cancelled"])


def test_ctrl_c_that_comes_too_late_says_so(table, run, proxy):
    def interrupt_once_done(request):
        reply = forward(request)
        eventually(lambda: states(table) == ["done"])
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return reply

    proxy.inject(interrupt_once_done, method="POST", path="/delete")
    ran = run("delete", "t", "--where", "id < 2", url=proxy.endpoint)
    assert (ran.status, ran.data) == (0, b"deleted 2 rows from t\n")
    assert "too late to cancel" in ran.errors


def test_ctrl_c_that_the_daemon_does_not_confirm_leaves_the_outcome_open(table, run, proxy):
    def interrupt(request):
        signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return answer(503, "Unavailable")(request)

    proxy.inject(interrupt, method="GET", path="/jobs/")
    proxy.inject(answer(503, "Unavailable"), path="/jobs/", times=None)
    ran = run("delete", "t", "--where", "id < 2", url=proxy.endpoint)
    assert (ran.status, ran.data, "may or may not take effect" in ran.errors) == (130, b"", True)
