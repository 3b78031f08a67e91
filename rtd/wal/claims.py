"""Telling a table that a state directory has claimed from a later one of the same name."""

from functools import partial

from rtd.wal.logs import Logs


async def has_claimed(logs: Logs, table: str, identity: str) -> bool:
    """Whether this state directory has ever made a log for this very table."""
    state = logs._state
    return identity in await logs._runtime.block(partial(state.disk.names, state.folder(table)))
