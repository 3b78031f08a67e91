"""Machines that run the real engine, around one store. Every I/O step asks the world whether it is to fail."""

import asyncio
import functools
import inspect
import logging
import re
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from random import Random

import anyio

from rtd.budget import Budget
from rtd.engine import EngineSettings, open_engine
from rtd.errors import UnavailableError
from rtd.lake.catalog import Catalog
from rtd.wal import list_logs
from tests.simulation.clock import InlineRuntime, run_in_virtual_time
from tests.simulation.disk import Drive, FakeDisk
from tests.simulation.faults import Fault
from tests.simulation.store import FakeBackend, Store

STATE = Path("/state")

_process = ContextVar("process", default=None)


@dataclass
class Rule:
    fault: Fault
    pattern: str
    times: int | None
    skip: int
    hits: int = 0

    def claims(self, step):
        if self.hits == self.times or not re.search(self.pattern, step):
            return False
        self.skip -= 1
        self.hits += self.skip < 0
        return self.skip < 0

    def withdraw(self):
        self.times = self.hits


class World:
    def __init__(self, seed=0):
        self.random = Random(seed)
        self.store = Store()
        self.steps = []
        """Each I/O step so far, as `machine device verb path`."""
        self.faults = {}
        """The faults that struck, by the number of their step."""
        self.messages = []
        self.bugs = []
        """Errors that nothing expected, from wherever they could not be raised."""
        self.fault_at = lambda number: None
        self.spared = None
        """A regex for the steps and paths that `fault_at` is not asked about, and that no outage cuts off."""
        self._calm = None
        self._rules = []
        self._processes = []

    def machine(self, name="a", **settings):
        return Machine(self, name, settings)

    def catalog(self, name="lake"):
        """The warehouse without a daemon. Its steps go by `name`."""
        process = _Bystander()
        process.step = lambda *what: self.step(" ".join((name, *what)))
        return Catalog(FakeBackend(self.store, process, self.random), InlineRuntime(self.random, None), Budget())

    def inject(self, fault, pattern="", *, times=1, skip=0):
        """Strike the steps in which the regex is found: after `skip` of them, `times` (None: all)."""
        self._rules.append(Rule(fault, pattern, times, skip))
        return self._rules[-1]

    @contextmanager
    def only(self, fault, pattern, *, on):
        """In the block these steps are all struck, and `fault_at` strikes no other step of the machine."""
        rule = self.inject(fault, pattern, times=None)
        self._calm = on.name
        try:
            yield
        finally:
            rule.withdraw()
            self._calm = None

    def spares(self, description):
        return bool(self.spared and re.search(self.spared, description))

    def heal(self):
        self._rules, self.fault_at = [], lambda number: None

    def step(self, description):
        number = len(self.steps)
        self.steps.append(description)
        fault = next((rule.fault for rule in self._rules if rule.claims(description)), None)
        if not fault and not self.spares(description) and description.partition(" ")[0] != self._calm:
            fault = self.fault_at(number)
        if fault:
            self.faults[number] = fault
        return fault

    def run(self, play):
        """Run a coroutine function, then end every daemon that it left."""

        async def main():
            asyncio.get_running_loop().set_exception_handler(lambda _, context: self.bugs.append(context))
            try:
                return await play()
            finally:
                for process in self._processes:
                    process.die()
                await asyncio.gather(*(process.task for process in self._processes))

        try:
            with self._listening():
                return run_in_virtual_time(main())
        finally:  # These come first, since they are likely to be the cause of any other failure.
            assert not self.bugs, self.bugs[0]

    @contextmanager
    def _listening(self):
        def note(record):
            if (process := _process.get()) is None or process.is_alive:
                self.messages.append(record.getMessage())
                if record.exc_info:
                    self.bugs.append(logging.Formatter().format(record))

        handler, logger = logging.Handler(logging.WARNING), logging.getLogger("rtd")
        handler.emit, propagates, logger.propagate = note, logger.propagate, False
        logger.addHandler(handler)
        try:
            yield
        finally:
            logger.removeHandler(handler)
            logger.propagate = propagates


def simulated(test):
    """Make an async test run in a world of its own, which it gets as its first argument."""

    @functools.wraps(test)
    def run(**fixtures):
        world = World()
        world.run(lambda: test(world, **fixtures))

    signature = inspect.signature(test)
    run.__signature__ = signature.replace(parameters=[*signature.parameters.values()][1:])
    del run.__wrapped__
    return run


class Machine:
    def __init__(self, world, name, settings):
        self.world, self.name = world, name
        self.settings = {"commit_interval_s": 3600, **settings}
        self.drive = Drive()
        self.is_cut_off = False
        self.process = None

    async def start(self, **settings):
        """The engine, once it has recovered."""
        engine = await self.launch(**settings).opened()
        await engine.recovered()
        return engine

    def launch(self, **settings):
        self.process = Process(self, EngineSettings(FakeBackend.url, STATE, **self.settings | settings))
        self.world._processes.append(self.process)
        return self.process

    async def stop(self):
        await self.process.stop()

    def crash(self, power=True):
        self.process.die()
        if power:
            self.drive.lose_power(self.world.random)

    async def restart(self, **settings):
        """Lose power, and start again."""
        self.crash()
        return await self.start(**settings)

    def logs(self, *, set_aside):
        disk = FakeDisk(self.drive, _Bystander(), self.world.random)
        return [log for log in list_logs(STATE, disk) if log.set_aside == set_aside]

    def begin_outage(self, device):
        holder, flag = (self, "is_cut_off") if device == "store" else (self.drive, "is_full")
        setattr(holder, flag, True)
        asyncio.get_running_loop().call_later(self.world.random.uniform(0.5, 15), setattr, holder, flag, False)


class _Bystander:
    """Stands in for a process that no fault strikes."""

    is_alive = True

    def reaches(self, _):
        return True

    def step(self, *_):
        return None


class Process:
    """One run of a daemon. Once it is dead none of its I/O has any effect, and its tasks wind down unheard."""

    def __init__(self, machine, settings):
        world = machine.world
        self.machine, self.engine, self.failure = machine, None, None
        self.is_alive = True
        self.disk = FakeDisk(machine.drive, self, world.random)
        self.backend = FakeBackend(world.store, self, world.random)
        self.runtime = InlineRuntime(world.random, self.disk)
        self._opened, self._leaving = asyncio.Event(), asyncio.Event()
        self._calls = []
        self.task = asyncio.create_task(self._run(settings))

    async def _run(self, settings):
        _process.set(self)
        try:
            async with open_engine(settings, runtime=self.runtime, disk=self.disk, backend=self.backend) as engine:
                self.engine = engine
                self._opened.set()
                await self._leaving.wait()
            if self.is_alive:
                assert self.disk.open_files == 0, "a clean stop left files open"
        except Exception as error:
            self.failure = error
            if self.is_alive and (self.engine or not isinstance(error, UnavailableError)):
                self.machine.world.bugs.append(error)
        finally:
            self.die()

    async def opened(self):
        await self._opened.wait()
        if not self.is_alive:
            raise self.failure or UnavailableError("the daemon has ended")
        return self.engine

    async def call(self, work):
        """Call the engine as a client would: if the process ends first, there is no answer."""
        engine = await self.opened()
        with anyio.CancelScope() as scope:
            self._calls.append(scope)
            try:
                result = await work(engine)
                if self.is_alive:
                    return result
            except Exception:
                if self.is_alive:
                    raise
            finally:
                self._calls.remove(scope)
        raise UnavailableError("the daemon has ended")

    def serves(self, table):
        return self.is_alive and table.running.shared.runtime is self.runtime

    async def stop(self):
        self._leaving.set()
        await asyncio.wait([self.task])

    async def ended(self):
        await self._leaving.wait()
        if self.is_alive:
            await asyncio.wait([self.task])

    def die(self):
        self.is_alive = False
        self._opened.set()
        self._leaving.set()
        for scope in self._calls:
            scope.cancel()

    def reaches(self, path):
        return not self.machine.is_cut_off or self.machine.world.spares(path)

    def step(self, device, verb, path):
        if not self.is_alive:
            return None
        fault = self.machine.world.step(f"{self.machine.name} {device} {verb} {path}")
        if fault in (Fault.KILL, Fault.POWER):
            self.machine.crash(power=fault == Fault.POWER)
        elif fault == Fault.OUTAGE:
            self.machine.begin_outage(device)
        return fault
