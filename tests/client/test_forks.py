"""A forked child can open databases of its own, and neither hangs on its parent's nor harms them."""

import subprocess
import sys
from textwrap import dedent

import pytest

PRELUDE = """
import asyncio, multiprocessing, os, signal, sys, warnings
import rtd

warnings.simplefilter("ignore", DeprecationWarning)  # Python itself warns of forking with threads.

def fork(child):
    if not (pid := os.fork()):
        signal.alarm(40)
        child()
        sys.exit()  # With the whole of the interpreter's shutdown.
    assert os.waitpid(pid, 0)[1] == 0

def process(child):
    started = multiprocessing.get_context("fork").Process(target=lambda: (signal.alarm(40), child()))
    started.start()
    started.join()
    assert started.exitcode == 0

def refused(call):
    try:
        call()
    except RuntimeError as error:
        assert "forked" in str(error), error
    else:
        raise AssertionError("it was not refused")

def use(database, id):
    with rtd.blocking(database) as db:
        table = db.create_table("t", {"id": "INT"}, primary_key="id")
        table.write([{"id": number} for number in range(id, id + 5000)], ack="committed")
        assert table.get(id=id) == {"id": id}
        assert db.sql("select max(id) as id from t").to_arrow().to_pylist() == [{"id": id + 4999}]
"""


def run(folder, script):
    command = [sys.executable, "-c", PRELUDE + dedent(script)]
    ran = subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=120)
    assert (ran.returncode, ran.stderr) == (0, "")


def test_a_child_opens_another_folder(tmp_path):
    script = """
    use(rtd.open("first"), 0)
    fork(lambda: use(rtd.open("second"), 0))
    with rtd.blocking(rtd.open("first")):
        process(lambda: use(rtd.open("third"), 0))
    """
    run(tmp_path, script)


@pytest.mark.parametrize("opening", ["rtd.connect({url!r}, retry_s=0)", "rtd.open('data')"])
def test_an_inherited_blocking_client_raises_at_once_and_the_parents_goes_on(tmp_path, server, opening):
    script = f"""
    db = rtd.blocking({opening.format(url=server.url)})
    table = db.create_table("t", {{"id": "INT"}}, primary_key="id")
    table.write({{"id": 1}})
    feed = table.changes().__enter__()
    batches = iter(table.scan())

    def child():
        for call in (lambda: table.get(id=1), lambda: db.table("t").count(), db.tables, lambda: next(batches)):
            refused(call)
        refused(table.scan().__arrow_c_stream__)
        db.close()

    for start in (fork, process):
        start(child)
        start(lambda: None)
    table.write({{"id": 2}})
    assert next(iter(feed))["id"].to_pylist() == [2]
    assert (next(batches).num_rows, table.count()) == (1, 2)
    """
    run(tmp_path, script)


def test_an_inherited_async_client_raises_at_once(tmp_path, server):
    script = f"""
    async def main():
        async with rtd.connect({server.url!r}, retry_s=0) as db:
            table = await db.create_table("t", {{"id": "INT"}}, primary_key="id")
            await table.write({{"id": 1}})
            process(lambda: [refused(lambda: asyncio.run(call())) for call in (db.tables, lambda: table.get(id=1))])
            assert await table.get(id=1) == {{"id": 1}}

    asyncio.run(main())
    """
    run(tmp_path, script)


def test_a_child_does_not_keep_its_parents_folder_locked(tmp_path):
    script = """
    with rtd.blocking(rtd.open("data")):
        child = multiprocessing.get_context("fork").Process(target=signal.pause, daemon=True)
        child.start()
    use(rtd.open("data"), 0)
    """
    run(tmp_path, script)
