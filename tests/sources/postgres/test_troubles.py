"""One table's trouble is its own, and no trouble of the mirror's makes the application's writes fail."""

import json
import os
import re
import signal

import anyio
import psycopg
import pytest

from rtd.engine import Reload
from rtd.errors import UnavailableError
from rtd.sources.postgres import copying, mirror, reporting, table
from rtd.sources.postgres.following import Follower
from rtd.sources.postgres.replica import Replica
from rtd.sources.postgres.source import PostgresSource
from tests.sources.postgres.sites import failing_storage, open_site
from tests.support.daemon import eventually
from tests.support.postgres import mirrored


@pytest.fixture
def site(postgres, tmp_path, monkeypatch):
    with open_site(postgres, tmp_path, monkeypatch) as site:
        yield site


@pytest.mark.parametrize("statement", ["TRUNCATE idle", "ALTER TABLE idle ADD extra int"])
def test_a_table_whose_storage_fails_holds_up_no_other(site, monkeypatch, statement):
    monkeypatch.setattr(table, "_STALL_S_MAX", 0)
    copies = site.mirror()
    with failing_storage(monkeypatch, "public.db/idle"):
        site.sql(f"{statement}; INSERT INTO idle VALUES (2, 'waiting')")
        site.sql("ALTER TABLE busy RENAME note TO remark; INSERT INTO busy VALUES (2, 'going on')")
        assert "the disk is on fire" in site.stale("public.idle")
        eventually(lambda: {"id": 2, "remark": "going on"} in mirrored(site.http, "public.busy").to_pylist())
        assert 'rtd_table_stale{table="public.idle"} 1' in site.http.get("/metrics").body.decode()
    eventually(lambda: not site.describe()["stale"])
    site.check()
    assert (site.copies(), site.describe()["restarts"]) == (copies, 0)


def test_an_unexpected_error_in_one_table_stops_no_other(site, monkeypatch, caplog):
    copies = site.mirror()
    apply = Replica.apply

    async def fail_for_one(self, *arguments):
        if self.table.name == "public.idle":
            raise KeyError("a slip")
        await apply(self, *arguments)

    monkeypatch.setattr(Replica, "apply", fail_for_one)
    site.sql("INSERT INTO idle VALUES (2, 'copied'); INSERT INTO busy VALUES (2, 'applied')")
    site.check()
    assert site.copied_since(copies) == {"public.idle"}
    assert "KeyError: 'a slip'" in caplog.text


@pytest.mark.parametrize("confirm", ["logged", "committed"])
def test_a_large_copy_shows_progress_and_holds_up_no_other_table(site, monkeypatch, confirm):
    site.sql("INSERT INTO idle SELECT n, 'many' FROM generate_series(2, 1000) n; ANALYZE idle")
    monkeypatch.setattr(mirror, "_LARGE_ROWS", 100)
    copies = site.mirror(confirm=confirm)
    may_finish = site.daemon.portal.call(anyio.Event)
    finish = Reload.finish

    async def finish_late(self, positions):
        if "extra" not in self.schema.by_name:
            await may_finish.wait()
        await finish(self, positions)

    monkeypatch.setattr(Reload, "finish", finish_late)
    site.sql("DELETE FROM idle WHERE id = 1000")
    site.check()
    site.recopy("public.idle")
    eventually(lambda: re.search(r"public.idle: 999( of about [\d,]+)? rows", site.describe()["progress"] or ""))
    site.sql("DELETE FROM idle WHERE id > 500; ALTER TABLE busy ADD extra int DEFAULT 7")
    eventually(lambda: site.copied_since(copies) == {"public.busy"} and "public.busy" not in site.describe()["stale"])
    site.sql("INSERT INTO busy VALUES (2, 'meanwhile')")
    eventually(lambda: mirrored(site.http, "public.busy")["extra"].to_pylist() == [7, 7])
    site.http.post("/v1/tables/public.busy/commit").ok()
    site.wait_until_confirmed()
    assert mirrored(site.http, "public.idle").num_rows == 999
    assert "being copied" in site.describe()["stale"]["public.idle"]

    site.daemon.portal.call(may_finish.set)
    site.check()
    copies = site.copies()
    site.stop()
    site.start()
    site.check()
    assert not site.copied_since(copies)


def test_a_copy_that_cannot_catch_up_is_not_repeated_without_a_pause(site, monkeypatch):
    site.mirror()
    times = []

    async def fall_behind(self, tables, snapshot):
        times.append(anyio.current_time())
        for each in tables:
            each.replica.reach = each.replica._trusted = 1
        raise UnavailableError("no catching up")

    with monkeypatch.context() as patches:
        patches.setattr(copying.Copier, "_catch_up", fall_behind)
        site.recopy("public.idle")
        eventually(lambda: len(times) >= 4)
    assert times[3] - times[2] >= 2 * table._RETRIES.first_delay_s
    site.check()


def test_a_copy_waits_for_memory_and_does_not_start_over(site):
    site.stop()
    site.start(write_wait="500ms")  # This is also how long the new table may take to open.
    budget = site.daemon.engine.budget
    # The table is small, so it would overdraw a share that is merely full.
    buffers = site.daemon.portal.call(budget.buffers.take, budget.buffers_ceiling)
    stagings = site.daemon.portal.call(budget.stagings.take, budget.stagings.limit)
    site.put("idle").ok()
    eventually(lambda: budget.stagings.stalls or budget.buffers.stalls > 1)
    site.daemon.portal.call(buffers.release)
    eventually(lambda: budget.stagings.stalls)
    site.daemon.portal.call(stagings.release)
    site.check()
    assert site.describe()["restarts"] == 0
    jobs = site.http.get("/v1/tables/public.idle/jobs").ok()["jobs"]
    assert [job["kind"] for job in jobs] == ["copy"]


def test_a_table_does_not_join_a_stream_that_was_started_before_it_stepped_aside(site, monkeypatch):
    site.mirror()
    run = Follower.run
    join = table.MirroredTable.join
    phases = []

    async def step_aside_first(self, connection):
        for each in self._tables:
            if each.name == "public.busy" and not phases:
                await each.step_aside()
        await run(self, connection)

    def join_and_note(self, *arguments):
        join(self, *arguments)
        if self.name == "public.busy":
            phases.append(self.phase)
            self.rejoin()

    monkeypatch.setattr(Follower, "run", step_aside_first)
    monkeypatch.setattr(table.MirroredTable, "join", join_and_note)
    site.http.post("/v1/sources/m/restart").ok()
    site.sql("INSERT INTO busy VALUES (2, 'later')")
    site.check()
    assert phases[0] is table.Phase.ASIDE


def test_a_table_that_is_dropped_in_rtd_is_copied_again(site):
    copies = site.mirror()
    site.http.request("DELETE", "/v1/tables/public.idle").ok()
    eventually(lambda: site.copied_since(copies))
    site.check()
    assert site.copied_since(copies) == {"public.idle"}


def test_rows_that_were_written_while_the_mirror_was_removed_stay_until_a_copy_is_asked_for(site):
    site.mirror()
    site.http.request("DELETE", "/v1/sources/m").ok()
    site.http.post("/v1/tables/public.idle/rows", json=[{"id": 9, "note": "mine"}]).ok()
    site.put().ok()
    assert "`rtd mirror --recopy public.idle`" in site.stale("public.idle")
    site.check("public.idle")
    assert mirrored(site.http, "public.idle").num_rows == 2
    site.recopy("public.idle")
    site.check()


def test_another_engines_commit_makes_a_table_stale(site):
    site.mirror()
    site.stop()
    folder = site.folder / "warehouse/public.db/idle/snapshot"
    latest = max((json.loads(path.read_bytes()) for path in folder.glob("snapshot-*")), key=lambda found: found["id"])
    theirs = latest | {"id": latest["id"] + 1, "commitUser": "spark", "commitKind": "APPEND", "properties": None}
    (folder / f"snapshot-{theirs['id']}").write_text(json.dumps(theirs))
    site.start()
    assert "something other than the mirror" in site.stale("public.idle")
    site.check("public.idle")
    site.wait_until_confirmed()
    site.recopy("public.idle")
    site.check()


def test_a_lost_connection_does_not_fail_a_tables_copies_for_good(site):
    site.mirror()
    sessions = "FROM pg_stat_activity WHERE datname = current_database() AND backend_type = 'client backend'"
    unlocked = "pid NOT IN (SELECT pid FROM pg_locks WHERE locktype = 'advisory') AND application_name = 'rtd'"
    assert site.sql(f"SELECT pg_terminate_backend(pid) {sessions} AND {unlocked}") == [True]
    site.recopy("public.idle")
    eventually(lambda: site.describe()["restarts"])
    site.check()


@pytest.mark.parametrize("trouble", ["storage", "stopped"])
def test_the_publications_are_watched_while_the_mirror_cannot_run(site, monkeypatch, trouble):
    def can_update():
        try:
            return site.sql("UPDATE idle SET note = 'updated' RETURNING 1")
        except psycopg.errors.ObjectNotInPrerequisiteState:
            return False

    async def stop_for_good(self):
        raise KeyError("a slip")

    copies = site.mirror()
    with failing_storage(monkeypatch, ".rtd/" if trouble == "storage" else "nothing"), monkeypatch.context() as patches:
        if trouble == "stopped":
            patches.setattr(PostgresSource, "run", stop_for_good)
        site.http.post("/v1/sources/m/restart").ok()
        site.sql("ALTER TABLE idle DROP CONSTRAINT idle_pkey")
        eventually(can_update, 15)
        assert site.describe()["state"] != "following"
    site.http.post("/v1/sources/m/restart").ok()
    eventually(lambda: site.describe()["state"] == "following" and not site.describe()["stale"])
    site.check()
    assert site.copied_since(copies) == {"public.idle"}


def test_a_slot_that_waits_to_be_made_is_given_up_with_the_daemon(site, caplog):
    with site.postgres.connect(site.database) as other, other.transaction():
        other.execute("INSERT INTO busy VALUES (2, 'open')")
        site.put().ok()
        eventually(site.slots)
        site.stop()
        eventually(lambda: not site.slots())
    assert not [record for record in caplog.records if record.name.startswith("psycopg")]


@pytest.mark.parametrize(
    "process",
    [
        "SELECT active_pid FROM pg_replication_slots WHERE database = current_database() AND NOT temporary",
        "SELECT pid FROM pg_locks JOIN pg_database d ON d.oid = database "
        "WHERE locktype = 'advisory' AND datname = current_database()",
    ],
    ids=["stream", "watch"],
)
def test_a_server_process_that_hangs_makes_the_tables_stale(site, monkeypatch, process):
    monkeypatch.setattr(reporting, "_SILENCE_S_MAX", 3.0)
    site.mirror()
    site.wait_until_confirmed()
    (pid,) = eventually(lambda: [pid for pid in site.sql(process) if pid])
    os.kill(pid, signal.SIGSTOP)
    try:
        site.sql("INSERT INTO busy VALUES (2, 'unseen')")
        eventually(lambda: "has not caught up" in site.describe()["stale"].get("public.busy", ""))
    finally:
        os.kill(pid, signal.SIGCONT)
    eventually(lambda: not site.describe()["stale"])
    site.check()
