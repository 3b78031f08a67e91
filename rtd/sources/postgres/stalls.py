"""Giving up work on a table whose storage fails, since other tables wait their turn behind it."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager

import anyio

from rtd.engine import Table
from rtd.errors import UnavailableError

_CHECK_S = 0.5


def check_storage(table: Table) -> None:
    if cause := _stall(table):
        raise UnavailableError(cause)


@contextmanager
def unless_stalled(table: Table, patience_s: float) -> Iterator[None]:
    """Cancel the block with an `UnavailableError` once the table's storage has failed for this long during it.

    A deadline would not do, since a large alter or copy may take any time. A write that is cancelled may still land.
    """
    loop = asyncio.get_running_loop()
    scope = anyio.CancelScope()
    cause: str | None = None
    timer: asyncio.TimerHandle

    def check(stalled_s: float) -> None:
        nonlocal cause, timer
        cause = _stall(table)
        if cause and stalled_s >= patience_s:
            scope.cancel()
        else:
            timer = loop.call_later(_CHECK_S, check, stalled_s + _CHECK_S if cause else 0.0)

    timer = loop.call_later(_CHECK_S, check, 0.0)
    try:
        with scope:
            yield
    finally:
        timer.cancel()
    if scope.cancelled_caught:
        raise UnavailableError(cause)


def _stall(table: Table) -> str | None:
    return table.running.versions.files.storage.stall()
