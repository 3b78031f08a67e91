"""The Python API: one set of classes over a transport, which is HTTP here and the engine in `rtd.embedded`.

A call goes from `Table` through the `Session`, which tries again, to the `Transport`, which makes one attempt.

To add an operation on a table, write a method of `Table` that names the route and the engine's method in a
`TableCall`, and list it in `BlockingTable`. Both of those must exist, and the transports then need no change.
"""
