"""Schemas, values and shorthands for the tests of rows in and out."""

import io
import math
from datetime import UTC, datetime, time
from decimal import Decimal

import pyarrow as pa
from hypothesis import strategies as st

from rtd.cli.loading.inputs import read_parts
from rtd.codecs import media
from rtd.codecs.casting import conform
from rtd.codecs.decoding import Inference, ReadOptions, decode
from rtd.codecs.encoding import open_encoder
from rtd.format.schema import TableSchema
from rtd.format.types import Field, parse_type

MEDIA_TYPES = (media.ARROW, media.PARQUET, media.NDJSON, media.JSON, media.CSV, media.TSV)
LIMIT = 1 << 24
TYPES = (
    *("BOOLEAN", "TINYINT", "SMALLINT", "INT", "BIGINT", "FLOAT", "DOUBLE", "DECIMAL(10, 2)", "DECIMAL(38, 38)"),
    *("DECIMAL(38, 0)", "STRING", "VARCHAR(3)", "BYTES", "DATE", "TIME(3)", "TIMESTAMP(0)", "TIMESTAMP(6)"),
    *("TIMESTAMP_LTZ(3)", "ARRAY<STRING>", "ARRAY<ARRAY<FLOAT>>", "MAP<STRING, BYTES>", "MAP<INT, ARRAY<DATE>>"),
    *("MULTISET<STRING>", "ROW<a DECIMAL(5, 1) NOT NULL, b ROW<c TIMESTAMP_LTZ(6), d DOUBLE>>"),
)
_AWKWARD = ("", " ", "NA", "NULL", "\\N", '"', ",", "a\r\nb", "\r", "\ufeff", "\xa0", "Total", "007", "=1", "\0", "é😀")


def schema_of(key=(), **columns):
    fields = tuple(Field(at, name, parse_type(kind)) for at, (name, kind) in enumerate(columns.items()))
    return TableSchema(0, fields, len(fields), (), tuple(key), {})


def encoded(rows, media_type, *, escape_formulas=False):
    encoder = open_encoder(media_type, rows.schema, escape_formulas=escape_formulas)
    batches = rows.to_batches() if isinstance(rows, pa.Table) else [rows]
    return b"".join([*map(encoder.encode, batches), encoder.finish()])


def inferred(body, media_type=None, exact=(), **options):
    """The inference that has seen a file, as that of `rtd write --create` does."""
    body = body.encode() if isinstance(body, str) else body
    for reads_digits in (False, True):
        inference = Inference(exact=exact, reads_digits=reads_digits)
        for part in read_parts(io.BytesIO(body), "input", inference, ReadOptions(**options), media_type):
            inference.see(part)
        if inference.is_conclusive:
            break
    return inference


def decoded(body, media_type, schema, **options):
    """The rows as the table would keep them. Without a schema, the table is one that is inferred from the body."""
    body = body.encode() if isinstance(body, str) else body
    if schema is None:
        fields = inferred(body, media_type, **options).fields()
        schema = TableSchema(0, fields, len(fields), (), (), {})
    given = {"options": ReadOptions(**options)} if options else {}
    return conform(decode(body, media_type, schema, limit_bytes=LIMIT, **given), schema).rows


def mutated(body, chance):
    """The body with a few bytes changed, dropped or doubled. `chance` is a seeded `Random`."""
    body = bytearray(body)
    for _ in range(chance.choice([1, 1, 2, 5])):
        at = chance.randrange(len(body))
        edits = [bytes([chance.randrange(256)]), bytes([body[at] ^ 1 << chance.randrange(8)]), b"\xff", b"\0", b'"']
        body[at : at + 1] = chance.choice([*edits, b"", body[at : at + 9]] if chance.random() < 0.2 else edits)
    return bytes(body)


def values_of(kind):
    present = _present_values_of(kind)
    return st.none() | present if kind.nullable else present


def _present_values_of(kind):
    inner = [child.type for child in kind.children]
    match kind.root:
        case "ARRAY":
            return st.lists(values_of(inner[0]), max_size=3)
        case "MAP" | "MULTISET":
            counts = values_of(inner[1]) if kind.root == "MAP" else st.integers(1, 9)
            return st.dictionaries(_present_values_of(inner[0]), counts, max_size=3).map(lambda d: list(d.items()))
        case "ROW":
            return st.fixed_dictionaries({child.name: values_of(child.type) for child in kind.children})
        case "FLOAT" | "DOUBLE":
            return st.floats(width=kind.arrow.bit_width) | st.sampled_from([math.nan, -0.0, math.inf])
        case "DECIMAL":
            bound = 10**kind.precision - 1
            return st.integers(-bound, bound).map(lambda digits: Decimal(f"{digits}e-{kind.scale}"))
        case "STRING":
            return st.text(max_size=8) | st.sampled_from(_AWKWARD)
        case "VARCHAR":
            return st.text(max_size=kind.precision)
        case "TIME":
            return st.times().map(lambda t: time(t.hour, t.minute, t.second, t.microsecond // 1000 * 1000))
        case "TIMESTAMP" | "TIMESTAMP_LTZ":
            step, zone = 10 ** (6 - kind.precision), UTC if kind.root == "TIMESTAMP_LTZ" else None
            moments = st.datetimes() | st.sampled_from([datetime.min, datetime.max])
            return moments.map(lambda m: m.replace(microsecond=m.microsecond // step * step, tzinfo=zone))
        case "BOOLEAN" | "BYTES" | "DATE":
            return {"BOOLEAN": st.booleans(), "BYTES": st.binary(max_size=6), "DATE": st.dates()}[kind.root]
    return st.integers(-(2 ** (kind.arrow.bit_width - 1)), 2 ** (kind.arrow.bit_width - 1) - 1)


def rows_of(schema, max_size=5):
    return st.lists(st.fixed_dictionaries({f.name: values_of(f.type) for f in schema.fields}), max_size=max_size)


def same(one, other):
    """Equality in which NaN is NaN, and -0.0 is not 0.0."""
    return one.schema.types == other.schema.types and repr(one.to_pylist()) == repr(other.to_pylist())
