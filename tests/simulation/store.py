"""An object store in memory. A request that has been sent takes effect, whatever becomes of its sender."""

import asyncio

from rtd.backend import Entry
from tests.simulation.clock import now_ms
from tests.simulation.faults import Fault

LATE_S_MAX = 3


class Store:
    def __init__(self):
        self.files = {}
        self.modified_ms = {}
        self.requests = 0
        self.on_their_way = 0
        """The requests that would change something, and have been sent but have not arrived."""
        self.on_change = lambda path: None

    def read(self, path, start=0, end=None):
        if path not in self.files:
            raise FileNotFoundError(path)
        return self.files[path][start:end]

    def write(self, path, data):
        self.files[path], self.modified_ms[path] = data, now_ms()
        self.on_change(path)

    def create(self, path, data):
        if path in self.files:
            raise FileExistsError(path)
        self.write(path, data)

    def list(self, folder):
        prefix, entries = f"{folder}/" if folder else "", {}
        for path, data in self.files.items():
            if path.startswith(prefix):
                name, slash, _ = path[len(prefix) :].partition("/")
                entries[name] = Entry(name, bool(slash), len(data), self.modified_ms[path])
        return [*reversed(entries.values())]

    def delete(self, path):
        if self.files.pop(path, None) is not None:
            del self.modified_ms[path]
            self.on_change(path)


class FakeBackend:
    """One process's connection to a store."""

    url = "sim://warehouse"
    creates_atomically = True

    def __init__(self, store, process, random):
        self._store, self._process, self._random = store, process, random

    async def read(self, path, start=0, end=None):
        return await self._request("read", path, start, end)

    async def write(self, path, data):
        await self._request("write", path, bytes(data))

    async def create(self, path, data):
        await self._request("create", path, data)

    async def list(self, folder):
        return await self._request("list", folder)

    async def delete(self, path):
        await self._request("delete", path)

    async def _request(self, verb, path, *arguments):
        process, random, loop = self._process, self._random, asyncio.get_running_loop()
        fault = process.step("store", verb, path)
        if fault == Fault.PAUSE:
            await asyncio.sleep(random.uniform(1, 30))
        if not process.is_alive or not process.reaches(path) or fault == Fault.ERROR:
            await asyncio.sleep(0.05 if process.is_alive else 30)
            raise ConnectionError("the store is out of reach")
        reply = loop.create_future()
        is_change = verb not in ("read", "list")
        self._store.on_their_way += is_change

        def arrive():
            self._store.requests += 1
            self._store.on_their_way -= is_change
            try:
                outcome = getattr(self._store, verb)(path, *arguments), None
            except OSError as error:
                outcome = None, error
            if not reply.done():
                loop.call_later(random.uniform(0, 0.005), lambda: reply.done() or reply.set_result(outcome))

        loop.call_later(random.uniform(0, LATE_S_MAX if fault == Fault.LATE else 0.005), arrive)
        if fault == Fault.LATE:
            raise TimeoutError("the request timed out")
        result, error = await reply
        if fault == Fault.LOST_REPLY:
            raise ConnectionError("the reply was lost")
        if error:
            raise error
        return result
