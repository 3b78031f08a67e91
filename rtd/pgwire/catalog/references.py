"""`regclass` and its kin, whose values are both an OID and a name.

DuckDB has no such type. So a value is its OID where it is compared or cast to a number, and its name anywhere else.
Whatever takes one accepts both forms, and tells them apart as PostgreSQL does: digits alone are an OID.
"""

import re
from collections.abc import Callable
from dataclasses import dataclass

from sqlglot import exp

from rtd.pgwire.catalog import lookups
from rtd.pgwire.catalog.identifiers import name_key, type_key
from rtd.pgwire.catalog.lookups import Lookup
from rtd.pgwire.catalog.nodes import again, call, cast, constant_of, macro, target_of
from rtd.pgwire.catalog.relations import PG_CATALOG, RELATIONS
from rtd.pgwire.context import Context
from rtd.sql.statement import StatementError

_OID_MAX = 2**32 - 1


@dataclass(frozen=True)
class Kind:
    """One kind of object that can be named."""

    noun: str
    sqlstate: str
    """That of the error for a name that nothing has."""
    oids: Lookup
    names: Lookup | None = None
    key: Callable[[str], str | None] | None = name_key
    """Makes a key of `oids` from a name, as its macro of the same name does. Without it, a name is taken as it is."""

    async def oid_of(self, node: exp.Expr, context: Context, *, may_be_missing: bool = False) -> exp.Expr:
        """The OID that a name or an OID stands for."""
        if target_of(node) == "oid" or isinstance(node, exp.Null):
            return cast(node, "oid")
        if (text := constant_of(node)) is not None:
            oid: object = self._fixed_oid(text)
            if oid is None:
                oid = await self.oids.get(self.key(text) if self.key else text, context)
            if oid is None and not may_be_missing:
                raise StatementError(self._message.replace("%s", text), self.sqlstate)
            return cast(None if oid is None else str(oid), "oid")
        name = cast(node, "text")
        key = cast(macro(self.key.__name__, again(name)), "text") if self.key else again(name)
        found = self.oids.subquery(key)
        if may_be_missing:
            return cast(found, "oid")
        return cast(macro("oid", found, name, f"{self.sqlstate}: {self._message}"), "oid")

    def name_of(self, oid: exp.Expr) -> exp.Expr:
        """The name of an OID, or its digits if nothing that the session may see has it."""
        assert self.names
        return cast(call("coalesce", self.names.subquery(again(oid)), cast(macro("nameless", oid), "text")), "text")

    def is_looked_up(self, node: exp.Expr) -> bool:
        """Whether `oid_of` gives a constant that may be another in another session, or at another moment."""
        text = constant_of(node)
        return text is not None and self._fixed_oid(text) is None and bool(self.oids.needs)

    @property
    def _message(self) -> str:
        return f'{self.noun} "%s" does not exist'

    def _fixed_oid(self, text: str) -> int | None:
        """Tools often name the catalog's own tables, and that takes no listing."""
        if text == "-":
            return 0
        if re.fullmatch("[0-9]{1,10}", text):
            return int(text) if int(text) <= _OID_MAX else None
        own = RELATIONS.get((PG_CATALOG, text.removeprefix(f"{PG_CATALOG}.")))
        return own.oid if own and self.oids is lookups.relation_oids else None


KINDS = {
    "regclass": Kind("relation", "42P01", lookups.relation_oids, lookups.relation_names),
    "regnamespace": Kind("schema", "3F000", lookups.schema_oids, lookups.schema_names),
    "regproc": Kind("function", "42883", lookups.function_oids, lookups.function_names),
    "regrole": Kind("role", "42704", lookups.role_oids, lookups.role_names),
    "regtype": Kind("type", "42704", lookups.type_oids, lookups.type_names, type_key),
}
"""By the name of their type."""

PLAINLY_NAMED = {
    "database": Kind("database", "3D000", lookups.database_oids, key=None),
    "role": Kind("role", "42704", lookups.role_oids, key=None),
    "schema": Kind("schema", "3F000", lookups.schema_oids, key=None),
}
"""These are for the arguments of functions that take a name without SQL's quotes."""
