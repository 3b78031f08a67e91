"""Paimon's bytes. Nothing here does I/O: each module turns values into bytes, or bytes into values.

A table is a tree of files. A snapshot names manifest lists, a list names manifests, and a manifest adds or deletes data
files. Read the modules in this order, which begins with the table and then goes down that tree.

What a table is:

- `types`: data types, their spellings and their Arrow forms.
- `kinds`: row kinds, and the names of system columns.
- `schema`: the schema file.
- `options`: the options that rtd honours, and their defaults.
- `retention` and `tagging`: those that expire rows and make tags as time passes. `option_values` parses all of these.
- `ages` and `date_patterns`: how old a partition or a row is.
- `definition`: the schema of a new table.
- `alteration`: the changes that an alter may make.
- `stored_rules`: the options that stored files rely on, which an alter may not change.
- `foreign_options`: what follows from each option that rtd does not honour.
- `support`: which tables rtd can read and write.
- `iceberg_rules` and `iceberg_files`: which tables, and which of their data files, Iceberg's readers can take.

Its files:

- `snapshot`: the snapshot file, and the file of real-time offsets.
- `manifests`: manifests and their lists.
- `stats`: the statistics of columns.
- `deletion_vectors`: the positions of dead rows, and the index manifest.
- `data_files`: writing a Parquet data file.
- `parquet`: reading one.

Where a row lies:

- `binary_row`: the serialized form of keys, partitions and statistics.
- `buckets`: the hash that gives a row its bucket, and the names of partitions' folders.

`json_files`, `avro` and `thrift` are the encodings beneath these, and `words` shows Arrow's buffers to NumPy.
"""
