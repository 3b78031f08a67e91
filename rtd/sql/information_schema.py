"""The `information_schema` of DuckDB's dialect."""

import pyarrow as pa

from rtd.engine import Engine
from rtd.sql.statement import Caller, Reference


async def find_system_table(engine: Engine, reference: Reference, caller: Caller) -> pa.Table | None:
    """The rows of one of its tables, as far as the caller may see them, or `None` for any other name."""
    return None  # SKELETON
