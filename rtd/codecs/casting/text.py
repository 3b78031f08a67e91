"""Scalar values from text: the one set of rules for CSV, JSON and string columns."""

import binascii

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.dates import read_temporal
from rtd.codecs.casting.epochs import EPOCH_COUNT, read_epochs
from rtd.codecs.casting.numbers import read_numbers
from rtd.codecs.casting.spelling import Spelling, UnreadableError, read_distinct, text_bytes
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TIMESTAMPS, DataType

NUMBERS = (*INTEGERS, *FLOATS, "DECIMAL")

_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def read_text(texts: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """Read texts as a scalar type that is not itself text."""
    if kind.root in BINARIES:
        return read_distinct(texts, pa.binary(), _read_base64)
    texts = tidy(texts, spelling, keep_nan=kind.root in FLOATS)
    if kind.root in NUMBERS:
        return read_numbers(texts, kind, spelling)
    if kind.root == "BOOLEAN":
        return read_distinct(texts, pa.bool_(), _read_boolean)
    if kind.root in TIMESTAMPS and spelling.time_unit:
        is_count = pc.match_substring_regex(texts, EPOCH_COUNT)
        counted = read_epochs(pc.if_else(is_count, texts, None), kind, spelling)
        return pc.coalesce(counted, read_temporal(pc.if_else(is_count, None, texts), kind, spelling))
    return read_temporal(texts, kind, spelling)


def tidy(texts: pa.Array, spelling: Spelling, *, keep_nan: bool) -> pa.Array:
    """Drop the spaces around values, and read null's spellings, quoted or not: here they cannot be meant as text."""
    data = text_bytes(texts).to_pybytes()
    if not data.isascii() or any(space in data for space in b" \t\r\n"):
        texts = pc.utf8_trim_whitespace(texts)
    if nulls := spelling.nulls - {"NaN", "nan"} if keep_nan else spelling.nulls:
        is_null = pc.is_in(texts, pa.array(nulls, pa.string()))
        if is_null.true_count:
            return pc.if_else(is_null, None, texts)
    return texts


def _read_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise UnreadableError("is neither true nor false")
    return _BOOLEANS[text.lower()]


def _read_base64(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        raise UnreadableError("is not base64, which is how text spells bytes") from None
