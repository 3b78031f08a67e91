"""Any Arrow array, cast to any type."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.codecs.casting.faults import BadValueError, first_true, wrong_type
from rtd.codecs.casting.names import NameMatchError, match_names
from rtd.codecs.casting.nesting import build_lists, build_maps, build_rows
from rtd.codecs.casting.objects import cast_objects
from rtd.codecs.casting.scalars import cast_scalars, has_limits
from rtd.codecs.casting.spelling import Spelling, tidy
from rtd.format.types import DataType

VIEWS = (pa.string_view().id, pa.binary_view().id)

_PLAIN = {
    pa.large_string().id: pa.string(),
    pa.string_view().id: pa.string(),
    pa.large_binary().id: pa.binary(),
    pa.binary_view().id: pa.binary(),
    pa.binary(1).id: pa.binary(),
    pa.float16().id: pa.float32(),
}


def cast_array(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    """The same values as `kind.arrow`, or a BadValueError. The caller checks that a NOT NULL column has no nulls."""
    if array.type == kind.arrow:
        if kind.is_nested and not has_limits(kind):
            return array
    else:
        array = plain(array)
        if array.null_count == len(array):
            return pa.nulls(len(array), kind.arrow)
    return _cast_nested(array, kind, spelling) if kind.is_nested else cast_scalars(array, kind, spelling)


def plain(array: pa.Array) -> pa.Array:
    """The same values in Arrow's simplest layout, at the top level."""
    source = array.type
    if isinstance(source, pa.BaseExtensionType):
        return plain(array.storage)
    if pa.types.is_dictionary(source):
        return plain(array.dictionary).take(array.indices)
    if pa.types.is_run_end_encoded(source):
        return plain(pc.run_end_decode(array))
    if source.id in VIEWS and array.null_count:
        array = _without_stale_views(array)
    return array.cast(_PLAIN[source.id]) if source.id in _PLAIN else array


def _without_stale_views(array: pa.Array) -> pa.Array:
    """Arrow's validation skips the views of nulls, but its cast follows them, wherever they point."""
    validity, views, *data = array.buffers()
    cleared = np.frombuffer(views, np.uint64, 2 * (array.offset + len(array))).reshape(-1, 2).copy()
    cleared[array.offset :][array.is_null().to_numpy(zero_copy_only=False)] = 0
    return pa.Array.from_buffers(array.type, len(array), [validity, pa.py_buffer(cleared), *data], offset=array.offset)


def is_list(arrow: pa.DataType) -> bool:
    return bool(pa.types.is_nested(arrow) and hasattr(arrow, "value_field"))


def as_entries(maps: pa.MapArray) -> pa.ListArray:
    """Maps as lists of key and value, which Arrow's list functions take."""
    entry = pa.list_(maps.values.type)
    return pa.Array.from_buffers(entry, len(maps), maps.buffers()[:2], offset=maps.offset, children=[maps.values])


def leaves(array: pa.Array) -> Iterator[pa.Array]:
    """The arrays of scalars inside lists, maps and structs, or else the array itself."""
    if pa.types.is_struct(array.type):
        for member in array.flatten():
            yield from leaves(member)
    elif pa.types.is_map(array.type):
        yield from leaves(as_entries(array))
    elif is_list(array.type):
        yield from leaves(array.flatten())
    else:
        yield array


def _cast_nested(array: pa.Array, kind: DataType, spelling: Spelling) -> pa.Array:
    cast = partial(cast_array, spelling=spelling)
    if pa.types.is_string(array.type):
        # The text is JSON, so the marks and nulls of the file around it do not apply inside.
        inner = replace(spelling, nulls=frozenset(), decimal=None, doubts_point=False)
        return cast_objects(tidy(array, spelling, keep_nan=False).to_pylist(), kind, inner)
    if pa.types.is_struct(array.type) and kind.root == "ROW":
        try:
            given = [member.name for member in array.type]
            positions = match_names(given, [child.name for child in kind.children], noun="member")
        except NameMatchError as error:
            raise BadValueError(first_true(array.is_valid()) or 0, str(error)) from None
        members = array.flatten()
        return build_rows({name: members[at] for name, at in positions.items()}, array.is_null(), kind, cast)
    lists = as_entries(array) if pa.types.is_map(array.type) else array
    if is_list(lists.type) and kind.root != "ROW":
        lengths = pc.list_value_length(lists).fill_null(0).to_numpy()
        entries = lists.flatten()
        if kind.root == "ARRAY":
            return build_lists(lengths, array.is_null(), entries, kind, cast)
        if pa.types.is_struct(entries.type) and entries.type.num_fields == 2:
            members = entries.flatten()
            keys, values = reversed(members) if entries.type.field(1).name == "key" else members
            return build_maps(lengths, array.is_null(), keys, values, kind, cast)
        if not len(entries):
            return build_maps(lengths, array.is_null(), pa.nulls(0), pa.nulls(0), kind, cast)
    raise wrong_type(array, kind)
