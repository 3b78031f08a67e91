"""Quoting and folding names, and finding the table that a statement names."""

from rtd.access import Scope
from rtd.engine import Engine, Table
from rtd.errors import NotFoundError
from rtd.sql.statement import Caller, Reference


class NoTableError(NotFoundError):
    """No table that the caller may read has this name."""


def quote(text: str, mark: str = '"') -> str:
    """A name, or with another mark a string, as both DuckDB and rtd's filters read it."""
    return mark + text.replace(mark, 2 * mark) + mark


def folded(name: str) -> str:
    """DuckDB and PostgreSQL both ignore the case of ASCII letters only."""
    return name.encode().lower().decode()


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
            raise _no_table(candidates[0] if candidates else name, readable)
    caller.grant.check(needed, table.name)
    return table


def _no_table(name: str, readable: list[str]) -> NoTableError:
    """A table may be in another database, above all since PostgreSQL's tools say `public` for `default`."""
    ending = f".{name.rpartition('.')[2]}"
    elsewhere = [other for other in readable if other.endswith(ending) and other != name]
    hint = f"; did you mean {' or '.join(elsewhere[:3])}?" if elsewhere else ""
    return NoTableError(f"there is no table {name}{hint}")


async def _first_of(engine: Engine, names: list[str], caller: Caller) -> Table | None:
    for name in filter(caller.grant.may_read, names):
        try:
            return await engine.table(name)
        except NotFoundError:
            continue
    return None
