"""One chart: rtd and its peers, in a panel for each measure that they share."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.report import hardware, shown
from benchmarks.run import Figures, Run
from benchmarks.targets import SYSTEMS

_PANELS = {
    "upserts_per_s": "Sustained upserts (longer is better)",
    "lookup_ms": "Warm lookup of one key (shorter is better)",
    "first_scan_s": "First full scan (shorter is better)",
    "first_filtered_s": "First scan for 1% of the rows (shorter is better)",
}
_COLOURS = {"rtd": "#1f6feb", "parquet": "#d0d7de"}
_PEER_COLOUR = "#8c959f"


def draw(run: Run, figures: Figures, path: Path) -> bool:
    """False if the run has none of the measures."""
    measures = [measure for measure in _PANELS if f"rtd.{measure}" in figures]
    if not measures:
        return False
    columns = min(2, len(measures))
    rows = (len(measures) + 1) // 2
    # The salt and the missing date make the same figures give the same file.
    with matplotlib.rc_context({"svg.hashsalt": "rtd", "font.size": 10}):
        chart = Figure(figsize=(10, 0.5 + 2.3 * rows))
        chart.set_layout_engine("constrained", hspace=0.1, h_pad=0.08, w_pad=0.08)
        for place, measure in enumerate(measures, 1):
            _panel(chart.add_subplot(rows, columns, place), figures, measure)
        chart.supxlabel(f"{run.rows:,} rows, then up to as many upserts. {hardware()}.", fontsize=8, color="#57606a")
        chart.savefig(path, metadata={"Date": None})
    return True


def _panel(axes: Axes, figures: Figures, measure: str) -> None:
    values = {system: figures[f"{system}.{measure}"] for system in SYSTEMS if f"{system}.{measure}" in figures}
    systems = sorted(values, key=values.__getitem__, reverse=not measure.endswith("_per_s"))
    bars = axes.barh(
        [SYSTEMS[system] for system in systems],
        [values[system] for system in systems],
        color=[_COLOURS.get(system, _PEER_COLOUR) for system in systems],
        height=0.65,
    )
    numbers = axes.bar_label(bars, [shown(figures, f"{system}.{measure}") for system in systems], padding=4)
    for text in (numbers[systems.index("rtd")], axes.get_yticklabels()[systems.index("rtd")]):
        text.set(color=_COLOURS["rtd"], fontweight="bold")
    axes.set_title(_PANELS[measure], loc="left", fontsize=10, fontweight="bold")
    axes.set(xlim=(0, 1.55 * max(values.values())), xticks=[])
    axes.tick_params(length=0)
    axes.spines[["top", "right", "bottom"]].set_visible(False)
