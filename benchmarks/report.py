"""The figures as Markdown, padded so that it also reads well in a terminal."""

import math
import platform
import re
from collections import Counter
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path

from benchmarks.run import Figures, Run
from benchmarks.targets import LINES, SYSTEMS, Line
from rtd.runtime import CORES

_UNITS = {
    "requests_per_s": "requests/s",
    "requests_per_hour": "requests/h",
    "core_percent": "% of a core",
    "_per_s": "rows/s",
    "_ms": "ms",
    "_s": "s",
    "_kib": "KiB",
    "_mib": "MiB",
    "_rows": "rows",
    "_requests": "requests",
}
_COLUMNS = {
    "upserts_per_s": "Upserts",
    "upserted_rows": "Stopped after",
    "write_read_ms": "Write then read",
    "lookup_ms": "Warm lookup",
    "first_scan_s": "First full scan",
    "first_filtered_s": "First filtered scan",
}
_PACKAGES = {
    "lance": "pylance",
    "clickhouse": "chdb",
    "paimon": "pypaimon-rust",
    "duckdb": "duckdb",
    "delta": "deltalake",
}


def markdown(run: Run, figures: Figures, failures: Sequence[str]) -> str:
    lines = [line for line in LINES if line.figure in figures]
    verdicts = Counter(line.verdict(figures).lower() for line in lines if line.target)
    sections = [
        _conditions(run, figures),
        _table(["Measure", "rtd", "Against", "Ratio", "Target", "Result"], [_cells(line, figures) for line in lines]),
        f"Targets: {', '.join(f'{count} {verdict}' for verdict, count in verdicts.items()) or 'none measured'}.",
    ]
    systems = [system for system in SYSTEMS if any(f"{system}.{column}" in figures for column in _COLUMNS)]
    if len(systems) > 1:
        columns = [column for column in _COLUMNS if any(f"{system}.{column}" in figures for system in systems)]
        rows = [[SYSTEMS[name], *(shown(figures, f"{name}.{column}") for column in columns)] for name in systems]
        sections.append(_table(["System", *(_COLUMNS[column] for column in columns)], rows))
    if failures:
        sections.append(f"**FAILED: {', '.join(failures)}.**")
    return "\n\n".join(sections) + "\n"


def shown(figures: Figures, name: str) -> str:
    return f"{_rounded(figures[name])} {_unit(name)}" if name in figures else ""


def hardware() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    gib = int(re.findall(r"MemTotal:\s*(\d+)", Path("/proc/meminfo").read_text())[0]) / 2**20
    return f"{CORES} cores of {names[0] if names else platform.machine()}, {gib:.0f} GiB of memory"


def _conditions(run: Run, figures: Figures) -> str:
    packages = ["pyarrow", *(package for peer, package in _PACKAGES.items() if f"{peer}.upserts_per_s" in figures)]
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    text = f"{hardware()}, {_file_system(run.root)}. Python {platform.python_version()}, {versions}."
    if run.scale != 1:
        text += f"\n**At {run.scale:g} of the full size, for which the targets are not meant.**"
    if run.profile:
        text += "\n**Slowed by the profiler.**"
    return text


def _file_system(folder: Path) -> str:
    mounts = {point: kind for _, point, kind, *_ in map(str.split, Path("/proc/mounts").read_text().splitlines())}
    return next((mounts[str(path)] for path in folder.resolve().parents if str(path) in mounts), "unknown file system")


def _cells(line: Line, figures: Figures) -> list[str]:
    value = line.value(figures)
    against = line.against
    ratio = ""
    target = ""
    if line.base and value is not None:
        against = f"{line.against}: {shown(figures, line.base)}"
        ratio = _rounded(value)
    if line.target:
        target = f"{line.target[0]} {line.target[1]:,g}" + ("" if line.base else f" {_unit(line.figure)}")
    return [line.measure, shown(figures, line.figure), against, ratio, target, line.verdict(figures)]


def _unit(name: str) -> str:
    return next(unit for ending, unit in _UNITS.items() if name.endswith(ending))


def _rounded(value: float) -> str:
    """To three digits, without an exponent."""
    places = 2 - math.floor(math.log10(value)) if value else 0
    return f"{round(value, places):,.{0 if value % 1 == 0 else max(0, places)}f}"


def _table(header: list[str], rows: list[list[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(header, *rows, strict=True)]
    every = [header, ["-" * width for width in widths], *rows]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in every)
