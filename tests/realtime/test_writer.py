import json
from pathlib import Path

import anyio
import numpy as np
import pyarrow as pa
import pytest

import rtd.realtime
from rtd.errors import ConflictError, InvalidInputError, UnavailableError
from rtd.lake.check import check_table
from rtd.realtime import ArrowRealtimeStore, PartitionBucket, RealtimeWriter
from tests.support.rust_reader import read_table
from tests.support.tables import table_folder, tuples

BUCKET = PartitionBucket((), 0)


def test_the_public_names_are_the_documented_ones():
    page = (Path(__file__).parents[2] / "docs/realtime.md").read_text()
    assert [name for name in rtd.realtime.__all__ if f"`{name}" not in page] == []


@pytest.mark.parametrize(
    ("key", "system", "query"),
    [((), [], ["_VALUE_KIND"]), (("k",), ["_SEQUENCE_NUMBER", "_VALUE_KIND"], ["_SEQUENCE_NUMBER", "_VALUE_KIND"])],
)
async def test_the_layout_derives_all_four_schemas(library, key, system, query):
    layout = (await library(key=key)).context.layout
    assert layout.input.names == ["_REALTIME_OFFSET", "k", "v"]
    assert layout.store_write.names == [*system, "_REALTIME_OFFSET", "k", "v"]
    assert layout.commit.names == [*system, "k", "v"]
    assert layout.query.names == [*query, "k", "v"]


async def test_sealing_writes_nothing_and_one_progress_covers_several_segments(library, tmp_path):
    t = await library()
    before = set(tmp_path.rglob("*"))
    for rows, offsets in (({1: "a"}, [5]), ({1: "b", 2: "b"}, [9, 20])):
        await t.write(rows, offsets)
        await t.writer.seal()
    await t.write({3: "c"}, [21])
    figures = t.context.statistics()
    assert (figures.building_rows, figures.sealed_rows) == (1, 3)
    assert set(tmp_path.rglob("*")) == before

    (progress,) = await t.writer.prepare_commit_with_progress()
    assert (progress.bucket, progress.start, progress.end) == (BUCKET, 5, 22)
    snapshot = await t.writer.commit_with_progress([progress])
    assert tuples(read_table(table_folder(tmp_path))) == [(1, "b"), (2, "b"), (3, "c")]
    # The latest snapshot is the lift, which brings no progress and must carry it forward.
    properties = json.loads((table_folder(tmp_path) / f"snapshot/snapshot-{snapshot}").read_text())["properties"]
    offsets = json.loads(await anyio.Path(properties["realtime.offsets"]).read_text())
    assert offsets == {"version": 1, "offsets": [{"partition": {}, "bucket": 0, "offset": 22}]}

    assert t.context.statistics().memory_bytes > 0
    await t.writer.refresh_committed_snapshot()
    assert t.context.statistics().memory_bytes == t.table.files.budget.reserved == 0


@pytest.mark.parametrize("options", [{}, {"ignore-delete": "true"}])
async def test_deletes_alone_advance_the_range(library, options):
    t = await library(options)
    await t.commit({1: None, 2: None})
    assert t.context.durable_offsets.of(BUCKET) == 2


async def test_up_to_cuts_every_bucket_at_one_point(library):
    t = await library({"bucket": "4"})
    await t.write(dict.fromkeys(range(10), "a"))
    assert len(await t.rows(up_to=4)) == 4
    progress = await t.writer.prepare_commit_with_progress(up_to=7)
    with pytest.raises(ConflictError, match="below offset 7"):
        await t.writer.commit_with_progress(progress[1:], up_to=7)
    await t.writer.commit_with_progress(progress, up_to=7)
    assert await t.rows(committed=True) == [(key, "a") for key in range(7)]
    assert len(await t.rows()) == 10


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([-1, 9], "at least 0"),
        ([9, 2**63 - 1], "below"),
        ([9, 9], "rise strictly"),
        ([5, 9], "not above"),
        ([9, None], "nulls"),
    ],
)
async def test_a_bad_offset_is_an_error(library, offsets, message):
    t = await library()
    await t.write({1: "a"}, [5])
    with pytest.raises(InvalidInputError, match=message):
        await t.write({2: "b", 3: "c"}, offsets)


async def test_a_commit_may_be_repeated_but_may_not_overlap_or_skip(library):
    t, twin = await library(key=()), await library(key=())
    await twin.write({1: "a", 2: "b", 3: "c"})
    overlapping = await twin.writer.prepare_commit_with_progress()
    await t.write({1: "a", 2: "b"})
    first = await t.writer.prepare_commit_with_progress()
    await t.write({4: "d"}, [50])
    second = await t.writer.prepare_commit_with_progress()

    with pytest.raises(ConflictError, match="ends at 2 and is not committed"):
        await t.writer.commit_with_progress(second)
    assert await t.writer.commit_with_progress(first) == await t.writer.commit_with_progress(first) == 1
    with pytest.raises(ConflictError, match="partly overlap"):
        await twin.writer.commit_with_progress(overlapping)
    assert await t.writer.commit_with_progress([*second, *first]) == 2
    assert await t.rows(committed=True) == [(1, "a"), (2, "b"), (4, "d")]


async def test_rows_that_would_lose_to_another_writers_are_not_committed(library):
    t, other = await library(), await library()
    await other.commit({1: "theirs", 2: "theirs"})
    await t.write({1: "ours"}, [100])
    with pytest.raises(ConflictError, match="another writer"):
        await t.commit()


@pytest.mark.parametrize("stage", ["building", "sealed"])
async def test_closing_with_unprepared_rows_ends_the_context(library, stage):
    t = await library()
    await t.write({1: "a"})
    if stage == "sealed":
        await t.writer.seal()
    with pytest.raises(ConflictError, match=stage):
        await t.writer.close()
    with pytest.raises(UnavailableError, match=stage):
        RealtimeWriter(t.context)
    assert t.table.files.budget.reserved == 0


async def test_a_new_writer_takes_over_without_reusing_sequence_numbers(library):
    t = await library({"deletion-vectors.enabled": "false"})
    await t.write({1: "old", 2: "old"})
    progress = await t.writer.prepare_commit_with_progress()
    with pytest.raises(ConflictError, match="writer already"):
        RealtimeWriter(t.context)
    await t.writer.close()
    t.writer = RealtimeWriter(t.context)
    await t.write({2: "new"})
    await t.writer.commit_with_progress(progress + await t.writer.prepare_commit_with_progress())
    assert await t.rows(committed=True) == [(1, "old"), (2, "new")]


async def test_closing_waits_for_a_write_that_is_under_way(library):
    t = await library()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(t.write, dict.fromkeys(range(20_000), "a"))
        await anyio.lowlevel.checkpoint()
        with pytest.raises(ConflictError, match="building"):
            await t.writer.close()


async def test_written_rows_do_not_share_the_callers_memory(library):
    t, keys = await library(key=()), np.arange(2, dtype=np.int32)
    await t.writer.write(pa.table({"_REALTIME_OFFSET": [0, 1], "k": keys}))
    keys += 100
    assert await t.rows() == [(0, None), (1, None)]


class Faulty(ArrowRealtimeStore):
    trap = None

    async def write(self, rows):
        await super().write(rows)
        await self.spring("write")

    async def seal(self, end):
        await super().seal(end)
        await self.spring("seal")

    async def spring(self, call):
        if call in self.trap:
            await self.trap[call]()


@pytest.mark.parametrize("how", ["OSError", "Cancelled"])
@pytest.mark.parametrize("call", ["write", "seal", "prepare"])
async def test_a_failure_is_terminal_and_a_replay_recovers(library, monkeypatch, call, how):
    monkeypatch.setattr(Faulty, "trap", {})
    t = await library(key=(), store_factory=Faulty)
    await t.commit({1: "a"})

    async def fail(*_):
        if how == "OSError":
            raise OSError("the first cause")
        scope.cancel()
        await anyio.sleep_forever()

    with monkeypatch.context() as patch, anyio.CancelScope() as scope:
        patch.setitem(Faulty.trap, call, fail)
        if call == "prepare":
            patch.setattr(t.table.files.storage, "write", fail)
        with pytest.raises(OSError if how == "OSError" else anyio.get_cancelled_exc_class()):
            await t.commit({2: "b"})
    for later in (
        lambda: t.write({3: "c"}),
        t.writer.seal,
        t.writer.prepare_commit_with_progress,
        t.rows,
        t.writer.close,
    ):
        with pytest.raises(UnavailableError, match=how):
            await later()

    t.recover()
    assert t.context.durable_offsets.of(BUCKET) == 1
    await t.writer.write(t.batch({1: "a", 2: "b", 3: "c"}, [0, 1, 2]), replay=True)
    await t.commit()
    assert await t.rows(committed=True) == [(1, "a"), (2, "b"), (3, "c")]
    assert await check_table(t.table) == []


async def test_offsets_are_found_behind_another_engines_commit(library, oracles, tmp_path):
    t = await library({"deletion-vectors.enabled": "false"})
    await t.commit({1: "a", 2: "b"})
    oracles.write(table_folder(tmp_path), [{"k": 3, "v": "c"}])
    assert (await library()).context.durable_offsets.of(BUCKET) == 2
