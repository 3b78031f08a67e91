"""The jobs that an operator asks for while the table is in use. A plan names each by its method."""

import re
from collections import Counter
from contextlib import asynccontextmanager, contextmanager, suppress
from contextvars import ContextVar
from functools import partial

import anyio
import pyarrow as pa

from rtd.engine.edits import Revision
from rtd.errors import ConflictError, NotFoundError, RtdError, UnavailableError
from rtd.format.buckets import partition_values
from rtd.lake import compaction
from rtd.lake.storage import MissingFileError
from rtd.lake.time_travel import format_time
from rtd.lake.version_set import StaleError
from rtd.tasks import task_group
from tests.simulation.chores import Chores
from tests.simulation.clock import now_ms
from tests.simulation.effects import (
    EVERY_ROW,
    FIRST_FOREIGN_KEY,
    ODD_PARTITION,
    ROW_CONDITIONS,
    Change,
    Delete,
    Edit,
    Insert,
    Replace,
    Restore,
    Revise,
    as_batch,
)
from tests.simulation.model import OWN_ROWS, Request, pairs
from tests.simulation.scenes import foreign_table, staged_rows
from tests.support.edits import as_stream

asked_for = ContextVar("asked_for", default=None)
"""The change that the current task is asking for without a producer. The job's id then stands in for one."""

_FIRST_NEW_KEY = 900_000_000
_ATTEMPTS_MAX = 3
_OPTIONS = [("file.compression", "snappy"), ("target-file-size", "64 mb"), ("snapshot.num-retained.max", "1000")]


def requests_around(number):
    """The writes that come before, during and after the job at this place in the plan."""
    return [Request(100 + number, sequence) for sequence in range(5)]


class JobChores(Chores):
    """The chores that must say what they do to the rows."""

    async def truncate(self, machine, _):
        life = self._clients.life
        before = set(life.committed)
        life.truncates_in_doubt += 1
        await self._clients.call(machine, lambda table: table.truncate())
        life.truncates_in_doubt -= 1
        since = [moment for moment in life.moments.values() if moment.places.keys() >= before]
        assert any(not moment.rows for moment in since), "a truncate has left rows"

    async def foreign_commit(self, _, number):
        life = self._clients.life
        keys = range(FIRST_FOREIGN_KEY + 10 * number, FIRST_FOREIGN_KEY + 10 * number + 3)
        life.foreign = change = Insert(f"foreign commit {number}", [(key, 1) for key in keys])
        while change not in life.visible_outside:
            with suppress(StaleError, MissingFileError):  # The owner has committed or expired in between.
                table = await foreign_table(self._world)
                if change not in life.committed:
                    await table.commit(table.version, await staged_rows(table, as_batch(change.rows)))
                await compaction.lift(table)


class JobSteps:
    """Several steps run at once, each in a task of its own. Each gets its place in the plan, and checks its answers."""

    def __init__(self, plan, world, machines, clients):
        self.figures = Counter()
        self.windows = {}
        """The numbers of the I/O steps that were taken during each job, by its place in the plan."""
        self._plan = plan
        self._world = world
        self._random = world.random
        self._machines = machines
        self._clients = clients
        self._tags = {}
        """The snapshot of each tag that was acknowledged, and that nobody has asked to delete."""

    async def do(self, job, number):
        """The job, with a committed write and an uncommitted one before it, two during it, and one after it."""
        clients = self._clients
        committed, uncommitted, *during, after = requests_around(number)

        async def write(request, delay_s=0, *, commits=False):
            await anyio.sleep(delay_s)
            await clients.persist(partial(clients.write, request=request, commits=commits))

        async def meddle():
            for request in during:
                await write(request, self._random.uniform(0, 0.1))
                with clients.tolerating(is_read=True):
                    await clients.read(self._any_machine(), self._random.choice([0, 0.1]))

        await write(committed, commits=True)
        await write(uncommitted)
        first_step = len(self._world.steps)
        async with task_group() as tasks:
            tasks.start_soon(meddle)
            await getattr(self, job.replace(" ", "_"))(number)
            self.windows[number] = range(first_step, len(self._world.steps))
        await write(after)

    # Deletes and expiry.

    async def delete(self, number):
        where = self._random.choice(ROW_CONDITIONS)
        await self._retry(Delete(f"delete {number}", where), lambda jobs, **ids: jobs.delete_where(where.sql, **ids))

    async def delete_partitions(self, number):
        where = ODD_PARTITION if self._plan.partitioned else EVERY_ROW._replace(sql="true")
        change = Delete(f"delete {number}", where)
        await self._retry(change, lambda jobs, **ids: jobs.delete_where(where.sql, **ids), is_counted=False)

    async def cancelled_delete(self, number):
        where = self._random.choice(ROW_CONDITIONS)

        async def start_and_cancel(table):
            job = await table.jobs.delete_where(where.sql, wait=False)
            await anyio.sleep(self._random.uniform(0, 0.2))
            return await table.jobs.cancel(job["id"])

        with self._clients.tolerating():
            await self._ask(Delete(f"cancelled delete {number}", where), start_and_cancel, self._any_machine())

    async def expire_rows(self, number):
        where = self._random.choice(ROW_CONDITIONS)
        await self._repeat(partial(Delete, f"expiry {number}", where), lambda table: table.jobs.expire_rows(where.sql))

    async def expire_partitions(self, number):
        def choose(version, schema):
            partitions = {bucket.partition for bucket in version.buckets}
            return {partition for partition in partitions if partition_values(schema, partition).get("p", 1) == 1}

        change = partial(Delete, f"expiry {number}", ODD_PARTITION if self._plan.partitioned else EVERY_ROW)
        await self._repeat(change, lambda table: table.jobs.expire_partitions(choose), is_counted=False)

    # Replaces.

    def _replacement(self, name, number):
        """Its rows have new keys, keys that producers share, and keys of their own."""
        wholesale = [EVERY_ROW, ODD_PARTITION] if self._plan.partitioned else [EVERY_ROW]
        where = self._random.choice(self._random.choice([wholesale, ROW_CONDITIONS]))
        keys = [0, 1, 100 + number, *range(_FIRST_NEW_KEY + 10 * number, _FIRST_NEW_KEY + 10 * number + 4)]
        keys += [OWN_ROWS * request.number for request in requests_around(number)]
        rows = [(key, self._random.choice([500, 5_000_000]) + number) for key in keys]
        return Replace(f"{name} {number}", where, [row for row in rows if where.holds(*row)])

    async def replace(self, number):
        change = self._replacement("replace", number)
        await self._retry(change, lambda jobs, **ids: jobs.replace(as_batch(change.rows), change.where.sql, **ids))

    async def staged_replace(self, number):
        for _ in range(_ATTEMPTS_MAX):
            if await self._stage(self._replacement("staged replace", number), self._finish):
                return

    async def abandoned_replace(self, number):
        await self._stage(self._replacement("abandoned replace", number), self._abandon, abandon_after_s=2)

    async def cancelled_replace(self, number):
        await self._stage(self._replacement("cancelled replace", number), self._cancel)

    async def _stage(self, change, end, abandon_after_s=20):
        """Stage the rows in two parts, and then call `end`. Returns whether the job lasted until then."""
        life = self._clients.life
        earlier = {machine: set(life.present[machine]) for machine in self._machines}

        async def begin(machine):
            with self._asking_for(change):
                begin = lambda table: table.jobs.begin_replace(change.where.sql, abandon_after_s)  # noqa: E731
                return machine, (await self._clients.call(machine, begin))["id"]

        machine, job_id = await self._clients.persist(begin)

        async def call(method, *arguments, **keywords):
            """`None` means that the job has ended without its swap, or has been lost in a restart."""

            async def attempt(_):
                with self._refusals(r"has no job|has ended, and|not a replace that|abandoned|cancelled|buckets has"):
                    work = lambda table: getattr(table.jobs, method)(job_id, *arguments, **keywords)  # noqa: E731
                    return await self._clients.call(machine, work)

            for _ in range(_ATTEMPTS_MAX):
                with self._clients.tolerating(), anyio.move_on_after(self._random.choice([0.02, 30, 30, 30])):
                    return await attempt(machine)
                await anyio.sleep(self._random.uniform(0, 2))
            raise _GivenUpError

        with suppress(_GivenUpError):
            for sequence, part in enumerate((change.rows[::2], change.rows[1::2])):
                if not await call("stage", as_batch(part), producer="loader", sequence=sequence):
                    return False
                await anyio.sleep(self._random.choice([0, 0, 0, 5]) * self._random.random())
            if answer := await end(change, call):
                self._take_answer(change, answer, machine, earlier[machine])
            return bool(answer)
        return True

    async def _finish(self, change, call):
        self._clients.in_doubt[change] += 1
        try:
            answer = await call("finish_replace", len(change.rows))
        except _GivenUpError:
            return await call("cancel")
        if answer is None:
            self._rule_out(change)
        return answer

    async def _abandon(self, _, call):
        await anyio.sleep(2 + 31)
        answer = await call("get")
        assert not answer or answer["state"] in ("cancelled", "failed"), f"an abandoned replace is {answer['state']}"
        return answer

    async def _cancel(self, change, call):
        self._clients.in_doubt[change] += 1
        await call("finish_replace", wait=False)
        await anyio.sleep(self._random.choice([0.2, 0.2, 3]) * self._random.random())
        return await call("cancel")

    # Edits.

    def _edited_keys(self, number):
        """Keys that producers share, one that the writes around this step share, and keys of the edits' own."""
        return [self._random.choice([0, _FIRST_NEW_KEY - 1]), 1, 100 + number, _FIRST_NEW_KEY - 2, _FIRST_NEW_KEY - 3]

    async def insert(self, number, *, is_large=False):
        rows = [(key, 500 + at) for at, key in enumerate([*self._edited_keys(number), 1])]
        change = partial(Edit, f"insert {number}", is_large, rows)
        await self._edit(change, lambda edits, _: edits.insert(as_stream([as_batch(rows[:3]), as_batch(rows[3:])])))

    async def large_insert(self, number):
        await self.insert(number, is_large=True)

    async def revise(self, number, *, is_large=False):
        change = partial(Revise, f"revision {number}", is_large, [], self._edited_keys(number))
        await self._edit(change, lambda edits, change: edits.revise(partial(self._revision, change)))
        with self._clients.tolerating():
            await self._clients.call(self._any_machine(), lambda table: table.commit())

    async def large_revise(self, number):
        await self.revise(number, is_large=True)

    @asynccontextmanager
    async def _revision(self, change, view):
        self.figures["attempts at revisions"] += 1
        where = f"k IN ({', '.join(map(str, change.keys))})"
        async with view.scan(where) as plan:
            old = change.seen = pairs([batch async for batch in plan])
        await anyio.sleep(self._random.choice([0, 0.1, 0.1, 2]) * self._random.random())
        new = change.revised(old)
        if view.schema.primary_keys:
            change.rows = new
            rows = as_batch([(key, dict(old)[key] if value is None else value) for key, value in new])
            rows = rows.append_column("_kind", pa.array(["-D" if value is None else "+I" for _, value in new]))
            yield Revision(as_stream([rows[:2], rows[2:]]))
        else:
            change.rows = [row for row in new if row[1] is not None]
            yield Revision(as_stream([as_batch(change.rows)]), where)

    async def _edit(self, make_change, work):
        """Edit until that is answered. No edit has a producer, so each attempt is a change of its own."""
        clients = self._clients

        async def attempt(machine):
            change = make_change()
            clients.in_doubt[change] += 1
            with self._refusals("was overtaken|buckets has changed"):
                try:
                    with self._asking_for(change):
                        await clients.call(machine, lambda table: work(table.edits, change))
                except RtdError as error:
                    if error.status < 500:
                        self._rule_out(change)
                    raise
                assert change in clients.life.by_producer.values(), f"{change} is done, and was never sent"
                clients.life.present[machine].add(change)
                self.figures["edits"] += 1

        await clients.persist(attempt)

    # Tags, time travel and undo.

    async def tag(self, number):
        """Make a tag, and read it once its snapshot may have expired. At times delete it during that read."""
        clients = self._clients
        name = f"tag{number}"
        earlier = {machine: set(clients.life.present[machine]) for machine in self._machines}

        async def create(machine):
            with self._refusals("while it was being tagged|has no snapshot" if len(self._machines) > 1 else None):
                return machine, await clients.call(machine, lambda table: table.tags.create(name))

        if not (created := await clients.persist(create)):
            return
        machine, tag = created
        snapshot_id = self._tags[name] = tag["snapshot_id"]
        left_out = earlier[machine] - clients.life.moments[snapshot_id].places.keys()
        assert clients.life.is_taken_over or not left_out, f"a tag has left out {left_out}"
        self.figures["tags"] += 1
        await anyio.sleep(self._random.choice([0, 7]))
        with clients.tolerating(is_read=True):
            assert await clients.read_past(self._any_machine(), name, snapshot_id), "a tag was lost"

        async def untag(machine):
            await clients.call(machine, lambda table: table.tags.delete(name))

        if self._random.random() < 0.5:
            del self._tags[name]
            async with task_group() as tasks:
                tasks.start_soon(self._read_past, name, snapshot_id, self._random.choice([0, 6]))
                await anyio.sleep(self._random.uniform(0, 0.05))
                await clients.persist(untag)

    def _earlier(self):
        """An `as_of`, and the snapshot that it names."""
        times_ms = self._clients.life.times_ms
        if self._tags and self._random.random() < 0.7:
            return self._random.choice(sorted(self._tags.items()))
        snapshot_id = self._random.choice(list(times_ms)[-6:])
        # A snapshot that is still on its way may have an earlier time than now, but none earlier than the latest has.
        if times_ms[snapshot_id] < min(now_ms(), times_ms.get(snapshot_id + 1, 0)) and self._random.random() < 0.3:
            return format_time(times_ms[snapshot_id]), snapshot_id
        return snapshot_id, snapshot_id

    async def as_of(self, _):
        for _ in range(2):
            await self._read_past(*self._earlier(), self._random.choice([0, 6]))

    async def _read_past(self, as_of, snapshot_id, slowness_s):
        with self._clients.tolerating(is_read=True):
            is_found = await self._clients.read_past(self._any_machine(), as_of, snapshot_id, slowness_s)
            self.figures["reads of the past"] += is_found

    async def restore(self, number):
        as_of, snapshot_id = self._earlier()
        change = Restore(f"restore {number}", self._clients.life.moments[snapshot_id].rows)
        gone = "has no snapshot|has no tag|has just been deleted"
        await self._retry(change, lambda jobs, **ids: jobs.restore(as_of, **ids), is_counted=False, refusals=gone)

    async def purge(self, _):
        clients = self._clients
        life = clients.life
        first = max(life.moments)
        gone = {row for moment in life.moments.values() for row in moment.rows if row[1] == row[0] // OWN_ROWS}

        async def purge(machine):
            with self._refusals("cannot purge|is being staged"):
                return await clients.call(machine, lambda table: table.jobs.purge())

        life.is_purged = True
        if await clients.persist(purge):
            self.figures["purges"] += 1
            gone -= {row for number, moment in life.moments.items() if number >= first for row in moment.rows}
            left = gone & clients.auditor.rows_in_any_file()
            assert not left, f"a purge has left {sorted(left)}"

    # Options and columns.

    async def rebucket(self, number):
        if self._plan.kind == "append":
            return await self.set_option(number)
        buckets = str(self._random.choice([1, 3, 4]))
        changes = [{"set": {"option": "bucket", "value": buckets}}]
        change = partial(Change, f"rebucket {number}")
        return await self._repeat(change, lambda table: table.alter(changes), refusals="have just changed")

    async def set_option(self, number):
        key, value = _OPTIONS[number % len(_OPTIONS)]
        changes = [
            {"set": {"option": "num-sorted-run.compaction-trigger", "value": self._random.choice("24")}},
            {"set": {"option": key, "value": value}},
        ]

        async def alter(table):
            await table.alter(changes)
            return table.schema.raw_options

        with self._refusals("have just changed"):
            options = await self._clients.persist(lambda machine: self._clients.call(machine, alter))
            assert key in options, "an option was set, and is not there"
            self._clients.life.options.add(key)

    async def evolve(self, number):
        life = self._clients.life
        column = f"e{number}"
        life.alters.append({column})

        async def write(machine):
            await self._clients.write(machine, Request(200 + number, 0), new_column=column)
            life.columns[machine].add(column)

        await self._clients.persist(write)

    # Asking, and asking again.

    async def _retry(self, change, start, *, is_counted=True, refusals=None):
        """Send a job with a producer and a sequence until it is answered, and at times once more after a pause."""
        life = self._clients.life
        life.by_producer[change.name] = change

        async def attempt(machine):
            has_landed = change in life.committed
            with self._refusals(None if has_landed else refusals):
                work = lambda table: start(table.jobs, producer=change.name, sequence=7)  # noqa: E731
                return await self._ask(change, work, machine, is_counted=is_counted, has_producer=True)

        if (answer := await self._clients.persist(attempt)) and self._random.random() < 0.3:
            await anyio.sleep(self._random.choice([0.3, 8]))
            again = await self._clients.persist(attempt)
            assert again, f"{change} was done, and its retry was refused"
            assert again["offset"] == answer["offset"], f"{change} was done, and its retry has happened again"

    async def _repeat(self, make_change, work, *, is_counted=True, refusals=None):
        """Send a job without a producer until it is answered. Each attempt is a job of its own."""

        async def attempt(machine):
            with self._refusals(refusals):
                await self._ask(make_change(), work, machine, is_counted=is_counted)

        await self._clients.persist(attempt)

    async def _ask(self, change, work, machine, *, is_counted=True, has_producer=False):
        clients = self._clients
        earlier = set() if clients.in_doubt[change] else set(clients.life.present[machine])
        clients.in_doubt[change] += 1
        try:
            with self._asking_for(None if has_producer else change):
                answer = await clients.call(machine, work)
        except RtdError as error:
            if error.status < 500 and clients.in_doubt[change] == 1:
                self._rule_out(change)
            raise
        if answer:
            self._take_answer(change, answer, machine, earlier, is_counted=is_counted)
        return answer

    def _take_answer(self, change, answer, machine, earlier, *, is_counted=True):
        life = self._clients.life
        self.figures[f"jobs {answer['state']}"] += 1
        self.figures["jobs answered as duplicates"] += answer["duplicate"]
        if answer["state"] == "done":
            life.check_answer(change, answer, earlier, is_counted=is_counted)
            life.present[machine].update({change} & life.committed)
            if self._clients.iceberg and (table := machine.process.engine._find("t")):
                self._clients.iceberg.check_reply(table.running, answer["snapshot_id"])
        elif answer["error"]["code"] != UnavailableError.code:
            self._rule_out(change)

    def _rule_out(self, change):
        """The daemon has said that the job changed nothing, so it must never turn up."""
        assert change not in self._clients.life.committed, f"kept though refused: {change}"
        self._clients.in_doubt[change] = 0

    @contextmanager
    def _asking_for(self, change):
        token = asked_for.set(change)
        try:
            yield
        finally:
            asked_for.reset(token)

    @contextmanager
    def _refusals(self, pattern):
        """Pass over the refusals that the other steps can explain."""
        try:
            yield
        except (ConflictError, NotFoundError) as error:
            if not (pattern and re.search(pattern, str(error))):
                raise
            self.figures["jobs refused"] += 1

    def _any_machine(self):
        return self._random.choice(self._machines)


class _GivenUpError(Exception):
    """The calls of a staged replace have failed too often."""
