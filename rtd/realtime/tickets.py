"""Tickets: what keeps a view's memory and files in place, and lets go of them if the view is abandoned."""

from collections.abc import Callable

from rtd.errors import NotFoundError
from rtd.runtime import Runtime


class Ticket:
    """Calls `release` once, when its last holder has closed it or it has lapsed, and no reader is left.

    A view is the first holder, and each plan of it another. A `with` block is a reader, which keeps it from lapsing.
    All calls are made on the event loop.
    """

    def __init__(self, registry: "Tickets", release: Callable[[], None]) -> None:
        self._registry = registry
        self._release = release
        self._used_ms = registry.runtime.now_ms()
        self._holders = 1
        self._readers = 0
        self._ended: str | None = None
        """Why the ticket can no longer be used, once it cannot."""
        registry.open[self] = None

    def __enter__(self) -> None:
        self.lapse_if_unused()
        if self._ended:
            raise NotFoundError(f"the scan's read-view ticket {self._ended}; plan the scan again")
        self._readers += 1

    def __exit__(self, *_: object) -> None:
        self._readers -= 1
        if self._ended:
            self._end(self._ended)
        elif not self._readers:
            self._used_ms = self._registry.runtime.now_ms()

    def hold(self) -> None:
        self._holders += 1

    def close(self) -> None:
        self._holders -= 1
        if not self._holders:
            self._end("was closed")

    def lapse_if_unused(self) -> None:
        ttl_s = self._registry.ttl_s
        if not self._readers and self._registry.runtime.now_ms() - self._used_ms > 1000 * ttl_s:
            self._end(f"lapsed after {ttl_s:g} s without use (realtime.read-view-ttl)")

    def _end(self, reason: str) -> None:
        self._ended = self._ended or reason
        if not self._readers and self in self._registry.open:
            del self._registry.open[self]
            self._release()


class Tickets:
    """The open tickets of one table, oldest first.

    There is no timer. A ticket lapses when it is next used, or when a commit or an expiry calls `sweep`.
    """

    def __init__(self, runtime: Runtime, ttl_s: float) -> None:
        self.runtime = runtime
        self.ttl_s = ttl_s
        self.open: dict[Ticket, None] = {}

    def sweep(self) -> None:
        for ticket in list(self.open):
            ticket.lapse_if_unused()
