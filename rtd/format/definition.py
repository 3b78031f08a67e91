"""Making a new table's schema from its definition, and the checks that every schema of ours must pass."""

import difflib
import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.format.iceberg_rules import table_obstacles
from rtd.format.kinds import KEY_PREFIX, KIND_COLUMN, OFFSET_COLUMN, REALTIME_OFFSET, SEQUENCE_NUMBER, VALUE_KIND
from rtd.format.options import ICEBERG, IDENTITY, TableOptions
from rtd.format.retention import check_retention
from rtd.format.schema import TableSchema
from rtd.format.support import write_obstacle
from rtd.format.tagging import check_tagging
from rtd.format.types import NESTING_MAX, DataType, Field, parse_field

COLUMNS_MAX = 4096
BUCKETS_MAX = 16384
_NAME_LENGTH_MAX = 256
_UNMERGED_RUNS = 10
_SPARE_LEVELS = 10
_RESERVED = (SEQUENCE_NUMBER, VALUE_KIND, REALTIME_OFFSET, KIND_COLUMN, OFFSET_COLUMN, "_LEVEL", "_ROW_ID", "rowkind")


@dataclass(frozen=True)
class TableDefinition:
    fields: tuple[Field, ...]
    primary_key: tuple[str, ...] = ()
    partition_by: tuple[str, ...] = ()
    options: Mapping[str, str] = field(default_factory=dict)
    defaults: Mapping[str, str] = field(default_factory=dict)
    """The daemon's options for a new table. `options` beat them, and a table that exists need not have them."""

    @classmethod
    def from_json(cls, document: object) -> "TableDefinition":
        if not isinstance(document, dict) or not isinstance(document.get("columns"), list):
            raise InvalidInputError('a table is defined like {"columns": [{"name": "id", "type": "BIGINT"}]}')
        if unknown := document.keys() - {"columns", "primary_key", "partition_by", "options"}:
            raise InvalidInputError(
                f"{min(unknown, key=str)!r} is not one of columns, primary_key, partition_by, options"
            )
        options = document.get("options") or {}
        if not isinstance(options, dict) or not all(isinstance(value, str | int) for value in options.values()):
            raise InvalidInputError('"options" must map names to strings, like {"bucket": "8"}')
        return cls(
            tuple(map(parse_field, document["columns"])),
            _name_list(document, "primary_key"),
            _name_list(document, "partition_by"),
            {key: value if isinstance(value, str) else str(value).lower() for key, value in options.items()},
        )

    def to_json(self) -> dict[str, Any]:
        return {
            "columns": [column_json(column) for column in self.fields],
            "primary_key": list(self.primary_key),
            "partition_by": list(self.partition_by),
            "options": dict(self.options),
        }

    def to_schema(self, identity: str, now_ms: int) -> TableSchema:
        """The first schema of a new table.

        `identity` replaces any that the options hold, as they do when a user sends back another table's description.
        """
        options = {**self.default_options(), **self.defaults, **self.options, IDENTITY: identity}
        # Snowflake refuses an Iceberg field whose id is 0. Paimon's readers take any ids, as after a column's drop.
        ids = itertools.count(1 if TableOptions(options).iceberg else 0)
        fields = []
        for column in self.fields:
            number = next(ids)
            kind = column.type.numbered(ids)
            required = column.name in self.primary_key
            fields.append(replace(column, id=number, type=replace(kind, nullable=False) if required else kind))
        schema = TableSchema(
            0, tuple(fields), next(ids) - 1, self.partition_by, self.primary_key, options, None, now_ms
        )
        refuse_unknown_options(schema.options)
        check_schema(schema)
        return schema

    def difference(self, existing: TableSchema, original: TableSchema | None = None) -> str | None:
        """How a table is not what this asks for. Options left out here may have any value there.

        The columns, and each option, may be as they are now or as the table was created, so that a program that begins
        by creating its table still starts after an alter.
        """
        for now, then in zip(self._comparisons(existing), self._comparisons(original or existing), strict=True):
            what, asked, found = now
            if asked not in (found, then[-1]):
                return f"it has {what} ({', '.join(found)}), not ({', '.join(asked)})"
        return None

    def _comparisons(self, existing: TableSchema) -> list[tuple[str, tuple[str, ...], tuple[str, ...]]]:
        """Each thing that this asks for: its name, what is asked, and what the schema has."""
        wanted = self.to_schema("", 0)
        comparisons = [
            ("primary key", wanted.primary_keys, existing.primary_keys),
            ("columns", _spelled_columns(wanted), _spelled_columns(existing)),
            ("partition columns", wanted.partition_keys, existing.partition_keys),
        ]
        for key, value in self.options.items():
            if key != IDENTITY:
                comparisons.append((key, (value,), (stated_option(existing, key, "(unset)"),)))
        return comparisons

    def default_options(self) -> dict[str, str]:
        given = TableOptions(self.options)
        # Java 0.9 takes ORC when the format is not stated.
        defaults = {"bucket": "4" if self.primary_key or given.bucket_key else "-1", "file.format": "parquet"}
        if self.primary_key and given.merge_engine == "deduplicate" and not given.sequence_fields:
            defaults["deletion-vectors.enabled"] = "true"
        if self.primary_key and TableOptions({**defaults, **self.options}).hides_level_0:
            # No reader merges these runs, so more of them cost little and save much rewriting.
            defaults["num-sorted-run.compaction-trigger"] = str(_UNMERGED_RUNS)
            # Each commit takes a level of its own. Spare ones let commits go on during a long compaction.
            trigger = TableOptions({**defaults, **self.options}).compaction_trigger
            defaults["num-levels"] = str(trigger + 1 + _SPARE_LEVELS)
        return defaults


def stated_option(schema: TableSchema, key: str, unset: str) -> str:
    """An option as a repeated creation must state it. One that opts out of Iceberg also fits a table from before."""
    return schema.raw_options.get(key, "off" if key == ICEBERG else unset)


def column_json(column: Field) -> dict[str, Any]:
    return {key: value for key, value in column.to_json().items() if key != "id"}


def check_schema(schema: TableSchema, earlier: TableSchema | None = None) -> None:
    """Raise unless rtd can write this table and other engines can read it.

    Other engines take some definitions that rtd does not, such as an option that has no effect on the table. Whatever
    of that kind the `earlier` schema had already does not keep it from being altered.
    """
    if not schema.fields:
        raise InvalidInputError("a table needs at least one column")
    if sum(1 for column in schema.fields for _ in column.type.walk()) > COLUMNS_MAX:
        raise TooLargeError(f"the table passes the limit of {COLUMNS_MAX} columns, nested ones included")
    _check_names(schema.fields)
    for column in schema.fields:
        if _depth(column.type) > NESTING_MAX:
            raise TooLargeError(
                f"column {column.name!r} passes the limit of {NESTING_MAX} levels, of which a map takes two"
            )
    options = schema.options
    if options.faults:
        raise InvalidInputError(options.faults[0])
    inherited = {str(fault) for fault in _faults(earlier)} if earlier else set()
    for fault in _faults(schema):
        if str(fault) not in inherited:
            raise fault
    if earlier is None or earlier.options.buckets != options.buckets:
        _check_buckets(schema)
    if options.snapshots_min > options.snapshots_max:
        raise InvalidInputError("snapshot.num-retained.min (10 by default) is above snapshot.num-retained.max")
    check_retention(schema)
    check_tagging(schema)
    if obstacle := write_obstacle(schema):
        raise UnsupportedError(obstacle)


def _faults(schema: TableSchema) -> Iterator[InvalidInputError]:
    for name in schema.by_name:
        if name in _RESERVED or name.startswith(KEY_PREFIX):
            yield InvalidInputError(f"the column name {name!r} is reserved")
    yield from _reference_faults(schema, "primary_key", schema.primary_keys)
    yield from _reference_faults(schema, "partition_by", schema.partition_keys)
    yield from _reference_faults(schema, "option bucket-key", schema.options.bucket_key)
    yield from _reference_faults(schema, "option fields.*.stats-mode", schema.options.field_stats_modes)
    yield from _merging_faults(schema)
    if schema.options.iceberg:
        yield from map(UnsupportedError, table_obstacles(schema))


def _spelled_columns(schema: TableSchema) -> tuple[str, ...]:
    return tuple(f"{column.name} {column.type}" for column in schema.fields)


def _depth(kind: DataType) -> int:
    """How many levels a type nests in Parquet, where a map takes two."""
    return max(((2 if kind.root == "MAP" else 1) + _depth(child.type) for child in kind.children), default=0)


def _name_list(document: dict[str, Any], key: str) -> tuple[str, ...]:
    names = document.get(key) or []
    if not isinstance(names, list) or not all(isinstance(name, str) for name in names):
        raise InvalidInputError(f'"{key}" must be a list of column names')
    return tuple(names)


def refuse_unknown_options(options: TableOptions) -> None:
    if options.unread:
        key = min(options.unread)
        # Java Paimon's own options for Iceberg are spelled too differently to be found as near ones.
        fallback = [ICEBERG] if "iceberg" in key else []
        nearest = difflib.get_close_matches(key, options.known, 1, 0.8) or fallback
        hint = "".join(f"; did you mean {near}?" for near in nearest)
        raise UnsupportedError(f"rtd does not know or does not honour the option {key}{hint}")


def _check_names(fields: Sequence[Field]) -> None:
    for name, count in Counter(column.name for column in fields).items():
        if not name.strip() or len(name) > _NAME_LENGTH_MAX or re.search(r"[\x00-\x1f\ud800-\udfff]", name):
            raise InvalidInputError(
                f"a column name needs 1 to {_NAME_LENGTH_MAX} printable characters, unlike {name[:300]!r}"
            )
        if count > 1:
            raise InvalidInputError(f"the column {name!r} is given twice")
    for column in fields:
        if not isinstance(column.description, str | None):
            raise InvalidInputError(f"the description of column {column.name!r} must be text")
        _check_names(column.type.children)


def _reference_faults(schema: TableSchema, what: str, names: Iterable[str]) -> Iterator[InvalidInputError]:
    for name, count in Counter(list(names)).items():
        if name not in schema.by_name:
            yield InvalidInputError(f"{what} names {name!r}, which is not a column")
        if count > 1:
            yield InvalidInputError(f"{what} names {name!r} twice")


def _check_buckets(schema: TableSchema) -> None:
    options = schema.options
    if options.buckets == 0 or options.buckets > BUCKETS_MAX:
        raise InvalidInputError(f"option bucket: give 1 to {BUCKETS_MAX}, or -1 for an append table")
    if schema.primary_keys and not schema.key_names:
        raise InvalidInputError("the primary key needs a column besides the partition columns")
    allowed = set(schema.key_names or schema.by_name) - set(schema.partition_keys)
    if not set(options.bucket_key) <= allowed:
        raise InvalidInputError("option bucket-key: give columns of the primary key, if any, and no partition column")
    if not schema.primary_keys and bool(options.bucket_key) != (options.buckets > 0):
        raise InvalidInputError("an append table takes the options bucket and bucket-key together, or neither")


def _merging_faults(schema: TableSchema) -> Iterator[InvalidInputError]:
    options = schema.options
    engine = options.merge_engine
    folds = options.folds
    keyed = bool(schema.primary_keys)
    per_column = [*options.functions, *options.ignore_retract, *options.delimiters]
    grouped = [name for by, members in options.sequence_groups.items() for name in (*by, *members)]
    # Each rule gives an option, whether the table uses it, whether the table has what it needs, and what that is.
    for option, used, fits, need in (
        ("merge-engine", engine != "deduplicate", keyed, "a primary key"),
        ("changelog-producer", options.changelog_producer != "none", keyed, "a primary key"),
        (
            "sequence.field",
            options.sequence_fields,
            keyed and engine == "deduplicate",
            "a primary key and merge-engine=deduplicate",
        ),
        ("sequence.field", options.sequence_fields, options.top_level > 1, "num-levels of 3 or more, for tombstones"),
        (
            "deletion-vectors.enabled",
            options.deletion_vectors,
            engine != "first-row",
            "another merge-engine than first-row",
        ),
        ("fields.*.sequence-group", grouped, engine == "partial-update", "merge-engine=partial-update"),
        ("fields.*.aggregate-function", per_column or options.default_function, folds, "merge-engine=aggregation"),
        ("remove-record-on-delete", options.remove_on_delete, folds, "partial-update or aggregation"),
        ("remove-record-on-delete", options.remove_on_delete, not options.ignore_delete, "ignore-delete off"),
        ("remove-record-on-delete", options.remove_on_delete, not grouped, "no sequence-group"),
    ):
        if used and not fits:
            yield UnsupportedError(f"the option {option} needs {need}")
    for what, names in (
        ("option sequence.field", options.sequence_fields),
        ("a sequence-group option", grouped),
        ("a fields.* option", sorted(set(per_column))),
    ):
        yield from _reference_faults(schema, what, names)
        if keys := set(names) & set(schema.primary_keys):
            yield InvalidInputError(f"{what} names {min(keys)!r}, which is part of the primary key")
    for name in itertools.chain(options.sequence_fields, *options.sequence_groups):
        if name in schema.by_name and schema.field(name).type.is_nested:
            yield InvalidInputError(f"the nested column {name!r} cannot order rows")
