"""Spark's writers. Rows are durable as each request is acknowledged, so there is nothing to commit or to roll back."""

import uuid
from collections.abc import Iterator, Mapping

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import DataSourceArrowWriter, DataSourceStreamArrowWriter, WriterCommitMessage
from pyspark.sql.types import StructType

from rtd.errors import InvalidInputError, UnsupportedError
from rtd.spark.delivery import Delivery
from rtd.spark.options import Options
from rtd.spark.types import check_writable
from rtd.units import MIB

_REQUEST_BYTES = 8 * MIB


class _Destination:
    """Made on the driver, before any task of the job or the micro-batch runs."""

    def __init__(self, options: Options, schema: StructType, overwrite: bool) -> None:
        if overwrite:
            raise UnsupportedError('rtd appends and upserts, and cannot overwrite a table; use the mode "append"')
        check_writable(schema)
        self._address = options.address
        description = self._address.ask(lambda daemon: daemon.table.describe())
        self._offset: int = description["offset"]
        # The daemon's limit also applies once the rows have been widened to the table's types.
        self._request_bytes: int = min(_REQUEST_BYTES, description["request_bytes_max"] // 8)

    def send(self, batches: Iterator[pa.RecordBatch], name: str, batch: int | None) -> WriterCommitMessage:
        task = _task()
        producer = f"{name}/{task.partitionId()}"
        earlier = self._offset if task.attemptNumber() else None
        Delivery(self._address, producer, batch, self._request_bytes, earlier).send(batches)
        return WriterCommitMessage()


class BatchWriter(DataSourceArrowWriter):
    def __init__(self, given: Mapping[str, str], schema: StructType, overwrite: bool) -> None:
        options = Options(given, ("producer", "batch"))
        self._name = options.text("producer") or f"spark-{uuid.uuid4().hex}"
        self._batch = options.number("batch")
        if self._batch is not None and not options.text("producer"):
            raise InvalidInputError("the option batch needs the option producer, to know whose batch it is")
        self._destination = _Destination(options, schema, overwrite)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        return self._destination.send(iterator, self._name, self._batch)


class StreamWriter(DataSourceStreamArrowWriter):
    """A query's id lasts as long as its checkpoint, so a restarted query knows its own producers."""

    def __init__(self, given: Mapping[str, str], schema: StructType, overwrite: bool) -> None:
        options = Options(given, ("producer",))
        self._name = options.text("producer")
        self._destination = _Destination(options, schema, overwrite)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        query, batch = map(_task().getLocalProperty, ("sql.streaming.queryId", "streaming.sql.batchId"))
        if query is None or batch is None:
            raise UnsupportedError("rtd takes streams in micro-batches only")
        return self._destination.send(iterator, self._name or f"spark-{query}", int(batch))


def _task() -> TaskContext:
    task = TaskContext.get()
    assert task
    return task
