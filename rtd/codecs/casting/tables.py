"""Whole requests: their columns, their row kinds, and the nulls that a table forbids."""

from collections.abc import Collection, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.arrays import cast_array
from rtd.codecs.casting.faults import BadValueError, Place, bad_value, first_failing, first_true, row_number, show
from rtd.codecs.casting.names import match_names
from rtd.codecs.casting.scalars import has_limits
from rtd.codecs.casting.shortcut import Shortcut
from rtd.codecs.casting.spelling import Spelling
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS, RowKind
from rtd.format.schema import TableSchema
from rtd.format.types import BINARIES, TEXTS, DataType, Field, from_stored
from rtd.rows.batches import Changes


class Target:
    """What input to one schema is checked against. `target_of` works it out once, and it never changes after that."""

    def __init__(self, schema: TableSchema) -> None:
        fields = schema.fields
        keys = [schema.by_name[name] for name in schema.primary_keys]
        self.types = {KIND_COLUMN: DataType("STRING")} | {field.name: field.type for field in fields}
        """The type of every column that input may have."""
        self.nullable = pa.schema([field.arrow.with_nullable(True) for field in fields])
        """The table's columns as most senders declare them."""
        key_forms = [pa.schema([key.arrow.with_nullable(nullable) for key in keys]) for nullable in (True, False)]
        self.plain_keys = [] if any(has_limits(key.type) for key in keys) else key_forms
        """The primary key's columns in the forms that need no cast."""
        self.plain_schemas = {
            form.serialize().to_pybytes(): form for form in (schema.arrow, self.nullable, *self.plain_keys)
        }
        """The schemas that need no cast, by the message that begins an Arrow stream of each."""
        self.limited = [at for at, field in enumerate(fields) if has_limits(field.type)]
        """The positions of the columns whose values need a check even if their Arrow type is right."""
        self.required = [at for at, field in enumerate(fields) if not field.type.nullable or field in keys]
        """The positions of the columns that forbid null."""
        self.row_bytes = sum(_slot_bytes(field.type) for field in fields)
        """The least that a row takes in memory, however little of it was sent."""
        self.shortcut = Shortcut(fields, [fields[at].name for at in self.required])
        self.key_shortcut = Shortcut(keys, schema.primary_keys)
        """This reads rows that have the primary key's columns and no other."""


def target_of(schema: TableSchema) -> Target:
    """The target is kept in the schema, as a `cached_property` is. Hashing a schema costs more than a small write."""
    cached: dict[str, Target] = vars(schema)
    if "_target" not in cached:
        cached["_target"] = Target(schema)
    return cached["_target"]


def _slot_bytes(kind: DataType) -> int:
    if kind.root == "ROW":
        return sum(_slot_bytes(child.type) for child in kind.children)
    return 4 if kind.is_nested or kind.root in TEXTS + BINARIES else max(1, int(kind.arrow.bit_width) // 8)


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
    is_exact = declared.equals(schema.arrow, check_metadata=True)
    if is_exact or declared.equals(target.nullable):
        for at in target.limited:
            cast_column(batch.column(at), schema.fields[at].name, schema.fields[at].type, Spelling(), place)
        if is_exact and not any(batch.column(at).null_count for at in target.required):
            return Changes(batch, kinds)
        columns = batch.columns
    else:
        positions = match_names(declared.names, target.types)
        given = positions.keys()
        columns = [_column(batch, positions, field, place) for field in schema.fields]
        if KIND_COLUMN in positions and not delete:
            kinds = _read_kinds(batch.column(positions[KIND_COLUMN]), place)
    for at in target.required:
        if columns[at].null_count:
            field = schema.fields[at]
            _refuse_nulls(columns[at], field.name, schema, kinds, given, place)
            columns[at] = columns[at].fill_null(_zero(field.type)[0])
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
            _refuse_nulls(column, field.name, schema, None, positions, row_number)
    return pa.RecordBatch.from_arrays(columns, schema=pa.schema([field.arrow for field in fields]))


def validated(data: pa.Table | pa.RecordBatch, place: Place) -> pa.RecordBatch:
    """One batch whose buffers are safe to touch."""
    batches = [data] if isinstance(data, pa.RecordBatch) else data.to_batches()
    start = 0
    for batch in batches:
        if damage := _damage(batch):
            raise _malformed(batch, damage, start, place)
        start += batch.num_rows
    if len(batches) == 1:
        return batches[0]
    if not batches:
        return pa.RecordBatch.from_arrays([pa.nulls(0)] * data.num_columns, names=data.schema.names)
    try:
        return pa.concat_batches(batches)
    except (pa.ArrowInvalid, pa.ArrowCapacityError, pa.ArrowNotImplementedError) as error:
        raise TooLargeError(f"the request's batches do not fit in one; send them apart ({error})") from None


def _damage(data: pa.RecordBatch | pa.Array, *, full: bool = True) -> str | None:
    try:
        data.validate(full=full)
    except (pa.ArrowInvalid, pa.ArrowIndexError) as error:
        return f"the Arrow data is malformed: {error}"
    return None


def _malformed(batch: pa.RecordBatch, damage: str, start: int, place: Place) -> InvalidInputError:
    """An error that names the damaged column, if the batch is sound enough to be taken apart."""
    if _damage(batch, full=False):
        return InvalidInputError(damage)
    for name, column in zip(batch.schema.names, batch.columns, strict=True):
        if cause := _damage(column):
            # Strings that are sound as bytes can be at fault only in their encoding.
            if column.type == pa.string() and not _damage(column.view(pa.binary())):
                index = first_failing(column, lambda part: part.validate(full=True))
                value = column.view(pa.binary())[index].as_py()
                return BadValueError(start + index, f"{show(value)} is not UTF-8 text").located(name, place)
            return InvalidInputError(f"column {show(name)}: {cause}")
    return InvalidInputError(damage)


def _column(batch: pa.RecordBatch, positions: Mapping[str, int], field: Field, place: Place) -> pa.Array:
    if field.name not in positions:
        return pa.nulls(batch.num_rows, field.type.arrow)
    return cast_column(batch.column(positions[field.name]), field.name, field.type, Spelling(), place)


def cast_column(array: pa.Array, name: str, kind: DataType, spelling: Spelling, place: Place) -> pa.Array:
    try:
        return cast_array(array, kind, spelling)
    except BadValueError as fault:
        raise fault.located(name, place) from None
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError, pa.ArrowCapacityError, UnicodeError) as error:
        raise InvalidInputError(f"column {show(name)}: {show(array.type)} cannot be read as {kind}: {error}") from None


def _read_kinds(column: pa.Array, place: Place) -> NDArray[np.int8] | None:
    """The kind of each row, or None if they are all inserts."""
    texts = cast_column(column, KIND_COLUMN, DataType("STRING"), Spelling(), place)
    kinds = pc.index_in(texts, pa.array(KIND_SPELLINGS))
    if kinds.null_count > texts.null_count:
        index = first_true(pc.and_(kinds.is_null(), texts.is_valid())) or 0
        raise bad_value(texts, index, "is none of +I, +U, -U and -D").located(KIND_COLUMN, place)
    numbers: NDArray[np.int8] = kinds.fill_null(0).to_numpy().astype(np.int8)
    return numbers if numbers.any() else None


def _refuse_nulls(
    column: pa.Array,
    name: str,
    schema: TableSchema,
    kinds: NDArray[np.int8] | None,
    given: Collection[str],
    place: Place,
) -> None:
    """Only a retraction, whose kind is odd, may leave a NOT NULL column null, and only outside the key."""
    is_key = name in schema.primary_keys
    forbidden = column.is_null() if is_key or kinds is None else pc.and_(column.is_null(), pa.array(kinds % 2 == 0))
    if (index := first_true(forbidden)) is not None:
        problem = "null is not allowed, since the column is" if name in given else "missing, but it is"
        reason = "part of the primary key" if is_key else "NOT NULL"
        raise BadValueError(index, f"{problem} {reason}").located(name, place)


def _zero(kind: DataType) -> pa.Array:
    if kind.root == "ROW":
        return pa.StructArray.from_arrays([_zero(child.type) for child in kind.children], fields=list(kind.arrow))
    if kind.is_nested:
        return pa.array([[]], kind.arrow)
    if kind.root in TEXTS + BINARIES:
        return from_stored([""], kind)
    return from_stored([False if kind.root == "BOOLEAN" else 0], kind)
