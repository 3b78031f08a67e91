"""The daemon's peak resident memory under a small budget."""

import copy

import rtd
from benchmarks.daemon import check_table, serve, write_all
from benchmarks.model import BATCH_ROWS, Model
from benchmarks.profiling import profiled
from benchmarks.run import TABLE, Figures, Run
from benchmarks.s3 import proxied_bucket, serve_bucket
from tests.support.proxy import delay

_STALL_S = 3600
# Several times what the budget can hold.
_STALLED_BATCHES_MAX = 2000


async def small_budget(run: Run) -> Figures:
    """The peak so far, after each step."""
    model = Model()
    figures = {}
    rows = run.scaled(20_000_000)
    async with serve(run.folder, memory="256MiB") as served:
        with profiled(run.profile, "memory", served.pid):
            table = await served.load(model, rows)
            await write_all(table, model.upserts(rows // BATCH_ROWS // 10))
            await table.commit()
            figures["memory.written_peak_mib"] = served.peak_mib
            await table.compact()
            figures["memory.compacted_peak_mib"] = served.peak_mib
            await check_table(table, model)
            figures["memory.scanned_peak_mib"] = served.peak_mib
    return figures


async def recovery(run: Run) -> Figures:
    model = Model()
    with proxied_bucket() as (bucket, proxy):
        async with serve_bucket(run.folder, bucket, memory="256MiB") as served:
            await served.load(model, BATCH_ROWS)
            proxy.inject(delay(_STALL_S), times=None)
            model = await _write_until_pushed_back(served.daemon.url, model)
            stalled_mib = served.peak_mib
        proxy.heal()
        async with serve_bucket(run.folder, bucket, memory="128MiB") as served:
            table = served.db.table(TABLE)
            await table.commit()
            await check_table(table, model)
            return {
                "recovery.stalled_peak_mib": stalled_mib,
                "recovery.restarted_peak_mib": served.peak_mib,
                "recovery.acknowledged_rows": (await table.describe())["offset"],
            }


async def _write_until_pushed_back(url: str, model: Model) -> Model:
    """Returns the model of the acknowledged writes. The refused one must have left nothing."""
    async with rtd.connect(url, token="", retry_s=0) as db:
        for _ in range(_STALLED_BATCHES_MAX):
            acknowledged = copy.deepcopy(model)
            try:
                await write_all(db.table(TABLE), model.upserts(1))
            except rtd.OverloadedError:
                return acknowledged
    raise RuntimeError(f"the daemon took {_STALLED_BATCHES_MAX} batches with its store stalled, and never pushed back")
