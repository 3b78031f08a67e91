"""Which tables rtd can read, and which it can write. Each refusal names the option or column that causes it."""

import re
from collections.abc import Iterator

from rtd.format.aggregates import FUNCTIONS, ORDER_FREE, accepts, column_functions
from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, FLOATS, TIMESTAMPS

_COMPRESSIONS = ("zstd", "snappy", "gzip", "lz4", "none", "uncompressed")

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
    return next(_read_obstacles(schema), None)


def write_obstacle(schema: TableSchema) -> str | None:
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
        if function not in FUNCTIONS:
            yield f"{option} is not supported; rtd has {', '.join(FUNCTIONS)}"
        elif not accepts(function, kind):
            yield f"{option} is not supported for a {kind.root} column"
        elif options.merge_engine == "partial-update" and (name not in grouped or function not in ORDER_FREE):
            yield f"{option}: partial-update aggregates only in a sequence group, with {', '.join(ORDER_FREE)}"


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
