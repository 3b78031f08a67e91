"""Making the Arrow table of a catalog's relation from the rows that a function gives."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache

import pyarrow as pa

from rtd.pgwire import types
from rtd.pgwire.catalog.scene import Needs, Scene, scene_of
from rtd.pgwire.context import Context
from rtd.pgwire.types import Column, PgType

Row = Mapping[str, object]
"""A column that a row leaves out is false, an OID of 0, an empty "char", or else NULL."""
Rows = Callable[[Scene], Iterable[Row]]

_ARROW = {
    "BOOLEAN": pa.bool_(),
    "SMALLINT": pa.int16(),
    "INTEGER": pa.int32(),
    "BIGINT": pa.int64(),
    "UINTEGER": pa.uint32(),
    "FLOAT": pa.float32(),
    "VARCHAR": pa.string(),
    "BLOB": pa.binary(),
    "TIMESTAMPTZ": pa.timestamp("us", "UTC"),
}
_BLANKS = {types.BOOL: False, types.OID: 0, types.CHAR: "", types.REGPROC: "-"}
_SCENES_KEPT = 4


class Contents:
    """The rows of one relation. It keeps those of the last few scenes, since a tool asks many times in a row."""

    def __init__(self, columns: Sequence[Column], needs: Needs = Needs.NOTHING, rows: Rows = lambda _: ()) -> None:
        self.columns = columns
        self._needs = needs
        self._rows = rows
        self._table_in = lru_cache(_SCENES_KEPT)(self._build)

    async def read(self, context: Context) -> pa.Table:
        scene = await scene_of(context, self._needs)
        return await context.sql.engine.runtime.compute(lambda: self._table_in(scene), scene.work_bytes)

    def _build(self, scene: Scene) -> pa.Table:
        schema = pa.schema([(column.name, _arrow_type(column.type)) for column in self.columns])
        table = pa.Table.from_struct_array(pa.array(list(self._rows(scene)), pa.struct(schema)))
        filled = [
            array.fill_null(_BLANKS[column.type]) if column.type in _BLANKS else array
            for column, array in zip(self.columns, table.columns, strict=True)
        ]
        return pa.table(filled, schema=schema)


def _arrow_type(kind: PgType) -> pa.DataType:
    return pa.list_(_arrow_type(kind.element)) if kind.element else _ARROW[kind.duckdb]
