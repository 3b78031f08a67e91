"""librdkafka's mock cluster, which speaks Kafka's protocol on loopback. It keeps about 5 MB of each partition."""

import ctypes
import json

import confluent_kafka
from confluent_kafka import cimpl

# The Python binding can start a mock cluster but not steer it, so these come from the library that it links.
_library = ctypes.CDLL(cimpl.__file__)


def _call(name, *arguments, returns=ctypes.c_int):
    function = getattr(_library, f"rd_kafka_{name}")
    function.restype = returns
    result = function(*arguments)
    return ctypes.c_void_p(result) if returns is ctypes.c_void_p else result


def _send(producer, topic, records, **arguments):
    failures = []
    for record in records:
        parts = record if isinstance(record, tuple) else (None, record)
        key, value = (part if isinstance(part, bytes | None) else json.dumps(part).encode() for part in parts)
        producer.produce(topic, value, key, on_delivery=lambda error, _: failures.append(error), **arguments)
    assert producer.flush(30) == 0
    assert not any(failures), failures


class Cluster:
    def __init__(self, brokers=1):
        conf, error, room = (
            _call("conf_new", returns=ctypes.c_void_p),
            ctypes.create_string_buffer(256),
            ctypes.c_size_t(256),
        )
        for key, value in {"test.mock.num.brokers": brokers, "log_level": 0}.items():
            assert _call("conf_set", conf, key.encode(), str(value).encode(), error, room) == 0, error.value
        self._host = _call("new", 0, conf, error, room, returns=ctypes.c_void_p)
        assert self._host, error.value
        self._mock = _call("handle_mock_cluster", self._host, returns=ctypes.c_void_p)
        assert _call("mock_set_controller_id", self._mock, 1) == 0  # Admin requests wait for a controller.
        self.servers = _call("mock_cluster_bootstraps", self._mock, returns=ctypes.c_char_p).decode()
        self._producer = self._new_producer()

    def create(self, topic, partitions=1):
        assert _call("mock_topic_create", self._mock, topic.encode(), partitions, 1) == 0

    def delete(self, topic):
        assert _call("mock_topic_delete", self._mock, topic.encode()) == 0
        self._producer = self._new_producer()  # The old one would go on with the deleted topic's id and sequences.

    def set_up(self, is_up):
        assert _call("mock_broker_set_up" if is_up else "mock_broker_set_down", self._mock, 1) == 0

    def send(self, topic, *records, partition=0, headers=None):
        """Each record is a value, or a tuple of key and value. All but bytes and None are sent as JSON."""
        _send(self._producer, topic, records, partition=partition, headers=headers)

    def send_transaction(self, topic, *records, is_aborted=False):
        """The transaction's marker takes an offset after the records."""
        producer = self._new_producer({"transactional.id": "tests"})
        producer.init_transactions(30)
        producer.begin_transaction()
        _send(producer, topic, records, partition=0)
        (producer.abort_transaction if is_aborted else producer.commit_transaction)(30)

    def _new_producer(self, more=None):
        properties = {"bootstrap.servers": self.servers, "linger.ms": 1, "enable.idempotence": True, "log_level": 0}
        return confluent_kafka.Producer(properties | (more or {}))

    def __enter__(self):
        return self

    def __exit__(self, *_):
        del self._producer
        _call("destroy", self._host, returns=None)
