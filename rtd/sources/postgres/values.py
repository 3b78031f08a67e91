"""Columns of values as PostgreSQL prints them, converted to a table's types without loss or not at all.

The casts of `rtd.codecs` are not used, since they forgive what people type and do not know PostgreSQL's arrays.
"""

import binascii
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from rtd.codecs.casting.faults import BadValueError, cast_or_refuse, refuse_where, show
from rtd.codecs.casting.scalars import check_limits
from rtd.errors import CorruptionError, InvalidInputError
from rtd.format.types import DataType, Field
from rtd.format.words import contiguous

_ELEMENT = r'(?s)("(?:[^"\\]|\\.)*"|[^,"]+),?'


class UnfitValueError(InvalidInputError):
    """A value has no equal in its column's rtd type."""

    def __init__(self, column: str, problem: str) -> None:
        super().__init__(f"column {show(column)}: {problem}")
        self.column = column


def read_csv(chunk: bytes, fields: Sequence[Field]) -> pa.RecordBatch:
    """Read whole rows of a COPY in which every value but null is quoted."""
    names = [field.name for field in fields]
    try:
        texts = csv.read_csv(
            pa.BufferReader(chunk),
            read_options=csv.ReadOptions(column_names=names, block_size=len(chunk) + 1, use_threads=False),
            parse_options=csv.ParseOptions(newlines_in_values=True, ignore_empty_lines=False),
            convert_options=csv.ConvertOptions(
                column_types=dict.fromkeys(names, pa.string()),
                null_values=[""],
                strings_can_be_null=True,
                quoted_strings_can_be_null=False,
            ),
        )
    except pa.ArrowInvalid as error:
        raise CorruptionError(f"PostgreSQL sent a malformed copy: {show(str(error))}") from None
    return pa.record_batch([convert(contiguous(texts[field.name]), field) for field in fields], names=names)


def convert(texts: pa.Array, field: Field) -> pa.Array:
    try:
        return _convert(texts, field.type)
    except BadValueError as fault:
        raise UnfitValueError(field.name, fault.problem) from None


def _convert(texts: pa.Array, kind: DataType) -> pa.Array:
    match kind.root:
        case "STRING":
            return texts
        case "BOOLEAN":
            return pc.equal(texts, "t")
        case "BYTES":
            return _from_hex(texts)
        case "ARRAY":
            return _from_braces(texts, kind)
    values = cast_or_refuse(texts, kind.arrow, f"has no equal in {kind.root}")
    check_limits(values, kind)
    return values


def _from_hex(texts: pa.Array) -> pa.Array:
    """Decode the whole column in one call. Each value then ends at half of its offset."""
    if not len(texts):
        return pa.array([], pa.binary())
    digits = pc.binary_slice(texts.view(pa.binary()), len(r"\x"), 2**31 - 1)
    validity, offsets, data = digits.buffers()
    ends = np.frombuffer(offsets, np.int32, len(digits) + 1)
    try:
        values = binascii.unhexlify(memoryview(data)[: ends[-1]])
    except binascii.Error:
        raise BadValueError(0, "a value is not in PostgreSQL's hex format") from None
    return pa.Array.from_buffers(pa.binary(), len(digits), [validity, pa.py_buffer(ends // 2), pa.py_buffer(values)])


def _from_braces(texts: pa.Array, kind: DataType) -> pa.Array:
    """Read arrays such as `{1,NULL,"a b"}`."""
    odd = pc.match_substring_regex(texts, r"^(\{\{|\[)")
    refuse_where(texts, odd, "has several dimensions, or does not start at 1, unlike an ARRAY")
    # No text in PostgreSQL holds a zero byte, so one can mark the start of each element.
    marked = pc.replace_substring_regex(pc.utf8_slice_codeunits(texts.fill_null("{}"), 1, -1), _ELEMENT, "\0\\1")
    lists = pc.list_slice(pc.split_pattern(marked, "\0"), 1)
    spelled = lists.flatten()
    unquoted = pc.replace_substring_regex(pc.utf8_slice_codeunits(spelled, 1, -1), r"(?s)\\(.)", r"\1")
    plain = pc.if_else(pc.equal(spelled, "NULL"), None, spelled)
    elements = _convert(pc.if_else(pc.starts_with(spelled, '"'), unquoted, plain), kind.children[0].type)
    return pa.ListArray.from_arrays(lists.offsets, elements, kind.arrow, mask=texts.is_null())
