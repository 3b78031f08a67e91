"""What a writing task does when it is tried again. None of this needs Spark."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pytest

import rtd
from rtd.engine import ledger
from rtd.spark.daemon import TableAddress
from rtd.spark.writing import TaskWriter, fingerprint
from tests.spark.samples import new_table


def batches(ids, fail_after=None):
    ids = list(ids)
    for start in range(0, len(ids), 10):
        if start == fail_after:
            raise OSError("the executor died")
        yield pa.record_batch({"id": ids[start : start + 10]})


def ids(table):
    return table.read()["id"].to_pylist()


@pytest.fixture
def table(db):
    return new_table(db, {"id": "BIGINT"})


@pytest.fixture
def task(server, table):
    """Its requests take twenty rows."""
    return TaskWriter(TableAddress(server.url, table.name), "job/0", None, 160)


def test_each_retry_goes_on_where_the_last_attempt_stopped(table, task):
    for fail_after, landed in ((10, 0), (50, 40), (30, 40), (70, 60)):
        with pytest.raises(OSError, match="died"):
            task.send(batches(range(95), fail_after))
        assert table.count() == landed
    for _ in range(2):
        task.send(batches(range(95)))
        assert ids(table) == list(range(95))


def test_attempts_at_the_same_time_double_nothing_however_they_cut(table, task):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda size: replace(task, request_bytes=size).send(batches(range(400))), (50, 160, 250)))
    assert ids(table) == list(range(400))


def overtaken(task, by, rows):
    """The rows, once another attempt has written others, which is after this one has looked at the table."""
    with ThreadPoolExecutor() as threads:
        threads.submit(task.send, batches(by)).result()
    yield from batches(rows)


def test_a_dying_attempts_short_request_may_land_after_the_retry_has_begun(table, task):
    task.send(overtaken(task, range(27), range(95)))
    assert ids(table) == list(range(95))


def test_an_attempt_that_is_overtaken_by_other_rows_fails(table, task):
    with pytest.raises(rtd.ConflictError, match="other rows"):
        task.send(overtaken(task, range(50, 70), range(95)))
    assert ids(table) == list(range(50, 70))


def test_a_range_of_sequences_lands_only_if_all_are_new(server, table):
    def write(**query):
        return server.http.post(f"/v1/tables/{table.name}/rows", json=[{"id": 1}], **query)

    ranges = [(0, 9), (9, 20), (10, 20), (10, 20), (30, 30)]
    replies = [write(producer="p", first_sequence=first, sequence=last).ok() for first, last in ranges]
    assert [reply["duplicate"] for reply in replies] == [False, True, False, True, False]
    assert "first_sequence" in write(producer="p", first_sequence=41, sequence=40).error(400)
    assert "producer" in write(first_sequence=41).error(400)


def test_a_batch_above_the_daemons_limit_is_cut(table, task):
    rows = table.describe()["request_bytes_max"] // 8 + 1
    replace(task, request_bytes=2**20).send([pa.record_batch({"id": np.arange(rows)})])
    assert table.count() == rows


@pytest.mark.parametrize("retried", [range(99, -1, -1), range(15), range(0)], ids=["reordered", "fewer", "none"])
def test_a_retry_with_other_rows_fails_and_writes_nothing(table, task, retried):
    with pytest.raises(OSError, match="died"):
        task.send(batches(range(100), 50))
    with pytest.raises(rtd.ConflictError, match="sortWithinPartitions"):
        task.send(batches(retried))
    assert ids(table) == list(range(40))


def test_order_does_not_matter_within_what_has_landed(table, task):
    task.send(batches(range(15)))
    task.send(batches(range(14, -1, -1)))
    assert ids(table) == list(range(15))


def test_micro_batches_share_a_producer(table, task):
    for batch, rows in ((0, range(50)), (0, range(50)), (1, range(0)), (2, range(50, 60)), (2, range(50, 60))):
        replace(task, batch=batch).send(batches(rows))
    with pytest.raises(rtd.ConflictError, match="a later batch than 0"):
        replace(task, batch=0).send(batches(range(5)))
    for batch in (2**14 - 1, 2**14, 2**14, 2**40):
        replace(task, batch=batch).send(batches([batch]))
    assert ids(table) == [*range(60), 2**14 - 1, 2**14, 2**40]


def test_a_retry_fails_if_the_table_may_have_forgotten_the_first_attempt(table, task, monkeypatch):
    monkeypatch.setattr(ledger, "PRODUCERS_MAX", 3)
    task.send(batches(range(5)))
    for other in "abc":
        replace(task, name=other).send(batches([9]))
    with pytest.raises(rtd.ConflictError, match="too many producers"):
        replace(task, earlier_attempts_from=0).send(batches(range(5)))
    replace(task, name="later job", earlier_attempts_from=8).send(batches([7]))
    assert ids(table) == [0, 1, 2, 3, 4, 9, 9, 9, 7]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(["a", None, "a longer text"]),
        pa.array([True, None, False]),
        pa.array([0.5, None, float("nan")]),
        pa.array([Decimal("1.5"), None, Decimal(10**30)]),
        pa.array([1, None, 2], pa.timestamp("us", "Asia/Kolkata")),
        pa.array([["a"], None, ["b"]], pa.list_(pa.large_string())),
        pa.array([[("k", 1)], None, [("k", 2)]], pa.map_(pa.string(), pa.int8())),
        pa.array([{"a": [1], "b": None}, None, {"a": [2], "b": None}]),
    ],
    ids=lambda column: str(column.type),
)
def test_a_fingerprint_tells_rows_apart_but_not_their_order(column):
    rows = pa.record_batch({"x": column})
    each = [fingerprint(rows.slice(at, 1)) for at in range(3)]
    assert len(set(each)) == 3
    assert fingerprint(rows) == fingerprint(rows.take([2, 0, 1])) == sum(each)
