"""Manifests, which list data files or delete files, and the list of a snapshot's manifests.

Readers know each field of these Avro files by the number that Iceberg's specification gives it.
"""

import json
import re
from collections.abc import Container, Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

from rtd.format import avro
from rtd.format.avro import AvroRecord, optional
from rtd.format.iceberg_rules import primitive_name
from rtd.format.schema import TableSchema
from rtd.format.types import DataType
from rtd.iceberg.schemas import FIRST_PARTITION_ID, Value, encode_bound, partition_fields_json, schema_json

Partition = tuple[Value, ...]


class Content(IntEnum):
    DATA = 0
    DELETES = 1


class _Status(IntEnum):
    EXISTING = 0
    ADDED = 1
    DELETED = 2


class Entry(NamedTuple):
    """A line of a manifest: a data file, a deletion vector, or a file of position deletes."""

    path: str
    partition: Partition
    rows: int
    size: int
    """For a deletion vector, this is only its share of the file."""
    snapshot_id: int
    """The snapshot that added it, which is also its sequence number."""
    encoded: bytes
    """All that describes the file. It is kept, so that rewriting a manifest encodes next to nothing."""
    first_row_id: int | None = None


@dataclass(frozen=True)
class Manifest:
    """A manifest that has been written, with its line in the list and its live entries."""

    line: AvroRecord
    entries: tuple[Entry, ...]

    @property
    def content(self) -> Content:
        return Content(self.line["content"])

    @property
    def has_removals(self) -> bool:
        return bool(self.line["deleted_files_count"])

    @cached_property
    def paths(self) -> frozenset[str]:
        return frozenset(entry.path for entry in self.entries)

    @cached_property
    def size(self) -> int:
        return sum(entry.size for entry in self.entries)

    @cached_property
    def rows(self) -> int:
        return sum(entry.rows for entry in self.entries)


def _record(name: str, /, **fields: tuple[int, object]) -> AvroRecord:
    """The schema of a record, whose fields are each given as their id and their type."""
    record = avro.record(name, **{key: kind for key, (_, kind) in fields.items()})
    return record | {"fields": [field | {"field-id": fields[field["name"]][0]} for field in record["fields"]]}


def _list(element_id: int, kind: object) -> list[object]:
    return optional(avro.array(kind) | {"element-id": element_id})


def _by_column(key_id: int, kind: str) -> list[object]:
    pair = _record(f"k{key_id}_v{key_id + 1}", key=(key_id, "int"), value=(key_id + 1, kind))
    return optional(avro.array(pair) | {"logicalType": "map"})


_ENTRY_FIELDS: dict[str, tuple[int, object]] = {
    "status": (0, "int"),
    "snapshot_id": (1, optional("long")),
    "sequence_number": (3, optional("long")),
    "file_sequence_number": (4, optional("long")),
}
_ROW_ID_FIELD: dict[str, tuple[int, object]] = {"first_row_id": (142, optional("long"))}
_ENTRY_HEAD = avro.RecordType(_record("head", **_ENTRY_FIELDS))
_ENTRY_TAIL = avro.RecordType(_record("tail", **_ROW_ID_FIELD))


def _file_fields(partition: AvroRecord, format_version: int) -> dict[str, tuple[int, object]]:
    fields: dict[str, tuple[int, object]] = {
        "content": (134, "int"),
        "file_path": (100, "string"),
        "file_format": (101, "string"),
        "partition": (102, partition),
        "record_count": (103, "long"),
        "file_size_in_bytes": (104, "long"),
        "column_sizes": (108, _by_column(117, "long")),
        "value_counts": (109, _by_column(119, "long")),
        "null_value_counts": (110, _by_column(121, "long")),
        "nan_value_counts": (137, _by_column(138, "long")),
        "lower_bounds": (125, _by_column(126, "bytes")),
        "upper_bounds": (128, _by_column(129, "bytes")),
        "key_metadata": (131, optional("bytes")),
        "split_offsets": (132, _list(133, "long")),
        "equality_ids": (135, _list(136, "int")),
        "sort_order_id": (140, optional("int")),
        "referenced_data_file": (143, optional("string")),
    }
    if format_version > 2:
        fields |= {"content_offset": (144, optional("long")), "content_size_in_bytes": (145, optional("long"))}
    return fields


def _list_type(format_version: int) -> avro.FileType:
    summary = _record(
        "r508",
        contains_null=(509, "boolean"),
        contains_nan=(518, optional("boolean")),
        lower_bound=(510, optional("bytes")),
        upper_bound=(511, optional("bytes")),
    )
    line = _record(
        "manifest_file",
        manifest_path=(500, "string"),
        manifest_length=(501, "long"),
        partition_spec_id=(502, "int"),
        content=(517, "int"),
        sequence_number=(515, "long"),
        min_sequence_number=(516, "long"),
        added_snapshot_id=(503, "long"),
        added_files_count=(504, "int"),
        existing_files_count=(505, "int"),
        deleted_files_count=(506, "int"),
        added_rows_count=(512, "long"),
        existing_rows_count=(513, "long"),
        deleted_rows_count=(514, "long"),
        partitions=(507, _list(508, summary)),
        key_metadata=(519, optional("bytes")),
        **({"first_row_id": (520, optional("long"))} if format_version > 2 else {}),
    )
    return avro.FileType(line, "deflate")


def _partition_type(kind: DataType, number: int) -> object:
    match name := primitive_name(kind.arrow):
        case "date":
            return {"type": "int", "logicalType": "date"}
        case "timestamp" | "timestamptz":
            return {"type": "long", "logicalType": "timestamp-micros", "adjust-to-utc": name == "timestamptz"}
        case _ if kind.root == "DECIMAL":
            fixed = {"type": "fixed", "name": f"decimal_{number}", "size": _decimal_bytes(kind)}
            return fixed | {"logicalType": "decimal", "precision": kind.precision, "scale": kind.scale}
    return name


def _decimal_bytes(kind: DataType) -> int:
    return int(10**kind.precision).bit_length() // 8 + 1


def _avro_name(name: str, taken: Container[str]) -> str:
    """Avro allows few characters in a name. Iceberg's libraries spell any other as `_x` and its code."""
    escaped = re.sub(r"[^A-Za-z0-9_]", lambda match: f"_x{ord(match[0]):X}", name)
    while escaped[0].isdigit() or escaped in taken:
        escaped = f"_{escaped}"
    return escaped


class ManifestFormat:
    """Encodes and decodes the manifests of one schema, in one version of the format. It never changes."""

    def __init__(self, schema: TableSchema, format_version: int) -> None:
        self.schema = schema
        self.format_version = format_version
        self._partition_types: dict[str, DataType] = {}
        for column in schema.partition_fields:
            self._partition_types[_avro_name(column.name, self._partition_types)] = column.type
        numbered = enumerate(self._partition_types.items(), FIRST_PARTITION_ID)
        partition = {name: (number, optional(_partition_type(kind, number))) for number, (name, kind) in numbered}
        file = _file_fields(_record("r102", **partition), format_version)
        self._file = avro.RecordType(_record("r2", **file))
        # A record is its fields one after another. So with the row id last, an entry is a head, the file and a tail.
        whole_file = _record("r2", **file, **(_ROW_ID_FIELD if format_version > 2 else {}))
        self._manifest = avro.FileType(_record("manifest_entry", **_ENTRY_FIELDS, data_file=(2, whole_file)), "deflate")
        self._list = _list_type(format_version)
        self._header = {
            "schema": json.dumps(schema_json(schema)),
            "schema-id": str(schema.id),
            "partition-spec": json.dumps(partition_fields_json(schema)),
            "partition-spec-id": "0",
            "format-version": str(format_version),
        }

    def entry(self, file: AvroRecord, partition: Partition, snapshot_id: int) -> Entry:
        """`file` has the fields of Iceberg's `data_file`, but for the partition."""
        values = {
            name: int(value).to_bytes(_decimal_bytes(kind), signed=True)
            if kind.root == "DECIMAL" and value is not None
            else value
            for (name, kind), value in zip(self._partition_types.items(), partition, strict=True)
        }
        size = file.get("content_size_in_bytes") or file["file_size_in_bytes"]
        encoded = self._file.encode_record(file | {"partition": values})
        return Entry(file["file_path"], partition, file["record_count"], size, snapshot_id, encoded)

    def encode_manifest(
        self,
        path: str,
        content: Content,
        snapshot_id: int,
        live: Sequence[Entry],
        removed: Sequence[Entry],
        first_row_id: int | None,
    ) -> tuple[bytes, Manifest]:
        """The bytes of a snapshot's new manifest. The rows that it adds are numbered from `first_row_id`."""
        added = [entry for entry in live if entry.snapshot_id == snapshot_id]
        existing = [entry for entry in live if entry.snapshot_id != snapshot_id]
        records = [
            *(self._encode_entry(entry, _Status.ADDED, snapshot_id) for entry in added),
            *(self._encode_entry(entry, _Status.EXISTING, entry.snapshot_id) for entry in existing),
            *(self._encode_entry(entry, _Status.DELETED, snapshot_id) for entry in removed),
        ]
        data = self._manifest.encode_file(records, self._header | {"content": content.name.lower()})
        line = {
            "manifest_path": path,
            "manifest_length": len(data),
            "partition_spec_id": 0,
            "content": content.value,
            "sequence_number": snapshot_id,
            "min_sequence_number": min((entry.snapshot_id for entry in live), default=snapshot_id),
            "added_snapshot_id": snapshot_id,
            "partitions": self._summaries({entry.partition for entry in (*live, *removed)}),
            "first_row_id": first_row_id,
        }
        for status, entries in (("added", added), ("existing", existing), ("deleted", removed)):
            line[f"{status}_files_count"] = len(entries)
            line[f"{status}_rows_count"] = sum(entry.rows for entry in entries)
        return data, Manifest(line, _with_row_ids([*added, *existing], first_row_id))

    def decode_manifest(self, line: AvroRecord, data: bytes) -> Manifest:
        def entry(record: AvroRecord) -> Entry:
            file = record["data_file"]
            values = file["partition"].values()
            partition = tuple(int.from_bytes(v, signed=True) if isinstance(v, bytes) else v for v in values)
            return self.entry(file, partition, record["sequence_number"])._replace(
                first_row_id=file.get("first_row_id")
            )

        return Manifest(line, _with_row_ids([entry(record) for record in live_records(data)], line.get("first_row_id")))

    def encode_list(self, manifests: Sequence[Manifest], header: dict[str, str]) -> bytes:
        lines = [self._list.encode_record(manifest.line) for manifest in manifests]
        return self._list.encode_file(lines, header | {"format-version": str(self.format_version)})

    def _encode_entry(self, entry: Entry, status: _Status, snapshot_id: int) -> bytes:
        sequence = entry.snapshot_id
        head = {"status": status.value, "snapshot_id": snapshot_id}
        head |= {"sequence_number": sequence, "file_sequence_number": sequence}
        tail = _ENTRY_TAIL.encode_record({"first_row_id": entry.first_row_id}) if self.format_version > 2 else b""
        return _ENTRY_HEAD.encode_record(head) + entry.encoded + tail

    def _summaries(self, partitions: set[Partition]) -> list[AvroRecord]:
        summaries = []
        for index, kind in enumerate(self._partition_types.values()):
            values = [partition[index] for partition in partitions]
            known = [value for value in values if value is not None]
            summary: AvroRecord = {"contains_null": len(known) < len(values), "contains_nan": False}
            if known:
                summary |= {
                    "lower_bound": encode_bound(min(known), kind),
                    "upper_bound": encode_bound(max(known), kind),
                }
            summaries.append(summary)
        return summaries


def _with_row_ids(entries: Sequence[Entry], first_row_id: int | None) -> tuple[Entry, ...]:
    """The entries with the row ids that readers give them: those that have none follow on from the manifest's."""
    numbered = []
    for entry in entries:
        if first_row_id is not None and entry.first_row_id is None:
            entry = entry._replace(first_row_id=first_row_id)
            first_row_id += entry.rows
        numbered.append(entry)
    return tuple(numbered)


def decode_list(data: bytes) -> list[AvroRecord]:
    return avro.decode_plain(data)


def live_records(data: bytes) -> list[AvroRecord]:
    """A manifest's entries, without those that only record a removal."""
    return [record for record in avro.decode_plain(data) if record["status"] != _Status.DELETED]
