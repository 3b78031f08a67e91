"""What `rtd write` does: infer types if asked, check everything, and only then send.

`load` has the steps in order. `inputs` opens the files and chooses the reader for each. `creation` defines a new
table. `sending` keeps the checked rows and sends them so that a load can be resumed. `events` is the same load for
Debezium's change events, and `replacing` is the one that swaps its rows in at once.
"""
