"""The checker must notice each fault that readers would not."""

from dataclasses import replace

import pyarrow as pa
import pytest

from rtd.format.binary_row import EMPTY_ROW
from rtd.format.buckets import BucketId
from rtd.format.manifests import ManifestEntry
from rtd.lake.check import check_table
from rtd.lake.file_writer import FileWriter
from rtd.lake.version import Edit
from rtd.realtime import RealtimeSchemaLayout, open_table
from tests.support.tables import definition

BUCKET = BucketId(EMPTY_ROW, 0)


@pytest.fixture
async def table(tmp_path, request):
    options = {"bucket": getattr(request, "param", "1")}
    async with open_table(tmp_path, "t", create=definition({"k": "INT", "v": "INT"}, ["k"], options=options)) as opened:
        yield opened


async def write(table, keys, level=1, kind=0):
    columns = [list(range(len(keys))), [kind] * len(keys), keys, keys]
    writer = FileWriter(table.files, table.schema, BUCKET, level=level)
    await writer.write(pa.record_batch(columns, schema=RealtimeSchemaLayout(table.schema).commit))
    return (await writer.finish())[0]


async def problems(table, *files):
    entries = [ManifestEntry(True, BUCKET, table.schema.options.buckets, file) for file in files]
    await table.commit(table.version, Edit("APPEND", entries))
    return "\n".join(await check_table(table))


async def test_a_sound_table_has_no_problems(table):
    assert (
        await problems(table, await write(table, [1, 2]), await write(table, [3]), await write(table, [1], 0, 3)) == ""
    )


@pytest.mark.parametrize("keys", [[1, 3, 2, 4], [1, 2, 2]])
async def test_unsorted_or_repeated_keys(table, keys):
    assert "not sorted by key, or has a key twice" in await problems(table, await write(table, keys, level=0))


async def test_files_that_overlap_in_a_level(table):
    assert "overlap in level 1" in await problems(table, await write(table, [1, 3]), await write(table, [2, 4]))


async def test_a_key_alive_in_two_levels(table):
    assert "more than one live row" in await problems(
        table, await write(table, [1, 3]), await write(table, [3], level=2)
    )


async def test_a_retraction_above_level_0(table):
    assert "holds retractions at level 1" in await problems(table, await write(table, [1], kind=3))


@pytest.mark.parametrize("table", ["4"], indirect=True)
async def test_rows_in_the_wrong_bucket(table):
    assert "belong in bucket-2" in await problems(table, await write(table, [1]))


@pytest.mark.parametrize(
    ("field", "message"),
    [
        ("rows", "has 3 rows"),
        ("retractions", "has 3 retractions"),
        ("max_key", "keys outside the range"),
        ("value_stats", "column 'v' outside its statistics"),
        ("key_stats", "column 'k' outside its statistics"),
        ("max_sequence", "sequence numbers outside"),
        ("name", "cut short|shorter|damaged"),
    ],
)
async def test_a_manifest_that_misdescribes_its_file(table, field, message):
    file, other = await write(table, [1, 2, 3], level=0, kind=3), await write(table, [1], level=0)
    found = await problems(table, replace(file, **{field: getattr(other, field)}))
    assert any(part in found for part in message.split("|")), found
