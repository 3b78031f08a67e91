"""The same API without `await`, for scripts and notebooks. It runs the async one on an event loop in a thread.

Each class lists its methods, one line each, so that type checkers and `help` see the async method's signature.
"""

import asyncio
import ctypes
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import AbstractAsyncContextManager, ExitStack, closing
from functools import wraps
from typing import Any, Concatenate, Generic, ParamSpec, Self, TypeVar

import pyarrow as pa
from anyio.from_thread import start_blocking_portal

from rtd.client.database import Database
from rtd.client.reading import Follower, LazyRows
from rtd.client.replacing import StagedReplace
from rtd.client.table import Table
from rtd.client.threads import LoopHandle, PulledBatches, next_or_none
from rtd.client.transport import WriteResult
from rtd.client.writer import BufferedWriter

P = ParamSpec("P")
R = TypeVar("R")
Inner = TypeVar("Inner")
Outer = TypeVar("Outer")
Context = TypeVar("Context", bound=AbstractAsyncContextManager[Any, None])


def blocking(database: Database) -> "BlockingDatabase":
    """Open `rtd.connect(...)` or `rtd.open(...)` for blocking use, until `close`, the end of `with`, or exit."""
    return BlockingDatabase(database)


class _Blocking(Generic[Inner]):
    """Wraps an object of the async API, which only the event loop's thread changes. Any thread may call it."""

    def __init__(self, loop: LoopHandle, inner: Inner) -> None:
        self._loop = loop
        self._inner = inner

    def _wait(self, work: Coroutine[Any, Any, R]) -> R:
        return self._loop.wait_for(work)


class _BlockingContext(_Blocking[Context]):
    def __enter__(self) -> Self:
        self._wait(self._inner.__aenter__())
        return self

    def __exit__(self, *exception: Any) -> None:
        self._wait(self._inner.__aexit__(*exception))


def _waiting(
    method: Callable[Concatenate[Inner, P], Coroutine[Any, Any, R]],
) -> Callable[Concatenate[_Blocking[Inner], P], R]:
    """The blocking form of an async method, with its signature and documentation."""

    @wraps(method)
    def call(self: _Blocking[Inner], /, *args: P.args, **kwargs: P.kwargs) -> R:
        return self._wait(method(self._inner, *args, **kwargs))

    return call


def _wrapping(
    method: Callable[Concatenate[Inner, P], R | Coroutine[Any, Any, R]],
    wrap: Callable[[LoopHandle, R], Outer],
) -> Callable[Concatenate[_Blocking[Inner], P], Outer]:
    """The blocking form of a method whose result needs a blocking form too."""

    @wraps(method)
    def call(self: _Blocking[Inner], /, *args: P.args, **kwargs: P.kwargs) -> Outer:
        result = method(self._inner, *args, **kwargs)
        return wrap(self._loop, self._wait(result) if isinstance(result, Coroutine) else result)

    return call


class BlockingRows(_Blocking[LazyRows]):
    """Iterate it for batches, convert it, or hand it to DuckDB or Polars. Each use runs the read anew."""

    to_arrow = _waiting(LazyRows.to_arrow)
    to_pandas = _waiting(LazyRows.to_pandas)
    to_polars = _waiting(LazyRows.to_polars)

    def __init__(self, loop: LoopHandle, inner: LazyRows) -> None:
        super().__init__(loop, inner)
        self._entered = ExitStack()

    def __enter__(self) -> PulledBatches:
        return self._entered.enter_context(closing(self.__iter__()))

    def __exit__(self, *_: object) -> None:
        self._entered.close()

    def __iter__(self) -> PulledBatches:
        return PulledBatches(self._loop, self._inner._open())

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        return self._inner.__arrow_c_stream__(requested_schema)


class BlockingFollower(_BlockingContext[Follower]):
    """Iterate it for batches of changes."""

    @property
    def offset(self) -> int | None:
        return self._inner.offset

    @property
    def schema(self) -> pa.Schema:
        return self._inner.schema

    def __iter__(self) -> Iterator[pa.RecordBatch]:
        batches = aiter(self._inner)
        while (batch := self._wait(next_or_none(batches))) is not None:
            yield batch


class BlockingWriter(_BlockingContext[BufferedWriter]):
    write = _waiting(BufferedWriter.write)
    delete = _waiting(BufferedWriter.delete)
    flush = _waiting(BufferedWriter.flush)

    @property
    def unsent(self) -> list[dict[str, Any]]:
        return self._inner.unsent


class BlockingReplace(_BlockingContext[StagedReplace]):
    write = _waiting(StagedReplace.write)

    @property
    def id(self) -> str:
        return self._inner.id

    @property
    def result(self) -> WriteResult | None:
        return self._inner.result


class BlockingTable(_Blocking[Table]):
    write = _waiting(Table.write)
    delete = _waiting(Table.delete)
    delete_where = _waiting(Table.delete_where)
    replace = _waiting(Table.replace)
    replacing = _wrapping(Table.replacing, BlockingReplace)
    writer = _wrapping(Table.writer, BlockingWriter)
    get = _waiting(Table.get)
    lookup = _waiting(Table.lookup)
    scan = _wrapping(Table.scan, BlockingRows)
    read = _waiting(Table.read)
    count = _waiting(Table.count)
    changes = _wrapping(Table.changes, BlockingFollower)
    commit = _waiting(Table.commit)
    compact = _waiting(Table.compact)
    alter = _waiting(Table.alter)
    restore = _waiting(Table.restore)
    purge = _waiting(Table.purge)
    jobs = _waiting(Table.jobs)
    cancel = _waiting(Table.cancel)
    tag = _waiting(Table.tag)
    untag = _waiting(Table.untag)
    tags = _waiting(Table.tags)
    describe = _waiting(Table.describe)
    snapshots = _waiting(Table.snapshots)
    check = _waiting(Table.check)
    repair = _waiting(Table.repair)
    takeover = _waiting(Table.takeover)
    progress = _waiting(Table.progress)

    @property
    def name(self) -> str:
        return self._inner.name

    def __repr__(self) -> str:
        return f"<rtd.Table {self.name}, blocking>"


class BlockingDatabase(_Blocking[Database]):
    table = _wrapping(Database.table, BlockingTable)
    create_table = _wrapping(Database.create_table, BlockingTable)
    drop_table = _waiting(Database.drop_table)
    tables = _waiting(Database.tables)
    sql = _wrapping(Database.sql, BlockingRows)
    execute = _waiting(Database.execute)

    def __init__(self, database: Database) -> None:
        with ExitStack() as stack:
            portal = stack.enter_context(start_blocking_portal())
            super().__init__(LoopHandle(portal.call(asyncio.get_running_loop)), database)
            stack.enter_context(portal.wrap_async_context_manager(database))
            self._stack = stack.pop_all()
        # This hook is private, but `atexit` cannot serve. Its functions run after the thread pools that a commit needs
        # have shut, after a program's own that expect the commit, and never in a child of `multiprocessing`.
        threading._register_atexit(self.close)  # type: ignore[attr-defined]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        if self._loop.is_inherited:
            # A forked child shares the loop's selector and the connections with its parent, so not even their
            # finalizers may run here. Only a leaked reference keeps them from running when the interpreter ends.
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))
        else:
            self._stack.close()
