"""The data source, called as Spark would call it. This needs PySpark's classes, but starts no Spark."""

import pickle
from types import SimpleNamespace

import pyarrow as pa
import pytest

import rtd
from tests.spark.samples import new_table, ordered, orders


@pytest.fixture
def source_of(server, monkeypatch):
    pytest.importorskip("pyspark")
    from rtd.spark import source

    properties = {"spark.sql.execution.id": "3", "sql.streaming.queryId": "q", "streaming.sql.batchId": "0"}
    task = SimpleNamespace(partitionId=lambda: 0, attemptNumber=lambda: 0, getLocalProperty=properties.get)
    monkeypatch.setattr(source.TaskContext, "get", lambda: task)
    return lambda table, **options: source.RtdDataSource({"url": server.url, "path": table.name} | options)


def on_an_executor(part):
    return pickle.loads(pickle.dumps(part))


def read(reader):
    reader = on_an_executor(reader)
    return pa.Table.from_batches([batch for partition in reader.partitions() for batch in reader.read(partition)])


@pytest.mark.parametrize("method", ["writer", "streamWriter"])
def test_rows_are_written_once_and_read_back(db, source_of, method):
    source = source_of(new_table(db))
    rows = orders(range(20), 0)
    writer = on_an_executor(getattr(source, method)(source.schema(), False))
    for _ in range(2):
        writer.write(iter(rows.to_batches()))
    assert ordered(read(source.reader(source.schema()))) == ordered(rows)


def test_options_and_pushed_filters_narrow_a_read(db, source_of):
    table = new_table(db)
    table.write(orders(range(20), 0))
    source = source_of(table, columns="id, amount", WHERE="id < 5", pushdown="true")
    from pyspark.sql.datasource import In

    reader = source.reader(source.schema())
    reader.pushFilters([In(("id",), (3, 7)), In(("amount",), (1.5, 2))])
    assert read(reader).to_pylist() == [{"id": 3, "amount": 3}]


@pytest.mark.parametrize(
    ("options", "message"),
    [({"wher": "x"}, "no option 'wher'"), ({"pushdown": "1"}, "true or false"), ({"snapshot": "-1"}, "whole number")],
)
def test_a_wrong_option_is_refused_by_name(db, source_of, options, message):
    with pytest.raises(rtd.InvalidInputError, match=message):
        source_of(new_table(db), **options).schema()


def test_an_overwrite_shows_only_once_it_is_committed(db, source_of):
    table = new_table(db)
    table.write(orders(range(10), 0))
    source = source_of(table, replaceWhere="id >= 8")
    writer = source.writer(source_of(table).schema(), True)
    message = on_an_executor(on_an_executor(writer).write(iter(orders([20], 0).to_batches())))
    assert table.count() == 10
    on_an_executor(writer).commit([message])
    assert ordered(table.read()) == ordered(orders([*range(8), 20], 0))


def test_a_read_goes_back_in_time_with_the_columns_of_then(db, source_of):
    table = new_table(db, primary_key=["id"])
    table.write(orders(range(10), 0))
    table.tag("before")
    table.alter([{"drop": "note"}])
    table.write([{"id": 1}, {"id": 11}])
    source = source_of(table, as_of="before")
    assert ordered(read(source.reader(source.schema()))) == ordered(orders(range(10), 0))


@pytest.mark.parametrize(
    ("method", "overwrite", "options", "message"),
    [
        ("writer", True, {"replaceWhere": " "}, "replaceWhere is empty"),
        ("writer", True, {"replaceWhere": "nope = 1"}, "nope"),
        ("writer", True, {"where": "id = 1"}, "no option 'where'.*replaceWhere"),
        ("writer", False, {"replaceWhere": "id = 1"}, "no option"),
        ("streamWriter", True, {}, "foreachBatch"),
    ],
)
def test_an_overwrite_that_is_in_doubt_is_refused(db, source_of, method, overwrite, options, message):
    table = new_table(db)
    with pytest.raises(rtd.InvalidInputError, match=message):
        getattr(source_of(table, **options), method)(source_of(table).schema(), overwrite)
    assert table.jobs() == []
