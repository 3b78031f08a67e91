"""Which daemon may write a table. Storage decides, since a claim and a release are each a snapshot.

A *tenure* is one run of one daemon as a table's owner, and its name serves as the fencing token of that daemon's
commits. The daemon makes a log under that name before it claims the table. So a state directory may go on with a table
exactly if it has the log that the latest snapshot names. Each start of a daemon claims a new tenure, which fences out
any copy of the directory.

The name is an epoch, which rises with each claim, and a *claimant*, which is a random id that a running table makes up.
By that id the table knows a claim of its own, even one whose reply was lost. Taking a new id gives the tenure up.
"""

import logging
from dataclasses import dataclass

from rtd.errors import ConflictError, UnsupportedError
from rtd.lake.expiry import hold_snapshots_from
from rtd.lake.version import FLOOR_PROPERTY, OWNER_NAME_PROPERTY, TENURE_PROPERTY, Edit
from rtd.lake.version_set import VersionSet
from rtd.wal import DiskFullError, LogName, Logs

logger = logging.getLogger(__name__)

_VERSION = "1"
_VERSION_PROPERTY = "rtd.version"
_OWNER_PROPERTY = "rtd.owner"
_EPOCH_PROPERTY = "rtd.epoch"


@dataclass(frozen=True)
class Unowned:
    """The first daemon to write will own the table."""

    log: None = None


@dataclass(frozen=True)
class Foreign:
    """Another daemon owns the table, or one whose state directory is lost."""

    owner: str | None
    log: None = None


@dataclass(frozen=True)
class Inherited:
    """We have the log of an earlier run. Its rows may be read and committed, but new ones need a new tenure."""

    log: LogName


@dataclass(frozen=True)
class Owned:
    """The latest snapshot names the tenure of this run."""

    log: LogName


Ownership = Unowned | Foreign | Inherited | Owned


def check_free(ownership: Ownership, table: str) -> None:
    """Refuse a table that another daemon owns."""
    if isinstance(ownership, Foreign):
        raise ConflictError(
            f"table {table} is owned by the daemon at {ownership.owner}; "
            f"stop that one, or if it or its state directory is gone, run `rtd takeover {table}`"
        )


def check_version(versions: VersionSet) -> None:
    if versions.version.properties.get(_VERSION_PROPERTY, _VERSION) != _VERSION:
        raise UnsupportedError(f"table {versions.name} is read-only for rtd: a newer rtd has written to it")


def check_writable(versions: VersionSet) -> None:
    check_version(versions)
    if obstacle := versions.write_obstacle():
        raise UnsupportedError(f"table {versions.name} is read-only for rtd: {obstacle}")


async def resume(versions: VersionSet, logs: Logs, claimant: str) -> Ownership:
    """Get the ownership from the latest snapshot and the state directory, and set the table's other logs aside."""
    properties = versions.version.properties
    tenure = properties.get(TENURE_PROPERTY)
    owner = properties.get(OWNER_NAME_PROPERTY)
    ownership: Ownership = Unowned() if tenure is None else Foreign(owner)
    for name in await logs.names(versions.name):
        epoch, _, claimed_by = name.tenure.partition("-")
        if name.identity != versions.files.identity:
            await _set_aside_if_possible(logs, name, "the table has been dropped and created again")
        elif name.tenure == tenure:
            ownership = Owned(name) if claimed_by == claimant else Inherited(name)
        elif not epoch.isdecimal() or int(epoch) <= _epoch(versions):
            await _set_aside_if_possible(logs, name, f"the table has since been claimed by {owner or 'another daemon'}")
        else:  # A claim whose outcome was unknown can still land, so an empty log must wait for it.
            await logs.set_aside(name, "storage has no record of its claim", keep_empty=True)
    return ownership


async def _set_aside_if_possible(logs: Logs, name: LogName, reason: str) -> None:
    """No snapshot can name this log again, so on a full disk it is safe to leave it for a later session."""
    try:
        await logs.set_aside(name, reason)
    except DiskFullError as error:
        logger.error("%s. It may hold acknowledged rows that are not in the table, since %s", error, reason)


async def claim(versions: VersionSet, logs: Logs, claimant: str) -> None:
    """Begin a tenure, whoever has the table. All that our former tenure logged must be committed and trimmed."""
    check_writable(versions)
    await versions.check_not_dropped()
    base = versions.version
    epoch = _epoch(versions) + 1
    tenure = f"{epoch}-{claimant}"
    await logs.create(LogName(versions.name, versions.files.identity, tenure))
    if FLOOR_PROPERTY not in base.properties:
        await hold_snapshots_from(versions.files, base.id + 1)
    properties = {
        _VERSION_PROPERTY: _VERSION,
        _OWNER_PROPERTY: logs.id,
        OWNER_NAME_PROPERTY: logs.owner_name,
        TENURE_PROPERTY: tenure,
        _EPOCH_PROPERTY: str(epoch),
        FLOOR_PROPERTY: str(base.offsets.floor),
    }
    # Paimon has no kind of snapshot for this. An empty compaction changes no row, and streaming readers skip it.
    await versions.commit(base, Edit("COMPACT", properties=properties))


async def release(versions: VersionSet, logs: Logs, log: LogName, oldest_published: int | None) -> None:
    """End a tenure, all of whose rows are committed and trimmed.

    Other engines may then expire our snapshots, but not from `oldest_published` on, which Iceberg's metadata names.
    """
    properties = dict.fromkeys((_OWNER_PROPERTY, OWNER_NAME_PROPERTY, TENURE_PROPERTY))
    await versions.commit(versions.version, Edit("COMPACT", properties=properties))
    await logs.set_aside(log, "its tenure has ended")
    await hold_snapshots_from(versions.files, oldest_published or versions.version.id)


def _epoch(versions: VersionSet) -> int:
    return int(versions.version.properties.get(_EPOCH_PROPERTY, 0))
