"""Writing Parquet data files in the subset that Java, pypaimon and paimon-rust all read."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtd.format.binary_row import EMPTY_ROW, encode_row
from rtd.format.bounds import Bounds
from rtd.format.kinds import KEY_PREFIX, SEQUENCE_NUMBER, VALUE_KIND
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.format.stats import KEY_STATS_MODE, Stats, loosen, measure
from rtd.format.types import FLOATS, DataType, Field, to_stored
from rtd.format.words import contiguous, integers
from rtd.units import MIB

SYSTEM_FIELDS = (
    Field(2147483646, SEQUENCE_NUMBER, DataType("BIGINT", nullable=False)),
    Field(2147483645, VALUE_KIND, DataType("TINYINT", nullable=False)),
)
_KEY_ID_BASE = 1073741823
_NESTED_ID_BASE = 536870911

# A row group is the unit of a read: small enough for a lookup, large enough to spread Python's cost per call.
ROW_GROUP_ROWS = 64 * 1024
ROW_GROUP_BYTES = 6 * MIB
_SAMPLE_ROWS = 1024


def encode_data_file(
    rows: pa.Table,
    schema: TableSchema,
    *,
    name: str,
    level: int,
    created_ms: int,
    group_bytes: int,
    first_sequence: int = 0,
) -> tuple[pa.Buffer, DataFile]:
    """Encode rows and describe them for a manifest.

    A primary-key table's rows are sorted and carry the system columns. An append table's are numbered in the manifest
    alone, from `first_sequence`.
    """
    options, keys = schema.options, schema.key_fields
    bounds = {field.name: measure(rows.column(field.name), field.type) for field in schema.fields}
    data = _encode_parquet(rows, schema, bounds, group_bytes)

    def stats(fields: Sequence[Field], modes: Sequence[str]) -> Stats:
        loose = [loosen(bounds[field.name], field.type, mode) for field, mode in zip(fields, modes, strict=True)]
        return Stats.of(loose, [field.type for field in fields])

    def key_at(row: int) -> bytes:
        values = [to_stored(contiguous(rows.column(field.name).slice(row, 1)))[0] for field in keys]
        return encode_row(values, [field.type for field in keys]) if keys else EMPTY_ROW

    last = rows.num_rows - 1
    lowest, highest, retractions = first_sequence, first_sequence + last, 0
    if keys:
        lowest, highest = pc.min_max(rows.column(SEQUENCE_NUMBER)).as_py().values()
        retractions = sum(int(np.count_nonzero(integers(kinds) & 1)) for kinds in rows.column(VALUE_KIND).chunks)
    modes = [options.field_stats_modes.get(field.name, options.stats_mode) for field in schema.fields]
    return data, DataFile(
        name=name,
        size=data.size,
        rows=rows.num_rows,
        min_key=key_at(0),
        max_key=key_at(last),
        key_stats=stats(keys, [KEY_STATS_MODE] * len(keys)),
        value_stats=stats(schema.fields, modes),
        min_sequence=lowest,
        max_sequence=highest,
        schema_id=schema.id,
        level=level,
        created_ms=created_ms,
        retractions=retractions,
        source=0,
    )


def _encode_parquet(rows: pa.Table, schema: TableSchema, bounds: dict[str, Bounds], group_bytes: int) -> pa.Buffer:
    fields = [*SYSTEM_FIELDS, *schema.fields] if schema.key_fields else list(schema.fields)
    columns = [rows.column(field.name) for field in (*schema.key_fields, *fields)]
    fields[:0] = [Field(_KEY_ID_BASE + key.id, KEY_PREFIX + key.name, key.type) for key in schema.key_fields]
    layout = pa.schema([_numbered(field, field.id, field.id, 0, field.type.nullable) for field in fields])
    # Parquet's statistics leave NaN out, so a reader that trusted them would skip rows.
    with_statistics = [
        field.name
        for field in schema.fields
        if not field.type.is_nested and not (field.type.root in FLOATS and bounds[field.name].high is None)
    ]
    compression = schema.options.compression
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(columns, schema=layout),
        sink,
        row_group_size=max(1, min(ROW_GROUP_ROWS, group_bytes * rows.num_rows // max(rows.nbytes, 1))),
        compression="none" if compression == "uncompressed" else compression,
        compression_level=schema.options.zstd_level if compression == "zstd" else None,
        use_dictionary=[field.name for field, column in zip(fields, columns, strict=True) if _repeats(column)],
        write_statistics=with_statistics,
        data_page_version="1.0",  # Java 0.9 cannot read the booleans of later pages.
        write_batch_size=8192,
        write_page_checksum=True,
        store_decimal_as_integer=True,
        store_schema=False,
    )
    return sink.getvalue()


def _repeats(column: pa.ChunkedArray) -> bool:
    """Whether a dictionary is likely to pay. Building one for distinct values wastes a third of the write."""
    if pa.types.is_nested(column.type) or len(column) < _SAMPLE_ROWS:
        return False
    sample = column.slice((len(column) - _SAMPLE_ROWS) // 2, _SAMPLE_ROWS)
    return len(pc.unique(sample)) < _SAMPLE_ROWS * 0.7


def _numbered(field: Field, number: int, enclosing: int, depth: int, nullable: bool = True) -> pa.Field:
    """An Arrow field with Parquet field ids at every depth, as Java gives them."""
    kind, arrow = field.type, field.type.arrow
    distance = 1024 * enclosing + depth + 1
    if kind.root == "ROW":
        arrow = pa.struct([_numbered(child, child.id, child.id, 0) for child in kind.children])
    elif kind.root == "ARRAY":
        arrow = pa.list_(_numbered(kind.children[0], _NESTED_ID_BASE + distance, enclosing, depth + 1))
    elif kind.root == "MAP":
        key, value = kind.children
        arrow = pa.map_(
            _numbered(key, _NESTED_ID_BASE - distance, enclosing, depth + 1, nullable=False),
            _numbered(value, _NESTED_ID_BASE + distance, enclosing, depth + 1),
        )
    return pa.field(field.name, arrow, nullable, {"PARQUET:field_id": str(number)})
