"""A table's schema, as `schema/schema-N` holds it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import msgspec
import pyarrow as pa

from rtd.errors import CorruptionError, InvalidInputError, UnsupportedError
from rtd.format.json_files import decode_json
from rtd.format.options import TableOptions
from rtd.format.types import Field, parse_field


class _SchemaFile(msgspec.Struct, kw_only=True, omit_defaults=True, rename="camel"):
    """The members of the file, in the order in which they are written."""

    version: int = 1
    id: int
    fields: list[Any]
    highest_field_id: int
    partition_keys: tuple[str, ...]
    primary_keys: tuple[str, ...]
    options: dict[str, Any]
    comment: str | None = None
    time_millis: int | None = None


@dataclass(frozen=True)
class TableSchema:
    """A table's columns, keys and options. An alter makes a new one with the next `id`, and old files keep theirs."""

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
        """The columns whose hash gives a row its bucket."""
        return tuple(map(self.field, self.options.bucket_key or self.key_names))

    @property
    def has_lifts(self) -> bool:
        """Whether other engines see new rows only after a compaction has lifted them out of level 0."""
        return bool(self.key_names) and self.options.hides_level_0

    def encode(self) -> bytes:
        file = _SchemaFile(
            version=3,
            id=self.id,
            fields=[field.to_json() for field in self.fields],
            highest_field_id=self.highest_field_id,
            partition_keys=self.partition_keys,
            primary_keys=self.primary_keys,
            options=dict(self.raw_options),
            comment=self.comment,
            time_millis=self.time_ms,
        )
        return json.dumps(msgspec.to_builtins(file), indent=2).encode()

    @classmethod
    def decode(cls, data: bytes) -> "TableSchema":
        file = decode_json(data, _SchemaFile, "a Paimon schema")
        # Java reads a number or a boolean among the options as its text.
        options = {key: value if isinstance(value, str) else json.dumps(value) for key, value in file.options.items()}
        # Older schema files had other defaults.
        old_format = {"file.format": "orc"} if file.version <= 2 else {}
        old_buckets = {"bucket": "1"} if file.version <= 1 else {}
        return cls(
            id=file.id,
            fields=_columns_of(file),
            highest_field_id=file.highest_field_id,
            partition_keys=file.partition_keys,
            primary_keys=file.primary_keys,
            raw_options=old_format | old_buckets | options,
            comment=file.comment,
            time_ms=file.time_millis or 0,
        )


def _columns_of(file: _SchemaFile) -> tuple[Field, ...]:
    try:
        fields = tuple(map(parse_field, file.fields))
        pa.schema([field.arrow for field in fields])  # This refuses a name that is not valid Unicode.
    except UnsupportedError:  # A type that rtd lacks is no damage.
        raise
    except (InvalidInputError, UnicodeError) as error:
        raise CorruptionError(f"not a Paimon schema: {error}") from error
    if len({field.id for field in fields}) < len(fields):
        raise CorruptionError("two of its columns have the same id")
    if missing := {*file.primary_keys, *file.partition_keys}.difference(field.name for field in fields):
        raise CorruptionError(f"its keys name {min(missing)!r}, which is not one of its columns")
    return fields
