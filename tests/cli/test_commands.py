"""The commands as a shell sees them. `rtd write` has tests of its own."""

import io
import json
import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import anyio
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rtd
from rtd.cli import main
from rtd.cli.reading import _until_interrupted
from rtd.lake.storage import RETRY_NEVER
from tests.support.daemon import RTD, Daemon, clean_environment, free_port, running_server

ROWS = [{"id": 1, "note": "=1+1"}, {"id": 2, "note": "[red]x[/red] :smile: \x1b[2J\u202e"}, {"id": 3, "note": None}]


@dataclass
class Ran:
    status: int
    data: bytes
    errors: str

    @property
    def text(self):
        assert (self.status, self.errors) == (0, "")
        return self.data.decode()

    def failure(self):
        assert self.status != 0
        assert re.fullmatch(r"rtd: .*\n", self.errors), self.errors
        return self.errors


@pytest.fixture
def server(tmp_path, monkeypatch):
    with running_server(tmp_path) as running:
        monkeypatch.setenv("RTD_URL", running.url)
        yield running


@pytest.fixture
def db(server):
    with rtd.blocking(rtd.connect(server.url)) as database:
        yield database


@pytest.fixture
def notes(db):
    table = db.create_table("notes", {"id": "BIGINT", "note": "STRING"}, primary_key=["id"], options={"bucket": 1})
    table.write(ROWS)
    return table


@pytest.fixture
def run(monkeypatch, capsysbinary):
    """Run a command in this process, with its input and output piped."""

    def command(*arguments, stdin=""):
        monkeypatch.setattr(sys, "argv", ["rtd", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(stdin))
        with pytest.raises(SystemExit) as leaving:
            main()
        captured = capsysbinary.readouterr()
        return Ran(leaving.value.code, captured.out, captured.err.decode())

    return command


def on_terminal(server, *arguments, typed=b""):
    """The exit status, and what an 80-column terminal was sent, less bold and dim."""
    screen, terminal = pty.openpty()
    environment = clean_environment() | {"RTD_URL": server.url, "TERM": "xterm", "COLUMNS": "80"}
    with subprocess.Popen(
        [RTD, *arguments], stdin=terminal, stdout=terminal, stderr=terminal, env=environment
    ) as child:
        os.close(terminal)
        os.write(screen, typed)
        shown = b""
        with suppress(OSError):  # How Linux ends a terminal's output.
            while chunk := os.read(screen, 65536):
                shown += chunk
    os.close(screen)
    return child.returncode, re.sub(r"\x1b\[[012]m|\r", "", shown.decode())


def test_a_table_is_created_altered_and_dropped(server, run):
    columns = ["id BIGINT, day DATE, `unit, price` DECIMAL(10, 2), tags MAP<STRING, INT>", "n:INT", "old INT"]
    for _ in range(2):
        assert run(
            "create", "shop.t", *columns, "--key", "id,day", "--partition-by", "day", "--option", "bucket=2"
        ).text
    assert run("tables").text.replace('"', "").split() == ["table", "shop.t"]
    changes = ["--add", "note STRING", "--rename", "tags=labels", "--retype", "n BIGINT", "--drop", "old"]
    assert run("alter", "shop.t", *changes).text == "shop.t is altered\n"
    description = json.loads(run("describe", "shop.t").text)
    assert [column["name"] for column in description["columns"]] == ["id", "day", "unit, price", "labels", "n", "note"]
    assert (description["columns"][4]["type"], description["partition_by"]) == ("BIGINT", ["day"])
    assert description["options"]["bucket"] == "2"
    assert run("drop", "shop.t").text == "shop.t is dropped\n"
    assert run("tables", "--format", "jsonl").text == ""


def test_rows_come_in_each_format(notes, run):
    assert list(map(json.loads, run("scan", "notes", "--format", "jsonl").text.splitlines())) == ROWS
    assert pa.ipc.open_stream(run("scan", "notes", "--format", "arrow").data).read_all().to_pylist() == ROWS
    assert pq.read_table(pa.BufferReader(run("scan", "notes", "--format", "parquet").data)).to_pylist() == ROWS
    narrowed = run("scan", "notes", "--where", "id > 1", "--columns", "id", "--limit", 1)
    assert narrowed.text.replace('"', "").split() == ["id", "2"]
    assert run("scan", "notes", "--committed", "--format", "jsonl").text == ""
    assert json.loads(run("sql", "-", "--format", "jsonl", stdin="select max(id) n from notes").text) == {"n": 3}


def test_csv_escapes_formulas_unless_told_not_to(notes, run):
    assert run("get", "notes", "id=1").text.replace('"', "").split() == ["id,note", "1,'=1+1"]
    assert run("get", "notes", "id=1", "--no-escape-formulas").text.replace('"', "").split() == ["id,note", "1,=1+1"]


def test_a_key_is_read_by_its_columns_type(db, run):
    table = db.create_table("t", {"code": "STRING", "day": "DATE"}, primary_key=["code", "day"])
    table.write([{"code": code, "day": "2024-02-29"} for code in ("NA", "007", "a=b")])
    for code in ("NA", "007", "a=b"):
        found = run("get", "t", "day=2024-02-29", f"code={code}", "--format", "jsonl")
        assert json.loads(found.text) == {"code": code, "day": "2024-02-29"}


def test_upkeep(notes, run, tmp_path):
    assert re.fullmatch(r"notes is at snapshot \d+\n", run("commit", "notes").text)
    latest = int(run("compact", "notes").text.split()[-1])
    assert latest in [
        json.loads(line)["id"] for line in run("snapshots", "notes", "--format", "jsonl").text.splitlines()
    ]
    assert "taken over" in run("takeover", "notes").text
    assert run("check", "notes").text == "notes is sound\n"
    for file in (tmp_path / "warehouse").rglob("*.parquet"):
        file.unlink()
    damaged = run("check", "notes")
    assert "problem" in damaged.failure()
    assert b".parquet" in damaged.data


def test_the_url_goes_before_or_after_the_command_and_beats_the_variable(server, run, monkeypatch):
    monkeypatch.setenv("RTD_URL", f"http://127.0.0.1:{free_port()}")
    assert run("--url", server.url, "tables").text == run("tables", "--url", server.url).text
    assert "rtd serve" in run("tables").failure()


def test_each_error_is_one_line_that_names_the_cause(notes, run):
    for arguments, cause in [
        (["scan", "nowhere"], "nowhere"),
        (["scan", "notes", "--where", "colour = 1"], "colour"),
        (["scan", "notes", "--format", "xml"], "xml"),
        (["scan", "caf\udce9"], "caf"),
        (["scan"], "TABLE"),
        (["scna"], "scna"),
        (["get", "notes", "id=9"], "no row with id=9"),
        (["get", "notes", "9"], "id=42"),
        (["get", "notes", "id=nine"], "nine"),
        (["sql", 'select "\x1b[2J" from notes'], r"\x1b[2J"),
        (["create", "t", "id"], '"id BIGINT"'),
        (["create", "t", "id INT", "--option", "bukcet=2"], "bukcet"),
        (["alter", "notes"], "--add"),
        (["tail", "notes", "--no-follow"], "--from"),
        (["serve", "--memory", "lots"], "--memory"),
    ]:
        ran = run(*arguments)
        assert (cause in ran.failure(), ran.data) == (True, b""), ran


def test_a_terminal_gets_a_table_in_which_text_stays_text(server, notes):
    assert on_terminal(server, "scan", "notes") == (
        0,
        "id  note\n"
        "──  ──────────────────────────────────\n"
        " 1  =1+1\n"
        " 2  [red]x[/red] :smile: \\x1b[2J\\u202e\n"
        " 3  NULL\n",
    )
    status, shown = on_terminal(server, "describe", "notes")
    assert (status, bool(re.search(r"id +BIGINT NOT NULL +key\n(?s:.*)memory +3 rows", shown))) == (0, True), shown
    assert on_terminal(server, "scan", "notes", "--format", "arrow") == (
        1,
        "rtd: arrow is binary; send it to a file or a pipe\n",
    )


def test_describe_tells_live_rows_from_stored_ones(server, db, run):
    table = db.create_table("thinned", {"id": "BIGINT"}, primary_key=["id"])
    table.write(pa.table({"id": np.arange(3322)}))
    table.commit()
    table.delete(pa.table({"id": np.arange(1000)}))
    assert json.loads(run("describe", "thinned").text)["live_rows"] == 2322

    table.commit()
    _, shown = on_terminal(server, "describe", "thinned")
    assert re.search(r"live rows +2,322\nstored rows +3,322 in files(?s:.*)level \d+ +3,322 stored rows", shown), shown


@pytest.mark.parametrize("cause", ["a file is damaged", "that takes over"])
def test_describe_answers_when_the_rows_cannot_be_counted(notes, run, monkeypatch, cause):
    async def count(*arguments, **options):
        if cause == "that takes over":
            await anyio.sleep_forever()
        raise rtd.CorruptionError(cause)

    monkeypatch.setattr(rtd.Table, "count", count)
    monkeypatch.setattr("rtd.cli.description._COUNT_S_MAX", 0.1)
    ran = run("describe", "notes")
    assert (ran.status, json.loads(ran.data)["live_rows"]) == (0, None)
    assert f"the live rows were not counted: {cause}" in ran.errors


def test_a_terminal_is_told_what_was_left_out(server):
    query = "select range as n, repeat('x', 99) as a, repeat('y', 99) as b, repeat('z', 99) as c from range(500)"
    _, shown = on_terminal(server, "sql", query)
    lines = shown.splitlines()
    assert (lines[0], lines[-1]) == (
        "(too wide to show: c)",
        "(the first 100 rows; add --format table for all of them)",
    )
    assert (len(lines), max(map(len, lines)) <= 80) == (104, True)


def test_dropping_asks_on_a_terminal(server, db, notes):
    assert on_terminal(server, "drop", "notes", typed=b"n\n")[0] == 1
    assert db.tables() == ["default.notes"]
    assert on_terminal(server, "drop", "notes", "--yes") == (0, "notes is dropped\n")


def test_repairing_names_the_files_and_asks_on_a_terminal(server, notes, run, tmp_path):
    notes.commit()
    assert on_terminal(server, "repair", "notes") == (0, "notes is sound\n")
    (file,) = (tmp_path / "warehouse").rglob("data-*.parquet")
    file.write_bytes(b"cut")
    status, shown = on_terminal(server, "repair", "notes", typed=b"n\n")
    assert status == 1
    assert shown.index(file.name) < shown.index("lose their rows?")
    assert notes.check() != []
    assert run("repair", "notes").text == f"discarded {file.name}\n"
    assert run("repair", "notes").text == "notes has no unreadable file\n"


@pytest.mark.parametrize("format", ["csv", "table"])
def test_a_closed_pipe_is_quiet(server, db, format):
    db.create_table("t", {"n": "BIGINT"}).write(pa.table({"n": np.arange(300_000)}))
    with subprocess.Popen(
        [RTD, "scan", "t", "--format", format], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as child:
        child.stdout.readline()
        child.stdout.close()
        assert (child.stderr.read(), child.wait()) == (b"", 0)


def test_an_interrupt_while_tail_prints_ends_it_after_that_batch():
    printed = []
    for batch in _until_interrupted(["first", "second"]):
        signal.raise_signal(signal.SIGINT)
        printed.append(batch)
    assert printed == ["first"]


def test_tail_follows_until_it_is_interrupted(server, notes):
    command = [RTD, "tail", "notes", "--from", "2", "--format", "jsonl"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as child:
        try:
            assert json.loads(child.stdout.readline()) == {"_offset": 2, "_kind": "+I", **ROWS[2]}
            notes.delete([{"id": 1}])
            assert json.loads(child.stdout.readline()) == {"_offset": 3, "_kind": "-D", "id": 1, "note": None}
            child.send_signal(signal.SIGINT)
            assert (child.communicate(timeout=30), child.returncode) == ((b"", b""), 0)
        finally:
            child.kill()


def test_a_dead_daemons_log_is_exported(tmp_path, run):
    with Daemon(tmp_path) as daemon, rtd.blocking(rtd.connect(daemon.url)) as db:
        table = db.create_table("t", {"id": "INT"}, primary_key=["id"])
        table.write([{"id": 1}])
        table.delete([{"id": 1}])
    export = ["log", "export", "--state-dir", daemon.state_dir, "--format", "jsonl"]
    (listed,) = map(json.loads, run(*export).text.splitlines())
    assert (listed["table"], listed["set_aside"]) == ("default.t", False)
    changes = [{"_kind": "+I", "id": 1}, {"_kind": "-D", "id": 1}]
    assert list(map(json.loads, run(*export, "t", "--no-offsets").text.splitlines())) == changes
    assert [json.loads(line)["_offset"] for line in run(*export, listed["path"]).text.splitlines()] == [0, 1]
    assert "no log of u" in run(*export, "u").failure()


@pytest.mark.usefixtures("notes")
def test_sql_takes_parameters_and_writes_only_when_told(run):
    assert run("sql", "select $n as n", "--parameters", '{"n": 0.10}').text == "n\n0.10\n"
    assert "--parameters is not valid JSON" in run("sql", "select ?", "--parameters", "paid").failure()
    assert "write" in run("sql", "delete from notes").failure()
    assert run("sql", "--write", "update notes set note = ? where id < 3", "--parameters", '["x"]').text == "UPDATE 2\n"
    assert run("sql", "--write", "delete from notes where id = 1 returning note").text == "note\nx\n"
    deleted = run("sql", "--write", "delete from notes", "--format", "jsonl")
    assert json.loads(deleted.text) == {"command": "DELETE", "rows": 2}
    assert run("sql", "--write", "drop table notes").text == "DROP TABLE\n"


def test_commands_warn_while_publishing_for_iceberg_fails(run, notes, server, monkeypatch):
    monkeypatch.setattr("rtd.engine.publisher.RETRY_BRIEFLY", RETRY_NEVER)
    obstacle = Path(server.warehouse, "default.db/notes/iceberg")
    obstacle.touch()
    for command in (["alter", "notes", "--set", "rtd.iceberg=v3"], ["commit", "notes"]):
        ran = run(*command)
        assert ran.status == 0
        assert ran.errors.startswith("warning: Iceberg's readers may see an older version: ")
    obstacle.unlink()
    assert run("commit", "notes").text.startswith("notes is at snapshot")


def test_create_warns_of_a_table_that_goes_without_the_default_for_iceberg(run, tmp_path):
    with running_server(tmp_path, iceberg="v3") as server:
        assert run("create", "fit", "id INT", "--url", server.url).text == "fit is ready\n"
        assert "warning: this is no Iceberg table" in run("create", "unfit", "at TIME", "--url", server.url).errors
