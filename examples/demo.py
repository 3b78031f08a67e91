"""rtd in five steps: write, read before any commit, crash, read again, commit. Each step checks what it shows."""

import asyncio
import random
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from pathlib import Path

import rtd

Orders = dict[int, dict[str, object]]


class Daemon:
    """`rtd serve` on a free port. It commits only when asked, so that the demo can show both states."""

    def __init__(self, folder: Path) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._address = f"127.0.0.1:{probe.getsockname()[1]}"
        self.url = f"http://{self._address}"
        self._folder = folder

    def start(self) -> None:
        log = self._folder / "daemon.log"
        places = ["--warehouse", str(self._folder / "warehouse"), "--state-dir", str(self._folder / "state")]
        command = [sys.executable, "-m", "rtd", "serve", *places, "--listen", self._address, "--commit-interval", "1h"]
        with log.open("ab") as output:
            self.process = subprocess.Popen(command, stdout=output, stderr=output)
        deadline = time.monotonic() + 60
        while not self._is_ready():
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"the daemon did not start:\n{log.read_text()}")
            time.sleep(0.05)

    def kill(self) -> None:
        self.process.kill()
        self.process.wait()

    def _is_ready(self) -> bool:
        direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            direct.open(f"{self.url}/readyz", timeout=5).close()
        except OSError:
            return False
        return True


async def stream_changes(orders: rtd.Table, before: Orders, rounds: int) -> Orders:
    """Send upserts and deletes, and return the rows that they should leave."""
    generator = random.Random(rounds)
    expected = dict(before)
    upserts = 0
    deletes = 0
    for _ in range(rounds):
        keys = generator.sample(range(20_000), 1000)
        for key in keys:
            status = generator.choice(["new", "paid", "sent"])
            expected[key] = {"id": key, "status": status, "amount": generator.randrange(100, 100_000) / 100}
        upserts += (await orders.write([expected[key] for key in keys])).rows
        gone = generator.sample(sorted(expected), 100)
        deletes += (await orders.delete([{"id": key} for key in gone])).rows
        for key in gone:
            del expected[key]
    print(f"   {upserts:,} upserts and {deletes:,} deletes were acknowledged")
    return expected


async def show(orders: rtd.Table, expected: Orders, remark: str, *, committed: bool = False) -> None:
    rows = (await orders.read(committed=committed)).sort_by("id").to_pylist()
    seen = f"{'other engines see' if committed else 'rtd sees'} {len(rows):,} rows"
    if rows != [expected[key] for key in sorted(expected)]:
        sys.exit(f"FAILED: {seen}, which are not the {len(expected):,} that were expected")
    print(f"   {seen}, {remark}")


async def main(daemon: Daemon, folder: Path) -> None:
    async with rtd.connect(daemon.url) as db:
        print("2. Stream changes into a primary-key table")
        columns = {"id": "BIGINT", "status": "STRING", "amount": "DOUBLE"}
        orders = await db.create_table("orders", columns, primary_key=["id"])
        first = await stream_changes(orders, {}, rounds=30)

        print("3. Read them, before any commit")
        await show(orders, first, "exactly as written")
        await show(orders, {}, "since nothing is committed", committed=True)
        print(f"   get(id={min(first)}) gives {await orders.get(id=min(first))}")

        print("4. kill -9 the daemon, start it again, and read")
        daemon.kill()
        await asyncio.to_thread(daemon.start)
        await show(orders, first, "exactly as written")

        print("5. Stream some more, and commit")
        second = await stream_changes(orders, first, rounds=5)
        await show(orders, second, "exactly as written")
        snapshot_id = await orders.commit()
        await show(orders, second, "exactly as written", committed=True)
        if problems := await orders.check():
            sys.exit(f"FAILED: {problems}")
        table = folder / "warehouse" / "default.db" / "orders"
        print(f"   snapshot {snapshot_id} of the Paimon table in {table} passes the format's checks")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory(prefix="rtd-demo-") as name:
        daemon = Daemon(Path(name))
        print(f"1. Start a daemon at {daemon.url}")
        try:
            daemon.start()
            asyncio.run(main(daemon, Path(name)))
        finally:
            daemon.kill()
    print("Done. The folder was temporary; `rtd serve` keeps its tables in ./rtd-data.")
