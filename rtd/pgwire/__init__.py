"""PostgreSQL's protocol, so that its drivers and tools can read and write rtd's tables.

Read in this order, which is the way that a client takes:

1. `host` has the limits and all that sessions share, and `server` accepts clients.
2. `connection` bounds one socket, `messages` are its bytes, and `startup` logs the client in.
3. `session` answers each message, and `errors` words what went wrong.
4. `lexer` cuts a query into statements, and `commands` recognises those that concern the session.
5. `executor` carries them out. It keeps the `settings`, the `transaction` and the `portals`, and leaves COPY to
   `copying`.
6. `dialect` translates all other SQL. It knows the session as a `context`, and asks the `catalog` about PostgreSQL's
   own tables.
7. `types` are PostgreSQL's, and `values` encodes and decodes them.
"""
