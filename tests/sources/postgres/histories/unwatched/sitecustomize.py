"""Python loads this as a daemon starts, if this folder is on its path. It switches off the watch on the catalog.

No table is then compared with the catalog, so a mirror learns of a migration only from the stream. The looks themselves
go on. Without them the source's position would stand still, and it would never claim that a table is up to date.
"""

from unittest import mock

from rtd.sources.postgres.replica import Replica


async def ignore_migrations(replica, upstream, look):
    pass


mock.patch.object(Replica, "_migrate", ignore_migrations).start()
