"""SQL over fresh tables. DuckDB plans and runs each query, and rtd's scans feed it."""

from rtd.sql.service import Sql, open_sql
from rtd.sql.statement import Caller, Result, Statement

__all__ = ["Caller", "Result", "Sql", "Statement", "open_sql"]
