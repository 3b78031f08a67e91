"""Writing Parquet data files in the subset that Java, pypaimon and paimon-rust all read."""

import itertools
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rtd.format.binary_row import encode_row
from rtd.format.kinds import KEY_PREFIX, SEQUENCE_NUMBER, VALUE_KIND
from rtd.format.manifests import DataFile
from rtd.format.schema import TableSchema
from rtd.format.stats import KEY_STATS_MODE, Bounds, Stats, loosen, measure
from rtd.format.types import FLOATS, TEXTS, DataType, Field, as_stored
from rtd.format.words import integers
from rtd.units import MIB

SYSTEM_FIELDS = (
    Field(2147483646, SEQUENCE_NUMBER, DataType("BIGINT", nullable=False)),
    Field(2147483645, VALUE_KIND, DataType("TINYINT", nullable=False)),
)
_KEY_ID_BASE = 1073741823
_NESTED_ID_BASE = 536870911

# A row group is the unit of a read: small enough for a lookup, large enough to spread Python's cost per call.
ROW_GROUP_ROWS = 32 * 1024
ROW_GROUP_BYTES = 4 * MIB
_PAGE_ROWS = 8192  # A page is the unit of compression. One of this size stays in the processor's cache.
_SAMPLE_ROWS = 1024
# In a smaller file the samples would cost more than the dictionaries save.
_DICTIONARY_ROWS_MIN = 4 * _SAMPLE_ROWS


class _Layout(NamedTuple):
    """The columns of a schema's files."""

    arrow: pa.Schema
    sources: list[str]
    """The column of the rows that fills each. A key is stored twice."""
    leaves: dict[str, int]
    """Where each column begins among Parquet's leaf columns."""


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
    options = schema.options
    keys = schema.key_fields
    data, bounds = _encode_parquet(rows, schema, group_bytes)

    def stats(fields: Sequence[Field], modes: Sequence[str]) -> Stats:
        loose = [loosen(bounds[field.name], field.type, mode) for field, mode in zip(fields, modes, strict=True)]
        return Stats.of(loose, [field.type for field in fields])

    def key_at(row: int) -> bytes:
        values = [as_stored(rows.column(field.name).slice(row, 1).chunk(0))[0].as_py() for field in keys]
        return encode_row(values, [field.type for field in keys])

    last = rows.num_rows - 1
    lowest = first_sequence
    highest = first_sequence + last
    retractions = 0
    if keys:
        sequences = [integers(chunk) for chunk in rows.column(SEQUENCE_NUMBER).chunks if len(chunk)]
        lowest = min(int(numbers.min()) for numbers in sequences)
        highest = max(int(numbers.max()) for numbers in sequences)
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


def _encode_parquet(rows: pa.Table, schema: TableSchema, group_bytes: int) -> tuple[pa.Buffer, dict[str, Bounds]]:
    """The file, and the bounds of the table's columns in it."""
    layout = _layout(schema.fields, schema.key_fields)
    columns = [rows.column(name) for name in layout.sources]
    texts = [field for field in schema.fields if field.type.root in TEXTS]
    bounds = {
        field.name: measure(rows.column(field.name), field.type)
        for field in schema.fields
        if field.type.root not in TEXTS
    }
    # Parquet's statistics leave NaN out, so a reader that trusted them would skip rows.
    with_statistics = [
        field.name
        for field in schema.fields
        if not field.type.is_nested and not (field.type.root in FLOATS and bounds[field.name].high is None)
    ]
    # The exact size is slow to work out, and matters only where the buffers would fill a row group.
    size = rows.nbytes if rows.get_total_buffer_size() > group_bytes else 1
    compression = schema.options.compression
    footers: list[pq.FileMetaData] = []
    sink = pa.BufferOutputStream()
    pq.write_table(
        pa.Table.from_arrays(columns, schema=layout.arrow),
        sink,
        row_group_size=max(1, min(ROW_GROUP_ROWS, group_bytes * rows.num_rows // max(size, 1))),
        compression="none" if compression == "uncompressed" else compression,
        compression_level=schema.options.zstd_level if compression == "zstd" else None,
        use_dictionary=[name for name, column in zip(layout.arrow.names, columns, strict=True) if _repeats(column)],
        write_statistics=with_statistics,
        data_page_version="1.0",  # Java 0.9 cannot read the booleans of later pages.
        max_rows_per_page=_PAGE_ROWS,
        write_batch_size=8192,
        write_page_checksum=True,
        store_decimal_as_integer=True,
        store_schema=False,
        metadata_collector=footers,
    )
    for field in texts:
        bounds[field.name] = _text_bounds(footers[0], layout.leaves[field.name], rows.column(field.name), field.type)
    return sink.getvalue(), bounds


def _text_bounds(footer: pq.FileMetaData, leaf: int, column: pa.ChunkedArray, kind: DataType) -> Bounds:
    """Take the bounds of a text column from the footer, since comparing text is slow. Very long values leave none."""
    groups = [footer.row_group(group).column(leaf).statistics for group in range(footer.num_row_groups)]
    if not all(group is not None and group.has_min_max for group in groups):
        return measure(column, kind)
    low = min(group.min_raw for group in groups)
    high = max(group.max_raw for group in groups)
    return Bounds(low.decode(), high.decode(), column.null_count, len(column))


def _repeats(column: pa.ChunkedArray) -> bool:
    """Whether a dictionary is likely to pay. Building one for distinct values wastes a third of the write."""
    if len(column) < _DICTIONARY_ROWS_MIN or pa.types.is_nested(column.type):
        return False
    sample = column.slice((len(column) - _SAMPLE_ROWS) // 2, _SAMPLE_ROWS)
    return len(pc.unique(sample)) < _SAMPLE_ROWS * 0.7


@lru_cache(1024)
def _layout(fields: tuple[Field, ...], keys: tuple[Field, ...]) -> _Layout:
    stored = _stored_columns(fields, keys)
    leaf_counts = [sum(not kind.is_nested for kind in field.type.walk()) for field in stored]
    return _Layout(
        pa.schema(map(numbered_field, stored)),
        [field.name for field in (*keys, *stored[len(keys) :])],
        dict(zip((field.name for field in stored), itertools.accumulate(leaf_counts, initial=0), strict=False)),
    )


def file_columns(schema: TableSchema) -> list[Field]:
    """The columns of a schema's data files, with those that Paimon adds."""
    return _stored_columns(schema.fields, schema.key_fields)


def _stored_columns(fields: Sequence[Field], keys: Sequence[Field]) -> list[Field]:
    copies = [Field(_KEY_ID_BASE + key.id, KEY_PREFIX + key.name, key.type) for key in keys]
    return [*copies, *(SYSTEM_FIELDS if keys else ()), *fields]


def numbered_field(column: Field) -> pa.Field:
    """A column as the data files have it."""
    return _numbered(column, column.id, column.id, 0, column.type.nullable)


def _numbered(field: Field, number: int, enclosing: int, depth: int, nullable: bool = True) -> pa.Field:
    """An Arrow field with Parquet field ids at every depth, as Java gives them.

    The elements of arrays and maps have no ids in the schema. Theirs are worked out from the id of the `enclosing`
    column or member, and from their `depth` below it.
    """
    kind = field.type
    arrow = field.type.arrow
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
