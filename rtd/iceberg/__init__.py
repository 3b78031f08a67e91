"""Iceberg's metadata over a table's own data files. docs/iceberg.md has its promises.

Paimon's snapshots are the truth. All that is written here follows from them, and is written anew if it is lost.

Read the modules in this order.

The bytes, without I/O:

- `schemas`: a table's columns and partitioning in Iceberg's terms.
- `table_metadata`: the JSON file that lists a table's schemas, snapshots and tags.
- `name_mapping`: how readers find the columns of files that have no field ids.
- `manifests`: the Avro files that list a snapshot's files.
- `packing`: which of them a change rewrites.
- `deletes`: a bucket's deletion vectors, as a Puffin file or as position deletes.

The files:

- `folder`: where they lie.
- `pending_checks`: what must be read from storage again.
- `head`: how the next metadata file becomes the current one.
- `entries`: describing a bucket's files for a manifest.
- `snapshots`: writing the manifests of one Paimon version, from those of the one before.
- `sweep`: removing the files that no snapshot needs any longer.
- `audit`: finding the files that are damaged or lost.
- `publication`: keeping all of it up to date with one table.
- `check`: verifying it against the table.

`rtd.engine.publisher` is the task that drives a `Publication`, and `rtd.format.iceberg_rules` says which tables may
have one.
"""
