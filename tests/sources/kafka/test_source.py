import logging
import re
from datetime import date

import anyio
import pytest

from rtd.errors import InvalidInputError, UnavailableError
from rtd.server.config import load_config
from rtd.sources.kafka import consumer, source
from rtd.sources.kafka.dead_letters import DeadLetters
from rtd.sources.kafka.source import KafkaSource
from rtd.sources.kinds import parse_source
from tests.sources.kafka.following import following, rows_of, run_until, settings_for, until, why_it_stops
from tests.support.debezium import UNAVAILABLE, decimal_type, envelope, wrapped
from tests.support.kafka import Cluster
from tests.support.prerequisites import ROOT
from tests.support.tables import create, read, running

COLUMNS = {"id": "INT", "note": "STRING"}


async def test_each_record_is_appended_once_across_restarts(tmp_path, cluster):
    cluster.create("in", 2)
    for turn in range(2):
        async with running(tmp_path) as engine:
            await create(engine, COLUMNS)
            cluster.send("in", {"id": turn}, b'{\n"id": 7,\n"note": "spread"\n}', partition=turn)
            async with following(engine, cluster) as status:
                await until(status, position=f"in[0:2 1:{2 * turn}]", backlog=0, lag_s=0, rows=2)
                assert status.position_number == 2 + 2 * turn
            assert len(await rows_of(engine)) == 2 * (turn + 1)
            assert engine.budget.requests.used == 0


async def test_debezium_events_create_and_fill_their_table(tmp_path, cluster):
    fields = {"id": "int32", "price": decimal_type(10, 2), "doc": "string"}

    def record(op, id, price="BNI=", doc="long"):
        row = {"id": id, "price": price, "doc": doc}
        images = {"t": (), "d": (None, row)}.get(op, (row,))
        return None if op == "t" else wrapped({"id": id}, {"id": "int32"}), envelope(op, *images, fields=fields)

    cluster.create("in")
    cluster.send("in", ({"id": 9}, None), record("r", 9), record("t", 0), record("c", 1), record("c", 2))
    cluster.send("in", record("u", 1, "/2o=", UNAVAILABLE), record("d", 2), ({"id": 2}, None))
    async with running(tmp_path) as engine:
        await run_until(engine, cluster, "in[0:8]", format="debezium")
        assert (await engine.table("t")).schema.primary_keys == ("id",)
        assert await rows_of(engine) == [(1, -1.5, "long")]


async def test_a_created_table_gets_the_default_for_iceberg_and_dead_letters_go_without(tmp_path, cluster):
    cluster.create("in")
    cluster.send("in", (wrapped({"id": 1}, {"id": "int32"}), envelope("c", {"id": 1}, fields={"id": "int32"})))
    async with running(tmp_path, iceberg="v3") as engine:
        await run_until(engine, cluster, "in[0:1]", format="debezium", dead_letter="dead")
        assert await rows_of(engine) == [(1,)]
        assert [(await engine.table(name)).schema.options.iceberg for name in ("t", "dead")] == [3, None]


async def test_a_truncate_among_partitions_stops_even_with_dead_letters(tmp_path, cluster):
    cluster.create("in", 2)
    cluster.send("in", envelope("c", {"id": 1}), envelope("t"))
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS, ["id"])
        error = await why_it_stops(engine, cluster, format="debezium", dead_letter="dead")
        assert error.startswith("topic in, partition 0, offset 1: a truncate")
        assert await rows_of(engine) == [(1, None)]


async def test_a_bad_record_stops_the_source_and_then_becomes_one_dead_letter(tmp_path, cluster, monkeypatch):
    bad = [b'{"id": "x"}', b"\xff", b"", b'{"id": 5}{"id": 6}', b'{"id": 5, "note": {"a": 1}', b"{}"]
    cluster.create("in")
    cluster.send("in", {"id": 1}, {"id": 2}, *bad, {"id": 3}, ({"id": 2}, None), (b"2", None))
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS, ["id"])
        assert (await why_it_stops(engine, cluster)).startswith("topic in, partition 0, offset 2: column 'id': 'x'")
        assert await rows_of(engine) == [(1, None), (2, None)]

        write, faults = DeadLetters.write, [UnavailableError("cut off between the two tables")]

        async def write_and_fail_once(*arguments):
            await write(*arguments)
            if faults:
                raise faults.pop()

        monkeypatch.setattr(DeadLetters, "write", write_and_fail_once)
        await run_until(engine, cluster, "in[0:11]", dead_letter="dead")
        assert not faults
        assert await rows_of(engine) == [(1, None), (3, None)]
        letters = await rows_of(engine, "dead", columns=["kafka_offset", "record_value"])
        assert sorted(letters) == [*enumerate(bad, 2), (10, None)]


async def test_a_table_is_stale_while_its_topic_has_dead_letters(tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(source, "DISCOVERY_INTERVAL_S", 0.01)
    stale = {
        "default.t": "records of topic in were not applied, and are in default.dead. Once you have dealt with them, "
        "run `rtd delete default.dead --where \"source = 'k' AND topic = 'in'\"`"
    }
    settings = {"dead_letter": "dead", "topics": {"in": "t", "sound": "other"}}
    cluster.create("in")
    cluster.create("sound")
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS, ["id"])
        await create(engine, COLUMNS, ["id"], name="other")
        async with following(engine, cluster, **settings) as status:
            assert (await until(status, state="following")).stale == {}
            cluster.send("in", {"id": "x"})
            await until(status, stale=stale)
        async with following(engine, cluster, **settings) as status:
            assert (await until(status, state="following")).stale == stale
            letters = await engine.table("dead")
            await letters.write((await read(letters)).select(letters.schema.primary_keys), delete=True)
            await until(status, stale={})
            await engine.drop_table("dead")
            cluster.send("in", {"id": "y"})
            await until(status, stale=stale)
            await engine.drop_table("dead")
            await until(status, stale={})


@pytest.mark.parametrize(
    ("key", "event", "cause"),
    [
        (["id"], envelope("t"), "is a truncate, which was skipped"),
        ([], {"id": 1}, "was appended, but may be an update"),
    ],
)
async def test_a_record_that_may_leave_rows_behind_is_a_warning_until_dismissed(tmp_path, cluster, key, event, cause):
    settings = {"format": "debezium", "ignore_truncates": True}
    cluster.create("in")
    cluster.send("in", envelope("c", {"id": 1}), event, envelope("c", {"id": 2}))
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS, key)
        start = f"default.t may have rows that its source lacks: topic in, partition 0, offset 1 {cause}"
        for epoch in (0, 0, 1, 1):
            async with following(engine, cluster, epoch=epoch, **settings) as status:
                await until(status, position="in[0:3]", backlog=0, stale={})
                assert any(warning.startswith(start) for warning in status.warnings) == (epoch == 0)


@pytest.mark.parametrize("format", ["json", "debezium"])
async def test_a_date_is_not_settled_by_its_neighbour_but_by_the_setting(tmp_path, cluster, format):
    cluster.create("in")
    cluster.send("in", {"id": 1, "day": "13/02/2024"}, {"id": 2, "day": "01/02/2024"})
    async with running(tmp_path) as engine:
        await create(engine, {"id": "INT", "day": "DATE"}, ["id"])
        error = await why_it_stops(engine, cluster, format=format)
        assert re.match(r"topic in, partition 0, offset 1\b.*is ambiguous; date_order='dmy' reads it", error)
        await run_until(engine, cluster, "in[0:2]", format=format, date_order="dmy")
        assert await rows_of(engine) == [(1, date(2024, 2, 13)), (2, date(2024, 2, 1))]


async def test_many_dead_letters_take_few_writes(tmp_path, cluster):
    cluster.create("in")
    cluster.send("in", *({"id": "x" if n % 10 else n} for n in range(100)), {"id": 1, "note": UNAVAILABLE}, {"id": 2})
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS, ["id"])
        await run_until(engine, cluster, "in[0:102]", format="debezium", dead_letter="dead")
        assert sorted(id for id, _ in await rows_of(engine)) == [0, 2, *range(10, 100, 10)]
        letters = dict(await rows_of(engine, "dead", columns=["kafka_offset", "error"]))
        assert len(letters) == 91
        assert letters[100].startswith("topic in, partition 0, offset 100: column 'note' is left out as unchanged")
        assert sum(table.requests_written for table in engine.statistics()) < 25


@pytest.mark.parametrize(
    ("count", "sign"), [(1, "ends at offset 1, but was read up to 2"), (3, "another record at offset 1")]
)
async def test_a_restarted_topic_is_reported_until_the_epoch_is_raised(tmp_path, cluster, count, sign):
    cluster.create("in")
    cluster.send("in", {"id": 0, "note": "old"}, {"id": 1, "note": "old"})
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS)
        await run_until(engine, cluster, "in[0:2]")
        with Cluster() as other:
            other.create("in")
            other.send("in", *({"id": n, "note": "new"} for n in range(count)))
            error = await why_it_stops(engine, other)
            assert sign in error
            assert error.endswith("set epoch = 1")
            assert len(await rows_of(engine)) == 2
            await run_until(engine, other, f"in[0:{count}]", epoch=1)
            assert len(await rows_of(engine)) == 2 + count
            assert "cannot go back" in await why_it_stops(engine, other)


@pytest.mark.parametrize("is_running", [False, True])
async def test_a_topic_made_anew_is_told_by_its_id_when_its_offsets_fit(tmp_path, cluster, monkeypatch, is_running):
    monkeypatch.setattr(source, "DISCOVERY_INTERVAL_S", 0.05)
    cluster.create("in")
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS)
        async with following(engine, cluster) as status:
            await until(status, position="in[0:0]")
            if is_running:
                cluster.delete("in")
                cluster.create("in")
                await until(status, state="stopped")
        if not is_running:
            cluster.delete("in")
            cluster.create("in")
        cluster.send("in", {"id": 1})
        assert re.search(r"has restarted .*: its id is \S+, but was", await why_it_stops(engine, cluster))
        await run_until(engine, cluster, "in[0:1]", epoch=1)
        await run_until(engine, cluster, "in[0:1]", epoch=1)
        assert await rows_of(engine) == [(1, None)]


async def test_records_that_expired_unread_are_reported_until_the_epoch_is_raised(tmp_path, cluster):
    cluster.create("in", 2)
    cluster.send("in", {"id": -1}, partition=1)
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS)
        await run_until(engine, cluster, "in[0:0 1:1]")
        for n in range(12):
            cluster.send("in", b'{"id": %d%b}' % (n, b" " * 600_000))
        error = await why_it_stops(engine, cluster)
        await run_until(engine, cluster, "in[0:12 1:1]", epoch=1)
        first, *ids = sorted(id for id, _ in await rows_of(engine))
        assert (first, ids) == (-1, list(range(ids[0], 12)))
        assert f"lost records that were never read: partition 0 offsets 0 to {ids[0] - 1}." in error


async def test_new_topics_and_partitions_are_read_from_their_start(tmp_path, cluster, monkeypatch):
    # The mock cannot add a partition, so its second one is hidden at first.
    partitions, shown = consumer.Consumer.partitions, [1]
    monkeypatch.setattr(consumer.Consumer, "partitions", lambda *arguments: partitions(*arguments)[: shown[0]])
    monkeypatch.setattr(source, "DISCOVERY_INTERVAL_S", 0.05)
    async with running(tmp_path) as engine, following(engine, cluster) as status:
        assert "there is no table default.t" in (await until(status, state="retrying")).last_error
        await create(engine, COLUMNS)
        await until(status, progress="waiting for topic in")
        cluster.create("in", 2)
        cluster.send("in", {"id": 1}, partition=1)
        await until(status, position="in[0:0]")
        shown[0] = 2
        await until(status, position="in[0:0 1:1]")
        assert await rows_of(engine) == [(1, None)]


async def test_an_outage_is_reported_and_outlasted(tmp_path, cluster):
    cluster.create("in")
    cluster.send("in", {"id": 1})
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS)
        cluster.set_up(False)
        async with following(engine, cluster) as status:
            await anyio.sleep(0.2)
            cluster.set_up(True)
            await until(status, position="in[0:1]")
            assert status.restarts == 0
            cluster.set_up(False)
            assert cluster.servers in (await until(status, state="retrying")).last_error
            cluster.set_up(True)
            cluster.send("in", {"id": 2})
            await until(status, position="in[0:2]")
        assert await rows_of(engine) == [(1, None), (2, None)]


async def test_security_settings_reach_the_driver_and_no_secret_comes_back(
    tmp_path, cluster, monkeypatch, caplog, capfd
):
    monkeypatch.setattr(consumer, "TIMEOUT_S", 0.5)
    caplog.set_level(logging.DEBUG)
    cluster.create("in")
    sasl = {
        "security.protocol": "SASL_PLAINTEXT",
        "sasl.mechanism": "PLAIN",
        "sasl.username": "rtd",
        "sasl.password": "hunter2",
    }
    async with running(tmp_path) as engine:
        await create(engine, COLUMNS)
        async with following(engine, cluster, properties=sasl) as status:  # The mock has no SASL.
            said = (await until(status, state="retrying")).last_error
        assert "SASL" in said
        for wrong, named in (
            ({"sasl.pasword": "hunter2"}, "sasl.pasword"),
            ({"sasl.oauthbearer.method": "hunter2"}, "***"),
        ):
            with pytest.raises(InvalidInputError) as refusal:
                await KafkaSource("k", settings_for(cluster, properties=wrong), engine).check(None)
            assert named in str(refusal.value)
            said += str(refusal.value)
    assert "hunter2" not in said + caplog.text + "".join(capfd.readouterr()) + repr(
        settings_for(cluster, properties=sasl)
    )


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"properties": {"auto.offset.reset": "latest"}}, "auto.offset.reset is not passed on"),
        ({"properties": {"sasl.kerberos.kinit.cmd": "true"}}, "it can run a program"),
        ({"topics": {"^in.*": "t"}}, "is not a topic's name"),
        ({"dead_letter": "default.t"}, "a table of its own"),
        ({"decimal_mode": "string"}, 'decimal_mode: needs format = "debezium"'),
        ({"format": "debezium", "time_unit": "s"}, "time-unit takes"),
        ({"format": "debezium", "decimal": ","}, 'decimal: needs format = "json"'),
        ({"date_order": "ymd"}, "date_order: .*'dmy' or 'mdy'"),
        ({"topics": {"in": "a b"}}, "topics.in: .*'a b'"),
        ({"dead_leter": "d"}, "did you mean dead_letter"),
    ],
)
def test_a_wrong_setting_is_refused_by_name(settings, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_source(
            "k", {"type": "kafka", "servers": "127.0.0.1:1", "topics": {"in": "t"}, "format": "json"} | settings
        )


def test_the_example_configuration_loads():
    sources = load_config(ROOT / "configs/kafka.toml", {}).sources
    assert {name: source.format for name, source in sources.items()} == {
        "shop": "debezium",
        "web": "json",
        "meters": "avro",
    }
