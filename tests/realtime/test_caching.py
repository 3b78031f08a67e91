"""What repeated scans read from storage, shown by counts."""

import numpy as np
import pyarrow as pa
import pytest

from rtd.realtime import RealtimeContext, RealtimeWriter, open_table
from rtd.units import GIB, MIB
from tests.support.tables import definition, scan

ROWS = 200_000


async def commit(writer, offset, keys, value):
    offsets = offset + np.arange(len(keys))
    noise = np.random.default_rng(0).integers(2**62, size=len(keys))
    await writer.write(pa.table({"_REALTIME_OFFSET": offsets, "k": keys, "v": np.full(len(keys), value), "n": noise}))
    await writer.commit_with_progress(await writer.prepare_commit_with_progress())
    await writer.refresh_committed_snapshot()


def opened(folder, memory_bytes=GIB):
    columns = dict.fromkeys("kvn", "BIGINT")
    return open_table(
        folder, "t", create=definition(columns, ["k"], options={"bucket": "1"}), memory_bytes=memory_bytes
    )


async def reads_of(table, **arguments):
    """How often a scan reads a data file, and its rows."""
    paths, read = [], table.files.storage.read
    table.files.storage.read = lambda path, *span: paths.append(path) or read(path, *span)
    rows = await scan(table, **arguments)
    table.files.storage.read = read
    return sum(path.endswith(".parquet") for path in paths), rows


@pytest.mark.parametrize(("memory_bytes", "is_kept"), [(GIB, True), (6 * MIB, False)])
async def test_rows_are_kept_from_their_second_scan_if_all_of_them_fit(tmp_path, memory_bytes, is_kept):
    async with opened(tmp_path) as table:
        await commit(RealtimeWriter(RealtimeContext(table)), 0, np.arange(ROWS), 1)
    async with opened(tmp_path, memory_bytes) as table:
        (_, expected), used = await reads_of(table), table.files.budget.cache.used
        assert used < MIB
        (second, _), (third, rows) = await reads_of(table), await reads_of(table)
        assert second > 0
        assert (third, table.files.budget.cache.used > used) == (0 if is_kept else second, is_kept)
        assert rows == expected


async def test_kept_rows_serve_other_columns_and_filters_and_yield_to_later_commits(tmp_path):
    async with opened(tmp_path) as table:
        writer = RealtimeWriter(RealtimeContext(table))
        await commit(writer, 0, np.arange(ROWS), 1)
        for columns in (["v"], ["v"], ["k"]):
            await scan(table, columns=columns)
        await commit(writer, ROWS, np.array([7]), 2)
        reads, rows = await reads_of(table, columns=["k", "v"], where="k BETWEEN 6 AND 8")
        assert (reads, rows.sort_by("k").to_pydict()) == (0, {"k": [6, 7, 8], "v": [1, 2, 1]})


async def test_scans_of_blocks_and_of_single_groups_find_each_others_columns(tmp_path):
    async with opened(tmp_path) as table:
        await commit(RealtimeWriter(RealtimeContext(table)), 0, np.arange(ROWS), 1)
        _, expected = await reads_of(table)
        await scan(table, limit=ROWS)  # Under a limit, a scan goes by single groups.
        used = table.files.budget.cache.used
        assert await reads_of(table) == (0, expected)
        assert await reads_of(table, limit=ROWS) == (0, expected)
        assert await reads_of(table, where="k >= 40000") == (0, expected[40_000:])
        assert table.files.budget.cache.used <= used
