"""Writes single rows from several tasks, and follows them, until its input ends. Each row must arrive once.

The argument is a daemon's URL. That daemon may be replaced meanwhile.
"""

import asyncio
import itertools
import sys

import rtd


async def main():
    numbers = itertools.count()
    acknowledged = {}
    followed = {}
    input_ended = asyncio.create_task(asyncio.to_thread(sys.stdin.read))

    async def write(table):
        while not input_ended.done():
            number = next(numbers)
            result = await table.write({"n": number})
            acknowledged[result.offset - 1] = number
        await table.write({"n": -1})

    async def follow(table, writers):
        """Each writer ends with a -1."""
        async for batch in table.changes(0):
            for row in batch.to_pylist():
                if row["n"] == -1:
                    writers -= 1
                else:
                    followed[row["_offset"]] = row["n"]
            if writers == 0:
                return

    async with rtd.connect(sys.argv[1]) as db:
        table = db.table("numbers")
        await asyncio.gather(follow(table, 8), *(write(table) for _ in range(8)))
        stored = (await table.read("n >= 0"))["n"].to_pylist()

    assert sorted(stored) == list(range(next(numbers)))
    assert followed == acknowledged
    print("done")


asyncio.run(main())
