import gzip
import re
from decimal import Decimal
from pathlib import Path

import pytest

from rtd.cli.loading import sending
from rtd.codecs.decoding import streams
from rtd.sources.debezium import QUERY_NAMES
from tests.support.debezium import UNAVAILABLE, decimal_type, envelope, keyed, lines

FIELDS = {"id": "int32", "price": decimal_type(10, 2), "doc": "string"}


@pytest.fixture
def write(write):
    """Runs `rtd write` on a file with this content."""

    def run(content, *flags, status=0, format="debezium"):
        Path("events").write_bytes(content)
        return write("t", "events", "--format", format, *flags, status=status)

    return run


def test_a_recorded_stream_makes_its_table(db, write):
    first, second = ({"id": id, "price": "BNI=", "doc": "long"} for id in (1, 2))
    values = [
        (1, envelope("r", first, fields=FIELDS)),
        (2, envelope("c", second, fields=FIELDS)),
        (1, envelope("u", first | {"price": "/2o=", "doc": UNAVAILABLE}, fields=FIELDS)),
        (2, envelope("d", None, second, fields=FIELDS)),
        (2, None),
    ]
    assert "pass --key" in write(lines(*(value for _, value in values)), "--create", status=1)
    assert "has no schema" in write(lines(envelope("c", first)), "--create", "--key", "id", status=1)
    assert "events: line 2" in write(lines(values[0][1], envelope("t")), "--create", "--key", "id", status=1)
    assert db.tables() == []
    write(gzip.compress(lines(*(keyed({"id": id}, value) for id, value in values))), "--create")
    assert db.table("t").describe()["primary_key"] == ["id"]
    assert db.table("t").read().to_pylist() == [{"id": 1, "price": Decimal("-1.50"), "doc": "long"}]


def test_settings_are_flags_of_this_format_alone(db, write):
    table, event = (
        db.create_table("t", {"id": "INT", "price": "DECIMAL(10, 2)"}, primary_key=["id"]),
        lines({"id": 1, "price": "1234"}),
    )
    assert set(re.findall(r"--([a-z-]+)", write(event, "--help"))) >= QUERY_NAMES
    assert "events: line 1, column 'price'" in write(event, status=1)
    assert "--decimal-mode needs --format debezium" in write(event, "--decimal-mode", "string", format="json", status=1)
    assert "do not apply" in write(event, "--delete", status=1)
    write(event, "--decimal-mode", "string")
    assert table.get(id=1)["price"] == 1234


def test_parts_keep_key_changes_whole_and_a_refused_load_resumes(db, write, monkeypatch):
    monkeypatch.setattr(streams, "BLOCK_BYTES", 150)
    monkeypatch.setattr(sending, "PART_BYTES", 700)
    table = db.create_table("t", {"id": "INT", "doc": "STRING"}, primary_key=["id"])
    events = [{"id": 0, "doc": "long"}]
    for id in range(12):
        events += (
            envelope("d", None, {"id": id}, lsn=id),
            None,
            envelope("c", {"id": id + 1, "doc": UNAVAILABLE}, lsn=id),
        )
    content = lines(*events, envelope("u", {"id": 99, "doc": UNAVAILABLE}))
    refusal = write(content, status=1)
    assert "events: line 38: column 'doc' is left out as unchanged" in refusal
    table.write([{"id": 99, "doc": "late"}])
    write(content, "--resume", re.findall(r"--resume (\S+)", refusal)[-1])
    assert table.read().sort_by("id").to_pylist() == [{"id": 12, "doc": "long"}, {"id": 99, "doc": "late"}]


def test_a_time_of_day_is_text_in_an_iceberg_table(db, write):
    fields = {"id": "int32", "opens": {"type": "int32", "name": "io.debezium.time.Time"}}
    event = envelope("c", {"id": 1, "opens": 3_600_000}, fields=fields)
    write(lines(event), "--create", "--key", "id", "--option", "rtd.iceberg=v3")
    assert db.table("t").read()["opens"].to_pylist() == ["01:00:00.000"]
