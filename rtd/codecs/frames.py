"""Rows as Python programs hold them, turned into Arrow. pandas and Polars are recognised, never imported."""

from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from typing import Any, cast

import pyarrow as pa

from rtd.codecs.casting.faults import BadValueError, row_number, show
from rtd.codecs.casting.names import NameMatchError, check_column_count, match_names
from rtd.codecs.casting.objects import cast_objects, columns_of, first_with, names_of, refuse_nested_keys
from rtd.codecs.casting.tables import target_of
from rtd.codecs.decoding.evolution import Evolution, evolution_for
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions
from rtd.codecs.decoding.parts import Caster, Part, parts_of
from rtd.codecs.remedies import OptionError
from rtd.errors import InvalidInputError
from rtd.format.schema import TableSchema

_SIZED_VALUES = (str, bytes, bytearray, memoryview, Mapping)
_CONVERSION_ERRORS = (pa.ArrowException, ArithmeticError, TypeError, ValueError)


def to_arrow(data: object, schema: TableSchema, options: ReadOptions = DEFAULT_OPTIONS) -> pa.Table:
    """A table for `casting.conform`, in which Python's own values have the schema's types.

    Arrow's columns are left for `conform` to cast, unless there are options, of which it knows nothing.
    """
    if isinstance(data, pa.RecordBatch | pa.Table):
        table = _from_batches([data])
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
        if not items or not isinstance(items[0], pa.RecordBatch | pa.Table):
            return _from_rows(items, schema, options)
        table = _from_batches(items)
    else:
        raise InvalidInputError(
            f"rows must be Arrow data, a pandas or Polars frame, a dict or a list of dicts, not a {type(data).__name__}"
        )
    if options is DEFAULT_OPTIONS:
        return table
    if not table.num_columns and isinstance(data, Sized) and len(data):
        raise InvalidInputError("the rows have none of the table's columns")
    caster = Caster(schema, options, leaves_floats=True)
    return pa.Table.from_batches(map(caster.cast, parts_of(table.schema, table.to_batches(), options)))


def rereadable(data: object) -> object:
    """The same rows in a form that can be read more than once, which a stream or an iterator cannot."""
    if isinstance(data, pa.RecordBatch | pa.Table | Mapping | str | bytes):
        return data
    if _is_frame_of("pandas", data) or _is_frame_of("polars", data):
        return data
    if hasattr(data, "__arrow_c_stream__"):
        return _from_stream(data)
    if not isinstance(data, Iterable):
        return data
    items = list(data)
    return _from_batches(items) if items and isinstance(items[0], pa.RecordBatch | pa.Table) else items


def evolution_of(data: object, schema: TableSchema, options: ReadOptions = DEFAULT_OPTIONS) -> Evolution:
    """How the table must change to hold `rereadable` data. What is no data at all is left for `to_arrow` to refuse."""
    if isinstance(data, pa.RecordBatch | pa.Table):
        table = _from_batches([data])
        return evolution_for(parts_of(table.schema, table.to_batches(), options), schema, options)
    columns: list[tuple[str, pa.Array | list[Any]]] = []
    if _is_frame_of("pandas", data):
        for name, series in _pandas_columns(data):
            values = _pandas_values(series, name)
            # pandas makes floats of a column in which every value is missing, so that type says nothing.
            is_blank = not isinstance(values, list) and values.null_count == len(values)
            columns.append((name, pa.nulls(len(values)) if is_blank else values))
    elif _is_frame_of("polars", data):
        columns = [(series.name, _polars_values(series, series.name)) for series in cast(Any, data).get_columns()]
    elif isinstance(data, Mapping | list):
        rows = [row for row in (data if isinstance(data, list) else [data]) if isinstance(row, Mapping)]
        names = names_of(rows)
        check_column_count(len(names))
        columns = [(name, [row.get(name) for row in rows]) for name in names]
    arrays = [values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values for _, values in columns]
    part = Part([name for name, _ in columns], arrays, max(map(len, arrays), default=0), row_number, options.spelling())
    return evolution_for([part], schema, options)


def _is_frame_of(library: str, data: object) -> bool:
    return any(base.__module__.startswith(library) and base.__name__ == "DataFrame" for base in type(data).__mro__)


def _from_stream(data: object) -> pa.Table:
    try:
        return pa.RecordBatchReader.from_stream(data).read_all()
    except pa.ArrowInvalid as error:
        raise InvalidInputError(f"this {type(data).__name__} is not a table: {error}") from None


def _from_batches(batches: list[Any]) -> pa.Table:
    for number, batch in enumerate(batches, 1):
        if not isinstance(batch, pa.RecordBatch | pa.Table):
            raise InvalidInputError(f"item {number} is a {type(batch).__name__}, but the first is an Arrow batch")
        if batch.schema != batches[0].schema:
            raise InvalidInputError(f"batch {number} has other columns or types than the first; write them apart")
    tables = [batch if isinstance(batch, pa.Table) else pa.Table.from_batches([batch]) for batch in batches]
    return pa.concat_tables(tables)


def _from_row(row: Mapping[Any, Any], schema: TableSchema, options: ReadOptions) -> pa.Table:
    """A dict is one row. One that holds nothing but lists is refused, unless those columns of the table are nested."""
    if row and all(isinstance(value, Sized) and not isinstance(value, _SIZED_VALUES) for value in row.values()):
        types = target_of(schema).types
        if not all(name in types and types[name].is_nested for name in row):
            raise InvalidInputError("a dict is one row, but this one holds columns; pass pyarrow.table(columns)")
    return _from_rows([dict(row)], schema, options)


def _from_rows(rows: list[Any], schema: TableSchema, options: ReadOptions) -> pa.Table:
    options.check_columns(schema.by_name)
    if (batch := target_of(schema).shortcut.batch(rows)) is not None:
        return pa.Table.from_batches([batch])
    for index, row in enumerate(rows):
        if type(row) is not dict and not isinstance(row, Mapping):  # The first test is far quicker than the second.
            raise InvalidInputError(f"{row_number(index)}: {show(row)} is not a dict")
    try:
        columns = columns_of(rows, target_of(schema).types, ignore_unknown=options.ignore_unknown)
    except NameMatchError as error:
        raise OptionError(f"{row_number(first_with(rows, error.name))}: {error}", *error.remedies) from None
    if rows and not columns:
        raise InvalidInputError("the rows have no columns")
    return pa.table({name: _from_values(values, name, schema, options) for name, values in columns.items()})


def _from_pandas(frame: Any, schema: TableSchema, options: ReadOptions) -> pa.Table:
    columns = _pandas_columns(frame)
    arrays = {}
    for name, position in _positions([name for name, _ in columns], schema, options).items():
        values = _pandas_values(columns[position][1], name)
        arrays[name] = _from_values(values, name, schema, options) if isinstance(values, list) else values
    return pa.table(arrays)


def _pandas_columns(frame: Any) -> list[tuple[str, Any]]:
    """A named index is data."""
    columns = [
        (name, frame.index.get_level_values(level))
        for level, name in enumerate(frame.index.names)
        if name is not None and name not in frame.columns
    ]
    return [(str(name), series) for name, series in (*columns, *frame.items())]


def _pandas_values(series: Any, name: str) -> pa.Array | pa.ChunkedArray | list[Any]:
    """NaN is pandas's missing value, and so becomes null."""
    try:
        if series.dtype != object:
            return pa.array(series, from_pandas=True)
        missing = series.isna()  # This raises at a decimal that is a signalling NaN.
    except _CONVERSION_ERRORS as error:
        raise InvalidInputError(f"column {show(name)} has a value that cannot be read: {error}") from None
    return [None if is_missing else value for value, is_missing in zip(series, missing, strict=True)]


def _from_polars(frame: Any, schema: TableSchema, options: ReadOptions) -> pa.Table:
    arrays = {}
    for name, position in _positions(frame.columns, schema, options).items():
        values = _polars_values(frame.to_series(position), name)
        arrays[name] = _from_values(values, name, schema, options) if isinstance(values, list) else values
    return pa.table(arrays)


def _polars_values(series: Any, name: str) -> pa.ChunkedArray | list[Any]:
    if _needs_python(series.dtype):
        return series.to_list()
    try:
        return pa.table(series.to_frame()).column(0)  # Older versions export only a frame rightly.
    except _CONVERSION_ERRORS as error:
        raise InvalidInputError(f"column {show(name)}: Arrow has no {series.dtype}: {error}") from None


def _needs_python(dtype: Any) -> bool:
    """Polars exports 128-bit integers in a form that Arrow does not know, and objects as their addresses in memory.

    Python's times have no nanoseconds, so a column that also has those is left for Arrow to refuse.
    """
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


def _positions(names: Sequence[str], schema: TableSchema, options: ReadOptions) -> dict[str, int]:
    """Where each of the table's columns is among those of a frame."""
    try:
        return match_names(names, target_of(schema).types, ignore_unknown=options.ignore_unknown)
    except NameMatchError as error:
        raise OptionError(str(error), *error.remedies) from None


def _from_values(values: Sequence[Any], name: str, schema: TableSchema, options: ReadOptions) -> pa.Array:
    kind = target_of(schema).types[name]
    try:
        if name in schema.primary_keys:
            refuse_nested_keys(values, kind)
        return cast_objects(values, kind, options.spelling(name))
    except BadValueError as fault:
        raise fault.located(name, row_number) from None
