"""How data files are encoded, and what their manifests say of them."""

import math

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rtd.format.data_files import encode_data_file
from rtd.format.definition import TableDefinition
from tests.support.tables import definition


def encode(columns, values, key=(), options=None, level=0, group_bytes=1 << 20):
    schema = TableDefinition.from_json(definition(columns, key, options=options)).to_schema("", 0)
    rows = pa.table(values, schema.arrow)
    rows = rows.append_column("_SEQUENCE_NUMBER", [np.arange(len(rows))])
    rows = rows.append_column("_VALUE_KIND", [np.zeros(len(rows), np.int8)])
    data, file = encode_data_file(rows, schema, name="f", level=level, created_ms=0, group_bytes=group_bytes)
    bounds = {field.name: file.value_stats.bounds(at, field.type, file.rows) for at, field in enumerate(schema.fields)}
    return pq.read_metadata(pa.BufferReader(data)), {name: (of.low, of.high) for name, of in bounds.items()}


@pytest.mark.parametrize("group_bytes", [1, 1 << 20])
@pytest.mark.parametrize(
    ("kind", "values", "expected"),
    [
        ("STRING", ["b", "é", "", "z"], ("", "é")),
        ("STRING", ["b", None, "a", None], ("a", "b")),
        ("STRING", [None] * 4, (None, None)),
        ("STRING", ["b", "c" * 5000, "a" * 5000, "b"], ("a" * 5000, "c" * 5000)),
        ("TINYINT", [3, -128, 127, 0], (-128, 127)),
        ("BIGINT", [3, None, -5, 0], (-5, 3)),
        ("FLOAT", [1.5, -2.5, math.inf, 0.0], (-2.5, math.inf)),
        ("DOUBLE", [1.5, -2.5, math.nan, 0.0], (None, None)),
        ("TIMESTAMP(6)", [7, -1, 3, 3], (-1, 7)),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bounds_are_exact_across_row_groups_and_after_nested_columns(kind, values, expected, group_bytes):
    columns = {"m": "MAP<STRING, ROW<a STRING, b INT>>", "v": kind}
    rows = {"m": [[("zz", {"a": "zzz", "b": 1})]] * 4, "v": values}
    footer, bounds = encode(columns, rows, options={"metadata.stats-mode": "full"}, group_bytes=group_bytes)
    assert footer.num_row_groups == (4 if group_bytes == 1 else 1)
    assert bounds["v"] == expected
