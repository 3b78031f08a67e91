"""`pg_catalog` and `information_schema`, as far as tools need them to list and describe tables.

The tables are Arrow tables, made for a query that names them. To follow one, read these modules in order:

1. `tables` finds it by name, and `relations` declares its columns.
2. `scene` is all that a session may see. It comes from `rtd.sql.listing`, and gives everything its OID.
3. `pg_catalog` and `information_schema` make the rows from a scene, with `pg_types` for the types.
4. `contents` turns them into Arrow.

DuckDB lacks the catalog's functions and casts, so they are replaced before a statement is translated:

1. `rewriting` walks the tree. `places` tells it what a node's surroundings ask for, and `nodes` makes new nodes.
2. `functions` defines most functions, and `effects` has those that do something.
3. `references` has `regclass` and its kin.
4. What takes their place is constants, `macros`, and subqueries over `lookups`. `identifiers` has the rules of names.
"""

from rtd.pgwire.catalog.macros import MACROS
from rtd.pgwire.catalog.rewriting import is_lasting, is_needed, rewrite
from rtd.pgwire.catalog.tables import find_system_table, system_columns

__all__ = ["MACROS", "find_system_table", "is_lasting", "is_needed", "rewrite", "system_columns"]
