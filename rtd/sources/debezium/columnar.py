"""The columnar reader: Arrow's JSON parser, for events that all have the form of a few samples.

Decoding with it takes a third to a sixth of the CPU time that the plain reader in `events` needs. Wherever the two
could differ, it gives up and leaves the events to the plain reader.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from rtd.codecs.casting.names import fold
from rtd.codecs.casting.objects import JSON_DECODER, JsonNumber
from rtd.codecs.casting.spelling import all_match
from rtd.codecs.decoding.arrow_json import has_infinity
from rtd.format.types import FLOATS, INTEGERS, NESTING_MAX, DataType
from rtd.sources.debezium.events import (
    DELETE,
    NO_LSN,
    OPS,
    ROW,
    TOMBSTONE,
    WHOLE_IMAGE_CONNECTORS,
    Event,
    Images,
    Records,
    Run,
    parse_event,
)
from rtd.sources.debezium.flattening import ADDED_PREFIX, DOCUMENT_ID, FLATTENED_LSNS, KEY_ID, is_relational
from rtd.sources.debezium.schemas import Declared, declarations

_SAMPLES = 4
_SCHEMA_START = re.compile(r'"schema"\s*:\s*(?=\{)')
_LEAVES = {str: pa.string(), int: pa.int64(), bool: pa.bool_(), JsonNumber: pa.float64(), type(None): pa.null()}


class _IrregularError(Exception):
    """The events are for the plain reader."""


def parse_columnar(records: Records, types: Mapping[str, DataType]) -> Run | None:
    """The records as one run, or None if they are for the plain reader. `types` has the table's columns."""
    picks = np.linspace(0, len(records) - 1, _SAMPLES).astype(int).tolist()
    try:
        samples = {index: parse_event(records, index, types) for index in picks}
        # The first sample that is no tombstone shows the form that all of the events must have.
        index = next((index for index, event in samples.items() if event.value is not None), picks[0])
        model = samples[index]
        _require(model.value is not None and not any(event.is_rewritten for event in samples.values()))
        _require(len({event.given is None for event in samples.values() if event.value is not None}) == 1)
        layout = _layout(model, samples.values(), types)
        lines = _lines(records, model.is_bare, any(event.key is not None for event in samples.values()))
        columns = _read_json(_without_schemas(b"\n".join(lines), lines[index], model), layout, len(records))
        values = _payloads(columns["value"], model.value_schema)
        keys = _payloads(columns.get("key", pa.nulls(len(records))), model.key_schema)
        # Arrow reads a missing value as null, but only one that is spelled out is a tombstone.
        nulls = pa.array([lines[at] for at in np.flatnonzero(values.is_null()).tolist()], pa.binary())
        _require(all_match(nulls, r'"(value|payload)"\s*:\s*null'))
        run = _run(values, keys, model)
        if run.omits_unchanged:
            _require(model.value_schema is None and is_relational(model.value or {}))
            _require(_nulls_are_spelled(lines, columns, run.after))
        if run.is_flattened and KEY_ID in run.key.columns:
            _require(_documents_are_whole(lines, run.after))
        return run
    except (_IrregularError, pa.ArrowException, ValueError, RecursionError):
        # A sample's own fault ends here too, since the plain reader may find an earlier one.
        return None


def _require(condition: bool) -> None:
    if not condition:
        raise _IrregularError


def _layout(model: Event, samples: Collection[Event], types: Mapping[str, DataType]) -> pa.Schema:
    """The members that Arrow is to expect in each line, and their types."""
    types = {fold(name): kind for name, kind in types.items()}
    value: Any = reduce(_merged, (event.value for event in samples))
    key = reduce(_merged, (event.key for event in samples))
    if model.is_flattened:
        _require(not {"op", "schema", "value"} & value.keys())  # Each could make a row something else.
        value_type = _row_type(value, types)
    else:
        row = _row_type(_merged(value.get("before"), value.get("after")) or {}, types)
        value_type = pa.struct({name: _shape(part) for name, part in value.items()} | {"before": row, "after": row})
    layout = {"value": _wrapped(value_type, model.value_schema)}
    if key is not None:
        layout["key"] = _wrapped(_row_type(key, types), model.key_schema)
    if not model.is_bare:
        layout |= {name: _shape(part) for name, part in model.document.items() if name not in layout}
    return pa.schema(layout)


def _read_json(text: bytes, layout: pa.Schema, count: int) -> dict[str, pa.Array]:
    parsed = pyarrow.json.read_json(
        pa.py_buffer(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=layout, unexpected_field_behavior="error"),
    )
    parsed.validate(full=True)
    columns = {name: parsed[name].combine_chunks() for name in layout.names}
    _require(parsed.num_rows == count and not any(map(has_infinity, columns.values())))
    return columns


def _run(values: pa.Array, keys: pa.Array, model: Event) -> Run:
    declared_key, declared_before, declared_after = declarations(
        model.key_schema, model.value_schema, model.is_flattened
    )
    members = _members(values)
    absent = pa.nulls(len(values))
    exists = np.asarray(values.is_valid())
    given = members.get("__op" if model.is_flattened else "op", absent).cast(pa.string())
    known = pc.index_in(given, pa.array(OPS))
    # An envelope must have a known op. A flattened row may also have none.
    _require(known.null_count == (given.null_count if model.is_flattened else values.null_count))
    ops = np.where(exists, np.array([*OPS, ROW])[known.fill_null(len(OPS)).to_numpy()], TOMBSTONE)
    if model.is_flattened:
        deleted = members.get("__deleted", absent).cast(pa.string()).fill_null("false")
        _require(all_match(deleted, "^(true|false)$"))
        ops[np.asarray(pc.equal(deleted, "true"))] = DELETE
        before = Images(members, ops == DELETE, declared_before)
        after = Images(members, exists & (ops != DELETE), declared_after)
        lsns = reduce(np.maximum, (_lsns(members.get(name, absent)) for name in FLATTENED_LSNS))
        connectors = members.get("__connector", members.get("__source_connector", absent)).cast(pa.string())
    else:
        before = _images(members["before"], declared_before)
        after = _images(members["after"], declared_after)
        # Without any of these members, an object is no envelope.
        has_source = np.asarray(members.get("source", absent).is_valid())
        _require(bool((before.present | after.present | has_source | ~exists).all()))
        source = _members(members.get("source", absent))
        connectors = source.get("connector", absent).cast(pa.string())
        _require(not pc.equal(connectors, "mongodb").true_count)
        lsns = _lsns(source.get("lsn", absent))
    _require(_all_have_values(before) and _all_have_values(after))
    is_whole = np.asarray(pc.is_in(connectors, pa.array(WHOLE_IMAGE_CONNECTORS)))
    key = _images(keys, declared_key)
    return Run(ops, before, after, key, lsns, model.is_flattened, is_whole, omits_unchanged=model.given is not None)


def _nulls_are_spelled(lines: list[bytes], columns: Mapping[str, pa.Array], after: Images) -> bool:
    """Arrow reads a missing field as null, so a row lacks none only if its text has as many nulls as Arrow has read."""
    is_full = reduce(np.logical_and, map(after.has, after.columns))
    rows = np.flatnonzero(after.present & ~is_full)
    text = b"".join(map(lines.__getitem__, rows.tolist()))
    spellings = b'":null', b'": null'
    spelled = sum(map(text.count, spellings))
    if b"\\" in text:  # JSON inside a string has a backslash before each quote.
        spelled -= sum(text.count(b"\\" + spelling) for spelling in spellings)
    return spelled == sum(_count_nulls(column.take(rows)) for column in columns.values())


def _count_nulls(values: pa.Array) -> int:
    """The nulls among the values, and among the members of those that are objects."""
    members = _members(values).values()
    return int(values.null_count + sum(_count_nulls(part) - values.null_count for part in members))


def _documents_are_whole(lines: list[bytes], after: Images) -> bool:
    """Only the order of its fields shows that a document is partial, and Arrow does not keep that."""
    if not any(name.startswith(DOCUMENT_ID) for name in after.columns):
        return True
    documents = pa.array(lines, pa.binary()).filter(after.present)
    others = {name: part for name, part in after.columns.items() if not name.startswith((DOCUMENT_ID, ADDED_PREFIX))}
    starts_with_id = all_match(documents, rf'"(value|payload)"\s*:\s*\{{\s*"{DOCUMENT_ID}')
    return starts_with_id and _all_have_values(replace(after, columns=others))


def _lsns(numbers: pa.Array) -> NDArray[np.int64]:
    if numbers.type != pa.int64():
        return np.full(len(numbers), NO_LSN)
    return np.asarray(np.maximum(numbers.fill_null(NO_LSN).to_numpy(), NO_LSN))


def _all_have_values(images: Images) -> bool:
    """Arrow cannot tell a row of nulls from an object that names no column, which is refused."""
    has_value = [images.has(name) for name in images.columns]
    return bool(reduce(np.logical_or, has_value, ~images.present).all())


def _lines(records: Records, is_bare: bool, has_keys: bool) -> list[bytes]:
    """Each record as one object that has a `value`, and perhaps a `key`."""
    if not is_bare:
        return list(records.values)
    if records.keys is None or not has_keys:
        # Keys that the samples lack may matter to the other records.
        _require(records.keys is None or b"null" not in records.values)
        return list(map(b'{"value":%b}'.__mod__, records.values))
    keys = (key or b"null" for key in records.keys)
    return list(map(b'{"key":%b,"value":%b}'.__mod__, zip(keys, records.values, strict=True)))


def _without_schemas(text: bytes, line: bytes, model: Event) -> bytes:
    """A schema is most of an event's text, so `true` takes the place of each copy of the model's.

    Any other schema stays an object, which Arrow then refuses.
    """
    sample = line.decode()
    for schema in (model.value_schema, model.key_schema):
        for found in () if schema is None else _SCHEMA_START.finditer(sample):
            document, end = JSON_DECODER.raw_decode(sample, found.end())
            if document == schema:
                text = text.replace(sample[found.start() : end].encode(), b'"schema":true')
                break
    return text


def _wrapped(payload: pa.DataType, schema: Any) -> pa.DataType:
    return payload if schema is None else pa.struct({"schema": pa.bool_(), "payload": payload})


def _payloads(documents: pa.Array, schema: Any) -> pa.Array:
    if schema is None or not pa.types.is_struct(documents.type):
        return documents
    marks, payloads = documents.flatten()
    _require(not pc.and_not(payloads.is_valid(), marks.fill_null(False)).true_count)
    return payloads


def _members(structs: pa.Array) -> dict[str, pa.Array]:
    return dict(zip(structs.type.names, structs.flatten(), strict=True)) if pa.types.is_struct(structs.type) else {}


def _images(structs: pa.Array, declared: Declared | None) -> Images:
    return Images(_members(structs), np.asarray(structs.is_valid()), declared)


def _merged(first: Any, second: Any) -> Any:
    """The first sample, with the second's values where it has none."""
    if isinstance(first, dict) and isinstance(second, dict):
        return {name: _merged(first.get(name), second.get(name)) for name in first | second}
    return second if first is None or first == [] else first


def _shape(sample: Any, depth: int = 0) -> pa.DataType:
    _require(depth <= NESTING_MAX)
    if isinstance(sample, dict):
        return pa.struct({name: _shape(part, depth + 1) for name, part in sample.items()})
    if isinstance(sample, list):
        return pa.list_(_shape(reduce(_merged, sample, None), depth + 1))
    return _LEAVES[type(sample)]


def _row_type(sample: Mapping[str, Any], types: Mapping[str, DataType]) -> pa.DataType:
    return pa.struct({name: _column_type(value, types.get(fold(name))) for name, value in sample.items()})


def _column_type(sample: Any, kind: DataType | None) -> pa.DataType:
    """What to parse a column as: what its samples are, or else what Debezium usually sends for the table's type."""
    if kind is None:
        return _shape(sample)
    if kind.root == "ARRAY" and isinstance(sample, list | None):
        return pa.list_(_column_type(reduce(_merged, sample or (), None), kind.children[0].type))
    if kind.root in FLOATS and type(sample) in (int, JsonNumber, type(None)):
        return pa.float64()
    # A double would lose digits, and a struct cannot tell a null member from a missing one.
    _require(not isinstance(sample, JsonNumber | list) and (kind.root == "DECIMAL" or not isinstance(sample, dict)))
    if sample is not None:
        return _shape(sample)
    if kind.root in (*INTEGERS, "DATE", "TIME", "TIMESTAMP"):
        return pa.int64()
    return pa.bool_() if kind.root == "BOOLEAN" else pa.string()
