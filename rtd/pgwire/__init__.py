"""PostgreSQL's protocol, so that its drivers and tools can read and write rtd's tables.

`server` accepts each client as a `connection`, which carries `messages`. After `startup`, a `session` answers them.
It cuts a query into statements with the `lexer`, recognises its own `commands`, and has the `executor` carry them out.
That keeps the session's `settings`, its `transaction` and its `portals`, and hands COPY to `copying` and all other
SQL to `dialect`, which knows the session as a `context` and asks the `catalog` about PostgreSQL's own tables.
`values` encodes the `types`, `errors` words what went wrong, and `host` has the limits and all that sessions share.
"""
