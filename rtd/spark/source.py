"""The format `rtd` as Spark sees it: its options, its readers and its writers.

These classes are made on the driver and pickled for the executors, where `reading`, `writing` and `overwriting` do the
work.
"""

import csv
import os
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa
from pyspark import TaskContext
from pyspark.sql.datasource import (
    DataSource,
    DataSourceArrowWriter,
    DataSourceReader,
    DataSourceStreamArrowWriter,
    Filter,
    InputPartition,
    WriterCommitMessage,
)
from pyspark.sql.types import StructType

from rtd.client.http import DEFAULT_URL
from rtd.errors import ConflictError, InvalidInputError, UnsupportedError
from rtd.spark.daemon import TableAddress
from rtd.spark.filters import narrow
from rtd.spark.overwriting import Overwrite
from rtd.spark.reading import RemotePlan, ScanRequest
from rtd.spark.types import arrow_schema, check_writable, spark_schema
from rtd.spark.writing import TaskWriter
from rtd.units import MIB

_COMMON_OPTIONS = ("table", "path", "url", "token", "ca_file")
_READ_OPTIONS = ("where", "columns", "as_of", "snapshot", "committed", "pushdown")
# Spark reads these itself, and passes them on as well.
_SPARKS_OPTIONS = ("checkpointlocation", "queryname")
_REQUEST_BYTES = 8 * MIB
# The daemon writes each part of an overwrite as files of its own, so large parts leave it less to merge.
_PART_BYTES = 32 * MIB


class RtdDataSource(DataSource):
    @classmethod
    def name(cls) -> str:
        return "rtd"

    def schema(self) -> StructType:
        scan = Options(self.options, _READ_OPTIONS).scan()
        return spark_schema(RemotePlan.of(scan).fields, scan.columns)

    def reader(self, schema: StructType) -> "Reader":
        scan = Options(self.options, _READ_OPTIONS).scan()
        return FilteringReader(scan, schema) if scan.pushdown else Reader(scan, schema)

    def writer(self, schema: StructType, overwrite: bool) -> DataSourceArrowWriter:
        if overwrite:
            return OverwritingWriter(Options(self.options, ("replaceWhere",)), schema)
        return BatchWriter(Options(self.options, ("producer", "batch")), schema)

    def streamWriter(self, schema: StructType, overwrite: bool) -> "StreamWriter":
        if overwrite:
            raise UnsupportedError('a stream cannot overwrite a table; use the mode "overwrite" in foreachBatch')
        return StreamWriter(Options(self.options, ("producer",)), schema)


class Options:
    """The options of a read or a write. Unknown ones are refused, since a misspelled `where` gives a wrong answer."""

    def __init__(self, given: Mapping[str, str], own: Collection[str]) -> None:
        self.given = {name.lower(): value for name, value in given.items()}
        known = (*_COMMON_OPTIONS, *own)
        if unknown := self.given.keys() - {*map(str.lower, known), *_SPARKS_OPTIONS}:
            raise InvalidInputError(f"rtd has no option {min(unknown)!r} here; it takes {', '.join(known)}")

    def address(self) -> TableAddress:
        tables = {self.given[name] for name in ("table", "path") if name in self.given}
        if len(tables) != 1:
            raise InvalidInputError('name one table, as in .load("orders") or .option("table", "orders")')
        url = self.given.get("url") or os.environ.get("RTD_URL") or DEFAULT_URL
        return TableAddress(url, tables.pop(), self.given.get("token"), self.given.get("ca_file"))

    def scan(self) -> ScanRequest:
        return ScanRequest(
            self.address(),
            where=self.given.get("where"),
            columns=self.names("columns"),
            snapshot=self.number("snapshot"),
            committed=self.flag("committed"),
            pushdown=self.flag("pushdown"),
            as_of=self.given.get("as_of"),
        )

    def flag(self, name: str) -> bool:
        text = self.given.get(name, "false")
        if text.lower() not in ("true", "false"):
            raise InvalidInputError(f"the option {name} must be true or false, not {text!r}")
        return text.lower() == "true"

    def number(self, name: str) -> int | None:
        text = self.given.get(name)
        if text is not None and not (text.isascii() and text.isdigit()):
            raise InvalidInputError(f"the option {name} must be a whole number, not {text!r}")
        return None if text is None else int(text)

    def names(self, name: str) -> list[str] | None:
        """Names are separated by commas, with double quotes around a name that holds one."""
        text = self.given.get(name)
        return None if text is None else next(csv.reader([text], skipinitialspace=True), [])


class Reader(DataSourceReader):
    """The driver makes a plan, and each action on the DataFrame is a run of it."""

    def __init__(self, scan: ScanRequest, schema: StructType) -> None:
        self._plan = RemotePlan.of(replace(scan, columns=schema.names))
        self._layout = arrow_schema(self._plan.fields, schema.names)
        for theirs, ours in zip(schema, spark_schema(self._plan.fields, schema.names), strict=True):
            if (theirs.dataType, theirs.nullable) != (ours.dataType, True):
                raise ConflictError(
                    f"column {ours.name!r} of {scan.address.table} is a nullable {ours.dataType.simpleString()}, "
                    f"unlike the DataFrame's {theirs.dataType.simpleString()}; load the table again, with no schema"
                )

    def partitions(self) -> Sequence[InputPartition]:
        return [InputPartition(task) for task in range(self._plan.tasks)]

    def read(self, partition: InputPartition) -> Iterator[pa.RecordBatch]:
        for batch in self._plan.read(_run_number(), partition.value):
            yield batch.cast(self._layout)


class FilteringReader(Reader):
    """This reader is not the default, because Spark keeps one reader for each `load()`.

    The filters that it pushed last then apply to every scan of that DataFrame: to a later query without a filter, and
    to the other side of a union or a join. No call tells a source which scan it serves, so it cannot prevent that.
    """

    def pushFilters(self, filters: list[Filter]) -> Iterable[Filter]:
        scan = self._plan.scan
        if (where := narrow(scan.where, filters, self._plan.fields)) != scan.where:
            self._plan = RemotePlan.of(replace(scan, where=where))
        return filters


class _Destination:
    """The table that a job or a micro-batch appends to, as it was before any task ran.

    Rows are durable as each request is acknowledged, so the writers have nothing to commit or to roll back.
    """

    def __init__(self, options: Options, schema: StructType) -> None:
        check_writable(schema)
        self._address = options.address()
        description = self._address.ask(lambda daemon: daemon.table.describe())
        self._offset: int = description["offset"]
        # The daemon's limit also applies once the rows have been widened to the table's types.
        self._request_bytes: int = min(_REQUEST_BYTES, description["request_bytes_max"] // 8)

    def send(self, batches: Iterator[pa.RecordBatch], name: str, batch: int | None) -> WriterCommitMessage:
        producer = f"{name}/{_task().partitionId()}"
        earlier = self._offset if _task().attemptNumber() else None
        TaskWriter(self._address, producer, batch, self._request_bytes, earlier).send(batches)
        return WriterCommitMessage()


class BatchWriter(DataSourceArrowWriter):
    def __init__(self, options: Options, schema: StructType) -> None:
        self._name = options.given.get("producer") or f"spark-{uuid.uuid4().hex}"
        self._batch = options.number("batch")
        if self._batch is not None and not options.given.get("producer"):
            raise InvalidInputError("the option batch needs the option producer, to know whose batch it is")
        self._destination = _Destination(options, schema)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        return self._destination.send(iterator, self._name, self._batch)


@dataclass
class _Staged(WriterCommitMessage):
    rows: int


class OverwritingWriter(DataSourceArrowWriter):
    """The table keeps its old rows until Spark commits the job."""

    def __init__(self, options: Options, schema: StructType) -> None:
        check_writable(schema)
        where = options.given.get("replacewhere")
        if where is not None and not where.strip():
            raise InvalidInputError("the option replaceWhere is empty; to replace every row, leave it out")
        address = options.address()
        description = address.ask(lambda daemon: daemon.table.describe())
        self._part_bytes: int = min(_PART_BYTES, description["request_bytes_max"] // 2)
        self._overwrite = Overwrite.begin(address, where)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        return _Staged(self._overwrite.task(_task().partitionId(), self._part_bytes).send(iterator))

    def commit(self, messages: list[WriterCommitMessage | None]) -> None:
        counts = [message.rows for message in messages if isinstance(message, _Staged)]
        if len(counts) != len(messages):
            raise ConflictError("Spark commits the job although a task has not reported its rows")
        self._overwrite.finish(sum(counts))

    def abort(self, messages: list[WriterCommitMessage | None]) -> None:
        self._overwrite.cancel()


class StreamWriter(DataSourceStreamArrowWriter):
    """A query's id lasts as long as its checkpoint, so a restarted query knows its own producers."""

    def __init__(self, options: Options, schema: StructType) -> None:
        self._name = options.given.get("producer")
        self._destination = _Destination(options, schema)

    def write(self, iterator: Iterator[pa.RecordBatch]) -> WriterCommitMessage:
        query = _task().getLocalProperty("sql.streaming.queryId")
        batch = _task().getLocalProperty("streaming.sql.batchId")
        if query is None or batch is None:
            raise UnsupportedError("rtd takes streams in micro-batches only")
        return self._destination.send(iterator, self._name or f"spark-{query}", int(batch))


def _task() -> TaskContext:
    task = TaskContext.get()
    assert task
    return task


def _run_number() -> int:
    """A number that all tasks of an action share, with their retries.

    An action on a DataFrame has an execution, and gets an even number. One on an RDD has only stages, and an odd one.
    """
    execution = _task().getLocalProperty("spark.sql.execution.id")
    return 2 * _task().stageId() + 1 if execution is None else 2 * int(execution)
