"""`pg_catalog` and `information_schema`, as far as tools need them to list and describe tables."""

import pyarrow as pa
from sqlglot import exp

from rtd.pgwire.context import Context
from rtd.pgwire.types import Column
from rtd.sql.statement import Reference

# SKELETON: the whole file. The signatures are the contract.

MACROS: tuple[str, ...] = ()
"""The `CREATE MACRO` statements that rewritten queries need."""


async def find_system_table(context: Context, reference: Reference) -> pa.Table | None:
    """The rows of a table of the catalog, as far as the session may see them, or `None` for any other name."""
    return None


def system_columns(reference: Reference) -> list[Column] | None:
    """The columns of a table of the catalog, or `None` for any other name."""
    return None


async def rewrite(tree: exp.Expr, context: Context) -> exp.Expr:
    """Put what DuckDB can run in the place of the catalog's functions and of casts such as `::regclass`.

    The tree is in PostgreSQL's dialect before and after, and may be changed in place.
    """
    return tree
