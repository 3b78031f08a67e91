"""Kill a real daemon again and again, while clients that retry write to it and check what they read."""

import http.client
import itertools
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from random import Random

import pyarrow as pa

from rtd.codecs.media import ARROW
from tests.simulation.model import KINDS, Model, Request, pairs
from tests.support.daemon import Daemon, eventually

_PRODUCERS_PER_TABLE = 2
_UPKEEP = {"snapshot.num-retained.min": "3", "snapshot.time-retained": "5 s", "manifest.merge-min-count": "8"}
_ANSWER_S_MAX = 300


class _Clients:
    """Those of one table."""

    def __init__(self, daemon, kind):
        self.model = Model(kind, partitioned=kind == "append")
        self.acknowledged, self.seen = set(), set()
        self.figures = Counter()
        self._http, self._path = daemon.http, f"/v1/tables/{kind}"
        self._lock = threading.Lock()
        self._http.put(self._path, json=self.model.definition(_UPKEEP)).ok()

    def send(self, method, route="", **options):
        deadline = time.monotonic() + _ANSWER_S_MAX
        while time.monotonic() < deadline:
            try:
                reply = self._http.request(method, f"{self._path}{route}", **options)
            except (OSError, http.client.HTTPException):
                reply = None
            if reply and reply.status not in (429, 503):
                assert reply.status == 200, reply.body
                return reply
            time.sleep(0.25)
        raise AssertionError(f"no answer to {method} {route}")

    def produce(self, producer, done):
        random = Random(producer)
        for sequence in itertools.count():
            request, ack = Request(producer, sequence), "committed" if random.random() < 0.02 else "durable"
            rows = self.model.rows(request).to_pylist()
            result = self.send("POST", "/rows", json=rows, producer=f"p{producer}", sequence=sequence, ack=ack).json
            with self._lock:
                self.acknowledged.add(request)
                self.figures.update(requests=1, duplicates=result["duplicate"])
            if done.wait(random.uniform(0, 0.05)):
                return

    def read(self, done):
        while not done.wait(1):
            self.scan()

    def scan(self, **query):
        with self._lock:
            required = self.acknowledged | self.seen
        body = self.send("GET", "/rows", headers={"accept": ARROW}, **query).body
        self.seen = self.model.verify(pairs(pa.ipc.open_stream(body)))
        assert self.seen >= required, f"lost from {self._path}: {sorted(required - self.seen)}"
        with self._lock:
            self.figures["scans"] += 1

    def verify_committed(self):
        self.send("POST", "/commit")
        self.scan(committed="true")
        assert self.seen == self.acknowledged
        assert self.send("POST", "/check").json == {"problems": []}
        self.figures["snapshots"] = self.send("GET").json["snapshot_id"]


def _answers(daemon):
    assert daemon.process.poll() is None, daemon.log
    try:
        return daemon.http.get("/healthz").status == 200
    except ConnectionError:
        return False


def survive_kills(folder, kills, **settings):
    """Returns the run's figures. Every fourth kill comes as the daemon starts, to strike its recovery."""
    random, done, began = Random(0), threading.Event(), time.monotonic()
    with Daemon(folder, commit_interval="500ms", **settings) as daemon:
        tables = [_Clients(daemon, kind) for kind in KINDS]

        def written():
            return sum(len(table.acknowledged) for table in tables)

        def has_written(count):
            for client in clients:
                assert not client.done(), client.result()
            return written() >= count

        with ThreadPoolExecutor(len(tables) * (_PRODUCERS_PER_TABLE + 1)) as threads:
            clients = [threads.submit(table.read, done) for table in tables]
            clients += [
                threads.submit(table.produce, number, done)
                for table in tables
                for number in range(_PRODUCERS_PER_TABLE)
            ]
            try:
                for kill in range(kills):
                    if kill % 4 == 1:
                        eventually(lambda: _answers(daemon), _ANSWER_S_MAX)
                        time.sleep(random.uniform(0, 0.15))
                    else:
                        eventually(lambda count=written() + 30: has_written(count), _ANSWER_S_MAX)  # noqa: B008
                        time.sleep(random.uniform(0, 0.7))
                    daemon.kill()
                    daemon.start(wait=False)
            finally:
                done.set()
        for client in clients:
            client.result()
        for table in tables:
            table.verify_committed()
        assert daemon.stop() == 0
        assert "Traceback" not in daemon.log
        assert "aside" not in daemon.log
    figures = sum((table.figures for table in tables), Counter())
    return {"kills": kills, **figures, "seconds": round(time.monotonic() - began)}
