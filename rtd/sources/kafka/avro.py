"""Avro records as Confluent's serializers frame them, rewritten as JSON records.

A frame is a zero byte and a schema's id in four bytes, or a byte of one and a schema's GUID in sixteen. It comes before
the Avro bytes, or else in a header. Keys and values have separate serializers, so either may be JSON instead.
"""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Literal, Self
from uuid import UUID

from anyio.to_thread import run_sync

from rtd.codecs.casting.faults import show
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.runtime import Runtime
from rtd.sources.kafka.avro_schemas import AvroSchema
from rtd.sources.kafka.positions import Headers, TopicRecord
from rtd.sources.kafka.registry import SchemaId, SchemaRegistry

Part = Literal["key", "value"]

_FRAME_BYTES = {b"\0": 5, b"\1": 17}
# No registry gives out the id 0, but these are the first bytes of Apicurio's frame with an id of eight bytes.
_WIDE_FRAME = bytes(5)
_APICURIO_IDS = ("globalId", "contentId", "contentHash", "artifactId", "schema")
_APICURIO_ADVICE = (
    "which rtd does not read; have the producer write Confluent's frame, with apicurio.registry.headers.enabled=false "
    "and an id-handler of four bytes"
)


@dataclass(frozen=True)
class AvroReader:
    """Reads the records of one batch, whose schemas have been fetched. Any thread may use it."""

    schemas: Mapping[tuple[Part, bytes], AvroSchema | InvalidInputError]
    """The schema of each frame in the order of first use, or the reason to refuse the records that have the frame."""
    is_plain: bool

    @classmethod
    async def fetch(
        cls, registry: SchemaRegistry, runtime: Runtime, records: list[TopicRecord], *, is_plain: bool
    ) -> Self:
        """This raises `UnavailableError` while the registry fails, so that no record is taken for a bad one."""
        schemas: dict[tuple[Part, bytes], AvroSchema | InvalidInputError] = {}
        for part, frame in await runtime.compute(lambda: dict.fromkeys(_frames(records, is_plain))):
            try:
                schemas[part, frame] = await run_sync(registry.schema, _id_of(frame))
            except InvalidInputError as error:
                schemas[part, frame] = error
        return cls(schemas, is_plain)

    @property
    def value_schemas(self) -> list[AvroSchema]:
        found = [schema for (part, _), schema in self.schemas.items() if part == "value"]
        return [schema for schema in found if isinstance(schema, AvroSchema)]

    def to_json(self, record: TopicRecord) -> tuple[bytes | None, bytes | None]:
        """The record's key and value. A plain record's key is read only if the value is null."""
        value = self._to_json("value", record.value, record.headers)
        if self.is_plain and value is not None:
            return None, value
        return self._to_json("key", record.key, record.headers), value

    def _to_json(self, part: Part, data: bytes | None, headers: Headers) -> bytes | None:
        if data is None:
            return None
        frame, start = _frame_of(part, data, headers)
        if not frame:
            # A key may be in any format, and only a record that needs its key is refused for that.
            if part == "value" and not data.lstrip().startswith(b"{"):
                raise _unframed(data)
            return data
        schema = self.schemas[part, frame]
        if isinstance(schema, InvalidInputError):
            raise placed(schema, f"the {part} cannot be read")
        try:
            return schema.to_json(data, start)
        except InvalidInputError as error:
            raise placed(error, f"the {part} is not Avro of schema {_id_of(frame)}") from None


def with_frame(part: Part, data: bytes | None, headers: Headers) -> bytes | None:
    """A key or a value with the frame from its header in front, so that it can be read without the headers."""
    return data if data is None else (dict(headers).get(f"__{part}_schema_id") or b"") + data


def _frames(records: Iterable[TopicRecord], is_plain: bool) -> Iterator[tuple[Part, bytes]]:
    for record in records:
        # A record with a bad header is refused when it is read.
        with suppress(InvalidInputError):
            if record.value is not None and (frame := _frame_of("value", record.value, record.headers)[0]):
                yield "value", frame
            is_key_read = record.value is None or not is_plain
            if is_key_read and record.key is not None and (frame := _frame_of("key", record.key, record.headers)[0]):
                yield "key", frame


def _frame_of(part: Part, data: bytes, headers: Headers) -> tuple[bytes, int]:
    """The frame, which is empty if there is none, and the index at which the Avro bytes start."""
    if headers:
        named = dict(headers)
        if (frame := named.get(f"__{part}_schema_id")) is not None:
            if len(frame) != _FRAME_BYTES.get(frame[:1]):
                raise InvalidInputError(f"the header __{part}_schema_id is {show(frame)}, which names no schema")
            return frame, 0
        # Bare Avro often begins with a zero byte, and would pass for a frame.
        if any(f"apicurio.{part}.{name}" in named for name in _APICURIO_IDS):
            raise UnsupportedError(f"the {part}'s schema is named in a header of Apicurio's, {_APICURIO_ADVICE}")
    size = _FRAME_BYTES.get(data[:1], 0)
    frame = data[:size]
    return (b"", 0) if len(frame) < size or frame == _WIDE_FRAME else (frame, size)


def _id_of(frame: bytes) -> SchemaId:
    return UUID(bytes=frame[1:]) if frame[0] else int.from_bytes(frame[1:])


def _unframed(data: bytes) -> InvalidInputError:
    if data.startswith(_WIDE_FRAME):
        return UnsupportedError(f"the value seems to have Apicurio's frame with an id of 8 bytes, {_APICURIO_ADVICE}")
    return InvalidInputError(f"the value {show(data)} is neither a JSON object nor Avro in a schema registry's frame")
