"""Events as they arrive, and the plain reader, which takes every form of them and says what is wrong with any other."""

import codecs
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import compress, count, groupby
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from rtd.codecs.casting.faults import Place, show
from rtd.codecs.casting.names import check_column_count
from rtd.codecs.casting.objects import JSON_DECODER, names_of
from rtd.codecs.decoding.streams import RECORD_CHARS_MAX
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError, TooLargeError, UnsupportedError
from rtd.rows.order import Indices, Mask
from rtd.sources.debezium.flattening import (
    DOCUMENT_ID,
    FLATTENED_LSNS,
    id_columns,
    is_partial_document,
    is_relational,
    own_names,
)
from rtd.sources.debezium.schemas import Declared, declarations
from rtd.units import format_size

Image: TypeAlias = dict[str, Any] | None
"""One event's `before`, `after` or key."""
Values: TypeAlias = pa.Array | list[Any]
"""A column as the columnar reader gives it, or as the plain one does."""

UPDATE = "u"
DELETE = "d"
TRUNCATE = "t"
MESSAGE = "m"
OPS = ("c", "r", UPDATE, DELETE, TRUNCATE, MESSAGE)
# These two are rtd's own: a flattened row that does not say whether it is new, and a null value.
ROW = "*"
TOMBSTONE = "0"
UPSERTS = ("c", "r", UPDATE, ROW)
NO_LSN = -1
WHOLE_IMAGE_CONNECTORS = ("mysql", "mariadb", "sqlserver", "db2")
"""The connectors whose databases log all of an old row, so that `before` has no fillers."""

_LSN = re.compile("[0-9]{1,19}")
_AVRO_HINT = "; it looks like a schema registry's format, so give the Kafka source a registry, or use JsonConverter"
_RECORD_MEMBERS = {"key", "value", "headers", "topic", "partition", "offset", "timestamp"}
_HEARTBEAT_MEMBERS = {"ts_ms"}
_TRANSACTION_MEMBERS = {"status", "id", "event_count", "data_collections"}
_SCHEMA_CHANGE_MEMBERS = {"source", "databaseName", "ddl"}
_CLOUD_EVENT_MEMBERS = {"specversion", "datacontenttype", "type", "data"}


@dataclass(frozen=True)
class Records:
    """Unparsed events: lines of a body or a file, or the keys and values of a topic."""

    values: Sequence[bytes]
    """JSON texts. A topic's null value is `null`."""
    place: Place
    keys: Sequence[bytes | None] | None = None
    """A topic's keys. Lines have none here, but each may hold its own."""

    def __len__(self) -> int:
        return len(self.values)

    def slice(self, start: int, stop: int) -> "Records":
        keys = None if self.keys is None else self.keys[start:stop]
        return Records(self.values[start:stop], lambda index: self.place(start + index), keys)


@dataclass(slots=True)
class Event:
    document: dict[str, Any]
    """The `key` and the `value`, as they were parsed."""
    is_bare: bool
    """Whether the text was the value alone."""
    key: Image = None
    key_schema: Any = None
    value: Image = None
    value_schema: Any = None
    is_flattened: bool = False
    op: str = TOMBSTONE
    before: Image = None
    after: Image = None
    lsn: int = NO_LSN
    connector: Any = None
    given: frozenset[str] | None = None
    """The fields of a flattened row, if it shows that those which it lacks did not change."""
    is_rewritten: bool = False
    """Whether `value` is not what the text held, as with a CloudEvent or a heartbeat."""


@dataclass(frozen=True)
class Images:
    """The `before`, `after` or key of each event of a run, by column."""

    columns: Mapping[str, Values]
    present: Mask
    declared: Declared | None

    def take(self, name: str, events: Indices) -> Values:
        values = self.columns[name]
        if len(events) == len(values):
            return values
        return [values[at] for at in events.tolist()] if isinstance(values, list) else values.take(events)

    def has(self, name: str) -> Mask:
        values = self.columns[name]
        if isinstance(values, list):
            return np.array([value is not None for value in values], np.bool_)
        return np.asarray(values.is_valid())


@dataclass(frozen=True)
class Run:
    """Consecutive events that share their schemas, as columns. Both readers make these."""

    ops: NDArray[np.str_]
    before: Images
    after: Images
    key: Images
    lsns: NDArray[np.int64]
    """PostgreSQL's log position of each event, which the two halves of a key change share."""
    is_flattened: bool
    is_whole: Mask
    """The events that come from one of the `WHOLE_IMAGE_CONNECTORS`."""
    omits_unchanged: bool
    """Whether the rows all have the same fields, and show that those which they lack did not change."""


def read_records(blocks: Iterator[bytes]) -> Iterator[Records]:
    """The lines that are not blank, a block at a time."""
    number = 1
    rest = b""
    for block in blocks:
        *lines, rest = (rest + block).split(b"\n")
        if len(rest) > RECORD_CHARS_MAX:
            limit = format_size(RECORD_CHARS_MAX)
            raise TooLargeError(f"line {number + len(lines)}: an event is longer than the limit of {limit}")
        yield from _numbered(lines, number)
        number += len(lines)
    yield from _numbered([rest], number)


def _numbered(lines: list[bytes], first: int) -> Iterator[Records]:
    if first == 1 and lines:
        lines[0] = lines[0].removeprefix(codecs.BOM_UTF8)
    lines = list(map(bytes.strip, lines))
    if values := list(filter(None, lines)):
        numbers = list(compress(count(first), lines))
        yield Records(values, lambda index: f"line {numbers[index]}")


def parse_runs(records: Records, columns: Collection[str]) -> Iterator[Run]:
    start = 0
    form_of = attrgetter("key_schema", "value_schema", "is_flattened", "given")
    for (key_schema, value_schema, is_flattened, given), group in groupby(_events(records, columns), form_of):
        events = list(group)
        try:
            key, before, after = declarations(key_schema, value_schema, is_flattened)
            yield Run(
                ops=np.array([event.op for event in events]),
                before=_images([event.before for event in events], before),
                after=_images([event.after for event in events], after),
                key=_images([event.key for event in events], key),
                lsns=np.array([event.lsn for event in events], np.int64),
                is_flattened=is_flattened,
                is_whole=np.array([event.connector in WHOLE_IMAGE_CONNECTORS for event in events], np.bool_),
                omits_unchanged=given is not None,
            )
        except InvalidInputError as error:
            raise placed(error, records.place(start)) from None
        start += len(events)


def _events(records: Records, columns: Collection[str]) -> Iterator[Event]:
    """An event without a key, a value or a row takes that part's form from the event before, so that it ends no run."""
    previous = Event({}, is_bare=True)
    for index in range(len(records)):
        event = parse_event(records, index, columns)
        if event.key is None:
            event.key_schema = previous.key_schema
        if event.value is None:
            event.value_schema = previous.value_schema
            event.is_flattened = previous.is_flattened
        if event.after is None:
            event.given = previous.given
        yield event
        previous = event


def _images(images: Sequence[Image], declared: Declared | None) -> Images:
    rows = [image or {} for image in images]
    names = names_of(rows)
    check_column_count(len(names))
    present = np.array([image is not None for image in images], np.bool_)
    return Images({name: [row.get(name) for row in rows] for name in names}, present, declared)


def parse_event(records: Records, index: int, columns: Collection[str]) -> Event:
    """The table's `columns` tell an envelope from a flattened row that has an `op` of its own."""
    try:
        document = _parse_json(records.values[index])
        is_bare = records.keys is not None or not _is_record(document)
        if is_bare:
            document = {"key": _parse_key(records.keys[index]) if records.keys else None, "value": document}
        event = Event(document, is_bare, *_unwrapped(document.get("key")), *_unwrapped(document["value"]))
        if event.value is not None:
            _read_value(event, event.value, columns)
        return event
    except InvalidInputError as error:
        raise placed(error, records.place(index)) from None


def _parse_json(text: bytes) -> Any:
    try:
        return JSON_DECODER.decode(text.decode())
    except RecursionError:
        raise InvalidInputError("the JSON is nested too deeply") from None
    except ValueError as error:
        hint = _AVRO_HINT if text[:1] == b"\0" else ""
        problem = str(error).split(";")[0].split(": line ")[0]
        raise InvalidInputError(f"{show(text)} is not one JSON value: {problem}{hint}") from None


def _parse_key(text: bytes | None) -> Image:
    """A topic's keys may be in any format. Only an event that needs its key is refused for that."""
    try:
        key = _parse_json(text) if text else None
        return key if _unwrapped(key)[0] is not None else None
    except InvalidInputError:
        return None


def _is_record(document: Any) -> bool:
    """Whether a line is `{"key": …, "value": …}`.

    A primary key is neither null nor an object, so a flattened row with these names is never taken for one.
    """
    if not isinstance(document, dict) or "value" not in document or not document.keys() <= _RECORD_MEMBERS:
        return False
    if "key" not in document:
        return isinstance(document["value"], dict)
    return isinstance(document["key"], dict | None) and isinstance(document["value"], dict | None)


def _unwrapped(document: Any) -> tuple[Image, Any]:
    """The payload of a key or a value, and its schema if it came with one."""
    schema = None
    is_wrapper = isinstance(document, dict) and document.keys() == {"schema", "payload"}
    if is_wrapper and isinstance(document["schema"], dict | None):
        schema = document["schema"]
        document = document["payload"]
    if not isinstance(document, dict | None):
        raise InvalidInputError(f"expected an event, as a JSON object, but found {show(document)}")
    return document, schema


def _read_value(event: Event, value: dict[str, Any], columns: Collection[str]) -> None:
    """A table with the column `specversion`, `event_count`, `ts_ms` or `ddl` keeps such records as its rows."""
    names = value.keys()
    is_transaction = names >= _TRANSACTION_MEMBERS and "event_count" not in columns
    is_heartbeat = names == _HEARTBEAT_MEMBERS and "ts_ms" not in columns
    if _is_envelope(value, columns):
        _read_envelope(event, value)
    elif names >= _CLOUD_EVENT_MEMBERS and "specversion" not in columns:
        _read_cloud_event(event, value)
    elif is_transaction or is_heartbeat:
        event.op = MESSAGE
        event.key = event.value = None
        event.is_rewritten = True
    elif names >= _SCHEMA_CHANGE_MEMBERS and "ddl" not in columns:
        raise UnsupportedError(
            "this is a schema change, which rtd does not apply; "
            "leave out its topic, or set include.schema.changes=false"
        )
    else:
        _read_flattened(event, value)


def is_metadata(value: dict[str, Any]) -> bool:
    """Whether this is the record of a transaction or of a schema change, which come on topics of their own."""
    return value.keys() >= _TRANSACTION_MEMBERS or value.keys() >= _SCHEMA_CHANGE_MEMBERS


def _is_envelope(value: dict[str, Any], columns: Collection[str]) -> bool:
    """A flattened row may have an `op` and a `source` too, of its own or from `add.fields` without a prefix."""
    if "op" not in value or DOCUMENT_ID in value or "__deleted" in value:
        return False
    parts = [value[name] for name in ("before", "after", "source") if name in value]
    if any(isinstance(part, dict) for part in parts):
        return True
    return bool(parts) and "op" not in columns and value.get("source") is None


def _read_envelope(event: Event, value: dict[str, Any]) -> None:
    event.op = _checked_op(value["op"])
    event.before = value.get("before")
    event.after = value.get("after")
    source = value["source"] if isinstance(value.get("source"), dict) else {}
    has_objects = isinstance(event.before, dict | None) and isinstance(event.after, dict | None)
    event.connector = source.get("connector")
    if not has_objects or "updateDescription" in value or event.connector == "mongodb":
        raise UnsupportedError("before and after must be objects; MongoDB's events need ExtractNewDocumentState first")
    event.lsn = _as_lsn(source.get("lsn"))


def _read_cloud_event(event: Event, value: dict[str, Any]) -> None:
    """Its `data` has the images, and its extension attributes have the rest of the envelope."""
    if isinstance(value["data"], str):
        raise UnsupportedError("the CloudEvent's data is not JSON; set the converter's data.serializer.type=json")
    if "iodebeziumop" not in value:
        raise UnsupportedError("the CloudEvent has no op; set the converter's extension.attributes.enable=true")
    images, event.value_schema = _unwrapped(value["data"])
    lsn = str(value.get("iodebeziumlsn"))
    source = {"connector": value.get("iodebeziumconnector"), "lsn": int(lsn) if _LSN.fullmatch(lsn) else None}
    event.value = {**(images or {}), "op": value["iodebeziumop"], "source": source}
    event.is_rewritten = True
    _read_envelope(event, event.value)


def _as_lsn(number: Any) -> int:
    return number if type(number) is int and 0 <= number < 2**63 else NO_LSN


def _read_flattened(event: Event, value: dict[str, Any]) -> None:
    deleted = value.get("__deleted")
    if deleted not in (None, "true", "false", True, False):
        raise InvalidInputError(f"__deleted is {show(deleted)}, which is neither true nor false")
    op = DELETE if deleted in ("true", True) else value.get("__op")
    event.op = ROW if op is None else _checked_op(op)
    event.is_flattened = True
    event.before = value if op == DELETE else None
    event.after = None if op == DELETE else value
    event.lsn = max(_as_lsn(value.get(name)) for name in FLATTENED_LSNS)
    event.connector = value.get("__connector", value.get("__source_connector"))
    if op == UPDATE and own_names(value) == id_columns(event.key, value) != ():
        raise InvalidInputError(
            f"the update has nothing but {DOCUMENT_ID}, so it does not say which fields it has removed; "
            "set capture.mode=change_streams_update_full"
        )
    if (event.value_schema is None and is_relational(value)) or is_partial_document(event.key, value):
        event.given = frozenset(value)


def _checked_op(op: Any) -> str:
    if op not in OPS:
        raise UnsupportedError(f"the op {show(op)} is none of {', '.join(OPS)}")
    return str(op)
