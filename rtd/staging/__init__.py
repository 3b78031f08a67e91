"""Changes to a whole table, which are staged beside it while writes go on, and then swapped in by one snapshot.

Read the modules in this order:

- `change`: what every such change offers to the engine, which drives it.
- `area`: the staged files, which no snapshot names yet.
- `matching`: where the rows that meet a condition lie in one bucket.
- `removal`: a table's files without those rows.
- `deleting`: deletes by condition, truncates and the expiry of partitions.
- `replacement`: new rows in the place of old ones.
- `reloading`: new rows under a new schema, in the place of all.
- `copying`: a table's rows in another number of buckets.
- `restoring`: the rows of an earlier snapshot.
"""
