"""A `TableView` is one moment, in the process that pinned it and in one that opens it with `open_view`."""

import json
import shutil

import pyarrow as pa
import pytest

from rtd.errors import NotFoundError
from rtd.realtime import TableView, open_view
from tests.support.tables import drain, tuples

MOMENT = [(1, "new"), (3, "file"), (4, "store"), (5, "applied")]


@pytest.fixture
async def lib(library):
    """A table with the rows of `MOMENT`: in files, in stores, and not yet routed."""
    lib = await library({"bucket": "2"})
    await lib.commit({1: "file", 2: "file", 3: "file"})
    await lib.write({2: None, 4: "store"})
    lib.writer.apply(lib.writer.check(pa.table({"k": [1, 5], "v": ["new", "applied"]})), lib.offset)
    lib.offset += 2
    return lib


async def rows_of(view, *arguments):
    async with view.scan(*arguments) as plan:
        return tuples(await drain(plan))


async def found(view, *keys):
    return sorted([row async for batch in view.lookup(pa.table({"k": keys})) for row in tuples(batch)])


async def exported(view, chosen=slice(None)):
    async with view.scan() as plan:
        return json.loads(json.dumps(await view.export(plan.splits[chosen])))


def memory_of(view):
    async def read_memory(partition, bucket):
        return (await view.export_memory(partition, bucket)).to_batches()

    return read_memory


@pytest.mark.parametrize("is_read_first", [False, True])
async def test_a_view_stays_as_it_was_through_writes_and_commits(lib, is_read_first):
    with await TableView.pin(lib.context) as view:
        if is_read_first:
            assert await rows_of(view) == MOMENT
        await lib.commit({1: None, 2: "later", 5: "later", 6: "later"})
        await lib.write({3: None})
        assert await found(view, 1, 2, 5, 6) == [(1, "new"), (5, "applied")]
        assert await rows_of(view) == MOMENT
        assert await view.count("k > 3") == 2
    await lib.commit()
    assert (lib.table.files.budget.reserved, lib.table.oldest_pin) == (0, None)


async def test_a_view_can_leave_out_memory_or_its_later_rows(lib):
    with await TableView.pin(lib.context, committed=True) as view:
        assert await rows_of(view) == [(1, "file"), (2, "file"), (3, "file")]
    with await TableView.pin(lib.context, up_to=6) as view:
        assert view.offset == 6
        assert await rows_of(view) == MOMENT[:3]
        assert await found(view, 1, 5) == [(1, "new")]


async def test_a_plan_outlasts_its_view_but_no_new_read_begins(lib):
    with await TableView.pin(lib.context) as view:
        scanning = view.scan()
        plan = await scanning.__aenter__()
    await lib.commit({1: "later"})
    assert tuples(await drain(plan)) == MOMENT
    await scanning.__aexit__(None, None, None)
    with pytest.raises(NotFoundError, match="was closed"):
        await view.count()
    with pytest.raises(NotFoundError, match="was closed"):
        await found(view, 4, 5)


async def test_another_process_reads_the_exported_splits_whatever_is_committed_since(lib):
    with await TableView.pin(lib.context) as view:
        halves = [await exported(view, slice(1)), await exported(view, slice(1, None))]
        await lib.commit({1: None, 5: "later"})
        parts = []
        for half in halves:
            async with open_view("t", half, memory_of(view)) as remote:
                parts.append(await rows_of(remote))
        assert all(parts)
        assert sorted(parts[0] + parts[1]) == MOMENT
        async with open_view("t", await exported(view), memory_of(view)) as remote:
            assert await rows_of(remote, "v = 'file'", ["k"]) == [(3,)]
            assert await found(remote, 1, 2) == [(1, "new")]


@pytest.mark.parametrize("is_made_again", [False, True])
async def test_a_view_of_a_table_that_is_gone_does_not_open(lib, library, tmp_path, is_made_again):
    with await TableView.pin(lib.context) as view:
        description = await exported(view)
        shutil.rmtree(tmp_path / "lake" / "default.db" / "t")
        if is_made_again:
            await (await library({"bucket": "2"})).commit({9: "another table's"})
        with pytest.raises(NotFoundError, match="has been dropped"):
            async with open_view("t", description, memory_of(view)):
                pass
