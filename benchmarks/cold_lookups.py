"""A program that times the first lookup of newly opened databases.

A released commit's Python runs it too, so it imports nothing from the benchmarks. It takes a folder and a table.
It reads a pickled list of key lists, and writes a pickled list with the seconds and the rows of each lookup.
"""

import asyncio
import pickle
import sys
import time
from typing import Any

import pyarrow as pa

import rtd


async def look_up(folder: str, table_name: str, ids: list[int]) -> tuple[float, list[dict[str, Any]]]:
    keys = pa.record_batch({"id": ids})
    async with rtd.open(folder) as db:
        table = db.table(table_name)
        await table.describe()
        began = time.perf_counter()
        found = await table.lookup(keys)
        return time.perf_counter() - began, found.to_pylist()


async def main(folder: str, table_name: str) -> None:
    picks = pickle.loads(sys.stdin.buffer.read())
    sys.stdout.buffer.write(pickle.dumps([await look_up(folder, table_name, ids) for ids in picks]))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
