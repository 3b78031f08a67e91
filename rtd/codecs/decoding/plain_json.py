"""Arrow's JSON parser, for blocks that have exactly the table's names and types.

It is many times faster than Python's. Wherever the two could differ, it gives None and leaves the block to Python.
"""

import re
from collections.abc import Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rtd.codecs.casting.arrays import leaves
from rtd.codecs.casting.spelling import any_match
from rtd.codecs.decoding.categories import are_doubles
from rtd.format.types import FLOATS, INTEGERS, DataType

_CELLS_MAX = 1 << 22
# Arrow's decimal parser wraps around on these.
_RISKY_DECIMAL = r'[0-9.]{38}|[:,\[]\s*"?[-+]?[0-9.]+[eE][-+]?[0-9]+["\s,\]}]'
# It may also match inside a string, which at worst leaves a block to Python.
_LONG_NUMBER = r"[:,\[]\s*-?([0-9.]{16,})"


def parse_objects(text: str, types: Mapping[str, DataType]) -> pa.RecordBatch | None:
    """Objects with commas between them, as inside an array."""
    kinds = [inner for kind in types.values() for inner in kind.walk()]
    roots = {kind.root for kind in kinds}
    objects_max = _CELLS_MAX // len(kinds)
    if roots & {"MAP", "MULTISET"} or (len(text) > 2 * objects_max and text.count("{") > objects_max):
        return None
    if "DECIMAL" in roots and any_match([text], _RISKY_DECIMAL):
        return None
    data = f'{{"rows":[{text}]}}'.encode()
    schema = pa.schema([("rows", pa.list_(pa.struct([(name, _as_parsed(kind)) for name, kind in types.items()])))])
    try:
        table = pyarrow.json.read_json(
            pa.py_buffer(data),
            pyarrow.json.ReadOptions(use_threads=False, block_size=len(data) + 1),
            pyarrow.json.ParseOptions(explicit_schema=schema, unexpected_field_behavior="error"),
        )
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError):
        return None
    rows = table["rows"].combine_chunks().flatten()
    if table.num_rows != 1 or rows.null_count or has_infinity(rows):
        return None
    return pa.RecordBatch.from_struct_array(rows)


def may_have_lost_digits(text: str, parsed: pa.RecordBatch) -> bool:
    """Whether a number in the text may have had more digits than the double that was made of it."""
    if any(pc.greater_equal(pc.abs(doubles), 1e15).true_count for doubles in _doubles(parsed.to_struct_array())):
        return True
    if not any_match([text], _LONG_NUMBER):
        return False
    # Integers that are this long were in other columns, or the test above would have found them.
    numbers = pa.array(re.findall(_LONG_NUMBER, text), pa.string())
    return not are_doubles(numbers.filter(pc.match_substring_regex(numbers, r"^[0-9]+\.[0-9]+$")))


def _as_parsed(kind: DataType) -> pa.DataType:
    if kind.root == "ARRAY":
        return pa.list_(_as_parsed(kind.children[0].type))
    if kind.root == "ROW":
        return pa.struct([(child.name, _as_parsed(child.type)) for child in kind.children])
    if kind.root == "DECIMAL":
        return pa.decimal256(76, kind.scale)  # Too wide to wrap around.
    if kind.root in FLOATS:
        return pa.float64()
    return kind.arrow if kind.root in (*INTEGERS, "BOOLEAN") else pa.string()


def has_infinity(array: pa.Array) -> bool:
    """It may have been a number too large for a double."""
    return any(pc.is_inf(doubles).true_count for doubles in _doubles(array))


def _doubles(array: pa.Array) -> Iterator[pa.Array]:
    return (leaf for leaf in leaves(array) if pa.types.is_floating(leaf.type))
