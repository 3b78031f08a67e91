"""`RealtimeWriter.check` and `apply`, the two halves of a write for a program that logs in between."""

import pyarrow as pa
import pytest

from rtd.errors import ConflictError, InvalidInputError
from rtd.realtime import RealtimeContext
from tests.support.tables import scan, tuples


def apply(lib, rows, offset, **options):
    lib.writer.apply(lib.writer.check(pa.table({"k": list(rows), "v": list(rows.values())}), **options), offset)


async def test_a_check_casts_and_changes_nothing_and_applied_rows_are_readable_at_once(library):
    lib = await library()
    changes = lib.writer.check(pa.table({"v": ["a", "b", None], "k": ["1", "2", "1"], "_kind": ["+I", "+I", "-D"]}))
    assert await lib.rows() == []
    lib.writer.apply(changes, 0)
    assert await lib.rows() == [(2, "b")]
    assert await lib.rows(up_to=2) == [(1, "a"), (2, "b")]
    lib.writer.apply(lib.writer.check(pa.table({"k": [2]}), delete=True), 3)
    assert await lib.rows() == []


async def test_a_refused_check_or_offset_leaves_the_writer_as_it_was(library):
    lib = await library()
    apply(lib, {1: "a", 2: "b"}, 10)
    with pytest.raises(InvalidInputError, match="row 2"):
        apply(lib, {3: "c", None: "d"}, 12)
    for offset in (11, -1, 2**63 - 1):
        with pytest.raises(InvalidInputError, match="not from 12"):
            apply(lib, {3: "c"}, offset)
    apply(lib, {4: "d"}, 12)
    assert await lib.rows() == [(1, "a"), (2, "b"), (4, "d")]


@pytest.mark.parametrize("key", [("k",), ()])
async def test_a_commit_up_to_an_offset_leaves_later_rows_in_memory_and_a_new_writer_goes_on_there(library, key):
    lib = await library({"bucket": "4", **({} if key else {"bucket-key": "k"})}, key)
    apply(lib, {1: "a", 2: "a", 3: "a"}, 0)
    apply(lib, {4: "b", 5: "b"}, 3)
    progress = await lib.writer.prepare_commit_with_progress(3)
    await lib.writer.commit_with_progress(progress, up_to=3)
    await lib.writer.refresh_committed_snapshot()
    assert [row[0] for row in tuples(await scan(lib.table))] == [1, 2, 3]
    assert [row[0] for row in await lib.rows()] == [1, 2, 3, 4, 5]

    assert RealtimeContext(lib.table).durable_offsets.floor == 3
    lib.recover()
    with pytest.raises(InvalidInputError, match="not from 3"):
        apply(lib, {3: "again"}, 2)


async def test_applied_and_written_rows_keep_their_order(library):
    lib = await library()
    apply(lib, {1: "applied", 2: "applied"}, 0)
    await lib.write({1: "written", 3: "written"}, offsets=[2, 3])
    apply(lib, {3: "applied"}, 4)
    expected = [(1, "written"), (2, "applied"), (3, "applied")]
    assert await lib.rows() == expected
    await lib.commit()
    assert tuples(await scan(lib.table)) == expected


async def test_closing_a_writer_with_applied_rows_is_an_error(library):
    lib = await library()
    apply(lib, {1: "a"}, 0)
    with pytest.raises(ConflictError, match="not prepared"):
        await lib.writer.close()
