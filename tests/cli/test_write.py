import gzip
import json
import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from datetime import UTC, datetime
from urllib.error import HTTPError
from urllib.request import Request, urlopen

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

import rtd
from rtd.cli.loading import inputs
from rtd.codecs.decoding import QUERY_NAMES, documents
from tests.codecs.samples import MEDIA_TYPES, encoded
from tests.support.daemon import RTD, clean_environment, running_server
from tests.support.proxy import FaultProxy, Hold

BIG_ROWS = 12_000


@pytest.fixture
def big(tmp_path):
    """Three parts or more."""
    path = tmp_path / "big.csv"
    path.write_text("n,text\n" + "".join(f"{n},{'x' * 1000}\n" for n in range(BIG_ROWS)))
    return path


def test_a_table_is_created_upserted_and_deleted_from(db, write, tmp_path):
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress(b"ID;zip;at\n1;007;2024-01-31T10:00:00+01:00\n2;NA;\n3;1;\n"))
    pq.write_table(pa.table({"id": [4]}), tmp_path / "b.parquet")
    said = write("t", "a.csv.gz", "b.parquet", "--create", "--key", "id", "--option", "bucket=2")
    assert "created t (ID BIGINT, zip STRING, at TIMESTAMP(6) WITH LOCAL TIME ZONE)" in said
    assert "wrote 4 rows to t" in said
    write("t", "--create", "--key", "id", stdin=b'{"id": 2, "zip": "NA"}\n{"id": 4, "_kind": "-D"}')
    write("t", "-", "--delete", stdin=b"id\n3\n")
    assert db.table("t").describe()["options"]["bucket"] == "2"
    assert db.table("t").read().sort_by("ID").to_pylist() == [
        {"ID": 1, "zip": "007", "at": datetime(2024, 1, 31, 9, tzinfo=UTC)},
        {"ID": 2, "zip": "NA", "at": None},
    ]


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
def test_every_format_loads_from_a_pipe(db, write, media_type):
    rows = pa.table({"id": [1, 2], "name": ["a", None]})
    write("t", "--create", stdin=encoded(rows, media_type))
    assert db.table("t").read().to_pydict() == rows.to_pydict()


def test_a_bad_last_line_leaves_no_table_and_no_rows(db, write, big):
    with big.open("a") as file:
        file.write(",late\n")
    assert f"big.csv: line {BIG_ROWS + 2}, column 'n': null" in write("t", big, "--create", "--key", "n", status=1)
    assert db.tables() == []
    db.create_table("t", {"n": "INT NOT NULL", "text": "STRING"})
    assert f"line {BIG_ROWS + 2}, column 'n': null" in write("t", big, status=1)
    assert db.table("t").count() == 0


@pytest.mark.parametrize("flags", [[], ["--key", "n", "--option", "merge-engine=first-row"]])
def test_a_delete_that_the_table_cannot_take_is_found_beforehand(db, write, flags):
    assert "line 4 " in write("t", "--create", *flags, stdin=b"n,_kind\n1,+I\n\n1,-D\n", status=1)
    assert db.tables() == []


def test_the_flags_that_a_refusal_names_settle_it(db, write):
    rows = b"day;price\n01/02/2024;1.250\n"
    assert "--date-order dmy" in write("t", "--create", stdin=rows, status=1)
    write("t", "--create", "--date-order", "dmy", "--decimal", ",", "--type", "price=DECIMAL(6, 2)", stdin=rows)
    assert list(map(str, db.table("t").read().to_pylist()[0].values())) == ["2024-02-01", "1250.00"]


def test_every_read_option_is_a_flag(write):
    assert set(re.findall(r"--([a-z-]+)", write("--help"))) >= QUERY_NAMES


def test_a_table_must_exist_and_agree_with_the_flags(db, write):
    assert "--create makes it" in write("t", stdin=b"a,b\n1,2\n", status=1)
    db.create_table("t", {"a": "INT", "b": "INT"}, primary_key=["a"])
    assert "exists with primary key (a), not (b)" in write("t", "--create", "--key", "b", stdin=b"a,b\n1,2\n", status=1)


def test_an_interrupted_load_resumes_without_duplicates(db, server, write, big):
    table = db.create_table("t", {"n": "INT", "text": "STRING"})
    with FaultProxy(server.url) as proxy:
        proxy.inject(held := Hold(), method="POST", path="/rows", skip=1)
        command = [RTD, "write", "t", big, "--url", proxy.endpoint]
        with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=clean_environment()) as process:
            assert held.arrived.wait(60)
            process.terminate()
            said = process.communicate(timeout=60)[1]
        held.deliver()  # So the table has one part more than the load was told.
    told, resume = re.search(r"stopped after ([\d,]+) of 12,000 rows.* --resume (\S+)", said).groups()
    assert 0 < int(told.replace(",", "")) < table.count() < BIG_ROWS
    assert "the same input" in write("t", "--resume", resume, stdin=b"n\n1\n", status=1)
    write("t", big, "--resume", resume)
    assert sorted(table.read(columns=["n"])["n"].to_pylist()) == list(range(BIG_ROWS))
    db.create_table("other", {"n": "INT", "text": "STRING"})
    assert "cannot be resumed" in write("other", big, "--resume", resume, status=1)
    write("t", big)
    assert table.count() == 2 * BIG_ROWS


def test_parts_shrink_to_fit_a_small_daemon(write, tmp_path, big, monkeypatch):
    monkeypatch.setattr("rtd.cli.loading.sending.PART_BYTES", 1 << 30)
    with running_server(tmp_path, memory="32MiB") as small, rtd.blocking(rtd.connect(small.url)) as db:
        write("t", big, "--create", url=small.url)
        assert db.table("t").describe()["request_bytes_max"] < big.stat().st_size / 2
        assert sorted(db.table("t").read(columns=["n"])["n"].to_pylist()) == list(range(BIG_ROWS))


def test_a_terminal_gets_a_progress_bar(db, server, big):
    ours, theirs = pty.openpty()
    command, shown = [RTD, "write", "t", big, "--create", "--url", server.url], b""
    with subprocess.Popen(command, stderr=theirs, env=clean_environment() | {"TERM": "xterm"}) as process:
        os.close(theirs)
        with open(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a terminal with EIO.
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert re.search(rb"Writing.*100%", shown)


def test_the_flights_file_loads_with_its_known_totals(db, write, shared):
    keys = ("--key", "month,day,carrier,flight,origin", "--partition-by", "month")
    write("flights", shared / "data" / "flights.csv.gz", "--create", *keys)
    rows = db.table("flights").read(columns=["distance", "dep_delay", "tailnum"])
    assert (rows.num_rows, pc.sum(rows["distance"]).as_py()) == (336_776, 350_217_607)
    assert (pc.count(rows["dep_delay"]).as_py(), pc.sum(rows["dep_delay"]).as_py()) == (328_521, 4_152_200)
    assert rows["tailnum"].null_count == 2_512


def test_a_refusal_names_flags_here_and_parameters_over_http(server, db, write):
    db.create_table("t", {"day": "DATE"})
    said = write("t", stdin=b"day\n01/02/2024\n", status=1)
    assert "standard input: line 2, column 'day': '01/02/2024' is ambiguous; --date-order dmy reads it as" in said
    assert "--time-zone takes a name" in write("t", "--time-zone", "Mars", status=1)
    with pytest.raises(HTTPError) as refused:
        urlopen(Request(f"{server.url}/v1/tables/t/rows", b"day\n01/02/2024\n", {"content-type": "text/csv"}))
    error = json.load(refused.value)["error"]
    assert error["code"] == "invalid_input"
    assert "is ambiguous; ?date-order=dmy reads it as 2024-02-01; ?date-order=mdy reads it as" in error["message"]


def test_json_follows_a_parquet_file_that_has_declared_more_members(db, write, tmp_path):
    pq.write_table(pa.table({"s": [{"a": 1, "b": 2}]}), tmp_path / "a.parquet")
    (tmp_path / "b.jsonl").write_text('{"s": {"a": 1}}')
    (tmp_path / "c.jsonl").write_text('{"s": {"a": 1}}\n' * 3000)
    assert "wrote 3,002 rows" in write("t", "a.parquet", "b.jsonl", "c.jsonl", "--create")


@pytest.mark.parametrize(
    ("last", "kind", "readings"),
    [("7", "BIGINT", 1), ("0.5", "DOUBLE", 2), ('"x"', "STRING", 2), ("9223372036854775808", "DECIMAL(38, 0)", 2)],
)
@pytest.mark.parametrize(("header", "line"), [("n,pad\n", "{},{}\n"), ("", '{{"n": {}, "pad": "{}"}}\n')])
def test_a_file_is_read_once_unless_a_late_row_changes_a_type(
    db, write, monkeypatch, last, kind, readings, header, line
):
    read_parts = inputs.read_parts
    calls = []
    monkeypatch.setattr(inputs, "read_parts", lambda *given: calls.append(given) or read_parts(*given))
    text = header + "".join(line.format(n, "x" * 500) for n in [*range(4000), last])
    assert f"created t (n {kind}, pad STRING)" in write("t", "--create", stdin=text.encode())
    assert len(calls) == readings
    assert list(map(float, db.table("t").read()["n"].to_pylist()[:4000])) == list(range(4000))


def test_json_is_parsed_by_columns_once_its_types_are_known(db, write, monkeypatch):
    parse = documents.JsonReader._parse_object
    parsed = []
    monkeypatch.setattr(documents.JsonReader, "_parse_object", lambda *given: parsed.append(1) or parse(*given))
    row = {"n": 2**60, "x": 0.1 + 0.2, "at": "2024-01-31T10:00:00", "tags": [{"a": True}], "pad": "x" * 400}
    write("t", "--create", stdin=f"{json.dumps(row)}\n".encode() * 10_000)
    assert len(parsed) < 1500
    assert db.table("t").count("x = 0.30000000000000004") == 10_000


def test_doubles_that_were_not_counted_still_decide_the_scale_of_a_decimal(db, write):
    values = ["0.5"] * 2000 + ["0.12345"] + ["0.5"] * 2000 + ["9007199254740993"]
    text = "".join(f'{{"n": {value}, "pad": "{"x" * 500}"}}\n' for value in values)
    assert "(n DECIMAL(38, 5), pad STRING)" in write("t", "--create", stdin=text.encode())
    assert db.table("t").count("n = 0.12345 or n = 9007199254740993") == 2


def test_a_load_imports_no_pandas(server, db, tmp_path):
    (tmp_path / "a.csv").write_text("n,day\n1,31.01.2024\n")
    script = "import atexit, sys; atexit.register(lambda: print(*sys.modules)); from rtd.cli import main; main()"
    command = [sys.executable, "-c", script, "write", "t", tmp_path / "a.csv", "--create", "--url", server.url]
    loaded = subprocess.run(command, capture_output=True, text=True, check=True).stdout.split()
    assert "pyarrow" in loaded
    assert not {"pandas", "rtd.engine", "sqlglot"} & set(loaded)


def test_evolve_fits_the_table_to_all_files_and_the_same_command_can_be_repeated(write, db, tmp_path):
    (tmp_path / "a.jsonl").write_text('{"id": 1, "n": 1, "doc": {"a": 1}}')
    (tmp_path / "b.csv").write_text("id,n,Note,empty\n2,3000000000,5,\n")
    (tmp_path / "c.jsonl").write_text('{"id": 3}\n' * 5000 + '{"id": 4, "note": "x", "doc": {"b": [2]}, "zip": 123}')
    flags = ["--create", "--evolve", "--key", "id", "--type", "n=INT"]
    write("t", "a.jsonl", *flags)
    assert "adding Note STRING" in write("t", "b.csv", "c.jsonl", *flags, "--type", "zip=STRING")
    write("t", "a.jsonl", *flags)
    assert db.table("t").get(id=2) == {"id": 2, "n": 3000000000, "doc": None, "Note": "5", "zip": None}
    assert db.table("t").get(id=4) == {"id": 4, "n": None, "doc": '{"b":[2]}', "Note": "x", "zip": "123"}
    assert "bucket" in write("t", "a.jsonl", *flags, "--option", "bucket=9", status=1)


def test_a_refused_load_evolves_nothing(write, db, tmp_path):
    table = db.create_table("t", {"id": "INT"})
    (tmp_path / "a.csv").write_text("id,new\n1,1\n")
    (tmp_path / "b.csv").write_text("id\nx\n")
    assert "b.csv: line 2" in write("t", "a.csv", "b.csv", "--evolve", status=1)
    assert table.describe()["schema_id"] == 0


def test_create_stores_conflicting_shapes_as_json_text(write, db):
    write("t", "--create", stdin=b'{"v": {"a": 1.50}}\n{"v": [1]}\n{"v": 2}\n')
    assert db.table("t").read()["v"].to_pylist() == ['{"a":1.50}', "[1]", "2"]


def test_the_original_create_stays_harmless_after_a_change_of_options(write, db, tmp_path):
    (tmp_path / "a.csv").write_text("id\n1\n")
    command = ["t", "a.csv", "--create", "--key", "id", "--option"]
    write(*command, "snapshot.num-retained.min=3")
    write(*command, "rtd.iceberg=off")  # Opting out fits a table that never had the option.
    db.table("t").alter([{"set": {"option": "snapshot.num-retained.min", "value": "5"}}])
    write(*command, "snapshot.num-retained.min=3")
    write(*command, "snapshot.num-retained.min=5")
    write(*command, "rtd.iceberg=off")
    assert "(5), not (4)" in write(*command, "snapshot.num-retained.min=4", status=1)


@pytest.mark.parametrize("flags", [[], ["--create"], ["--replace"]])
def test_a_new_column_gets_exactly_the_chosen_type(write, db, flags):
    table = db.create_table("t", {"id": "INT"})
    types = ["--type", "zip=VARCHAR(5)", "--type", "at=TIMESTAMP(1)"]
    said = write("t", "--evolve", *types, *flags, stdin=b"id,n,zip,at\n1,2,02134,2024-01-31 10:00:00.5\n")
    assert "adding zip VARCHAR(5)" in said
    assert [column["type"] for column in table.describe()["columns"]] == ["INT", "BIGINT", "VARCHAR(5)", "TIMESTAMP(1)"]


def test_a_column_that_another_load_has_just_added_is_taken_as_it_is(write, db, server, monkeypatch):
    table = db.create_table("t", {"id": "INT"})
    alter = type(table).alter
    rivals = [{"changes": [{"add": {"name": "a", "type": "BIGINT"}}]}]

    def come_second(*arguments):
        if rivals:
            server.http.request("PATCH", "/v1/tables/t", json=rivals.pop()).ok()
        alter(*arguments)

    monkeypatch.setattr(type(table), "alter", come_second)
    write("t", "--evolve", stdin=b"id,a,b\n1,2,3\n")
    assert (rivals, table.read().to_pylist()) == ([], [{"id": 1, "a": 2, "b": 3}])
