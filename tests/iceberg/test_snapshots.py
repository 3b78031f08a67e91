"""A snapshot that is worked out from the one before has the right rows, and names its operation truly."""

import pytest

from rtd.format.manifests import ManifestEntry
from rtd.lake.version import Edit
from tests.simulation.iceberg_reader import IcebergReader
from tests.simulation.scenes import appending, numbered
from tests.simulation.world import simulated

pytestmark = pytest.mark.parametrize("version", ["v3", "v2"])


async def with_two_files(world, version):
    options = {"rtd.iceberg": version, "deletion-vectors.enabled": "true"}
    table = await appending(await world.machine().start(), options)
    for start in (0, 3):
        await table.commit_write(await table.write(numbered(start, start + 3)))
    return table


def shown(world):
    reader = IcebergReader(world.store)
    return reader.current()["snapshots"][-1]["summary"]["operation"], [key for key, _ in reader.rows()]


@simulated
async def test_a_restore_that_brings_rows_back_is_no_delete(world, version):
    table = await with_two_files(world, version)
    whole = await table.commit()
    await table.jobs.delete_where("k IN (0, 1)")
    assert shown(world) == ("delete", [2, 3, 4, 5])
    fewer = await table.commit()

    await table.jobs.restore(whole)
    assert shown(world) == ("overwrite", [0, 1, 2, 3, 4, 5])
    await table.jobs.delete_where("k = 2")
    await table.jobs.restore(fewer)  # It takes away more rows than it brings back.
    assert shown(world) == ("overwrite", [2, 3, 4, 5])


@simulated
async def test_an_index_file_that_marks_other_live_files_gets_another_delete_file(world, version):
    table = await with_two_files(world, version)
    await table.jobs.delete_where("k IN (1, 4)")
    ((bucket, files),) = table.running.versions.version.buckets.items()
    first, second = sorted(files.files, key=lambda file: file.min_sequence)
    for entries, keys in [
        ([ManifestEntry(False, bucket, -1, first)], [3, 5]),
        ([ManifestEntry(False, bucket, -1, second), ManifestEntry(True, bucket, -1, first)], [0, 2]),
    ]:
        await table.running.session.stages.upkeep.commit(lambda _, entries=entries: Edit("OVERWRITE", entries))
        await table.commit()
        assert shown(world)[1] == keys
