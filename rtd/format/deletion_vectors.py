"""Deletion vectors: the dead row positions of data files, their index files, and the index manifest."""

import struct
import zlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pyroaring import BitMap, BitMap64

from rtd.errors import CorruptionError
from rtd.format import avro
from rtd.format.avro import AvroRecord, array, optional
from rtd.format.buckets import BucketId

DELETION_VECTORS = "DELETION_VECTORS"

_FILE_VERSION = b"\x01"
_MAGIC_32 = struct.pack(">I", 1581511376)
_MAGIC_64 = struct.pack("<I", 1681511377)


class VectorRange(NamedTuple):
    """Where one deletion vector lies in its index file. Old writers did not record `dead_rows`."""

    offset: int
    length: int
    dead_rows: int | None


@dataclass(frozen=True, slots=True)
class IndexFile:
    """A line of the index manifest. `ranges` is keyed by data file name."""

    bucket: BucketId
    type: str
    name: str
    size: int
    rows: int
    ranges: Mapping[str, VectorRange] | None
    external_path: str | None = None


def encode_vectors(bucket: BucketId, name: str, vectors: Mapping[str, BitMap], wide: bool) -> tuple[bytes, IndexFile]:
    """An index file of these vectors, and its line in the index manifest. `wide` asks for the 64-bit form."""
    data = bytearray(_FILE_VERSION)
    ranges = {}
    for data_file, dead in vectors.items():
        payload = _MAGIC_64 + BitMap64(dead).serialize() if wide else _MAGIC_32 + dead.serialize()
        # The 64-bit form counts the size and the checksum in its length, and the 32-bit form does not.
        ranges[data_file] = VectorRange(len(data), len(payload) + (8 if wide else 0), len(dead))
        data += struct.pack(">I", len(payload)) + payload + struct.pack(">I", zlib.crc32(payload))
    return bytes(data), IndexFile(bucket, DELETION_VECTORS, name, len(data), len(ranges), ranges)


def decode_vectors(data: bytes, index: IndexFile) -> dict[str, BitMap]:
    return {name: _decode_vector(data, place.offset) for name, place in (index.ranges or {}).items()}


def _decode_vector(data: bytes, offset: int) -> BitMap:
    end = offset + 4 + int.from_bytes(data[offset : offset + 4], "big")
    payload = data[offset + 4 : end]
    if data[end : end + 4] != struct.pack(">I", zlib.crc32(payload)) or payload[:4] not in (_MAGIC_32, _MAGIC_64):
        raise CorruptionError(f"the deletion vector at byte {offset} is damaged")
    try:
        if payload.startswith(_MAGIC_64):
            return BitMap(BitMap64.deserialize(payload[4:]))
        return BitMap.deserialize(payload[4:])
    except (ValueError, IndexError, OverflowError) as error:
        raise CorruptionError(f"the deletion vector at byte {offset} is not a bitmap of row positions") from error


_VECTOR_RANGE = avro.record(
    "record__DELETIONS_VECTORS_RANGES", f0="string", f1="int", f2="int", _CARDINALITY=optional("long")
)
_INDEX_MANIFEST = avro.paimon_file(
    _VERSION="int",
    _KIND="int",
    _PARTITION="bytes",
    _BUCKET="int",
    _INDEX_TYPE="string",
    _FILE_NAME="string",
    _FILE_SIZE="long",
    _ROW_COUNT="long",
    _DELETIONS_VECTORS_RANGES=optional(array(optional(_VECTOR_RANGE))),
    _EXTERNAL_PATH=optional("string"),
)


def encode_index_line(index: IndexFile) -> bytes:
    return _INDEX_MANIFEST.encode_record(_index_to_record(index))


def encode_index_manifest(lines: Sequence[bytes]) -> bytes:
    return _INDEX_MANIFEST.encode_file(lines)


def decode_index_manifest(data: bytes) -> list[IndexFile]:
    return avro.decode(data, _index_from_record)


def _index_to_record(index: IndexFile) -> AvroRecord:
    ranges = [
        {"f0": name, "f1": place.offset, "f2": place.length, "_CARDINALITY": place.dead_rows}
        for name, place in (index.ranges or {}).items()
    ]
    return {
        "_VERSION": 1,
        "_KIND": 0,
        "_PARTITION": index.bucket.partition,
        "_BUCKET": index.bucket.bucket,
        "_INDEX_TYPE": index.type,
        "_FILE_NAME": index.name,
        "_FILE_SIZE": index.size,
        "_ROW_COUNT": index.rows,
        "_DELETIONS_VECTORS_RANGES": None if index.ranges is None else ranges,
        "_EXTERNAL_PATH": index.external_path,
    }


def _index_from_record(line: AvroRecord) -> IndexFile:
    listed = line.get("_DELETIONS_VECTORS_RANGES")
    ranges = {place["f0"]: VectorRange(place["f1"], place["f2"], place.get("_CARDINALITY")) for place in listed or ()}
    if len({place.offset for place in ranges.values()}) != len(listed or ()):
        raise ValueError(f"{line['_FILE_NAME']} lists a data file or a deletion vector twice")
    # A writer may count the vectors wrongly, so the row count only tells whether there should be any.
    is_vectors = line["_INDEX_TYPE"] == DELETION_VECTORS
    if (ranges and not is_vectors) or (is_vectors and line["_ROW_COUNT"] and not ranges):
        raise ValueError(f"the type and row count of {line['_FILE_NAME']} do not fit its deletion vectors")
    return IndexFile(
        bucket=BucketId(line["_PARTITION"], line["_BUCKET"]),
        type=line["_INDEX_TYPE"],
        name=line["_FILE_NAME"],
        size=line["_FILE_SIZE"],
        rows=line["_ROW_COUNT"],
        ranges=None if listed is None else ranges,
        external_path=line.get("_EXTERNAL_PATH"),
    )
