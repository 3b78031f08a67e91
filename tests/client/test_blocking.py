import asyncio
import inspect
import re
import signal
import subprocess
import sys

import duckdb
import polars as pl
import pytest

import rtd
from rtd.client.blocking import BlockingDatabase, BlockingTable
from tests.support.daemon import eventually


async def test_it_works_inside_a_running_event_loop_as_in_a_notebook(database):
    with rtd.blocking(database) as db:
        orders = db.create_table("orders", {"id": "BIGINT", "amount": "DOUBLE"}, primary_key=["id"])
        with orders.changes() as feed, orders.writer() as writer:
            writer.write({"id": 1, "amount": 2.5})
            assert (next(iter(feed))["id"].to_pylist(), feed.offset) == ([1], 1)
        db.table("orders").write([{"id": 2, "amount": 4.0}])
        assert orders.get(id=1) == {"id": 1, "amount": 2.5}
        assert db.sql("select sum(amount) as total from orders").to_pandas()["total"].tolist() == [6.5]
        scan = orders.scan()
        assert duckdb.sql("select count(*) from scan a join scan b using (id)").fetchall() == [(2,)]
        assert sorted(pl.DataFrame(scan)["id"]) == [1, 2]
        assert sum(batch.num_rows for batch in scan) == 2
        with pytest.raises(rtd.NotFoundError):
            db.table("nowhere").count()
    with pytest.raises(RuntimeError, match="closed"):
        orders.count()


@pytest.mark.parametrize(("original", "wrapper"), [(rtd.Table, BlockingTable), (rtd.Database, BlockingDatabase)])
def test_it_has_every_method_with_its_signature_and_its_help(original, wrapper):
    for name, method in inspect.getmembers(original):
        if not name.startswith("_"):
            assert inspect.signature(getattr(wrapper, name)) == inspect.signature(method)
            assert getattr(wrapper, name).__doc__ == method.__doc__ is not None


def test_an_abandoned_stream_is_closed(server):
    with rtd.blocking(rtd.connect(server.url)) as db:
        batches = iter(db.sql("from range(1000000000000)"))
        next(batches)
        assert server.engine.budget.queries.used
        del batches
        eventually(lambda: not server.engine.budget.queries.used)


def test_a_stream_that_failed_does_not_then_look_finished(server):
    failing = "select if(range < 5000000, 1, error('late')) from range(6000000)"
    with rtd.blocking(rtd.connect(server.url)) as db, db.sql(failing) as batches:
        for _ in range(2):
            with pytest.raises(rtd.UnavailableError):
                list(batches)


def test_ctrl_c_ends_a_call_also_when_the_signal_does_not_wake_the_waiting_thread(database):
    outcome = []

    async def interrupt_and_wait():
        await asyncio.sleep(0.2)
        signal.raise_signal(signal.SIGINT)  # It is delivered to this thread, which runs the event loop.
        try:
            await asyncio.sleep(20)
        except asyncio.CancelledError:
            outcome.append("cancelled")
            raise
        outcome.append("ran to its end")

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with rtd.blocking(database) as db:
            with pytest.raises(KeyboardInterrupt):
                db._wait(interrupt_and_wait())
            eventually(lambda: outcome)
    finally:
        signal.signal(signal.SIGINT, before)
    assert outcome == ["cancelled"]


@pytest.mark.parametrize("store", ["disk", "s3"])
def test_a_script_that_never_closes_still_commits_and_ends_quietly(tmp_path, request, store):
    bucket = request.getfixturevalue("s3") if store == "s3" else None
    # The name `localhost` has to be looked up, which takes a thread of the event loop's own pool.
    options = bucket and bucket.options | {"endpoint_url": bucket.endpoint.replace("127.0.0.1", "localhost")}
    script = f"""
import rtd
db = rtd.blocking(rtd.open("data", warehouse={bucket and bucket.url!r}, storage_options={options!r}))
db.create_table("t", {{"n": "INT"}}).write([{{"n": n}} for n in range(20_000)])
unfinished = iter(db.sql("from t, range(1000000000000)"))
next(unfinished)
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (0, "")
    files = bucket.keys() if bucket else map(str, (tmp_path / "data/warehouse").rglob("*"))
    assert any(re.search(r"default.db/t/bucket-\d+/.*parquet", file) for file in files)


def test_the_commit_at_exit_happens_in_a_child_and_before_the_programs_own_exit_functions(tmp_path):
    script = """
import atexit, glob, multiprocessing, rtd
def leave_open(folder):
    rtd.blocking(rtd.open(folder)).create_table("t", {"n": "INT"}).write({"n": 1})
child = multiprocessing.get_context("fork").Process(target=leave_open, args=["child"])
child.start()
child.join()
leave_open("parent")
atexit.register(lambda: print(len(glob.glob("*/warehouse/default.db/t/bucket-*/*.parquet"))))
"""
    ran = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stdout) == (0, "2\n"), ran.stderr
