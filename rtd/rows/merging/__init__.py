"""Merge engines: how the versions of a key become one row.

`engine` has the interface and the engines that pick a whole version. `folding` has those that build a row column by
column. Both work on a `History`, which `history` defines together with the aggregate functions.

The rows given to an engine hold `_SEQUENCE_NUMBER`, `_VALUE_KIND`, the key, the engine's own columns, and any others.
"""

from rtd.format.schema import TableSchema
from rtd.rows.merging.engine import Deduplicate, FirstRow, MergeEngine
from rtd.rows.merging.folding import INCLUDES_OLDER, Aggregation, PartialUpdate

__all__ = ["INCLUDES_OLDER", "MergeEngine", "merge_engine"]

_ENGINES: dict[str, type[MergeEngine]] = {
    "deduplicate": Deduplicate,
    "first-row": FirstRow,
    "partial-update": PartialUpdate,
    "aggregation": Aggregation,
}


def merge_engine(schema: TableSchema) -> MergeEngine:
    return _ENGINES[schema.options.merge_engine](schema)
