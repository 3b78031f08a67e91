"""One history: producers, a reader, a follower and an operator at work on daemons that keep failing.

1. Everyone works, and retries whatever fails. Each answer and each snapshot is checked against the model.
2. The faults stop. Every producer must then finish, within a bound.
3. The table must hold every request once. Only a takeover excuses one, which must then be in a log that was set aside.
"""

import asyncio
import hashlib
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from unittest.mock import patch

import anyio

from rtd.errors import ConflictError, RtdError
from rtd.format.definition import TableDefinition
from rtd.lake.compaction import Compaction
from rtd.lake.storage import MissingFileError
from rtd.tasks import task_group
from tests.simulation.audit import Auditor
from tests.simulation.faults import Fault
from tests.simulation.model import KINDS, Model, Request, pairs
from tests.simulation.scenes import until
from tests.simulation.store import LATE_S_MAX
from tests.simulation.world import World

_FAULTY_S_MAX = 90
_RECOVERY_S_MAX = 300
_UPKEEP = {
    "num-sorted-run.compaction-trigger": "3",
    "manifest.merge-min-count": "4",
    "snapshot.num-retained.min": "1",
    "snapshot.time-retained": f"{LATE_S_MAX + 1} s",
}
_CHORES = ("commit", "compact", "alter", "stop", "kill", "power", "rest")


@dataclass(frozen=True)
class Plan:
    seed: int
    kind: str
    partitioned: bool = False
    machines: int = 1
    producers: int = 2
    requests: int = 2
    chores: tuple[str, ...] = ()
    fault_rate: float = 0
    fault_kinds: tuple[Fault, ...] = tuple(Fault)
    is_cramped: bool = False
    """Whether the log and the memory hold only a few requests."""
    compaction_s: float = 0
    """How long each compaction is held up, so that commits pass it."""
    levels: int = 14
    only_fault: tuple[int, Fault] | None = None

    @classmethod
    def of(cls, seed):
        random = Random(f"plan {seed}")
        machines = random.choice([1, 1, 2])
        chores = _CHORES + (("takeover", "takeover", "takeover", "cut off") if machines == 2 else ())
        return cls(
            seed,
            random.choice(list(KINDS)),
            partitioned=random.random() < 0.2,
            machines=machines,
            producers=random.randint(1, 3),
            requests=random.randint(2, 5),
            chores=tuple(random.choices(chores, k=random.randint(1, 4))),
            fault_rate=random.choice([0.003, 0.01, 0.02, 0.05]),
            fault_kinds=tuple(random.sample(list(Fault), random.randint(1, len(Fault)))),
            is_cramped=random.random() < 0.15,
            compaction_s=random.choice([0, 2, 6]),
            levels=random.choice([4, 14]),
        )


class History:
    def __init__(self, plan):
        self.plan, self.world, self.model = plan, World(plan.seed), Model(plan.kind, plan.partitioned)
        self.random = self.world.random
        settings = {"commit_interval_s": self.random.choice([1, 3, 10]), "write_wait_s": 3, "stop_timeout_s": 8}
        settings |= {"log_bytes_max": 2000} if plan.is_cramped else {}
        self.machines = [self.world.machine(name, **settings) for name in "ab"[: plan.machines]]
        self.auditor = Auditor(self.world, self._check_snapshot)
        self.acknowledged = {}
        """Each request's result."""
        self.committed = set()
        """The requests in the latest snapshot."""
        self.taken_over = False
        self.faulty_steps = self.compactions_passed = 0
        self._readable = {machine: set() for machine in self.machines}
        self._visible_outside = set()
        self._followed = {}

    def play(self):
        """Raises `AssertionError` if a promise is broken."""
        try:
            with (
                patch("rtd.engine.upkeep._EXPIRY_SNAPSHOTS", 4),
                self._slow_compactions(),
                patch("rtd.wal.log._SEGMENT_BYTES_MAX", self.random.choice([1000, 1_000_000])),
            ):
                self.world.run(self._play)
        except Exception as error:
            struck = [f"  step {at}: {fault} at {self.world.steps[at]}" for at, fault in self.world.faults.items()]
            error.add_note("\n".join([repr(self.plan), *struck[-30:], *self.world.messages[-10:]]))
            raise
        return self

    def _slow_compactions(self):
        rewrite = Compaction.rewrite

        async def slowly(work):
            before = self.auditor.latest
            await rewrite(work)
            if work.buckets and work.lets_commits_pass:
                await anyio.sleep(self.plan.compaction_s)
                self.compactions_passed += self.auditor.latest > before

        return patch.object(Compaction, "rewrite", slowly)

    @property
    def digest(self):
        """Covers every step, fault and answer, and the bytes left in the store."""
        state = self.world.steps, self.world.faults, self.acknowledged, self.world.store.files
        return hashlib.sha256(repr(state).encode()).hexdigest()

    async def _play(self):
        self.world.fault_at = self._fault_at
        async with task_group() as daemons:
            for machine in self.machines:
                machine.launch()
                daemons.start_soon(self._keep_running, machine)
            with anyio.move_on_after(_FAULTY_S_MAX + _RECOVERY_S_MAX) as patience:
                healing = asyncio.get_running_loop().call_later(_FAULTY_S_MAX, self.world.heal)
                await self._work()
                healing.cancel()
                await anyio.sleep(self.random.choice([0, 0, 0, 12]))  # At times the last commit is left to the daemon.
                self.world.heal()
                self.faulty_steps = len(self.world.steps)
                await self._finish()
            assert not patience.cancelled_caught, "no progress, long after the faults stopped"
            daemons.cancel_scope.cancel()
        for machine in self.machines:
            await machine.stop()
            assert machine.process.engine is None or machine.process.engine.budget.reserved == 0, "memory leaked"

    def _fault_at(self, number):
        if self.plan.only_fault:
            return self.plan.only_fault[1] if number == self.plan.only_fault[0] else None
        if not self.plan.fault_rate:  # It draws no number either, so a sweep's histories agree up to their fault.
            return None
        # The disk has far fewer steps than the store, and reads are the least interesting of either.
        _, device, verb, _ = self.world.steps[number].split(" ", 3)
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
        definition = TableDefinition.from_json(self.model.definition(_UPKEEP | {"num-levels": str(self.plan.levels)}))
        await self._persist(lambda machine: machine.process.call(lambda engine: engine.create_table("t", definition)))
        async with task_group() as onlookers:
            onlookers.start_soon(self._read)
            if len(self.machines) == 1:
                onlookers.start_soon(self._follow)
            async with task_group() as workers:
                workers.start_soon(self._operate)
                for producer in range(self.plan.producers):
                    workers.start_soon(self._produce, producer)
            onlookers.cancel_scope.cancel()

    async def _call(self, machine, work):
        async def on_table(engine):
            return await work(await engine.table("t"))

        return await machine.process.call(on_table)

    async def _persist(self, attempt):
        """As a client does: give up on a slow call, and send it again to any daemon."""
        delay_s = 0.1
        while True:
            try:
                with anyio.move_on_after(self.random.choice([0.005, 10, 10, 10, 10, 10])):
                    return await attempt(self.random.choice(self.machines))
            except RtdError as error:
                self._check_excusable(error)
            await anyio.sleep(delay_s)
            delay_s = min(2 * delay_s, 3)

    def _check_excusable(self, error):
        assert "damaged" not in str(error), f"lost to damage: {error}"
        assert error.status in ((409, 429, 503) if len(self.machines) > 1 else (429, 503)), repr(error)

    async def _produce(self, producer):
        for sequence in range(self.plan.requests):
            await anyio.sleep(self.random.choice([0, 0, 0.02, 1, 3]) * self.random.random())
            request, commits = Request(producer, sequence), self.random.random() < 0.2
            await self._persist(lambda machine, request=request, commits=commits: self._send(machine, request, commits))

    async def _send(self, machine, request, commits):
        async def write(table):
            result = await table.write(
                self.model.rows(request), producer=f"p{request.producer}", sequence=request.sequence
            )
            if commits:
                await table.commit_write(result)
            return result

        self.acknowledged[request] = await self._call(machine, write)
        self._readable[machine].add(request)
        assert not commits or request in self._visible_outside, f"{request} was called committed, and is not"

    def _check_snapshot(self, snapshot, files):
        requests = self.model.requests_in([row for _, rows in files for row in rows])
        assert requests >= self.committed, f"snapshot {snapshot.id} has lost {self.committed - requests}"
        self.committed = self._visible_outside = requests
        if self.plan.kind == "deletion-vectors":
            self._visible_outside = self.model.requests_in([row for level, rows in files if level for row in rows])

    async def _scan(self, machine, slowness_s=0):
        async def scan(table):
            batches = []
            async with table.scan(columns=["k", "v"]) as plan:
                await anyio.sleep(slowness_s)
                batches += [batch async for batch in plan]
            return batches

        required = set(self._readable[machine])
        requests = self.model.verify(pairs(await self._call(machine, scan)))
        assert self.taken_over or requests >= required, f"lost from a scan: {sorted(required - requests)}"
        self._readable[machine] |= requests
        return requests

    async def _read(self):
        for _ in range(3):
            await anyio.sleep(self.random.uniform(0, 4))
            try:
                await self._scan(self.random.choice(self.machines), self.random.choice([0, 0, 0.02, 10]))
            except RtdError as error:
                # A pin holds back only its own daemon's expiry, so the other's can make a scan fail.
                if len(self.machines) == 1 or not isinstance(error, MissingFileError):
                    self._check_excusable(error)

    async def _follow(self):
        async def follow(table):
            async with table.changes(len(self._followed)) as feed:
                async for batch in feed:
                    for offset, key in zip(batch["_offset"].to_pylist(), batch["k"].to_pylist(), strict=True):
                        assert offset == len(self._followed), "the feed skipped or repeated a change"
                        self._followed[offset] = key

        while True:
            try:
                await self._call(self.machines[0], follow)
            except ConflictError as error:
                if "columns have changed" in str(error):
                    continue
                # Committed segments are kept as a favour, which a short or faulty disk withdraws.
                assert self.plan.is_cramped or any(" disk " in self.world.steps[at] for at in self.world.faults)
                return
            except RtdError:
                await anyio.sleep(1)

    async def _operate(self):
        for number, chore in enumerate(self.plan.chores):
            await anyio.sleep(self.random.uniform(0, 3))
            try:
                with anyio.move_on_after(20):
                    await self._do(chore, self.random.choice(self.machines), number)
            except RtdError as error:
                self._check_excusable(error)

    async def _do(self, chore, machine, number):
        match chore:
            case "commit" | "compact":
                await self._call(machine, lambda table: getattr(table, chore)())
            case "alter":
                await self._call(machine, lambda table: table.alter([{"add": {"name": f"c{number}", "type": "INT"}}]))
            case "takeover":
                self.taken_over = True
                await self._call(machine, lambda table: table.takeover())
            case "stop":
                await machine.stop()
            case "kill" | "power":
                machine.crash(power=chore == "power")
            case "cut off":
                machine.begin_outage("store")
            case "rest":  # Long enough for snapshots to expire.
                await anyio.sleep(LATE_S_MAX + 2)

    async def _finish(self):
        await anyio.sleep(LATE_S_MAX)
        for machine in self.machines:
            await self._persist(lambda _, machine=machine: self._settle(machine))
        found = await self._persist(self._scan)
        assert found == self._visible_outside == self.committed, "a commit left out rows that a scan has"
        assert await self._persist(lambda machine: self._call(machine, lambda table: table.check())) == []

        aside = [log for machine in self.machines for log in machine.logs(set_aside=True)]
        assert self.taken_over or not aside, f"set aside without a takeover: {aside}"
        for log in aside:
            found |= self.model.requests_in(pairs(log.changes()))
        assert found >= self.acknowledged.keys(), f"lost: {sorted(self.acknowledged.keys() - found)}"
        for request, result in self.acknowledged.items():
            keys = self.model.rows(request)["k"].to_pylist()
            for offset, key in enumerate(keys, result.offset - len(keys)):
                assert self._followed.get(offset, key) == key, f"the feed has another row at offset {offset}"

    async def _settle(self, machine):
        """Commit, and make sure that storage was asked: an old owner that is cut off does not know that it is one."""
        await until(lambda: not (machine.is_cut_off or machine.drive.is_full), step_s=1)
        await self._call(machine, lambda table: table.commit())
