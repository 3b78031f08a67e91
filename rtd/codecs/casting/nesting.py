"""Putting lists, maps and rows together from their members, whether those came from Arrow or from Python."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from rtd.codecs.casting.faults import BadValueError, bad_value, first_true
from rtd.format.types import DataType

Cast = Callable[[Any, DataType], pa.Array]
"""A function that casts the members, in whatever form the caller holds them."""

_COUNT = DataType("INT", nullable=False)


def build_lists(lengths: NDArray[np.int64], is_null: pa.Array, elements: Any, kind: DataType, cast: Cast) -> pa.Array:
    offsets = _offsets(lengths)
    values = _cast_entries(elements, kind.children[0].type, cast, offsets, "[]")
    return pa.ListArray.from_arrays(pa.array(offsets, pa.int32()), values, kind.arrow, mask=is_null)


def build_maps(
    lengths: NDArray[np.int64], is_null: pa.Array, keys: Any, values: Any, kind: DataType, cast: Cast
) -> pa.Array:
    offsets = _offsets(lengths)
    keys = _cast_entries(keys, kind.children[0].type, cast, offsets, ".key")
    values = _cast_entries(values, kind.children[1].type if kind.root == "MAP" else _COUNT, cast, offsets, ".value")
    try:
        _check_keys(keys, lengths)
    except BadValueError as fault:
        raise fault.inside(_owner(offsets, fault.index), "") from None
    return pa.MapArray.from_arrays(pa.array(offsets, pa.int32()), keys, values, kind.arrow, mask=is_null)


def build_rows(members: Mapping[str, Any], is_null: pa.Array, kind: DataType, cast: Cast) -> pa.Array:
    arrays = []
    for child in kind.children:
        try:
            given = child.name in members
            array = cast(members[child.name], child.type) if given else pa.nulls(len(is_null), child.type.arrow)
            if not child.type.nullable:
                _check_not_null(pc.and_not(array.is_null(), is_null))
        except BadValueError as fault:
            raise fault.inside(fault.index, f".{child.name}") from None
        arrays.append(array)
    return pa.StructArray.from_arrays(arrays, fields=list(kind.arrow), mask=is_null)


def _offsets(lengths: NDArray[np.int64]) -> NDArray[np.int64]:
    return np.concatenate(([0], np.cumsum(lengths)))


def _owner(offsets: NDArray[np.int64], entry: int) -> int:
    """The index of the list or map that holds an entry."""
    return int(np.searchsorted(offsets, entry, side="right")) - 1


def _cast_entries(entries: Any, kind: DataType, cast: Cast, offsets: NDArray[np.int64], step: str) -> pa.Array:
    try:
        array = cast(entries, kind)
        if not kind.nullable:
            _check_not_null(array.is_null())
    except BadValueError as fault:
        raise fault.inside(_owner(offsets, fault.index), step) from None
    return array


def _check_not_null(is_null: pa.Array) -> None:
    if (index := first_true(is_null)) is not None:
        raise BadValueError(index, "null is not allowed, since it is NOT NULL")


def _check_keys(keys: pa.Array, lengths: NDArray[np.int64]) -> None:
    if (index := first_true(keys.is_null())) is not None:
        raise BadValueError(index, "null cannot be a map's key")
    if len(keys) < 2:
        return
    # Arrow cannot hash nested values.
    hashable = pa.array(map(repr, keys.to_pylist()), pa.string()) if pa.types.is_nested(keys.type) else keys
    owners = np.repeat(np.arange(len(lengths)), lengths)
    # Each pair of a map and a key gets a number of its own, so a repeated key sorts next to its first occurrence.
    entries = owners * len(keys) + hashable.dictionary_encode().indices.to_numpy()
    order = np.argsort(entries, kind="stable")
    repeats = order[1:][np.diff(entries[order]) == 0]
    if len(repeats):
        raise bad_value(keys, int(repeats.min()), "is a key twice in one map")
