"""A real `rtd serve`, and a client of it."""

import asyncio
import os
import re
import signal
import sys
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

import rtd
from benchmarks.model import Model
from benchmarks.run import TABLE
from tests.support.daemon import Daemon
from tests.support.releases import RELEASES, Release, install

_QUIET_S = 0.2
_QUIET_TICKS_MAX = 1
_SETTLE_S_MAX = 120


@dataclass(frozen=True)
class Served:
    daemon: Daemon
    db: rtd.Database

    @property
    def pid(self) -> int:
        return int(self.daemon.process.pid)

    @property
    def peak_mib(self) -> float:
        if (peak_mib := peak_mib_of(self.pid)) is None:
            raise RuntimeError("rtd serve has ended")
        return peak_mib

    @property
    def cpu_s(self) -> float:
        """The CPU time of all its threads so far."""
        return self._cpu_ticks() / os.sysconf("SC_CLK_TCK")

    async def create(self, model: Model, name: str = TABLE) -> rtd.Table:
        return await self.db.create_table(name, model.key.schema, primary_key=model.key.names)

    async def load(self, model: Model, rows: int, name: str = TABLE) -> rtd.Table:
        """A new table of committed rows, with no compaction still under way."""
        table = await self.create(model, name)
        await write_all(table, model.inserts(rows))
        await table.commit()
        await self.settle()
        return table

    async def settle(self) -> None:
        """Wait until the daemon uses next to no CPU time."""
        async with asyncio.timeout(_SETTLE_S_MAX):
            while True:
                before = self._cpu_ticks()
                await asyncio.sleep(_QUIET_S)
                if self._cpu_ticks() - before <= _QUIET_TICKS_MAX:
                    return

    def suspend(self) -> None:
        self.daemon.process.send_signal(signal.SIGSTOP)

    @contextmanager
    def resumed(self) -> Iterator[None]:
        """Let a suspended daemon run for as long as the block does."""
        self.daemon.process.send_signal(signal.SIGCONT)
        yield
        self.suspend()

    def stop(self) -> None:
        if status := self.daemon.stop():
            raise RuntimeError(f"rtd serve stopped with status {status}")

    def _cpu_ticks(self) -> int:
        user, system = Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[11:13]
        return int(user) + int(system)


def peak_mib_of(pid: int) -> float | None:
    """The kernel's own high-water mark of resident memory, or None if the process is ending."""
    found = re.search(r"VmHWM:\s*(\d+) kB", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) / 1024 if found else None


def baseline() -> Release:
    """The released commit that targets are set against. The first call on a machine installs it."""
    return install(RELEASES[0])


@asynccontextmanager
async def serve(
    folder: Path, env: Mapping[str, str] | None = None, release: Release | None = None, **settings: str
) -> AsyncIterator[Served]:
    """With rtd's defaults but for `settings`. The block ends with `kill -9`, unless `stop` came first."""
    with Daemon(folder, env=env, release=release, commit_interval=None, **settings) as daemon:
        try:
            async with rtd.connect(daemon.url, token="") as db:
                yield Served(daemon, db)
        except Exception:
            print(f"The daemon's log ends:\n{daemon.log[-4000:]}", file=sys.stderr)
            raise


async def write_all(table: rtd.Table, batches: Iterable[pa.RecordBatch]) -> None:
    for batch in batches:
        await table.write(batch)


async def check_table(table: rtd.Table, model: Model, *, committed: bool = True) -> None:
    """By default against what other engines would see."""
    async with table.scan(committed=committed) as batches:
        await model.check_stream(batches)
