"""The columns that a load gives to an Iceberg table."""

from datetime import datetime, time

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from tests.support.daemon import running_server
from tests.support.iceberg import iceberg_table

ICEBERG = ("--option", "rtd.iceberg=v3")
MOMENT = datetime(2024, 1, 31, 10, 0, 0, 250_000)


def shown(table):
    table.commit()
    folder = table.describe()["iceberg"]["location"].removesuffix("/iceberg")
    return sorted(iceberg_table(folder).scan().to_arrow().to_pylist(), key=lambda row: row["id"])


@pytest.mark.parametrize("exists", [False, True])
def test_inferred_columns_get_types_that_iceberg_allows(write, db, tmp_path, exists):
    coarse = pa.timestamp("ms")
    columns = {
        "id": [1],
        "at": pa.array([MOMENT], coarse),
        "all": pa.array([[MOMENT]], pa.list_(coarse)),
        "opens": pa.array([time(9, 30, 0, 500_000)], pa.time32("ms")),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    if exists:
        db.create_table("t", {"id": "BIGINT"}, options={"rtd.iceberg": "v3"})
    write("t", "a.parquet", "--create", *ICEBERG, *(["--evolve"] if exists else []))
    assert shown(db.table("t")) == [{"id": 1, "at": MOMENT, "all": [MOMENT], "opens": "09:30:00.500000"}]


def test_a_time_in_text_stays_as_it_was_written_and_a_chosen_type_is_not_changed(write, db):
    rows = b"id,opens\n1,09:30:00\n"
    assert "column 'opens'" in write("t", "--create", *ICEBERG, "--type", "OPENS=TIME", stdin=rows, status=1)
    write("t", "--create", *ICEBERG, stdin=rows)
    assert shown(db.table("t")) == [{"id": 1, "opens": "09:30:00"}]


def test_evolve_tells_the_columns_apart_in_the_command_and_in_the_client(write, db):
    columns = {"id": "INT", "n": "INT", "doc": "ROW<a INT>", "note": "STRING"}
    table = db.create_table("t", columns, primary_key=["id"], options={"rtd.iceberg": "v3"})
    write("t", "--evolve", stdin=b'{"id": 1, "n": 3000000000, "x": 1}')
    table.write([{"id": 2, "doc": {"a": 1}, "y": True}], evolve=True)
    empty = dict.fromkeys([*columns, "x", "y"])
    assert shown(table) == [empty | {"id": 1, "n": 3000000000, "x": 1}, empty | {"id": 2, "doc": {"a": 1}, "y": True}]
    assert "column 'n' cannot go from BIGINT" in write("t", "--evolve", stdin=b'{"id": 1, "n": 0.5}', status=1)


def test_a_new_table_that_goes_without_the_default_is_warned_of(write, tmp_path):
    with running_server(tmp_path / "other", iceberg="v3") as other:
        assert "warning" not in write("fit", "--create", stdin=b"id\n1\n", url=other.url)
        said = write("unfit", "--create", stdin=b"id,opens\n1,09:30:00\n", url=other.url)
    assert "warning: this is no Iceberg table" in said
