"""Another engine may change an option and leave the files as they are. They are then read right, or refused."""

from dataclasses import replace
from functools import partial

import pyarrow as pa
import pytest

from rtd.errors import UnsupportedError
from rtd.format.definition import TableDefinition
from rtd.format.manifests import ManifestEntry
from rtd.lake.bucket_reader import count_from_metadata
from rtd.lake.check import check_table
from rtd.lake.picking import pick_universal
from rtd.lake.version import Edit
from tests.simulation.world import simulated
from tests.support.engines import aggregating
from tests.support.reading import commit_rows, lookup_batches
from tests.support.tables import definition, scan, tuples

WITHOUT_VECTORS = {"deletion-vectors.enabled": "false"}
WITH_VECTORS = {"deletion-vectors.enabled": "true"}


async def made(world, options, key=("k",), partition_by=()):
    catalog = world.catalog()
    document = definition({"k": "INT", "v": "INT"}, key, partition_by, {"bucket": "1"} | options)
    await catalog.create("t", TableDefinition.from_json(document))
    return await catalog.open("t")


async def change_options(table, options):
    schema = table.schema
    await table.commit_schema(replace(schema, id=schema.id + 1, raw_options={**schema.raw_options, **options}))


async def commit_at_level(table, level, columns):
    """Commit rows, and move their file up without a look at the others."""
    await commit_rows(table, columns, lift=False)
    edit = Edit("COMPACT")
    for bucket, files in table.version.buckets.items():
        for file in (file for file in files.files if file.level == 0):
            edit.entries.append(ManifestEntry(False, bucket, files.total_buckets, file))
            edit.entries.append(ManifestEntry(True, bucket, files.total_buckets, replace(file, level=level)))
    await table.commit(table.version, edit)


async def assert_holds(world, rows):
    table = await world.catalog().open("t")
    assert tuples(await scan(table)) == rows
    assert (await scan(table, columns=[])).num_rows == len(rows)
    for value in {value for _, value in rows} | {10}:
        assert tuples(await scan(table, where=f"v = {value}")) == [row for row in rows if row[1] == value]
    for _ in range(2):  # The second time, the cache answers.
        found = [batch async for batch in lookup_batches(table, {"k": [1, 2, 3]})]
        assert tuples(pa.Table.from_batches(found)) == rows
    (bucket,) = table.version.buckets.values()
    assert count_from_metadata(table.schema, bucket, table.files.schemas) in (None, len(rows))
    return table


@pytest.mark.parametrize(("options", "value"), [({}, 5), (aggregating(v="sum"), 15)])
@simulated
async def test_levels_from_before_deletion_vectors_are_still_merged(world, options, value):
    table = await made(world, options | WITHOUT_VECTORS)
    await commit_at_level(table, 5, {"k": [1, 2], "v": [10, 10]})
    await commit_at_level(table, 4, {"k": [1], "v": [5]})
    await change_options(table, WITH_VECTORS)
    table = await assert_holds(world, [(1, value), (2, 10)])
    assert "deletion-vectors.enabled" in (await check_table(table))[0]
    await commit_rows(table, {"k": [3], "v": [1]})
    await assert_holds(world, [(1, value), (2, 10), (3, 1)])


@simulated
async def test_a_delete_from_before_deletion_vectors_is_compacted_together_with_its_row(world):
    table = await made(world, WITHOUT_VECTORS | {"num-sorted-run.compaction-trigger": "3", "num-levels": "6"})
    await commit_at_level(table, 5, {"k": range(10_000), "v": range(10_000)})
    await commit_at_level(table, 4, {"k": [1], "_kind": ["-D"]})
    await commit_at_level(table, 3, {"k": [2], "v": [5]})
    await change_options(table, WITH_VECTORS)
    (bucket,) = table.version.buckets.values()
    assert set(pick_universal(bucket, table.schema.options, True, 0).files) == set(bucket.files)


@simulated
async def test_a_level_that_was_rewritten_since_is_still_merged_with_an_older_one(world):
    table = await made(world, WITHOUT_VECTORS)
    await commit_at_level(table, 5, {"k": [1, 2], "v": [10, 10]})
    await change_options(table, WITH_VECTORS)
    await commit_at_level(table, 4, {"k": [1], "v": [5]})
    await assert_holds(world, [(1, 5), (2, 10)])


@pytest.mark.parametrize(
    ("options", "rows"), [({}, [(1, 5), (3, 10)]), (aggregating(v="sum"), [(1, 15), (2, 0), (3, 10)])]
)
@simulated
async def test_deletion_vectors_count_after_they_are_switched_off(world, options, rows):
    table = await made(world, options | WITH_VECTORS)
    await commit_rows(table, {"k": [1, 2, 3], "v": [10, 10, 10]})
    await commit_rows(table, {"k": [1, 2], "v": [5, 10], "_kind": ["+I", "-D"]})
    await change_options(table, WITHOUT_VECTORS)
    table = await assert_holds(world, rows)
    assert "deletion-vectors.enabled is off" in (await check_table(table))[0]


@pytest.mark.parametrize("option", [{"changelog-producer": "lookup"}, {"force-lookup": "true"}])
@simulated
async def test_levels_of_a_lookup_compaction_are_not_added_up_twice(world, option):
    table = await made(world, aggregating(v="sum"))
    await commit_at_level(table, 5, {"k": [1, 2, 3], "v": [10, 10, 10]})
    await commit_at_level(table, 4, {"k": [1, 2], "v": [11, 11]})
    await commit_at_level(table, 3, {"k": [1], "v": [12]})
    await commit_rows(table, {"k": [1, 3], "v": [100, 100]})
    first = replace(table.schema, raw_options={**table.schema.raw_options, **option})
    world.store.files["default.db/t/schema/schema-0"] = first.encode()
    await assert_holds(world, [(1, 112), (2, 11), (3, 110)])


@pytest.mark.parametrize(
    ("options", "change"),
    [
        ({"bucket": "2"}, {"bucket-key": "k"}),
        ({"bucket": "2"}, {"bucket-function.type": "mod"}),
        ({}, {"merge-engine": "first-row"}),
    ],
)
@simulated
async def test_files_that_the_new_options_would_misread_are_refused(world, options, change):
    table = await made(world, options | WITHOUT_VECTORS, key=("k", "v"))
    for level in (5, 4):
        await commit_at_level(table, level, {"k": [1, 2], "v": [10, 10]})
    already_open = await world.catalog().open("t")
    await change_options(table, change)
    for load in (already_open.refresh, partial(world.catalog().open, "t")):
        with pytest.raises(UnsupportedError, match=f"files from schema 0, .*{min(change)}"):
            await load()


@simulated
async def test_levels_of_partial_sums_are_refused_under_a_lookup_changelog(world):
    table = await made(world, aggregating(v="sum"))
    for level in (5, 4):
        await commit_at_level(table, level, {"k": [1], "v": [10]})
    await change_options(table, {"changelog-producer": "lookup"})
    with pytest.raises(UnsupportedError, match="changelog-producer"):
        await world.catalog().open("t")


@pytest.mark.parametrize(
    ("options", "is_read"),
    [
        ({"merge-engine": "partial-update"}, True),
        (aggregating(v="max"), True),
        (aggregating(v="sum"), False),
        ({"merge-engine": "partial-update", "partial-update.remove-record-on-delete": "true"}, False),
    ],
)
@simulated
async def test_levels_of_an_earlier_lookup_compaction_are_read_if_folding_twice_is_harmless(world, options, is_read):
    table = await made(world, options)
    await commit_at_level(table, 5, {"k": [1, 2], "v": [10, 10]})
    await commit_at_level(table, 4, {"k": [1], "v": [11]})
    first = replace(table.schema, raw_options={**table.schema.raw_options, "changelog-producer": "lookup"})
    await change_options(table, {})
    world.store.files["default.db/t/schema/schema-0"] = first.encode()
    if is_read:
        await commit_rows(await world.catalog().open("t"), {"k": [3], "v": [1]})
        await assert_holds(world, [(1, 11), (2, 10), (3, 1)])
    else:
        with pytest.raises(UnsupportedError, match="changelog-producer"):
            await world.catalog().open("t")


@simulated
async def test_files_stay_refused_when_the_option_that_shaped_them_is_reset(world):
    table = await made(world, {})
    await commit_rows(table, {"k": [1], "v": [10]})
    first = replace(table.schema, raw_options={**table.schema.raw_options, "pk-clustering-override": "true"})
    await change_options(table, {})
    world.store.files["default.db/t/schema/schema-0"] = first.encode()
    with pytest.raises(UnsupportedError, match="pk-clustering-override"):
        await world.catalog().open("t")


@simulated
async def test_a_new_name_for_the_null_partition_is_refused_only_if_it_has_files(world):
    table = await made(world, {"bucket": "-1"}, key=(), partition_by=["v"])
    await commit_rows(table, {"k": [1], "v": [1]})
    await change_options(table, {"partition.default-name": "none"})
    await commit_rows(table, {"k": [2], "v": pa.nulls(1, pa.int32())})
    assert tuples(await scan(await world.catalog().open("t"))) == [(1, 1), (2, None)]
    await change_options(table, {"partition.default-name": "other"})
    with pytest.raises(UnsupportedError, match=r"partition\.default-name"):
        await world.catalog().open("t")


@pytest.mark.parametrize("change", [{"bucket-key": "k"}, {"merge-engine": "first-row"}, {"ignore-delete": "true"}])
@simulated
async def test_a_change_that_the_files_fit_is_taken(world, change):
    table = await made(world, WITHOUT_VECTORS, key=("k", "v"))
    await commit_at_level(table, 5, {"k": [1], "v": [10]})
    await change_options(table, change)
    table = await world.catalog().open("t")
    await commit_rows(table, {"k": [2], "v": [10]})
    assert tuples(await scan(table)) == [(1, 10), (2, 10)]
