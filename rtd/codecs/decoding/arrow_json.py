"""The columnar reader of JSON, for blocks of objects that have exactly the expected names and types.

Arrow's parser is many times faster than Python's. Wherever the two could differ, the block is left to Python's.
"""

from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rtd.codecs.casting.arrays import leaves
from rtd.codecs.casting.spelling import Spelling, any_match
from rtd.codecs.decoding.categories import EXACT_DIGITS, are_doubles
from rtd.format.types import FLOATS, INTEGERS, DataType

_CELLS_MAX = 1 << 22
# Arrow's decimal parser wraps around on these.
_RISKY_DECIMAL = r'[0-9.]{38}|[:,\[]\s*"?[-+]?[0-9.]+[eE][-+]?[0-9]+["\s,\]}]'
_BEFORE_NUMBER = b":,[- \t\r\n"


class ArrowParser:
    """Parses objects as columns, or gives None. It never changes, so several threads may share it.

    With `keeps_digits`, it also gives None if a double may have lost digits, which would call for another type.
    """

    def __init__(self, types: Mapping[str, DataType], *, keeps_digits: bool = False) -> None:
        kinds = [inner for kind in types.values() for inner in kind.walk()]
        self._roots = {kind.root for kind in kinds}
        self._objects_max = _CELLS_MAX // len(kinds)
        self._keeps_digits = keeps_digits and "DOUBLE" in self._roots
        # Arrow reads one array of objects a quarter faster than it reads them as lines.
        row = pa.struct([(name, _as_parsed(kind)) for name, kind in types.items()])
        self._schema = pa.schema([("rows", pa.list_(row))])

    def honours(self, spelling: Spelling) -> bool:
        """Arrow parses the texts of a DECIMAL column itself, and knows no decimal comma and no text for null."""
        return "DECIMAL" not in self._roots or not (spelling.decimal == "," or spelling.nulls)

    def parse_elements(self, text: str) -> pa.RecordBatch | None:
        """The text has objects with commas between them, as inside an array."""
        return self._parse(text.encode())

    def parse_lines(self, text: str) -> pa.RecordBatch | None:
        """The text has objects of which each starts a line."""
        data = text.encode().rstrip(b" \t\r\n")
        codes = np.frombuffer(data, np.uint8)
        starts_object = codes[np.flatnonzero(codes == ord("\n")) + 1] == ord("{")
        # The line ends stay, so that Arrow still refuses one inside a string. Replacing one byte is 15 times quicker.
        boundary = b"\n" if starts_object.all() else b"\n{"
        batch = self._parse(data.replace(boundary, b"," + boundary))
        # A comma that landed inside an object, or one that was there before, shows in the count.
        return batch if batch is not None and batch.num_rows == starts_object.sum() + 1 else None

    def _parse(self, objects: bytes) -> pa.RecordBatch | None:
        document = b'{"rows":[%b]}' % objects
        # Arrow fills in every missing key, so a few bytes of empty objects could take gigabytes.
        has_too_many = len(document) > 2 * self._objects_max and document.count(b"{") > self._objects_max
        if has_too_many or self._roots & {"MAP", "MULTISET"}:
            return None
        if "DECIMAL" in self._roots and any_match([document], _RISKY_DECIMAL):
            return None
        try:
            table = pyarrow.json.read_json(
                pa.py_buffer(document),
                pyarrow.json.ReadOptions(use_threads=False, block_size=len(document) + 1),
                pyarrow.json.ParseOptions(explicit_schema=self._schema, unexpected_field_behavior="error"),
            )
            table.validate(full=True)
        except (pa.ArrowException, UnicodeError):
            return None
        if table.num_rows != 1:
            return None
        rows = table["rows"][0].values
        if rows.null_count or has_infinity(rows) or (self._keeps_digits and _may_have_lost_digits(document, rows)):
            return None
        if "FLOAT" in self._roots and _may_round_twice(rows):
            return None
        return pa.RecordBatch.from_struct_array(rows)


def _may_round_twice(rows: pa.Array) -> bool:
    """Whether a double lies halfway between two floats, so that only its text can tell which of them is nearer."""
    for doubles in _doubles(rows):
        values = doubles.drop_null().to_numpy()
        is_halfway = values.view(np.uint64) % 2**29 == 2**28  # A float has 29 bits fewer.
        is_subnormal = (values != 0) & (np.abs(values) < np.finfo(np.float32).tiny)
        if (is_halfway | is_subnormal).any():
            return True
    return False


def _may_have_lost_digits(document: bytes, rows: pa.Array) -> bool:
    """Whether a number in the document may have had more digits than the double that was made of it."""
    if any((np.abs(doubles.drop_null()) >= 10.0**EXACT_DIGITS).any() for doubles in _doubles(rows)):
        return True
    # Integers that are this long were in other columns, or the test above would have found them.
    fractions = [number for number in _long_numbers(document) if b"." in number]
    if not fractions:
        return False
    texts = pa.array(fractions, pa.string())
    return not are_doubles(texts.filter(pc.match_substring_regex(texts, r"^[0-9]+\.[0-9]+$")))


def _long_numbers(document: bytes) -> list[bytes]:
    """The numbers of 16 characters or more, without their signs. One inside a string at worst costs some speed.

    A regular expression would take half as long as parsing the document does.
    """
    codes = np.frombuffer(document, np.uint8)
    # Each step doubles the run of digits and points that must start at a position, from 1 to 16.
    starts_run = (codes >= ord(".")) & (codes <= ord("9"))
    for length in (1, 2, 4, 8):
        starts_run = starts_run[:-length] & starts_run[length:]
    spans = np.flatnonzero(starts_run[:-1] != starts_run[1:]).reshape(-1, 2).tolist()
    return [document[before + 1 : last + 16] for before, last in spans if document[before] in _BEFORE_NUMBER]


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
    """Arrow reads a number that is too large for a double as infinity, where rtd refuses it."""
    return any(pc.is_inf(doubles).true_count for doubles in _doubles(array))


def _doubles(array: pa.Array) -> Iterator[pa.Array]:
    return (leaf for leaf in leaves(array) if pa.types.is_floating(leaf.type))
