"""A snapshot, and the file of real-time offsets that its property `realtime.offsets` names.

A commit takes effect at the moment that `snapshot/snapshot-N` appears. A tag is a copy of such a file. The offsets
say how far the commit reaches in each bucket, and are written as Paimon C++ writes them.
"""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Annotated, Literal, NamedTuple

import msgspec

from rtd.errors import CorruptionError
from rtd.format.buckets import BucketId, partition_texts, partition_values
from rtd.format.json_files import decode_json
from rtd.format.schema import TableSchema

OFFSETS_PROPERTY = "realtime.offsets"
CLIENTS_PROPERTY = "rtd.clients"
"""This property can be large, so it is stored as a further member of the file of offsets, and not in the snapshot."""


class Snapshot(msgspec.Struct, frozen=True, kw_only=True, rename="camel"):
    """The members of the file, in the order in which they are written."""

    id: int
    schema_id: int
    base_list: str = msgspec.field(name="baseManifestList")
    """The list of the manifests that add up to the table as it was before this commit."""
    delta_list: str = msgspec.field(name="deltaManifestList")
    """The list of the manifests that this commit added."""
    changelog_list: str | None = msgspec.field(name="changelogManifestList", default=None)
    index_manifest: str | None = None
    commit_user: str
    commit_identifier: int
    kind: str = msgspec.field(name="commitKind")
    """APPEND, COMPACT or OVERWRITE. Other engines have further kinds."""
    time_ms: int = msgspec.field(name="timeMillis")
    total_rows: int | None = msgspec.field(name="totalRecordCount", default=None)
    delta_rows: int | None = msgspec.field(name="deltaRecordCount", default=None)
    changelog_rows: int | None = msgspec.field(name="changelogRecordCount", default=None)
    watermark: int | None = None
    statistics: str | None = None
    properties: Mapping[str, str] = {}

    def encode(self) -> bytes:
        members = {key: value for key, value in msgspec.to_builtins(self).items() if value is not None}
        return json.dumps({"version": 3, **members}, indent=2).encode()

    @classmethod
    def decode(cls, data: bytes) -> "Snapshot":
        return decode_json(data, cls, "a Paimon snapshot", checked_keys=_SNAPSHOT_KEYS)


_SNAPSHOT_KEYS = [member.encode_name for member in msgspec.structs.fields(Snapshot)]


class PartitionBucket(NamedTuple):
    """A bucket by name. `partition` pairs each partition column with its value as text, in order of column name."""

    partition: tuple[tuple[str, str], ...]
    bucket: int

    def __str__(self) -> str:
        return "/".join([*(f"{name}={text}" for name, text in self.partition), f"bucket-{self.bucket}"])


def name_bucket(schema: TableSchema, bucket: BucketId) -> PartitionBucket:
    """A bucket's name in the file of offsets.

    Null and blank values share a folder, but their names must differ. So only null gets the default partition's name,
    and a value that is spelled like that name gets a backslash in front.
    """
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
        """Whether every row that `other` has committed is committed here too."""
        return self.floor >= other.floor and all(self.of(bucket) >= end for bucket, end in other.buckets.items())


class _BucketOffset(msgspec.Struct):
    partition: dict[str, str]
    bucket: Annotated[int, msgspec.Meta(ge=0)]
    offset: Annotated[int, msgspec.Meta(ge=0)]


class _OffsetsFile(msgspec.Struct, omit_defaults=True):
    version: Literal[1]
    offsets: list[_BucketOffset]
    clients: str | None = msgspec.field(name=CLIENTS_PROPERTY, default=None)


def encode_offsets(buckets: Mapping[PartitionBucket, int], clients: str | None = None) -> bytes:
    entries = [_BucketOffset(dict(key.partition), key.bucket, end) for key, end in buckets.items()]
    return json.dumps(msgspec.to_builtins(_OffsetsFile(1, entries, clients))).encode()


def decode_offsets(data: bytes) -> tuple[dict[PartitionBucket, int], dict[str, str]]:
    """The offsets, and the properties that are stored with them."""
    file = decode_json(data, _OffsetsFile, "a file of real-time offsets")
    buckets = {
        PartitionBucket(tuple(sorted(entry.partition.items())), entry.bucket): entry.offset for entry in file.offsets
    }
    if len(buckets) != len(file.offsets):
        raise CorruptionError("it gives two offsets for one bucket")
    return buckets, {} if file.clients is None else {CLIENTS_PROPERTY: file.clients}
