"""What the Python API needs from whatever holds the tables."""

from collections.abc import AsyncIterator, Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias

import pyarrow as pa

from rtd.errors import UnavailableError

Document = dict[str, Any]
ArrowRows: TypeAlias = pa.Table | pa.RecordBatch


class UnreachableError(UnavailableError):
    """The request was never sent, and waiting is unlikely to help: the address or the certificate is wrong."""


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


Opening = AbstractAsyncContextManager[Batches]
"""A stream to be opened. It may be entered, read and left in different tasks."""


class Transport(Protocol):
    """Each method is one attempt, and every failure is an `RtdError`. Retrying is the caller's business."""

    async def open(self) -> None: ...

    async def close(self) -> None: ...

    async def tables(self) -> list[str]: ...

    async def create(self, table: str, definition: Document) -> None: ...

    async def drop(self, table: str) -> None: ...

    async def alter(self, table: str, changes: list[Document]) -> None: ...

    async def describe(self, table: str) -> Document: ...

    async def snapshots(self, table: str) -> list[Document]: ...

    async def check(self, table: str) -> list[str]: ...

    async def repair(self, table: str) -> list[str]: ...

    async def commit(self, table: str) -> int | None: ...

    async def compact(self, table: str) -> int | None: ...

    async def takeover(self, table: str) -> int | None: ...

    async def progress(self, table: str, producer: str) -> int | None: ...

    async def count(self, table: str, where: str | None, committed: bool) -> int: ...

    async def write(
        self, table: str, rows: ArrowRows, producer: str, sequence: int, *, delete: bool, committed: bool
    ) -> WriteResult: ...

    async def lookup(self, table: str, keys: ArrowRows) -> pa.Table: ...

    async def get(self, table: str, key: Document) -> list[Document] | None:
        """A quicker `lookup` of one key: a list of its row, if it exists. None if there is no quicker way for it."""

    def scan(
        self,
        table: str,
        where: str | None,
        columns: Sequence[str] | None,
        limit: int | None,
        snapshot: int | None,
        committed: bool,
    ) -> Opening: ...

    def changes(self, table: str, start: int | None, initial: bool, follow: bool) -> Opening: ...

    def sql(self, query: str) -> Opening: ...
