"""Work on rows in memory. Python decides for each batch, and Arrow and NumPy touch the rows. Nothing here does I/O.

Read the modules in this order, which is the one in which a row meets them:

- `batches`: the rows of a write, and joining, thinning and measuring record batches.
- `routing`: which partition and bucket each row belongs to.
- `order`: sorting by key.
- `merging`: how the versions of a key become one row.
- `keys`: finding keys among sorted keys.
- `evolution`: reading rows that were written under another schema.
"""
