"""An event loop whose clock jumps to the next timer, and a runtime that keeps all work on it."""

import asyncio
import itertools
import selectors
import uuid
from contextlib import contextmanager
from unittest.mock import patch

import anyio
from anyio._backends._asyncio import CancelScope

from rtd.runtime import Runtime

_EPOCH_MS = 1_800_000_000_000
_TURNS_WITHOUT_TIME_MAX = 200_000


class _Clock(selectors.SelectSelector):
    now = 1.0
    _turns = 0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: every task waits, and no timer is set"
        self.now += timeout
        self._turns = 0 if timeout else self._turns + 1
        assert self._turns < _TURNS_WITHOUT_TIME_MAX, "livelock: a task spins without waiting for anything"
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Clock()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


class _OrderedSet(dict):
    def add(self, member):
        self[member] = None

    def discard(self, member):
        self.pop(member, None)

    remove = dict.__delitem__


@contextmanager
def _cancelling_in_order():
    """anyio keeps a scope's tasks in sets, so it would cancel them in the order of their addresses."""
    original = CancelScope.__init__

    def ordered(self, *arguments, **keywords):
        original(self, *arguments, **keywords)
        self._tasks, self._child_scopes = _OrderedSet(), _OrderedSet()

    with patch.object(CancelScope, "__init__", ordered):
        yield


def run_in_virtual_time(coroutine):
    loop = VirtualLoop()
    try:
        with _cancelling_in_order():
            return loop.run_until_complete(coroutine)
    finally:
        loop.close()


def now_ms():
    return _EPOCH_MS + int(1000 * asyncio.get_running_loop().time())


class InlineRuntime(Runtime):
    """Other tasks get a turn wherever a thread would give them one. As with a thread, begun work is not cancelled."""

    def __init__(self, random, disk):
        self._random, self._disk = random, disk
        self._prefix, self._count = random.getrandbits(64) << 64, itertools.count()

    def now_ms(self):
        return now_ms()

    def uuid(self):
        return str(uuid.UUID(int=self._prefix + next(self._count)))

    def random(self):
        return self._random.random()

    async def compute(self, work, size=None, *, bulk=False):
        # Small rows would always be handled inline, so some are treated as if they were large.
        if size is None or (size and self._random.random() < 0.2):
            await asyncio.sleep(self._random.uniform(0, 0.002))
        return work()

    async def block(self, work):
        await asyncio.sleep(self._random.uniform(0, 0.001))
        try:
            return work()
        finally:
            with anyio.CancelScope(shield=True):
                await asyncio.sleep(self._random.uniform(0, 0.002) + self._disk.take_delay_s())
            await anyio.lowlevel.checkpoint_if_cancelled()
