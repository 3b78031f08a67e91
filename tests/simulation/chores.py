"""What an operator, and another engine, do to the table while it is in use. A plan names each by its method."""

from contextlib import suppress

import anyio

from rtd.errors import NotFoundError, RtdError, UnavailableError
from rtd.lake import compaction
from rtd.lake.storage import MissingFileError
from rtd.lake.version_set import StaleError
from rtd.tasks import task_group
from tests.simulation.faults import Fault
from tests.simulation.iceberg_reader import ICEBERG
from tests.simulation.model import Request
from tests.simulation.scenes import FOLDER, foreign_table, staged_rows, until
from tests.simulation.service import NEIGHBOUR
from tests.simulation.store import LATE_S_MAX

_BURST_WRITES = 3
_CHORE_S_MAX = 20
_RESTART_S_MAX = 1.5


def requests_of(number):
    """The requests that the chore at this place in the plan may make. Each has a producer of its own."""
    return [Request(10 * (number + 1) + place, 0) for place in range(_BURST_WRITES + 1)]


class Chores:
    def __init__(self, world, model, machines, clients, service):
        self._world = world
        self._model = model
        self._machines = machines
        self._clients = clients
        self._service = service

    async def do(self, chore, number):
        machine = self._world.random.choice(self._machines)
        # The others need a table, so a drop is seen through.
        with self._clients.tolerating(), anyio.move_on_after(None if chore == "drop" else _CHORE_S_MAX):
            await getattr(self, chore.replace(" ", "_").replace("-", "_"))(machine, number)

    async def commit(self, machine, _):
        await self._clients.call(machine, lambda table: table.commit())

    async def compact(self, machine, _):
        await self._clients.call(machine, lambda table: table.compact())

    async def alter(self, machine, number):
        life = self._clients.life
        columns = [f"a{number}", f"b{number}"]
        life.alters.append(set(columns))
        changes = [{"add": {"name": column, "type": "INT"}} for column in columns]
        with self._service.pausing_writes(machine):
            await self._clients.call(machine, lambda table: table.alter(changes))
        life.columns[machine].update(columns)

    async def switch_format(self, machine, _):
        await self._set_iceberg(machine, "v2" if self._clients.iceberg.format == "v3" else "v3")

    async def switch_off_and_on(self, machine, _):
        store = self._world.store
        await self._set_iceberg(machine, "off")
        # Nothing can keep a late delete from the files that get the same names afterwards.
        await until(lambda: not any(path.startswith(f"{ICEBERG}/") for path in store.files) and not store.on_their_way)
        await self._set_iceberg(machine, self._world.random.choice(["v2", "v3"]))

    async def _set_iceberg(self, machine, value):
        changes = [{"set": {"option": "rtd.iceberg", "value": value}}]
        with self._service.pausing_writes(machine):
            await self._clients.call(machine, lambda table: table.alter(changes))

    async def truncate(self, machine, _):
        life = self._clients.life
        before = life.committed | (set() if life.is_taken_over else life.present[machine])
        life.truncates_in_doubt += 1
        first_step = len(self._world.steps)
        try:
            with self._service.pausing_writes(machine):
                await self._clients.call(machine, lambda table: table.truncate())
        except RtdError as error:
            life.truncates_in_doubt -= error.status < 500
            # A snapshot that may still arrive would take the offset of the next write, so none can be taken.
            if any(f"create {FOLDER}/snapshot/" in step for step in self._world.steps[first_step:]):
                self._service.excuse(machine)
            raise
        life.truncates_in_doubt -= 1
        assert before <= life.erased.keys(), f"a truncate has left {sorted(before - life.erased.keys())}"
        life.absent[machine].update(life.erased)

    async def drop(self, machine, _):
        async def drop(machine):
            with suppress(NotFoundError):
                await machine.process.call(lambda engine: engine.drop_table("t"))

        life = self._clients.life
        life.is_being_dropped = True
        with self._service.excusing(self._machines):
            await self._clients.persist(drop)
            life.is_dropped = True
            # Nothing can keep a late delete from the files of the next table of this name.
            await until(lambda: not self._world.store.on_their_way)
            await self._clients.persist(self._clients.create)
        assert self._clients.life is not life, "the table has outlived its drop"

    async def foreign_commit(self, _, number):
        life = self._clients.life
        request = requests_of(number)[0]
        self._clients.in_doubt[request] += 1
        while request not in life.visible_outside and request not in life.erased:
            with suppress(StaleError, MissingFileError):  # The owner has committed or expired in between.
                table = await foreign_table(self._world)
                if request not in life.committed:
                    await table.commit(table.version, await staged_rows(table, self._model.rows(request)))
                await compaction.lift(table)

    async def burst(self, machine, number):
        """Small writes that arrive at once are checked together, and the bad one must fail alone."""

        async def attempt(write, request):
            with self._clients.tolerating():
                await write(machine, request)

        writes = [self._clients.write] * _BURST_WRITES + [self._clients.write_badly]
        self._world.random.shuffle(writes)
        async with task_group() as tasks:
            for write, request in zip(writes, requests_of(number), strict=True):
                tasks.start_soon(attempt, write, request)

    async def takeover(self, machine, _):
        self._clients.life.is_taken_over = True
        with self._service.pausing_writes(machine):
            await self._clients.call(machine, lambda table: table.takeover())

    async def stop(self, machine, _):
        with self._service.excusing([machine], ["t", NEIGHBOUR]):
            await machine.stop()

    async def kill(self, machine, _):
        machine.crash(power=False)

    async def power(self, machine, _):
        machine.crash()

    async def read_only_restart(self, machine, _):
        """The daemon comes back to a store that takes no file of the table, and must serve what it has replayed."""
        await until(lambda: not (machine.is_cut_off or machine.drive.is_full), step_s=0.5)
        former = machine.process
        with self._world.only(Fault.ERROR, f"^{machine.name} store (write|create) {FOLDER}/", on=machine):
            # If a write comes soon, the daemon dies with that record in the page cache and not on the disk.
            killer = self._world.inject(Fault.KILL, rf"^{machine.name} disk sync .*\.log", skip=1)
            with anyio.move_on_after(2):
                await former.ended()
            killer.withdraw()
            former.die()
            await until(lambda: machine.process is not former, step_s=0.1)
            with self._clients.tolerating(is_read=True), anyio.move_on_after(_RESTART_S_MAX) as patience:
                try:
                    await self._clients.read(machine)
                except UnavailableError as error:
                    raise AssertionError(f"out of service after a restart: {error}") from error
            assert not patience.cancelled_caught, "out of service after a restart, until the table can commit"
            if self._world.random.random() < 0.5:  # What has been served must outlive this.
                machine.crash()

    async def cut_off(self, machine, _):
        machine.begin_outage("store")
        self._service.note_fault(machine, "store", Fault.OUTAGE)

    async def rest(self, *_):
        """Long enough for snapshots to expire."""
        await anyio.sleep(LATE_S_MAX + 2)
