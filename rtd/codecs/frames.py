"""Rows as Python programs hold them, turned into Arrow. pandas and Polars are recognised, never imported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from datetime import datetime
from typing import Any

import pyarrow as pa

from rtd.codecs.casting.faults import BadValueError, row_number, show
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.casting.objects import cast_objects, columns_of, first_with, names_of
from rtd.codecs.casting.spelling import Spelling
from rtd.codecs.casting.target import target_of
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions
from rtd.codecs.decoding.parts import Caster, parts_of
from rtd.codecs.remedies import OptionError
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema
from rtd.format.types import DataType

__all__ = ["to_arrow"]

_ARROW_ROWS = (pa.RecordBatch, pa.Table)
_SIZED_VALUES = (str, bytes, bytearray, memoryview, Mapping)
_CONVERSION_ERRORS = (pa.ArrowException, OverflowError, TypeError, ValueError)


def to_arrow(data: object, schema: TableSchema | None = None, options: ReadOptions = DEFAULT_OPTIONS) -> pa.Table:
    """A table for `casting.conform`. Python's own values take the schema's types where there is one.

    Arrow's columns are left for `conform` to cast, unless there are options, of which it knows nothing.
    """
    if isinstance(data, pa.Table):
        table = data
    elif isinstance(data, pa.RecordBatch):
        table = pa.Table.from_batches([data])
    elif _is_frame_of("pandas", data):
        table = _from_pandas(data, schema, options)
    elif _is_frame_of("polars", data):
        table = _from_polars(data, schema, options)
    elif hasattr(data, "__arrow_c_stream__"):
        table = _from_stream(data)
    elif isinstance(data, Mapping):
        return _from_row(data, schema, options)
    elif isinstance(data, Iterable) and not isinstance(data, str | bytes):
        items = list(data)
        if not items or not isinstance(items[0], _ARROW_ROWS):
            return _from_rows(items, schema, options)
        table = _from_batches(items)
    else:
        raise InvalidInputError(
            f"rows must be Arrow data, a pandas or Polars frame, a dict or a list of dicts, not a {type(data).__name__}"
        )
    if schema is None or options is DEFAULT_OPTIONS:
        return table
    if not table.num_columns and isinstance(data, Sized) and len(data):
        raise InvalidInputError("the rows have none of the table's columns")
    caster = Caster(schema, options, leaves_floats=True)
    return pa.Table.from_batches(map(caster.cast, parts_of(table.schema, table.to_batches(), options)))


def _from_stream(data: object) -> pa.Table:
    try:
        return pa.RecordBatchReader.from_stream(data).read_all()
    except pa.ArrowInvalid as error:
        raise InvalidInputError(f"this {type(data).__name__} is not a table: {error}") from None


def _is_frame_of(library: str, data: object) -> bool:
    return any(base.__module__.startswith(library) and base.__name__ == "DataFrame" for base in type(data).__mro__)


def _from_batches(batches: list[Any]) -> pa.Table:
    for number, batch in enumerate(batches, 1):
        if not isinstance(batch, _ARROW_ROWS):
            raise InvalidInputError(f"item {number} is a {type(batch).__name__}, but the first is an Arrow batch")
        if batch.schema != batches[0].schema:
            raise InvalidInputError(f"batch {number} has other columns or types than the first; write them apart")
    return pa.concat_tables(map(to_arrow, batches))


def _from_row(row: Mapping[Any, Any], schema: TableSchema | None, options: ReadOptions) -> pa.Table:
    """A dict is one row. One of nothing but lists is a dict of columns, unless the table's columns are nested."""
    if row and all(isinstance(value, Sized) and not isinstance(value, _SIZED_VALUES) for value in row.values()):
        types = target_of(schema).types if schema else {}
        if not all(name in types and types[name].is_nested for name in row):
            raise InvalidInputError("a dict is one row, but this one holds columns; pass pyarrow.table(columns)")
    return _from_rows([dict(row)], schema, options)


def _from_rows(rows: list[Any], schema: TableSchema | None, options: ReadOptions) -> pa.Table:
    if schema:
        options.check_columns(schema.by_name)
    if schema and (batch := target_of(schema).shortcut.batch(rows)) is not None:
        return pa.Table.from_batches([batch])
    for index, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):
            raise InvalidInputError(f"{row_number(index)}: {show(row)} is not a dict")
    try:
        types: Mapping[str, DataType | None] = target_of(schema).types if schema else dict.fromkeys(names_of(rows))
        columns = columns_of(rows, types, ignore_unknown=options.ignore_unknown)
    except NameMatchError as error:
        raise OptionError(f"{row_number(first_with(rows, error.name))}: {error}", *error.remedies) from None
    if rows and not columns:
        raise InvalidInputError("the rows have no columns")
    return pa.table({name: _from_values(values, name, types[name], options) for name, values in columns.items()})


def _from_pandas(frame: Any, schema: TableSchema | None, options: ReadOptions) -> pa.Table:
    """A named index is data. NaN is pandas's missing value, and so becomes null."""
    named = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name is not None]
    series = [pair for pair in named if pair[0] not in frame.columns] + list(frame.items())
    names = [str(name) for name, _ in series]
    kept = _kept_columns(names, schema, options)
    columns = []
    for at, (name, kind) in kept.items():
        column = series[at][1]
        if column.dtype == object:
            values = [None if gone else value for value, gone in zip(column, column.isna(), strict=True)]
            columns.append(_from_values(values, name, kind, options))
        else:
            try:
                columns.append(pa.array(column, from_pandas=True))
            except _CONVERSION_ERRORS as error:
                raise InvalidInputError(f"column {show(names[at])}: {error}") from None
    return pa.Table.from_arrays(columns, [names[at] for at in kept])


def _from_polars(frame: Any, schema: TableSchema | None, options: ReadOptions) -> pa.Table:
    """Polars exports 128-bit integers in a form that Arrow does not know, and objects as their addresses in memory."""
    kept = _kept_columns(frame.columns, schema, options)
    columns = []
    for at, (name, kind) in kept.items():
        series = frame.to_series(at)
        if _needs_python(series.dtype):
            columns.append(_from_values(series.to_list(), name, kind, options))
            continue
        try:
            columns.append(pa.chunked_array(series))
        except _CONVERSION_ERRORS as error:
            raise InvalidInputError(f"column {show(series.name)}: Arrow has no {series.dtype}: {error}") from None
    return pa.Table.from_arrays(columns, [frame.columns[at] for at in kept])


def _needs_python(dtype: Any) -> bool:
    """Python's times have no nanoseconds, so a column that also has those is left for Arrow to refuse."""
    leaves = list(_leaves(dtype))
    names = {str(leaf.base_type()) for leaf in leaves}
    has_nanoseconds = "Time" in names or any(getattr(leaf, "time_unit", None) == "ns" for leaf in leaves)
    return bool(names & {"Object", "Int128", "UInt128"}) and not has_nanoseconds


def _leaves(dtype: Any) -> Iterator[Any]:
    if hasattr(dtype, "fields"):
        for member in dtype.fields:
            yield from _leaves(member.dtype)
    elif hasattr(dtype, "inner"):
        yield from _leaves(dtype.inner)
    else:
        yield dtype


def _kept_columns(
    names: Sequence[str], schema: TableSchema | None, options: ReadOptions
) -> dict[int, tuple[str, DataType | None]]:
    """The table's name and type for each position in a frame. Unless ignored, unknown columns stay, to be refused."""
    types = target_of(schema).types if schema else {}
    known = {at: (name, types[name]) for name, at in match_names(names, types, ignore_unknown=True).items()}
    positions = known if options.ignore_unknown else range(len(names))
    return {at: known.get(at, (names[at], None)) for at in positions}


def _from_values(values: Sequence[Any], name: str, kind: DataType | None, options: ReadOptions) -> pa.Array:
    try:
        return _guess(values) if kind is None else cast_objects(values, kind, options.spelling(name))
    except BadValueError as fault:
        raise fault.located(name, row_number) from None


def _guess(values: Sequence[Any]) -> pa.Array:
    # Arrow takes the first value's word for it, and would shift zoneless times or cut datetimes to dates.
    sorts = {(type(v), isinstance(v, datetime) and v.tzinfo is None) for v in values if v is not None}
    try:
        if len(sorts) <= 1 or sorts <= {(int, False), (float, False)}:
            return pa.array(values)
    except _CONVERSION_ERRORS as error:
        if sorts & {(dict, False), (list, False)}:
            raise BadValueError(0, f"the values from here on have no one type: {error}") from None
    return cast_objects(values, DataType("STRING"), Spelling())
