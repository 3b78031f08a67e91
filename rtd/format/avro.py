"""The Avro containers that hold all three kinds of manifest."""

import io
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import fastavro
import pyarrow as pa

from rtd.errors import CorruptionError, UnsupportedError
from rtd.format.stats import Stats

T = TypeVar("T")
Record = dict[str, Any]

# Nothing splits these files, so a fixed marker serves, and equal records give equal bytes.
_SYNC_MARKER = b"rtd-avro-sync-01"
_BLOCK_RECORDS = 1024


def record(name: str, /, **fields: object) -> Record:
    """A record type. Fields made with `optional` default to null."""
    return {
        "type": "record",
        "name": name,
        "fields": [
            {"name": field, "type": kind, **({"default": None} if isinstance(kind, list) else {})}
            for field, kind in fields.items()
        ],
    }


def optional(kind: object) -> list[object]:
    return ["null", kind]


def array(kind: object) -> Record:
    return {"type": "array", "items": kind}


def stats_type(name: str) -> Record:
    return record(name, _MIN_VALUES="bytes", _MAX_VALUES="bytes", _NULL_COUNTS=optional(array(optional("long"))))


def stats_to_record(stats: Stats) -> Record:
    nulls = None if stats.nulls is None else list(stats.nulls)
    return {"_MIN_VALUES": stats.lows, "_MAX_VALUES": stats.highs, "_NULL_COUNTS": nulls}


def stats_from_record(stats: Record) -> Stats:
    nulls = stats["_NULL_COUNTS"]
    return Stats(stats["_MIN_VALUES"], stats["_MAX_VALUES"], None if nulls is None else tuple(nulls))


_BLOCK = fastavro.parse_schema(record("block", count="long", data="bytes"))


class Container:
    """Encodes files of one record type. The header is made once, since it is most of the work of a small file."""

    def __init__(self, **fields: object) -> None:
        self._schema = fastavro.parse_schema(
            record("record", **fields) | {"namespace": "org.apache.paimon.avro.generated"}
        )
        header = io.BytesIO()
        fastavro.writer(header, self._schema, [], codec="zstandard", sync_marker=_SYNC_MARKER)
        self._header = header.getvalue()

    def encode(self, records: Iterable[Record]) -> bytes:
        return self.join([self.encode_record(item) for item in records])

    def encode_record(self, item: Record) -> bytes:
        out = io.BytesIO()
        fastavro.schemaless_writer(out, self._schema, item)
        return out.getvalue()

    def join(self, encoded: Sequence[bytes]) -> bytes:
        """A file of records that `encode_record` has encoded."""
        out = io.BytesIO()
        out.write(self._header)
        for start in range(0, len(encoded), _BLOCK_RECORDS):
            block = encoded[start : start + _BLOCK_RECORDS]
            data = pa.compress(b"".join(block), "zstd", asbytes=True)
            fastavro.schemaless_writer(out, _BLOCK, {"count": len(block), "data": data})
            out.write(_SYNC_MARKER)
        return out.getvalue()


def decode(data: bytes, convert: Callable[[Any], T]) -> list[T]:
    if data.startswith(b"ORC"):
        raise UnsupportedError("rtd reads Avro manifests only, and this table has manifest.format=orc")
    try:
        items: list[T] = []
        for block in fastavro.block_reader(io.BytesIO(data)):
            items += map(convert, block)
            if block.bytes_.read(1):  # type: ignore[attr-defined]
                raise ValueError("a block has more records than it counts")
        return items
    except Exception as error:  # Avro and its codecs share no base class.
        raise CorruptionError(f"not a Paimon manifest: {error!r}") from error
