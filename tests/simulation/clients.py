"""The calls that users make to the table t, each of which checks its answer."""

from collections import Counter
from contextlib import contextmanager
from functools import partial

import anyio
import pyarrow as pa

from rtd.engine.evolution import write_evolving
from rtd.errors import ConflictError, InvalidInputError, NotFoundError, RtdError
from rtd.format.definition import TableDefinition
from rtd.lake.storage import MissingFileError
from rtd.lake.version import TENURE_PROPERTY
from rtd.tasks import Signal
from tests.simulation.audit import Auditor
from tests.simulation.iceberg_audit import IcebergAuditor
from tests.simulation.lifetime import Expected, Lifetime
from tests.simulation.model import pairs
from tests.simulation.store import LATE_S_MAX

_UPKEEP = {
    "num-sorted-run.compaction-trigger": "3",
    "manifest.merge-min-count": "4",
    "snapshot.num-retained.min": "1",
    "snapshot.time-retained": f"{LATE_S_MAX + 1} s",
}


class Clients:
    """A new lifetime begins whenever the store gets a first schema for the table."""

    def __init__(self, plan, world, model, machines, service):
        self.auditor = Auditor(world, self._note_snapshot, self._note_schema)
        self.iceberg = IcebergAuditor(world, self.auditor, plan.kind) if plan.iceberg else None
        self.lifetimes = []
        self.all_requests = []
        """Every request that the history may ever make, so that a lookup can ask for all keys."""
        self.in_doubt = Counter()
        """For each request, the attempts that were not refused."""
        self.followed_to = None
        """The offset that the follower waits for, while it has a feed."""
        self._plan = plan
        self._random = world.random
        self._model = model
        self._machines = machines
        self._service = service
        self._written = Signal()
        self._tenure = None

    @property
    def life(self):
        return self.lifetimes[-1]

    def _note_schema(self, number):
        self._service.note_outside_change()
        if number == 0:
            assert not self.lifetimes or self.life.is_being_dropped, "the table was created twice"
            self.lifetimes.append(self._new_lifetime())

    def _new_lifetime(self):
        return Lifetime(self._model)

    def _note_snapshot(self, snapshot, files):
        # Another engine's snapshot names no tenure, and a takeover's a new one.
        tenure = snapshot.properties.get(TENURE_PROPERTY)
        if tenure is None or tenure != self._tenure:
            self._service.note_outside_change()
        self._tenure = tenure
        if self.iceberg:
            self.iceberg.note_snapshot(snapshot, files)
        self.life.note_snapshot(snapshot, files)
        self._check_not_refused(self.life.committed)

    def _check_not_refused(self, requests):
        refused = [request for request in requests if not self.in_doubt[request]]
        assert not refused, f"kept though refused: {refused}"

    async def call(self, machine, work, name="t"):
        async def on_table(engine):
            return await work(await engine.table(name))

        return await machine.process.call(on_table)

    @contextmanager
    def tolerating(self, *, is_read=False):
        """Pass over an error that the faults or the operator can explain, and over no other."""
        life = self.life if self.lifetimes else None
        try:
            yield
        except RtdError as error:
            self._check_excusable(error, life, is_read)

    def _check_excusable(self, error, life, is_read):
        is_shared = len(self._machines) > 1
        if life and life.is_being_dropped and isinstance(error, NotFoundError | MissingFileError):
            return
        # A pin holds back only its own daemon's expiry, so the other's can make a read fail.
        if is_read and is_shared and isinstance(error, MissingFileError):
            return
        assert "damaged" not in str(error), f"lost to damage: {error}"
        assert error.status in ((409, 429, 503) if is_shared else (429, 503)), repr(error)

    async def persist(self, attempt):
        """As a client does: give up on a slow call, and send it again to any daemon."""
        delay_s = 0.1
        while True:
            with self.tolerating(), anyio.move_on_after(self._random.choice([0.005, 10, 10, 10, 10, 10])):
                return await attempt(self._random.choice(self._machines))
            await anyio.sleep(delay_s)
            delay_s = min(2 * delay_s, 3)

    async def create(self, machine, name="t"):
        options = _UPKEEP | {"num-levels": str(self._plan.levels)}
        if self._plan.iceberg:
            options["rtd.iceberg"] = self._plan.iceberg
            options["rtd.iceberg.snapshots-max"] = "3" if self._plan.seed % 2 else "100"
        definition = TableDefinition.from_json(self._model.definition(options))
        await machine.process.call(lambda engine: engine.create_table(name, definition))

    async def write(self, machine, request, *, commits=False, new_column=None):
        async def write(engine):
            began = anyio.current_time()
            with self._service.judging(machine, "t", "write"):
                table = await engine.table("t")
                rows = self._model.rows(request)
                send = table.write
                if new_column:
                    rows = rows.append_column(new_column, rows["v"])
                    send = partial(write_evolving, table)
                result = await send(rows, producer=self._model.producer(request), sequence=request.sequence)
            life = self.life
            if machine.process.is_alive and machine.process.engine is engine:
                life.acknowledged[request] = result
                life.present[machine].add(request)
                self._written.notify()
                if (table._versions.version.id, table.schema.id) == (self.auditor.latest, self.auditor.schema_id):
                    self._service.note_write(machine, "t", began)
            if commits:
                await table.commit_write(result)
            return life

        self.in_doubt[request] += 1
        try:
            life = await machine.process.call(write)
        except RtdError as error:
            self.in_doubt[request] -= error.status < 500
            raise
        is_visible = request in life.visible_outside or request in life.erased
        assert is_visible or not commits, f"{request} was called committed, and is not"

    async def next_write(self):
        await self._written.wait()

    async def write_badly(self, machine, request):
        """The request's last row has no key, so none of its rows may be kept."""
        rows = self._model.rows(request)
        rows = rows.set_column(0, "k", pa.array([*rows["k"].to_pylist()[:-1], None]))
        try:
            await self.call(machine, lambda table: table.write(rows))
        except InvalidInputError:
            return
        raise AssertionError("a row without a key was acknowledged")

    async def read(self, machine, slowness_s=0, *, by_key=False):
        """Scan the table, or look up every key that it can have. Returns the requests that it holds."""
        first_life = self.life
        expected = first_life.expected(machine)
        was_dropped = first_life.is_dropped

        async def scan(table):
            async with table.scan() as plan:
                life = self.life
                await anyio.sleep(slowness_s)
                return life, plan.schema.names, [batch async for batch in plan]

        async def look_up(table):
            life = self.life
            found = await table.lookup(self._model.keys(self.all_requests))
            return life, found.schema.names, found.to_batches()

        def needs_no_file():
            return not (slowness_s or first_life.committed or first_life.erased)

        with self._service.judging(machine, "t", "read", needs_no_file):
            life, columns, batches = await self.call(machine, look_up if by_key else scan)
        assert not (was_dropped and life is first_life), "a dropped table was read"
        requests = life.check_read(machine, expected if life is first_life else Expected(), pairs(batches), columns)
        self._check_not_refused(requests)
        return requests

    async def read_no_file(self, machine):
        """No file can hold a negative key, as the manifests tell."""
        with self._service.judging(machine, "t", "read"):
            assert await self.call(machine, lambda table: table.count("k < 0")) == 0

    async def follow(self, machine, may_have_gaps):
        """Follow the feed for ever, from its start. After a gap, go on from the end."""
        life = self.life
        offset = 0

        async def follow(table):
            nonlocal life, offset
            if life is not self.life:
                life = self.life
                offset = 0
            async with table.changes(offset) as feed:
                offset = self.followed_to = feed.offset
                async for batch in feed:
                    for found, key in zip(batch["_offset"].to_pylist(), batch["k"].to_pylist(), strict=True):
                        assert found == offset, "the feed skipped or repeated a change"
                        life.followed[offset] = key
                        offset += 1
                    self.followed_to = offset

        while True:
            with self.tolerating():
                try:
                    await self.call(machine, follow)
                except ConflictError as error:
                    if "columns have changed" in str(error):
                        continue
                    if not (self._explains_gap(life, offset) or may_have_gaps()):
                        raise AssertionError(f"the feed has a gap: {error}") from error
                    offset = None
            await anyio.sleep(1)

    def _explains_gap(self, life, offset):
        return life.is_truncated or life.is_being_dropped
