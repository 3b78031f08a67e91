"""Seeded histories of migrations, writes and faults, after which a mirror must equal its source or say that it may not.

A `Group` is one PostgreSQL and one daemon, and its seed draws the faults that strike both. Each `History` in it has a
database and a mirror, and its seed draws the steps of its `Application`. rtd is seen only over HTTP.
"""


class Failure(Exception):
    """The mirror has broken a promise."""
