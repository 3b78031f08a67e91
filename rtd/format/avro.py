"""Avro files and record types, as manifests, manifest lists and index manifests use them."""

import io
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar

import fastavro
import msgspec
import pyarrow as pa

from rtd.errors import CorruptionError, UnsupportedError

T = TypeVar("T")
AvroRecord = dict[str, Any]

# Nothing splits these files, so a fixed marker serves, and equal records give equal bytes.
_SYNC_MARKER = b"rtd-avro-sync-01"
_MAGIC = b"Obj\x01"
_BLOCK_RECORDS = 1024
_COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "zstandard": lambda data: pa.compress(data, "zstd", asbytes=True),
    "deflate": lambda data: zlib.compress(data, 1, wbits=-zlib.MAX_WBITS),
}
_SNAPPY_RATIO_MAX = 22  # At best, three bytes stand for 64.


def record(name: str, /, **fields: object) -> AvroRecord:
    """The schema of a record. A field that is made with `optional` defaults to null."""
    return {"type": "record", "name": name, "fields": [_field(key, kind) for key, kind in fields.items()]}


def _field(name: str, kind: object) -> AvroRecord:
    return {"name": name, "type": kind} | ({"default": None} if isinstance(kind, list) else {})


def optional(kind: object) -> list[object]:
    return ["null", kind]


def array(kind: object) -> AvroRecord:
    return {"type": "array", "items": kind}


def _fixed(size: int) -> AvroRecord:
    return {"type": "fixed", "name": f"fixed_{size}", "size": size}


# An Avro file is a header and then any number of blocks, and both are records themselves.
_HEADER = fastavro.parse_schema(
    record("header", magic=_fixed(4), meta={"type": "map", "values": "bytes"}, sync=_fixed(16))
)
_BLOCK = fastavro.parse_schema(record("block", count="long", data="bytes", sync=_fixed(16)))


class FieldTable(Generic[T]):
    """The fields of an Avro record, each given as its Avro type and the attribute of `shape` that holds its value."""

    def __init__(self, shape: type[T], /, **fields: tuple[object, str]) -> None:
        self.types = {key: kind for key, (kind, _) in fields.items()}
        self._attributes = {key: attribute for key, (_, attribute) in fields.items()}
        self._shape = shape

    def to_record(self, value: T) -> AvroRecord:
        values = msgspec.to_builtins(value, builtin_types=[bytes])
        return {key: values[attribute] for key, attribute in self._attributes.items()}

    def from_record(self, item: AvroRecord) -> T:
        """The files of older writers lack the later fields, which then read as null."""
        return msgspec.convert({attribute: item.get(key) for key, attribute in self._attributes.items()}, self._shape)


class RecordType:
    """Encodes records of one schema. A value of a logical type is given as its plain number or bytes."""

    def __init__(self, schema: AvroRecord) -> None:
        self._text = json.dumps(schema)
        self._schema = fastavro.parse_schema(_plain_schema(self._text))

    def encode_record(self, item: AvroRecord) -> bytes:
        out = io.BytesIO()
        fastavro.schemaless_writer(out, self._schema, item, disable_tuple_notation=True)
        return out.getvalue()


class FileType(RecordType):
    """Encodes Avro files of one record type.

    The blocks are put together here because fastavro's writer takes no records that are encoded already. Manifests
    repeat most of the lines of earlier ones, and a commit should pay only for those that it has changed.
    """

    def __init__(self, schema: AvroRecord, codec: str) -> None:
        super().__init__(schema)
        self._codec = codec

    def encode_file(self, encoded: Sequence[bytes], metadata: Mapping[str, str] = {}) -> bytes:
        """A file of records that `encode_record` has encoded."""
        texts = {**metadata, "avro.codec": self._codec, "avro.schema": self._text}
        header = {"magic": _MAGIC, "meta": {key: text.encode() for key, text in texts.items()}, "sync": _SYNC_MARKER}
        out = io.BytesIO()
        fastavro.schemaless_writer(out, _HEADER, header)
        for start in range(0, len(encoded), _BLOCK_RECORDS):
            block = encoded[start : start + _BLOCK_RECORDS]
            data = _COMPRESSORS[self._codec](b"".join(block))
            fastavro.schemaless_writer(out, _BLOCK, {"count": len(block), "data": data, "sync": _SYNC_MARKER})
        return out.getvalue()


def paimon_file(**fields: object) -> FileType:
    return FileType(record("record", **fields) | {"namespace": "org.apache.paimon.avro.generated"}, "zstandard")


def _plain_schema(text: str | bytes) -> Any:
    """A schema without its logical types, for which fastavro would want Python's dates and decimals."""
    return json.loads(text, object_hook=lambda members: {k: v for k, v in members.items() if k != "logicalType"})


def decode_plain(data: bytes) -> list[AvroRecord]:
    """The records of a file, with the values of logical types as their plain numbers or bytes."""
    try:
        source = io.BytesIO(data)
        header: Any = fastavro.schemaless_reader(source, _HEADER)
        header["meta"]["avro.schema"] = json.dumps(_plain_schema(header["meta"]["avro.schema"])).encode()
        plain = io.BytesIO()
        fastavro.schemaless_writer(plain, _HEADER, header)
        records: Any = fastavro.reader(io.BytesIO(plain.getvalue() + source.read()))
        return list(records)
    except Exception as error:  # The errors of fastavro and of its codecs share no base class.
        raise CorruptionError(f"its Avro data is damaged or cut short ({error})") from error


def decode(data: bytes, convert: Callable[[Any], T]) -> list[T]:
    """The records of a file, each passed through `convert`. Any error that `convert` raises counts as damage."""
    if data.startswith(b"ORC"):
        raise UnsupportedError("rtd reads Avro manifests only, and this table has manifest.format=orc")
    items: list[T] = []
    try:
        for block in fastavro.block_reader(io.BytesIO(_without_snappy(data))):
            items += map(convert, block)
            if block.bytes_.read(1):  # type: ignore[attr-defined]
                raise ValueError("a block has more records than it counts")
    except KeyError as error:
        raise CorruptionError(f"not a Paimon manifest: it lacks {error}") from error
    except Exception as error:  # The errors of fastavro and of its codecs share no base class.
        raise CorruptionError(f"not a Paimon manifest: its Avro data is damaged or cut short ({error})") from error
    return items


def _without_snappy(data: bytes) -> bytes:
    """The file, with its blocks unpacked if their codec is Snappy. Arrow has that codec, and fastavro does not."""
    if b"avro.codec\x0csnappy" not in data:  # This spares all other files a second reading of their header.
        return data
    source = io.BytesIO(data)
    header: Any = fastavro.schemaless_reader(source, _HEADER)
    if header["meta"].get("avro.codec") != b"snappy":
        return data
    header["meta"]["avro.codec"] = b"null"
    out = io.BytesIO()
    fastavro.schemaless_writer(out, _HEADER, header)
    while source.tell() < len(data):
        block: Any = fastavro.schemaless_reader(source, _BLOCK)
        fastavro.schemaless_writer(out, _BLOCK, block | {"data": _unpack_snappy(block["data"])})
    return out.getvalue()


def _unpack_snappy(block: bytes) -> bytes:
    """A block begins with its unpacked size, in groups of seven bits, and ends with a checksum of what it packs."""
    size = 0
    for at, byte in enumerate(block[:5]):
        size |= (byte & 0x7F) << 7 * at
        if byte < 0x80:
            break
    if size > _SNAPPY_RATIO_MAX * len(block):
        raise ValueError("a block claims more bytes than it can hold")
    unpacked: bytes = pa.decompress(block[:-4], size, "snappy", asbytes=True)
    if zlib.crc32(unpacked) != int.from_bytes(block[-4:]):
        raise ValueError("a block does not match its checksum")
    return unpacked
