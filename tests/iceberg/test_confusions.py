"""What a running table does about the paths and names that some readers get wrong."""

import pytest

import rtd
from rtd.errors import UnsupportedError
from tests.support.iceberg import iceberg_table


@pytest.mark.parametrize("folder", ["a*b", "a?b"])
async def test_a_warehouse_whose_path_is_a_pattern_has_no_iceberg_tables(tmp_path, folder):
    async with rtd.open(tmp_path, warehouse=tmp_path / folder, iceberg="v3") as db:
        with pytest.raises(UnsupportedError, match=r"does not allow \* or \? in the path"):
            await db.create_table("t", {"id": "INT"}, options={"rtd.iceberg": "v3"})
        table = await db.create_table("t", {"id": "INT"})
        described = await table.describe()
        assert described["iceberg"] is None
        assert "does not allow * or ?" in described["warnings"][0]
        with pytest.raises(UnsupportedError, match=r"does not allow \* or \? in the path"):
            await table.alter([{"set": {"option": "rtd.iceberg", "value": "v2"}}])


async def test_only_a_reused_name_has_all_files_added_anew_and_the_history_stays(tmp_path):
    folder = tmp_path / "warehouse/default.db/t"
    async with rtd.open(tmp_path, commit_interval="1h") as db:
        table = await db.create_table("t", {"id": "INT", "x": "INT"}, primary_key=["id"], options={"rtd.iceberg": "v3"})
        await table.write([{"id": 1, "x": 1}])
        before = await table.commit()
        await table.alter([{"drop": "x"}, {"add": {"name": "y", "type": "INT"}}])
        assert iceberg_table(folder).current_snapshot().snapshot_id == before
        await table.alter([{"add": {"name": "x", "type": "STRING"}}])

    async with rtd.open(tmp_path) as db:
        assert (await db.table("t").read()).to_pylist() == [{"id": 1, "y": None, "x": None}]
        assert await db.table("t").check() == []
    published = iceberg_table(folder)
    (manifest,) = published.current_snapshot().manifests(published.io)
    assert [entry.snapshot_id for entry in manifest.fetch_manifest_entry(published.io)] == [before + 1]
    assert published.snapshot_by_id(before + 1).schema_id == published.schema().schema_id
    assert published.scan(snapshot_id=before).to_arrow().to_pylist() == [{"id": 1, "x": 1}]
