"""What is particular to MongoDB's documents, as `ExtractNewDocumentState` flattens them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rtd.rows.order import Mask
from rtd.sources.debezium.events import DOCUMENT_ID, Images, Values
from rtd.sources.debezium.schemas import Declared

KEY_ID = "id"
"""What the event's key calls the document's `_id`."""


def id_columns(key: dict[str, Any] | None, row: dict[str, Any]) -> tuple[str, ...]:
    """The columns of a flattened row that hold its key's `id`, if they are a document's. Otherwise there are none."""
    if key is None or key.keys() != {KEY_ID}:
        return ()
    if row.get(DOCUMENT_ID) == key[KEY_ID]:
        return (DOCUMENT_ID,)
    names = tuple(map(_flattened_name, key[KEY_ID])) if isinstance(key[KEY_ID], dict) else ()
    return names if row.keys() >= set(names) else ()


def as_document_key(key: Images, primary_key: Collection[str]) -> Images:
    """The events' keys under the names that their documents use, if the table is keyed by those."""
    # Only a relational connector, or MongoDB's before flattening, gives the key's schema such a name.
    is_untouched = key.declared is not None and key.declared.name.endswith(".Key")
    if key.columns.keys() != {KEY_ID} or KEY_ID in primary_key or is_untouched:
        return key
    ids = key.columns[KEY_ID]
    declared = key.declared.members.get(KEY_ID) if key.declared else None
    if DOCUMENT_ID in primary_key:
        return replace(key, columns={DOCUMENT_ID: ids}, declared=declared and _struct({DOCUMENT_ID: declared}))
    if not any(name.startswith(_flattened_name("")) for name in primary_key):
        return key
    objects = [value if isinstance(value, dict) else {} for value in _as_list(ids)]
    parts = dict.fromkeys(part for value in objects for part in value)
    columns = {_flattened_name(part): [value.get(part) for value in objects] for part in parts}
    members = {_flattened_name(part): kind for part, kind in declared.members.items()} if declared else {}
    return replace(key, columns=columns, declared=declared and _struct(members))


def differing(first: Values, second: Values) -> Mask:
    """Where two columns both have a value, and not the same one."""
    if isinstance(first, list) or isinstance(second, list) or first.type != second.type or first.type.num_fields:
        pairs = zip(_as_list(first), _as_list(second), strict=True)
        return np.array([None not in pair and pair[0] != pair[1] for pair in pairs], np.bool_)
    if first.null_count == len(first):
        return np.zeros(len(first), np.bool_)
    return np.asarray(pc.not_equal(first, second).fill_null(False))


def _flattened_name(part: str) -> str:
    """The name that `flatten.struct` gives to a part of an `_id` that is an object."""
    return f"{DOCUMENT_ID}_{part}"


def _struct(members: dict[str, Declared]) -> Declared:
    return Declared("struct", "", members)


def _as_list(values: Values) -> list[Any]:
    return values if isinstance(values, list) else list(values.to_pylist())
