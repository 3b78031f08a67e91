"""Which tables rtd can read, which it can write, and which aggregate functions it has.

Each refusal names the option or the column that causes it.
"""

import re
from collections.abc import Iterator

from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TEXTS, TIMESTAMPS, DataType

_COMPRESSIONS = ("zstd", "snappy", "gzip", "lz4", "none", "uncompressed")

RETRACTING_FUNCTIONS = ("sum", "product", "last_value", "last_non_null_value")
# The result of these does not depend on the order of the versions.
_ORDER_FREE = ("sum", "product", "min", "max", "bool_and", "bool_or")
_FUNCTIONS = (*_ORDER_FREE, "first_value", "first_non_null_value", "last_value", "last_non_null_value", "listagg")
_OLD_FUNCTION_NAMES = {"first_not_null_value": "first_non_null_value"}

# Options that tune another engine's jobs or add optional side data. A table is sound whether or not rtd heeds them.
_HARMLESS = re.compile(
    r"path|owner|comment|provider|connector|write-only|write-max-writers-to-spill|page-size|async-file-write"
    r"|(sink|scan|source|read|streaming-read|continuous|consumer|lookup|local-sort|local-merge|sort|spill|cache"
    r"|write-buffer|write-manifest|compaction|commit|full-compaction|num-sorted-run|file-index|parquet|orc|manifest"
    r"|snapshot\.expire|metadata\.stats|tag|dynamic-bucket|dynamic-partition)[.-].*"
    r"|write\.batch-size|file\.block-size|file\.compression\.per\.level|data-file\.(thin-mode|prefix)"
    r"|deletion-vector\.index-file\.target-size"
)
# Options that change which rows a read returns.
_CHANGING_READS = re.compile(
    r"partial-update\.remove-record-on-sequence-group|fields\..+\.(default-value|distinct)|data-evolution\.enabled"
    r"|data-file\.path-directory|scan\.fallback-branch|branch|type|query-auth\.enabled|chain-table\.enabled"
    r"|pk-clustering-override"
)


def read_obstacle(schema: TableSchema) -> str | None:
    """Why rtd cannot read such a table, if it cannot."""
    return next(_read_obstacles(schema), None)


def write_obstacle(schema: TableSchema) -> str | None:
    """Why rtd cannot write such a table, if it cannot."""
    return read_obstacle(schema) or next(_write_obstacles(schema), None)


def _read_obstacles(schema: TableSchema) -> Iterator[str]:
    options = schema.options
    if options.file_format != "parquet":
        yield f"file.format={options.file_format} is not supported; rtd's data files are Parquet"
    if options.manifest_format != "avro":
        yield f"manifest.format={options.manifest_format} is not supported; rtd's manifests are Avro"
    if options.buckets == -2:
        yield "bucket=-2 (postponed buckets) is not supported"
    for key in sorted(options.unread):
        if _CHANGING_READS.fullmatch(key) and schema.raw_options[key].lower() not in ("false", "table", "main"):
            yield f"the option {key} is not supported"
    for field in schema.partition_fields:
        if field.type.is_nested or field.type.root in (*FLOATS, *BINARIES):
            yield f"partition column {field.name!r} is {field.type.root}, which has no portable folder name"
        if field.type.root in ("TIME", "TIMESTAMP_LTZ") and not options.legacy_partition_names:
            yield f"partition.legacy-name=false is not supported with partition column {field.name!r}"
    if options.merge_engine in ("partial-update", "aggregation"):
        yield from _aggregate_obstacles(schema)


def _aggregate_obstacles(schema: TableSchema) -> Iterator[str]:
    options = schema.options
    if options.sequence_fields:
        yield f"sequence.field is not supported with merge-engine={options.merge_engine}"
    grouped = {name for members in options.sequence_groups.values() for name in members}
    for name, function in column_functions(schema).items():
        option = f"fields.{name}.aggregate-function={function}"
        kind = schema.field(name).type
        if function not in _FUNCTIONS:
            yield f"{option} is not supported; rtd has {', '.join(_FUNCTIONS)}"
        elif not _accepts(function, kind):
            yield f"{option} is not supported for a {kind.root} column"
        elif options.merge_engine == "partial-update" and (name not in grouped or function not in _ORDER_FREE):
            yield f"{option}: partial-update aggregates only in a sequence group, with {', '.join(_ORDER_FREE)}"


def column_functions(schema: TableSchema) -> dict[str, str]:
    """The aggregate function of each value column that has one. Under `aggregation`, all of them do."""
    options = schema.options
    default = options.default_function or ("last_non_null_value" if options.merge_engine == "aggregation" else None)
    ordering = {name for by in options.sequence_groups for name in by}
    chosen = {
        name: options.functions.get(name, default)
        for name in schema.by_name
        if name not in schema.primary_keys and name not in ordering
    }
    return {name: _OLD_FUNCTION_NAMES.get(function, function) for name, function in chosen.items() if function}


def _accepts(function: str, kind: DataType) -> bool:
    match function:
        case "sum":
            return kind.root in (*INTEGERS, *FLOATS, "DECIMAL")
        case "product":  # A decimal product is rounded at each step, so it would depend on where flushes fall.
            return kind.root in (*INTEGERS, *FLOATS)
        case "min" | "max":
            return not kind.is_nested
        case "bool_and" | "bool_or":
            return kind.root == "BOOLEAN"
        case "listagg":
            return kind.root in TEXTS
    return function in _FUNCTIONS


def _write_obstacles(schema: TableSchema) -> Iterator[str]:
    options = schema.options
    if schema.primary_keys and options.buckets < 1:
        yield f"bucket={options.buckets} (dynamic buckets) is not supported for writing a primary-key table"
    if schema.primary_keys and not set(schema.partition_keys) <= set(schema.primary_keys):
        yield "the primary key must include every partition column, or one key could live in two partitions"
    if options.bucket_function != "default":
        yield f"bucket-function.type={options.bucket_function} is not supported for writing"
    if options.changelog_producer not in ("none", "input"):
        yield f"changelog-producer={options.changelog_producer} is not supported for writing; none and input are"
    if options.compression not in _COMPRESSIONS:
        yield f"file.compression={options.compression} is not one of {', '.join(_COMPRESSIONS)}"
    for field in (*schema.key_fields, *schema.bucket_fields):
        if field.type.is_nested or field.type.root in FLOATS:
            yield f"key column {field.name!r} is {field.type.root}, which engines do not order or hash alike"
    for field in schema.fields:
        for kind in field.type.walk():
            if kind.root in TIMESTAMPS and kind.precision > 6:
                yield f"column {field.name!r} is {kind}; rtd writes timestamps to microseconds, not nanoseconds"
        if field.default is not None:
            yield f"column {field.name!r} has a defaultValue, which is not supported for writing"
    for by, members in options.sequence_groups.items():
        if all(schema.field(name).type.nullable for name in by):  # Then a merge can leave the whole group empty.
            for name in (name for name in members if not schema.field(name).type.nullable):
                yield f"column {name!r} is NOT NULL, so a column of its sequence-group's sequence must be too"
    for key in sorted(options.unread):
        if not _HARMLESS.fullmatch(key):
            yield f"the option {key} is not supported for writing"
