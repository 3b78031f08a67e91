"""What an overwrite makes of its tasks' attempts. None of this needs Spark."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

import rtd
from rtd.spark.daemon import TableAddress
from rtd.spark.overwriting import Overwrite
from tests.spark.samples import new_table
from tests.spark.test_writing import batches, overtaken

TWENTY_ROWS = 160


def ids(table):
    return sorted(table.read()["id"].to_pylist())


@pytest.fixture
def table(db):
    table = new_table(db, {"id": "BIGINT"})
    table.write([{"id": -1}])
    return table


@pytest.fixture
def overwrite(server, table):
    return Overwrite.begin(TableAddress(server.url, table.name), None)


def test_retried_and_speculative_tasks_stage_each_row_once(table, overwrite):
    retried, speculated = (overwrite.task(partition, TWENTY_ROWS) for partition in range(2))
    with pytest.raises(OSError, match="died"):
        retried.send(batches(range(95), fail_after=50))
    assert retried.send(batches(range(95))) == 95
    with ThreadPoolExecutor() as threads:
        assert list(threads.map(lambda _: speculated.send(batches(range(95, 200))), range(2))) == [105, 105]
    assert ids(table) == [-1]
    for _ in range(2):
        overwrite.finish(200)
        assert ids(table) == list(range(200))


@pytest.mark.parametrize("retried", [range(99, -1, -1), range(15), range(0)], ids=["reordered", "fewer", "none"])
def test_a_retry_with_other_rows_fails_the_job(table, overwrite, retried):
    task = overwrite.task(0, TWENTY_ROWS)
    with pytest.raises(OSError, match="died"):
        task.send(batches(range(100), fail_after=50))
    with pytest.raises(rtd.RtdError, match="rows"):
        overwrite.finish(task.send(batches(retried)))
    assert ids(table) == [-1]


def test_a_dying_attempts_short_part_is_neither_doubled_nor_taken_for_a_whole_one(table, overwrite):
    task = overwrite.task(0, TWENTY_ROWS)
    task.send(batches(range(27)))
    overwrite.finish(task.send(overtaken(task, range(53), range(95))))
    assert ids(table) == list(range(95))


def test_a_job_without_rows_empties_the_table(table, overwrite):
    overwrite.finish(overwrite.task(0, TWENTY_ROWS).send([]))
    assert ids(table) == []


def test_an_aborted_job_leaves_no_files_and_takes_no_late_rows(server, table, overwrite):
    table.commit()
    files = set(Path(server.warehouse).rglob(f"{table.name}/**/*.parquet"))
    overwrite.task(0, TWENTY_ROWS).send(batches(range(50)))
    assert set(Path(server.warehouse).rglob(f"{table.name}/**/*.parquet")) > files
    overwrite.cancel()
    with pytest.raises(rtd.ConflictError, match="cancelled"):
        overwrite.task(1, TWENTY_ROWS).send(batches(range(50)))
    assert set(Path(server.warehouse).rglob(f"{table.name}/**/*.parquet")) == files
    assert ids(table) == [-1]


def test_an_abort_that_comes_too_late_says_so(overwrite):
    overwrite.finish(0)
    with pytest.raises(rtd.ConflictError, match="took effect"):
        overwrite.cancel()


def test_a_part_that_outgrows_the_daemons_limit_is_cut(table, overwrite):
    rows = table.describe()["request_bytes_max"] // 8 + 1000
    narrow = pa.record_batch({"id": np.zeros(rows, np.int8)})
    overwrite.finish(overwrite.task(0, rows * 2).send([narrow]))
    assert table.count() == rows
