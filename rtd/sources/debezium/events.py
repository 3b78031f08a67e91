"""Events parsed one by one. This takes every form of them, and says what is wrong with any other."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from rtd.codecs.casting.faults import show
from rtd.codecs.casting.names import check_column_count
from rtd.codecs.casting.objects import JSON_DECODER, names_of
from rtd.codecs.remedies import placed
from rtd.errors import InvalidInputError, UnsupportedError
from rtd.sources.debezium.connect import Declared, member, parse_schema
from rtd.sources.debezium.records import Records
from rtd.sources.debezium.runs import DELETE, NO_LSN, OPS, ROW, TOMBSTONE, Images, Run

Image = dict[str, Any] | None

_RECORD_MEMBERS = {"key", "value", "headers", "topic", "partition", "offset", "timestamp"}
_WRAPPER_MEMBERS = {"schema", "payload"}


@dataclass(slots=True)
class Event:
    document: dict[str, Any]
    """Its `key` and `value`, as parsed."""
    is_bare: bool
    key: Image
    key_schema: Any
    value: Image
    value_schema: Any
    is_flattened: bool = False
    op: str = TOMBSTONE
    before: Image = None
    after: Image = None
    lsn: int = NO_LSN


def parse_event(records: Records, index: int, columns: Collection[str]) -> Event:
    """The table's `columns` tell an envelope from a flattened row that has an `op` of its own."""
    try:
        document = _parse_json(records.values[index])
        is_bare = records.keys is not None or not _is_record(document)
        if is_bare:
            document = {"key": _parse_key(records.keys[index]) if records.keys else None, "value": document}
        event = Event(document, is_bare, *_unwrapped(document.get("key")), *_unwrapped(document["value"]))
        if (value := event.value) is not None:
            (_read_envelope if _is_envelope(value, columns) else _read_flattened)(event, value)
        return event
    except InvalidInputError as error:
        raise placed(error, records.place(index)) from None


def parse_runs(records: Records, columns: Collection[str]) -> Iterator[Run]:
    form: list[Any] = [None, None, False]

    def form_of(event: Event) -> tuple[Any, ...]:
        """What an event lacks cannot set it apart from the one before."""
        if event.key is not None:
            form[0] = event.key_schema
        if event.value is not None:
            form[1:] = event.value_schema, event.is_flattened
        return tuple(form)

    start = 0
    parsed = (parse_event(records, index, columns) for index in range(len(records)))
    for (key_schema, value_schema, is_flattened), grouped in groupby(parsed, form_of):
        events = list(grouped)
        try:
            key, before, after = declarations(key_schema, value_schema, is_flattened)
            run = Run(
                np.array([event.op for event in events]),
                _images([event.before for event in events], before),
                _images([event.after for event in events], after),
                _images([event.key for event in events], key),
                np.array([event.lsn for event in events], np.int64),
                is_flattened,
            )
        except InvalidInputError as error:
            raise placed(error, records.place(start)) from None
        yield run
        start += len(events)


def declarations(key_schema: Any, value_schema: Any, is_flattened: bool) -> tuple[Declared | None, ...]:
    """Of the key, `before` and `after`."""
    key, value = (None if schema is None else parse_schema(schema) for schema in (key_schema, value_schema))
    return (key, value, value) if is_flattened else (key, member(value, "before"), member(value, "after"))


def _images(images: Sequence[Image], declared: Declared | None) -> Images:
    rows = [image or {} for image in images]
    names = names_of(rows)
    check_column_count(len(names))
    present = np.array([image is not None for image in images], np.bool_)
    return Images({name: [row.get(name) for row in rows] for name in names}, present, declared)


def _parse_json(text: bytes) -> Any:
    try:
        return JSON_DECODER.decode(text.decode())
    except RecursionError:
        raise InvalidInputError("the JSON is nested too deeply") from None
    except ValueError as error:
        hint = "; it looks like a schema registry's format, so use JsonConverter" if text[:1] == b"\0" else ""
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
    """A primary key is neither null nor an object, so a flattened row with these names is never taken for one."""
    if not isinstance(document, dict) or "value" not in document or not document.keys() <= _RECORD_MEMBERS:
        return False
    key = document.get("key")
    value = document["value"]
    return isinstance(key, dict | None) and isinstance(value, dict if "key" not in document else dict | None)


def _unwrapped(document: Any) -> tuple[Image, Any]:
    schema = None
    if (
        isinstance(document, dict)
        and document.keys() == _WRAPPER_MEMBERS
        and isinstance(document["schema"], dict | None)
    ):
        schema = document["schema"]
        document = document["payload"]
    if not isinstance(document, dict | None):
        raise InvalidInputError(f"expected an event, as a JSON object, but found {show(document)}")
    return document, schema


def _is_envelope(value: dict[str, Any], columns: Collection[str]) -> bool:
    parts = [value[name] for name in ("before", "after", "source") if name in value]
    return "op" in value and bool(parts) and ("op" not in columns or any(isinstance(part, dict) for part in parts))


def _read_envelope(event: Event, value: dict[str, Any]) -> None:
    event.op = _checked(value["op"])
    event.before = value.get("before")
    event.after = value.get("after")
    if not isinstance(event.before, dict | None) or not isinstance(event.after, dict | None):
        raise UnsupportedError("before and after must be objects; MongoDB's events need ExtractNewDocumentState first")
    source = value.get("source")
    if isinstance(source, dict) and type(lsn := source.get("lsn")) is int and 0 <= lsn < 2**63:
        event.lsn = lsn


def _read_flattened(event: Event, value: dict[str, Any]) -> None:
    event.is_flattened = True
    op = value.get("__op")
    deleted = value.get("__deleted")
    if deleted not in (None, "true", "false", True, False):
        raise InvalidInputError(f"__deleted is {show(deleted)}, which is neither true nor false")
    event.op = DELETE if deleted in ("true", True) else ROW if op is None else _checked(op)
    event.before, event.after = (value, None) if event.op == DELETE else (None, value)


def _checked(op: Any) -> str:
    if op not in OPS:
        raise UnsupportedError(f"the op {show(op)} is none of {', '.join(OPS)}")
    return str(op)
