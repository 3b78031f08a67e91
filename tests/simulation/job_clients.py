"""The users of a table with jobs. They make the same calls, and check the answers against a `Timeline`."""

import anyio

from rtd.errors import NotFoundError
from tests.simulation.clients import Clients
from tests.simulation.effects import as_batch
from tests.simulation.model import pairs
from tests.simulation.timeline import Timeline


class JobClients(Clients):
    def _new_lifetime(self):
        return Timeline(self._model, self.auditor, self.all_requests)

    def _check_not_refused(self, changes):
        super()._check_not_refused([change for change in changes if change in self.life.by_producer.values()])

    async def read(self, machine, slowness_s=0, *, by_key=False):
        life = self.life
        expected = life.expected(machine)

        async def read(table):
            async with table.view() as view:
                moment = life.moment_of(view, table.running.session.ledger)
                await anyio.sleep(slowness_s)
                if by_key:
                    keys = {key for known in (moment, *life.moments.values()) for key, _ in known.rows} | {0}
                    wanted = as_batch([(key, 0) for key in sorted(keys)]).select(list(view.schema.primary_keys))
                    return moment, view.schema.arrow.names, [batch async for batch in view.lookup(wanted)]
                async with view.scan() as plan:
                    return moment, plan.schema.names, [batch async for batch in plan]

        moment, columns, batches = await self.call(machine, read)
        changes = life.check_view(machine, expected, moment, pairs(batches), columns)
        self._check_not_refused(changes)
        return changes

    async def read_past(self, machine, as_of, snapshot_id, slowness_s=0):
        """Returns whether the snapshot or the tag was still there."""

        async def scan(table):
            async with table.scan(as_of=as_of) as plan:
                await anyio.sleep(slowness_s)
                return [batch async for batch in plan]

        try:
            self.life.check_past(snapshot_id, pairs(await self.call(machine, scan)))
        except NotFoundError:
            return False
        return True

    def _explains_gap(self, life, offset):
        return offset in life.swaps or life.is_purged
