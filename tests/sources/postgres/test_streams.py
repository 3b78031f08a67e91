"""The COPY data of a connection: a copy that is cut short, and a stream whose reader is busy."""

import anyio
import pytest

from rtd.sources.postgres import following, snapshot
from rtd.sources.postgres.replica import Replica
from tests.support.daemon import eventually

ROWS = 100_000


def cut_first_copy(monkeypatch, cut):
    """Have `cut` see the first chunk of the first copy, and give the bytes that are read in its place."""
    read_csv = snapshot.read_csv
    seen = []

    def read(chunk, fields):
        seen.append(len(chunk))
        return read_csv(cut(chunk) if len(seen) == 1 else chunk, fields)

    monkeypatch.setattr(snapshot, "read_csv", read)
    return seen


@pytest.mark.parametrize("end", ["pg_cancel_backend", "pg_terminate_backend"])
def test_a_copy_that_the_server_ends_early_is_made_again(mirror, postgres, monkeypatch, end):
    # The table is too large for the sockets' buffers, so the server is still sending when the first chunk is read.
    mirror.sql(f"CREATE TABLE t AS SELECT n AS id, repeat('x', 300) AS note FROM generate_series(1, {ROWS}) n")
    ended = []

    def cut(chunk):
        with postgres.connect() as connection:
            ended.extend(connection.execute(f"SELECT {end}(pid) FROM pg_stat_progress_copy"))
        return chunk

    cut_first_copy(monkeypatch, cut)
    mirror.start("public.t")
    eventually(lambda: not mirror.describe()["stale"])
    assert ended == [(True,)]
    assert len(mirror.check("public.t")) == ROWS


def test_a_copy_with_fewer_rows_than_the_server_counts_is_made_again(mirror, monkeypatch):
    mirror.sql("CREATE TABLE t AS SELECT generate_series(1, 3) AS id")
    seen = cut_first_copy(monkeypatch, lambda chunk: chunk.partition(b"\n")[2])
    mirror.start("public.t")
    eventually(lambda: not mirror.describe()["stale"])
    assert (len(mirror.check("public.t")), len(seen)) == (3, 2)


def test_the_stream_outlasts_a_write_that_takes_longer_than_the_server_waits(mirror, database, monkeypatch):
    monkeypatch.setattr(following, "_FEEDBACK_S", 0.05)
    mirror.sql(f"ALTER DATABASE {database} SET wal_sender_timeout = '1s'")
    mirror.sql("CREATE TABLE t (id int PRIMARY KEY)")
    mirror.start("public.t")
    apply = Replica.apply
    may_write = False

    async def held_apply(*arguments):
        while not may_write:  # noqa: ASYNC110
            await anyio.sleep(0.01)
        await apply(*arguments)

    monkeypatch.setattr(Replica, "apply", held_apply)
    mirror.sql("INSERT INTO t VALUES (1)")
    (sender, since) = mirror.sql("SELECT pid, now() FROM pg_stat_replication").fetchone()
    answered = "SELECT reply_time > %s + interval '1.5 s' FROM pg_stat_replication WHERE pid = %s"
    eventually(lambda: mirror.sql(answered, [since, sender]).fetchone()[0])
    may_write = True
    assert len(mirror.check("public.t")) == 1
