"""Tags between rtd and other engines."""

import json
import time

import anyio
import pytest
from pypaimon_rust.datafusion import SQLContext

from rtd.engine.tags import Tags
from rtd.format.tagging import is_automatic_name
from rtd.lake.expiry import expire
from tests.simulation.scenes import batch, keyed
from tests.support.tables import drain, running, table_folder, tuples

ONE_SNAPSHOT = {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1"}
TAGGED = [(1, "new"), (2, "b")]
NAMES = ("plain", "retained")
PYPAIMON = """
import json, sys
from pypaimon.table.file_store_table import FileStoreTable
options = {"scan.native-plan.enabled": "false", "read.native.enabled": "false", "scan.tag-name": sys.argv[2]}
builder = FileStoreTable.from_path(sys.argv[1]).copy(options).new_read_builder()
print(json.dumps(builder.new_read().to_arrow(builder.new_scan().plan().splits()).to_pylist()))
"""


@pytest.fixture
def utc(monkeypatch):
    """A tag's time of creation has no zone, and the Java oracle runs in UTC."""
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "UTC")
        time.tzset()
        yield
    time.tzset()


@pytest.fixture
async def tagged(tmp_path, utc, monkeypatch):
    """The folder of a table with deletion vectors, in which only the tags keep the rows `TAGGED`."""
    monkeypatch.setattr("rtd.engine.scheduler._CHORES", ())  # The brief tag is left for Java to remove.
    async with running(tmp_path) as engine:
        table = await keyed(engine, ONE_SNAPSHOT)
        await table.commit_write(await table.write(batch((1, "old"), (2, "b"))))
        await table.write(batch((1, "new")))
        made = await Tags(table).create("plain")
        await Tags(table).create("retained", retain="1d")
        await Tags(table).create("brief", retain="1s")
        await table.truncate()
        await expire(table.running.versions)
    assert not (table_folder(tmp_path) / f"snapshot/snapshot-{made['snapshot_id']}").exists()
    return table_folder(tmp_path)


def pairs(rows):
    return sorted((row["k"], row["v"]) for row in rows)


async def test_rust_reads_our_tags(tagged, tmp_path):
    context = SQLContext()
    context.register_catalog("lake", {"warehouse": str(tmp_path / "lake")}, default_database="")
    for name in NAMES:
        batches = context.sql(f"SELECT * FROM lake.\"default\".t VERSION AS OF '{name}'")
        assert pairs(row for rows in batches for row in rows.to_pylist()) == TAGGED


@pytest.mark.interop
async def test_pypaimon_reads_our_tags(tagged, oracles):
    oracles._require("python")
    for name in NAMES:
        done = await anyio.run_process(
            [oracles.home / "venv/bin/python", "-I", "-c", PYPAIMON, tagged, name], stderr=None
        )
        assert pairs(json.loads(done.stdout)) == TAGGED


@pytest.mark.interop
async def test_java_reads_our_tags_and_expires_them_on_time(tagged, oracles, tmp_path):
    expires_s = (tagged / "tag/tag-brief").stat().st_mtime + 1.1
    await anyio.sleep(max(0, expires_s - time.time()))
    oracles.write(tagged, [{"k": 3, "v": "c"}])
    assert sorted(path.name for path in (tagged / "tag").iterdir()) == [f"tag-{name}" for name in NAMES]
    output = tmp_path / "rows.jsonl"
    for name in NAMES:
        oracles._run("java-tool", f"--option=scan.tag-name={name}", "read", tagged, output)
        assert sorted(output.read_text().splitlines()) == oracles.lines(batch(*TAGGED))


@pytest.mark.interop
async def test_rtd_reads_javas_automatic_tag(tmp_path, oracles, utc):
    folder = table_folder(tmp_path)
    fields = [{"id": 0, "name": "k", "type": "BIGINT NOT NULL"}, {"id": 1, "name": "v", "type": "STRING"}]
    options = {"bucket": "1", "file.format": "parquet", "tag.automatic-creation": "process-time"}
    options |= {"tag.default-time-retained": "7 d"}
    oracles.create(folder, {"fields": fields, "partitionKeys": [], "primaryKeys": ["k"], "options": options})
    oracles.write(folder, [{"k": 1, "v": "java"}])
    async with running(tmp_path) as engine:
        table = await engine.table("t")
        await table.write(batch((1, "rtd")))
        await table.commit()
        (tag,) = await Tags(table).list()
        assert is_automatic_name(table.schema, tag["name"])
        assert tag["expires_ms"] - tag["time_ms"] == pytest.approx(7 * 86_400_000, abs=600_000)
        with await (await table.running.serving()).pin(as_of=tag["name"]) as view:
            async with view.scan() as plan:
                assert tuples(await drain(plan)) == [(1, "java")]
