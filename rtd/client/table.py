"""One table: writes that land exactly once, and reads that include them."""

import asyncio
from collections.abc import Awaitable, Callable, Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, Self, TypeVar, Unpack

import pyarrow as pa

from rtd.client.changes import Changes
from rtd.client.ipc import encoded_size
from rtd.client.parts import checked_parts
from rtd.client.rows import Rows
from rtd.client.schemas import SchemaCache
from rtd.client.session import Session
from rtd.client.small_calls import SmallCalls
from rtd.client.transport import ArrowRows, WriteResult
from rtd.client.writer import BufferedWriter, OnRefused
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions, ValueOptions
from rtd.codecs.remedies import OptionError, as_arguments
from rtd.errors import CorruptionError, InvalidInputError, RtdError, TooLargeError, UnavailableError
from rtd.units import MIB, format_size

T = TypeVar("T")
Ack = Literal["durable", "committed"]

# Every daemon takes a request of this size, so a smaller one needs no look at the limit.
_SURELY_FITS_BYTES = MIB


class Table:
    """Rows come in as Arrow, pandas, Polars or a list of dicts."""

    def __init__(self, session: Session, name: str) -> None:
        self.name = name
        self._session = session
        self._schemas = SchemaCache(self.describe)
        self._small = SmallCalls(session, name)

    def __repr__(self) -> str:
        return f"<rtd.Table {self.name}>"

    def __await__(self) -> Generator[Any, None, Self]:
        """`db.table(name)` needs no `await`, but is easily given one."""
        yield from ()
        return self

    async def write(
        self,
        data: object,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        ack: Ack = "durable",
        **options: Unpack[ValueOptions],
    ) -> WriteResult:
        """Append or upsert rows, atomically and exactly once. On return they are durable and readable.

        With `ack="committed"` they are also visible to other engines. Give a `producer` and a rising `sequence` to make
        the write harmless to repeat from another process. Data above the daemon's `request_bytes_max` is checked whole
        and then sent in parts, each of them atomic. The options say how to read values, as in `date_order="dmy"`.
        """
        return await self._write(data, ReadOptions.from_arguments(**options), producer, sequence, ack, delete=False)

    async def delete(
        self,
        keys: object,
        *,
        producer: str | None = None,
        sequence: int | None = None,
        ack: Ack = "durable",
        **options: Unpack[ValueOptions],
    ) -> WriteResult:
        """Delete the rows with these primary keys, with the promises of `write`."""
        return await self._write(keys, ReadOptions.from_arguments(**options), producer, sequence, ack, delete=True)

    def writer(
        self,
        *,
        rows_max: int = 10_000,
        delay_s: float = 0.1,
        on_refused: OnRefused | None = None,
        **options: Unpack[ValueOptions],
    ) -> BufferedWriter:
        """A buffer for one row at a time, for use in `async with`. It writes at `rows_max` rows, or after `delay_s`.

        With `on_refused`, each row that the table refuses is handed to it with the error, and the other rows land.
        """
        reading = replace(ReadOptions.from_arguments(**options), settles=False)
        return BufferedWriter(lambda rows: self._write(rows, reading), rows_max, delay_s, on_refused)

    async def get(self, /, **key: object) -> dict[str, Any] | None:
        """The row with this primary key, or None."""
        if not key:
            raise InvalidInputError("get needs the primary key, as in get(id=42)")
        plain = (await self._schemas.get()).plain_keys(key)
        rows = await self._small.gets.call(plain) if plain else None
        if rows is None:
            rows = (await self._look_up_alone([key])).to_pylist()
        return rows[0] if rows else None

    async def lookup(self, keys: object) -> pa.Table:
        """The rows that exist for these primary keys."""
        if type(keys) in (dict, list):
            plain = (await self._schemas.get()).plain_keys(keys)
            if plain and (found := await self._small.lookups.call(plain)) is not None:
                return found
        return await self._look_up_alone(keys)

    def scan(
        self,
        where: str | None = None,
        columns: Sequence[str] | None = None,
        *,
        limit: int | None = None,
        snapshot: int | None = None,
        committed: bool = False,
    ) -> Rows:
        """The rows that match a SQL condition. `committed` leaves out memory; with `snapshot` it is time travel."""
        names = None if columns is None else name_list(columns)
        return Rows(
            self._session, lambda transport: transport.scan(self.name, where, names, limit, snapshot, committed)
        )

    async def read(
        self,
        where: str | None = None,
        columns: Sequence[str] | None = None,
        *,
        limit: int | None = None,
        snapshot: int | None = None,
        committed: bool = False,
    ) -> pa.Table:
        """A whole `scan`, in memory."""
        return await self.scan(where, columns, limit=limit, snapshot=snapshot, committed=committed).to_arrow()

    async def count(self, where: str | None = None, *, committed: bool = False) -> int:
        return await self._session.retry(lambda transport: transport.count(self.name, where, committed))

    def changes(self, start: int | None = None, *, initial: bool = False, follow: bool = True) -> Changes:
        """Every change from offset `start`, or from now on. `initial` puts the current rows first."""
        return Changes(self._session, self.name, start, initial, follow)

    async def commit(self) -> int | None:
        """Make all acknowledged rows visible to other engines. Returns the snapshot's id, if there is any."""
        return await self._session.retry(lambda transport: transport.commit(self.name))

    async def compact(self) -> int | None:
        """Commit, and merge each bucket's files fully. Returns the snapshot's id, if there is any."""
        return await self._session.retry(lambda transport: transport.compact(self.name))

    async def alter(self, changes: Sequence[Mapping[str, Any]]) -> None:
        """Apply `add`, `rename`, `drop` and `retype` changes, all or none. Never retried: twice is not harmless."""
        try:
            await self._session.transport.alter(self.name, [dict(change) for change in changes])
        finally:
            self._schemas.expire()

    async def describe(self) -> dict[str, Any]:
        """The definition and the present state."""
        return await self._session.retry(lambda transport: transport.describe(self.name))

    async def snapshots(self) -> list[dict[str, Any]]:
        return await self._session.retry(lambda transport: transport.snapshots(self.name))

    async def check(self) -> list[str]:
        """Where the table's files break the format's rules. Empty if they are sound."""
        return await self._session.retry(lambda transport: transport.check(self.name))

    async def repair(self) -> list[str]:
        """Discard the files that cannot be read, and with them their rows, for good. Returns their names.

        Never retried: a second attempt would report that nothing was lost.
        """
        return await self._session.transport.repair(self.name)

    async def takeover(self) -> int | None:
        """Claim the table from a dead owner, whose uncommitted rows stay in its own log. Returns the snapshot's id."""
        return await self._session.retry(lambda transport: transport.takeover(self.name))

    async def progress(self, producer: str) -> int | None:
        """The last durable sequence of a producer, or None if the table does not know it."""
        return await self._session.retry(lambda transport: transport.progress(self.name, producer))

    async def _look_up_alone(self, keys: object) -> pa.Table:
        return await self._with_arrow(
            keys, lambda rows: self._session.retry(lambda transport: transport.lookup(self.name, rows))
        )

    async def _write(
        self,
        data: object,
        options: ReadOptions,
        producer: str | None = None,
        sequence: int | None = None,
        ack: Ack = "durable",
        *,
        delete: bool = False,
    ) -> WriteResult:
        if ack not in ("durable", "committed"):
            raise InvalidInputError(f"ack is 'durable' or 'committed', not {ack!r}")
        if (producer is None) != (sequence is None):
            raise InvalidInputError("producer and sequence go together; give both or neither")
        committed = ack == "committed"
        if producer is None and not committed and type(data) in (dict, list):
            known = await self._schemas.get()
            plain = known.plain_keys(data) if delete else known.plain_rows(data)
            joiner = self._small.deletes if delete else self._small.writes
            if plain and (result := await joiner.call(plain)):
                return result

        async def send(rows: ArrowRows) -> WriteResult:
            if producer is None or sequence is None:
                return await self._write_any_size(rows, delete=delete, committed=committed)
            if limit := await self._limit_passed_by(rows):
                raise TooLargeError(f"a sequence covers one request, of at most {format_size(limit)}; write in parts")
            return await self._session.write_as(
                lambda: self._session.transport.write(
                    self.name, rows, producer, sequence, delete=delete, committed=committed
                )
            )

        return await self._with_arrow(data, send, options)

    async def _write_any_size(self, rows: ArrowRows, *, delete: bool, committed: bool) -> WriteResult:
        refusal = None
        if not await self._limit_passed_by(rows):
            try:
                return await self._write_once(rows, delete=delete, committed=committed)
            except TooLargeError as error:  # Rows can grow when they are cast, as those of a dictionary do.
                refusal = error
        known = await self._schemas.get(doubted=await self._schemas.get())
        # Each part is cast twice, which costs less than holding a second copy of data this large.
        parts = partial(checked_parts, rows, known.schema, known.request_bytes_max, delete=delete)
        size = await asyncio.to_thread(lambda: sum(part.nbytes for part in parts()))
        if refusal and size <= known.request_bytes_max:
            raise refusal
        return await self._write_parts(parts(), rows.num_rows, committed=committed)

    async def _write_once(self, rows: ArrowRows, *, delete: bool, committed: bool) -> WriteResult:
        result = await self._session.write(
            lambda producer, sequence: self._session.transport.write(
                self.name, rows, producer, sequence, delete=delete, committed=committed
            )
        )
        # Only a retry of ours can be a duplicate, and to the caller that is one write.
        return WriteResult(rows.num_rows, result.offset, False) if result.duplicate else result

    async def _limit_passed_by(self, rows: ArrowRows) -> int | None:
        """The limit on a request's bytes, if the rows are above it."""
        if rows.get_total_buffer_size() <= _SURELY_FITS_BYTES:
            return None
        size = encoded_size(rows)
        known = await self._schemas.get()
        if size > known.request_bytes_max:
            known = await self._schemas.get(doubted=known)
        return known.request_bytes_max if size > known.request_bytes_max else None

    async def _write_parts(self, parts: Iterator[pa.RecordBatch], total: int, *, committed: bool) -> WriteResult:
        written = offset = 0
        while (part := await asyncio.to_thread(next, parts, None)) is not None:
            last = written + part.num_rows == total
            try:
                offset = (await self._write_once(part, delete=False, committed=committed and last)).offset
            except RtdError as error:
                if not written:
                    raise
                # Whatever the cause, a 4xx type would promise that nothing was kept.
                kind = CorruptionError if isinstance(error, CorruptionError) else UnavailableError
                raise kind(
                    f"the first {written:,} of {total:,} rows were written, "
                    f"and then a part of {part.num_rows:,} failed: {error}"
                ) from error
            written += part.num_rows
        return WriteResult(written, offset, False)

    async def _with_arrow(
        self, data: object, send: Callable[[ArrowRows], Awaitable[T]], options: ReadOptions = DEFAULT_OPTIONS
    ) -> T:
        try:
            return await self._convert_and_send(data, send, options)
        except OptionError as error:  # Callers know only the public errors.
            raise InvalidInputError(error.worded(as_arguments)) from None

    async def _convert_and_send(
        self, data: object, send: Callable[[ArrowRows], Awaitable[T]], options: ReadOptions
    ) -> T:
        """Send `data` as Arrow. If it is refused and the schema that shaped it was stale, shape and send it again."""
        if isinstance(data, pa.RecordBatch | pa.Table) and options is DEFAULT_OPTIONS:
            return await send(data)
        known = await self._schemas.get()
        # A column that has just been added would be left out as unknown, with no refusal to show it.
        if options.ignore_unknown or not _can_be_read_twice(data):
            return await send(await (await self._schemas.get(doubted=known)).convert(data, options))
        try:
            return await send(await known.convert(data, options))
        except InvalidInputError:
            fresh = await self._schemas.get(doubted=known)
            if fresh == known:
                raise
        return await send(await fresh.convert(data, options))


def name_list(names: Sequence[str]) -> list[str]:
    """A bare string is one name, and not a name for each of its letters."""
    return [names] if isinstance(names, str) else list(names)


def _can_be_read_twice(data: object) -> bool:
    """True of lists and data frames, and not of streams."""
    return hasattr(data, "__len__")
