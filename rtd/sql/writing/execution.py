"""What one run of a statement works with: its caller, its parameters, its queries and its memory."""

import re
from collections.abc import Callable, Mapping
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass, field
from typing import TypeVar

import pyarrow as pa

from rtd.budget import Reservation
from rtd.client.transport import Batches
from rtd.engine import Engine
from rtd.realtime import TableView
from rtd.sql.names import folded
from rtd.sql.query import Queries
from rtd.sql.statement import Caller, Parameters, Statement, StatementError
from rtd.sql.writing.constants import Bindings
from rtd.sql.writing.tokens import POSITIONAL, parameters_in

T = TypeVar("T")
Given = Mapping[str, pa.Table | TableView]

_SURROGATE = re.compile("[\ud800-\udfff]")


def bind(names: frozenset[str], parameters: Parameters) -> Bindings:
    """The values of the parameters that have these names among a statement's tokens."""
    keyed = parameters.items() if isinstance(parameters, Mapping) else enumerate(parameters, 1)
    bindings = {POSITIONAL + str(key) if str(key).isdecimal() else folded(str(key)): value for key, value in keyed}
    if missing := names - bindings.keys():
        raise StatementError(f"no value is given for the parameter ${min(missing).removeprefix(POSITIONAL)}", "42P02")
    # As in PostgreSQL, a number below the highest need not be used.
    checked = list(bindings) if isinstance(parameters, Mapping) else list(bindings)[-1:]
    if unused := [name for name in checked if name not in names]:
        raise StatementError(f"the statement has no parameter ${unused[0].removeprefix(POSITIONAL)}", "42P02")
    for name, value in bindings.items():
        if isinstance(value, str) and not value.isascii() and _SURROGATE.search(value):
            raise StatementError(f"the parameter ${name.removeprefix(POSITIONAL)} is not valid text", "22021")
    return bindings


@dataclass(frozen=True)
class Execution:
    """One task uses it, for one statement. Whoever made it releases `memory` once the result has been read."""

    engine: Engine
    queries: Queries
    caller: Caller
    bindings: Bindings
    memory: Reservation
    """Accounts for the rows that the statement holds outside DuckDB."""
    size: int
    """About how many bytes the statement's tokens take."""
    ctes: str = ""
    """The statement's WITH clause, which each of its queries gets."""
    given: Given = field(default_factory=dict)

    def open(self, query: str, given: Given | None = None) -> AbstractAsyncContextManager[Batches]:
        return self.queries.open(self._statement(query, given), self.caller)

    async def describe(self, query: str, given: Given | None = None) -> pa.Schema:
        return await self.queries.describe(self._statement(query, given), self.caller)

    async def compute(self, work: Callable[[], T]) -> T:
        """Do work that grows with the statement's length, in a thread if it is long."""
        return await self.engine.runtime.compute(work, self.size)

    def hold(self, batch: pa.RecordBatch) -> pa.RecordBatch:
        self.memory.resize(self.memory.size + batch.get_total_buffer_size())
        return batch

    def _statement(self, query: str, given: Given | None) -> Statement:
        text = f"{self.ctes} SELECT * FROM ({query})" if self.ctes else query
        parameters = {name: self.bindings[name] for name in parameters_in(text)} if self.bindings else {}
        return Statement(text, parameters, {**self.given, **(given or {})})
