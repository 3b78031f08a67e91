"""Measure a PostgreSQL mirror. A wrong result or a passed bound on memory fails the run.

PostgreSQL, pgbench, rtd and this program share the machine. Each part has a new server and a new daemon, and both keep
their defaults unless a line says otherwise. So `fsync` and `synchronous_commit` are on.
"""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.mirror import copies, idle, streams
from benchmarks.mirror.rig import Options
from benchmarks.report import hardware, shown
from benchmarks.run import Figures
from benchmarks.targets import Line

_PARTS = {
    "copy": copies.accounts,
    "wide": copies.mixed_types,
    "lag": streams.lag,
    "backlog": streams.backlog,
    "transaction": streams.large_transaction,
    "idle": idle.many_tables,
    "partitions": idle.many_partitions,
}


def _cpu(name: str) -> tuple[Line, ...]:
    return Line("  CPU time of rtd", f"{name}.rtd_cpu_s"), Line("  CPU time of PostgreSQL", f"{name}.postgres_cpu_s")


def _idle(measure: str, name: str, target: tuple[str, float] | None = None) -> tuple[Line, ...]:
    return (
        Line(measure, f"{name}.core_percent", target=target),
        Line("  rtd's share", f"{name}.rtd_core_percent"),
        Line("  The first copy", f"{name}.copy_s"),
    )


_LINES = (
    Line("Copy of pgbench_accounts", "copy.rows_per_s", "copy.psql_rows_per_s", "COPY into a file", ("≥", 1 / 3)),
    *_cpu("copy"),
    Line("  Verifying it", "verify.rows_per_s", "copy.psql_rows_per_s", "COPY into a file"),
    Line("  Another table's worst lag during a new copy", "beside.worst_ms"),
    Line("Copy of 12 columns of mixed types", "wide.rows_per_s", "wide.psql_rows_per_s", "COPY into a file"),
    *_cpu("wide"),
    Line("pgbench's changes with a mirror", "lag.rows_per_s", "lag.alone_rows_per_s", "without"),
    Line("  Lag, median", "lag.median_ms"),
    Line("  Lag, p99", "lag.p99_ms"),
    Line("  Lag, worst", "lag.worst_ms"),
    Line("  In the last tenth, median", "late.median_ms"),
    Line("  In the last tenth, p99", "late.p99_ms"),
    *_cpu("lag"),
    Line("Draining a backlog", "backlog.rows_per_s", "backlog.pgbench_rows_per_s", "pgbench", ("≥", 3)),
    *_cpu("backlog"),
    Line("The same, synchronous_commit off", "unsynced.rows_per_s", "unsynced.pgbench_rows_per_s", "pgbench"),
    *_cpu("unsynced"),
    Line(
        f"{streams.BUDGET_MIB} MiB: peak with ten times that in a transaction",
        "transaction.peak_mib",
        target=("≤", streams.BUDGET_MIB + 400),
    ),
    Line("  Its rate", "transaction.rows_per_s"),
    *_cpu("transaction"),
    *_idle(f"{idle.TABLES} idle tables, rtd and PostgreSQL", "idle", ("<", 5)),
    *_idle(f"An idle table of {idle.PARTITIONS:,} partitions", "partitions"),
)


def main() -> int:
    parser = _parser()
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.only if name not in _PARTS]:
        parser.error(f"{unknown[0]!r} is not one of {', '.join(_PARTS)}")
    if not (arguments.scale > 0 and arguments.seconds > 0 and arguments.clients > 0):
        parser.error("--scale, --seconds and --clients must be positive")
    print(f"{hardware()}. PostgreSQL has fsync and synchronous_commit on.")
    if arguments.scale != 1 or arguments.seconds < parser.get_default("seconds"):
        print("The targets are not meant for a run of this size.")
    arguments.scratch.mkdir(parents=True, exist_ok=True)
    figures: Figures = {}
    for name in arguments.only:
        with tempfile.TemporaryDirectory(prefix="mirror-", dir=arguments.scratch) as scratch:
            folder = Path(scratch).absolute()
            options = Options(folder, arguments.scale, arguments.seconds, arguments.clients, arguments.profile)
            measured = _PARTS[name](options)
        print("", *(_row(line, measured) for line in _LINES if line.figure in measured), sep="\n", flush=True)
        figures |= measured
    peaks = (line for line in _LINES if line.figure.endswith("peak_mib") and line.figure in figures)
    return 1 if any(line.verdict(figures) == "MISSED" for line in peaks) else 0


def _row(line: Line, figures: Figures) -> str:
    text = f"{line.measure:<52}{shown(figures, line.figure):<20}"
    if line.base:
        text += f"{line.value(figures):.2f} times {line.against} ({shown(figures, line.base)})  "
    if line.target:
        text += f"target {line.target[0]} {line.target[1]:.3g}: {line.verdict(figures)}"
    return text.rstrip()


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.mirror", description=__doc__)
    add = parser.add_argument
    every = ",".join(_PARTS)
    add("--only", type=lambda text: text.split(","), default=every, metavar="NAME,...", help="of %(default)s")
    add("--scale", type=float, default=1.0, metavar="X", help="multiplies the number of rows")
    add("--seconds", type=int, default=30, metavar="S", help="of pgbench, and of idling (%(default)s)")
    add("--clients", type=int, default=4, metavar="N", help="pgbench's (%(default)s)")
    add("--profile", type=Path, metavar="DIR", help="record rtd's process with py-spy")
    # Not the system's temporary folder, which may be in memory, where fsync is free.
    add("--scratch", type=Path, default="build/bench", metavar="DIR", help="a folder on the disk (%(default)s)")
    return parser


if __name__ == "__main__":
    sys.exit(main())
