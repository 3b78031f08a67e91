"""Who may write a table. Storage decides: a claim and a release are each a snapshot.

A *tenure* is one run of one daemon as a table's owner. Its log lies in a folder of that name, made before the claim.
So a state directory may go on with a table exactly if it has the folder that the latest snapshot names. Each restart
claims a new tenure, which turns away any copy of the directory.
"""

import logging
from functools import partial
from pathlib import Path

from rtd.engine.log import Log, segment_paths
from rtd.engine.shared import Shared
from rtd.engine.state import HISTORY
from rtd.errors import ConflictError, UnsupportedError
from rtd.lake.expiry import hold_snapshots_from
from rtd.lake.version import FLOOR_PROPERTY, OWNER_NAME_PROPERTY, TENURE_PROPERTY, Edit
from rtd.lake.versions import CommitPolicy, VersionSet

logger = logging.getLogger(__name__)

_VERSION = "1"
_VERSION_PROPERTY = "rtd.version"
_OWNER_PROPERTY = "rtd.owner"
_EPOCH_PROPERTY = "rtd.epoch"


class Ownership:
    def __init__(self, table: VersionSet, shared: Shared) -> None:
        self.log: Log | None = None
        self.losses = 0
        """How often a log with rows in it has been set aside."""
        self._table, self._shared, self._state = table, shared, shared.state
        self._folder = shared.state.folder(table.name, table.files.identity)
        self._claimed = ""
        """The tenure that this run last asked for, whether or not it has heard back."""
        self._claiming: str | None = None

    @property
    def is_ours(self) -> bool:
        """Whether this run holds the table, and so may add to the log."""
        return self.log is not None and self.log.folder.name == self._claimed

    @property
    def policy(self) -> CommitPolicy:
        return CommitPolicy(self.log.folder.name if self.log else None, rebases=False)

    @property
    def owner(self) -> str | None:
        return self._table.version.properties.get(OWNER_NAME_PROPERTY)

    @property
    def _epoch(self) -> int:
        return int(self._table.version.properties.get(_EPOCH_PROPERTY, 0))

    def check_free(self) -> None:
        # Our own claim shows in the version a moment before its log is open.
        if self.log is None and self._table.version.properties.get(TENURE_PROPERTY) not in (None, self._claiming):
            raise ConflictError(
                f"table {self._table.name} is owned by the daemon at {self.owner}; "
                f"stop that one, or if it or its state directory is gone, run `rtd takeover {self._table.name}`"
            )

    def check_version(self) -> None:
        if self._table.version.properties.get(_VERSION_PROPERTY, _VERSION) != _VERSION:
            raise UnsupportedError(f"table {self._table.name} is read-only for rtd: a newer rtd has written to it")

    def check_writable(self) -> None:
        self.check_version()
        if obstacle := self._table.write_obstacle():
            raise UnsupportedError(f"table {self._table.name} is read-only for rtd: {obstacle}")

    def renounce(self) -> None:
        """Take no more writes in this tenure. Claiming the next one shuts out any snapshot still on its way."""
        self._claimed = ""

    async def resume(self) -> None:
        """Open the log of the snapshot's tenure, if it is here, and put every other log of this name away."""
        self.close()
        table = self._table
        tenure = table.version.properties.get(TENURE_PROPERTY)
        for _, folder in await self._shared.runtime.block(lambda: list(self._state.logs(table.name))):
            epoch = folder.name.partition("-")[0]
            if folder == self._folder / str(tenure):
                self._open(folder)
            elif folder.parent != self._folder:
                await self.put_away(folder, "the table has been dropped and created again")
            elif not epoch.isdecimal() or int(epoch) <= self._epoch:
                await self.put_away(folder, f"the table has since been claimed by {self.owner or 'another daemon'}")
            else:  # A claim whose outcome was unknown can still land, so an empty folder must wait for it.
                await self.put_away(folder, "storage has no record of its claim", keep_empty=True)

    async def put_away(self, folder: Path, reason: str, keep_empty: bool = False) -> None:
        if self.log and self.log.folder == folder:
            self.close()
        self.losses += await put_away(self._shared, self._table.name, folder, reason, keep_empty)

    async def claim(self, force: bool = False) -> None:
        """Begin a tenure. Whatever the former one logged must be committed and trimmed."""
        table, former = self._table, self.log
        self.check_writable()
        if not force:
            self.check_free()
        await table.check_not_dropped()
        epoch = self._epoch + 1
        if not self._claimed.startswith(f"{epoch}-"):  # Asking again for the same one leaves no trail of folders.
            self._claimed = f"{epoch}-{table.files.runtime.uuid()}"
        tenure = self._claimed
        for folder in (HISTORY, tenure):
            await table.files.runtime.block(partial(self._state.disk.make_folder, self._folder / folder))
        if FLOOR_PROPERTY not in table.version.properties:
            await hold_snapshots_from(table.files, table.version.id + 1)
        properties = {
            _VERSION_PROPERTY: _VERSION,
            _OWNER_PROPERTY: self._state.id,
            OWNER_NAME_PROPERTY: self._state.owner_name,
            TENURE_PROPERTY: tenure,
            _EPOCH_PROPERTY: str(epoch),
            FLOOR_PROPERTY: str(table.version.offsets.floor),
        }
        self._claiming = tenure
        try:
            await table.commit(table.version, Edit("COMPACT", properties=properties))
        finally:
            self._claiming = None
        self.close()
        self._open(self._folder / tenure)
        if former:
            await self.put_away(former.folder, "its tenure has ended")

    async def release(self) -> None:
        if self.log:
            table, folder = self._table, self.log.folder
            properties = dict.fromkeys((_OWNER_PROPERTY, OWNER_NAME_PROPERTY, TENURE_PROPERTY))
            await table.commit(table.version, Edit("COMPACT", properties=properties))
            await self.put_away(folder, "its tenure has ended")
            await hold_snapshots_from(table.files, table.version.id)

    def close(self) -> None:
        if self.log:
            self.log.close()
        self.log = None

    def _open(self, folder: Path) -> None:
        self.log = Log(folder, self._state.disk, self._shared.runtime, self._shared.space)


async def put_away(shared: Shared, table: str, folder: Path, reason: str, keep_empty: bool = False) -> bool:
    """Remove an empty log, and set any other aside. Returns whether it did the latter."""
    state, block = shared.state, shared.runtime.block
    if await block(partial(segment_paths, state.disk, folder)):
        target = await block(partial(state.set_aside, table, folder))
        logger.error(
            "set a log of %s aside, because %s. It may hold acknowledged rows that are not in the table. "
            "It is now at %s, and `rtd log export` gets its rows out",
            *(table, reason, target),
        )
        return True
    if not keep_empty:
        await block(partial(state.disk.remove, folder))
    return False
