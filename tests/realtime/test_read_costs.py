"""What first scans, lookups and lifts ask of storage and memory, shown by counts."""

import gc

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

from rtd.format.parquet import Footer
from rtd.lake.file_reader import DamagedFileError
from rtd.realtime import open_table, plan_scan
from rtd.runtime import Runtime
from rtd.tasks import map_concurrently
from rtd.units import GIB, MIB
from tests.support.reading import DataReads, commit_rows, look_up, lookup_batches
from tests.support.tables import definition, scan

ROWS = 60_000
GROUP_ROWS = 2000
KEYS = {
    "integer": ({"k": "BIGINT"}, lambda numbers: {"k": numbers}),
    "text": ({"k": "STRING"}, lambda numbers: {"k": texts(numbers)}),
    "composite": (
        {"a": "STRING", "k": "BIGINT"},
        lambda numbers: {"a": texts(np.asarray(numbers) // 25_000), "k": numbers},
    ),
}


def texts(numbers):
    return pc.utf8_lpad(pa.array(numbers).cast(pa.string()), 36, "0")


def noise(count):
    return np.random.default_rng(0).integers(2**62, size=count)


@pytest.fixture(autouse=True)
def small_groups(monkeypatch):
    for module in ("rtd.format.data_files", "rtd.lake.bucket_reader"):
        monkeypatch.setattr(f"{module}.ROW_GROUP_ROWS", GROUP_ROWS)


@pytest.fixture
def decoded(monkeypatch):
    """The row group and the column of each decoding."""
    calls = []
    decode = Footer.decode

    def record(footer, pieces, group, names, rows, count):
        calls.extend((footer.starts[-1], group + more, name) for more in range(count) for name in names)
        return decode(footer, pieces, group, names, rows, count)

    monkeypatch.setattr(Footer, "decode", record)
    return calls


class Filled:
    """One bucket with one large file, in which `v` is each key's number."""

    def __init__(self, folder, key="integer", options=None):
        columns, self.keys = KEYS[key]
        self.folder = folder
        self._definition = definition(
            columns | {"v": "BIGINT", "n": "BIGINT"}, columns, options={"bucket": "1"} | (options or {})
        )

    def open(self, memory_bytes=GIB):
        return open_table(self.folder, "t", create=self._definition, memory_bytes=memory_bytes)

    async def fill(self):
        async with self.open() as table:
            await self.commit(table, np.arange(ROWS))
        return self

    async def commit(self, table, numbers, plus=0, lift=True):
        await commit_rows(table, self.keys(numbers) | {"v": numbers + plus, "n": noise(len(numbers))}, lift=lift)

    async def values(self, table, numbers):
        return sorted((await look_up(table, self.keys(numbers)))["v"].to_pylist())


@pytest.mark.parametrize("key", KEYS)
async def test_sixteen_cold_lookups_of_one_key_search_one_row_group_once(tmp_path, decoded, key):
    filled = await Filled(tmp_path, key).fill()
    async with filled.open() as table:
        reads = DataReads(table)
        assert await map_concurrently(lambda _: filled.values(table, [31_000]), range(16), 16) == [[31_000]] * 16
        assert len(reads.spans) == 3  # The footer, the group's keys, and its rows.
        assert {group for _, group, _ in decoded} == {31_000 // GROUP_ROWS}


@pytest.mark.parametrize("key", KEYS)
@pytest.mark.parametrize("count", [1, 64])
async def test_a_warm_lookup_needs_no_storage_no_thread_and_no_task(tmp_path, monkeypatch, key, count):
    filled = await Filled(tmp_path, key).fill()
    numbers = np.arange(count) * 900 + 1
    async with filled.open() as table:
        await filled.commit(table, np.arange(0, ROWS, 8))
    async with filled.open() as table:
        await filled.values(table, numbers)
        reads = DataReads(table)
        monkeypatch.delattr(Runtime, "_hand_off")
        monkeypatch.delattr("asyncio.create_task")
        found = await filled.values(table, numbers)
        monkeypatch.undo()
        assert (found, reads.spans) == (numbers.tolist(), [])


@pytest.mark.parametrize("key", KEYS)
async def test_a_first_scan_decodes_each_column_once_though_level_0_replaces_rows(tmp_path, decoded, key):
    filled = await Filled(tmp_path, key).fill()
    expected = np.arange(ROWS)
    expected[::50] += ROWS
    async with filled.open() as table:
        await filled.commit(table, np.arange(0, ROWS, 50), plus=ROWS, lift=False)
    async with filled.open() as table:
        assert np.array_equal(np.sort((await scan(table))["v"]), np.sort(expected))
        assert len(decoded) == len(set(decoded))
        assert table.files.budget.reserved == 0


async def test_a_row_group_in_which_nothing_passes_decodes_only_the_filter_s_column(tmp_path, decoded, monkeypatch):
    monkeypatch.setattr("rtd.realtime.bucket_scan._JOINED_BYTES_MAX", 0)
    filled = await Filled(tmp_path).fill()
    async with filled.open() as table:
        assert (await scan(table, where=f"n = {noise(ROWS)[31_000]}"))["v"].to_pylist() == [31_000]
    assert {group for _, group, name in decoded if name != "n"} == {31_000 // GROUP_ROWS}


async def test_partitions_are_read_side_by_side(tmp_path):
    create = definition({"p": "INT", "k": "INT"}, ["p", "k"], ["p"], {"bucket": "1"})
    keys = {"p": np.arange(180) // 2, "k": np.arange(180)}
    async with open_table(tmp_path, "t", create=create) as table:
        await commit_rows(table, keys)
    for read in (lambda table: look_up(table, keys), scan):
        async with open_table(tmp_path, "t") as table:
            reads = DataReads(table, 0.1)
            assert (len(await read(table)), len(reads.spans)) == (180, 90)
            assert reads.most_at_once >= 30


@pytest.mark.parametrize("engine", ["deduplicate", "partial-update"])
async def test_wide_rows_are_looked_up_in_batches_that_fit_the_budget(tmp_path, engine):
    create = definition({"k": "INT", "v": "STRING"}, ["k"], options={"bucket": "1", "merge-engine": engine})
    async with open_table(tmp_path, "t", create=create, memory_bytes=64 * MIB) as table:
        for start, step, lift in ((0, 1, True), (0, 3, False)):
            keys = range(start, 300, step)
            await commit_rows(table, {"k": keys, "v": [str(step) * 100_000 for _ in keys]}, lift=lift)
        budget = table.files.budget
        found = []
        async for batch in lookup_batches(table, {"k": range(400)}):
            assert batch.nbytes < MIB
            assert budget.scans.used <= budget.scans.limit
            found += [(row["k"], row["v"][0]) for row in batch.to_pylist()]
        assert sorted(found) == [(key, "1" if key % 3 else "3") for key in range(300)]
        assert budget.reserved == 0


async def test_a_lookup_of_wide_rows_leaves_none_to_the_garbage_collector(tmp_path, request):
    create = definition({"k": "INT", "v": "STRING"}, ["k"], options={"bucket": "1"})
    async with open_table(tmp_path, "t", create=create, memory_bytes=64 * MIB) as table:
        await commit_rows(table, {"k": range(300), "v": [f"{key:05}" * 20_000 for key in range(300)]})
        gc.collect()
        gc.disable()
        request.addfinalizer(gc.enable)
        assert sum([batch.num_rows async for batch in lookup_batches(table, {"k": range(300)})]) == 300
        # Comparing the allocated bytes would also count what a worker thread happens to let go of meanwhile.
        gc.set_debug(gc.DEBUG_SAVEALL)
        request.addfinalizer(gc.garbage.clear)
        gc.collect()
        gc.set_debug(0)
        garbage = [*gc.garbage, *gc.get_referents(*gc.garbage)]
        rows = [found for found in garbage if issubclass(type(found), pa.Table | pa.RecordBatch | pa.Array)]
        assert sum(found.nbytes for found in rows) < MIB


@pytest.mark.parametrize("options", [{}, {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}])
async def test_scans_that_pause_in_a_merge_give_way_and_go_on_with_the_same_rows(tmp_path, monkeypatch, options):
    monkeypatch.setattr("rtd.budget._IDLE_S", 0)
    monkeypatch.setattr("rtd.realtime.read_ahead._PIECE_BYTES_MIN", 20_000)
    filled = await Filled(tmp_path, options=options).fill()
    async with filled.open(8 * MIB) as table:
        await filled.commit(table, np.arange(0, ROWS, 5), plus=1, lift=False)
        expected = (await scan(table)).sort_by("k")
        budget = table.files.budget
        async with await plan_scan(table) as plan:
            batches = []
            with budget.results.take(budget.results.limit):
                async for batch in plan:
                    batches.append(batch)
                    if len(batches) % 2:
                        (await budget.scans.reserve(budget.scans.limit)).release()
        assert pa.Table.from_batches(batches).sort_by("k") == expected
        assert (len(expected), budget.reserved) == (ROWS, 0)


async def test_lifts_of_keys_that_are_too_large_to_cache_stop_reading_them(tmp_path, decoded):
    filled = Filled(tmp_path, "text")
    async with filled.open() as table:
        await filled.commit(table, 2 * np.arange(ROWS))
        budget = table.files.budget
        with budget.buffers.take(budget.total - 5 * MIB // 2):  # The keys go, and their hashes stay.
            await filled.commit(table, np.arange(1, 2 * ROWS, 500))
            assert decoded == []
            await filled.commit(table, np.array([1000, 1002]), plus=1)
            assert decoded == [(ROWS, 0, "k")]
            await filled.commit(table, np.arange(2, 2 * ROWS, 500), plus=1)
            decoded.clear()
            await filled.commit(table, np.arange(4, 2 * ROWS, 500), plus=1)
            assert [call for call in decoded if call[0] == ROWS] == []
        assert await filled.values(table, [501, 502, 504, 506, 1000]) == [501, 503, 505, 506, 1001]
        assert len(await scan(table, columns=[])) == ROWS + 2 * ROWS // 500


async def test_keys_with_the_same_hash_are_told_apart(tmp_path, monkeypatch):
    monkeypatch.setattr("rtd.rows.keys._ODD", np.uint64(1 << 52))  # Hardly any bits of a key count.
    monkeypatch.setattr("rtd.format.data_files.ROW_GROUP_ROWS", 50)
    monkeypatch.setattr("rtd.budget.Cache.spare_room", 0)
    filled = Filled(tmp_path, "text")
    async with filled.open() as table:
        await filled.commit(table, 2 * np.arange(200))
        await filled.commit(table, np.arange(100, 300, 3), plus=1000)
        expected = {key: key for key in range(0, 400, 2)} | {key: key + 1000 for key in range(100, 300, 3)}
        assert sorted((await scan(table))["v"].to_pylist()) == sorted(expected.values())
        assert await filled.values(table, np.arange(400)) == sorted(expected.values())


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: path.write_bytes(b"PAR1")])
async def test_a_damaged_file_fails_only_the_reads_that_need_it(tmp_path, damage):
    filled = await Filled(tmp_path).fill()
    (path,) = tmp_path.rglob("*.parquet")
    async with filled.open() as table:
        await filled.commit(table, np.array([5, 7, ROWS + 1]), plus=1)
    damage(path)
    async with filled.open() as table:
        assert await filled.values(table, [5, 7, ROWS + 1, ROWS + 2]) == [6, 8, ROWS + 2]
        assert len(await scan(table, where=f"k > {ROWS}")) == 1
        for read in (lambda: filled.values(table, [5, 6]), lambda: scan(table)):
            with pytest.raises(DamagedFileError, match=path.name) as raised:
                await read()
            assert (raised.value.file_name, [raised.value.bucket]) == (path.name, list(table.version.buckets))
        assert table.files.budget.reserved == 0


async def test_a_first_scan_reads_adjacent_row_groups_together(tmp_path):
    create = definition({"k": "BIGINT", "word": "STRING"}, ["k"], options={"bucket": "1"})
    keys = np.arange(ROWS)
    rows = pa.table({"k": keys, "word": pa.array(keys // 700).cast(pa.string())})  # Each group's dictionary differs.
    async with open_table(tmp_path, "t", create=create) as table:
        await commit_rows(table, rows)
    async with open_table(tmp_path, "t") as table:
        found = await scan(table, where="k % 2 = 0")
    assert found.to_pydict() == rows.take(keys[::2]).to_pydict()
    assert len(found.to_batches()) == ROWS // GROUP_ROWS // 3
