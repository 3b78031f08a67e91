"""What all measurements of one run share."""

import os
import pickle
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import TypeAlias

from benchmarks.model import BATCH_ROWS, Model

Figures: TypeAlias = dict[str, float]
"""By names such as `rtd.scan_s`: the system, then the measure with its unit."""

TABLE = "orders"
RELEASE = "release"
"""The released commit's name as a system."""
PURGED = "purged"
"""Today's code as a system, on a table whose dead rows have been purged."""


def of_system(system: str, figures: Figures) -> Figures:
    """Put the system before the names of its measures."""
    return {f"{system}.{measure}": value for measure, value in figures.items()}


@dataclass(frozen=True)
class Run:
    root: Path
    """Holds the run's scratch files. `folder` lies in it, and goes when its measurement ends."""
    folder: Path
    parts: frozenset[str]
    scale: float
    peer_s: float
    profile: Path | None

    @property
    def rows(self) -> int:
        return self.scaled(5_000_000)

    @property
    def batches(self) -> int:
        return self.rows // BATCH_ROWS

    def scaled(self, rows: int) -> int:
        """In whole batches, and at least one."""
        return max(1, round(rows * self.scale / BATCH_ROWS)) * BATCH_ROWS

    def repeats(self, count: int) -> int:
        """Fewer in a small run, down to a tenth."""
        return max(1, round(count * min(1, max(0.1, self.scale))))

    def keep_table(self, warehouse: Path, model: Model, system: str) -> None:
        """Leave the table as a system's upserts made it, for the measurements that start from there."""
        kept = self.root / f"{system}.upserted"
        if kept.exists():
            shutil.rmtree(kept)
        warehouse.rename(kept)
        (self.root / "upserted.model").write_bytes(pickle.dumps(model))

    def copy_table(self, name: str, system: str = "rtd") -> tuple[Path, Model]:
        """A folder with a `warehouse` of its own that holds that table. Links do, as its files never change."""
        shutil.copytree(self.root / f"{system}.upserted", self.folder / name / "warehouse", copy_function=os.link)
        return self.folder / name, self.kept_model()

    def kept_model(self) -> Model:
        """The writes are seeded, so this is the model of every system's table."""
        model: Model = pickle.loads((self.root / "upserted.model").read_bytes())
        return model
