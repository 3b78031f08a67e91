"""One history: producers, readers, a follower and an operator at work on daemons that keep failing.

1. Everyone works, and retries whatever fails. Each answer and each snapshot is checked against the model.
2. The faults stop. Every producer must then finish, within a bound.
3. The table must hold every request once, unless it was truncated or dropped. Only a takeover excuses another, which
   must then be in a log that was set aside.

With `rtd.iceberg`, every change to the store and every reply is also checked as Iceberg's readers would see it.
"""

import asyncio
import hashlib
from collections import Counter
from contextlib import ExitStack, suppress
from functools import partial
from unittest.mock import patch

import anyio

from rtd.engine import Table
from rtd.engine.commands import Drain, GuardedWrite
from rtd.engine.lifecycle import Closed
from rtd.engine.ownership import Foreign
from rtd.engine.running import RunningTable
from rtd.errors import RtdError
from rtd.lake.compaction import Compaction
from rtd.tasks import task_group
from tests.simulation.chores import Chores, requests_of
from tests.simulation.clients import Clients
from tests.simulation.iceberg_audit import CATCH_UP_S_MAX
from tests.simulation.model import Model, Request, pairs
from tests.simulation.scenes import FOLDER, until
from tests.simulation.service import NEIGHBOUR, Service
from tests.simulation.store import LATE_S_MAX
from tests.simulation.world import World

_FAULTY_S_MAX = 90
_RECOVERY_S_MAX = 300
_PAUSE_S_MAX = 31
_FOLLOWER_S_MAX = 35
_PROBES = [Request(9, sequence) for sequence in range(2)]
_PLANTED_ORPHAN = f"{FOLDER}/manifest/manifest-orphan"


async def _watermark(table):
    return (await table.running.serving()).watermark


class History:
    model_class = Model
    clients_class = Clients
    chores_class = Chores

    def __init__(self, plan):
        self.plan = plan
        self.world = World(plan.seed)
        self.model = self.model_class(plan.kind, plan.partitioned)
        self.random = self.world.random
        self.faulty_steps = 0
        self.figures = Counter()
        settings = {"commit_interval_s": self.random.choice([1, 3, 10]), "write_wait_s": 3, "stop_timeout_s": 8}
        settings |= {"log_bytes_max": 2000} if plan.is_cramped else {}
        self.machines = [self.world.machine(name, **settings) for name in "ab"[: plan.machines]]
        self.service = Service(plan.is_cramped)
        self.clients = self.clients_class(plan, self.world, self.model, self.machines, self.service)
        self.clients.all_requests = [
            *(Request(producer, sequence) for producer in range(plan.producers) for sequence in range(plan.requests)),
            *(request for number in range(len(plan.chores)) for request in requests_of(number)),
            *_PROBES,
        ]
        self._neighbour_requests = set()

    def play(self):
        """Raises `AssertionError` if a promise is broken."""
        try:
            with ExitStack() as patches:
                for name, value in self._tuning().items():
                    patches.enter_context(patch(name, value))
                patches.enter_context(self._slowing_compactions())
                patches.enter_context(self._counting_closes())
                if self.plan.iceberg:
                    patches.enter_context(self._checking_replies())
                self.world.run(self._play)
        except Exception as error:
            struck = [f"  step {at}: {fault} at {self.world.steps[at]}" for at, fault in self.world.faults.items()]
            error.add_note("\n".join([repr(self.plan), *struck[-30:], *self.world.messages[-10:]]))
            raise
        return self

    def _tuning(self):
        """Sizes and times are made small enough for a short history to reach them."""
        tuning = {
            "rtd.engine.upkeep._EXPIRY_SNAPSHOTS": 4,
            "rtd.wal.log._SEGMENT_BYTES_MAX": self.random.choice([1000, 1_000_000]),
            "rtd.wal.log._SMALL_RECORDS_UNPADDED": self.random.choice([0, 1, 100]),
            "rtd.wal.log._PADDING": bytes(2000),
        }
        if self.plan.sweeps:
            tuning["rtd.lake.expiry.ORPHAN_AGE_S"] = LATE_S_MAX + 1
            tuning["rtd.engine.upkeep._FIRST_SWEEP_S"] = 2
            tuning["rtd.engine.upkeep._SWEEP_INTERVAL_S"] = 7
        if self.plan.closes:
            tuning["rtd.engine.running.CLOSE_AFTER_S"] = 1
            tuning["rtd.engine.upkeep._EXPIRY_INTERVAL_S"] = 1
            tuning["rtd.engine.committer._CALM_WAIT_S_MAX"] = 1
        if self.plan.routes_early:
            tuning["rtd.realtime.writer._ROUTED_BYTES_MIN"] = self.random.choice([1, 2000])
            tuning["rtd.realtime.writer._ROUTED_BYTES_PER_BUCKET"] = 0
            tuning["rtd.realtime.intake.JOIN_COUNT"] = 2
        if self.plan.iceberg:
            tuning["rtd.iceberg.folder._OLDER_KEPT"] = self.random.choice([1, 10])
            tuning["rtd.engine.publisher._AUDIT_S"] = self.random.choice([7, 60])
            tuning["rtd.engine.publisher._RECHECK_S"] = LATE_S_MAX + 1
        return tuning

    def _slowing_compactions(self):
        rewrite = Compaction.rewrite

        async def slowly(work):
            before = self.clients.auditor.latest
            await rewrite(work)
            if work.buckets and work.lets_commits_pass:
                await anyio.sleep(self.plan.compaction_s)
                self.figures["compactions that a commit passed"] += self.clients.auditor.latest > before

        return patch.object(Compaction, "rewrite", slowly)

    def _counting_closes(self):
        enter = RunningTable._enter

        def counting(running, lifecycle):
            self.figures["tables closed"] += isinstance(lifecycle, Closed)
            enter(running, lifecycle)

        return patch.object(RunningTable, "_enter", counting)

    def _checking_replies(self):
        perform = Table.perform

        async def checking(table, command, *arguments):
            was_foreign = isinstance(table.running.ownership, Foreign)
            snapshot_id = await perform(table, command, *arguments)
            is_heard = any(machine.process.serves(table) for machine in self.machines)
            if is_heard and table.name == "default.t" and not isinstance(command, Drain | GuardedWrite):
                try:
                    self.clients.iceberg.check_reply(table.running, snapshot_id, was_foreign=was_foreign)
                except AssertionError as error:  # The caller may be a job, which would only fail.
                    self.world.bugs.append(error)
            return snapshot_id

        return patch.object(Table, "perform", checking)

    @property
    def digest(self):
        """Covers every step, fault and answer, and the bytes left in the store."""
        answers = [life.acknowledged for life in self.clients.lifetimes]
        state = self.world.steps, self.world.faults, answers, self.world.store.files
        return hashlib.sha256(repr(state).encode()).hexdigest()

    async def _play(self):
        self.world.fault_at = self._fault_at
        self.world.spared = rf"^spark |default(\.db)?/{NEIGHBOUR}\b"
        iceberg = self.clients.iceberg
        async with task_group() as daemons:
            for machine in self.machines:
                machine.launch()
                daemons.start_soon(self._keep_running, machine)
            with anyio.move_on_after(_FAULTY_S_MAX + _RECOVERY_S_MAX + 2 * CATCH_UP_S_MAX * bool(iceberg)) as patience:
                healing = asyncio.get_running_loop().call_later(_FAULTY_S_MAX, self.world.heal)
                await self.clients.persist(self.clients.create)
                if len(self.machines) == 1:
                    daemons.start_soon(self.clients.follow, self.machines[0], self._may_have_lost_history)
                await self._work()
                healing.cancel()
                await anyio.sleep(self.random.choice([0, 0, 0, 12]))  # At times the last commit is left to the daemon.
                self.world.heal()
                self.faulty_steps = len(self.world.steps)
                if iceberg:
                    await iceberg.await_healing(self.machines)
                await self._finish()
                if iceberg:
                    await iceberg.await_agreement()
                    self.figures += iceberg.figures
            assert not patience.cancelled_caught, "no progress, long after the faults stopped"
            daemons.cancel_scope.cancel()
        for machine in self.machines:
            await machine.stop()
            assert machine.process.engine is None or machine.process.engine.budget.reserved == 0, "memory leaked"

    def _fault_at(self, number):
        name, device, verb, _ = self.world.steps[number].split(" ", 3)
        if fault := self._draw_fault(number, device, verb):
            self.service.note_fault(self.machines["ab".index(name)], device, fault)
        return fault

    def _draw_fault(self, number, device, verb):
        if self.plan.only_fault:
            return self.plan.only_fault[1] if number == self.plan.only_fault[0] else None
        # Without a rate it draws no number either, so a sweep's histories agree up to their fault.
        if not self.plan.fault_rate or device not in self.plan.fault_devices:
            return None
        # The disk has far fewer steps than the store, and reads are the least interesting of either.
        weight = 0.3 if verb in ("read", "list", "size") else 2 if device == "disk" or verb == "create" else 1
        if self.random.random() < weight * self.plan.fault_rate:
            return self.random.choice(self.plan.fault_kinds)
        return None

    async def _keep_running(self, machine):
        while True:
            with suppress(RtdError):
                engine = await machine.process.opened()
                engine.budget.buffers.limit = 30_000 if self.plan.is_cramped else engine.budget.buffers.limit
            await machine.process.ended()
            await anyio.sleep(self.random.uniform(0.01, 3))
            machine.launch()

    async def _work(self):
        async with task_group() as onlookers:
            onlookers.start_soon(self._read)
            onlookers.start_soon(self._probe)
            if self.plan.has_neighbour:
                onlookers.start_soon(self._use_neighbour)
            async with task_group() as workers:
                workers.start_soon(self._operate)
                for producer in range(self.plan.producers):
                    workers.start_soon(self._produce, producer)
            onlookers.cancel_scope.cancel()

    def _may_have_lost_history(self):
        """Committed segments are kept as a favour, which a short or faulty disk withdraws."""
        return self.plan.is_cramped or any(" disk " in self.world.steps[at] for at in self.world.faults)

    async def _produce(self, producer):
        for sequence in range(self.plan.requests):
            await anyio.sleep(self.random.choice([0, 0, 0.02, 1, 3]) * self.random.random())
            if self.plan.closes and sequence == 1:
                await anyio.sleep(self.random.uniform(15, 20))
            commits = self.random.random() < 0.2
            await self.clients.persist(
                partial(self.clients.write, request=Request(producer, sequence), commits=commits)
            )

    async def _read(self):
        for _ in range(3):
            # Half of the reads come right after a write, while its rows are on their way to the buckets.
            if self.random.random() < 0.5:
                await self.clients.next_write()
            else:
                await anyio.sleep(self.random.uniform(0, 4))
            machine = self.random.choice(self.machines)
            with self.clients.tolerating(is_read=True):
                if "append" not in self.plan.kind and self.random.random() < 0.4:
                    await self.clients.read(machine, by_key=True)
                else:
                    await self.clients.read(machine, self.random.choice([0, 0, 0.02, 10]))

    async def _probe(self):
        """Ask for service in the wake of a fault, from a daemon that owes it."""
        for request in _PROBES:
            machine = None
            while machine is None:
                await self.service.next_fault()
                await anyio.sleep(self.random.choice([0.1, 3, 8]) * self.random.random())
                machine = next(filter(self.service.is_on_duty, self.machines), None)
            with self.clients.tolerating(is_read=True):
                await self.clients.read_no_file(machine)
            with self.clients.tolerating():
                await self.clients.write(machine, request)

    async def _use_neighbour(self):
        machine = self.machines[0]
        await self.clients.persist(lambda _: self.clients.create(machine, NEIGHBOUR))
        for sequence in range(3):
            with self.clients.tolerating():
                await self._visit_neighbour(machine, Request(0, sequence))
            await self.service.next_fault()
            await anyio.sleep(self.random.uniform(0, 3))

    async def _visit_neighbour(self, machine, request):
        async def scan(table):
            async with table.scan() as plan:
                return [batch async for batch in plan]

        call = partial(self.clients.call, machine, name=NEIGHBOUR)
        began = anyio.current_time()
        with self.service.judging(machine, NEIGHBOUR, "write"):
            await call(lambda table: table.write(self.model.rows(request)))
        self._neighbour_requests.add(request)
        self.service.note_write(machine, NEIGHBOUR, began)
        if request.sequence == 1:
            with self.service.judging(machine, NEIGHBOUR, "commit"):
                await call(lambda table: table.commit())
        with self.service.judging(machine, NEIGHBOUR, "read"):
            found = self.model.verify(pairs(await call(scan)))
        assert found >= self._neighbour_requests, f"lost from the neighbour: {self._neighbour_requests - found}"

    async def _operate(self):
        chores = self.chores_class(self.world, self.model, self.machines, self.clients, self.service)
        for number, chore in enumerate(self.plan.chores):
            await anyio.sleep(self.random.uniform(0, 3))
            await chores.do(chore, number)

    async def _finish(self):
        clients = self.clients
        life = clients.life
        if self.plan.sweeps:
            self.world.store.write(_PLANTED_ORPHAN, b"")
        # A write whose caller has given up may still be held by a pause, and must not land after the last commit.
        is_any_abandoned = (+clients.in_doubt).keys() - life.acknowledged.keys() - life.committed
        await anyio.sleep(_PAUSE_S_MAX if is_any_abandoned else LATE_S_MAX)
        for machine in self.machines:
            await clients.persist(lambda _, machine=machine: self._settle(machine))
        for machine in self.machines:
            life.columns[machine] = set().union(*life.columns.values())
        found = await clients.persist(clients.read)
        assert found == life.visible_outside == life.committed, "a commit left out rows that a scan has"
        if len(self.machines) == 1:
            await self._await_follower()
        if self.plan.sweeps:
            await self._await_sweep()
        assert await clients.persist(lambda machine: clients.call(machine, lambda table: table.check())) == []

        aside = [log for machine in self.machines for log in machine.logs(set_aside=True)]
        is_explained = life.is_taken_over or len(clients.lifetimes) > 1
        assert is_explained or not aside, f"set aside without a takeover or a drop: {aside}"
        for machine in self.machines:  # On a full disk a former owner's log stays where it is, and an error names it.
            logs = machine.logs(set_aside=False)
            aside += [log for log in logs if any(f"log in {log.path} aside" in said for said in self.world.messages)]
        for log in aside if life.is_taken_over else ():
            found |= self._requests_in_log(log)
        lost = life.acknowledged.keys() - found - life.erased.keys()
        assert not lost, f"lost: {sorted(lost)}"
        for request, result in life.acknowledged.items():
            keys = self.model.rows(request)["k"].to_pylist()
            for offset, key in enumerate(keys, result.offset - len(keys)):
                assert life.followed.get(offset, key) == key, f"the feed has another row at offset {offset}"

    def _requests_in_log(self, log):
        return self.model.requests_in(pairs(log.changes()))

    async def _await_follower(self):
        """It has either had every change, or been told of a gap and begun again."""
        end = await self.clients.persist(lambda machine: self.clients.call(machine, _watermark))
        with anyio.move_on_after(_FOLLOWER_S_MAX):
            await until(lambda: self.clients.followed_to == end, step_s=0.5)
        assert self.clients.followed_to == end, f"the follower hangs at {self.clients.followed_to}, short of {end}"

    async def _settle(self, machine):
        """Commit, and make sure that storage was asked: an old owner that is cut off does not know that it is one."""
        await until(lambda: not (machine.is_cut_off or machine.drive.is_full), step_s=1)
        await self.clients.call(machine, lambda table: table.commit())

    async def _await_sweep(self):
        """Only an owner sweeps, and only while the table is open. A compaction makes sure of both."""
        for _ in range(10):
            await self.clients.persist(lambda machine: self.clients.call(machine, lambda table: table.compact()))
            await anyio.sleep(8)
            if not self.clients.auditor.orphans():
                return
        raise AssertionError(f"orphans are left: {self.clients.auditor.orphans()}")
