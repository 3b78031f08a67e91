"""What the brokers say about topics, through librdkafka's admin client."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager

from confluent_kafka import IsolationLevel, KafkaError, KafkaException, TopicCollection, TopicPartition, Uuid
from confluent_kafka.admin import AdminClient, ConfigResource, OffsetSpec, ResourceType  # type: ignore[attr-defined]

from rtd.errors import InvalidInputError, UnavailableError
from rtd.sources.kafka.consumer import TIMEOUT_S
from rtd.sources.kafka.settings import KafkaSettings

_NO_TOPIC_ID = str(Uuid(0, 0))


class Admin:
    """Every call blocks, so callers put them in a thread, one at a time. It changes nothing on the brokers."""

    def __init__(self, name: str, settings: KafkaSettings) -> None:
        self._settings = settings
        self._tells_ids = True
        properties = settings.driver_properties(name) | {"allow.auto.create.topics": False}
        try:
            self._driver = AdminClient(properties)
        except KafkaException as error:
            raise InvalidInputError(f"properties: {settings.redact(error.args[0].str())}") from None

    def close(self) -> None:
        self._driver.__exit__(None, None, None)  # The driver has no other way to be closed.

    def topic_ids(self, topics: Collection[str]) -> dict[str, str]:
        """The topics' ids as `cluster/topic`, where the brokers tell them. Kafka has had them since 2.8.

        After a timeout this gives none until `ask_again`, so that brokers which never answer do not hold up reading.
        """
        if not self._tells_ids:
            return {}
        self._driver.poll(0)  # The driver queues its notices of lost connections until they are taken.
        ids = {}
        answers = self._driver.describe_topics(TopicCollection(list(topics)), request_timeout=TIMEOUT_S)
        for topic, answer in answers.items():
            try:
                if (topic_id := str(answer.result().topic_id)) != _NO_TOPIC_ID:
                    ids[topic] = f"{self._driver.cluster_id(timeout=TIMEOUT_S)}/{topic_id}"
            except KafkaException as error:  # The consumer reports a topic that is missing or forbidden.
                self._tells_ids &= error.args[0].code() != KafkaError._TIMED_OUT
        return ids

    def ask_again(self) -> None:
        self._tells_ids = True

    def delete_retentions(self, topics: Collection[str]) -> dict[str, int | UnavailableError | None]:
        """Each topic's `delete.retention.ms`, or None if it is not compacted, or why its settings cannot be read."""
        resources = [ConfigResource(ResourceType.TOPIC, topic) for topic in topics]
        retentions: dict[str, int | UnavailableError | None] = {}
        for resource, answer in self._driver.describe_configs(resources, request_timeout=TIMEOUT_S).items():
            try:
                entries = answer.result()
                is_compacted = "compact" in entries["cleanup.policy"].value
                retentions[resource.name] = int(entries["delete.retention.ms"].value) if is_compacted else None
            except KafkaException as error:
                retentions[resource.name] = UnavailableError(self._settings.redact(error.args[0].str()))
            except (KeyError, TypeError, ValueError):
                retentions[resource.name] = UnavailableError("the brokers' answer lacks them")
        return retentions

    def ends(self, partitions: Mapping[str, Collection[int]]) -> dict[str, dict[int, int]]:
        """Where each partition ends now, or where its first open transaction begins. Compaction stops there too."""
        latest = OffsetSpec.latest()  # type: ignore[no-untyped-call]
        wanted = {TopicPartition(topic, n): latest for topic in partitions for n in partitions[topic]}
        ends: dict[str, dict[int, int]] = {topic: {} for topic in partitions}
        if wanted:
            level = IsolationLevel.READ_COMMITTED
            with self._translated():
                answers = self._driver.list_offsets(wanted, isolation_level=level, request_timeout=TIMEOUT_S)
                for at, answer in answers.items():
                    ends[at.topic][at.partition] = answer.result().offset
        return ends

    def first_after(self, topic: str, partition: int, time_ms: int) -> tuple[int, int]:
        """The offset and time of a partition's first entry with a later time. Both are -1 if there is none.

        Unlike a consumer, this also finds the markers of transactions, and the records of aborted ones.
        """
        wanted = {TopicPartition(topic, partition): OffsetSpec.for_timestamp(time_ms + 1)}
        with self._translated():
            [answer] = self._driver.list_offsets(wanted, request_timeout=TIMEOUT_S).values()
            found = answer.result()
        return found.offset, found.timestamp

    @contextmanager
    def _translated(self) -> Iterator[None]:
        try:
            yield
        except KafkaException as error:
            problem = f"Kafka at {self._settings.servers}: {error.args[0].str()}"
            raise UnavailableError(self._settings.redact(problem)) from None
