"""A PostgreSQL server and a daemon that mirrors it, with their clocks and the check of their rows."""

import os
import re
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import csv

from benchmarks.profiling import profiled
from benchmarks.run import Figures
from tests.support.daemon import Daemon
from tests.support.postgres import Postgres, find_programs, mirrored

SOURCE = "/v1/sources/bench"
PATIENCE_S = 600
_POLL_S = 0.05


@dataclass(frozen=True)
class Options:
    folder: Path
    scale: float
    seconds: int
    clients: int
    profile: Path | None

    def scaled(self, count: int) -> int:
        return max(1, round(count * self.scale))


@dataclass
class Cost:
    seconds: float = 0.0
    rtd_cpu_s: float = 0.0
    postgres_cpu_s: float = 0.0

    def of_rows(self, rows: float) -> Figures:
        return {"rows_per_s": rows / self.seconds, "rtd_cpu_s": self.rtd_cpu_s, "postgres_cpu_s": self.postgres_cpu_s}


@dataclass(frozen=True)
class Rig:
    options: Options
    postgres: Postgres
    connection: Any
    daemon: Daemon

    def sql(self, text: str) -> Any:
        return self.connection.execute(text)

    def count(self, table: str) -> int:
        return int(self.sql(f"SELECT count(*) FROM {table}").fetchone()[0])

    def settle(self) -> None:
        """Do now what PostgreSQL would otherwise do in the background, during a timing."""
        self.sql("VACUUM ANALYZE")
        self.sql("CHECKPOINT")

    @contextmanager
    def measuring(self, name: str) -> Iterator[Cost]:
        """The cost is filled in when the block ends."""
        cost = Cost()
        daemon = self.daemon.process.pid
        server = int((self.postgres.folder / "data/postmaster.pid").read_text().split()[0])
        with profiled(self.options.profile, f"mirror-{name}", daemon):
            rtd_cpu_s = _cpu_s(daemon)
            postgres_cpu_s = _cpu_s(server)
            began = time.perf_counter()
            yield cost
            cost.seconds = time.perf_counter() - began
            cost.rtd_cpu_s = _cpu_s(daemon) - rtd_cpu_s
            cost.postgres_cpu_s = _cpu_s(server) - postgres_cpu_s

    def mirror(self, **settings: list[str]) -> None:
        """Add the source, and wait until every table's copy is committed and follows the stream."""
        self.daemon.http.put(SOURCE, json={"type": "postgres", "url": self.postgres.url(), **settings}).ok()
        self.wait_for(0)

    def log_end(self) -> int:
        """An LSN that a mirror reaches once it has all that is committed now."""
        self.sql("SELECT pg_logical_emit_message(true, 'bench', '')")
        return int(self.sql("SELECT pg_current_wal_flush_lsn() - '0/0'").fetchone()[0])

    def has_reached(self, lsn: int) -> bool:
        """Whether every table follows the stream, and has the changes from before this LSN."""
        source = self.daemon.http.get(SOURCE).ok()
        if source["state"] == "stopped":
            raise RuntimeError(source["last_error"])
        return source["state"] == "following" and not source["stale"] and (source["position_number"] or 0) >= lsn

    def wait_for(self, lsn: int) -> None:
        self._wait_until(lambda: self.has_reached(lsn))

    def wait_for_rows(self, count: int) -> None:
        """Wait until the source has written this many changes, which it says at once. The daemon may be starting.

        Its position would come later, since that waits for the next look at the catalog.
        """

        def has_written() -> bool:
            try:
                reply = self.daemon.http.get(SOURCE)
            except ConnectionRefusedError:
                return False
            return bool(reply.status == 200 and reply.json["rows"] >= count)

        self._wait_until(has_written)

    def _wait_until(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_S
        while not condition():
            if time.monotonic() > deadline:
                raise TimeoutError(f"the mirror is still behind: {self.daemon.http.get(SOURCE).ok()}")
            time.sleep(_POLL_S)

    def pgbench(self, seconds: int) -> tuple[int, float]:
        """Run it at full speed. Returns the rows that it changed, and how many of them in a second."""
        with self.postgres.pgbench("--no-vacuum", "--client", self.options.clients, "--time", seconds) as process:
            output = process.communicate()[0]
        if process.returncode:
            raise RuntimeError(output)
        # Each transaction updates three rows and inserts one.
        transactions = int(re.findall(r"actually processed: (\d+)", output)[0])
        return 4 * transactions, 4 * float(re.findall(r"tps = ([\d.]+)", output)[0])

    @contextmanager
    def exported(self, table: str, form: str) -> Iterator[Path]:
        """A file into which psql has copied the table."""
        path = self.options.folder / "exported"
        command = f"COPY {table} TO STDOUT (FORMAT {form})"
        psql = [find_programs() / "psql", "--no-psqlrc", "--quiet", "--output", path, "--command", command]
        subprocess.run([*psql, self.postgres.url()], env={}, check=True)
        yield path
        path.unlink()

    def check(self, table: str) -> None:
        """Compare every value with psql's export, which shares no code with the mirror."""
        ours = mirrored(self.daemon.http, table)
        with self.exported(f"(SELECT * FROM {table})", "csv") as path:
            theirs = csv.read_csv(
                path,
                read_options=csv.ReadOptions(column_names=ours.schema.names),
                convert_options=csv.ConvertOptions(
                    column_types=ours.schema,
                    true_values=["t"],
                    false_values=["f"],
                    null_values=[""],
                    strings_can_be_null=True,
                ),
            )
        if _in_order(ours).columns != _in_order(theirs).columns:
            raise RuntimeError(f"{table} differs: it has {len(ours):,} rows in rtd and {len(theirs):,} in PostgreSQL")


@contextmanager
def rigged(options: Options, **settings: str) -> Iterator[Rig]:
    """The settings are the daemon's."""
    # A server that root starts runs as `nobody`, who may be unable to reach the scratch folder.
    with (
        Postgres(options.folder if os.geteuid() else None, TimeZone="UTC") as postgres,
        postgres.connect() as connection,
        Daemon(options.folder, commit_interval=None, **settings) as daemon,
    ):
        try:
            yield Rig(options, postgres, connection, daemon)
        except Exception:
            print(f"The daemon's log ends:\n{daemon.log[-4000:]}", file=sys.stderr)
            raise


def _in_order(rows: pa.Table) -> pa.Table:
    return rows.sort_by([(name, "ascending") for name in rows.schema.names])


def _cpu_s(pid: int) -> float:
    """The CPU time of a process and its children, those that have ended included."""
    while True:
        children = _children(pid)
        try:
            ticks = sum(map(_cpu_ticks, [pid, *children]))
        except (FileNotFoundError, ProcessLookupError):
            continue  # A child has ended meanwhile, and its time has gone to its parent.
        return ticks / os.sysconf("SC_CLK_TCK")


def _children(pid: int) -> list[int]:
    return list(map(int, Path(f"/proc/{pid}/task/{pid}/children").read_text().split()))


def _cpu_ticks(pid: int) -> int:
    return sum(map(int, Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:15]))
