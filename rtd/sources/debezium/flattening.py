"""What a flattened row shows of the transform that made it, and so of the fields that it lacks."""

from typing import Any

ADDED_PREFIX = "__"
"""How the names of the fields that flattening adds begin."""
FLATTENED_LSNS = ("__lsn", "__source_lsn")
DOCUMENT_ID = "_id"
KEY_ID = "id"
"""What the event's key calls a document's `_id`."""

_RELATIONAL_FIELDS = ("__table", "__source_table", *FLATTENED_LSNS)


def is_relational(row: dict[str, Any]) -> bool:
    """Whether the row is surely a table's. Those spell out their nulls, so a field that one lacks was dropped.

    MongoDB's transform adds none of these fields, and writes `__deleted` as a boolean.
    """
    return type(row.get("__deleted")) is str or not row.keys().isdisjoint(_RELATIONAL_FIELDS)


def is_partial_document(key: dict[str, Any] | None, row: dict[str, Any]) -> bool:
    """Whether the row has only the fields that an update has set.

    MongoDB keeps `_id` first in every document. If an update comes without its document, the transform puts `_id` last.
    """
    if next(iter(row), DOCUMENT_ID).startswith(DOCUMENT_ID):
        return False
    ids = id_columns(key, row)
    return bool(ids) and own_names(row)[-len(ids) :] == ids


def own_names(row: dict[str, Any]) -> tuple[str, ...]:
    """The names of the fields that flattening has not added."""
    return tuple(name for name in row if not name.startswith(ADDED_PREFIX))


def id_columns(key: dict[str, Any] | None, row: dict[str, Any]) -> tuple[str, ...]:
    """The columns of a flattened row that hold its key's `id`, if they are a document's. Otherwise there are none."""
    if key is None or key.keys() != {KEY_ID}:
        return ()
    if DOCUMENT_ID in row and row[DOCUMENT_ID] == key[KEY_ID]:
        return (DOCUMENT_ID,)
    names = tuple(map(id_part_name, key[KEY_ID])) if isinstance(key[KEY_ID], dict) else ()
    return names if row.keys() >= set(names) else ()


def id_part_name(part: str) -> str:
    """The name that `flatten.struct` gives to a part of an `_id` that is an object."""
    return f"{DOCUMENT_ID}_{part}"
