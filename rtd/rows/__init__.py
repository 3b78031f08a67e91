"""Work on rows in memory: changes, key order, routing and merge engines. No I/O."""
