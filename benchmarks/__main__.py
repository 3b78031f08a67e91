"""Measure rtd against its peers and floors. A wrong result or a passed bound on memory fails the run."""

import argparse
import json
import sys
import tempfile
from collections.abc import Collection
from functools import partial
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.parts import MEMORY_PARTS, PEER_NAMES, PEERS_IN_TARGETS, SPEED_PARTS, measure
from benchmarks.report import markdown
from benchmarks.run import Run
from benchmarks.targets import LINES

_OUTPUT = Path("build/bench")


def main() -> int:
    options = _parser().parse_args()
    parts = frozenset(options.only or SPEED_PARTS)
    named = {peer for part in parts for peer in PEERS_IN_TARGETS.get(part, ())}
    chosen = options.peers or (named if options.only else ["all"])
    peers = [peer for peer in PEER_NAMES if peer in chosen or "all" in chosen]
    for folder in (options.scratch, options.markdown.parent, options.chart.parent, options.json.parent):
        folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix="run-", dir=options.scratch) as scratch:
        root = Path(scratch).absolute()
        run = Run(root, root / "current", parts, options.scale, options.peer_seconds, options.profile)
        figures, failures = measure(run, peers)
    options.json.write_text(json.dumps(figures, indent=2) + "\n")
    report = markdown(run, figures, failures)
    print(f"\n{report}")
    options.markdown.write_text(report)
    written = [options.markdown, options.json, *([options.chart] if draw(run, figures, options.chart) else [])]
    print(f"Wrote {', '.join(map(str, written))}", file=sys.stderr)
    peaks = (line for line in LINES if line.figure.endswith("peak_mib") and line.figure in figures)
    return 1 if failures or any(line.verdict(figures) == "MISSED" for line in peaks) else 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    add = parser.add_argument
    add(
        "--only",
        type=partial(_names, (*SPEED_PARTS, *MEMORY_PARTS)),
        metavar="NAME,...",
        help=f"of {', '.join(SPEED_PARTS)} (the default), and {', '.join(MEMORY_PARTS)}",
    )
    add(
        "--peers",
        type=partial(_names, (*PEER_NAMES, "all", "none")),
        metavar="NAME,...",
        help=f"of {', '.join(PEER_NAMES)}, or all or none; with --only, the default is those that its targets name",
    )
    add("--scale", type=_positive, default=1.0, metavar="X", help="multiplies the number of rows")
    add("--peer-seconds", type=_positive, default=40.0, metavar="S", help="when a peer stops upserting (%(default)s)")
    add("--profile", type=Path, metavar="DIR", help="record rtd's process with py-spy")
    add("--markdown", type=Path, default=_OUTPUT / "results.md", metavar="FILE", help="the tables (%(default)s)")
    add("--chart", type=Path, default=_OUTPUT / "results.svg", metavar="FILE", help="the chart (%(default)s)")
    add("--json", type=Path, default=_OUTPUT / "results.json", metavar="FILE", help="every figure (%(default)s)")
    # Not the system's temporary folder, which may be in memory, where fsync is free.
    add("--scratch", type=Path, default=_OUTPUT, metavar="DIR", help="a folder on the disk to measure (%(default)s)")
    return parser


def _names(known: Collection[str], text: str) -> list[str]:
    names = text.split(",")
    if unknown := [name for name in names if name not in known]:
        raise argparse.ArgumentTypeError(f"{unknown[0]!r} is not one of {', '.join(known)}")
    return names


def _positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


if __name__ == "__main__":
    sys.exit(main())
