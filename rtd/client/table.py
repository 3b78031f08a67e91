"""One table: writes that land exactly once, and reads that include them."""

import asyncio
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any, Literal, Self, TypeVar, Unpack

import pyarrow as pa

from rtd.client.arguments import AsOf, change_list, duration, moment, name_list, path_name, text
from rtd.client.jobs import JobRun, cancel_call, once_only
from rtd.client.joining import SmallCalls
from rtd.client.reading import Follower, LazyRows
from rtd.client.replacing import ReplaceLostError, StagedReplace, can_be_read_again
from rtd.client.schemas import SchemaCache
from rtd.client.session import Session
from rtd.client.transport import ArrowRows, Batches, Document, TableCall, WriteResult
from rtd.client.writer import BufferedWriter, OnRefused
from rtd.codecs.decoding.options import DEFAULT_OPTIONS, ReadOptions, ValueOptions
from rtd.errors import CorruptionError, InvalidInputError, RtdError, TooLargeError, UnavailableError
from rtd.units import format_size

T = TypeVar("T")
Ack = Literal["durable", "committed"]

_REPLACE_ATTEMPTS_MAX = 3


class Table:
    """A handle on a table, from `Database.table`. Many tasks may share one.

    It takes rows as Arrow, as a pandas or Polars frame, or as a list of dicts.
    """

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
        evolve: bool = False,
        **options: Unpack[ValueOptions],
    ) -> WriteResult:
        """Append or upsert rows, atomically and exactly once. On return they are durable and readable.

        With `ack="committed"` they are also visible to other engines. Give a `producer` and a rising `sequence` to make
        the write harmless to repeat from another process. Data above the daemon's `request_bytes_max` is checked whole
        and then sent in parts, each of them atomic. The options say how to read values, as in `date_order="dmy"`.
        With `evolve`, the table gains the columns and the wider types that the rows need.
        """
        return await self._write(data, ReadOptions.from_arguments(**options), producer, sequence, ack, evolve=evolve)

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

    async def delete_where(self, condition: str) -> int | None:
        """Delete the rows that meet a SQL condition, atomically and exactly once. Cancelling the call cancels the job.

        Returns how many there were, or None if whole partitions were dropped without counting their rows.
        """
        arguments = {"where": text("the condition", condition)} | once_only()
        rows: int | None = (await self._run_job("delete", "jobs.delete_where", "POST /delete", arguments))["rows"]
        return rows

    async def replace(
        self, data: object, where: str | None = None, *, evolve: bool = False, **options: Unpack[ValueOptions]
    ) -> WriteResult:
        """Put the data in the place of all rows, or of those that meet a condition. Readers see the old or the new.

        Besides what `write` takes, the data may be an Arrow stream or an iterable of batches or frames, of any size.
        If the daemon restarts meanwhile, data that is in memory is sent again, and any other raises `NotFoundError`.
        """
        attempts_left = _REPLACE_ATTEMPTS_MAX
        while True:
            attempts_left -= 1
            try:
                async with self.replacing(where) as staged:
                    await staged.write(data, evolve=evolve, **options)
            except ReplaceLostError:
                if not attempts_left or not await asyncio.to_thread(can_be_read_again, data):
                    raise
            else:
                assert staged.result
                return staged.result

    def replacing(self, where: str | None = None) -> StagedReplace:
        """A `replace` in several writes, for use in `async with`. Leaving the block swaps, and an error cancels."""
        if where is not None and not text("the condition", where).strip():
            raise InvalidInputError("the condition is blank; to replace every row, leave it out")
        return StagedReplace(self._session, self.name, self._schemas, where)

    def writer(
        self,
        *,
        rows_max: int = 10_000,
        delay_s: float = 0.1,
        on_refused: OnRefused | None = None,
        evolve: bool = False,
        **options: Unpack[ValueOptions],
    ) -> BufferedWriter:
        """A buffer for one row at a time, for use in `async with`. It writes at `rows_max` rows, or after `delay_s`.

        With `on_refused`, each row that the table refuses is handed to it with the error, and the other rows land.
        """
        reading = replace(ReadOptions.from_arguments(**options), settles=False)
        return BufferedWriter(lambda rows: self._write(rows, reading, evolve=evolve), rows_max, delay_s, on_refused)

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
        as_of: AsOf | None = None,
    ) -> LazyRows:
        """The rows that match a SQL condition. `committed` leaves out memory, and `as_of` reads an earlier state."""
        names = None if columns is None else name_list(columns)
        arguments = {"where": where, "columns": names, "limit": limit, "snapshot": snapshot, "committed": committed}
        scan = TableCall[Batches]("scan", "POST /scan", arguments | {"as_of": moment(as_of)})
        return LazyRows(self._session, lambda transport: transport.stream(self.name, scan))

    async def read(
        self,
        where: str | None = None,
        columns: Sequence[str] | None = None,
        *,
        limit: int | None = None,
        snapshot: int | None = None,
        committed: bool = False,
        as_of: AsOf | None = None,
    ) -> pa.Table:
        """A whole `scan`, in memory."""
        return await self.scan(
            where, columns, limit=limit, snapshot=snapshot, committed=committed, as_of=as_of
        ).to_arrow()

    async def count(self, where: str | None = None, *, committed: bool = False, as_of: AsOf | None = None) -> int:
        """The number of rows that a `scan` would give."""
        arguments = {"where": where, "committed": committed, "as_of": moment(as_of)}
        return await self._call(TableCall("count", "GET /count", arguments, reply_field="count"))

    def changes(self, start: int | None = None, *, initial: bool = False, follow: bool = True) -> Follower:
        """Every change from offset `start`, or from now on. `initial` puts the current rows first."""
        return Follower(self._session, self.name, start, initial, follow)

    async def commit(self) -> int | None:
        """Make all acknowledged rows visible to other engines. Returns the snapshot's id, if there is any."""
        return await self._call(TableCall("commit", "POST /commit", reply_field="snapshot_id"))

    async def compact(self) -> int | None:
        """Commit, and merge each bucket's files fully. Returns the snapshot's id, if there is any."""
        return await self._call(TableCall("compact", "POST /compact", reply_field="snapshot_id"))

    async def alter(self, changes: Sequence[Mapping[str, Any]]) -> None:
        """Apply `add`, `rename`, `drop`, `retype`, `set` and `reset` changes, all or none.

        Never retried: twice is not harmless. A change of `bucket` is a job, which cancelling the call cancels.
        """
        listed = change_list(changes)
        try:
            if any("set" in change or "reset" in change for change in listed):
                await self._alter_options(listed)
            else:
                await self._call_once(TableCall("alter", "PATCH", {"changes": listed}))
        finally:
            self._schemas.expire()

    async def restore(self, as_of: AsOf) -> int | None:
        """Bring back the rows of a snapshot, a tag or a time, exactly once. Returns the id of the new snapshot."""
        arguments = {"as_of": moment(as_of)} | once_only()
        job = await self._run_job("restore", "jobs.restore", "POST /restore", arguments)
        snapshot_id: int | None = job["snapshot_id"]
        return snapshot_id

    async def purge(self) -> None:
        """Erase the deleted rows from every file, and with them all earlier snapshots."""
        await self._run_job("purge", "jobs.purge", "POST /purge", {})

    async def jobs(self) -> list[dict[str, Any]]:
        """The jobs that are under way and the last few that have ended, oldest first."""
        return await self._call(TableCall("jobs.list", "GET /jobs", reply_field="jobs", is_prompt=True))

    async def cancel(self, job_id: str) -> dict[str, Any]:
        """Stop a job, and return it. Its `state` is `done` if that came too late."""
        return await self._call(cancel_call(path_name("a job's id", job_id)))

    async def tag(
        self, name: str, as_of: AsOf | None = None, *, retain: str | timedelta | None = None
    ) -> dict[str, Any]:
        """Name every acknowledged row, or an earlier state, and keep it: for good, or for `retain`, as in `7d`."""
        arguments = {
            "name": path_name("a tag's name", name),
            "as_of": moment(as_of),
            "retain": duration("retain", retain),
        }
        return await self._call(TableCall("tags.create", "PUT /tags/{name}", arguments))

    async def untag(self, name: str) -> bool:
        """Delete a tag. Returns whether there was one."""
        call = TableCall[Document]("tags.delete", "DELETE /tags/{name}", {"name": path_name("a tag's name", name)})
        return bool((await self._call(call))["deleted"])

    async def tags(self) -> list[dict[str, Any]]:
        """The tags, by snapshot and then by name."""
        return await self._call(TableCall("tags.list", "GET /tags", reply_field="tags"))

    async def describe(self) -> dict[str, Any]:
        """The definition and the present state."""
        return await self._call(TableCall("describe", "GET", is_prompt=True))

    async def snapshots(self) -> list[dict[str, Any]]:
        """The snapshots that the table keeps."""
        return await self._call(TableCall("snapshots", "GET /snapshots", reply_field="snapshots"))

    async def check(self) -> list[str]:
        """Where the table's files break the format's rules. Empty if they are sound."""
        return await self._call(TableCall("check", "POST /check", reply_field="problems"))

    async def repair(self) -> list[str]:
        """Discard the files that cannot be read, and with them their rows, for good. Returns their names.

        Never retried: a second attempt would report that nothing was lost.
        """
        return await self._call_once(TableCall("repair", "POST /repair", reply_field="discarded"))

    async def takeover(self) -> int | None:
        """Claim the table from a dead owner, whose uncommitted rows stay in its own log. Returns the snapshot's id."""
        return await self._call(TableCall("takeover", "POST /takeover", reply_field="snapshot_id"))

    async def progress(self, producer: str) -> int | None:
        """The last durable sequence of a producer, or None if the table does not know it."""
        return await self._call(
            TableCall("progress", "GET /producers/{producer}", {"producer": producer}, "sequence", is_prompt=True)
        )

    async def _call(self, operation: TableCall[T]) -> T:
        """Carry out an operation that is harmless to repeat, and try again after a fault that may pass."""
        return await self._session.retry(lambda transport: transport.call(self.name, operation))

    async def _call_once(self, operation: TableCall[T]) -> T:
        return await self._session.transport.call(self.name, operation)

    async def _run_job(self, what: str, engine_method: str, route: str, arguments: Document) -> Document:
        async with JobRun(self._session, self.name, what).cancelled_on_error() as run:
            return await run.finish(TableCall(engine_method, route, arguments | {"wait": False}))

    async def _alter_options(self, changes: list[Document]) -> None:
        async with JobRun(self._session, self.name, "alter").cancelled_on_error() as run:
            job = await run.start(TableCall("alter", "PATCH", {"changes": changes, "wait": False}, "job"))
            if job and isinstance(outcome := await run.outcome(job), RtdError):
                raise outcome

    async def _look_up_alone(self, keys: object) -> pa.Table:
        return await self._schemas.send_as_arrow(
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
        evolve: bool = False,
    ) -> WriteResult:
        if ack not in ("durable", "committed"):
            raise InvalidInputError(f"ack is 'durable' or 'committed', not {ack!r}")
        if (producer is None) != (sequence is None):
            raise InvalidInputError("producer and sequence go together; give both or neither")
        committed = ack == "committed"
        if producer is None and not committed and not evolve and type(data) in (dict, list):
            known = await self._schemas.get()
            plain = known.plain_keys(data) if delete else known.plain_rows(data)
            joiner = self._small.deletes if delete else self._small.writes
            if plain and (result := await joiner.call(plain)):
                return result

        async def send(rows: ArrowRows) -> WriteResult:
            if producer is None or sequence is None:
                return await self._write_any_size(rows, delete=delete, committed=committed, evolve=evolve)
            if limit := await self._schemas.limit_passed_by(rows):
                raise TooLargeError(f"a sequence covers one request, of at most {format_size(limit)}; write in parts")
            return await self._session.write_as(
                lambda: self._session.transport.write(
                    self.name, rows, producer, sequence, delete=delete, committed=committed, evolve=evolve
                )
            )

        if evolve:
            return await self._schemas.send_evolving(data, send, options)
        return await self._schemas.send_as_arrow(data, send, options)

    async def _write_any_size(self, rows: ArrowRows, *, delete: bool, committed: bool, evolve: bool) -> WriteResult:
        """Write in one request if the rows fit in one, and otherwise check them all and then write them in parts."""
        refusal = None
        if not await self._schemas.limit_passed_by(rows):
            try:
                offset = await self._session.write(self.name, rows, delete=delete, committed=committed, evolve=evolve)
                return WriteResult(rows.num_rows, offset, False)
            except TooLargeError as error:  # Rows can grow when they are cast, as those of a dictionary do.
                refusal = error
        known = await self._schemas.get(doubted=await self._schemas.get())
        if evolve:
            known, _ = await asyncio.to_thread(known.evolved_for, rows, DEFAULT_OPTIONS)
        # Each part is cast twice, which costs less than holding a second copy of data this large.
        size = await asyncio.to_thread(sum, (part.nbytes for part in known.parts(rows, delete=delete)))
        if refusal and size <= known.request_bytes_max:
            raise refusal
        return await self._write_parts(
            known.parts(rows, delete=delete), rows.num_rows, committed=committed, evolve=evolve
        )

    async def _write_parts(
        self, parts: Iterator[pa.RecordBatch], total: int, *, committed: bool, evolve: bool
    ) -> WriteResult:
        written = 0
        offset = 0
        while (part := await asyncio.to_thread(next, parts, None)) is not None:
            is_last = written + part.num_rows == total
            try:
                offset = await self._session.write(self.name, part, committed=committed and is_last, evolve=evolve)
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
