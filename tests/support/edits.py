"""Short ways to insert and revise rows in tests."""

from contextlib import ExitStack, asynccontextmanager
from unittest.mock import patch

import anyio

from rtd.engine.edits import Revision
from rtd.engine.gathering import Gathering


async def as_stream(batches, pause_s=0):
    for batch in batches:
        await anyio.sleep(pause_s)
        yield batch


def revising(*batches, removes=None, pause_s=0):
    """A revision that is the same for every view."""

    @asynccontextmanager
    async def revise(_):
        yield Revision(as_stream(batches, pause_s), removes)

    return revise


def staging_everything(is_on=True):
    """In the block, each batch of an edit counts as more than a request holds, and is staged as a piece of its own."""
    stack = ExitStack()
    if is_on:
        piece = Gathering._piece
        stack.enter_context(patch.object(Gathering, "_piece", lambda gathering, _: piece(gathering, 0)))
    return stack
