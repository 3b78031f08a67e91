"""Opening a table without a daemon."""

from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from os import PathLike, fspath
from typing import Any

from rtd.backend import open_backend
from rtd.budget import Budget
from rtd.format.definition import TableDefinition
from rtd.lake.catalog import Catalog
from rtd.lake.versions import VersionSet
from rtd.runtime import Runtime
from rtd.units import GIB


@asynccontextmanager
async def open_table(
    warehouse: str | PathLike[str],
    name: str,
    *,
    create: Mapping[str, Any] | None = None,
    memory_bytes: int = GIB,
    storage_options: Mapping[str, Any] | None = None,
) -> AsyncIterator[VersionSet]:
    """A handle to give to `RealtimeContext` or `plan_scan`. Its members are private.

    `create` defines the table if it may not exist yet, with the keys `columns`, `primary_key`, `partition_by` and
    `options`, as over HTTP. `memory_bytes` bounds caches, scans and compaction, but not uncommitted rows.
    """
    async with open_backend(fspath(warehouse), storage_options) as backend:
        catalog = Catalog(backend, Runtime(), Budget(memory_bytes))
        if create is not None:
            await catalog.create(name, TableDefinition.from_json(dict(create)))
        yield await catalog.open(name)
