"""Arrow arrays of scalars, cast to a scalar type. Text has one set of rules, whether it was CSV, JSON or Arrow."""

import binascii

import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.dates import TEMPORALS, cast_temporal, check_temporal
from rtd.codecs.casting.faults import cast_or_refuse, refuse_where, wrong_type
from rtd.codecs.casting.numbers import NUMBERS, cast_numbers
from rtd.codecs.casting.spelling import Spelling, UnreadableError, read_distinct, tidy
from rtd.format.types import BINARIES, FLOATS, TEXTS, DataType

_WITH_A_LENGTH = ("CHAR", "VARCHAR", "BINARY", "VARBINARY")
_BOOLEANS = dict.fromkeys(("true", "t", "yes", "y", "1"), True) | dict.fromkeys(("false", "f", "no", "n", "0"), False)


def cast_scalars(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    if array.type != kind.arrow or (spelling.cut_digits and kind.root in TEMPORALS):
        array = _convert(array, kind, spelling)
    check_limits(array, kind)
    return array


def has_limits(kind: DataType) -> bool:
    """Whether an array of the right Arrow type can still hold values that this type forbids."""
    if kind.is_nested:
        members = (child.type for child in kind.children)
        return kind.root in ("MAP", "MULTISET") or any(not member.nullable or has_limits(member) for member in members)
    return kind.root in _WITH_A_LENGTH or kind.root in TEMPORALS


def check_limits(array: pa.Array, kind: DataType) -> None:
    """Refuse what a scalar type forbids although its Arrow type allows it."""
    if kind.root in TEMPORALS:
        check_temporal(array, kind)
    elif kind.root in _WITH_A_LENGTH:
        is_text = kind.root in TEXTS
        lengths = pc.utf8_length(array) if is_text else pc.binary_length(array)
        problem = f"is longer than the {kind.precision} {'characters' if is_text else 'bytes'} of its {kind.root}"
        refuse_where(array, pc.greater(lengths, kind.precision), problem)


def _convert(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    is_text = pa.types.is_string(array.type)
    if is_text and kind.root in BINARIES:
        return read_distinct(array, pa.binary(), _read_base64)
    if is_text:
        array = tidy(array, spelling, keep_nan=kind.root in FLOATS)
    if kind.root in NUMBERS:
        return cast_numbers(array, kind, spelling)
    if kind.root in TEMPORALS:
        return cast_temporal(array, kind, spelling)
    if kind.root == "BOOLEAN" and (is_text or pa.types.is_integer(array.type)):
        return read_distinct(array.cast(pa.string()), pa.bool_(), _read_boolean)
    if kind.root in TEXTS and pa.types.is_binary(array.type):
        return cast_or_refuse(array, pa.string(), "is not UTF-8 text")
    if kind.root in TEXTS and pa.types.is_time(array.type):
        return _spelled_times(array)
    raise wrong_type(array, kind)


def _spelled_times(times: pa.Array) -> pa.Array:
    """An Iceberg table holds times as text. They are spelled as Python spells its own, whatever Arrow's unit is."""
    texts = times.cast(pa.time64("ns")).cast(pa.string())
    return pc.replace_substring_regex(texts, r"(\.000000)?000$", "")


def _read_boolean(text: str) -> bool:
    if text.lower() not in _BOOLEANS:
        raise UnreadableError("is neither true nor false")
    return _BOOLEANS[text.lower()]


def _read_base64(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError:
        raise UnreadableError("is not base64, which is how text spells bytes") from None
