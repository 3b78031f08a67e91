"""A replace of any size: its rows are checked, joined into large parts, staged, and swapped in at the end."""

import asyncio
import inspect
import logging
import re
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AsyncExitStack, contextmanager
from itertools import chain, islice
from typing import Any, Self, Unpack

import anyio
import pyarrow as pa

from rtd.backoff import Backoff
from rtd.client.ipc import encoded_size
from rtd.client.jobs import POLL_S_MAX, JobRun, job_call
from rtd.client.schemas import KnownSchema, SchemaCache
from rtd.client.session import Session, pause_after
from rtd.client.transport import ArrowRows, Document, TableCall, WriteResult
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions, ValueOptions
from rtd.codecs.remedies import OptionError, as_arguments
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, RtdError, UnavailableError
from rtd.units import MIB

log = logging.getLogger(__name__)

# The daemon writes each part as files of its own, so small parts would make many small files.
_PART_BYTES = 32 * MIB
_SLICES_PER_PART = 4
_DICTS_PER_PIECE = 65_536
# The daemon cancels a replace to which nothing comes for an hour, so rows that trickle in are not held for long.
_HELD_S_MAX = 300.0
_END = object()


class ReplaceLostError(NotFoundError):
    """The daemon no longer knows the replace, which has changed no row."""


class StagedReplace:
    """The rows that are to replace a table's, from `Table.replacing`. Tasks that share one take turns under its lock.

    Rows are held until they fill a part, so a call may raise for the rows of an earlier one. After any failed call the
    replace therefore cannot be finished. Errors count rows from the first of the whole replace.
    """

    id: str
    """The id of the job, inside the block."""
    result: WriteResult | None = None
    """What was swapped in, after the block."""

    def __init__(self, session: Session, table: str, schemas: SchemaCache, where: str | None) -> None:
        self._session = session
        self._table = table
        self._schemas = schemas
        self._where = where
        self._run = JobRun(session, table, "replace")
        self._exits: AsyncExitStack | None = None
        self._lock = asyncio.Lock()
        self._refusal: str | None = None
        """Why no more rows are taken."""
        self._producer = uuid.uuid4().hex
        self._staged_rows = 0
        self._taken_rows = 0
        """The rows that are staged or held."""
        self._held: list[pa.RecordBatch] = []
        self._held_bytes = 0
        self._held_evolves = False
        self._sent_at = 0.0

    async def __aenter__(self) -> Self:
        if self._exits is not None:
            raise RuntimeError("a replace can be used only once; call `replacing` again")
        begin = TableCall[Document]("jobs.begin_replace", "POST /replaces", {"where": self._where})
        async with AsyncExitStack() as exits:
            await exits.enter_async_context(self._run.cancelled_on_error())
            job = await self._session.retry(lambda _: self._run.start(begin))
            self._exits = exits.pop_all()
        assert job
        self.id = job["id"]
        self._sent_at = anyio.current_time()
        self._schemas.expire()
        return self

    async def __aexit__(self, *exception: Any) -> None:
        assert self._exits
        try:
            if exception[0] is None:
                async with self._exits, self._lock:
                    await self._finish()
            else:
                await self._exits.__aexit__(*exception)
        finally:
            self._refusal = "its block has ended"
            self._held = []

    async def write(self, data: object, *, evolve: bool = False, **options: Unpack[ValueOptions]) -> None:
        """Add rows, in any form that `Table.replace` takes. The data may be changed once this returns."""
        async with self._lock:
            self._check_open()
            try:
                reading = ReadOptions.from_arguments(**options)
                pieces = _pieces(data)
                while (piece := await asyncio.to_thread(next, pieces, _END)) is not _END:
                    await self._take(piece, reading, evolve)
            except BaseException as error:
                self._refusal = f"a write to it failed: {str(error) or 'it was interrupted'}"
                raise

    def _check_open(self) -> None:
        if self._exits is None:
            raise RuntimeError("the replace has not begun; use it inside `async with`")
        if self._refusal:
            raise ConflictError(f"the replace of {self._table} cannot go on, since {self._refusal}")

    async def _take(self, piece: object, options: ReadOptions, evolve: bool) -> None:
        convert = self._schemas.send_evolving if evolve else self._schemas.send_as_arrow
        with _counting_from(self._taken_rows):
            rows = await convert(piece, _unsent, options)
            if not rows.num_columns and _is_frame(piece) and len(piece):  # type: ignore[arg-type]
                raise InvalidInputError("the rows have no columns")
            known = await self._schemas.get()
            wanted = (await asyncio.to_thread(known.evolved_for, rows, DEFAULT_OPTIONS))[0] if evolve else known
        part_bytes = min(_PART_BYTES, known.request_bytes_max)
        step = max(1, rows.num_rows * part_bytes // (_SLICES_PER_PART * encoded_size(rows)))
        for start in range(0, rows.num_rows, step):
            batches = _cast_copies(rows.slice(start, step), wanted, self._taken_rows)
            while (batch := await asyncio.to_thread(next, batches, None)) is not None:
                await self._hold(batch, part_bytes, evolve)
        # The next rows must be read by the columns that these bring.
        if wanted is not known or anyio.current_time() - self._sent_at > _HELD_S_MAX:
            await self._send_held()
            self._schemas.expire()

    async def _hold(self, batch: pa.RecordBatch, part_bytes: int, evolve: bool) -> None:
        size = encoded_size(batch)
        if self._held and (self._held_bytes + size > part_bytes or batch.schema != self._held[0].schema):
            await self._send_held()
        self._held.append(batch)
        self._held_bytes += size
        self._held_evolves |= evolve
        self._taken_rows += batch.num_rows

    async def _send_held(self) -> None:
        if self._held:
            part = await asyncio.to_thread(pa.Table.from_batches(self._held).combine_chunks)
            self._held = []
            with _counting_from(self._staged_rows), _reporting_loss():
                await self._stage(part)
            self._staged_rows += part.num_rows
            self._held_bytes = 0
            self._held_evolves = False
            self._sent_at = anyio.current_time()

    async def _stage(self, part: pa.Table) -> None:
        """The part's sequence is the number of rows before it, so a retry is harmless."""
        backoff = Backoff(self._session.retry_policy)
        while True:
            try:
                return await self._session.transport.stage(
                    self._table, self.id, part, self._producer, self._staged_rows, evolve=self._held_evolves
                )
            except RtdError as error:
                if isinstance(error, UnavailableError) and await self._wait_for_turn():
                    backoff.reset()
                elif not await pause_after(error, backoff):
                    raise

    async def _wait_for_turn(self) -> bool:
        """A part waits for the table's other jobs, which may outlast its request. Returns whether that was the case."""
        has_waited = False
        try:
            while (await self._session.transport.call(self._table, job_call(self.id)))["state"] == "waiting":
                has_waited = True
                await anyio.sleep(POLL_S_MAX)
        except RtdError as error:  # The part's next attempt meets the same fault, and reports it.
            log.debug("job %s of %s cannot be watched: %s", self.id, self._table, error)
        return has_waited

    async def _finish(self) -> None:
        self._check_open()
        await self._send_held()
        arguments = {"job_id": self.id, "rows": self._staged_rows, "wait": False}
        finish = TableCall[Document]("jobs.finish_replace", "POST /replaces/{job_id}/finish", arguments)
        with _reporting_loss():
            job = await self._run.finish(finish, proves_failure=NotFoundError)
        self.result = WriteResult(self._staged_rows, job["offset"], False)


def can_be_read_again(data: object) -> bool:
    """Whether a second reading surely gives the same rows. That of an iterator would give none."""
    items = data if isinstance(data, list | tuple) else [data]
    return all(isinstance(item, pa.Table | pa.RecordBatch | Mapping) or _is_frame(item) for item in items)


def _pieces(data: object) -> Iterator[object]:
    """The data in pieces that are each converted whole. What is no data at all is left for the conversion to refuse."""
    if isinstance(data, pa.Table | pa.RecordBatch | Mapping | str | bytes) or _is_frame(data):
        yield data
    elif isinstance(data, pa.RecordBatchReader):
        yield from data
    elif hasattr(data, "__arrow_c_stream__"):
        try:
            reader = pa.RecordBatchReader.from_stream(data)
        except pa.ArrowInvalid as error:
            raise InvalidInputError(f"this {type(data).__name__} is not a table: {error}") from None
        yield from reader
    elif inspect.isgenerator(data) and inspect.getgeneratorstate(data) == inspect.GEN_CLOSED:
        # A caller who tries again with the generator of a failed attempt must not empty the table.
        raise InvalidInputError("this generator has been used up; make it anew, or pass [] to put no rows in")
    elif isinstance(data, Iterable):
        rest = iter(data)
        first = list(islice(rest, 1))
        items = chain(first, rest)
        if not first or not isinstance(first[0], Mapping):
            yield from items
        elif isinstance(data, list):
            yield data
        else:
            while rows := list(islice(items, _DICTS_PER_PIECE)):
                yield rows
    else:
        yield data


def _is_frame(data: object) -> bool:
    return any(base.__name__ == "DataFrame" for base in type(data).__mro__)


async def _unsent(rows: ArrowRows) -> ArrowRows:
    return rows


def _cast_copies(rows: ArrowRows, known: KnownSchema, rows_before: int) -> Iterator[pa.RecordBatch]:
    """The rows in the table's own form, so that they can be joined. The caller may fill its buffers again."""
    with _counting_from(rows_before):
        for batch in known.parts(rows, delete=False):
            yield pa.RecordBatch.from_arrays(
                [pa.concat_arrays([column]) for column in batch.columns], schema=batch.schema
            )


@contextmanager
def _counting_from(rows_before: int) -> Iterator[None]:
    """Make an error's row number count from the first row of the replace, and not from that of a piece or a part."""
    try:
        yield
    except InvalidInputError as error:
        is_internal = isinstance(error, OptionError)  # Callers know only the public errors.
        message = error.worded(as_arguments) if isinstance(error, OptionError) else str(error)
        message = re.sub(r"^row (\d+)", lambda row: f"row {rows_before + int(row[1])}", message)
        raise (InvalidInputError if is_internal else type(error))(message) from None


@contextmanager
def _reporting_loss() -> Iterator[None]:
    try:
        yield
    except NotFoundError as error:
        raise ReplaceLostError(f"the replace was lost, and changed no row; begin it again: {error}") from None
