"""Plain Parquet, with pyarrow's defaults and zstd."""

import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq

from benchmarks.model import BATCH_ROWS, Model
from benchmarks.orders import AMOUNT_ABOVE
from benchmarks.run import Figures, Run, of_system
from benchmarks.timing import Samples, time_scans

_FILES = 4
_SCANNED = "parquet"


async def parquet_write(run: Run) -> Figures:
    model = Model()
    samples = Samples()
    file = run.folder / "orders.parquet"
    rows = pa.Table.from_batches(model.inserts(run.rows, BATCH_ROWS))
    with samples.timing():
        pq.write_table(rows, file, compression="zstd")
    model.check(pq.read_table(file).to_batches())
    return {"parquet.appends_per_s": run.rows / samples[0]}


async def parquet_files(run: Run) -> Figures:
    """Write the files for `parquet_scan`, whose process must not have used Parquet before. Nothing is measured."""
    model = _scanned_model(run)
    (run.root / _SCANNED).mkdir()
    for part in range(_FILES):
        rows = model.rows(np.arange(part, model.size, _FILES))
        pq.write_table(pa.table(rows), run.root / _SCANNED / f"{part}.parquet", compression="zstd")
    return {}


async def parquet_scan(run: Run, *, filtered: bool, repeat: bool) -> Figures:
    dataset = ds.dataset(run.root / _SCANNED)
    condition = ds.field("amount") > AMOUNT_ABOVE if filtered else None

    async def read() -> list[pa.RecordBatch]:
        return list(dataset.to_table(filter=condition).to_batches())

    return of_system("parquet", await time_scans(read, _scanned_model(run), filtered=filtered, repeat=repeat))


def _scanned_model(run: Run) -> Model:
    """The rows that rtd's scans find."""
    model = run.kept_model()
    for _ in ("level 0", "memory"):
        model.updates(model.size // 100)
    return model
