"""What has been read or worked out from a table's files, which never change once they are written."""

from collections.abc import Awaitable, Callable, Hashable
from dataclasses import dataclass
from typing import Generic, TypeVar

import anyio

from rtd.budget import Budget, IsStuck
from rtd.tasks import Reply

T = TypeVar("T")

_ENTRY_BYTES = 1024
# Whoever is loading a value may retry for longer than a waiter would, so after this long the waiter tries for itself.
_JOIN_WAIT_S = 10


@dataclass(frozen=True, eq=False)
class Kind(Generic[T]):
    """One sort of cached value. Each is a constant of the module that loads such values."""

    name: str
    size_of: Callable[[T], int]


class FileCache:
    """One table's part of the budget's cache. A value is found by its kind, the name of its file, and which part it is.

    Any task on the event loop may call it. The values are shared, so nobody may change one. An entry can go at any
    moment, when the budget needs its room.
    """

    def __init__(self, budget: Budget, table_identity: str, is_stuck: IsStuck | None = None) -> None:
        self._cache = budget.cache
        self._loads = budget.loads
        self._identity = table_identity
        self._is_stuck = is_stuck

    def get(self, kind: Kind[T], file: str, part: Hashable = None) -> T | None:
        value: T | None = self._cache.get((self._identity, kind, file, part))
        return value

    def put(self, kind: Kind[T], file: str, value: T, part: Hashable = None, *, spare: bool = False) -> None:
        """A `spare` value takes only free room, and is the first to go."""
        self._cache.put((self._identity, kind, file, part), value, kind.size_of(value) + _ENTRY_BYTES, spare=spare)

    def discard(self, kind: Kind[T], file: str, part: Hashable = None) -> None:
        self._cache.discard((self._identity, kind, file, part))

    async def get_or_load(
        self,
        kind: Kind[T],
        file: str,
        load: Callable[[], Awaitable[T]],
        part: Hashable = None,
        *,
        size: int,
        spare: bool = False,
        waits: bool = True,
    ) -> T:
        """The cached value, or else that of one `load`, which all concurrent callers share.

        `size` bytes are reserved while it runs. They come from a share that only loads use, and `load` must itself wait
        for no memory, so callers may hold any other reservation. A commit must never be refused memory, so it passes
        `waits=False`, and the bytes are then only counted. If a load fails or is cancelled, a waiter takes over.
        """
        key = (self._identity, kind, file, part)
        value: T | None = self._cache.get(key)
        if value is None and key in self._cache.loading:
            with anyio.move_on_after(_JOIN_WAIT_S):
                while value is None and key in self._cache.loading:
                    value = await self._cache.loading[key].wait()
            if value is None:
                value = self._cache.get(key)
        if value is not None:
            return value
        reply: Reply[T | None] = Reply()
        self._cache.loading[key] = reply
        try:
            room = await self._loads.reserve(size, self._is_stuck) if waits else self._loads.take(size, self._is_stuck)
            with room:
                value = await load()
            self.put(kind, file, value, part, spare=spare)
            return value
        finally:
            if self._cache.loading.get(key) is reply:
                del self._cache.loading[key]
            reply.succeed(value)
