"""Whole requests: their columns, their row kinds, and the nulls that a table forbids."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError, Place, first_failing, first_true, refuse_where, row_number, show
from rtd.codecs.casting.names import match_names
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.target import target_of
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, RowKind
from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, TEXTS, DataType, Field, stored_type
from rtd.rows.changes import Changes

_TEXT = DataType("STRING")


def conform(
    data: pa.Table | pa.RecordBatch, schema: TableSchema, *, delete: bool = False, place: Place = row_number
) -> Changes:
    """Check and cast a whole request, or raise an InvalidInputError that names the row, column and value.

    Missing nullable columns are null. A retraction needs only its key; its other NOT NULL columns get a zero value.
    """
    target = target_of(schema)
    batch = validated(data, place)
    kinds = np.full(batch.num_rows, RowKind.DELETE, np.int8) if delete else None
    given: Collection[str] = target.types
    declared = batch.schema
    if (is_exact := declared.equals(schema.arrow, check_metadata=True)) or declared.equals(target.nullable):
        for at in target.limited:
            _cast(batch.column(at), schema.fields[at], place)
        if is_exact and not any(batch.column(at).null_count for at in target.required):
            return Changes(batch, kinds)
        columns = batch.columns
    else:
        given = positions = match_names(declared.names, target.types)
        columns = [_column(batch, positions, field, place) for field in schema.fields]
        if KIND_COLUMN in positions and not delete:
            kinds = _read_kinds(batch.column(positions[KIND_COLUMN]), place)
    for at in target.required:
        if columns[at].null_count:
            field = schema.fields[at]
            is_key = field.name in schema.primary_keys
            _refuse_nulls(columns[at], field, None if is_key else kinds, is_key, field.name in given, place)
            columns[at] = _fill_zeros(columns[at], field.type)
    return Changes(pa.RecordBatch.from_arrays(columns, schema=schema.arrow), kinds)


def plain_form(declared: pa.Schema, schema: TableSchema) -> pa.Schema | None:
    """If rows of this schema need no cast, the one object that stands for all such schemas that are equal to it."""
    if declared.equals(schema.arrow):
        return schema.arrow
    nullable = target_of(schema).nullable
    return nullable if declared.equals(nullable) else None


def conform_keys(data: pa.Table | pa.RecordBatch, schema: TableSchema) -> pa.RecordBatch:
    """The primary-key columns alone, in the key's order. The table's other columns may be there, and are ignored."""
    if not schema.primary_keys:
        raise InvalidInputError("the table has no primary key to look rows up by")
    batch = validated(data, row_number)
    target = target_of(schema)
    if any(map(batch.schema.equals, target.plain_keys)) and not any(column.null_count for column in batch.columns):
        return batch
    positions = match_names(batch.schema.names, target.types)
    fields = [schema.by_name[name] for name in schema.primary_keys]
    columns = [_column(batch, positions, field, row_number) for field in fields]
    for field, column in zip(fields, columns, strict=True):
        if column.null_count:
            _refuse_nulls(column, field, None, True, field.name in positions, row_number)
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema([field.arrow for field in fields]))


def validated(data: pa.Table | pa.RecordBatch, place: Place) -> pa.RecordBatch:
    """One batch whose buffers are safe to touch."""
    batches = [data] if isinstance(data, pa.RecordBatch) else data.to_batches()
    start = 0
    for batch in batches:
        try:
            batch.validate(full=True)
        except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
            raise _malformed(batch, error, start, place) from None
        start += batch.num_rows
    if len(batches) == 1:
        return batches[0]
    if not batches:
        return pa.RecordBatch.from_arrays([pa.nulls(0)] * data.num_columns, names=data.schema.names)
    try:
        return pa.concat_batches(batches)
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError) as error:
        raise TooLargeError(f"the request's batches do not fit in one; send them apart ({error})") from None


def _malformed(batch: pa.RecordBatch, error: Exception, start: int, place: Place) -> InvalidInputError:
    try:
        batch.validate()
    except (pa.ArrowInvalid, pa.ArrowIndexError):
        return InvalidInputError(f"the Arrow data is malformed: {error}")
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        try:
            column.validate(full=True)
        except (pa.ArrowInvalid, pa.ArrowIndexError) as cause:
            if column.type == pa.string() and "UTF8" in str(cause):  # Then the offsets are sound.
                index = first_failing(column, lambda part: part.validate(full=True))
                value = column.view(pa.binary())[index].as_py()
                return BadValueError(start + index, f"{show(value)} is not UTF-8 text").located(name, place)
            return InvalidInputError(f"column {show(name)}: the Arrow data is malformed: {cause}")
    return InvalidInputError(f"the Arrow data is malformed: {error}")


def _column(batch: pa.RecordBatch, positions: Mapping[str, int], field: Field, place: Place) -> pa.Array:
    if field.name not in positions:
        return pa.nulls(batch.num_rows, field.type.arrow)
    return _cast(batch.column(positions[field.name]), field, place)


def _cast(array: pa.Array, field: Field, place: Place) -> pa.Array:
    return cast_column(array, field.name, field.type, Spelling(), place)


def cast_column(array: pa.Array, name: str, kind: DataType, spelling: Spelling, place: Place) -> pa.Array:
    try:
        return cast_array(array, kind, spelling)
    except BadValueError as fault:
        raise fault.located(name, place) from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError, UnicodeError) as error:
        raise InvalidInputError(f"column {show(name)}: {show(array.type)} cannot be read as {kind}: {error}") from None


def _read_kinds(column: pa.Array, place: Place) -> NDArray[np.int8] | None:
    texts = cast_column(column, KIND_COLUMN, _TEXT, Spelling(), place)
    kinds = pc.index_in(texts, pa.array(KIND_SPELLINGS))
    try:
        if kinds.null_count > texts.null_count:
            refuse_where(texts, pc.and_(kinds.is_null(), texts.is_valid()), "is none of +I, +U, -U and -D")
    except BadValueError as fault:
        raise fault.located(KIND_COLUMN, place) from None
    numbers: NDArray[np.int8] = kinds.fill_null(0).to_numpy().astype(np.int8)
    return numbers if numbers.any() else None


def _refuse_nulls(
    column: pa.Array, field: Field, kinds: NDArray[np.int8] | None, is_key: bool, is_given: bool, place: Place
) -> None:
    forbidden = column.is_null() if kinds is None else pc.and_(column.is_null(), pa.array(kinds % 2 == 0))
    if (index := first_true(forbidden)) is not None:
        reason = "part of the primary key" if is_key else "NOT NULL"
        problem = f"null is not allowed, since the column is {reason}" if is_given else f"missing, but it is {reason}"
        raise BadValueError(index, problem).located(field.name, place)


def _fill_zeros(column: pa.Array, kind: DataType) -> pa.Array:
    picks = np.where(column.is_null().to_numpy(zero_copy_only=False), len(column), np.arange(len(column)))
    return pa.concat_arrays([column, _zero(kind)]).take(picks)


def _zero(kind: DataType) -> pa.Array:
    if kind.root == "ROW":
        return pa.StructArray.from_arrays([_zero(child.type) for child in kind.children], fields=list(kind.arrow))
    if kind.is_nested:
        return pa.array([[]], kind.arrow)
    value = "" if kind.root in TEXTS + BINARIES else False if kind.root == "BOOLEAN" else 0
    return pa.array([value], stored_type(kind.arrow)).view(kind.arrow)
