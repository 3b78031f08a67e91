"""Mirrors PostgreSQL tables: a consistent copy, and then logical replication.

`source` takes a mirror through its two phases, `copying` and `following`. Both write through a `table.MirroredTable`.
`catalog`, `slot` and `connection` talk to the server. `pgoutput` and `values` parse what it sends, and do no I/O.
"""
