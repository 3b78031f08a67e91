"""Judges service while faults go on: a fault must stay as small as its cause.

A daemon is *on duty* for a table from a write that it acknowledges until something excuses it. While it is, each write
and each read that needs no file must succeed within a bound. No fault of the store is ever an excuse.
"""

import math
from collections import Counter, defaultdict
from contextlib import contextmanager

import anyio

from rtd.errors import RtdError
from rtd.tasks import Signal
from tests.simulation.faults import Fault
from tests.simulation.store import LATE_S_MAX

NEIGHBOUR = "u"
# The first request after a silence may wait 2 s for a look at a store that does not answer.
_BOUNDS_S = {"t": 2.5, NEIGHBOUR: 0.5}
_DISK_PAUSE_S_MAX = 20


class Service:
    """The history tells it of each fault, excuse and acknowledged write. Duties are kept by machine and table."""

    def __init__(self, is_cramped):
        self.judged = Counter()
        self._is_cramped = is_cramped
        self._duties = {}
        """The process that is on duty, and since when."""
        self._excused_until = defaultdict(float)
        self._paused_until = defaultdict(float)
        self._full_disks = Counter()
        self._struck = Signal()

    def note_fault(self, machine, device, fault):
        if device == "disk" and fault == Fault.OUTAGE:
            self._full_disks[machine] += 1
        elif device == "disk":  # The log's state is unknown, so the table must recover, and that needs the store.
            self.excuse(machine, for_s=1 + (_DISK_PAUSE_S_MAX if fault == Fault.PAUSE else 0))
        self._struck.notify()

    async def next_fault(self):
        await self._struck.wait()

    def note_write(self, machine, table, began):
        """The daemon has acknowledged a write, and knows of all that others have done to the table."""
        if began >= self._excused_until[machine, table] and not self.is_on_duty(machine, table):
            self._duties[machine, table] = machine.process, began

    def is_on_duty(self, machine, table="t"):
        duty = self._duties.get((machine, table))
        return duty is not None and duty[0].is_alive

    def note_outside_change(self):
        """A daemon that did not make the change has to load the table again."""
        self._duties = {key: duty for key, duty in self._duties.items() if key[1] != "t"}

    @contextmanager
    def pausing_writes(self, machine):
        """Writes to t may wait for the block, and their bound counts from its end."""
        self._paused_until[machine, "t", "write"] = math.inf
        try:
            yield
        except anyio.get_cancelled_exc_class():  # The daemon is still at it.
            self.excuse(machine)
            raise
        finally:
            self._paused_until[machine, "t", "write"] = anyio.current_time()

    def excuse(self, machine, table="t", for_s=0):
        self._duties.pop((machine, table), None)
        self._excused_until[machine, table] = max(self._excused_until[machine, table], anyio.current_time() + for_s)

    @contextmanager
    def excusing(self, machines, tables=("t",)):
        """For the block, and until the requests that it has sent have arrived."""
        before = {(machine, table): self._excused_until[machine, table] for machine in machines for table in tables}
        for machine, table in before:
            self.excuse(machine, table, math.inf)
        try:
            yield
        finally:
            for key, until in before.items():
                self._excused_until[key] = max(until, anyio.current_time() + LATE_S_MAX)

    @contextmanager
    def judging(self, machine, table, verb, applies=lambda: True):
        """The block is one call. `applies` is asked at its end."""
        duty = self._duties.get((machine, table))
        began = anyio.current_time()
        full_disks = None if machine.drive.is_full else self._full_disks[machine]
        failure = None
        try:
            yield
        except RtdError as error:
            failure = error
            raise
        finally:
            has_room = not self._is_cramped and full_disks == self._full_disks[machine]
            is_on_duty = self.is_on_duty(machine, table) and duty is self._duties.get((machine, table))
            if is_on_duty and (has_room or verb != "write") and applies():
                took_s = anyio.current_time() - max(began, self._paused_until[machine, table, verb])
                call = f"out of service: a {verb} of {table} on {machine.name} at {began:.1f} s"
                assert not failure, f"{call} failed: {failure}"
                assert took_s <= _BOUNDS_S[table], f"{call} took {took_s:.1f} s"
                self.judged["calls judged for service"] += 1
                self.judged["of them during an outage"] += machine.is_cut_off or machine.drive.is_full
