"""Rows written under one schema, read under another. Columns match by id, and values convert as Java converts them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from rtd.errors import UnsupportedError
from rtd.format.types import BINARIES, FLOATS, INTEGERS, TEXTS, TIMESTAMPS, DataType, Field

_TRUE = pa.array(["t", "true", "y", "yes", "1"])
_FALSE = pa.array(["f", "false", "n", "no", "0"])


def evolve(
    columns: Mapping[str, pa.Array], rows: int, written: Mapping[int, Field], wanted: Sequence[Field]
) -> list[pa.Array]:
    """The wanted fields from columns named as they were written. A field that did not exist then is null."""

    def column(field: Field) -> pa.Array:
        old = written.get(field.id)
        try:
            return _convert(columns[old.name], old.type, field.type) if old else pa.nulls(rows, field.type.arrow)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
            message = f"cannot read old values of column {field.name!r} as {field.type}: {error}"
            raise UnsupportedError(message) from error

    return [column(field) for field in wanted]


def evolve_batch(rows: pa.RecordBatch, written: Mapping[int, Field], wanted: Sequence[Field]) -> pa.RecordBatch:
    arrays = evolve(dict(zip(rows.schema.names, rows.columns, strict=True)), rows.num_rows, written, wanted)
    return pa.RecordBatch.from_arrays(arrays, schema=pa.schema([field.arrow for field in wanted]))


def _convert(array: pa.Array, old: DataType, new: DataType) -> pa.Array:
    if old is new or replace(old, nullable=new.nullable) == new:
        if array.type == new.arrow:
            return array
        if not new.is_nested:  # The file stores the type in another form, such as INT96 for microseconds.
            return array.cast(new.arrow)
    if old.root == new.root and new.is_nested:
        return _convert_nested(array, old, new)
    return _convert_value(array.cast(old.arrow), old, new)


def _convert_nested(array: pa.Array, old: DataType, new: DataType) -> pa.Array:
    if array.offset:
        array = pa.concat_arrays([array])
    nulls = array.is_null()
    if new.root == "ROW":
        members = dict(zip(array.type.names, array.flatten(), strict=True))
        arrays = evolve(members, len(array), {child.id: child for child in old.children}, new.children)
        return pa.StructArray.from_arrays(arrays, fields=list(new.arrow), mask=nulls)
    inner = [array.values] if new.root == "ARRAY" else array.values.flatten()
    for index, (before, after) in enumerate(zip(old.children, new.children, strict=True)):
        inner[index] = _convert(inner[index], before.type, after.type)
    build = pa.ListArray if new.root == "ARRAY" else pa.MapArray
    return build.from_arrays(array.offsets, *inner, type=new.arrow, mask=nulls)


def _convert_value(array: pa.Array, old: DataType, new: DataType) -> pa.Array:
    """Conversions whose result depends on the reader's time zone, or that Java's versions disagree on, are refused."""
    source = old.root
    target = new.root
    if _needs_only_a_cast(old, new):
        return array.cast(new.arrow)
    if source in INTEGERS and target in (*INTEGERS, *FLOATS):
        return array.cast(new.arrow, safe=False)
    if source in FLOATS and target in INTEGERS:
        return pc.trunc(array).cast(new.arrow)
    if source in (*INTEGERS, "DECIMAL") and target == "DECIMAL":
        wide = array.cast(pa.decimal256(60, old.scale))
        return pc.round(wide, new.scale, "half_towards_infinity").cast(new.arrow)
    if source in TEXTS and target in (*INTEGERS, *FLOATS, "DECIMAL", "DATE"):
        return pc.utf8_trim_whitespace(array).cast(new.arrow)
    if source in TEXTS and target == "BOOLEAN":
        lower = pc.utf8_lower(array)
        falses_spelled = pc.if_else(pc.is_in(lower, _FALSE), "false", lower)
        return pc.if_else(pc.is_in(lower, _TRUE), "true", falses_spelled).cast(new.arrow)
    if source == "TIMESTAMP" and target == "STRING":
        digits = {"ms": 3, "us": 6, "ns": 9}[old.arrow.unit]
        surplus = digits - old.precision + (old.precision == 0)
        return pc.utf8_slice_codeunits(array.cast(new.arrow), 0, -surplus) if surplus else array.cast(new.arrow)
    raise pa.ArrowNotImplementedError(f"rtd does not convert {old}")


def _needs_only_a_cast(old: DataType, new: DataType) -> bool:
    """Whether Arrow's checked cast gives the values that Java gives."""
    source = old.root
    target = new.root
    holds_the_length = target.startswith("VAR") and 0 < old.precision <= new.precision
    return (
        (source in FLOATS and target in FLOATS)
        or (source in (*INTEGERS, *TEXTS, "BOOLEAN", "DATE") and target == "STRING")
        or (source in (*TEXTS, *BINARIES) and target == "BYTES")
        or (source in (*TEXTS, *BINARIES) and old.arrow == new.arrow and holds_the_length)
        or (source == target and source in TIMESTAMPS and old.precision <= new.precision)
        or (source, target) in (("DATE", "TIMESTAMP"), ("TIME", "TIME"))
    )
