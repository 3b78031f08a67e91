"""Keeping a process's resident memory close to what it really uses.

The budget counts live bytes, but allocators hold on to freed ones. That is quick, and harmless while there is room.
"""

import ctypes
import gc
import os
import platform
import sys
from functools import cache
from pathlib import Path

import anyio
import pyarrow as pa

from rtd.runtime import Runtime
from rtd.units import MIB

_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3
_M_ARENA_MAX = -8
_PR_SET_THP_DISABLE = 41
_STATM = Path("/proc/self/statm")
_PROCESS_BYTES = 200 * MIB  # The interpreter and its libraries.
_INTERVAL_S = 0.25
_RARER_FULL_COLLECTIONS = 100


def tune_malloc() -> None:
    """Give all threads one heap, which keeps a bounded amount of freed memory for the next batch.

    By default glibc gives each thread its own. Those either never shrink, or shrink and fault in again for each batch.
    """
    if libc := _glibc():
        for parameter, value in ((_M_ARENA_MAX, 1), (_M_MMAP_THRESHOLD, 4 * MIB), (_M_TRIM_THRESHOLD, 32 * MIB)):
            libc.mallopt(parameter, value)


async def return_unused(runtime: Runtime, budget_bytes: int) -> None:
    """Have the allocators give freed memory back whenever the process outgrows its budget. Linux only.

    Below the budget, full garbage collections are made rare, since with 500 tables each stops it for a quarter second.
    """
    young, middle, old = gc.get_threshold()
    while sys.platform == "linux":
        await anyio.sleep(_INTERVAL_S)
        resident_bytes = _resident_bytes()
        gc.set_threshold(young, middle, old if resident_bytes > budget_bytes else _RARER_FULL_COLLECTIONS * old)
        if resident_bytes > budget_bytes:
            _refuse_huge_pages()
        if resident_bytes > budget_bytes + _PROCESS_BYTES:
            await runtime.compute(_release)


def _refuse_huge_pages() -> None:
    """Arrow's allocator asks for them. They make upserts a little faster, but one small buffer keeps 2 MiB resident."""
    if libc := _glibc():
        libc.prctl(_PR_SET_THP_DISABLE, *map(ctypes.c_ulong, (1, 0, 0, 0)))


def _release() -> None:
    pa.default_memory_pool().release_unused()
    if libc := _glibc():
        libc.malloc_trim(0)


@cache
def _glibc() -> ctypes.CDLL | None:
    return ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def _resident_bytes() -> int:
    return int(_STATM.read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
