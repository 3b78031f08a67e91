"""`make test-kafka`: a real daemon is killed again and again while two topics keep growing."""

import json
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal
from pathlib import Path

import pyarrow as pa

from rtd.codecs.media import ARROW
from tests.support.daemon import Daemon, eventually
from tests.support.debezium import UNAVAILABLE, envelope, unscaled
from tests.support.kafka import Cluster
from tests.support.oracles import READERS
from tests.support.tables import definition

KILLS = 20
PARTITIONS = 3
# The mock drops a partition's oldest records beyond 5 MB, so the traffic must stay below that however slow the daemon.
ROUNDS_PER_KILL = 120
CONFIG = """
[sources.cdc]
type = "kafka"
servers = "{servers}"
format = "debezium"
decimal_mode = "precise"
topics = {{ orders = "orders" }}

[sources.plain]
type = "kafka"
servers = "{servers}"
format = "json"
dead_letter = "dead"
topics = {{ clicks = "clicks" }}
"""


class Traffic:
    """Sends records, and keeps what the tables should hold."""

    def __init__(self, cluster):
        self.cluster, self.chance = cluster, random.Random(7)
        self.orders, self.clicks, self.bad = {}, [], []
        self.sent = {"orders": [0] * PARTITIONS, "clicks": [0] * PARTITIONS}

    def run(self, is_over):
        for _ in range(ROUNDS_PER_KILL):
            if is_over.wait(0.01):
                return
            partition = self.chance.randrange(PARTITIONS)
            self._send("orders", [record for _ in range(10) for record in self._change(partition)], partition)
            self._send("clicks", [self._click() for _ in range(20)], partition)

    def position(self, topic):
        return f"{topic}[{' '.join(f'{number}:{count}' for number, count in enumerate(self.sent[topic]))}]"

    def _send(self, topic, records, partition):
        self.cluster.send(topic, *records, partition=partition)
        self.sent[topic][partition] += len(records)

    def _change(self, partition):
        id, chance = self.chance.randrange(500) * PARTITIONS + partition, self.chance.random()
        key, old = {"id": id}, self.orders.pop(id, None)
        if old and chance < 0.15:
            return [(key, envelope("d", None, key)), (key, None)]
        is_toasted = old and chance < 0.7
        price = Decimal(self.chance.randrange(-99_999, 99_999)).scaleb(-2)
        row = self.orders[id] = key | {"price": price, "doc": old["doc"] if is_toasted else f"doc {chance}"}
        after = row | {"price": unscaled(price, 2), "doc": UNAVAILABLE if is_toasted else row["doc"]}
        return [(key, envelope("u" if old else "c", after))]

    def _click(self):
        number = len(self.clicks) + len(self.bad)
        if self.chance.random() < 0.01:
            self.bad.append(json.dumps({"n": f"bad {number}"}).encode())
            return self.bad[-1]
        self.clicks.append({"n": number})
        return self.clicks[-1]


def test_tables_equal_their_topics_after_twenty_kills(tmp_path, oracles):
    with Daemon(tmp_path) as daemon:
        orders = definition({"id": "INT", "price": "DECIMAL(10, 2)", "doc": "STRING"}, ["id"])
        daemon.http.put("/v1/tables/orders", json=orders).ok()
        daemon.http.put("/v1/tables/clicks", json=definition({"n": "BIGINT"})).ok()

    with Cluster(brokers=3) as cluster:
        traffic, config = Traffic(cluster), tmp_path / "rtd.toml"
        config.write_text(CONFIG.format(servers=cluster.servers))
        for topic in traffic.sent:
            cluster.create(topic, PARTITIONS)

        with Daemon(tmp_path, "--config", config, commit_interval="300ms") as daemon:

            def sources():
                found = daemon.http.get("/v1/sources").ok()["sources"]
                assert all(source["state"] != "stopped" for source in found), found
                return found

            def read(name):
                return pa.ipc.open_stream(
                    daemon.http.get(f"/v1/tables/{name}/rows", headers={"accept": ARROW}).body
                ).read_all()

            pauses = random.Random(1)
            for _ in range(KILLS):
                eventually(lambda: all(source["state"] == "following" for source in sources()))
                is_over = threading.Event()
                with ThreadPoolExecutor(1) as pool:
                    sending = pool.submit(traffic.run, is_over)
                    eventually(lambda: all(source["rows"] for source in sources()))
                    time.sleep(pauses.uniform(0, 0.8))
                    daemon.kill()
                    time.sleep(0.2)  # So that each start has a backlog.
                    is_over.set()
                    sending.result()
                daemon.start()
            ends = [traffic.position("orders"), traffic.position("clicks")]
            eventually(lambda: [source["position"] for source in sources()] == ends, timeout_s=120)

            tables = {name: read(name) for name in ("orders", "clicks", "dead")}
            assert {row["id"]: row for row in tables["orders"].to_pylist()} == traffic.orders
            assert tables["orders"].num_rows == len(traffic.orders)
            assert tables["clicks"].sort_by("n").to_pylist() == traffic.clicks
            assert sorted(tables["dead"]["record_value"].to_pylist()) == sorted(traffic.bad) != []
            assert daemon.stop() == 0
            print(f"sent {traffic.sent}, of which {len(traffic.bad)} were bad")

    for name, rows in tables.items():
        for reader in READERS:
            assert oracles.read(reader, Path(daemon.warehouse, "default.db", name)) == oracles.lines(rows)
