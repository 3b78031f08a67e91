"""The connector on a real Spark, with two executor processes. `make test-spark` runs this; `make test` does not."""

import os
import sys
import threading
import time
from datetime import UTC, date, datetime
from decimal import Decimal

import pyspark
import pytest
from pyspark.sql import SparkSession
from pyspark.sql import functions as f

import rtd
import rtd.spark
from tests.spark.samples import in_three_places, new_table, ordered, orders
from tests.support.daemon import eventually, running_server
from tests.support.s3 import Bucket

SETTINGS = {
    "spark.driver.host": "127.0.0.1",
    "spark.driver.bindAddress": "127.0.0.1",
    "spark.executor.memory": "512m",
    "spark.ui.enabled": "false",
    "spark.ui.showConsoleProgress": "false",
    "spark.master.rest.enabled": "false",
    "spark.task.maxFailures": "2",
    "spark.sql.shuffle.partitions": "2",
    "spark.sql.session.timeZone": "Asia/Kolkata",
    "spark.sql.execution.arrow.maxRecordsPerBatch": "500",
    "spark.sql.python.filterPushdown.enabled": "true",
}


@pytest.fixture(scope="module")
def bucket(moto_endpoint):
    with Bucket.temporary(moto_endpoint) as made:
        yield made


@pytest.fixture(scope="module")
def spark(tmp_path_factory, bucket):
    folder = tmp_path_factory.mktemp("spark")
    # The cluster's workers keep their files under Spark's home, so it gets one outside the environment.
    for name in ("bin", "jars"):
        (folder / name).symlink_to(os.path.join(pyspark.__path__[0], name))
    (folder / "RELEASE").touch()
    variables = {
        "SPARK_HOME": str(folder),
        "SPARK_SCALA_VERSION": "2.13",
        "SPARK_LOCAL_IP": "127.0.0.1",
        "SPARK_LOCAL_HOSTNAME": "127.0.0.1",
        "SPARK_LOCAL_DIRS": str(folder),
        "PYSPARK_PYTHON": sys.executable,
        # Spark starts many Pythons, and each would compile all of PySpark anew.
        "PYTHONPYCACHEPREFIX": os.environ.get("PYTHONPYCACHEPREFIX", str(folder / "bytecode")),
        "PYTHONDONTWRITEBYTECODE": "",
        "JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1 -XX:+UseSerialGC",
    }
    settings = SETTINGS | {"spark.sql.warehouse.dir": str(folder / "warehouse")}
    settings |= {f"spark.executorEnv.{name}": value for name, value in bucket.env.items()}
    with pytest.MonkeyPatch.context() as patch:
        for name, value in variables.items():
            patch.setenv(name, value)
        with SparkSession.builder.master("local-cluster[2,1,512]").config(map=settings).getOrCreate() as session:
            rtd.spark.register(session)
            yield session


@pytest.fixture
def load(spark, server):
    return lambda table, **options: spark.read.format("rtd").options(url=server.url, **options).load(table.name)


@pytest.fixture
def save(server):
    def run(frame, table, mode="append", **options):
        frame.write.format("rtd").options(url=server.url, **options).mode(mode).save(table.name)

    return run


def wide(frame):
    """Rows of a kilobyte, so that a few thousand take several requests."""
    return frame.select("id", f.repeat(f.lit("x"), 1000).alias("note"))


def fail_once_at(row_id, marker, server, table):
    """A step that lets rows through and, the first time, fails at a row, once some have reached the table."""
    url, name = server.url, table.name

    def step(batches):
        for batch in batches:
            if row_id in batch["id"].to_pylist() and not os.path.exists(marker):
                with rtd.blocking(rtd.connect(url)) as db:
                    while not (landed := db.table(name).count(f"id BETWEEN {row_id // 10_000 * 10_000} AND {row_id}")):
                        time.sleep(0.1)
                marker.write_text(str(landed))
                raise OSError("a passing fault")
            yield batch

    return step


def ids(table):
    return sorted(table.read(columns=["id"])["id"].to_pylist())


def test_tasks_run_in_processes_of_their_own(spark):
    eventually(lambda: spark.sparkContext._jsc.sc().getExecutorMemoryStatus().size() == 3, 120)  # With the driver.
    assert not spark.sparkContext._jsc.sc().isLocal()


def test_spark_and_a_scan_agree_while_writes_go_on(db, load):
    table = in_three_places(db)
    description = table.describe()
    levels = {level["level"] for level in description["levels"] if level["rows"]}
    assert (min(levels), max(levels) > 0, description["memory"]["building_rows"] > 0) == (0, True, True)
    frame, scans, done = load(table), {}, threading.Event()

    def write():
        """Each request touches every bucket, and its amounts name it."""
        turn = 0
        while not done.wait(0.1):
            turn += 1
            table.write(orders([*range(590, 610), 1000 + turn], 1_000_000 * turn))
            scans[turn] = table.read()
            if turn % 10 == 0:
                table.commit()

    writer = threading.Thread(target=write)
    writer.start()
    try:
        eventually(lambda: scans)
        results = [frame.toArrow() for _ in range(2)]
    finally:
        done.set()
        writer.join()
    turns = [max(rows["amount"].to_pylist()) // 1_000_000 for rows in results]
    assert turns[0] < turns[1]
    for turn, rows in zip(turns, results, strict=True):
        assert ordered(rows) == ordered(scans[turn])


def test_an_action_runs_again_after_its_lease_has_lapsed(db, server, load):
    table = new_table(db, options={"realtime.read-view-ttl": "6 s"})
    table.write(orders(range(10), 0))
    frame = load(table)
    assert (len(frame.collect()), frame.rdd.count()) == (10, 10)
    table.commit()
    eventually(lambda: not server.portal.call(server.engine.table, table.name)._versions.oldest_pin)
    table.write(orders([10], 0))
    assert (len(frame.collect()), frame.rdd.count()) == (11, 11)


def test_executors_read_s3_with_their_own_credentials(spark, bucket, tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in bucket.env.items():
            patch.setenv(name, value)
        with running_server(tmp_path, warehouse=bucket.url) as server, rtd.blocking(rtd.connect(server.url)) as db:
            table = in_three_places(db, **{"deletion-vectors.enabled": True})
            frame = spark.read.format("rtd").options(url=server.url, table=table.name).load()
            assert ordered(frame.toArrow()) == ordered(table.read())


def test_a_frame_can_be_filtered_in_several_ways(db, load):
    table = new_table(db, primary_key=["id"], options={"bucket": 1})
    table.write(orders(range(10), 0))
    frame = load(table)
    assert sorted(row.id for row in frame.filter("id = 1").union(frame.filter("id = 2")).collect()) == [1, 2]
    assert frame.count() == 10


def test_spark_lets_pushed_filters_leak_which_is_why_pushdown_is_optional(db, load):
    table = new_table(db, primary_key=["id"], options={"bucket": 1})
    table.write(orders(range(10), 0))
    frame = load(table, pushdown=True)
    assert (frame.filter("id = 1").count(), frame.count()) == (1, 1)


def test_filters_spare_tasks(db, load):
    table = in_three_places(db)
    assert load(table).rdd.getNumPartitions() == 6
    assert load(table, where="region = 'it''s'").rdd.getNumPartitions() == 2
    frame = load(table, where="region = 'it''s' -- one region", columns="note, id", pushdown=True).filter("id = 599")
    assert (frame.rdd.getNumPartitions(), [tuple(row) for row in frame.collect()]) == (1, [("n599", 599)])


def test_pushed_filters_keep_sparks_answer(spark, db, load):
    name = 'it\'s a "text"'
    texts = ["' OR 1=1 --", "a\\", "100%", "100x", "a_b", "a!b", "line\nbreak", "", "é", None]
    columns = {"id": "INT", name: "STRING", "price": "DECIMAL(5, 2)", "day": "DATE", "x": "DOUBLE", "raw": "BYTES"}
    table = new_table(db, columns | {"wall": "TIMESTAMP(3)", "at": "TIMESTAMP(6) WITH LOCAL TIME ZONE"})
    rows = [
        {
            "id": id,
            name: text,
            "price": Decimal(id) / 4,
            "day": date(2024, 2, 20 + id),
            "x": [float("nan"), -0.0, 1.5][id % 3],
            "raw": bytes([id]),
            "wall": datetime(2024, 3, 1, id),
            "at": datetime(2024, 3, 1, id, tzinfo=UTC),
        }
        for id, text in enumerate(texts)
    ]
    table.write(rows)
    reference, text = spark.createDataFrame(table.read()), f.col(name)
    # A frame with `pushdown` goes on giving what rtd gave for the filter, which shows that rtd applied it.
    exact = [
        text.isin(texts[:2] + texts[6:9]),
        text.endswith("0%") & text.contains("%") & text.startswith("1"),
        ~text.eqNullSafe("a\\") & ~text.contains("_") & ~text.contains("!") & ~text.contains("break"),
        f.expr("price >= 0.25 AND day < DATE'2024-02-28' AND raw <> X'03' AND id NOT IN (4, 5)"),
        f.expr("wall > TIMESTAMP_NTZ'2024-03-01 02:00:00' AND at <= TIMESTAMP'2024-03-01 11:30:00'"),
    ]
    for condition in [*exact, f.expr("x > 1 AND (id = 0 OR id > 2)")]:
        expected = sorted(row.id for row in reference.filter(condition).select("id").collect())
        frame = load(table, pushdown=True)
        assert 0 < len(expected) < len(rows)
        assert sorted(row.id for row in frame.filter(condition).select("id").collect()) == expected, condition
        if any(condition is each for each in exact):
            assert frame.count() == len(expected), condition


def test_every_type_goes_to_spark_and_back(db, load, save):
    moment = datetime(1969, 12, 31, 23, 59, 59, 123000)
    values = {
        "BOOLEAN": True,
        "TINYINT": -128,
        "SMALLINT": 32767,
        "INT NOT NULL": -(2**31),
        "BIGINT": 2**63 - 1,
        "FLOAT": 0.1,
        "DOUBLE": float("inf"),
        "DECIMAL(38, 10)": Decimal("-" + "9" * 28 + ".0000000001"),
        "VARCHAR(5)": "é😀",
        "BYTES": b"\0\xff",
        "DATE": date(1, 1, 1),
        "TIMESTAMP(3)": moment,
        "TIMESTAMP(6) WITH LOCAL TIME ZONE": moment.replace(microsecond=1, tzinfo=UTC),
        "ARRAY<TIMESTAMP(3)>": [moment, None],
        "MAP<STRING, ARRAY<INT>>": [("a", [1, None]), ("b", None)],
        "ROW<a INT, b ROW<c TIMESTAMP(3)>>": {"a": None, "b": {"c": moment}},
    }
    columns = {f"c{number}": kind for number, kind in enumerate(values)}
    source, copy = new_table(db, columns), new_table(db, columns)
    rows = [dict(zip(columns, values.values(), strict=True)), {"c3": 0}]
    source.write(rows, ack="committed")
    source.write(rows)
    save(load(source), copy)
    assert ordered(copy.read()) == ordered(source.read())
    assert copy.count() == 4


def test_what_cannot_be_done_is_refused_by_name(spark, db, load, save):
    table = new_table(db, {"id": "BIGINT", "opens": "ARRAY<TIME>"})
    for attempt, message in [
        (lambda: load(table), "column 'opens' holds TIME"),
        (lambda: load(table, columns="id", wher="id = 1"), "no option 'wher'"),
        (lambda: save(spark.range(1), table, replaceWhere="id = 0"), "no option 'replacewhere'"),
        (lambda: save(spark.sql("select parse_json('1') as id"), table), "column 'id' holds variant"),
        (lambda: save(spark.sql("select 1 as other"), table), "other"),
    ]:
        with pytest.raises(Exception, match=f"rtd.errors.*{message}"):
            attempt()
    assert load(table, columns="id").count() == 0


def test_a_task_that_fails_midway_doubles_nothing(spark, db, server, save, tmp_path):
    table, marker = new_table(db), tmp_path / "failed"
    frame = wide(spark.range(20_000, numPartitions=2))
    save(frame.mapInArrow(fail_once_at(19_000, marker, server, table), frame.schema), table)
    assert 0 < int(marker.read_text()) < 10_000
    assert ids(table) == list(range(20_000))
    save(spark.range(2, numPartitions=2), table)
    assert table.count() == 20_002


def test_a_stream_that_repeats_a_micro_batch_doubles_nothing(spark, db, server, tmp_path):
    table, inbox = new_table(db), tmp_path / "inbox"
    inbox.mkdir()

    def arrive(start, end):
        (inbox / f"{start}.csv").write_text("".join(f"{id}\n" for id in range(start, end)))

    def run(checkpoint):
        rows = spark.readStream.schema("id BIGINT").option("maxFilesPerTrigger", 1).csv(str(inbox))
        writer = wide(rows).writeStream.format("rtd").options(url=server.url, table=table.name)
        writer.option("checkpointLocation", str(tmp_path / checkpoint)).trigger(
            availableNow=True
        ).start().awaitTermination()

    arrive(0, 100)
    arrive(100, 3000)
    run("first")
    assert ids(table) == list(range(3000))
    # As if the driver had died between writing the second micro-batch and recording that.
    for record in (tmp_path / "first/commits").glob("*1*"):
        record.unlink()
    arrive(3000, 3100)
    run("first")
    assert (tmp_path / "first/commits/1").exists()
    assert ids(table) == list(range(3100))
    run("second")
    assert ids(table) == sorted(2 * list(range(3100)))


def test_a_named_write_may_be_repeated_and_may_delete(spark, db, load, save):
    table = new_table(db, {"id": "BIGINT", "n": "BIGINT"}, primary_key=["id"], options={"bucket": 1})
    rows = spark.range(3, numPartitions=1).withColumn("n", f.lit(1))
    for _ in range(2):
        save(rows, table, producer="nightly", batch=7)
    snapshot = table.commit()
    save(rows.filter("id = 1").withColumn("_kind", f.lit("-D")), table, producer="nightly", batch=8)
    assert (table.describe()["offset"], ids(table), table.commit() > snapshot) == (4, [0, 2], True)
    assert load(table, snapshot=snapshot, committed=True).count() == 3


def test_an_overwrite_replaces_all_rows_or_some_and_the_old_ones_can_still_be_read(spark, db, load, save):
    table = new_table(db, primary_key=["id"], options={"bucket": 2})
    table.write(orders(range(10), 0))
    table.tag("before")
    save(load(table).filter("id % 2 = 0"), table, "overwrite")
    assert ids(table) == [0, 2, 4, 6, 8]
    save(spark.range(5, 7, numPartitions=3), table, "overwrite", replaceWhere="id > 3")
    assert ids(table) == [0, 2, 5, 6]
    save(spark.createDataFrame([], "id BIGINT"), table, "overwrite")
    assert ids(table) == []
    assert ordered(load(table, as_of="before").toArrow()) == ordered(orders(range(10), 0))
    assert [job["state"] for job in table.jobs()] == ["done"] * 3


def test_an_overwrite_that_fails_leaves_the_old_rows_and_no_staging(spark, db, save):
    table = new_table(db)
    table.write(orders([1], 0))
    with pytest.raises(Exception, match="does not meet the condition"):
        save(spark.range(10, numPartitions=2), table, "overwrite", replaceWhere="id < 9")
    assert (ids(table), [job["state"] for job in table.jobs()]) == ([1], ["cancelled"])


def test_an_overwrite_whose_task_fails_midway_doubles_nothing(spark, db, server, save, tmp_path):
    table, marker = new_table(db), tmp_path / "failed"
    table.write(orders([-1], 0))
    url, name = server.url, table.name

    def fail_once(batches):
        for batch in batches:
            if 9_000 in batch["id"].to_pylist() and not marker.exists():
                with rtd.blocking(rtd.connect(url)) as db:
                    while not db.table(name).jobs()[0]["done"]:
                        time.sleep(0.1)
                    marker.write_text(str(db.table(name).count()))
                raise OSError("a passing fault")
            yield batch

    frame = wide(spark.range(10_000, numPartitions=1))
    save(frame.mapInArrow(fail_once, frame.schema), table, "overwrite")
    assert marker.read_text() == "1"
    assert ids(table) == list(range(10_000))
