"""Quoting names, and finding the table that a statement names."""

from rtd.access import Scope
from rtd.engine import Engine, Table
from rtd.errors import NotFoundError
from rtd.sql.statement import Caller, Reference


class NoTableError(NotFoundError):
    """No table that the caller may read has this name."""


def quote(text: str, mark: str = '"') -> str:
    """A name, or with another mark a string, as both DuckDB and rtd's filters read it."""
    return mark + text.replace(mark, 2 * mark) + mark


async def find_table(engine: Engine, reference: Reference, caller: Caller, needed: Scope = Scope.READ) -> Table:
    """SQL ignores case, so a name that no table has exactly may still mean one."""
    name = ".".join(reference)
    candidates = [name] if "." in name else [f"{database}.{name}" for database in caller.search_path]
    table = await _first_of(engine, candidates, caller)
    if table is None:
        readable = [other for other in await engine.list_tables() if caller.grant.may_read(other)]
        namesakes = [[other for other in readable if other.lower() == wanted.lower()] for wanted in candidates]
        table = await _first_of(engine, [names[0] for names in namesakes if len(names) == 1], caller)
    if table is None:
        raise NoTableError(f"there is no table {candidates[0] if candidates else name}")
    caller.grant.check(needed, table.name)
    return table


async def _first_of(engine: Engine, names: list[str], caller: Caller) -> Table | None:
    for name in filter(caller.grant.may_read, names):
        try:
            return await engine.table(name)
        except NotFoundError:
            continue
    return None
