"""Which of PostgreSQL's tables and columns a mirror's settings stand for."""

from collections.abc import Collection, Iterator, Mapping

from rtd.errors import InvalidInputError, NotFoundError
from rtd.lake.catalog import full_name
from rtd.sources.postgres.catalog import Catalog, CatalogTable
from rtd.sources.postgres.settings import PostgresSettings, TableName
from rtd.sources.postgres.upstream import UpstreamTable

ColumnId = tuple[int, int]
"""A table's OID and a column's number."""


class Selection:
    """Reads the settings against each catalog that it is shown. Only tasks on the event loop call it.

    A column that has once been excluded stays so, whatever it or its table is renamed to, and in any partition that is
    detached. So `withheld` only grows, and the mirror keeps it in its checkpoint. A table lacks the excluded columns of
    its partitions and children too, since it has their rows.
    """

    def __init__(self, settings: PostgresSettings, withheld: Mapping[str, Collection[ColumnId]]) -> None:
        self.withheld = {entry: set(withheld[entry]) for entry in settings.exclude if entry in withheld}
        """The columns that each entry of `exclude` has stood for."""
        self._settings = settings
        self._catalog: Catalog | None = None

    def discover(self, catalog: Catalog) -> Iterator[tuple[TableName, str | None]]:
        """The tables of the mirrored schemas, each with the reason why it is passed by, if it is."""
        taken = set(self._settings.targets.values())
        for table in catalog.relations:
            if self._settings.takes_in(table.name) and not table.is_partition:
                yield table.name, _reason_to_pass(table, taken)

    def resolve(self, catalog: Catalog, name: TableName, oid: int | None = None) -> UpstreamTable:
        """The table of this name. If there is none, the one that had the name when its OID was `oid`."""
        root = catalog.by_name.get(name) or catalog.by_oid.get(oid or 0)
        if root is None and oid:
            raise NotFoundError(f"{name} has been dropped in PostgreSQL")
        if root is None:
            raise NotFoundError(f"PostgreSQL has no table {name}; spell it as the catalog does, with no quotes")
        self._note(catalog)
        self._withhold(root, name)
        hidden = {column for columns in self.withheld.values() for column in columns}
        names = {at.name for part in catalog.tree(root) for at in part.attributes if (part.oid, at.number) in hidden}
        withheld = {at.number for at in root.attributes if at.name in names}
        return UpstreamTable(catalog, root, name, withheld, self._settings)

    def check_exclusions(self, name: TableName, mirrored: Collection[TableName]) -> None:
        """Raise if a slip in `exclude` could let a column of this table through."""
        for entry in self._settings.exclude:
            owners = [other for other in mirrored if entry.startswith(f"{other}.")]
            is_unused = any(entry.startswith(f"{other}.") for other in self._settings.without)
            if entry not in self.withheld and not is_unused and (name in owners or not owners):
                raise InvalidInputError(f"exclude: PostgreSQL has no column {entry}; spell it as the catalog does")

    def _note(self, catalog: Catalog) -> None:
        if catalog is self._catalog:
            return
        self._catalog = catalog
        for table in catalog.relations if self._settings.exclude else ():
            self._withhold(table, table.name)
        for columns in self.withheld.values():
            columns |= {other for column in columns for other in _inherited(catalog, column)}

    def _withhold(self, table: CatalogTable, name: TableName) -> None:
        """Note the columns that are excluded from a table under this name."""
        for column_name in self._settings.excluded_from(name):
            for column in _named(table, column_name):
                self.withheld.setdefault(f"{name}.{column_name}", set()).add(column)


def _reason_to_pass(table: CatalogTable, taken: Collection[str]) -> str | None:
    other_name = f"to mirror it, add --table '{table.name}=database.name'"
    if table.persistence != "p":
        return "it is unlogged"
    try:
        return (
            f"another table is mirrored under its name; {other_name}" if full_name(str(table.name)) in taken else None
        )
    except InvalidInputError:
        return f"rtd takes no such name; {other_name}"


def _named(table: CatalogTable, name: str) -> list[ColumnId]:
    return [(table.oid, column.number) for column in table.attributes if column.name == name]


def _inherited(catalog: Catalog, column: ColumnId) -> Iterator[ColumnId]:
    """The same column in the table's partitions and children."""
    table = catalog.by_oid.get(column[0])
    for attribute in table.attributes if table else ():
        if table and attribute.number == column[1]:
            for part in catalog.tree(table):
                yield from _named(part, attribute.name)
