"""Comparing a mirror's table with PostgreSQL's at one position, and naming what differs."""

from collections.abc import AsyncIterable, Callable
from contextlib import AbstractAsyncContextManager
from functools import partial
from typing import Any, TypeVar

import pyarrow as pa

from rtd.codecs.encoding.values import as_text
from rtd.rows.batches import size_of
from rtd.runtime import Runtime
from rtd.sources.postgres.checksums import Checksums, Differences, Layout, Sample
from rtd.sources.postgres.moment import Moment
from rtd.sources.postgres.slot import format_lsn
from rtd.tasks import task_group
from rtd.units import MIB

Summary = TypeVar("Summary", Checksums, Sample)
Reader = Callable[[], AbstractAsyncContextManager[AsyncIterable[pa.RecordBatch]]]

# This covers both sides' sums and samples, and the hashing of a slice. The readers reserve for their own batches.
_WORKING_BYTES = 8 * MIB
_SAMPLE_ROWS_MAX = 4096
_SAMPLE_HASHES_MAX = 128 * 1024


async def verify(moment: Moment, runtime: Runtime) -> dict[str, Any]:
    """The reply of the route. Equal tables are read once, and keyed ones that differ at least twice."""
    schema = moment.view.schema
    layout = Layout(schema.arrow.names, schema.primary_keys)
    # The ticket must not lapse while only PostgreSQL is being read.
    with moment.view.ticket, moment.view.table.budget.results.take(_WORKING_BYTES):
        ours, theirs = await _read_both(moment, runtime, partial(Checksums, layout))
        is_equal = not len(ours.differing_buckets(theirs))
        found = await _find_keys(moment, runtime, ours, theirs) if layout.key and not is_equal else None
    return {
        "table": moment.table,
        "upstream": moment.upstream,
        "position": format_lsn(moment.lsn),
        "equal": is_equal,
        "rows": ours.rows,
        "upstream_rows": theirs.rows,
        "columns": ours.differing_columns(theirs) or (found.columns if found else []),
        "missing": _spelled(found.missing) if found else [],
        "extra": _spelled(found.extra) if found else [],
        "changed": _spelled(found.changed) if found else [],
    }


async def _find_keys(moment: Moment, runtime: Runtime, ours: Checksums, theirs: Checksums) -> Differences | None:
    """There is no answer only if one key occurs more often than a sample has room for."""
    layout = ours.layout
    rows_max = min(_SAMPLE_ROWS_MAX, _SAMPLE_HASHES_MAX // len(layout.columns))
    while not (buckets := ours.buckets_to_sample(theirs, rows_max)):
        differing = ours.differing_buckets(theirs)
        if not layout.can_narrow or not len(differing):
            return None
        layout = layout.narrowed_to(int(differing[0]))
        ours, theirs = await _read_both(moment, runtime, partial(Checksums, layout))
    here, upstream = await _read_both(moment, runtime, partial(Sample, layout, moment.view.schema.arrow, buckets))
    return await runtime.compute(partial(here.compare, upstream))


async def _read_both(moment: Moment, runtime: Runtime, new: Callable[[], Summary]) -> tuple[Summary, Summary]:
    """Read rtd's rows and PostgreSQL's side by side, each into a summary of its own."""

    async def read(reader: Reader, summary: Summary) -> None:
        async with reader() as batches:
            async for batch in batches:
                await runtime.compute(partial(summary.add, batch), size_of(batch), bulk=True)

    ours = new()
    theirs = new()
    async with task_group() as tasks:
        tasks.start_soon(read, moment.view.scan, ours)
        tasks.start_soon(read, moment.rows, theirs)
    return ours, theirs


def _spelled(keys: pa.RecordBatch) -> list[dict[str, str]]:
    """As text, a key of any type survives JSON."""
    return list(pa.record_batch([as_text(column) for column in keys.columns], names=keys.schema.names).to_pylist())
