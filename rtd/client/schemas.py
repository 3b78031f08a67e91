"""What the client remembers of a table, so that Python's values become Arrow without a request each time."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import pyarrow as pa

from rtd.client.transport import Document
from rtd.codecs.casting.shortcut import Shortcut
from rtd.codecs.casting.target import target_of
from rtd.codecs.decoding.options import ReadOptions
from rtd.codecs.frames import to_arrow
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS, parse_field

# Converting more Python rows than this would hold up the event loop.
_INLINE_ROWS_MAX = 256
# An alteration shows as a refusal. This is for a table that was dropped and made again with similar columns.
_LIFETIME_S = 5.0


@dataclass(slots=True)
class PlainRows:
    """A call's few rows, whose values have one reading each. Those of one `shape` can be converted together."""

    shape: Shortcut
    values: list[dict[str, Any]]
    size: int
    """About their bytes as Arrow."""


@dataclass(frozen=True)
class KnownSchema:
    schema: TableSchema
    request_bytes_max: int

    @classmethod
    def described_by(cls, description: Document) -> Self:
        fields = tuple(map(parse_field, description["columns"]))
        keys = tuple(description["partition_by"]), tuple(description["primary_key"])
        schema = TableSchema(description["schema_id"], fields, -1, *keys, description["options"])
        return cls(schema, description["request_bytes_max"])

    def plain_rows(self, data: object) -> PlainRows | None:
        return _plain(self._row_shape, self._row_bytes, data)

    def plain_keys(self, data: object) -> PlainRows | None:
        return _plain(self._key_shape, self._row_bytes, data) if self._key_shape else None

    async def convert(self, data: object, options: ReadOptions) -> pa.Table:
        if isinstance(data, list | dict) and len(data) <= _INLINE_ROWS_MAX:
            return to_arrow(data, self._unrounded, options)
        return await asyncio.to_thread(to_arrow, data, self._unrounded, options)

    @cached_property
    def _row_shape(self) -> Shortcut:
        return target_of(self._unrounded).shortcut

    @cached_property
    def _row_bytes(self) -> int:
        return target_of(self._unrounded).row_bytes

    @cached_property
    def _key_shape(self) -> Shortcut | None:
        """None also for floats, as Python and the table disagree on whether NaN is NaN, and whether -0.0 is 0.0."""
        keys = [self.schema.by_name[name] for name in self.schema.primary_keys]
        if not keys or any(key.type.root in FLOATS for key in keys):
            return None
        return target_of(self.schema).key_shortcut

    @cached_property
    def _unrounded(self) -> TableSchema:
        """Rounding to FLOAT is left to the engine, which knows if the column has been widened since."""
        fields = tuple(
            replace(field, type=replace(field.type, root="DOUBLE")) if field.type.root == "FLOAT" else field
            for field in self.schema.fields
        )
        return replace(self.schema, fields=fields)


def _plain(shape: Shortcut, row_bytes: int, data: object) -> PlainRows | None:
    rows = [data] if type(data) is dict else data
    if type(rows) is not list or not (values := shape.read(rows)):
        return None
    size = row_bytes * len(values)
    for row in values:
        for value in row.values():
            if type(value) is str or type(value) is bytes:
                size += len(value)
    return PlainRows(shape, values, size)


class SchemaCache:
    """A table's latest schema. Only `get` replaces it, under its lock."""

    def __init__(self, describe: Callable[[], Awaitable[Document]]) -> None:
        self._describe = describe
        self._known: KnownSchema | None = None
        self._expiry = 0.0
        self._lock = asyncio.Lock()

    def expire(self) -> None:
        self._expiry = 0.0

    async def get(self, doubted: KnownSchema | None = None) -> KnownSchema:
        """The schema, fetched again if it is old or `doubted`. Tasks that ask at the same time share one request."""
        if doubted is None and self._known is not None and time.monotonic() <= self._expiry:
            return self._known
        async with self._lock:
            if self._known is None or self._known is doubted or time.monotonic() > self._expiry:
                self._known = KnownSchema.described_by(await self._describe())
                self._expiry = time.monotonic() + _LIFETIME_S
            return self._known
