"""Plans and leases, through the routes and through the code that an executor runs. None of this needs Spark."""

import asyncio
import time

import pyarrow as pa
import pytest

import rtd
from rtd.server import leases
from rtd.spark import reading
from rtd.spark.daemon import TableAddress
from rtd.spark.reading import RemotePlan, ScanRequest
from tests.spark.samples import in_three_places, new_table, ordered, orders
from tests.support.daemon import eventually, running_server


def plan_for(server, table, **asked):
    return RemotePlan.of(ScanRequest(TableAddress(server.url, table.name), **asked))


def read(plan, run=0):
    batches = [batch for task in range(plan.tasks) for batch in plan.read(run, task)]
    return ordered(pa.Table.from_batches(batches)) if batches else []


def lease_of(plan, run=0):
    return f"/v1/plans/{plan.id}/leases/{run}"


@pytest.fixture
def alone(tmp_path):
    """A daemon with no other test's leases or rows."""
    with running_server(tmp_path, memory="16MiB") as server, rtd.blocking(rtd.connect(server.url, retry_s=0)) as db:
        yield server, db


@pytest.mark.parametrize(
    "options",
    [{}, {"deletion-vectors.enabled": True}, {"sequence.field": "amount"}],
    ids=["merge on read", "deletion vectors", "sequence field"],
)
def test_the_tasks_together_give_the_rows_of_a_scan(server, db, options):
    table = in_three_places(db, **options)
    for asked in ({}, {"where": "amount < 1500 AND id > 40", "columns": ["note"]}, {"committed": True}):
        assert read(plan_for(server, table, **asked)) == ordered(table.read(**asked)) != []


def test_an_append_table_is_read_in_its_latest_schema(server, db):
    table = new_table(db)
    assert read(plan_for(server, table)) == []
    table.write(orders(range(5), 0))
    stale = plan_for(server, table)
    table.alter([{"rename": {"from": "note", "to": "remark"}}, {"add": {"name": "n", "type": "INT"}}])
    table.write([{"id": 5, "n": 1}])
    assert read(plan_for(server, table)) == ordered(table.read())
    with pytest.raises(rtd.ConflictError, match="altered"):
        read(stale)


def test_a_run_keeps_its_moment_and_the_next_has_a_new_one(server, db):
    table = in_three_places(db, **{"snapshot.num-retained.min": 1, "snapshot.num-retained.max": 1})
    plan, before = plan_for(server, table), ordered(table.read())
    pinned = server.http.put(lease_of(plan)).ok()["snapshot_id"]
    table.write([{"id": 1, "region": "a partition that the plan never saw"}])
    for turn in range(12):
        table.write(orders([turn], 5000))
        table.compact()
    eventually(lambda: table.snapshots()[0]["id"] == pinned)  # Expiry has come as far as it may.
    assert read(plan) == before
    assert read(plan, run=1) == ordered(table.read()) != before


def test_an_unused_lease_frees_its_memory_and_snapshot_and_is_never_granted_again(alone):
    server, db = alone
    table = in_three_places(db, **{"realtime.read-view-ttl": "2 s"})
    lake = server.portal.call(server.engine.table, table.name)._versions
    plan = plan_for(server, table)
    assert lake.oldest_pin is None
    server.http.put(lease_of(plan)).ok()
    assert lake.oldest_pin
    table.commit()
    eventually(lambda: server.engine.budget.buffers.used == 0 and lake.oldest_pin is None)
    with pytest.raises(rtd.NotFoundError, match="lost its lease"):
        read(plan)
    server.http.put(lease_of(plan, run=1)).ok()


def test_a_slow_task_renews_its_lease_and_fails_if_that_is_lost(server, db, monkeypatch):
    table = new_table(db)
    table.write(orders(range(5), 0), ack="committed")
    table.write(orders(range(5, 10), 0))
    plan, renewals = plan_for(server, table), []
    monkeypatch.setattr(reading, "_RENEWAL_INTERVAL_S", 0.05)
    keep_renewing, ended = reading._keep_renewing, []

    async def renew_and_tell(*arguments):
        asyncio.current_task().add_done_callback(ended.append)
        await keep_renewing(*arguments)

    monkeypatch.setattr(reading, "_keep_renewing", renew_and_tell)
    batches = plan.read(0, 0)
    next(batches)
    hold = leases.Leases.hold
    monkeypatch.setattr(leases.Leases, "hold", lambda *call: renewals.append(call) or hold(*call))
    eventually(lambda: len(renewals) > 2)
    assert server.http.request("DELETE", lease_of(plan)).ok() == {"released": True}
    eventually(lambda: ended)
    with pytest.raises(rtd.NotFoundError, match="lost its lease"):
        list(batches)


def test_leases_are_bounded_and_idle_ones_make_room(alone, monkeypatch):
    server, db = alone
    plan = plan_for(server, new_table(db))
    monkeypatch.setattr(leases, "GRACE_S", 600)
    for run in range(leases.LEASES_MAX):
        server.http.put(lease_of(plan, run)).ok()
    assert "leases are in use" in server.http.put(lease_of(plan, 99)).error(429)
    server.http.put(lease_of(plan, 0)).ok()
    monkeypatch.setattr(leases, "GRACE_S", 0)
    time.sleep(0.01)
    assert [server.http.put(lease_of(plan, run)).status for run in (99, 0, 1, 2)] == [200, 200, 404, 200]


def test_an_idle_lease_gives_way_to_writers(alone, monkeypatch):
    server, db = alone
    table = new_table(db)
    megabyte = pa.table({"note": ["x" * 1000] * 1000})
    for _ in range(2):
        table.write(megabyte)
    plan, harmless = plan_for(server, table), plan_for(server, table, committed=True)
    monkeypatch.setattr(leases, "GRACE_S", 600)
    server.http.put(lease_of(plan)).ok()
    table.commit()
    server.http.put(lease_of(harmless)).ok()
    table.write([{"id": 1}])
    assert "holding committed rows" in server.http.put(lease_of(plan, 1)).error(429)
    monkeypatch.setattr(leases, "GRACE_S", 0)
    buffers = server.engine.budget.buffers
    waiting = server.portal.start_task_soon(buffers.reserve, buffers.limit - 100_000)
    server.portal.call(waiting.result().release)
    assert "lost its lease" in server.http.put(lease_of(plan)).error(404)
    server.http.put(lease_of(harmless)).ok()


def test_old_plans_are_forgotten(server, db, monkeypatch):
    table = new_table(db)
    monkeypatch.setattr(leases, "_PLANS_BYTES_MAX", 5000)
    plans = [plan_for(server, table) for _ in range(3)]
    assert [server.http.put(lease_of(plan)).status for plan in plans] == [404, 200, 200]


def test_a_replaced_table_is_never_read_in_place_of_the_leased_one(server, db):
    table = new_table(db)
    table.write(orders([1], 0), ack="committed")
    plan = plan_for(server, table)
    server.http.put(lease_of(plan)).ok()
    db.drop_table(table.name)
    db.create_table(table.name, orders([2], 0).schema).write(orders([2], 0), ack="committed")
    with pytest.raises(rtd.NotFoundError, match="dropped"):
        read(plan)
    with pytest.raises(rtd.ConflictError, match="replaced"):
        read(plan, run=1)


def test_a_lease_on_s3_names_the_place_and_no_secret(s3, tmp_path, monkeypatch):
    for name, value in s3.env.items():
        monkeypatch.setenv(name, value)
    with running_server(tmp_path, warehouse=s3.url) as server, rtd.blocking(rtd.connect(server.url)) as db:
        table = new_table(db, primary_key=["id"], options={"bucket": 1})
        table.write(orders(range(9), 0), ack="committed")
        table.write(orders(range(5, 12), 100))
        plan = plan_for(server, table)
        reply = server.http.put(lease_of(plan), task=0)
        assert reply.ok()["location"] == f"{s3.url}/default.db/{table.name}"
        assert b"testing" not in reply.body
        assert read(plan) == ordered(table.read())


def test_wrong_requests_are_named(server, db):
    table, http = new_table(db), server.http
    plans, lease = f"/v1/tables/{table.name}/plans", lease_of(plan_for(server, table))
    assert "nothing" in http.post(plans, json={"where": "nothing = 1"}).error(400)
    assert "no parameter 'limit'" in http.post(plans, json={"limit": 1}).error(400)
    assert "whole number" in http.put(f"{lease}x").error(400)
    assert "at most" in http.put(f"{lease}4294967296").error(400)
    assert "no such plan" in http.put("/v1/plans/x/leases/0").error(404)
    assert "lease" in http.get(f"{lease}/memory", partition="", bucket=0).error(404)
    http.put(lease).ok()
    assert "partition" in http.get(f"{lease}/memory", partition="zz", bucket=0).error(400)
    assert "no memory" in http.get(f"{lease}/memory", partition="00", bucket=0).error(400)
