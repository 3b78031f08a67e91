"""Manifests, which add and delete data files, and the lists that name them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import NamedTuple

from rtd.format import avro
from rtd.format.avro import AvroRecord, array, optional
from rtd.format.binary_row import decode_row
from rtd.format.buckets import BucketId
from rtd.format.schema import TableSchema
from rtd.format.stats import Stats, measure
from rtd.format.types import from_stored

_VERSION = 2
_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)


@dataclass(frozen=True, slots=True)
class DataFile:
    """What a manifest says about one data file. The keys are binary rows."""

    name: str
    size: int
    rows: int
    min_key: bytes
    max_key: bytes
    key_stats: Stats
    value_stats: Stats
    min_sequence: int
    max_sequence: int
    schema_id: int
    level: int
    created_ms: int
    retractions: int | None
    """How many of the rows are deletes or the old halves of updates. Old writers did not count them."""
    source: int | None
    """This is 0 if a write made the file, and 1 if a compaction did."""
    # rtd sets none of the rest, but must repeat them when it deletes or moves another engine's file.
    extra_files: tuple[str, ...] = ()
    embedded_index: bytes | None = None
    value_stats_columns: tuple[str, ...] | None = None
    external_path: str | None = None


class ManifestEntry(NamedTuple):
    """A line of a manifest. It adds a file to a bucket or deletes one, and a change of level takes one of each."""

    adds: bool
    bucket: BucketId
    total_buckets: int
    file: DataFile

    @property
    def identity(self) -> tuple[BucketId, int, str]:
        return self.bucket, self.file.level, self.file.name


@dataclass(frozen=True, slots=True)
class Manifest:
    """A line of a manifest list."""

    name: str
    size: int
    added: int
    deleted: int
    partition_stats: Stats
    schema_id: int


def _stats_type(name: str) -> AvroRecord:
    return avro.record(name, _MIN_VALUES="bytes", _MAX_VALUES="bytes", _NULL_COUNTS=optional(array(optional("long"))))


_FILE_FIELDS = avro.FieldTable(
    DataFile,
    _FILE_NAME=("string", "name"),
    _FILE_SIZE=("long", "size"),
    _ROW_COUNT=("long", "rows"),
    _MIN_KEY=("bytes", "min_key"),
    _MAX_KEY=("bytes", "max_key"),
    _KEY_STATS=(_stats_type("record__FILE__KEY_STATS"), "key_stats"),
    _VALUE_STATS=(_stats_type("record__FILE__VALUE_STATS"), "value_stats"),
    _MIN_SEQUENCE_NUMBER=("long", "min_sequence"),
    _MAX_SEQUENCE_NUMBER=("long", "max_sequence"),
    _SCHEMA_ID=("long", "schema_id"),
    _LEVEL=("int", "level"),
    _EXTRA_FILES=(array("string"), "extra_files"),
    _CREATION_TIME=(optional({"type": "long", "logicalType": "timestamp-millis"}), "created_ms"),
    _DELETE_ROW_COUNT=(optional("long"), "retractions"),
    _EMBEDDED_FILE_INDEX=(optional("bytes"), "embedded_index"),
    _FILE_SOURCE=(optional("int"), "source"),
    _VALUE_STATS_COLS=(optional(array("string")), "value_stats_columns"),
    _EXTERNAL_PATH=(optional("string"), "external_path"),
)
_MANIFEST = avro.paimon_file(
    _VERSION="int",
    _KIND="int",
    _PARTITION="bytes",
    _BUCKET="int",
    _TOTAL_BUCKETS="int",
    _FILE=avro.record(
        "record__FILE", **_FILE_FIELDS.types, _FIRST_ROW_ID=optional("long"), _WRITE_COLS=optional(array("string"))
    ),
)
_LIST_FIELDS = avro.FieldTable(
    Manifest,
    _FILE_NAME=("string", "name"),
    _FILE_SIZE=("long", "size"),
    _NUM_ADDED_FILES=("long", "added"),
    _NUM_DELETED_FILES=("long", "deleted"),
    _PARTITION_STATS=(_stats_type("record__PARTITION_STATS"), "partition_stats"),
    _SCHEMA_ID=("long", "schema_id"),
)
_MANIFEST_LIST = avro.paimon_file(_VERSION="int", **_LIST_FIELDS.types)


def encode_manifest(name: str, entries: Sequence[ManifestEntry], schema: TableSchema) -> tuple[bytes, Manifest]:
    """The bytes of a manifest, and the line that a manifest list gives it."""
    data = _MANIFEST.encode_file([_MANIFEST.encode_record(_entry_to_record(entry)) for entry in entries])
    # Readers skip whole manifests on these figures, so they cover the deletes as well.
    types = [field.type for field in schema.partition_fields]
    partitions = [decode_row(entry.bucket.partition, types) for entry in entries]
    bounds = [measure(from_stored([row[index] for row in partitions], kind), kind) for index, kind in enumerate(types)]
    added = sum(entry.adds for entry in entries)
    return data, Manifest(name, len(data), added, len(entries) - added, Stats.of(bounds, types), schema.id)


def decode_manifest(data: bytes) -> list[ManifestEntry]:
    return avro.decode(data, _entry_from_record)


def encode_manifest_list(manifests: Iterable[Manifest]) -> bytes:
    lines = [{"_VERSION": _VERSION, **_LIST_FIELDS.to_record(manifest)} for manifest in manifests]
    return _MANIFEST_LIST.encode_file([_MANIFEST_LIST.encode_record(line) for line in lines])


def decode_manifest_list(data: bytes) -> list[Manifest]:
    return avro.decode(data, _LIST_FIELDS.from_record)


def cancel_out(entries: Iterable[ManifestEntry]) -> list[ManifestEntry]:
    """Drop each add together with its later delete. A delete whose add lies elsewhere stays."""
    kept: dict[tuple[BucketId, int, str], ManifestEntry] = {}
    for entry in entries:
        if entry.adds or kept.pop(entry.identity, None) is None:
            kept[entry.identity] = entry
    return list(kept.values())


def _entry_to_record(entry: ManifestEntry) -> AvroRecord:
    return {
        "_VERSION": _VERSION,
        "_KIND": 0 if entry.adds else 1,
        "_PARTITION": entry.bucket.partition,
        "_BUCKET": entry.bucket.bucket,
        "_TOTAL_BUCKETS": entry.total_buckets,
        "_FILE": _FILE_FIELDS.to_record(entry.file),
    }


def _entry_from_record(entry: AvroRecord) -> ManifestEntry:
    # fastavro turns the time of creation into a datetime.
    created = (entry["_FILE"].get("_CREATION_TIME") or _EPOCH).replace(tzinfo=UTC)
    created_ms = (created - _EPOCH) // timedelta(milliseconds=1)
    return ManifestEntry(
        adds=entry["_KIND"] == 0,
        bucket=BucketId(entry["_PARTITION"], entry["_BUCKET"]),
        total_buckets=entry["_TOTAL_BUCKETS"],
        file=_FILE_FIELDS.from_record(entry["_FILE"] | {"_CREATION_TIME": created_ms}),
    )
