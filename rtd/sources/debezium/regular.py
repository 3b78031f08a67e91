"""Arrow's JSON parser, for events that all have the form of a few samples.

It is many times faster than Python's. Wherever the two could differ, it gives None and leaves the events to Python.
"""

import re
from collections.abc import Mapping
from functools import reduce
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json

from rtd.codecs.casting.names import fold
from rtd.codecs.casting.objects import JSON_DECODER, JsonNumber
from rtd.codecs.casting.spelling import all_match
from rtd.codecs.decoding.plain_json import has_infinity
from rtd.format.types import FLOATS, INTEGERS, NESTING_MAX, DataType
from rtd.sources.debezium.connect import Declared
from rtd.sources.debezium.events import Event, declarations, parse_event
from rtd.sources.debezium.records import Records
from rtd.sources.debezium.runs import DELETE, NO_LSN, OPS, ROW, TOMBSTONE, Images, Run

_SAMPLES = 4
_SCHEMA_START = re.compile(r'"schema"\s*:\s*(?=\{)')
_LEAVES = {str: pa.string(), int: pa.int64(), bool: pa.bool_(), JsonNumber: pa.float64(), type(None): pa.null()}


class _IrregularError(Exception):
    pass


def parse_regular(records: Records, types: Mapping[str, DataType]) -> Run | None:
    picks = sorted({*np.linspace(0, len(records) - 1, _SAMPLES).astype(int).tolist()})
    samples = {index: parse_event(records, index, types) for index in picks}
    index = next((index for index, event in samples.items() if event.value is not None), None)
    if index is None:
        return None
    try:
        return _parse(records, index, samples, types)
    except (_IrregularError, pa.ArrowException, ValueError, RecursionError):
        return None


def _parse(records: Records, index: int, samples: Mapping[int, Event], types: Mapping[str, DataType]) -> Run:
    model = samples[index]
    by_folded = {fold(name): kind for name, kind in types.items()}
    value: Any = reduce(_merged, (event.value for event in samples.values()))
    key = reduce(_merged, (event.key for event in samples.values()))
    if model.is_flattened:
        _require(not {"op", "schema", "value"} & value.keys())  # Each could make a row something else.
        value_type = _row_type(value, by_folded)
    else:
        row = _row_type(_merged(value.get("before"), value.get("after")) or {}, by_folded)
        value_type = pa.struct({name: _shape(part) for name, part in value.items()} | {"before": row, "after": row})
    layout = {"value": _wrapped(value_type, model.value_schema)}
    if key is not None:
        layout["key"] = _wrapped(_row_type(key, by_folded), model.key_schema)
    if not model.is_bare:
        layout = {name: _shape(part) for name, part in model.document.items() if name not in layout} | layout

    lines = _lines(records, model.is_bare, key is not None)
    text = _without_schemas(b"\n".join(lines), lines[index], model)
    parsed = pyarrow.json.read_json(
        pa.py_buffer(text),
        pyarrow.json.ReadOptions(use_threads=False, block_size=len(text) + 1),
        pyarrow.json.ParseOptions(explicit_schema=pa.schema(layout), unexpected_field_behavior="error"),
    )
    parsed.validate(full=True)
    _require(
        parsed.num_rows == len(records) and not any(has_infinity(part.combine_chunks()) for part in parsed.columns)
    )
    values = _payloads(parsed["value"].combine_chunks(), model.value_schema)
    keys = None if key is None else _payloads(parsed["key"].combine_chunks(), model.key_schema)
    # Arrow reads a missing value as null, but only one that is spelled out is a tombstone.
    nulls = pa.array([lines[at] for at in np.flatnonzero(values.is_null()).tolist()], pa.binary())
    _require(all_match(nulls, r'"(value|payload)"\s*:\s*null'))
    return _run(values, keys, model)


def _run(values: pa.Array, keys: pa.Array | None, model: Event) -> Run:
    parts = _members(values)
    count = len(values)
    of_key, of_before, of_after = declarations(model.key_schema, model.value_schema, model.is_flattened)
    exists = np.asarray(values.is_valid())
    lsns = np.full(count, NO_LSN)
    ops = parts.get("__op" if model.is_flattened else "op", pa.nulls(count)).cast(pa.string())
    known = pc.index_in(ops, pa.array(OPS))
    _require(known.null_count == (ops.null_count if model.is_flattened else values.null_count))
    codes = np.where(exists, np.array([*OPS, ROW])[known.fill_null(len(OPS)).to_numpy()], TOMBSTONE)
    if model.is_flattened:
        deleted = parts.get("__deleted", pa.nulls(count)).cast(pa.string()).fill_null("false")
        _require(all_match(deleted, "^(true|false)$"))
        codes[np.asarray(pc.equal(deleted, "true"))] = DELETE
        before = Images(parts, codes == DELETE, of_before)
        after = Images(parts, exists & (codes != DELETE), of_after)
    else:
        before = _images(parts["before"], count, of_before)
        after = _images(parts["after"], count, of_after)
        lsn = _members(parts.get("source")).get("lsn")
        if lsn is not None and lsn.type == pa.int64():
            lsns = lsn.fill_null(NO_LSN).to_numpy()
    return Run(codes, before, after, _images(keys, count, of_key), lsns, model.is_flattened)


def _require(condition: bool) -> None:
    if not condition:
        raise _IrregularError


def _lines(records: Records, is_bare: bool, has_keys: bool) -> list[bytes]:
    if not is_bare:
        return list(records.values)
    if records.keys is None or not has_keys:
        # Keys that the samples lack may matter to the other records.
        _require(records.keys is None or b"null" not in records.values)
        return list(map(b'{"value":%b}'.__mod__, records.values))
    keys = (key or b"null" for key in records.keys)
    return list(map(b'{"key":%b,"value":%b}'.__mod__, zip(keys, records.values, strict=True)))


def _without_schemas(text: bytes, line: bytes, model: Event) -> bytes:
    """A schema is most of an event, and the same in all. `true` takes its place."""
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
    if schema is None:
        return documents
    marks, payloads = documents.flatten()
    _require(not pc.and_not(payloads.is_valid(), marks.fill_null(False)).true_count)
    return payloads


def _members(structs: pa.Array | None) -> dict[str, pa.Array]:
    if structs is None or not pa.types.is_struct(structs.type):
        return {}
    return dict(zip(structs.type.names, structs.flatten(), strict=True))


def _images(structs: pa.Array | None, count: int, declared: Declared | None) -> Images:
    present = np.zeros(count, np.bool_) if structs is None else np.asarray(structs.is_valid())
    return Images(_members(structs), present, declared)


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
