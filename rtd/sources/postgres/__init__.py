"""Mirrors PostgreSQL tables: a copy of each, then logical replication, and a watch on the catalog for all else.

To follow a table from its first copy to a migration, read these modules in order:

1. `source`: connects, finds the slot, and starts a `mirror`, which has the tasks, and a `roster` of tables.
2. `table`: the phases that each table goes through, and what becomes of its troubles and its `stalls`.
3. `copying`: copies a table from a `snapshot`, behind its old rows.
4. `following`: applies the stream to each table's `replica`, which makes the writes.
5. `watching` and `catalog`: look at PostgreSQL's definitions. `upstream` and `types` say what those mean for rtd.
6. `definition`: decides whether a migration leaves the rows as they are. If so, `columns` alters the table.

These decide how far a table can be trusted:

- `position`: what is stored with a table's rows, and in the checkpoint. `checkpoints` reads and writes that.
- `loading`: resumes a table from both. `slot` identifies the server and keeps the slot.
- `reporting`: what operators are told. `moment`, `checksums` and `verifying` compare a table with its source.

The rest can be read in any order:

- `settings`, `selection` and `admission`: what a user asks for, which tables that stands for, and what is refused.
- `publications`: publishes what is safe to publish. `guard` keeps that safe while the mirror is not running.
- `connection` and `context` are what the tasks share.
- `pgoutput` and `values` parse what the server sends, and do no I/O.
"""
