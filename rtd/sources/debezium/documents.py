"""What is particular to MongoDB's documents, as `ExtractNewDocumentState` flattens them."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow.compute as pc

from rtd.rows.order import Mask
from rtd.sources.debezium.events import Images, Values
from rtd.sources.debezium.flattening import DOCUMENT_ID, KEY_ID, id_part_name
from rtd.sources.debezium.schemas import Declared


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
    if not any(name.startswith(id_part_name("")) for name in primary_key):
        return key
    objects = [value if isinstance(value, dict) else {} for value in _as_list(ids)]
    parts = dict.fromkeys(part for value in objects for part in value)
    columns = {id_part_name(part): [value.get(part) for value in objects] for part in parts}
    members = {id_part_name(part): kind for part, kind in declared.members.items()} if declared else {}
    return replace(key, columns=columns, declared=declared and _struct(members))


def differing(first: Values, second: Values) -> Mask:
    """Where two columns both have a value, and not the same one."""
    if isinstance(first, list) or isinstance(second, list) or first.type != second.type or first.type.num_fields:
        pairs = zip(_as_list(first), _as_list(second), strict=True)
        return np.array([None not in pair and pair[0] != pair[1] for pair in pairs], np.bool_)
    if first.null_count == len(first):
        return np.zeros(len(first), np.bool_)
    return np.asarray(pc.not_equal(first, second).fill_null(False))


def _struct(members: dict[str, Declared]) -> Declared:
    return Declared("struct", "", members)


def _as_list(values: Values) -> list[Any]:
    return values if isinstance(values, list) else list(values.to_pylist())
