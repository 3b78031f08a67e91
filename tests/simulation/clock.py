"""An event loop whose clock jumps to the next timer, and a runtime that keeps all work on it."""

import asyncio
import itertools
import selectors
import uuid
from contextlib import closing
from functools import partial
from operator import itemgetter

import anyio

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


class _NumberedTask(asyncio.Task):
    """It tells its loop which task is being cancelled, by a number that is the same in every run."""

    def __init__(self, loop, coroutine, **keywords):
        super().__init__(coroutine, loop=loop, **keywords)
        self._number = next(loop.task_numbers)

    def cancel(self, msg=None):
        loop = self.get_loop()
        loop.cancelling.append(self._number)
        try:
            return super().cancel(msg)
        finally:
            loop.cancelling.pop()


class VirtualLoop(asyncio.SelectorEventLoop):
    """Its time is simulated, and tasks that are cancelled together wake in the order of their creation.

    anyio cancels the tasks of a scope in the order of their addresses, which differs from run to run. So the callbacks
    that consecutive cancellations schedule are gathered and sorted. Every other callback keeps its place in the queue.
    """

    def __init__(self):
        self.task_numbers = itertools.count()
        self.cancelling = []
        self._gathered = []
        self._clock = _Clock()
        super().__init__(self._clock)
        self.set_task_factory(_NumberedTask)

    def time(self):
        return self._clock.now

    def call_soon(self, callback, *arguments, context=None):
        if not self.cancelling:
            self._gathered = []
            return super().call_soon(callback, *arguments, context=context)
        if not self._gathered:
            super().call_soon(self._wake_in_order, self._gathered)
        self._gathered.append((self.cancelling[-1], partial(context.run, callback, *arguments)))
        return None  # Only futures call this during a cancellation, and they make no use of the handle.

    def _wake_in_order(self, gathered):
        if gathered is self._gathered:
            self._gathered = []
        for _, wake in sorted(gathered, key=itemgetter(0)):
            wake()


def run_in_virtual_time(coroutine):
    with closing(VirtualLoop()) as loop:
        return loop.run_until_complete(coroutine)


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
