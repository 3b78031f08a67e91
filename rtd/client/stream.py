"""An open stream of batches that any task may read or close."""

import asyncio
from collections.abc import Callable
from contextlib import AsyncExitStack
from dataclasses import replace
from typing import Self

import anyio
import pyarrow as pa

from rtd.client.transport import Batches, Opening
from rtd.errors import UnavailableError


class Stream:
    """A generator that has failed or been closed goes on to say that it is finished. This raises instead."""

    def __init__(self, source: Batches, stack: AsyncExitStack, on_close: Callable[["Stream"], None]) -> None:
        self._source = source
        self._stack = stack
        self._on_close = on_close
        self._turn = asyncio.Lock()
        self._step: anyio.CancelScope | None = None
        self._complete = self._ended = False

    @classmethod
    async def open(cls, opening: Opening, on_close: Callable[["Stream"], None]) -> Self:
        stack = AsyncExitStack()
        return cls(await stack.enter_async_context(opening), stack, on_close)

    @property
    def batches(self) -> Batches:
        return replace(self._source, batches=self)

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> pa.RecordBatch:
        async with self._turn:
            if not self._ended:
                with anyio.CancelScope() as self._step:
                    try:
                        return await anext(self._source.batches)
                    except BaseException as error:
                        self._complete = isinstance(error, StopAsyncIteration)
                        self._ended = True
                        raise
        if self._complete:
            raise StopAsyncIteration
        raise UnavailableError("the stream was closed or interrupted before its last row")

    async def aclose(self) -> None:
        self._ended = True
        if self._step is not None:
            self._step.cancel()
        with anyio.CancelScope(shield=True):
            async with self._turn:
                self._on_close(self)
                await self._stack.aclose()
