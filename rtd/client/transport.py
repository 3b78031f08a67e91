"""What the Python API needs from whatever holds the tables."""

from collections.abc import AsyncIterator
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import Any, Generic, Protocol, TypeAlias, TypeVar

import pyarrow as pa

from rtd import errors
from rtd.errors import InvalidInputError, RtdError, UnavailableError

T = TypeVar("T")
Document = dict[str, Any]
EncodedParameters = list[Any] | Document
"""A statement's parameters, as `encode_parameters` gives them."""
ArrowRows: TypeAlias = pa.Table | pa.RecordBatch

_ERRORS = [kind for kind in vars(errors).values() if isinstance(kind, type) and issubclass(kind, RtdError)]


class NotSentError(UnavailableError):
    """No connection could be made, so the daemon has seen nothing of the request."""


class UnreachableError(NotSentError):
    """The request was never sent, and waiting is unlikely to help: the address or the certificate is wrong."""


def error_of(status: int, code: str | None, message: str) -> RtdError:
    """The error with this code. A proxy or a newer daemon may send none that is known, and then the status decides."""
    kinds = [kind for kind in _ERRORS if kind.code == code]
    kinds += [kind for kind in _ERRORS if kind.status == status]
    fallback = UnavailableError if status >= 500 else InvalidInputError
    return kinds[0](message) if kinds else fallback(message)


@dataclass(frozen=True, slots=True)
class WriteResult:
    rows: int
    offset: int
    """The table's offset just past these rows."""
    duplicate: bool
    """The table had seen this producer's sequence already, and skipped the rows."""


@dataclass(frozen=True)
class Batches:
    """Rows as they arrive. Iteration ends only after the last row; a stream that breaks raises."""

    schema: pa.Schema
    batches: AsyncIterator[pa.RecordBatch]
    snapshot_id: int | None = None
    offset: int | None = None

    def __aiter__(self) -> AsyncIterator[pa.RecordBatch]:
        return self.batches


@dataclass(frozen=True)
class Executed:
    """The outcome of a statement that was allowed to write."""

    count: int | None
    """The rows that it wrote, or that a query gave. A statement such as CREATE TABLE has none."""
    command: str | None = None
    """The kind of statement, if it gave no rows."""
    rows: pa.Table | None = None
    notice: str | None = None
    """What the caller should know although the statement succeeded, such as that it did nothing."""

    @classmethod
    async def with_rows(cls, rows: Batches, count: int | None) -> "Executed":
        table = pa.Table.from_batches([batch async for batch in rows], rows.schema)
        return cls(table.num_rows if count is None else count, rows=table)


Opening = AbstractAsyncContextManager[Batches]
"""A stream to be opened. It may be entered, read and left in different tasks."""


@dataclass(frozen=True)
class TableCall(Generic[T]):
    """One call on a table, described so that either transport can make it. Its result is a `T`."""

    engine_method: str
    """The method of the engine's `Table` that `rtd.open` calls with the arguments by keyword, as in `jobs.purge`."""
    route: str
    """The HTTP method, and the path below the table's, as in `GET /producers/{producer}`."""
    arguments: Document = field(default_factory=dict)
    """Those that the path does not name go in the query of a GET, and in the JSON body of any other request."""
    reply_field: str | None = None
    """The member of the route's reply that holds the result. Without one, the result is the whole reply."""
    is_prompt: bool = False
    """Whether the daemon is never silent for long, however large the table is. A silence then means that it is gone."""


class Transport(Protocol):
    """Each method is one attempt, and every failure is an `RtdError`. Retrying is the caller's business.

    Every operation on a table goes through `call` or `stream`, except those that carry rows: writes and lookups,
    which have quicker ways of their own, and the parts of a replace.
    """

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def tables(self) -> list[str]: ...

    async def create(self, table: str, definition: Document) -> None: ...

    async def drop(self, table: str) -> None: ...

    def sql(self, query: str, parameters: EncodedParameters) -> Opening: ...

    async def execute(self, query: str, parameters: EncodedParameters) -> Executed: ...

    async def call(self, table: str, operation: TableCall[T]) -> T: ...

    def stream(self, table: str, operation: TableCall[Batches]) -> Opening: ...

    async def write(
        self,
        table: str,
        rows: ArrowRows,
        producer: str,
        sequence: int,
        *,
        delete: bool,
        committed: bool,
        evolve: bool = False,
    ) -> WriteResult: ...

    async def stage(
        self, table: str, job_id: str, rows: ArrowRows, producer: str, sequence: int, *, evolve: bool
    ) -> None:
        """Add a part to a replace. The rows may be in use after a cancelled call, so they must never change."""

    async def lookup(self, table: str, keys: ArrowRows) -> pa.Table: ...

    async def get(self, table: str, key: Document) -> list[Document] | None:
        """A quicker `lookup` of one key: a list of its row, if it exists. None if there is no quicker way for it."""
