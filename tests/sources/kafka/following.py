"""Running a Kafka source named `k`, which reads the topic `in` into the table `t` unless it is told otherwise."""

from contextlib import asynccontextmanager

import anyio
import pytest

from rtd.sources.kafka.source import KafkaSource
from rtd.sources.kinds import parse_source
from tests.support.tables import read, tuples


def settings_for(cluster, **more):
    return parse_source(
        "k", {"type": "kafka", "servers": cluster.servers, "topics": {"in": "t"}, "format": "json"} | more
    )


@asynccontextmanager
async def following(engine, cluster, **settings):
    kafka = KafkaSource("k", settings_for(cluster, **settings), engine)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(kafka.supervise)
        yield kafka.status
        await kafka.stop()


async def until(status, **wanted):
    for _ in range(3000):
        if all(getattr(status, name) == value for name, value in wanted.items()):
            return status
        assert status.state != "stopped", status.last_error
        await anyio.sleep(0.01)
    pytest.fail(f"{status} never had {wanted}")


async def run_until(engine, cluster, position, **settings):
    async with following(engine, cluster, **settings) as status:
        await until(status, position=position)


async def why_it_stops(engine, cluster, **settings):
    async with following(engine, cluster, **settings) as status:
        return (await until(status, state="stopped")).last_error


async def rows_of(engine, name="t", **arguments):
    return tuples(await read(await engine.table(name), **arguments))
