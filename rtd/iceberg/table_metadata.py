"""The JSON file that lists a table's schemas, snapshots and tags, as a frozen value."""

from bisect import bisect_left
from collections.abc import Mapping, Sequence
from operator import attrgetter
from typing import Self

import msgspec
from msgspec.structs import replace

from rtd.format.json_files import decode_json
from rtd.format.schema import TableSchema
from rtd.iceberg.schemas import FIRST_PARTITION_ID, Json, partition_fields_json, schema_json

MAIN_BRANCH = "main"

# Paimon numbers its own columns and the parts of arrays and maps far above a table's columns. ClickHouse refuses a file
# with an id above this figure, so it is the highest that Iceberg allows.
_LAST_COLUMN_ID = 2147483447

_id_of = attrgetter("snapshot_id")


class Snapshot(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="kebab"):
    """Its id and its sequence number are both the id of the Paimon snapshot that has the same rows."""

    snapshot_id: int
    parent_snapshot_id: int | None = None
    sequence_number: int
    timestamp_ms: int
    manifest_list: str
    summary: dict[str, str]
    schema_id: int
    first_row_id: int | None = None
    added_rows: int | None = None


class _Reference(msgspec.Struct, frozen=True, rename="kebab"):
    snapshot_id: int
    type: str


class _LogLine(msgspec.Struct, frozen=True, rename="kebab"):
    timestamp_ms: int
    snapshot_id: int


class TableMetadata(msgspec.Struct, frozen=True, kw_only=True, omit_defaults=True, rename="kebab"):
    """`snapshot_log` is the history that is kept. `snapshots` has those and the tagged ones, by rising id.

    The optional log of earlier metadata files is left out, since few of those are kept. Given one, DuckDB would go by
    it, and fail in a transaction that is older.
    """

    format_version: int
    table_uuid: str
    location: str
    last_sequence_number: int
    last_updated_ms: int
    last_column_id: int
    current_schema_id: int
    schemas: tuple[Json, ...]
    default_spec_id: int
    partition_specs: tuple[Json, ...]
    last_partition_id: int
    default_sort_order_id: int
    sort_orders: tuple[Json, ...]
    properties: dict[str, str]
    current_snapshot_id: int | None = None
    next_row_id: int | None = None
    refs: dict[str, _Reference]
    snapshots: tuple[Snapshot, ...]
    snapshot_log: tuple[_LogLine, ...]

    @classmethod
    def empty(cls, schema: TableSchema, format_version: int, uuid: str, location: str) -> Self:
        return cls(
            format_version=format_version,
            table_uuid=uuid,
            location=location,
            last_sequence_number=0,
            last_updated_ms=0,
            last_column_id=_LAST_COLUMN_ID,
            current_schema_id=schema.id,
            schemas=(schema_json(schema),),
            default_spec_id=0,
            partition_specs=({"spec-id": 0, "fields": partition_fields_json(schema)},),
            last_partition_id=FIRST_PARTITION_ID - 1 + len(schema.partition_keys),
            default_sort_order_id=0,
            sort_orders=({"order-id": 0, "fields": []},),
            properties={},
            next_row_id=0 if format_version > 2 else None,
            refs={},
            snapshots=(),
            snapshot_log=(),
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        return decode_json(data, cls, "Iceberg's table metadata")

    def encode(self) -> bytes:
        return msgspec.json.encode(self)

    @property
    def current(self) -> Snapshot | None:
        return self.snapshot(self.current_snapshot_id)

    @property
    def tags(self) -> dict[str, int]:
        return {name: ref.snapshot_id for name, ref in self.refs.items() if name != MAIN_BRANCH}

    def snapshot(self, snapshot_id: int | None) -> Snapshot | None:
        at = bisect_left(self.snapshots, snapshot_id or 0, key=_id_of)
        return next((snapshot for snapshot in self.snapshots[at : at + 1] if snapshot.snapshot_id == snapshot_id), None)

    def with_current_schema(self, schema: TableSchema) -> Self:
        return replace(self._with_schema(schema), current_schema_id=schema.id)

    def with_current(self, snapshot: Snapshot) -> Self:
        """Java refuses a log whose times fall, so the history ends where a wrong clock was put back."""
        log = self.snapshot_log
        if log and log[-1].timestamp_ms > snapshot.timestamp_ms:
            log = ()
        return replace(
            self._with_snapshot(snapshot),
            current_snapshot_id=snapshot.snapshot_id,
            last_sequence_number=snapshot.sequence_number,
            refs={**self.refs, MAIN_BRANCH: _Reference(snapshot.snapshot_id, "branch")},
            snapshot_log=(*log, _LogLine(snapshot.timestamp_ms, snapshot.snapshot_id)),
        )

    def with_past(self, snapshot: Snapshot, schema: TableSchema) -> Self:
        """Add a snapshot that is no part of the history. It stays only if it is tagged."""
        return self._with_schema(schema)._with_snapshot(snapshot)

    def with_tags(self, tags: Mapping[str, int]) -> Self:
        branches = {name: ref for name, ref in self.refs.items() if name == MAIN_BRANCH}
        return replace(self, refs=branches | {name: _Reference(tagged, "tag") for name, tagged in tags.items()})

    def with_history(self, oldest_id: int, count_max: int) -> Self:
        """Keep the newest snapshots, from this one on. Those that are current or tagged stay in any case.

        Nobody else may decide what is kept. An engine's expiry or purge would delete Paimon's data files.
        """
        oldest_id = min(oldest_id, self.current_snapshot_id or 0)
        log = tuple(line for line in self.snapshot_log[-count_max:] if line.snapshot_id >= oldest_id)
        kept = {line.snapshot_id for line in log} | {ref.snapshot_id for ref in self.refs.values()}
        snapshots = tuple(snapshot for snapshot in self.snapshots if snapshot.snapshot_id in kept)
        schemas = self._schemas_of(snapshots)
        properties = self.properties | {"gc.enabled": "false"}
        return replace(self, snapshot_log=log, snapshots=snapshots, schemas=schemas, properties=properties)

    def updated_at(self, now_ms: int) -> Self:
        return replace(self, last_updated_ms=max([now_ms, *(line.timestamp_ms for line in self.snapshot_log[-1:])]))

    def _schemas_of(self, snapshots: Sequence[Snapshot]) -> tuple[Json, ...]:
        in_use = {self.current_schema_id, *(snapshot.schema_id for snapshot in snapshots)}
        return tuple(schema for schema in self.schemas if schema["schema-id"] in in_use)

    def _with_schema(self, schema: TableSchema) -> Self:
        if any(known["schema-id"] == schema.id for known in self.schemas):
            return self
        schemas = sorted((*self.schemas, schema_json(schema)), key=lambda known: known["schema-id"])
        return replace(self, schemas=tuple(schemas))

    def _with_snapshot(self, snapshot: Snapshot) -> Self:
        snapshots = sorted((*self.snapshots, snapshot), key=_id_of)
        next_row_id = None if self.next_row_id is None else self.next_row_id + (snapshot.added_rows or 0)
        return replace(self, snapshots=tuple(snapshots), next_row_id=next_row_id)
