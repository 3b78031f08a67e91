"""Bytes and decimals, which JSON has to spell as text."""

import binascii

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import BadValueError, bad_value, refuse_where
from rtd.codecs.casting.spelling import text_bytes

BASE64 = r"^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"
HEX = r"^([0-9a-f]{2})*$"

_WIDTH = 32
_DIGITS_MAX = 76


def matches(texts: pa.Array, pattern: str) -> pa.Array:
    return pc.match_substring_regex(texts, pattern)


def from_base64(texts: pa.Array) -> pa.Array:
    """Takes no nulls. With its padding as zero bits, the whole column is one valid text."""
    refuse_where(texts, pc.invert(matches(texts, BASE64)), "is not base64")
    padded = np.frombuffer(binascii.a2b_base64(text_bytes(texts).to_pybytes().replace(b"=", b"A")), np.uint8)
    sizes = pc.binary_length(texts).to_numpy() // 4 * 3
    once, twice = (np.asarray(pc.ends_with(texts, padding)) for padding in ("=", "=="))
    ends = np.cumsum(sizes)
    return _binaries(np.delete(padded, np.concatenate((ends[once] - 1, ends[twice] - 2))), sizes - once - twice)


def from_hex(texts: pa.Array) -> pa.Array:
    refuse_where(texts, pc.invert(matches(texts, f"(?i){HEX}")), "is not hex")
    return _binaries(binascii.a2b_hex(text_bytes(texts).to_pybytes()), pc.binary_length(texts).to_numpy() // 2)


def unscaled_decimals(texts: pa.Array, scale: int) -> pa.Array:
    """Base64 of big-endian two's complement, as Java's BigInteger gives it. Takes no nulls."""
    if abs(scale) > _DIGITS_MAX:
        raise BadValueError(0, f"a scale of {scale} is beyond any DECIMAL")
    numbers = from_base64(texts)
    sizes = pc.binary_length(numbers).to_numpy()
    if (unfit := (sizes == 0) | (sizes >= _WIDTH)).any():
        raise bad_value(texts, int(unfit.argmax()), "is empty, or has too many digits for a DECIMAL")
    data = np.frombuffer(text_bytes(numbers), np.uint8)
    ends = np.cumsum(sizes)
    words = np.repeat(np.where(data[ends - sizes] > 127, 255, 0).astype(np.uint8), _WIDTH)
    words[np.repeat(np.arange(len(sizes)) * _WIDTH + ends - 1, sizes) - np.arange(len(data))] = data
    return pa.Array.from_buffers(pa.decimal256(_DIGITS_MAX, scale), len(sizes), [None, pa.py_buffer(words)])


def _binaries(data: object, sizes: np.ndarray) -> pa.Array:
    offsets = np.concatenate(([0], np.cumsum(sizes))).astype(np.int32)
    return pa.Array.from_buffers(pa.binary(), len(sizes), [None, pa.py_buffer(offsets), pa.py_buffer(data)])
