"""The source: one consumer for all of its topics."""

import logging
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager

import anyio
from anyio.to_thread import run_sync

from rtd.errors import UnavailableError
from rtd.sources.kafka.consumer import Consumer, Fetched
from rtd.sources.kafka.dead_letters import DeadLetters
from rtd.sources.kafka.delivery import Delivery
from rtd.sources.kafka.positions import resume
from rtd.sources.kafka.settings import KafkaSettings
from rtd.sources.source import Source, SourceState
from rtd.units import KIB, MIB

log = logging.getLogger(__name__)

DISCOVERY_INTERVAL_S = 5.0
# The driver's queue, its fetch in flight, and the batch being written.
_BATCHES_HELD = 3


class KafkaSource(Source[KafkaSettings]):
    settings_type = KafkaSettings

    @property
    def tables(self) -> list[str]:
        return sorted({*self.settings.topics.values(), *filter(None, [self.settings.dead_letter])})

    @property
    def upstream(self) -> str:
        return f"kafka://{self.settings.servers}"

    async def check(self) -> None:
        async with self._consumer() as consumer:
            for topic in self.settings.topics:
                await run_sync(consumer.partitions, topic)

    async def run(self) -> None:
        name = self.name
        settings = self.settings
        dead_letters = None
        if settings.dead_letter:
            dead_letters = await DeadLetters.open(self.engine, settings.dead_letter, name, settings.epoch)
        while True:
            deliveries = {
                topic: Delivery(self.engine, name, settings, topic, dead_letters) for topic in settings.topics
            }
            async with self._consumer() as consumer:
                for topic, delivery in deliveries.items():
                    await self._resume(consumer, topic, delivery)
                await self._follow(consumer, deliveries)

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

    async def _resume(self, consumer: Consumer, topic: str, delivery: Delivery) -> None:
        stored = await delivery.stored_position()
        extents = await run_sync(consumer.extents, topic)
        if stored and not extents:
            raise UnavailableError(f"topic {topic} has been read before, but is not at {self.settings.servers} now")
        checkable = stored.checkable(extents) if stored else {}
        found = await run_sync(consumer.first_records, topic, checkable) if checkable else []
        position, accepted = resume(topic, stored, self.settings.epoch, extents, found)
        await delivery.begin(position)
        if accepted:
            log.warning(
                "source %s goes on with epoch %d, though topic %s %s", self.name, position.epoch, topic, accepted
            )

    async def _follow(self, consumer: Consumer, deliveries: Mapping[str, Delivery]) -> None:
        """Returns once a topic has other partitions than those being read."""
        await run_sync(consumer.assign, _offsets(deliveries))
        missing = [topic for topic, delivery in deliveries.items() if not delivery.position.marks]
        self.status.state = SourceState.FOLLOWING
        self.status.progress = f"waiting for topic {', '.join(missing)}" if missing else None
        while True:
            deadline = anyio.current_time() + DISCOVERY_INTERVAL_S
            while anyio.current_time() < deadline:
                fetched = await run_sync(consumer.poll)
                for topic, of_topic in fetched.items():
                    try:
                        self.status.rows += await deliveries[topic].deliver(of_topic)
                    finally:
                        self._show_position(deliveries)
                self._report(consumer, deliveries, fetched)
            for topic, delivery in deliveries.items():
                if await run_sync(consumer.partitions, topic) != sorted(delivery.position.marks):
                    return

    def _show_position(self, deliveries: Mapping[str, Delivery]) -> None:
        self.status.position = _spelled(deliveries)
        self.status.position_number = sum(sum(offsets.values()) for offsets in _offsets(deliveries).values())

    def _report(self, consumer: Consumer, deliveries: Mapping[str, Delivery], fetched: Mapping[str, Fetched]) -> None:
        status = self.status
        status.backlog = consumer.backlog(_offsets(deliveries))
        times = [
            part.records[-1].time_ms for part in fetched.values() if part.records and part.records[-1].time_ms >= 0
        ]
        if times:
            status.lag_s = max(0, self.engine.runtime.now_ms() - min(times)) / 1000
        elif status.backlog == 0:
            status.lag_s = 0.0


def _offsets(deliveries: Mapping[str, Delivery]) -> dict[str, dict[int, int]]:
    return {
        topic: {number: mark.next for number, mark in sorted(delivery.position.marks.items())}
        for topic, delivery in deliveries.items()
    }


def _spelled(deliveries: Mapping[str, Delivery]) -> str:
    """Such as `orders[0:12 1:7]`."""
    return " ".join(
        f"{topic}[{' '.join(f'{number}:{offset}' for number, offset in offsets.items())}]"
        for topic, offsets in _offsets(deliveries).items()
    )
