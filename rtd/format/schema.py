"""A table's schema, as `schema/schema-N` holds it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property

import pyarrow as pa

from rtd.errors import CorruptionError, InvalidInputError
from rtd.format.options import TableOptions
from rtd.format.types import Field, parse_field


@dataclass(frozen=True)
class TableSchema:
    id: int
    fields: tuple[Field, ...]
    highest_field_id: int
    partition_keys: tuple[str, ...]
    primary_keys: tuple[str, ...]
    raw_options: Mapping[str, str]
    comment: str | None = None
    time_ms: int = 0

    @cached_property
    def options(self) -> TableOptions:
        return TableOptions(self.raw_options)

    @cached_property
    def arrow(self) -> pa.Schema:
        return pa.schema([field.arrow for field in self.fields])

    @cached_property
    def by_name(self) -> Mapping[str, Field]:
        return {field.name: field for field in self.fields}

    @cached_property
    def by_id(self) -> Mapping[int, Field]:
        return {field.id: field for field in self.fields}

    def field(self, name: str) -> Field:
        if name not in self.by_name:
            raise InvalidInputError(f"there is no column {name!r}; the columns are {', '.join(self.by_name)}")
        return self.by_name[name]

    @cached_property
    def partition_fields(self) -> tuple[Field, ...]:
        return tuple(map(self.field, self.partition_keys))

    @cached_property
    def key_names(self) -> tuple[str, ...]:
        """The primary key without the partition columns: what a bucket's files are sorted by."""
        return tuple(name for name in self.primary_keys if name not in self.partition_keys)

    @cached_property
    def key_fields(self) -> tuple[Field, ...]:
        return tuple(map(self.field, self.key_names))

    @cached_property
    def bucket_fields(self) -> tuple[Field, ...]:
        return tuple(map(self.field, self.options.bucket_key or self.key_names))

    @property
    def has_lifts(self) -> bool:
        """Whether other engines see new rows only after a compaction has lifted them out of level 0."""
        return bool(self.key_names) and self.options.hides_level_0

    def encode(self) -> bytes:
        document = {
            "version": 3,
            "id": self.id,
            "fields": [field.to_json() for field in self.fields],
            "highestFieldId": self.highest_field_id,
            "partitionKeys": self.partition_keys,
            "primaryKeys": self.primary_keys,
            "options": dict(self.raw_options),
            **({} if self.comment is None else {"comment": self.comment}),
            "timeMillis": self.time_ms,
        }
        return json.dumps(document, indent=2).encode()

    @classmethod
    def decode(cls, data: bytes) -> "TableSchema":
        try:
            document = json.loads(data)
            version = document.get("version") or 1
            # Older schema files had other defaults.
            implied = ({"file.format": "orc"} if version <= 2 else {}) | ({"bucket": "1"} if version <= 1 else {})
            return cls(
                id=document["id"],
                fields=tuple(map(parse_field, document["fields"])),
                highest_field_id=document["highestFieldId"],
                partition_keys=tuple(document["partitionKeys"]),
                primary_keys=tuple(document["primaryKeys"]),
                raw_options=implied | document["options"],
                comment=document.get("comment"),
                time_ms=document.get("timeMillis") or 0,
            )
        except (json.JSONDecodeError, UnicodeError, AttributeError, KeyError, TypeError) as error:
            raise CorruptionError(f"not a Paimon schema: {error!r}") from error
