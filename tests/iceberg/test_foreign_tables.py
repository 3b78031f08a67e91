"""Switching the option on for the tables that Java and Paimon C++ wrote."""

import pytest

from rtd.errors import UnsupportedError
from tests.iceberg.test_old_files import data_files
from tests.interop.test_fixtures import install
from tests.support.iceberg_readers import Scan, plain_rows
from tests.support.tables import read, running, table_folder

pytestmark = pytest.mark.iceberg

SHOWN = """append_table_with_alter_table append_with_bitmap_alter_table java_deletion_vectors
java_partition_values_append java_schema_evolution_append pk_09 pk_dv_index_in_data_no_external
pk_table_scan_and_read_first_row pk_table_with_alter_table pk_table_with_dv_cardinality pk_with_bitmap_dv"""


def switch(value):
    return [{"set": {"option": "rtd.iceberg", "value": value}}]


async def assert_shown(readers, table, folder):
    expected = plain_rows(await read(table, committed=True))
    assert expected
    for name, reader in readers.items():
        assert plain_rows(reader.read(Scan(f"{folder}/iceberg"))) == expected, name
    assert (await table.describe())["problem"] is None


@pytest.mark.parametrize(("number", "name"), list(enumerate(SHOWN.split())))
async def test_every_reader_gives_rtds_rows(shared, iceberg_readers, tmp_path, number, name):
    install(shared, tmp_path, name)
    folder = table_folder(tmp_path, name)
    async with running(tmp_path) as engine:
        table = await engine.table(name)
        await table.alter(switch("v2" if number % 2 else "v3"))
        await table.commit_write(await table.write((await read(table)).slice(0, 2)))
        await assert_shown(iceberg_readers, table, folder)
        assert await table.check() == []
        await table.alter(switch("off"))
        assert not [path for path in (folder / "iceberg").rglob("*") if path.is_file()]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("java_key_date", "deletion-vectors.enabled=true"),
        ("java_partition_timestamp", "column 'at'"),
        ("java_dynamic_bucket", "read-only for rtd: bucket=-1"),
        ("append_complex_data", r"'f4' is TIMESTAMP\(9\)"),
    ],
)
async def test_a_refusal_gives_the_reason_and_changes_nothing(shared, tmp_path, name, cause):
    install(shared, tmp_path, name)
    before = set((tmp_path / "lake").rglob("*"))
    async with running(tmp_path) as engine:
        with pytest.raises(UnsupportedError, match=cause):
            await (await engine.table(name)).alter(switch("v3"))
    assert set((tmp_path / "lake").rglob("*")) == before


async def test_files_without_ids_allow_a_name_to_move_only_once_they_are_rewritten(shared, iceberg_readers, tmp_path):
    install(shared, tmp_path, "pk_09")
    folder = table_folder(tmp_path, "pk_09")
    async with running(tmp_path) as engine:
        table = await engine.table("pk_09")
        await table.alter(switch("v3"))
        with pytest.raises(UnsupportedError, match=r"no field ids.* 'f3'; `rtd compact"):
            await table.alter([{"rename": {"from": "f3", "to": "g"}}])
        await table.alter([{"drop": "f3"}, {"add": {"name": "g", "type": "DOUBLE"}}])
        await assert_shown(iceberg_readers, table, folder)
        again = [{"add": {"name": "f3", "type": "DOUBLE"}}]
        with pytest.raises(UnsupportedError, match=r"no field ids.* 'f3'; `rtd compact"):
            await table.alter(again)
        earlier = table.running.versions.version.id
        await table.compact()
        await table.alter(again)
        await assert_shown(iceberg_readers, table, folder)
        await table.jobs.restore(earlier)
        await assert_shown(iceberg_readers, table, folder)


async def test_without_the_option_a_compaction_rewrites_only_what_would_be_misread(shared, iceberg_readers, tmp_path):
    install(shared, tmp_path, "pk_09")
    async with running(tmp_path) as engine:
        table = await engine.table("pk_09")
        javas = data_files(table)
        await table.compact()
        assert javas & data_files(table)
        rename = [{"rename": {"from": "f3", "to": "g"}}]
        with pytest.raises(UnsupportedError, match=r"no field ids.* 'f3'; change the columns in an alter of their own"):
            await table.alter(rename + switch("v3"))
        await table.alter(rename)
        await table.compact()
        assert not javas & data_files(table)
        await table.alter(switch("v3"))
        await assert_shown(iceberg_readers, table, table_folder(tmp_path, "pk_09"))


async def test_a_restore_rewrites_files_without_ids_whose_names_have_moved(shared, iceberg_readers, tmp_path):
    name = "java_schema_evolution_append"
    install(shared, tmp_path, name)
    async with running(tmp_path) as engine:
        table = await engine.table(name)
        await table.alter(switch("v3"))
        await table.jobs.restore(5)
        await assert_shown(iceberg_readers, table, table_folder(tmp_path, name))
