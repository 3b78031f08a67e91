"""Asking the daemon about its sources, and showing what it says."""

import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import quote

from rtd.cli.output import Format, Output
from rtd.cli.terminal import counted, remark, say, warn_of
from rtd.errors import (
    ConflictError,
    ForbiddenError,
    InvalidInputError,
    NotFoundError,
    RtdError,
    UnauthenticatedError,
)

Document = dict[str, Any]

_POLL_S = 0.1
_REMARK_INTERVAL_S = 2.0
_NAMES_SHOWN_MAX = 3
_TROUBLES_LISTED_MAX = 5


@dataclass(frozen=True)
class SourceCalls:
    """The routes of sources at one daemon. The client's public calls do not cover them."""

    url: str | None

    def listing(self, table: str | None = None) -> list[Document]:
        return list(self._call("GET", "/v1/sources", query={"table": table})["sources"])

    def exists(self, name: str) -> bool:
        return any(source["name"] == name for source in self.listing())

    def source_of(self, table: str) -> str:
        """The name of the one source that has this table. A table's name in rtd goes before those in PostgreSQL."""
        found = self.listing(table)
        exact = [source for source in found if {table, f"default.{table}"}.intersection(source["tables"])]
        names = [source["name"] for source in exact or found]
        if len(names) > 1:
            raise InvalidInputError(f"{_some_of(names)} each have a table {table}; choose one with --name")
        if not names:
            hint = "name one of its tables" if self.exists(table) else "`rtd mirror` lists them"
            raise NotFoundError(f"no source has a table {table!r}; {hint}")
        return str(names[0])

    def started(self, name: str) -> Document:
        """A source's description once it has found its tables, or has met a fault."""
        while (source := self.to_source("GET", name))["state"] == "starting":
            time.sleep(_POLL_S)
        return source

    def to_source(self, method: str, *parts: str, **request: Any) -> Document:
        """A request to the path that has these parts after /v1/sources."""
        for part in parts:
            if not part.strip("."):
                raise InvalidInputError(f"{part!r} is not the name of a source or a table")
        return self._call(method, "/".join(["/v1/sources", *(quote(part, safe="") for part in parts)]), **request)

    def _call(self, method: str, path: str, **request: Any) -> Document:
        import asyncio

        from rtd.client.connection import PATIENT
        from rtd.client.http import connection_to

        async def call() -> Document:
            connection = connection_to(self.url, None, None)
            await connection.open()
            try:
                return await connection.call(method, path, timeouts=PATIENT, **request)
            finally:
                await connection.close()

        return asyncio.run(call())


def report(calls: SourceCalls, name: str, *, wait: bool) -> None:
    """Say how a source is. With `wait`, show its progress until it follows or stops, and fail if a table is stale."""
    said = None
    said_at = 0.0
    while (source := calls.to_source("GET", name))["state"] not in ("following", "stopped") and wait:
        news = source["progress"] or (source["last_error"] if source["state"] == "retrying" else None)
        if news and news != said and time.monotonic() - said_at > _REMARK_INTERVAL_S:
            remark(f"{source['state']}: {news}")
            said = news
            said_at = time.monotonic()
        time.sleep(_POLL_S)
    warn_of(source)
    if source["state"] == "stopped":
        raise ConflictError(f"{name} has stopped: {source['last_error']}")
    say(f"{name} is {source['state']}: {source['upstream']} into {_some_of(source['tables']) or 'no table yet'}")
    if wait and (stale := source.get("stale")):  # An older daemon does not send this.
        for table, cause in stale.items():
            remark(f"{table} is stale: {cause}")
        raise ConflictError(f"{counted(len(stale), 'table')} of {name} may differ: {_some_of(list(stale))}")


def list_sources(calls: SourceCalls, asked: Format | None) -> None:
    output = Output(asked)
    sources = calls.listing()
    names = ("name", "upstream", "tables", "state", "lag_s", "position", "progress", "last_error", "stale")
    columns = {name: "float64" if name == "lag_s" else "string" for name in names}
    is_for_people = output.format is Format.TABLE
    spell = _some_of if is_for_people else ", ".join
    rows = [row | {"tables": spell(row["tables"]), "stale": spell(list(row.get("stale", ())))} for row in sources]
    if not is_for_people:
        output.write_dicts(rows, columns)
        return
    # An error or a cause is a few sentences, which no column on a terminal has room for.
    del columns["last_error"], columns["stale"]
    for row, source in zip(rows, sources, strict=True):
        if source.get("stale"):
            row["state"] += f", {len(source['stale']):,} stale"
    output.write_dicts(rows, columns)
    for source in sources:
        if lines := list(_troubles(source)):
            print()
            for line in lines:
                say(line)


def _troubles(source: Document) -> Iterator[str]:
    name = source["name"]
    if source["last_error"]:
        yield f"Last error of {name}: {source['last_error']}"
    stale = [f"{table} is stale: {cause}" for table, cause in source.get("stale", {}).items()]
    warnings = [f"Warning of {name}: {warning}" for warning in source.get("warnings", ())]
    for lines, noun in ((stale, "stale table"), (warnings, "warning")):
        yield from lines[:_TROUBLES_LISTED_MAX]
        if rest := lines[_TROUBLES_LISTED_MAX:]:
            yield f"{name} has {counted(len(rest), f'more {noun}')}; `rtd mirror --name {name}` shows all."


def verify_tables(calls: SourceCalls, name: str, tables: Sequence[str] | None) -> None:
    """Compare these tables, or all of the mirror's, one after another. One that cannot be compared stops no other."""
    from rtd.client.transport import UnreachableError

    source = calls.started(name)
    tables = tables or sorted({*source["tables"], *source.get("stale", ())})
    if not tables:
        raise ConflictError(f"{name} is {source['state']}, and has no table to verify")
    differing = []
    unverified = []
    for number, table in enumerate(tables, 1):
        if sys.stderr.isatty():
            remark(f"verifying {table} ({number:,} of {len(tables):,})")
        try:
            found = calls.to_source("POST", name, "tables", table, "verify")
        except (UnreachableError, UnauthenticatedError, ForbiddenError):
            raise
        except RtdError as error:
            unverified.append(table)
            say(f"{table} was not verified: {error}")
        else:
            if not found["equal"]:
                differing.append(found["table"])
            for line in _findings(found):
                say(line)
        sys.stdout.flush()
    faults = []
    if differing:
        faults.append(f"found differences in {_some_of(differing)}; `rtd mirror --recopy TABLE` copies a table again")
    if unverified:
        faults.append(f"could not verify {_some_of(unverified)}")
    if faults:
        raise ConflictError("; ".join(faults))


def _findings(found: Document) -> Iterator[str]:
    rows = counted(found["rows"], "row")
    if found["equal"]:
        yield f"{found['table']} equals PostgreSQL's at {found['position']}: {rows}"
        return
    yield f"{found['table']} differs at {found['position']}: {rows} in rtd and {found['upstream_rows']:,} in PostgreSQL"
    if found["columns"]:
        yield f"  columns that differ: {', '.join(found['columns'])}"
    for kind, label in (("missing", "that rtd lacks"), ("extra", "that only rtd has"), ("changed", "of changed rows")):
        keys = [", ".join(f"{column}={value}" for column, value in key.items()) for key in found[kind]]
        if keys:
            yield f"  some keys {label}: {'; '.join(keys)}"


def _some_of(names: Sequence[str]) -> str:
    """A list that stays short however many names there are."""
    if len(names) <= _NAMES_SHOWN_MAX + 1:
        return ", ".join(names)
    return f"{', '.join(names[:_NAMES_SHOWN_MAX])} and {len(names) - _NAMES_SHOWN_MAX:,} more"
