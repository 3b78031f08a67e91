"""A table's committed state: its files in storage, and all that reads or changes them.

How a flush's rows become part of the table:

1. A `FileWriter` writes them as data files, which nothing names yet.
2. The caller lists those files in an `Edit`, with the offsets that they reach.
3. `VersionSet.commit` has `write_metadata` apply the edit to the current `Version` and write the manifests.
4. It then creates the next snapshot file, if that is still absent. This is the commit point.
5. Where other engines skip level 0, `compaction.lift` moves the files up, by a second edit and a second snapshot.

Read the modules in this order.

The table:

- `storage`: a folder of a backend, with retries.
- `files`: where one table's files lie.
- `version`: the files at one snapshot, and the edits that lead to the next.
- `metadata`: loading a version from storage.
- `option_changes`: files that were written under other options.
- `catalog`: creating, opening and dropping tables.

Writing:

- `file_writer`: rows to data files.
- `version_set`: the current version, its commits and its pins.
- `commit`: the metadata files of one commit.

Reading:

- `file_cache`: what is kept of the files that have been read.
- `file_reader`: the rows of one data file.
- `key_search`: finding keys in one data file.
- `dead_rows`: a bucket's deletion vectors.
- `key_ranges`: walking sorted runs side by side.
- `bucket_reader`: merging one bucket's files, for scans and compactions.
- `bucket_lookup`: the rows of given keys in one bucket.
- `tags`: Paimon's tag files.
- `time_travel`: the version that an `as_of` names.

Upkeep:

- `picking`: which files to compact.
- `compaction`: rewriting them, and lifts.
- `outdated`: the files that Iceberg's readers would misread until they are rewritten.
- `expiry`: removing old snapshots and orphans.
- `leftovers`: rewriting the files that hold deleted values, for a purge.
- `erasure`: removing all that came before a purge.
- `damage`: finding files that cannot be read, and going on without them.
- `check`: verifying a table against the format's rules.
"""
