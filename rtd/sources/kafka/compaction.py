"""Noticing that compaction may have removed a delete before it was read.

Kafka's cleaner removes a key's older records when it first meets the key's tombstone, and the tombstone itself no
sooner than `delete.retention.ms` after that. Offsets never change. So a table can have missed a delete only if:

1. a record of the partition had been read already, so that there can be a row to delete;
2. an offset after that record is missing; and
3. that offset may have existed for `delete.retention.ms`, counted from no earlier than the start of the first read.

For the third, the source asks now and then where the partitions end. Any later offset is younger than that answer.
The records' own times are no help there, since producers set them, and since an idle topic has no recent ones.

The time of the last answer that has been read up to is stored with each position. An idle table gets no new position,
so a note in the warehouse has the same time too. Without the note, a short restart would look like a long absence.
"""

import logging
from collections import deque
from collections.abc import Iterator, Mapping
from functools import partial
from typing import NamedTuple

import anyio
import msgspec
from anyio.to_thread import run_sync

from rtd.engine import Engine
from rtd.errors import RtdError
from rtd.runtime import Runtime
from rtd.sources.kafka.admin import Admin
from rtd.sources.kafka.consumer import Fetched
from rtd.sources.kafka.positions import TopicPosition, TopicRecord

log = logging.getLogger(__name__)

DEFAULT_RETENTION_MS = 86_400_000
"""Kafka's own default for `delete.retention.ms`."""
# A source that lags by more samples than this only overrates its lag.
_SAMPLES_MAX = 1024
_NOTE_WAIT_S = 5.0


class Sample(NamedTuple):
    """Offsets at which a topic's partitions had ended no earlier than a time. A partition that is left out has 0."""

    time_ms: int
    ends: dict[int, int]


class _Gap(NamedTuple):
    partition: int
    offsets: range
    previous_ms: int
    """The time of the record before the gap. It is negative if that is not known."""


class CompactionWatch:
    """Watches one topic for as long as one consumer lasts. Only the source's task calls it."""

    def __init__(self, runtime: Runtime, admin: Admin, topic: str, last_records: list[TopicRecord]) -> None:
        self.retention_ms: int | None = DEFAULT_RETENTION_MS
        """None if there are no deletes to miss, because the topic is not compacted or its table has no key."""
        self._runtime = runtime
        self._admin = admin
        self._topic = topic
        self._samples: deque[Sample] = deque(maxlen=_SAMPLES_MAX)
        self._last_times = {record.partition: record.time_ms for record in last_records}

    def add(self, sample: Sample) -> None:
        self._samples.append(sample)

    def advanced(self, position: TopicPosition) -> TopicPosition:
        """The position, with the time of the latest sample that it has reached."""
        time_ms = position.caught_up_ms
        while self._samples and all(position.marks[n].next >= end for n, end in self._samples[0].ends.items()):
            time_ms = max(time_ms, self._samples.popleft().time_ms)
        return msgspec.structs.replace(position, caught_up_ms=time_ms)

    async def checked(self, position: TopicPosition, fetched: Fetched) -> TopicPosition:
        """The position, with a doubt if a delete may be missing among the records that follow it."""
        position = self.advanced(position)
        if self.retention_ms is None or position.doubt:
            return position
        horizon_ms = self._runtime.now_ms() - self.retention_ms
        if position.caught_up_ms <= horizon_ms:
            for gap in await self._runtime.compute(partial(self._old_gaps, position, fetched, horizon_ms)):
                if not await self._is_only_hidden(gap):
                    return msgspec.structs.replace(position, doubt=self._explain(gap))
        self._last_times |= {number: record.time_ms for number, record in fetched.lasts.items()}
        return position

    def _old_gaps(self, position: TopicPosition, fetched: Fetched, horizon_ms: int) -> list[_Gap]:
        """The gaps that may have been there since the horizon."""
        recent = next((sample for sample in self._samples if sample.time_ms > horizon_ms), None)
        gaps = self._gaps(position, fetched)
        return [gap for gap in gaps if recent is None or gap.offsets.start < recent.ends.get(gap.partition, 0)]

    def _gaps(self, position: TopicPosition, fetched: Fetched) -> Iterator[_Gap]:
        """The offsets that were not delivered, in each partition from its first record on."""
        expected = {number: mark.next for number, mark in position.marks.items() if mark.last >= 0}
        times = dict(self._last_times)
        for number, offset, time_ms, *_ in fetched.records:
            if offset > expected.get(number, offset):
                yield _Gap(number, range(expected[number], offset), times.get(number, -1))
            expected[number] = offset + 1
            times[number] = time_ms
        for number, end in fetched.ends.items():
            if end > expected.get(number, end):
                yield _Gap(number, range(expected[number], end), times.get(number, -1))

    async def _is_only_hidden(self, gap: _Gap) -> bool:
        """Whether the brokers still have all of the gap's offsets, as they do for the marker of a transaction.

        A search by time finds such an entry only if it is later than all before it, so this may wrongly say no.
        """
        time_ms = gap.previous_ms
        for offset in gap.offsets:
            found, time_ms = await run_sync(self._admin.first_after, self._topic, gap.partition, max(time_ms, 0))
            if found != offset:
                return False
        return True

    def _explain(self, gap: _Gap) -> str:
        return (
            f"topic {self._topic} may have lost deletes to compaction: partition {gap.partition} lacks offsets "
            f"{gap.offsets[0]} to {gap.offsets[-1]}, and rtd was behind for longer than delete.retention.ms "
            f"({self.retention_ms})"
        )


class _Note(msgspec.Struct, tag_field="version", tag=1):
    topics: dict[str, Sample]


class IdleNote:
    """When each topic of a source was last caught up, and at which offsets. Only the source's task calls it.

    Losing the note can raise a needless doubt, but never hides one. So a failure to write it stops nothing.
    """

    def __init__(self, engine: Engine, source: str) -> None:
        self._notes = engine.notes
        self._name = f"kafka/{source}.json"
        self._topics: dict[str, Sample] | None = None

    async def applied(self, topic: str, position: TopicPosition) -> TopicPosition:
        """The position with the note's time, if that is later and is about the same offsets."""
        if self._topics is None:
            self._topics = await self._read()
        noted = self._topics.get(topic)
        if noted is None or noted.ends != position.offsets:
            return position
        return msgspec.structs.replace(position, caught_up_ms=max(position.caught_up_ms, noted.time_ms))

    async def write(self, positions: Mapping[str, TopicPosition]) -> None:
        self._topics = {topic: Sample(at.caught_up_ms, at.offsets) for topic, at in positions.items()}
        try:
            with anyio.fail_after(_NOTE_WAIT_S):
                await self._notes.write(self._name, msgspec.json.encode(_Note(self._topics)))
        except (RtdError, OSError) as error:
            log.warning("the note %s could not be written: %r", self._name, error)

    async def delete(self) -> None:
        await self._notes.delete(self._name)

    async def _read(self) -> dict[str, Sample]:
        data = await self._notes.read(self._name)
        try:
            return {} if data is None else msgspec.json.decode(data, type=_Note).topics
        except msgspec.DecodeError as error:
            log.warning("the note %s is damaged or from a newer rtd, and will be replaced: %s", self._name, error)
            return {}
