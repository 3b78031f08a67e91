"""librdkafka's consumer, with rtd's errors. Every call blocks, so callers put them in a thread, one at a time."""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from confluent_kafka import Consumer as Driver
from confluent_kafka import KafkaError, KafkaException, Message, TopicPartition

from rtd.errors import InvalidInputError, UnavailableError
from rtd.sources.kafka.positions import Extent, Headers, TopicRecord
from rtd.sources.kafka.settings import KafkaSettings
from rtd.units import KIB

TIMEOUT_S = 5.0
_POLL_S = 0.1
_PROBE_S = 30.0
_STEP_RECORDS = 256
_BATCH_RECORDS_MAX = 16_384
_SCHEMA_HEADERS = ("__key_schema_id", "__value_schema_id", "apicurio.")


@dataclass
class Fetched:
    """What one poll brought of one topic."""

    records: list[TopicRecord] = field(default_factory=list)
    ends: dict[int, int] = field(default_factory=dict)
    """The end offset of each partition that was read to its end."""
    lasts: dict[int, TopicRecord] = field(default_factory=dict)
    """The last of each partition's records."""


class Consumer:
    """It joins no group and commits nothing, since positions are stored with the rows.

    The driver reports faults to `_note`, and only from within a call, so the state needs no lock.
    """

    def __init__(self, name: str, settings: KafkaSettings, batch_bytes: int) -> None:
        self._settings = settings
        self._batch_bytes = batch_bytes
        self._cause = ""
        self._was_reached = False
        self._is_cut_off = False
        properties = {
            "group.id": f"rtd-{name}",
            **settings.driver_properties(name),
            "enable.auto.commit": False,
            "enable.partition.eof": True,
            "auto.offset.reset": "error",
            "isolation.level": "read_committed",
            "check.crcs": True,
            "queued.max.messages.kbytes": batch_bytes // KIB,
            "fetch.max.bytes": batch_bytes,
            "message.max.bytes": batch_bytes,
            "fetch.queue.backoff.ms": 10,
            "fetch.wait.max.ms": 100,
            "error_cb": self._note,
        }
        try:
            self._driver = Driver(properties)
        except KafkaException as error:
            raise InvalidInputError(f"properties: {settings.redact(error.args[0].str())}") from None

    def close(self) -> None:
        self._driver.close()

    def partitions(self, topic: str) -> list[int]:
        """The numbers of a topic's partitions. There are none if the topic does not exist."""
        with self._translated():
            found = self._driver.list_topics(topic, timeout=TIMEOUT_S).topics[topic]
        if found.error and found.error.code() != KafkaError.UNKNOWN_TOPIC_OR_PART:
            raise self._unavailable(f"topic {topic}: {found.error.str()}")
        if not self._was_reached:
            # Tries that failed before, as with a host's first address, are no outage. Nothing is assigned yet.
            self._driver.poll(0)
            self._was_reached = True
            self._is_cut_off = False
        self._cause = ""
        return sorted(found.partitions)

    def extents(self, topic: str) -> dict[int, Extent]:
        numbers = self.partitions(topic)
        with self._translated():
            offsets = [self._driver.get_watermark_offsets(TopicPartition(topic, n), TIMEOUT_S) for n in numbers]
        return {number: Extent(*pair) for number, pair in zip(numbers, offsets, strict=True)}

    def backlog(self, offsets: Mapping[str, Mapping[int, int]]) -> int | None:
        """The number of unread records as of the last fetch, or None before the first. This call does not block."""
        with self._translated():
            spans = [
                (offset, self._driver.get_watermark_offsets(TopicPartition(topic, number), cached=True)[1])
                for topic in offsets
                for number, offset in offsets[topic].items()
            ]
        return None if any(end < 0 for _, end in spans) else sum(max(0, end - offset) for offset, end in spans)

    def assign(self, offsets: Mapping[str, Mapping[int, int]]) -> None:
        with self._translated():
            self._driver.assign([TopicPartition(topic, *at) for topic in offsets for at in offsets[topic].items()])

    def first_records(self, topic: str, offsets: Mapping[int, int]) -> list[TopicRecord]:
        """Each partition's first record at or after its offset, if there is one."""
        firsts: list[TopicRecord] = []
        waiting = set(offsets)
        deadline = time.monotonic() + _PROBE_S
        self.assign({topic: offsets})
        while waiting:
            if time.monotonic() > deadline:
                raise self._unavailable(f"topic {topic}, partition {min(waiting)} gives no records")
            fetched = self.poll()[topic]
            new = {record.partition: record for record in reversed(fetched.records) if record.partition in waiting}
            firsts += new.values()
            if done := waiting & {*new, *fetched.ends}:
                waiting -= done
                with self._translated():
                    self._driver.incremental_unassign([TopicPartition(topic, number) for number in done])
        return firsts

    def poll(self) -> dict[str, Fetched]:
        """What has arrived, up to a batch, after a short wait for the first record."""
        fetched: dict[str, Fetched] = defaultdict(Fetched)
        count = 0
        size = 0
        needs_headers = bool(self._settings.registry)
        with self._translated():
            messages = self._driver.consume(1, _POLL_S)
            while messages:
                for message in messages:
                    topic = str(message.topic())
                    partition = message.partition() or 0
                    offset = message.offset() or 0
                    if (error := message.error()) is None:
                        headers = _schema_headers(message) if needs_headers else ()
                        time_ms = message.timestamp()[1]
                        record = TopicRecord(partition, offset, time_ms, message.key(), message.value(), headers)
                        batch = fetched[topic]
                        batch.records.append(record)
                        batch.lasts[partition] = record
                        size += len(record.key or b"") + len(record.value or b"")
                    elif error.code() == KafkaError._PARTITION_EOF:
                        fetched[topic].ends[partition] = offset
                    else:
                        raise self._unavailable(f"topic {topic}, partition {partition}: {error.str()}")
                count += len(messages)
                if size >= self._batch_bytes or count >= _BATCH_RECORDS_MAX:
                    break
                messages = self._driver.consume(_STEP_RECORDS, 0)
        # The driver would reconnect unasked, but perhaps to topics that were made anew meanwhile.
        if self._is_cut_off:
            raise self._unavailable("no broker can be reached")
        return fetched

    def _note(self, error: KafkaError) -> None:
        if error.code() == KafkaError._ALL_BROKERS_DOWN or error.fatal():
            self._is_cut_off = True
        if error.code() != KafkaError._ALL_BROKERS_DOWN:
            self._cause = error.str()

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            self._driver.poll(0)  # This brings the cause of a timeout to `_note`. The consumer is not used again.
            raise self._unavailable(error.args[0].str()) from None

    def _unavailable(self, problem: str) -> UnavailableError:
        cause = f" ({self._cause})" if self._cause else ""
        return UnavailableError(self._settings.redact(f"Kafka at {self._settings.servers}: {problem}{cause}"))


def _schema_headers(message: Message) -> Headers:
    """The headers that may name a record's schemas. The others are not kept, since no budget counts them."""
    if not (headers := message.headers()):
        return ()
    named = dict(headers).items()
    return tuple((name, data) for name, data in named if name.startswith(_SCHEMA_HEADERS) and isinstance(data, bytes))
