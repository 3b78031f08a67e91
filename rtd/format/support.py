"""Which tables rtd can read, which it can write, where it differs from Java, and which aggregate functions it has.

Each refusal and each warning names the option or the column that causes it.
"""

from collections.abc import Iterator

from rtd.errors import InvalidInputError
from rtd.format.foreign_options import Effect, effect_of
from rtd.format.retention import check_retention
from rtd.format.schema import TableSchema
from rtd.format.tagging import check_tagging
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TEXTS, TIMESTAMPS, DataType
from rtd.units import is_java_quantity

_COMPRESSIONS = ("zstd", "snappy", "gzip", "lz4", "none", "uncompressed")

RETRACTING_FUNCTIONS = ("sum", "product", "last_value", "last_non_null_value")
# The result of these does not depend on the order of the versions.
_ORDER_FREE = ("sum", "product", "min", "max", "bool_and", "bool_or")
_FUNCTIONS = (*_ORDER_FREE, "first_value", "first_non_null_value", "last_value", "last_non_null_value", "listagg")
_OLD_FUNCTION_NAMES = {"first_not_null_value": "first_non_null_value"}

_QUANTITIES = """target-file-size snapshot.time-retained partition.expiration-time partition.expiration-check-interval
    record-level.expire-time tag.creation-delay tag.creation-period-duration tag.default-time-retained"""


def read_obstacle(schema: TableSchema) -> str | None:
    """Why rtd cannot read such a table, if it cannot."""
    return next(_read_obstacles(schema), None)


def write_obstacle(schema: TableSchema) -> str | None:
    """Why rtd cannot write such a table, if it cannot."""
    return read_obstacle(schema) or next(_write_obstacles(schema), None)


def warnings(schema: TableSchema) -> list[str]:
    """A sentence for each way in which such a table may behave otherwise in Java, though rtd takes it."""
    return [*_option_warnings(schema), *_merge_warnings(schema)]


def options_with(schema: TableSchema, *effects: Effect) -> list[str]:
    """The keys of the table's options that rtd does not honour, and that have one of these effects."""
    return [key for key in sorted(schema.options.unread) if effect_of(key, schema.raw_options[key]) in effects]


def _read_obstacles(schema: TableSchema) -> Iterator[str]:
    options = schema.options
    if options.file_format != "parquet":
        yield f"file.format={options.file_format} is not supported; rtd's data files are Parquet"
    if options.manifest_format != "avro":
        yield f"manifest.format={options.manifest_format} is not supported; rtd's manifests are Avro"
    if options.buckets == -2:
        yield "bucket=-2 (postponed buckets) is not supported"
    for key in options_with(schema, Effect.CHANGES_FILES, Effect.CHANGES_READS):
        yield f"the option {key} is not supported"
    grouped = [name for by, members in options.sequence_groups.items() for name in (*by, *members)]
    for option, names in (("sequence.field", options.sequence_fields), ("a sequence-group", grouped)):
        if missing := set(names).difference(schema.by_name):
            yield f"{option} names {min(missing)!r}, which is not a column"
    for field in schema.partition_fields:
        if field.type.is_nested or field.type.root in (*FLOATS, *BINARIES):
            yield f"partition column {field.name!r} is {field.type.root}, which has no portable folder name"
        if field.type.root in ("TIME", "TIMESTAMP_LTZ") and not options.legacy_partition_names:
            yield f"partition.legacy-name=false is not supported with partition column {field.name!r}"
    if schema.primary_keys and options.folds:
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
    ordering = {name for by in options.sequence_groups for name in by if options.merge_engine == "partial-update"}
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
    yield from options.faults
    for key in options_with(schema, Effect.BINDS_WRITERS, Effect.UNKNOWN):
        yield f"the option {key} is not supported for writing"


def _option_warnings(schema: TableSchema) -> Iterator[str]:
    for key in options_with(schema, Effect.ASKS_FOR_WORK):
        yield f"rtd does not act on the option {key}"
    for key in options_with(schema, Effect.UNKNOWN_TUNING, Effect.UNKNOWN):
        yield f"rtd does not know the option {key}, and reads the table as if it were not set"
    for work, check in (("retention", check_retention), ("tags", check_tagging)):
        try:
            check(schema)
        except InvalidInputError as error:
            yield f"rtd cannot follow the options for {work}: {error}"
    for key in _QUANTITIES.split():
        text = schema.raw_options.get(key, "")
        if not is_java_quantity(text):
            yield f"Java cannot parse {key}={text}; it takes a whole number and a unit, such as 256 mb or 90 min"
    if schema.primary_keys and schema.options.changelog_producer == "input":
        yield (
            "changelog-producer=input stores an upsert without the row that it replaces, which Flink takes for a "
            "complete changelog; unless writers send -U rows, streaming readers need changelog-producer=none"
        )


def _merge_warnings(schema: TableSchema) -> Iterator[str]:
    """Java folds the rows that rtd has committed, until a compaction has left it only one for each key."""
    options = schema.options
    if not schema.primary_keys or not options.folds:
        return
    if options.sequence_groups and not options.ignore_delete:
        yield (
            "with a sequence-group, a key that was never written but is retracted in two commits has no row in rtd "
            "and in Java 2.0; Java 0.9 gives a row of nulls until the table is compacted"
        )
    for name, function in column_functions(schema).items():
        column = f"column {name!r} uses {function}"
        kind = schema.field(name).type
        if function.startswith("first_") and options.remove_on_delete:
            yield (
                f"{column} with {options.merge_engine}.remove-record-on-delete: when a deleted key is written again, "
                "rtd gives the new value, and Java may give null until the table is compacted"
            )
        if function in ("sum", "product") and kind.root not in FLOATS:
            outcome = "give null" if kind.root == "DECIMAL" else "fail to read the table"
            yield f"{column}: on an overflow of {kind.root}, rtd wraps around, and Java may {outcome}"
