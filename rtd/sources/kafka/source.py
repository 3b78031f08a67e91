"""The source: one consumer for all of its topics."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from typing import Any

import anyio
from anyio.to_thread import run_sync

from rtd.sources.kafka.consumer import Consumer, Fetched
from rtd.sources.kafka.settings import KafkaSettings
from rtd.sources.kafka.writing import DEAD_LETTERS, TopicWriter
from rtd.sources.source import Source, SourceState
from rtd.units import KIB, MIB

DISCOVERY_INTERVAL_S = 5.0
# Three batches are in memory: the driver's queue, its fetch in flight, and the batch being written.
_BATCHES_HELD = 3


class KafkaSource(Source[KafkaSettings]):
    settings_type = KafkaSettings

    @property
    def tables(self) -> list[str]:
        return sorted({*self.settings.topics.values(), *filter(None, [self.settings.dead_letter])})

    @property
    def upstream(self) -> str:
        return f"kafka://{self.settings.servers}"

    async def check(self, present: Source[Any] | None) -> None:
        async with self._consumer() as consumer:
            for topic in self.settings.topics:
                await run_sync(consumer.partitions, topic)

    async def run(self) -> None:
        if self.settings.dead_letter:
            await self.engine.create_table(self.settings.dead_letter, DEAD_LETTERS)
        while True:
            writers = {
                topic: TopicWriter(self.engine, self.name, self.settings, topic) for topic in self.settings.topics
            }
            async with self._consumer() as consumer:
                for writer in writers.values():
                    await writer.resume(consumer)
                await self._follow(consumer, writers)

    @asynccontextmanager
    async def _consumer(self) -> AsyncIterator[Consumer]:
        budget = self.engine.budget
        batch_bytes = max(64 * KIB, min(4 * MIB, budget.request_bytes_max // 32))
        with await budget.requests.reserve(_BATCHES_HELD * batch_bytes):
            consumer = await run_sync(Consumer, self.name, self.settings, batch_bytes)
            try:
                yield consumer
            finally:
                with anyio.CancelScope(shield=True):
                    await run_sync(consumer.close)

    async def _follow(self, consumer: Consumer, writers: Mapping[str, TopicWriter]) -> None:
        """Returns once a topic has other partitions than those being read."""
        await run_sync(consumer.assign, _offsets(writers))
        missing = [topic for topic, writer in writers.items() if not writer.position.marks]
        self.status.state = SourceState.FOLLOWING
        self.status.progress = f"waiting for topic {', '.join(missing)}" if missing else None
        while True:
            deadline = anyio.current_time() + DISCOVERY_INTERVAL_S
            while anyio.current_time() < deadline:
                fetched = await run_sync(consumer.poll)
                for topic, batch in fetched.items():
                    try:
                        self.status.rows += await writers[topic].write(batch)
                    finally:
                        self._report_position(_offsets(writers))
                self.status.backlog = consumer.backlog(_offsets(writers))
                self._report_lag(fetched)
            for topic, writer in writers.items():
                if await run_sync(consumer.partitions, topic) != sorted(writer.position.marks):
                    return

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


def _offsets(writers: Mapping[str, TopicWriter]) -> dict[str, dict[int, int]]:
    """The next offset to read, by topic and partition."""
    return {
        topic: {number: mark.next for number, mark in sorted(writer.position.marks.items())}
        for topic, writer in writers.items()
    }
