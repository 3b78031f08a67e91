"""How far a topic has been read, and whether it is still the topic that was read."""

import zlib
from collections.abc import Iterable, Mapping
from typing import NamedTuple, Self

import msgspec

from rtd.errors import ConflictError, UnsupportedError

Headers = tuple[tuple[str, bytes], ...]


class TopicRecord(NamedTuple):
    partition: int
    offset: int
    time_ms: int
    """This is negative if the record has no time."""
    key: bytes | None
    value: bytes | None
    headers: Headers = ()
    """Only those that may name the record's schemas."""

    @property
    def checksum(self) -> int:
        return zlib.crc32(self.value or b"", zlib.crc32(b"%d %b" % (self.time_ms, self.key or b"")))


class Mark(NamedTuple):
    """The next offset to read in one partition, and the offset and checksum of the last record read.

    That record tells the topic from a new one that has grown as long.
    """

    next: int
    last: int = -1
    checksum: int = 0


class Extent(NamedTuple):
    """The offsets that a partition holds."""

    start: int
    end: int


class TopicPosition(msgspec.Struct, frozen=True, omit_defaults=True, tag_field="version", tag=1):
    """How far each partition has been read. It is stored as JSON with each write.

    The first release neither wrote nor minds the fields that have defaults.
    """

    epoch: int
    marks: dict[int, Mark] = msgspec.field(name="partitions")
    topic_id: str = ""
    """The ids of the cluster and the topic, as `cluster/topic`, if the brokers have told them."""
    caught_up_ms: int = 0
    """A time before which compaction cannot have begun to remove a delete that the table is yet to get."""
    doubt: str = ""
    """Why the table may have missed deletes. It stays until the table is dropped or the epoch is raised."""
    caveat: str = ""
    """The first record that was applied as asked, but may have left the table different. It stays as a doubt does."""

    @property
    def offsets(self) -> dict[int, int]:
        """The next offset to read in each partition."""
        return {number: mark.next for number, mark in sorted(self.marks.items())}

    @classmethod
    def parse(cls, text: str) -> Self:
        try:
            return msgspec.json.decode(text, type=cls)
        except msgspec.DecodeError as error:
            raise UnsupportedError(f"the stored position needs a newer rtd, or is not Kafka's: {error}") from None

    def to_text(self) -> str:
        return msgspec.json.encode(self).decode()

    def after(self, records: Iterable[TopicRecord]) -> Self:
        lasts = {record.partition: record for record in records}
        moved = {number: Mark(last.offset + 1, last.offset, last.checksum) for number, last in lasts.items()}
        return msgspec.structs.replace(self, marks=self.marks | moved)

    def reaching(self, ends: Mapping[int, int]) -> Self:
        """Move past the markers of transactions, which are never delivered and would look lost once they expire."""
        moved = {n: self.marks[n]._replace(next=end) for n, end in ends.items() if end > self.marks[n].next}
        return msgspec.structs.replace(self, marks=self.marks | moved)

    def checkable(self, extents: Mapping[int, Extent]) -> dict[int, int]:
        """The offsets of the last records read, where the topic still reaches them."""
        lasts = {number: mark.last for number, mark in self.marks.items() if number in extents}
        return {number: last for number, last in lasts.items() if extents[number].start <= last < extents[number].end}


class TopicState(NamedTuple):
    """A topic as the brokers had it at one time."""

    name: str
    id: str
    """As `TopicPosition.topic_id`."""
    time_ms: int
    extents: Mapping[int, Extent]
    found: Iterable[TopicRecord]
    """Each partition's first record at or after its `checkable` offset."""


def resume(topic: TopicState, stored: TopicPosition | None, epoch: int) -> tuple[TopicPosition, str | None]:
    """Where to go on, and the break or the doubt that a raised epoch has accepted, if any."""
    extents = topic.extents
    starts = {number: Mark(extent.start) for number, extent in extents.items()}
    if stored is None:
        return TopicPosition(epoch, starts, topic.id, topic.time_ms), None
    if epoch < stored.epoch:
        raise ConflictError(f"topic {topic.name} has been read with epoch = {stored.epoch}; the epoch cannot go back")
    marks = {number: stored.marks.get(number, Mark(0)) for number in extents}
    lost = {number: starts[number] for number, mark in marks.items() if mark.next < extents[number].start}
    problem = None
    remedy = ""
    if sign := _sign_of_restart(stored, topic):
        problem = f"topic {topic.name} has restarted or been cut back: {sign}"
        remedy = "read all of it from its start"
        marks = starts
    elif lost:
        gaps = ", ".join(f"partition {n} offsets {marks[n].next} to {mark.next - 1}" for n, mark in lost.items())
        problem = f"topic {topic.name} has lost records that were never read: {gaps}"
        remedy = "go on without them"
        marks = marks | lost
    if problem and epoch == stored.epoch:
        raise ConflictError(f"{problem}. To {remedy}, set epoch = {epoch + 1}")
    topic_id = topic.id or ("" if sign else stored.topic_id)
    if epoch > stored.epoch and (problem or stored.doubt):
        return TopicPosition(epoch, marks, topic_id, topic.time_ms), problem or stored.doubt
    # The first read is yet to begin if there was no record. A position of the first release is taken on trust once.
    has_time = stored.caught_up_ms and any(mark.last >= 0 for mark in marks.values())
    caught_up_ms = stored.caught_up_ms if has_time else topic.time_ms
    caveat = stored.caveat if epoch == stored.epoch else ""
    return TopicPosition(epoch, marks, topic_id, caught_up_ms, stored.doubt, caveat), None


def _sign_of_restart(stored: TopicPosition, topic: TopicState) -> str | None:
    extents = topic.extents
    for number, mark in stored.marks.items():
        if number not in extents:
            return f"partition {number} is gone"
        if mark.next > extents[number].end:
            return f"partition {number} ends at offset {extents[number].end}, but was read up to {mark.next}"
    for record in topic.found:
        mark = stored.marks[record.partition]
        # A later record only means that compaction has removed ours.
        if record.offset < mark.next and (record.offset, record.checksum) != (mark.last, mark.checksum):
            return f"partition {record.partition} has another record at offset {record.offset} than the one read"
    # A copy of the topic on another cluster has another id, but may well have the same offsets.
    old_cluster, _, old_id = stored.topic_id.partition("/")
    cluster, _, new_id = topic.id.partition("/")
    if cluster == old_cluster and old_id and new_id and new_id != old_id:
        return f"its id is {new_id}, but was {old_id}"
    return None
