"""The tables that a running mirror has: those that are named, and those that come and go in its schemas."""

from contextlib import suppress

from rtd.errors import InvalidInputError, UnavailableError
from rtd.lake.catalog import full_name
from rtd.sources.postgres.catalog import Catalog, Interest
from rtd.sources.postgres.context import MirrorContext
from rtd.sources.postgres.position import Checkpoint, Entry
from rtd.sources.postgres.settings import TableName
from rtd.sources.postgres.table import MirroredTable, Phase


class Roster:
    """Any task may call `refresh`, which adds to `tables`. One calls `forget_dropped`. Both keep `names` in step."""

    def __init__(self, context: MirrorContext, checkpoint: Checkpoint, names: dict[str, None]) -> None:
        self.tables: list[MirroredTable] = []
        self.passed_by: list[str] = []
        """A sentence for each table of the schemas that is not mirrored."""
        self._context = context
        self._settings = context.settings
        self._names = names
        self._catalog: Catalog | None = None
        oids = dict(checkpoint.oids)
        found = [TableName(*name.split(".")) for name in names if name not in self._settings.targets.values()]
        for upstream in dict.fromkeys([*self._settings.targets, *oids, *found]):
            if upstream in self._settings.targets or self._settings.takes_in(upstream):
                # A table may have lost the other name that it needs in rtd. Then `refresh` reports it as passed by.
                with suppress(InvalidInputError):
                    self._add(upstream, oids.get(upstream), checkpoint.tables)

    def interest(self) -> Interest:
        names = [table.upstream_name for table in self.tables]
        oids = [table.oid for table in self.tables if table.oid]
        return Interest(self._context.publications.names, names, oids, self._settings.schemas)

    def _add(self, upstream: TableName, oid: int | None, entries: dict[str, Entry]) -> None:
        name = self._settings.targets.get(upstream) or full_name(str(upstream))
        if upstream in self._settings.targets or name not in self._settings.targets.values():
            self.tables.append(MirroredTable(self._context, name, upstream, oid, entries.get(name)))
            self._names[name] = None

    def refresh(self) -> Catalog:
        """Show the tables the latest catalog, and add those that are new in the mirrored schemas."""
        catalog = self._context.watch.latest.look.catalog
        if catalog is self._catalog:
            return catalog
        if self._catalog and catalog.money_settings != self._catalog.money_settings:
            raise UnavailableError("lc_monetary has been changed, which takes new connections")
        self._catalog = catalog
        known = {table.upstream_name for table in self.tables}
        self.passed_by = []
        for upstream, reason in self._context.selection.discover(catalog):
            if upstream not in known and reason:
                self.passed_by.append(f"{upstream} is not mirrored: {reason}")
            elif upstream not in known:
                self._add(upstream, None, {})
        for table in self.tables:
            table.see(catalog)
        self._context.changed.notify()
        return catalog

    def take_on_trust(self) -> None:
        """Vouch for the tables that an earlier rtd has published. Call this before anything else is published."""
        for table in self.tables:
            if table.upstream and self._context.publications.carry(table.upstream):
                table.take_on_trust()

    async def forget_dropped(self) -> None:
        """Forget the tables of the mirrored schemas that are gone both there and here."""
        gone = [table for table in self.tables if table.phase is Phase.WAITING and not table.upstream]
        for table in gone:
            if table.upstream_name not in self._settings.targets and await table.is_dropped() and not table.upstream:
                self.tables.remove(table)
                del self._names[table.name]
                self._context.changed.notify()

    @property
    def is_taken_over(self) -> bool:
        """Whether another daemon owns all the tables that there are to mirror."""
        present = [table for table in self.tables if table.upstream]
        return bool(present) and all(table.is_foreign for table in present)
