"""Which cells of a `before` image may be made up.

PostgreSQL logs only the replica identity of an old row. Debezium fills each other NOT NULL column with its default, or
else with a zero of its type, and nothing in the event says that it did. A delete that rests on such a cell would miss
its row, or lose against it. This module marks the cells, and `misses` checks their deletes against the table.
"""

import re
from collections.abc import Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rtd.format.schema import TableSchema
from rtd.rows.order import Indices, Mask
from rtd.sources.debezium.events import Images
from rtd.sources.debezium.flattening import ADDED_PREFIX
from rtd.sources.debezium.schemas import member

# The zeros of numbers, texts, UUIDs and times of day, and then those of bytes, booleans, JSON, dates and timestamps.
_ZERO = r"^([-0:.]*Z?|AA==|false|\{\}|1970-01-01(Z|T00:00:00.*)?)$"


def suspect_cells(
    before: Images, unmatched: Images, key: Images, events: Indices, is_update: Mask, schema: TableSchema
) -> dict[str, Mask]:
    """The cells that may be fillers, in the deletes that these events' `before` images stand for.

    `unmatched` has the same images as they came, with the columns that the table lacks.
    """
    suspects = {}
    for name in dict.fromkeys([*schema.primary_keys, *schema.options.sequence_fields]):
        if name not in before.columns or name.startswith(ADDED_PREFIX):
            continue
        is_in_key = key.has(name)[events] if name in key.columns else np.zeros(len(events), np.bool_)
        if is_in_key.all():
            continue
        is_suspect = _look_filled(before, name, events)
        if name in schema.partition_keys:
            is_suspect = is_suspect | _hides_its_default(before, name)
        elif name in schema.primary_keys:
            # Where the event has no key, the table's is taken to be the source's.
            is_suspect = is_suspect & key.present[events]
        elif _hides_its_default(before, name):
            # A late delete is meant to lose, so it takes a second sign that the image was filled.
            is_suspect = is_suspect | _have_blanks(unmatched, events)
        suspects[name] = is_suspect & ~is_in_key
    # An update nearly always has a whole image or none, so one real value is enough to trust it.
    if suspects and is_update.any():
        identity = {*schema.primary_keys, *key.columns}.difference(schema.partition_keys)
        is_whole = is_update & _have_real_values(before, events, without=identity)
        suspects = {name: marks & ~is_whole for name, marks in suspects.items()}
    # If the identity is another index, it is the primary key that is filled, even in the event's key.
    is_keyless = np.logical_and.reduce([_look_filled(before, name, events) for name in schema.primary_keys])
    if is_keyless.any():
        is_keyless &= _have_real_values(before, events, without=schema.primary_keys)
        suspects |= {name: suspects.get(name, is_keyless) | is_keyless for name in schema.primary_keys}
    return {name: marks for name, marks in suspects.items() if marks.any()}


def _hides_its_default(images: Images, name: str) -> bool:
    """Whether any value may be the column's default, since no schema gives that in a form that can be compared."""
    declared = member(images.declared, name)
    return declared is None or declared.type in ("struct", "float", "float32", "double", "float64")


def _look_filled(images: Images, name: str, events: Indices) -> Mask:
    """Which values are a zero, or the default that the schema declares."""
    declared = member(images.declared, name)
    default = None if declared is None or declared.default is None else _as_text(declared.default)
    values = images.take(name, events)
    if isinstance(values, list) or pa.types.is_nested(values.type):
        texts = map(_as_text, values if isinstance(values, list) else values.to_pylist())
        return np.array([text == default or re.fullmatch(_ZERO, text) is not None for text in texts], np.bool_)
    spelled = values.cast(pa.string())
    is_filler = pc.match_substring_regex(spelled, _ZERO)
    if default is not None:
        is_filler = pc.or_(is_filler, pc.equal(spelled.cast(pa.binary()), default.encode(errors="replace")))
    return np.asarray(is_filler.fill_null(False))


def _have_real_values(images: Images, events: Indices, without: Collection[str]) -> Mask:
    found = np.zeros(len(events), np.bool_)
    for name in images.columns:
        if name not in without and not name.startswith(ADDED_PREFIX) and not found.all():
            found |= images.has(name)[events] & ~_look_filled(images, name, events)
    return found


def _have_blanks(images: Images, events: Indices) -> Mask:
    """Which images have a null or a zero, as a filled one does unless all of its columns have other defaults."""
    found = np.zeros(len(events), np.bool_)
    for name in images.columns:
        if not name.startswith(ADDED_PREFIX) and not found.all():
            found |= ~images.has(name)[events] | _look_filled(images, name, events)
    return found


def _as_text(value: object) -> str:
    """A parsed value as Arrow would spell it. A decimal that brings its own scale is known by its bytes."""
    if isinstance(value, dict) and value.keys() == {"scale", "value"}:
        value = value["value"]
    return str(value).lower() if isinstance(value, bool) else str(value)
