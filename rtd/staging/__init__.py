"""Changes to a whole table, which are staged beside it while writes go on, and then swapped in by one snapshot.

Read the modules in this order:

- `change`: what every such change offers to the engine, which drives it.
- `area`: the staged files, which no snapshot names yet.
- `matching`: where the rows that meet a condition lie in one bucket.
- `removal`: a table's files without those rows.
- `deleting`: deletes by condition, truncates and the expiry of partitions.
- `joining`: staged files beside a table's own, and the old rows that they displace.
- `replacement`: new rows in the place of old ones.
- `inserting`: more rows than the log takes at once, on top of the old ones.
- `revising`: exact rows for some keys, or an append table's old rows that meet a condition, for SQL's changes.
- `reloading`: new rows under a new schema, in the place of all.
- `copying`: a table's rows in another number of buckets.
- `restoring`: the rows of an earlier snapshot.
"""
