"""A mirror whose PostgreSQL is restarted, restored, replaced or failed over."""

import shutil

import pytest

from tests.sources.postgres.sites import BOTH, TABLES, failing_storage, open_site
from tests.support.daemon import eventually
from tests.support.postgres import Postgres


@pytest.fixture(scope="module")
def server():
    with Postgres(fsync="off", autovacuum="off") as server:
        yield server


@pytest.fixture
def site(server, tmp_path, monkeypatch):
    with open_site(server, tmp_path, monkeypatch) as site:
        yield site


@pytest.fixture
def doomed(tmp_path, monkeypatch):
    """A site whose server is its own."""
    with Postgres(fsync="off") as server, open_site(server, tmp_path, monkeypatch) as site:
        yield site


@pytest.mark.parametrize("mode", ["fast", "immediate"])
def test_a_restart_of_postgres_copies_nothing_even_right_after_the_copy(site, mode):
    copies = site.mirror()
    site.wait_until_confirmed()
    for number in (2, 3):
        site.postgres.stop(mode)
        site.postgres.start()
        site.sql(f"INSERT INTO busy VALUES ({number}, 'later')")
        site.check()
    assert not site.copied_since(copies)


@pytest.mark.parametrize(
    ("is_log_longer", "is_daemon_up", "new_timeline"),
    [(False, False, False), (True, False, False), (False, True, False), (True, False, True)],
)
def test_a_restore_copies_the_tables_that_changed_after_the_backup(site, is_log_longer, is_daemon_up, new_timeline):
    copies = site.mirror()
    site.wait_until_confirmed()
    backup = site.postgres.back_up()
    site.fill_log(1_000_000)
    site.sql("INSERT INTO busy VALUES (2, 'lost')")
    site.check()
    site.wait_until_confirmed()
    old_end = site.lsn()

    if not is_daemon_up:
        site.stop()
    site.postgres.restore(backup, new_timeline=new_timeline)
    site.sql("INSERT INTO busy VALUES (3, 'new'); INSERT INTO idle VALUES (3, 'new')")
    site.fill_log(2_000_000 * is_log_longer)
    assert (site.lsn() > old_end) == is_log_longer
    if is_daemon_up:
        eventually(lambda: 0 < (site.describe()["position_number"] or 0) < old_end)
    else:
        site.start()
    site.check()
    assert site.copied_since(copies) == {"public.busy"}


def test_a_restore_to_before_a_copy_is_noticed_although_the_table_never_changed_since(site):
    site.mirror("idle")
    site.wait_until_confirmed()
    backup = site.postgres.back_up()
    site.sql("UPDATE idle SET note = 'lost'")
    site.recopy("public.idle")
    site.check()
    site.stop()
    site.postgres.restore(backup)
    site.fill_log(1_000_000)
    site.start()
    site.check()


@pytest.mark.parametrize("is_log_longer", [False, True])
def test_a_slot_that_is_later_than_the_restored_data_is_made_anew(site, is_log_longer):
    copies = site.mirror()
    backup = site.postgres.back_up()
    site.fill_log(1_000_000)
    site.recopy("public.idle")  # This has the slot saved.
    site.check()
    site.wait_until_confirmed()
    site.stop()
    (slot,) = site.slots()
    shutil.copyfile(site.postgres.back_up() / f"pg_replslot/{slot}/state", backup / f"pg_replslot/{slot}/state")
    site.postgres.restore(backup, new_timeline=is_log_longer)
    site.sql("INSERT INTO busy VALUES (2, 'new')")
    site.fill_log(2_000_000 * is_log_longer)
    site.start()
    site.check()
    assert site.copied_since(copies) == BOTH


def test_a_restore_undoes_a_migration_that_is_then_made_otherwise(site):
    site.mirror()
    site.wait_until_confirmed()
    backup = site.postgres.back_up()
    site.sql("ALTER TABLE idle ADD extra int")
    site.check()
    site.stop()
    site.postgres.restore(backup)
    site.sql("ALTER TABLE idle ADD extra int DEFAULT 7")
    site.start()
    site.check()


def test_a_restore_gives_the_transaction_id_of_a_migration_to_a_rewrite(site):
    site.mirror()
    site.wait_until_confirmed()
    backup = site.postgres.back_up()
    (xid,) = site.sql("SELECT pg_current_xact_id()::text::int8 + 50")
    spend = f"DO $$BEGIN WHILE pg_current_xact_id()::text::int8 < {xid} LOOP COMMIT; END LOOP; END$$"
    site.sql(spend)
    site.sql("ALTER TABLE idle ALTER note SET DEFAULT ''; ALTER TABLE idle ALTER note DROP DEFAULT")
    site.check()
    stamp = "SELECT xmin::text FROM pg_attribute WHERE attrelid = 'idle'::regclass AND attname = 'note'"
    lost = site.sql(stamp)
    site.stop()
    site.postgres.restore(backup)
    site.sql(spend)
    site.sql("ALTER TABLE idle ALTER note TYPE text USING upper(note)")
    assert site.sql(stamp) == lost
    site.start()
    site.check()


def test_a_restart_of_postgres_right_after_a_migration_copies_nothing(site):
    copies = site.mirror()
    site.wait_until_confirmed()
    site.sql("ALTER TABLE idle ADD extra int")
    site.check()
    site.postgres.stop("immediate")
    site.postgres.start()
    site.sql("INSERT INTO busy VALUES (2, 'later')")
    site.check()
    assert not site.copied_since(copies)


def test_a_slot_that_fell_too_far_behind_is_made_anew(site):
    copies = site.mirror()
    site.stop()
    site.wait_until_released()
    site.postgres.stop()
    site.postgres.start(max_slot_wal_keep_size=0)
    for number in (2, 3):
        site.sql(f"INSERT INTO busy VALUES ({number}, 'missed'); SELECT pg_switch_wal()")
        site.sql("CHECKPOINT")
    assert site.sql("SELECT wal_status FROM pg_replication_slots") == ["lost"]
    site.postgres.stop()
    site.postgres.start(max_slot_wal_keep_size=-1)
    site.start()
    site.check()
    assert site.copied_since(copies) == BOTH


def test_postgres_shuts_down_while_the_slot_is_kept_back(site, monkeypatch):
    copies = site.mirror()
    site.wait_until_confirmed()
    with failing_storage(monkeypatch, ".rtd/"):
        site.sql("INSERT INTO busy VALUES (2, 'unconfirmed')")
        site.check()
        assert site.confirmed() < site.lsn()
        site.postgres.stop()
    site.postgres.start()
    site.check()
    assert not site.copied_since(copies)


def test_another_cluster_at_the_same_address_is_copied(doomed):
    site = doomed
    copies = site.mirror()
    (slot,) = site.slots()
    site.stop()
    site.postgres.stop()
    with Postgres(fsync="off", port=site.postgres.port) as other:
        with other.connect() as connection:
            connection.execute(f"CREATE DATABASE {site.database}")
            connection.execute(f"ALTER ROLE postgres PASSWORD '{site.postgres.password}'")
        other.password = site.postgres.password
        site.postgres = other
        site.sql(TABLES.replace("first", "other"))
        site.sql(f"SELECT 1 FROM pg_create_logical_replication_slot('{slot}', 'pgoutput')")
        site.start()
        site.check()
    assert site.copied_since(copies) == BOTH


def test_a_standby_is_refused_and_once_promoted_is_copied(doomed):
    site = doomed
    primary = site.postgres
    with primary.standby() as standby:
        assert "give the primary's address" in site.put(url=standby.url(site.database)).error(503)
        site.url = f"{site.url.replace('@', f'@127.0.0.1:{standby.port},')}?target_session_attrs=read-write"
        copies = site.mirror()
        standby.wait_for_replay(primary)
        primary.stop("immediate")
        standby.promote()
        site.postgres = standby
        site.sql("INSERT INTO busy VALUES (2, 'promoted')")
        site.check()
    assert site.copied_since(copies) == BOTH


@pytest.mark.parametrize("loses_a_write", [False, True])
def test_a_synchronized_slot_survives_a_failover(server, request, loses_a_write):
    if server.version < 17:
        pytest.skip("failover slots need PostgreSQL 17; `make test-mirror` runs this")
    site = request.getfixturevalue("doomed")
    primary = site.postgres
    site.sql("SELECT 1 FROM pg_create_physical_replication_slot('standby', true)")
    with primary.standby(primary_slot_name="standby", hot_standby_feedback="on") as standby:
        site.url = f"{site.url.replace('@', f'@127.0.0.1:{standby.port},')}?target_session_attrs=read-write"
        copies = site.mirror()
        site.sql("INSERT INTO busy VALUES (2, 'shared')")
        site.check()

        def synchronize():
            # The standby takes a slot only once that needs no transaction older than the standby's latest.
            site.sql("SELECT pg_log_standby_snapshot(), pg_logical_emit_message(false, 'test', '', flush => true)")
            site.wait_until_confirmed()
            standby.wait_for_replay(primary)
            with standby.connect() as connection:
                connection.execute("SELECT pg_sync_replication_slots()")
                return connection.execute(
                    "SELECT 1 FROM pg_replication_slots WHERE synced AND NOT temporary"
                ).fetchone()

        eventually(synchronize)
        standby.stop()
        if loses_a_write:
            site.sql("INSERT INTO busy VALUES (3, 'lost')")
            site.check()
        site.stop()
        primary.stop("immediate")
        standby.start()
        standby.promote()
        site.postgres = standby
        site.sql("INSERT INTO busy VALUES (4, 'promoted'); INSERT INTO idle VALUES (4, 'promoted')")
        site.start()
        site.check()
    assert site.copied_since(copies) == ({"public.busy"} if loses_a_write else set())


def test_a_mirror_is_never_the_synchronous_standby_that_commits_wait_for(doomed):
    doomed.postgres.stop()
    doomed.postgres.start(synchronous_standby_names="*", synchronous_commit="local")
    doomed.mirror()
    doomed.wait_until_confirmed()
    eventually(lambda: doomed.sql("SELECT sync_state FROM pg_stat_replication") == ["async"])
