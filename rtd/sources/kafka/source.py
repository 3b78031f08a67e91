"""The source: one consumer for all of its topics."""

import logging
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import AsyncExitStack, asynccontextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar

import anyio
from anyio.to_thread import run_sync

from rtd.engine import Engine
from rtd.errors import UnavailableError
from rtd.sources.kafka.admin import Admin
from rtd.sources.kafka.compaction import IdleNote, Sample
from rtd.sources.kafka.consumer import Consumer, Fetched
from rtd.sources.kafka.dead_letters import DEAD_LETTERS
from rtd.sources.kafka.positions import TopicPosition
from rtd.sources.kafka.registry import SchemaRegistry
from rtd.sources.kafka.settings import KafkaSettings
from rtd.sources.kafka.writing import TopicWriter
from rtd.sources.source import Source, SourceState
from rtd.units import KIB, MIB

log = logging.getLogger(__name__)

DISCOVERY_INTERVAL_S = 5.0
# Three batches are in memory: the driver's queue, its fetch in flight, and the batch being written.
_BATCHES_HELD = 3
# A topic's end is sampled twenty times in its `delete.retention.ms`, within these bounds.
_SAMPLES_PER_RETENTION = 20
_SAMPLE_INTERVAL_MS_MIN = 30_000
_SAMPLE_INTERVAL_MS_MAX = 600_000

_Client = TypeVar("_Client", Consumer, Admin, SchemaRegistry)


class _Clients(NamedTuple):
    consumer: Consumer
    admin: Admin
    registry: SchemaRegistry | None


class _Report(NamedTuple):
    stale: str = ""
    warning: str = ""


class KafkaSource(Source[KafkaSettings]):
    """One task runs it, and makes one call of a client at a time."""

    settings_type = KafkaSettings

    def __init__(self, name: str, settings: KafkaSettings, engine: Engine) -> None:
        super().__init__(name, settings, engine)
        self._note = IdleNote(engine, name)
        self._reports: dict[str, _Report] = {}
        """What is said of each topic's table."""
        self._setting_warnings: list[str] = []

    @property
    def tables(self) -> list[str]:
        return sorted({*self.settings.topics.values(), *filter(None, [self.settings.dead_letter])})

    @property
    def upstream(self) -> str:
        return f"kafka://{self.settings.servers}"

    async def check(self, present: Source[Any] | None) -> None:
        async with self._connected() as clients:
            for topic in self.settings.topics:
                await run_sync(clients.consumer.partitions, topic)

    async def release(self) -> None:
        await self._note.delete()

    async def run(self) -> None:
        if self.settings.dead_letter:
            await self.engine.create_table(self.settings.dead_letter, DEAD_LETTERS)
        while True:
            writers = {
                topic: TopicWriter(self.engine, self.name, self.settings, topic) for topic in self.settings.topics
            }
            for topic, writer in writers.items():
                self._report(topic, writer, await writer.load())
            async with self._connected() as clients:
                for topic, writer in writers.items():
                    await writer.resume(clients.consumer, clients.admin, self._note)
                    self._report(topic, writer, writer.position)
                await self._follow(clients, writers)

    @asynccontextmanager
    async def _connected(self) -> AsyncIterator[_Clients]:
        budget = self.engine.budget
        settings = self.settings
        batch_bytes = max(64 * KIB, min(4 * MIB, budget.request_bytes_max // 32))
        async with AsyncExitStack() as stack:
            stack.enter_context(await budget.requests.reserve(_BATCHES_HELD * batch_bytes))
            consumer = await stack.enter_async_context(_opened(partial(Consumer, self.name, settings, batch_bytes)))
            admin = await stack.enter_async_context(_opened(partial(Admin, self.name, settings)))
            registry = None
            if settings.registry:
                registry = await stack.enter_async_context(_opened(partial(SchemaRegistry, settings)))
            yield _Clients(consumer, admin, registry)

    async def _follow(self, clients: _Clients, writers: Mapping[str, TopicWriter]) -> None:
        """Returns once a topic has other partitions than those being read, or has been made anew."""
        consumer = clients.consumer
        now_ms = self.engine.runtime.now_ms
        await run_sync(consumer.assign, _offsets(writers))
        sampled_ms = await self._sample(clients.admin, writers)
        missing = [topic for topic, writer in writers.items() if not writer.position.marks]
        self.status.state = SourceState.FOLLOWING
        self.status.progress = f"waiting for topic {', '.join(missing)}" if missing else None
        while True:
            deadline = anyio.current_time() + DISCOVERY_INTERVAL_S
            while anyio.current_time() < deadline:
                fetched = await run_sync(consumer.poll)
                for topic, batch in fetched.items():
                    try:
                        self.status.rows += await writers[topic].write(batch, clients.registry)
                    finally:
                        self._report(topic, writers[topic], writers[topic].position)
                        self._report_position(_offsets(writers))
                self.status.backlog = consumer.backlog(_offsets(writers))
                self._report_lag(fetched)
            for topic, writer in writers.items():
                if writer.letters:
                    await writer.letters.refresh()
                    self._report(topic, writer, writer.position)
            if await _has_changed(clients, writers):
                return
            if not 0 <= now_ms() - sampled_ms < _sample_interval_ms(writers):
                sampled_ms = await self._sample(clients.admin, writers)

    async def _sample(self, admin: Admin, writers: Mapping[str, TopicWriter]) -> int:
        """Learn which topics are compacted and where those end, and return the time of asking."""
        time_ms = self.engine.runtime.now_ms()
        admin.ask_again()
        await self._learn_retentions(admin, writers)
        watched = {topic: writer for topic, writer in writers.items() if writer.watch.retention_ms is not None}
        ends = await run_sync(admin.ends, {topic: list(writer.position.marks) for topic, writer in watched.items()})
        for topic, writer in writers.items():
            writer.add_sample(Sample(time_ms, ends.get(topic, {})))
        if watched:
            await self._note.write({topic: writer.position for topic, writer in watched.items()})
        return time_ms

    async def _learn_retentions(self, admin: Admin, writers: Mapping[str, TopicWriter]) -> None:
        """A topic whose settings cannot be read keeps the retention that it had, which at first is Kafka's default."""
        topics = [topic for topic, writer in writers.items() if writer.takes_deletes and writer.position.marks]
        retentions = await run_sync(admin.delete_retentions, topics) if topics else {}
        warnings = []
        for topic, writer in writers.items():
            retention = retentions.get(topic)
            if not isinstance(retention, UnavailableError):
                writer.watch.retention_ms = retention
            elif (assumed_ms := writer.watch.retention_ms) is not None:
                warnings.append(
                    f"the settings of topic {topic} cannot be read ({retention}), so rtd assumes that it may be "
                    f"compacted with delete.retention.ms={assumed_ms}; allow DescribeConfigs on the topic"
                )
        self._setting_warnings = warnings
        self._show_reports()

    def _report(self, topic: str, writer: TopicWriter, position: TopicPosition | None) -> None:
        """Say in the status and the log why the topic's table may differ from it."""
        table = self.settings.topics[topic]
        causes = [writer.letters.report] if writer.letters else []
        warning = ""
        if position and position.doubt:
            causes.append(
                f"{position.doubt}. To read the topic again, drop the table and restart the source; "
                f"to keep the table as it is, set epoch = {position.epoch + 1}"
            )
        if position and position.caveat:
            warning = (
                f"{table} may have rows that its source lacks: {position.caveat}. "
                f"To dismiss this, set epoch = {position.epoch + 1}"
            )
        report = _Report("; also, ".join(filter(None, causes)), warning)
        earlier = self._reports.get(topic, _Report())
        if report.stale not in ("", earlier.stale):
            log.warning("source %s: table %s is stale: %s", self.name, table, report.stale)
        if report.warning not in ("", earlier.warning):
            log.warning("source %s: %s", self.name, report.warning)
        if report != earlier:
            self._reports[topic] = report
            self._show_reports()

    def _show_reports(self) -> None:
        causes: dict[str, list[str]] = {}
        for topic, report in self._reports.items():
            if report.stale:
                causes.setdefault(self.settings.topics[topic], []).append(report.stale)
        self.status.stale = {table: "; also, ".join(texts) for table, texts in causes.items()}
        warnings = [report.warning for report in self._reports.values() if report.warning]
        self.status.warnings = self._setting_warnings + warnings

    def _report_position(self, offsets: Mapping[str, Mapping[int, int]]) -> None:
        """The position reads like `orders[0:12 1:7] customers[0:3]`."""
        self.status.position = " ".join(
            f"{topic}[{' '.join(f'{number}:{offset}' for number, offset in partitions.items())}]"
            for topic, partitions in offsets.items()
        )
        self.status.position_number = sum(sum(partitions.values()) for partitions in offsets.values())

    def _report_lag(self, fetched: Mapping[str, Fetched]) -> None:
        lasts = [batch.records[-1] for batch in fetched.values() if batch.records]
        if times := [record.time_ms for record in lasts if record.time_ms >= 0]:
            self.status.lag_s = max(0, self.engine.runtime.now_ms() - min(times)) / 1000
        elif self.status.backlog == 0:
            self.status.lag_s = 0.0


@asynccontextmanager
async def _opened(make: Callable[[], _Client]) -> AsyncIterator[_Client]:
    client = await run_sync(make)
    try:
        yield client
    finally:
        with anyio.CancelScope(shield=True):
            await run_sync(client.close)


async def _has_changed(clients: _Clients, writers: Mapping[str, TopicWriter]) -> bool:
    for topic, writer in writers.items():
        if await run_sync(clients.consumer.partitions, topic) != sorted(writer.position.marks):
            return True
    ids = await run_sync(clients.admin.topic_ids, list(writers))
    return any(topic_id != writers[topic].position.topic_id for topic, topic_id in ids.items())


def _sample_interval_ms(writers: Mapping[str, TopicWriter]) -> int:
    retentions = [writer.watch.retention_ms for writer in writers.values()]
    intervals = [retention // _SAMPLES_PER_RETENTION for retention in retentions if retention is not None]
    return max(_SAMPLE_INTERVAL_MS_MIN, min([_SAMPLE_INTERVAL_MS_MAX, *intervals]))


def _offsets(writers: Mapping[str, TopicWriter]) -> dict[str, dict[int, int]]:
    """The next offset to read, by topic and partition."""
    return {topic: writer.position.offsets for topic, writer in writers.items()}
