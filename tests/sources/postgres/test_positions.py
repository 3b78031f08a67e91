"""A mirror whose slot is tampered with, whose state directory is lost, or which two daemons run."""

import shutil

import anyio
import pytest

from rtd.backoff import RetryPolicy
from rtd.sources.postgres import checkpoints, slot
from rtd.sources.postgres.copying import Copier
from tests.sources.postgres.sites import BOTH, TABLES, Site, failing_storage, open_site
from tests.support.daemon import eventually


@pytest.fixture
def site(postgres, tmp_path, monkeypatch):
    with open_site(postgres, tmp_path, monkeypatch) as site:
        yield site


def take_over(site):
    for table in BOTH:
        site.http.post(f"/v1/tables/{table}/takeover").ok()


@pytest.mark.parametrize(
    "tampering",
    [
        ["SELECT pg_drop_replication_slot('{slot}')"],
        ["SELECT pg_replication_slot_advance('{slot}', pg_current_wal_lsn())"],
        [
            "SELECT pg_drop_replication_slot('{slot}')",
            "SELECT pg_create_logical_replication_slot('{slot}', 'pgoutput')",
        ],
        ["DROP PUBLICATION {slot}", "INSERT INTO idle VALUES (2, 'unpublished')"],
    ],
    ids=["dropped", "advanced", "made anew", "publication dropped"],
)
def test_a_slot_that_lacks_changes_leads_to_new_copies(site, tampering):
    copies = site.mirror()
    (name,) = site.slots()
    site.stop()
    site.wait_until_released()
    site.sql("INSERT INTO busy VALUES (2, 'missed')")
    for statement in tampering:
        site.sql(statement.format(slot=name))
    site.start()
    site.check()
    assert site.copied_since(copies) == BOTH
    assert site.slots() == [name]


def test_a_publication_that_is_dropped_under_a_running_mirror_is_made_anew(site):
    site.mirror()
    site.sql(f"DROP PUBLICATION {site.slots()[0]}; INSERT INTO busy VALUES (2, 'unpublished')")
    site.check()


def test_an_idle_mirror_moves_its_slot_and_makes_no_snapshots(site):
    copies = site.mirror()
    files = sorted(site.folder.glob("warehouse/public.db/**/*"))
    offsets = [site.http.get(f"/v1/tables/{table}").ok()["offset"] for table in BOTH]
    for _ in range(2):
        site.fill_log(100_000)
        site.wait_until_confirmed()
    assert sorted(site.folder.glob("warehouse/public.db/**/*")) == files
    assert [site.http.get(f"/v1/tables/{table}").ok()["offset"] for table in BOTH] == offsets
    site.stop()
    site.start()
    site.check()
    assert not site.copied_since(copies)


def test_the_slot_is_confirmed_no_further_than_the_checkpoint(site, monkeypatch):
    site.mirror()
    with failing_storage(monkeypatch, ".rtd/"):
        for number in (2, 3):
            site.sql(f"INSERT INTO busy VALUES ({number}, 'unconfirmed')")
            site.check()
        assert (
            site.confirmed()
            <= min(entry.reach for entry in site.entries().values())
            < site.describe()["position_number"]
        )
    site.wait_until_confirmed()


def test_a_damaged_checkpoint_says_how_to_go_on(site):
    copies = site.mirror()
    site.stop()
    site.checkpoints()[0].write_text("{")
    site.start()
    assert "remove it" in eventually(lambda: site.describe()["last_error"])
    site.checkpoints()[0].unlink()
    site.http.post("/v1/sources/m/restart").ok()
    site.check()
    assert site.copied_since(copies) == BOTH


def test_after_a_clean_stop_an_empty_state_directory_goes_on(site):
    copies = site.mirror()
    slots = site.slots()
    site.sql("INSERT INTO busy VALUES (2, 'logged')")
    site.check()
    site.stop()
    site.sql("INSERT INTO busy VALUES (3, 'meanwhile')")
    site.start(state_dir=site.folder / "empty")
    assert site.mirror() == copies
    assert site.slots() == slots
    site.http.request("DELETE", "/v1/sources/m").ok()
    assert site.slots() == site.sql("TABLE pg_publication") == site.checkpoints() == []


@pytest.mark.parametrize("confirm", ["committed", "logged"])
def test_a_takeover_after_a_crash_copies_only_what_the_slot_has_discarded(site, confirm):
    copies = site.mirror(confirm=confirm)
    site.sql("INSERT INTO busy VALUES (2, 'committed'); UPDATE idle SET note = 'committed'")
    site.check()
    for table in BOTH:
        site.http.post(f"/v1/tables/{table}/commit").ok()
    site.sql("INSERT INTO busy VALUES (3, 'only in the log')")
    site.check()
    end = site.lsn()
    eventually(lambda: site.entries()["public.idle"].reach >= end)
    if confirm == "logged":
        site.wait_until_confirmed()
    site.crash()

    site.start(state_dir=site.folder / "empty")
    assert "rtd takeover" in site.put(confirm=confirm).error(503)
    take_over(site)
    site.mirror(confirm=confirm)
    assert site.copied_since(copies) == ({"public.busy"} if confirm == "logged" else set())
    assert len(site.slots()) == 1


def test_an_old_copy_of_the_state_directory_is_noticed(site):
    copies = site.mirror()
    state = site.folder / "state"
    shutil.copytree(state, site.folder / "old")
    site.sql("INSERT INTO busy VALUES (2, 'only in the log')")
    site.check()
    site.wait_until_confirmed()
    site.crash()
    site.start(state_dir=site.folder / "old")
    site.check()
    assert site.copied_since(copies) == {"public.busy"}


@pytest.mark.parametrize("owns_tables", [True, False])
def test_a_second_daemon_harms_nothing(site, monkeypatch, owns_tables):
    copies = site.mirror()
    if not owns_tables:
        site.stop()
        site.start()
        site.check()
    slots = site.slots()
    restarts = site.describe()["restarts"]
    monkeypatch.setattr(slot, "AWAIT_RELEASE", RetryPolicy(0.01, 0.01, give_up_s=0.05))
    second = Site(site.postgres, site.database, site.folder)
    second.start(state_dir=site.folder / "second")
    try:
        if owns_tables:
            assert "owned by the daemon" in second.put("idle").error(503)
        else:
            second.put("idle").ok()
            assert "another daemon is running this mirror" in eventually(lambda: second.describe()["last_error"])
            assert "another daemon" in second.http.request("DELETE", "/v1/sources/m").error(503)
            second.http.request("DELETE", "/v1/sources/m", force="true").ok()
    finally:
        second.stop()
    site.sql("INSERT INTO busy VALUES (2, 'later')")
    site.check()
    assert (site.copies(), site.slots(), site.describe()["restarts"]) == (copies, slots, restarts)


def test_of_two_daemons_that_start_together_the_later_gives_up_its_slot(site, monkeypatch):
    async def find_none(*_):
        """Each looks for a slot before the other has made one."""

    monkeypatch.setattr(checkpoints, "_find_abandoned_slot", find_none)
    second = Site(site.postgres, site.database, site.folder)
    second.start(state_dir=site.folder / "second")
    try:
        with site.postgres.connect(site.database) as other, other.transaction():
            other.execute("INSERT INTO busy VALUES (2, 'open')")
            second.put("idle").ok()
            eventually(site.checkpoints)
            second.stop()
        site.put("idle").ok()
        site.check()
        assert len(site.checkpoints()) == 2
        second.start(state_dir=site.folder / "second")
        assert "owned by the daemon" in eventually(lambda: second.describe()["last_error"])
    finally:
        second.stop()
    assert len(site.slots()) == len(site.checkpoints()) == 1
    assert len(site.sql("TABLE pg_publication")) == 2
    site.check()


def test_a_table_of_an_earlier_mirror_does_not_lead_to_a_second_slot(site):
    site.mirror("busy")
    site.http.request("DELETE", "/v1/sources/m").ok()
    site.stop()
    site.start(state_dir=site.folder / "empty")
    copies = site.mirror("idle")
    slots = site.slots()
    site.mirror("busy", "idle")
    assert site.copied_since(copies) == {"public.busy"}
    assert site.slots() == slots


def test_the_slot_of_another_database_is_left_alone(site, postgres, database):
    site.mirror()
    slots = site.slots()
    site.stop()
    other = Site(postgres, database, site.folder)
    other.sql(TABLES)
    other.start(state_dir=site.folder / "second")
    try:
        other.put().ok()
        assert "another database" in eventually(lambda: other.describe()["last_error"])
    finally:
        other.stop()
    assert site.slots() == slots


def test_a_mirror_is_added_again_on_a_new_host_although_a_table_and_a_column_are_gone(site):
    site.put(exclude=["busy.note"], types={"idle.id": "BIGINT"}).ok()
    eventually(lambda: site.describe()["state"] == "following")
    copies = site.copies()
    site.stop()
    site.sql("DROP TABLE idle; ALTER TABLE busy DROP note")
    site.start(state_dir=site.folder / "elsewhere")
    site.put(exclude=["busy.note"], types={"idle.id": "BIGINT"}).ok()
    site.check("public.idle")
    assert not site.copied_since(copies)


@pytest.mark.parametrize("has_tables", [False, True])
def test_a_host_that_is_lost_before_the_first_copy_leaves_nothing_behind(site, monkeypatch, has_tables):
    async def hang(*_):
        reached.append(True)
        await anyio.sleep_forever()

    reached = []
    with monkeypatch.context() as patch:
        patch.setattr(Copier, "_copy_rows" if has_tables else "_prepare", hang)
        site.put().ok()
        eventually(lambda: reached)
        slots = site.slots()
        site.stop()
    site.sql("ALTER TABLE busy ALTER note TYPE int USING 1; ALTER TABLE idle ALTER note TYPE int USING 1")
    site.start(state_dir=site.folder / "elsewhere")
    site.mirror()
    assert site.slots() == slots
    assert site.sql("SELECT pubname::text FROM pg_publication ORDER BY 1") == [slots[0], f"{slots[0]}_appends"]
