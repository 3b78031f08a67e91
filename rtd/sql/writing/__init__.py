"""Statements that write. DuckDB only ever runs a query, whose rows are the changes that the engine then makes.

A statement's clauses are parsed here, but its expressions are not. They reach DuckDB as the user wrote them, so they
mean what they mean in a SELECT.

Read in this order:

- `writes` tells a write from a query, checks the caller, and hands the statement on.
- `tokens` and `syntax` are what parsing takes and gives. `row_parser`, `table_parser` and `type_parser` do it.
- `defining` creates, alters and drops tables.
- `inserting` and `values` make the rows of an INSERT, with `constants` for plain cells and `assignment` for casts.
- `change_query` builds the one query of an UPDATE, DELETE, MERGE or ON CONFLICT, and `revising` carries it out.
  `narrowing` and `source` let them read less, `one_row` is the short way for a row by its key, and `returning` answers
  RETURNING.
- `execution` runs a statement's queries and accounts for its memory, and `errors` has the common errors.
"""

from rtd.sql.writing.writes import Write, Writes

__all__ = ["Write", "Writes"]
