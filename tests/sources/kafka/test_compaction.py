"""Deletes that compaction removes before they are read.

The mock cluster neither compacts, nor tells a topic's settings, nor searches by time, so `Brokers` stands in for those.
"""

from concurrent.futures import Future
from contextlib import asynccontextmanager
from types import SimpleNamespace

import anyio
import pyarrow as pa
import pytest
from confluent_kafka import Consumer

from rtd.engine import EngineSettings, open_engine
from rtd.runtime import Runtime
from rtd.sources.kafka import admin, consumer, source
from rtd.sources.kafka.positions import Mark, TopicPosition
from tests.sources.kafka.following import following, rows_of, run_until, until
from tests.support.tables import create

HOUR_MS = 3_600_000
COLUMNS = {"id": "INT"}


class Brokers(Runtime):
    """Also the clock of the daemon. The topic's deletes are kept for ten hours."""

    def __init__(self, cluster, folder, monkeypatch):
        self.settings = {"cleanup.policy": "compact,delete", "delete.retention.ms": str(10 * HOUR_MS)}
        self.removed, self.markers = set(), set()
        self.served = None
        """If set, the offset before which the consumer has to stop for now."""
        self._cluster, self._folder, self._ahead_ms, self.held = cluster, folder, 0, []
        poll = consumer.Consumer.poll
        monkeypatch.setattr(consumer.Consumer, "poll", lambda reader: self._compacted(poll(reader)))
        self._search, self._describe = admin.Admin.first_after, admin.AdminClient.describe_configs
        monkeypatch.setattr(admin.Admin, "first_after", lambda *arguments: self._first_after(*arguments))
        monkeypatch.setattr(admin.AdminClient, "describe_configs", lambda *all, **more: self._configs(*all, **more))
        # The mock writes the markers of transactions without a checksum.
        monkeypatch.setattr(consumer, "Driver", lambda properties: Consumer(properties | {"check.crcs": False}))
        monkeypatch.setattr(source, "DISCOVERY_INTERVAL_S", 0.01)
        cluster.create("in")

    def now_ms(self):
        return super().now_ms() + self._ahead_ms

    def wait(self, hours):
        self._ahead_ms += hours * HOUR_MS

    def delete_and_compact(self):
        """At offsets 2 and 3, delete row 1 and add row 3. Then remove all trace of row 1."""
        self.removed = {0, 2}
        self._cluster.send("in", ({"id": 1}, None), {"id": 3})

    @asynccontextmanager
    async def daemon(self):
        settings = EngineSettings(str(self._folder / "lake"), self._folder / "state", commit_interval_s=3600)
        async with open_engine(settings, runtime=self) as engine:
            await engine.recovered()
            yield engine

    async def begin(self, engine, key=("id",)):
        self._cluster.send("in", {"id": 1}, {"id": 2})
        table = await create(engine, COLUMNS, key)
        await run_until(engine, self._cluster, "in[0:2]")
        return table

    async def stale_at(self, engine, offset, **settings):
        async with following(engine, self._cluster, **settings) as status:
            return (await until(status, position=f"in[0:{offset}]")).stale

    def _compacted(self, fetched):
        if "in" in fetched or self.held:
            batch = fetched["in"]
            records = [record for record in self.held + batch.records if record.offset not in self.removed]
            batch.records = [record for record in records if self.served is None or record.offset < self.served]
            self.held = records[len(batch.records) :]
            batch.lasts = {record.partition: record for record in batch.records}
            if self.held:
                batch.ends.clear()
        return fetched

    def _first_after(self, asker, topic, partition, time_ms):
        """Each marker is found in its turn. After them the mock is asked, which never finds anything."""
        return (self.markers.pop(), time_ms + 1) if self.markers else self._search(asker, topic, partition, time_ms)

    def _configs(self, driver, resources, **more):
        if self.settings is None:
            return self._describe(driver, resources, **more)
        answer = Future()
        answer.set_result({name: SimpleNamespace(value=value) for name, value in self.settings.items()})
        return dict.fromkeys(resources, answer)


@pytest.fixture
def brokers(cluster, tmp_path, monkeypatch):
    return Brokers(cluster, tmp_path, monkeypatch)


async def test_a_missed_delete_is_reported_through_restarts_until_it_is_accepted(cluster, brokers):
    async with brokers.daemon() as engine:
        await brokers.begin(engine)
        brokers.delete_and_compact()
        brokers.wait(11)
        stale = await brokers.stale_at(engine, 4)
        assert await rows_of(engine) == [(1,), (2,), (3,)]
    assert stale == {
        "default.t": "topic in may have lost deletes to compaction: partition 0 lacks offsets 2 to 2, and rtd was "
        "behind for longer than delete.retention.ms (36000000). To read the topic again, drop the table and restart "
        "the source; to keep the table as it is, set epoch = 1"
    }
    async with brokers.daemon() as engine:
        cluster.send("in", {"id": 4})
        cluster.set_up(False)
        async with following(engine, cluster) as status:
            await until(status, stale=stale)
            cluster.set_up(True)
            assert (await until(status, position="in[0:5]")).stale == stale
        assert await brokers.stale_at(engine, 5, epoch=1) == {}
        assert await brokers.stale_at(engine, 5, epoch=1) == {}
        assert len(await rows_of(engine)) == 4


async def test_reading_the_topic_again_mends_the_table_however_old_its_gaps(brokers):
    async with brokers.daemon() as engine:
        await brokers.begin(engine)
        brokers.delete_and_compact()
        brokers.wait(11)
        assert await brokers.stale_at(engine, 4)
        await engine.drop_table("t")
        await create(engine, COLUMNS, ["id"])
        assert await brokers.stale_at(engine, 4) == {}
        assert await rows_of(engine) == [(2,), (3,)]


@pytest.mark.parametrize("case", ["short absence", "no gap", "not compacted", "no key"])
async def test_no_doubt_arises_unless_a_delete_can_have_been_missed(brokers, cluster, case):
    async with brokers.daemon() as engine:
        await brokers.begin(engine, () if case == "no key" else ["id"])
        brokers.removed = set() if case == "no gap" else {2}
        cluster.send("in", {"id": 3}, {"id": 3})
        brokers.wait(9 if case == "short absence" else 11)
        if case == "not compacted":
            brokers.settings["cleanup.policy"] = "delete"
        assert await brokers.stale_at(engine, 4) == {}


@pytest.mark.parametrize("is_kept", [True, False])
async def test_the_marker_of_a_transaction_is_no_gap_while_the_brokers_have_it(brokers, cluster, is_kept):
    async with brokers.daemon() as engine:
        await brokers.begin(engine)
        cluster.send_transaction("in", {"id": 3})
        brokers.markers = {3} if is_kept else set()
        brokers.wait(11)
        assert bool(await brokers.stale_at(engine, 4)) != is_kept


async def noted(engine, brokers):
    """Wait until the source has recorded the present time."""
    now_ms = brokers.now_ms()
    with anyio.fail_after(30):
        while True:
            note = await engine.notes.read("kafka/k.json")
            if note and int(note.partition(b'"in":[')[2].partition(b",")[0]) > now_ms - HOUR_MS // 2:
                return
            await anyio.sleep(0.01)


@pytest.mark.parametrize("is_note_lost", [False, True])
async def test_an_idle_topic_stays_current_without_a_write_to_its_table(brokers, cluster, is_note_lost):
    async with brokers.daemon() as engine:
        table = await brokers.begin(engine)
        async with following(engine, cluster) as status:
            await until(status, position="in[0:2]")
            before = await table.commit(), await table.position("k/in")
            brokers.wait(100)
            await noted(engine, brokers)
            assert (await table.commit(), await table.position("k/in")) == before
        if is_note_lost:
            await engine.notes.write("kafka/k.json", b"{")
    async with brokers.daemon() as engine:
        cluster.send_transaction("in", {"id": 9}, is_aborted=True)
        cluster.send("in", {"id": 3})
        brokers.wait(1)
        assert bool(await brokers.stale_at(engine, 5)) == is_note_lost


@pytest.mark.parametrize("hours", [9, 11])
async def test_a_first_read_is_in_doubt_if_it_takes_too_long(brokers, cluster, hours):
    cluster.send("in", {"id": 1}, {"id": 2}, ({"id": 1}, None), {"id": 3})
    brokers.served = 2
    async with brokers.daemon() as engine:
        await create(engine, COLUMNS, ["id"])
        async with following(engine, cluster) as status:
            await until(status, position="in[0:2]")
            brokers.removed = {2}
            brokers.wait(hours)
            brokers.served = None
            assert bool((await until(status, position="in[0:4]")).stale) == (hours > 10)


async def test_a_gap_that_is_younger_than_the_backlog_is_judged_by_its_own_age(brokers, cluster):
    async with brokers.daemon() as engine:
        await brokers.begin(engine)
        cluster.send("in", {"id": 3})
        brokers.wait(11)
        brokers.served = 2
        async with following(engine, cluster) as status:
            await until(status, state="following")
            brokers.removed = {3}
            cluster.send("in", {"id": 4}, {"id": 4})
            with anyio.fail_after(30):
                while len(brokers.held) < 2:  # noqa: ASYNC110
                    await anyio.sleep(0.01)
            brokers.served = None
            assert (await until(status, position="in[0:5]")).stale == {}


@pytest.mark.parametrize("hours", [23, 25])
async def test_kafkas_default_is_assumed_where_the_settings_cannot_be_read(brokers, cluster, hours):
    brokers.settings = None
    async with brokers.daemon() as engine:
        await brokers.begin(engine)
        brokers.delete_and_compact()
        brokers.wait(hours)
        async with following(engine, cluster) as status:
            assert bool((await until(status, position="in[0:4]")).stale) == (hours > 24)
            [warning] = status.warnings
            assert warning.endswith("delete.retention.ms=86400000; allow DescribeConfigs on the topic")


async def test_a_position_of_the_first_release_is_trusted_once(brokers, cluster):
    async with brokers.daemon() as engine:
        table = await brokers.begin(engine)
        mark = TopicPosition.parse(await table.position("k/in")).marks[0]
        assert mark == Mark(2, 1, mark.checksum)
        released = f'{{"version":1,"epoch":0,"partitions":{{"0":[2,1,{mark.checksum}]}}}}'
        await table.write(pa.RecordBatch.from_pylist([], table.schema.arrow), position=("k/in", released))
        await engine.notes.delete("kafka/k.json")
        brokers.delete_and_compact()
        assert await brokers.stale_at(engine, 4) == {}
        brokers.removed.add(4)
        cluster.send("in", {"id": 5}, {"id": 6})
        brokers.wait(11)
        assert await brokers.stale_at(engine, 6)
