"""Real-time progress: the file that the snapshot property `realtime.offsets` names, as Paimon C++ writes it."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from rtd.errors import CorruptionError
from rtd.format.buckets import BucketId
from rtd.format.partitions import partition_texts, partition_values
from rtd.format.schema import TableSchema

OFFSETS_PROPERTY = "realtime.offsets"
CLIENTS_PROPERTY = "rtd.clients"
"""It can be large, so it is stored as a further member of this file, and not in the snapshot."""
_VERSION = 1


class PartitionBucket(NamedTuple):
    """A bucket by name. `partition` pairs each partition column with its value as text, in order of column name."""

    partition: tuple[tuple[str, str], ...]
    bucket: int

    def __str__(self) -> str:
        return "/".join([*(f"{name}={text}" for name, text in self.partition), f"bucket-{self.bucket}"])


def name_bucket(schema: TableSchema, bucket: BucketId) -> PartitionBucket:
    """Folders may be shared, but names must differ: blank strings stay as they are, and only null is the default."""
    texts = partition_texts(schema, bucket.partition)
    like_default = re.compile(r"\\*" + re.escape(schema.options.default_partition))
    for name, value in partition_values(schema, bucket.partition).items():
        if value is not None:
            text = value if isinstance(value, str) else texts[name]
            texts[name] = "\\" + text if like_default.fullmatch(text) else text
    return PartitionBucket(tuple(sorted(texts.items())), bucket.bucket)


@dataclass(frozen=True)
class DurableOffsets:
    """Where a replay starts: every row below a bucket's offset is committed."""

    buckets: Mapping[PartitionBucket, int] = field(default_factory=dict)
    floor: int = 0
    """With table-wide offsets, the point that every bucket has reached, listed or not."""

    def of(self, bucket: PartitionBucket) -> int:
        return max(self.buckets.get(bucket, 0), self.floor)

    @cached_property
    def end(self) -> int:
        """The first offset that no bucket has committed."""
        return max(self.floor, *self.buckets.values(), 0)

    def covers(self, other: "DurableOffsets") -> bool:
        return self.floor >= other.floor and all(self.of(bucket) >= end for bucket, end in other.buckets.items())


def encode_offsets(buckets: Mapping[PartitionBucket, int], clients: str | None = None) -> bytes:
    entries = [{"partition": dict(key.partition), "bucket": key.bucket, "offset": end} for key, end in buckets.items()]
    extra = {} if clients is None else {CLIENTS_PROPERTY: clients}
    return json.dumps({"version": _VERSION, "offsets": entries, **extra}).encode()


def decode_offsets(data: bytes) -> tuple[dict[PartitionBucket, int], dict[str, str]]:
    """The offsets, and the properties that are stored with them."""
    try:
        document = json.loads(data)
        entries = document["offsets"]
        buckets = {
            PartitionBucket(tuple(sorted(entry["partition"].items())), entry["bucket"]): entry["offset"]
            for entry in entries
        }
        sound = all(
            key.bucket >= 0 and end >= 0 and all(isinstance(text, str) for _, text in key.partition)
            for key, end in buckets.items()
        )
        if document["version"] != _VERSION or len(buckets) != len(entries) or not sound:
            raise ValueError("another version, a repeated bucket or a wrong value")
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise CorruptionError(f"not a file of real-time offsets: {error!r}") from error
    return buckets, {key: str(document[key]) for key in (CLIENTS_PROPERTY,) if key in document}
