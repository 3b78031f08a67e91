"""After each job, Java, pypaimon and paimon-rust read the same rows as rtd, and Java can go on writing the table."""

import json
from contextlib import AsyncExitStack, asynccontextmanager
from copy import deepcopy
from random import Random

import anyio
import pyarrow as pa
import pytest

from rtd.engine.evolution import write_evolving
from tests.interop.resident import resident
from tests.interop.test_fixtures import install
from tests.support.engines import aggregating
from tests.support.model import Model
from tests.support.rust_reader import read_table
from tests.support.tables import create, read, running, table_folder

COLUMNS = {"p": "STRING", "k": "INT", "v": "BIGINT", "s": "STRING", "t": "INT"}
DAYS = ["2001-01-01", "2037-01-01", "2037-01-02"]
OLD_S, YOUNG_S = 10**9, 2**31 - 1
VECTORS, NO_VECTORS = {"deletion-vectors.enabled": "true"}, {"deletion-vectors.enabled": "false"}
TWO_BUCKETS = {"bucket": "2"}
BUCKETED = TWO_BUCKETS | {"bucket-key": "k"}
# Each shape has a primary key or none, partition columns, and options.
SHAPES = {
    "vectors": (["p", "k"], ["p"], TWO_BUCKETS | VECTORS),
    "merge-on-read": (["p", "k"], ["p"], TWO_BUCKETS | NO_VECTORS),
    "changelog": (["k"], [], TWO_BUCKETS | NO_VECTORS | {"changelog-producer": "input"}),
    "sequence-field": (["p", "k"], ["p"], TWO_BUCKETS | {"sequence.field": "v"}),
    "first-row": (["p", "k"], ["p"], TWO_BUCKETS | {"merge-engine": "first-row"}),
    "partial-update": (["k"], [], TWO_BUCKETS | {"merge-engine": "partial-update"}),
    "aggregation": (["p", "k"], ["p"], TWO_BUCKETS | aggregating(v="sum")),
    "aggregation-vectors": (["k"], [], TWO_BUCKETS | VECTORS | aggregating(v="sum")),
    "append": ([], ["p"], {}),
    "append-vectors": ([], [], VECTORS),
    "append-buckets": ([], [], BUCKETED),
    "append-buckets-vectors": ([], ["p"], BUCKETED | VECTORS),
}
JAVA_SHAPES = {name: SHAPES[name] for name in ("vectors", "changelog", "first-row")} | {
    "append-file-index": ([], ["p"], BUCKETED | {"file-index.bloom-filter.columns": "k,s"}),
}
# Tables that Java has left, each with a column for conditions.
FIXTURES = {
    "append_with_bitmap_no_embedding": "f1",
    "java_deletion_vectors": "n",
    "pk_dv_index_in_data_no_external": "f2",
    "pk_table_scan_and_read_first_row": "f2",
    "pk_table_scan_and_read_mor": "f2",
    "pk_table_with_alter_table": "key_2",
    "pk_with_bitmap_dv": "f1",
}
ONE_SNAPSHOT = {"snapshot.num-retained.min": "1", "snapshot.num-retained.max": "1", "snapshot.expire.limit": "1000"}


@pytest.fixture(scope="module")
def others(oracles, tmp_path_factory):
    with resident(oracles, tmp_path_factory.mktemp("oracles")) as processes:
        yield processes


@pytest.fixture(params=["rust", pytest.param("all", marks=pytest.mark.interop)])
def others_if_wanted(request):
    return request.getfixturevalue("others") if request.param == "all" else None


@pytest.fixture(autouse=True)
def quick_retention(monkeypatch):
    monkeypatch.setattr("rtd.engine.scheduler._TICK_S", 0.02)


def setting(option, value):
    return {"set": {"option": option, "value": value}}


class History(AsyncExitStack):
    """A running table beside its model. Each step ends with every reader's rows compared with the model's."""

    def __init__(self, home, oracles, others, name="t"):
        super().__init__()
        self.home, self.oracles, self.others, self.name = home, oracles, others, name
        self.folder = table_folder(home, name)
        self.readers = ["java", "python"] if others else []
        self.has_java_manifests = False
        self.random = Random(0)
        self.model = None

    async def start(self, *definition):
        """Start the engine. With a definition, it creates the table."""
        engine = await self.enter_async_context(running(self.home))
        self.table = await (create(engine, *definition) if definition else engine.table(self.name))
        schema = self.table.schema
        self.model = self.model or Model(schema.by_name, schema.primary_keys, schema.raw_options)
        return self.table

    @asynccontextmanager
    async def stopped(self):
        """Java's commits are not create-if-absent, so it must not meet a compaction of rtd's."""
        await self.aclose()
        yield
        await self.start()

    def rows(self, count=30, **fixed):
        choices = {"p": DAYS, "k": range(25), "v": range(100), "s": [None, "a", "b", "c"], "t": [OLD_S, *[YOUNG_S] * 4]}
        return [{name: self.random.choice(values) for name, values in choices.items()} | fixed for _ in range(count)]

    def arrow(self, rows):
        return pa.Table.from_pylist(rows, self.table.schema.arrow)

    async def agree(self, when):
        expected = self.oracles.lines(self.arrow(self.model.rows))
        assert expected, f"{when}: a table without rows would show little"
        assert self.oracles.lines(await read(self.table)) == expected, when
        assert self.oracles.lines(read_table(self.folder)) == expected, when
        for reader in self.readers:
            rows = self.others.read(reader, self.folder, pad_manifests=self.has_java_manifests)
            assert rows == expected, (when, reader)

    @asynccontextmanager
    async def job(self, name, kind):
        """The block's job must make one snapshot of this kind. Claims and compactions may come beside it."""
        before = await self.table.commit()
        yield
        after = self.table.running.versions.version.id
        kinds = [self.kind_of(number) for number in range(before + 1, after + 1)]
        assert kind in kinds, name
        kinds.remove(kind)
        assert set(kinds) <= {"COMPACT"}, name
        await self.agree(name)

    def kind_of(self, snapshot_id):
        return json.loads((self.folder / f"snapshot/snapshot-{snapshot_id}").read_text())["commitKind"]

    async def write(self, rows=None):
        rows = rows or self.rows()
        await self.table.commit_write(await self.table.write(self.arrow(rows)))
        for row in rows:
            self.model.write(row)

    def java_writes(self, rows=None, options=None):
        rows = rows or self.rows()
        self.others.write(self.folder, rows, options)
        self.has_java_manifests = True
        for row in rows:
            self.model.write(row)

    async def delete(self, where, test, *, whole_partitions=False):
        """Spark's DELETE appends `-D` rows where it can. To drop a file or add a vector is an OVERWRITE."""
        takes_tombstones = self.model.key and self.model.engine == "deduplicate" and not whole_partitions
        async with self.job(f"delete where {where}", "APPEND" if takes_tombstones else "OVERWRITE"):
            job = await self.table.jobs.delete_where(where)
            count = self.model.delete_where(test, whole_partitions=whole_partitions)
            assert count
            assert job["rows"] == count or (whole_partitions and job["rows"] is None)
        if self.table.schema.has_lifts:
            self.model.forget_tombstones()

    async def replace(self, rows, where=None, test=lambda row: True, *, whole_partitions=True):
        new = self.model.emptied()
        for row in rows:
            new.write(row)
        async with self.job(f"replace where {where}", "OVERWRITE"):
            await self.table.jobs.replace(self.arrow(rows), where)
            self.model.replace(new, test, whole_partitions=whole_partitions)

    async def restore(self, as_of, model):
        async with self.job(f"restore {as_of}", "OVERWRITE"):
            await self.table.jobs.restore(as_of)
            self.model = deepcopy(model)

    async def change_buckets(self, count):
        """Java's rescale is an INSERT OVERWRITE."""
        if self.table.schema.options.buckets > 0:
            async with self.job(f"{count} buckets", "OVERWRITE"):
                await self.table.alter([setting("bucket", count)])

    async def expire(self, options, kind, where, test, *, whole_partitions=False):
        """Java drops old partitions by an OVERWRITE, and old rows as it compacts."""
        async with self.job(f"expiry of {where}", kind):
            await self.table.alter([setting(*option) for option in options.items()])
            with anyio.fail_after(60):
                while await self.table.count(where) or self.table.running.jobs.active:  # noqa: ASYNC110
                    await anyio.sleep(0.01)
            assert self.model.remove(test, whole_partitions=whole_partitions)
        await self.table.alter([{"reset": option} for option in options])

    async def purge(self):
        await self.table.jobs.purge()
        self.model.forget_tombstones()
        assert self.kind_of(self.table.running.versions.version.id) == "COMPACT"
        await self.agree("purge")

    async def every_job(self):
        """It ends with a restore, whose files are the most likely to be lost to another engine's expiry."""
        table = self.table
        is_partitioned = bool(table.schema.partition_keys)
        await self.delete("v < 20 OR s = 'a'", lambda row: row["v"] < 20 or row["s"] == "a")
        await self.write()
        await self.replace(self.rows(8, s="b"), "s = 'b'", lambda row: row["s"] == "b", whole_partitions=False)
        await self.purge()
        await self.write()
        if self.model.key:  # Java expires no rows of an append table.
            options = {"record-level.expire-time": "1 d", "record-level.time-field": "t"}
            await self.expire(options, "COMPACT", f"t = {OLD_S}", lambda row: row["t"] == OLD_S)
        await self.delete("k = 7 OR v > 90", lambda row: row["k"] == 7 or row["v"] > 90)
        await table.tags.create("first")
        first = deepcopy(self.model)
        if is_partitioned:
            old, middle, new = (
                {"where": f"p = '{day}'", "test": lambda row, day=day: row["p"] == day, "whole_partitions": True}
                for day in DAYS
            )
            await self.expire({"partition.expiration-time": "1 d"}, "OVERWRITE", **old)
            await self.replace(self.rows(8, p=DAYS[1]), **middle)
            await self.delete(**new)
        await self.change_buckets(3)
        await self.write()
        await self.delete("v < 30", lambda row: row["v"] < 30)
        second_id = await table.commit()
        second = deepcopy(self.model)
        await table.tags.create("second")
        await self.restore("first", first)
        await self.replace(self.rows())
        await self.restore(second_id, second)
        for name in ("first", "second"):
            await table.tags.delete(name)

    async def java_takes_a_turn(self, rows=None):
        """Java writes, then expires all snapshots but one, and then compacts. After that rtd writes again."""
        rows = rows or self.rows(v=100)  # No row is late, since Java may forget a delete at any compaction.
        async with self.stopped():
            self.java_writes(rows, ONE_SNAPSHOT)
        await self.agree("Java's write")
        async with self.stopped():
            (self.folder / "consumer/consumer-rtd").unlink()  # It keeps rtd's snapshots from Java's expiry.
            self.java_writes(rows, ONE_SNAPSHOT)
            assert len(list(self.folder.glob("snapshot/snapshot-*"))) == 1
        await self.agree("Java's expiry")
        if self.model.key or not self.table.schema.options.deletion_vectors:  # Java 0.9 cannot compact the others.
            async with self.stopped():
                self.others.compact(self.folder, ONE_SNAPSHOT)
            self.model.forget_tombstones()
            await self.agree("Java's compaction")
        await self.write(rows)
        await self.agree("rtd's write")


@pytest.mark.parametrize("shape", SHAPES)
async def test_every_job_on_a_table_of_ours(oracles, others_if_wanted, tmp_path, shape):
    async with History(tmp_path, oracles, others_if_wanted) as history:
        await history.start(COLUMNS, *SHAPES[shape])
        await history.write()
        await history.write()
        await history.every_job()
        if others_if_wanted:
            await history.java_takes_a_turn()
            await history.delete("k < 12", lambda row: row["k"] < 12)
        assert await history.table.check() == []


@pytest.mark.interop
@pytest.mark.parametrize("shape", JAVA_SHAPES)
async def test_every_job_on_a_table_that_java_has_made_and_written(oracles, others, tmp_path, shape):
    key, partition, options = JAVA_SHAPES[shape]
    folder = table_folder(tmp_path)
    fields = [{"id": at, "name": name, "type": kind} for at, (name, kind) in enumerate(COLUMNS.items())]
    options = options | {"file.format": "parquet", "file-index.in-manifest-threshold": "1 b"}
    others.create(folder, {"fields": fields, "partitionKeys": partition, "primaryKeys": key, "options": options})
    async with History(tmp_path, oracles, others) as history:
        await history.start()
        async with history.stopped():
            for _ in range(3):
                history.java_writes()
        await history.every_job()
        await history.java_takes_a_turn()
        await history.purge()
        assert await history.table.check() == []


@pytest.mark.parametrize("name", FIXTURES)
async def test_jobs_on_the_files_of_later_javas(shared, oracles, others_if_wanted, tmp_path, name):
    install(shared, tmp_path, name)
    column = FIXTURES[name]
    async with History(tmp_path, oracles, others_if_wanted, name) as history:
        table = await history.start()
        history.has_java_manifests = True
        if table.schema.options.index_in_bucket and others_if_wanted:  # Java 0.9 does not know the option.
            history.readers.remove("java")
        rows = (await read(table)).to_pylist()
        for row in rows:
            history.model.write(row)
        original = deepcopy(history.model)
        await table.tags.create("original")
        value = next(row[column] for row in rows if row[column] is not None)
        where, test = f"{column} = {value}", lambda row: row[column] == value
        await history.delete(where, test)
        await history.restore("original", original)
        await history.replace(list(filter(test, rows))[:1], where, test, whole_partitions=False)
        await history.change_buckets(5)
        await history.restore("original", original)
        await table.tags.delete("original")
        if "java" in history.readers:
            await history.java_takes_a_turn(rows[:3])
        await history.delete(where, test)
        await history.purge()
        assert await history.table.check() == []


@pytest.mark.parametrize("shape", ["vectors", "merge-on-read", "append"])
async def test_jobs_on_an_evolved_table_with_json(oracles, others_if_wanted, tmp_path, shape):
    documents = ['{"a":[1,{"b":null}],"é":"x"}', "[]", None]
    async with History(tmp_path, oracles, others_if_wanted) as history:
        table = await history.start(COLUMNS | {"j": "JSON"}, *SHAPES[shape])
        await history.write([row | {"j": history.random.choice(documents)} for row in history.rows()])
        await table.tags.create("narrow")
        history.model.rename(None, "x")
        narrow = deepcopy(history.model)

        rows = history.rows(10, t=2**40, j=documents[0], x=1.5)
        await table.commit_write(await write_evolving(table, pa.Table.from_pylist(rows)))
        assert [str(table.schema.field(name).type) for name in "txj"] == ["BIGINT", "DOUBLE", "STRING"]
        for row in rows:
            history.model.write(row)
        await history.agree("evolve")
        await history.delete("x IS NULL AND j = '[]'", lambda row: row["x"] is None and row["j"] == "[]")
        await history.change_buckets(3)
        await history.restore("narrow", narrow)
        await table.tags.delete("narrow")
        if others_if_wanted:
            await history.java_takes_a_turn(rows)
        await history.purge()
        assert await history.table.check() == []


@pytest.mark.interop
async def test_java_goes_on_after_a_change_of_options(oracles, others, tmp_path):
    """Java 0.9 can write under `uncompressed` but not under `none`. Java 2.0 takes both."""
    options = {"file.compression": "uncompressed", "changelog-producer": "input", "metadata.stats-mode": "counts"}
    options |= {"num-sorted-run.compaction-trigger": "2", "target-file-size": "1 kb"}
    async with History(tmp_path, oracles, others) as history:
        table = await history.start(COLUMNS, *SHAPES["merge-on-read"])
        await history.write()
        await table.alter([setting(*option) for option in options.items()])
        await history.write()
        await history.agree("alter")
        await history.java_takes_a_turn()
        assert await history.table.check() == []
