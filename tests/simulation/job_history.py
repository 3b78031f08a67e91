"""A history in which jobs delete, replace, restore and lay out the table's rows anew, while all else goes on."""

from contextlib import ExitStack, asynccontextmanager
from dataclasses import dataclass, field
from unittest.mock import patch

import anyio

from rtd.engine.commands import GuardedWrite, Mailbox, Sequences, Write
from rtd.engine.dispatcher import Dispatcher
from rtd.engine.gathering import Gathering
from rtd.engine.hold import WriteHold
from rtd.engine.jobs import JobList
from rtd.lake.storage import Storage
from rtd.staging.area import StagingArea
from rtd.tasks import task_group
from tests.simulation.effects import Edit
from tests.simulation.history import History
from tests.simulation.job_clients import JobClients
from tests.simulation.job_steps import JobChores, JobSteps, asked_for, requests_around
from tests.simulation.model import Model, Request, pairs
from tests.simulation.scenes import FOLDER, until


def history_of(plan):
    return JobHistory(plan) if plan.jobs else History(plan)


class _JobModel(Model):
    def producer(self, request):
        return f"p{request.producer}.{request.sequence}"


@dataclass
class _Staging:
    """The files of one staging area, and the I/O steps from its start to its end."""

    first_step: int
    last_step: int | None = None
    paths: set = field(default_factory=set)


class JobHistory(History):
    model_class = _JobModel
    clients_class = JobClients
    chores_class = JobChores

    def __init__(self, plan):
        super().__init__(plan)
        self.steps = JobSteps(plan, self.world, self.machines, self.clients)
        for number in range(len(plan.jobs)):
            self.clients.all_requests += [*requests_around(number), Request(200 + number, 0)]
        self._stagings = {}

    def play(self):
        with ExitStack() as patches:
            patches.enter_context(self._naming_jobs())
            patches.enter_context(self._excusing_pauses("_replace"))
            patches.enter_context(self._excusing_pauses("_alter"))
            for watching in (*self._watching_stagings(), *self._watching_edits()):
                patches.enter_context(watching)
            super().play()
        self.figures += self.steps.figures
        return self

    def _tuning(self):
        tuning = super()._tuning()
        if self.plan.catches_up:
            tuning["rtd.engine.swapping._SHORT_ROUND_S"] = 0
        if self.plan.deletes_by_swap:
            tuning["rtd.staging.deleting._NULL_BYTES_MAX"] = 2**40
        return tuning

    def _naming_jobs(self):
        start = JobList.start

        def naming(jobs, *arguments):
            job = start(jobs, *arguments)
            if change := asked_for.get():
                self.clients.life.by_producer[job.id] = change
            return job

        return patch.object(JobList, "start", naming)

    def _excusing_pauses(self, command):
        """Only a swap or an alter may keep writes waiting. They are judged during all the rest of a job."""
        carry_out = getattr(Dispatcher, command)

        async def excusing(*arguments):
            self.service.note_outside_change()
            try:
                return await carry_out(*arguments)
            finally:
                for machine in self.machines:
                    self.service.excuse(machine)

        return patch.object(Dispatcher, command, excusing)

    def _watching_edits(self):
        """An edit's write is given a producer, by which the model finds it. A hold may keep other writes waiting."""
        post = Mailbox.post
        piece = Gathering._piece
        holding = WriteHold.holding

        def naming(mailbox, command):
            if isinstance(change := asked_for.get(), Edit) and isinstance(command, Write | GuardedWrite):
                by_producer = self.clients.life.by_producer
                producer = f"edit {len(by_producer)}"
                by_producer[producer] = change
                getattr(command, "write", command).sequences = Sequences.of_job(producer)
            post(mailbox, command)

        @asynccontextmanager
        async def excusing(hold):
            self.service.note_outside_change()
            try:
                async with holding(hold):
                    yield
            finally:
                for machine in self.machines:
                    self.service.excuse(machine)

        yield patch.object(Mailbox, "post", naming)
        yield patch.object(Gathering, "_piece", lambda self, size: piece(self, 0 if asked_for.get().is_large else size))
        yield patch.object(WriteHold, "holding", excusing)

    def _watching_stagings(self):
        write = Storage.write
        begin = StagingArea.__init__
        close = StagingArea.close

        def beginning(area, *arguments):
            begin(area, *arguments)
            self._stagings[area._storage] = _Staging(len(self.world.steps))

        async def writing(storage, path, data):
            await write(storage, path, data)
            # A write that is cut short may arrive after its delete. Its file is left to the sweep for orphans.
            for recording, staging in self._stagings.items():
                if storage._written is recording._written:
                    staging.paths.add(f"{FOLDER}/{path}")

        async def closing(area):
            await close(area)
            self._stagings[area._storage].last_step = len(self.world.steps)

        yield patch.object(StagingArea, "__init__", beginning)
        yield patch.object(Storage, "write", writing)
        yield patch.object(StagingArea, "close", closing)

    async def _operate(self):
        async with task_group() as operators:
            operators.start_soon(super()._operate)
            for number, job in enumerate(self.plan.jobs):
                await anyio.sleep(self.random.choice([0.1, 3]) * self.random.random())
                operators.start_soon(self.steps.do, job, number)

    async def _finish(self):
        """Jobs go on when their callers have left, so these must end first."""
        for machine in self.machines:
            await self.clients.persist(lambda _, machine=machine: self._await_jobs(machine))
        await super()._finish()
        life = self.clients.life
        life.check_offsets()
        self._check_stagings()
        for machine in self.machines:
            await self.clients.persist(lambda _, machine=machine: self.clients.call(machine, self._check_at_rest))

    async def _await_jobs(self, machine):
        await self.clients.call(machine, lambda table: until(lambda: not table.running.jobs.active, step_s=0.5))

    async def _check_at_rest(self, table):
        await table.running.serving()
        versions = table.running.versions
        await until(lambda: not versions.stagings and not versions.oldest_pin, step_s=0.5)
        assert table.schema.raw_options.keys() >= self.clients.life.options, "an option has been lost"
        assert versions.version.bucket_counts <= {table.schema.options.buckets}, "the files have other buckets"

    def _check_stagings(self):
        """A job that has met no fault and no rival leaves no file but those that it has published."""
        has_rivals = len(self.machines) > 1 or "foreign commit" in self.plan.chores
        for staging in self._stagings.values():
            steps = range(staging.first_step, staging.last_step or 0)
            is_clean = steps and not has_rivals and not any(at in steps for at in self.world.faults)
            if is_clean and not {"stop", "kill", "power", "read-only restart", "cut off"} & set(self.plan.chores):
                left = staging.paths & self.world.store.files.keys()
                left = {path for path in left if not self.clients.auditor.was_named(path)}
                assert not left, f"staged files are left: {sorted(left)}"
                self.figures["stagings audited"] += 1

    def _requests_in_log(self, log):
        keys = {key for key, value in pairs(log.changes()) if value is not None}
        return {request for request in self.clients.all_requests if self.model.changes(request)[0][0] in keys}
