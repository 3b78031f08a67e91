"""Shaping data to fit a table, by a remembered description of it, so that this takes no request each time."""

import asyncio
import itertools
import time
from collections.abc import Awaitable, Callable, Iterator, Sized
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypeVar

import pyarrow as pa

from rtd.client.ipc import encoded_size
from rtd.client.transport import ArrowRows, Document
from rtd.codecs.casting import conform
from rtd.codecs.casting.shortcut import Shortcut
from rtd.codecs.casting.tables import Target, target_of
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions
from rtd.codecs.frames import evolution_of, rereadable, to_arrow
from rtd.codecs.remedies import OptionError, as_arguments
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.kinds import KIND_COLUMN, KIND_SPELLINGS
from rtd.format.schema import TableSchema
from rtd.format.types import FLOATS, parse_field
from rtd.units import MIB, format_size

T = TypeVar("T")

# Converting more Python rows than this would hold up the event loop.
_INLINE_ROWS_MAX = 256
# A refusal shows that a table was altered, but nothing shows that it was dropped and made again with similar columns.
_LIFETIME_S = 5.0
# Every daemon takes a request of this size, so a smaller one needs no look at the limit.
_SURELY_FITS_BYTES = MIB


@dataclass(slots=True)
class PlainRows:
    """A call's few rows, whose values have one reading each. Those of one `shape` can be converted together."""

    shape: Shortcut
    values: list[dict[str, Any]]
    size: int
    """About how many bytes they take as Arrow."""


@dataclass(frozen=True)
class KnownSchema:
    """A table's schema and the limit on a request, as one description gave them."""

    schema: TableSchema
    request_bytes_max: int

    @classmethod
    def described_by(cls, description: Document) -> Self:
        return cls(schema_described_by(description), description["request_bytes_max"])

    def plain_rows(self, data: object) -> PlainRows | None:
        """The data in the form in which calls are joined, or None if it must be a request of its own."""
        return _plain(self._target.shortcut, self._target.row_bytes, data)

    def plain_keys(self, data: object) -> PlainRows | None:
        return _plain(self._key_shape, self._target.row_bytes, data) if self._key_shape else None

    async def convert(self, data: object, options: ReadOptions) -> pa.Table:
        if isinstance(data, list | dict) and len(data) <= _INLINE_ROWS_MAX:
            return to_arrow(data, self._unrounded, options)
        return await asyncio.to_thread(to_arrow, data, self._unrounded, options)

    def evolved_for(self, data: object, options: ReadOptions) -> tuple["KnownSchema", ReadOptions]:
        """The table as it will be once it holds the data, and the options with which to convert the data for it."""
        evolution = evolution_of(data, self.schema, options)
        evolved = evolution.evolved()
        return self if evolved is self.schema else replace(self, schema=evolved), evolution.options

    def parts(self, rows: ArrowRows, *, delete: bool) -> Iterator[pa.RecordBatch]:
        """The rows in order, checked and cast as the daemon would, in parts that it accepts. Deletes are in `_kind`.

        Slices of the input would not do: each carries the whole of a dictionary or of a string view's buffers.
        """
        step = max(1, rows.num_rows * self.request_bytes_max // (2 * encoded_size(rows)))
        start = 0
        while start < rows.num_rows:
            try:
                changes = conform(rows.slice(start, step), self.schema, delete=delete)
            except InvalidInputError as error:
                where = f", counting from the part that follows the first {start:,} rows" if start else ""
                raise type(error)(f"{error}{where}") from None
            part = changes.rows
            if changes.kinds is not None:
                part = part.append_column(KIND_COLUMN, pa.array(KIND_SPELLINGS).take(changes.kinds))
            if encoded_size(part) <= self.request_bytes_max:
                yield part
                start += part.num_rows
            elif step > 1:
                step //= 2
            else:
                raise TooLargeError(
                    f"the row at index {start:,} alone passes the limit of {format_size(self.request_bytes_max)}"
                )

    @cached_property
    def _target(self) -> Target:
        return target_of(self._unrounded)

    @cached_property
    def _key_shape(self) -> Shortcut | None:
        """None if there is no key, or if it has a float: Python and the table compare NaN and -0.0 differently."""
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
    """A table's latest known schema. Only `get` replaces it, under the cache's lock."""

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

    async def limit_passed_by(self, rows: ArrowRows) -> int | None:
        """The limit on a request's bytes, if the rows are above it."""
        if rows.get_total_buffer_size() <= _SURELY_FITS_BYTES:
            return None
        size = encoded_size(rows)
        known = await self.get()
        if size > known.request_bytes_max:
            known = await self.get(doubted=known)
        return known.request_bytes_max if size > known.request_bytes_max else None

    async def send_as_arrow(
        self, data: object, send: Callable[[ArrowRows], Awaitable[T]], options: ReadOptions = DEFAULT_OPTIONS
    ) -> T:
        """Convert and send data. If it is refused and the schema that shaped it was stale, do both again."""
        try:
            if isinstance(data, pa.RecordBatch | pa.Table) and options is DEFAULT_OPTIONS:
                return await send(data)
            known = await self.get()
            # A stream has no length and cannot be read twice. And with `ignore_unknown`, a column that has just been
            # added would be left out, with no refusal to show it. So both get one attempt, with a fresh schema.
            if options.ignore_unknown or not isinstance(data, Sized):
                fresh = await self.get(doubted=known)
            else:
                try:
                    return await send(await known.convert(data, options))
                except InvalidInputError:
                    fresh = await self.get(doubted=known)
                    if fresh == known:
                        raise
            return await send(await fresh.convert(data, options))
        except OptionError as error:  # Callers know only the public errors.
            raise InvalidInputError(error.worded(as_arguments)) from None

    async def send_evolving(self, data: object, send: Callable[[ArrowRows], Awaitable[T]], options: ReadOptions) -> T:
        """Convert data to the columns that it needs, and send it. The engine then changes the table to fit those.

        Another writer may have given a new column another type, so a refusal is final only under the latest schema.
        """
        data = await asyncio.to_thread(rereadable, data)
        known = await self.get()
        while True:
            try:
                evolved, reading = await asyncio.to_thread(known.evolved_for, data, options)
                result = await send(await evolved.convert(data, reading))
            except InvalidInputError as error:
                fresh = await self.get(doubted=known)
                if fresh != known:
                    known = fresh
                elif isinstance(error, OptionError):  # Callers know only the public errors.
                    raise InvalidInputError(error.worded(as_arguments)) from None
                else:
                    raise
            else:
                if evolved is not known:
                    self.expire()
                return result


def schema_described_by(description: Document) -> TableSchema:
    # A description has no column ids. Trying an alter needs some, to tell which column is which before and after it.
    ids = itertools.count()
    columns = map(parse_field, description["columns"])
    fields = tuple(replace(column, id=next(ids), type=column.type.numbered(ids)) for column in columns)
    keys = tuple(description["partition_by"]), tuple(description["primary_key"])
    return TableSchema(description["schema_id"], fields, next(ids) - 1, *keys, description["options"])
