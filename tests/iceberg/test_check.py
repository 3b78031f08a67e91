"""What `rtd check` says where Iceberg's own files are sound, and yet its readers would fail or be misled."""

import json
import shutil

import pyarrow as pa
import pytest

from tests.support.tables import create, running, table_folder


def lose_replaced_data_files(folder):
    for path in sorted(folder.glob("bucket-0/data-*"), key=lambda path: path.stat().st_mtime_ns)[:-1]:
        path.unlink()


def show_older_rows(folder):
    number = (folder / "iceberg/metadata/version-hint.text").read_text()
    path = folder / f"iceberg/metadata/v{number}.metadata.json"
    metadata = json.loads(path.read_text())
    *_, older, current = metadata["snapshots"]
    current["manifest-list"] = older["manifest-list"]
    path.write_text(json.dumps(metadata))


@pytest.mark.parametrize(
    ("spoil", "words"),
    [(lose_replaced_data_files, ".parquet is missing"), (show_older_rows, "other data files than Paimon's")],
)
async def test_a_fault_is_named_and_the_advice_mends_it(tmp_path, spoil, words):
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "INT"}, ["k"], options={"rtd.iceberg": "v3", "bucket": "1"})
        for keys in ([1, 2, 3], [2]):
            await table.commit_write(await table.write(pa.table({"k": keys})))
        assert await table.check() == []
        await table.compact()
        spoil(table_folder(tmp_path))
        problems = await table.check()
        assert problems
        assert all("Iceberg's metadata" in problem and words in problem for problem in problems), problems
        for value in ("off", "v3"):
            await table.alter([{"set": {"option": "rtd.iceberg", "value": value}}])
        assert await table.check() == []


async def test_metadata_that_is_written_anew_gives_out_no_row_id_again(tmp_path):
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "INT"}, [], options={"rtd.iceberg": "v3"})
        await table.commit_write(await table.write(pa.table({"k": [1, 2, 3]})))
        before = (await table.iceberg()).metadata
        shutil.rmtree(table_folder(tmp_path) / "iceberg/files")
        assert await table.check() == []
        after = (await table.iceberg()).metadata
        assert after.table_uuid == before.table_uuid
        assert (after.current.first_row_id, after.next_row_id) == (3, 6)


async def test_a_folder_that_cannot_be_written_is_left_to_describe(tmp_path):
    async with running(tmp_path) as engine:
        table = await create(engine, {"k": "INT"}, [], options={"rtd.iceberg": "v3"})
        await table.commit_write(await table.write(pa.table({"k": [1]})))
        folder = table_folder(tmp_path) / "iceberg"
        shutil.rmtree(folder)
        folder.touch()
        [problem] = await table.check()
        assert "`rtd describe default.t`" in problem
        assert str(folder) in (await table.describe())["problem"]
