"""SQL over fresh tables. DuckDB plans and runs each query, and rtd's scans feed it.

Read `statement` and `service` first, and then `query`, which takes a SELECT through these:

- `screening` and `parsing` check its text and find its tables, and `recent` remembers that.
- `lanes` gives it a turn and memory, and `workers` a warm `sandbox` with its thread. `failures` names DuckDB's errors.
- `pushdown` shows DuckDB a table, and `sources` scans it. `joins` and `narrowing` let one scan narrow another.

`writing` has the statements that write.
"""

from rtd.sql.service import Sql, open_sql
from rtd.sql.statement import Caller, Result, Statement

__all__ = ["Caller", "Result", "Sql", "Statement", "open_sql"]
