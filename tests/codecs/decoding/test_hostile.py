import contextlib
import gzip
import io
import random
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.codecs import media
from rtd.codecs.decoding import decode, decode_in_place
from rtd.errors import InvalidInputError, TooLargeError
from rtd.format.schema import TableSchema
from rtd.format.types import parse_field
from rtd.units import MIB
from tests.codecs.samples import MEDIA_TYPES, decoded, encoded, mutated, schema_of

SCHEMA = schema_of(
    ["k"], k="INT NOT NULL", s="STRING", d="DECIMAL(9, 2)", t="TIMESTAMP_LTZ(6)", m="MAP<STRING, ARRAY<DOUBLE>>"
)
ROWS = pa.Table.from_pylist(
    [
        {
            "k": 1,
            "s": 'a,"é"\n',
            "d": Decimal("1.50"),
            "t": datetime(2024, 1, 2, tzinfo=UTC),
            "m": [("x", [1.5, None])],
        },
        {"k": 2},
    ],
    SCHEMA.arrow,
)
TEXTS = schema_of(v="STRING")
LONG = "x" * 100_000
POOLS = []  # A pool must outlive what was allocated from it.


def stream(table, **options):
    sink = io.BytesIO()
    with pa.ipc.new_stream(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table)
    return sink.getvalue()


def parquet(table, **options):
    sink = io.BytesIO()
    pq.write_table(table, sink, compression="zstd", store_schema=False, **options)
    return sink.getvalue()


def column(array):
    return pa.table({"v": array})


def repeated(count):
    return pa.DictionaryArray.from_arrays(np.zeros(count, np.int8), [LONG])


def views(count):
    _, view, data = pa.array([LONG], pa.string_view()).buffers()
    return pa.Array.from_buffers(pa.string_view(), count, [None, pa.py_buffer(view.to_pybytes()[:16] * count), data])


def nested(depth):
    return pa.int8() if depth == 0 else pa.list_(nested(depth - 1))


def mutation_seeds():
    variants = ROWS.set_column(1, "s", ROWS["s"].dictionary_encode())
    yield from ((media_type, encoded(ROWS, media_type)) for media_type in MEDIA_TYPES)
    yield media.ARROW, stream(variants, compression="zstd")
    yield media.ARROW, stream(ROWS.set_column(1, "s", ROWS["s"].cast(pa.string_view())))
    yield media.NDJSON, b'{"k":1,"s":"a\\u00e9","d":1.5,"t":"2024-01-02T00:00:00Z"}\n' * 200


@pytest.mark.parametrize(
    ("media_type", "body"), list(mutation_seeds()), ids=lambda value: value if isinstance(value, str) else ""
)
def test_mutated_bodies_give_sound_rows_or_a_refusal(media_type, body):
    chance = random.Random(1)
    refused = 0
    for _ in range(200):
        try:
            decoded(mutated(body, chance), media_type, chance.choice([SCHEMA, SCHEMA, None])).validate(full=True)
        except InvalidInputError:
            refused += 1
    assert 0 < refused < 200


@given(st.binary(max_size=60) | st.text('ks,;"\r\n {}[]:1.-e\\', max_size=30), st.sampled_from([SCHEMA, None]))
def test_arbitrary_bytes_give_sound_rows_or_a_refusal(body, schema):
    for media_type in MEDIA_TYPES:
        with contextlib.suppress(InvalidInputError):
            decoded(body, media_type, schema).validate(full=True)


def test_an_arrow_stream_cut_anywhere_is_refused():
    body = stream(pa.concat_tables([ROWS, ROWS]))
    assert decoded(body, media.ARROW, SCHEMA).num_rows == 4
    for cut in range(len(body)):
        with pytest.raises(InvalidInputError, match="cut short"):
            decoded(body[:cut], media.ARROW, SCHEMA)


def test_no_byte_of_a_parquet_footer_can_abort_the_process():
    body = parquet(column(["a", None]))
    footer = range(len(body) - 8 - int.from_bytes(body[-8:-4], "little"), len(body))
    read = {}
    for at in footer:
        with contextlib.suppress(InvalidInputError):
            read[at] = decoded(body[:at] + bytes([body[at] ^ 2]) + body[at + 1 :], media.PARQUET, TEXTS)[
                "v"
            ].to_pylist()
    # Damage to the footer's length or to the magic is always refused, and damage to the writer's name never is.
    assert not read.keys() & set(footer[-8:])
    assert read[body.index(b"parquet-cpp")] == ["a", None]
    # A footer has no checksum, so a damaged count may hide rows. But it never makes one up.
    assert all(values == ["a", None][: len(values)] for values in read.values())


BOMBS = {
    "gzip": lambda: (gzip.compress(b"v\n" * 2 * MIB), media.CSV, "gzip"),
    "zstd": lambda: (pa.compress(b"v\n" * 2 * MIB, "zstd", True), media.CSV, "zstd"),
    "short lines": lambda: (b"v\n" + b"a\n" * 400_000, media.CSV, None),
    "compressed arrow": lambda: (stream(column([LONG] * 100), compression="zstd"), media.ARROW, None),
    "dictionary": lambda: (stream(column(repeated(100_000))), media.ARROW, None),
    "dictionary in a list": lambda: (
        stream(column(pa.ListArray.from_arrays([0, 999], repeated(999)))),
        media.ARROW,
        None,
    ),
    "views": lambda: (stream(column(views(30_000))), media.ARROW, None),
    "runs": lambda: (stream(column(pa.RunEndEncodedArray.from_arrays([2**30], ["x"]))), media.ARROW, None),
    "nulls": lambda: (stream(column(pa.Array.from_buffers(pa.null(), 2**30, [None]))), media.ARROW, None),
    "parquet dictionary": lambda: (parquet(column(repeated(2_000))), media.PARQUET, None),
    "parquet pages": lambda: (parquet(column([LONG] * 100), use_dictionary=False), media.PARQUET, None),
    "parquet nulls": lambda: (parquet(column(pa.nulls(2_000_000, pa.string()))), media.PARQUET, None),
    "parquet prefixes": lambda: (
        parquet(column([LONG] * 300), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"),
        media.PARQUET,
        None,
    ),
}


@pytest.mark.parametrize("name", BOMBS)
def test_a_small_body_that_swells_is_refused_before_it_does(name):
    body, media_type, encoding = BOMBS[name]()
    assert len(body) < MIB
    usual = pa.default_memory_pool()
    pool = pa.proxy_memory_pool(usual)
    POOLS.append(pool)
    pa.set_memory_pool(pool)
    try:
        with pytest.raises(TooLargeError, match="more than the limit of 1 MiB"):
            decode(body, media_type, TEXTS, limit_bytes=MIB, encoding=encoding)
    finally:
        pa.set_memory_pool(usual)
    assert pool.max_memory() < 8 * MIB


@pytest.mark.parametrize(
    ("body", "media_type"),
    [
        (stream(column([LONG] * 3), compression="lz4"), media.ARROW),
        (stream(column(repeated(3))), media.ARROW),
        (stream(column(views(3))), media.ARROW),
        (parquet(column([LONG] * 3), data_page_version="2.0"), media.PARQUET),
        (parquet(column([LONG] * 3), use_dictionary=False, column_encoding="DELTA_BYTE_ARRAY"), media.PARQUET),
        (parquet(column([LONG] * 3), use_dictionary=False, column_encoding="DELTA_LENGTH_BYTE_ARRAY"), media.PARQUET),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_same_forms_within_the_limit_are_read(body, media_type):
    assert decoded(body, media_type, TEXTS)["v"].to_pylist() == [LONG] * 3


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
def test_too_many_columns_are_refused(media_type):
    wide = pa.table({f"c{at}": pa.array([1], pa.int8()) for at in range(4097)})
    with pytest.raises(TooLargeError, match="the limit is 4096"):
        decoded(encoded(wide, media_type), media_type, TEXTS)


@pytest.mark.parametrize(
    ("body", "media_type"),
    [
        ('{"v": ' + "[" * 100_000, media.JSON),
        ('{"v": ' + "[" * 40 + "]" * 40 + "}", media.JSON),
        (stream(column(pa.nulls(1, nested(40)))), media.ARROW),
        (parquet(column(pa.nulls(1, nested(40)))), media.PARQUET),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_deep_nesting_is_refused(body, media_type):
    with pytest.raises(TooLargeError, match="deeper than the limit of 32"):
        decoded(body, media_type, None)


def test_unknown_media_types_and_encodings_are_named():
    with pytest.raises(InvalidInputError, match="text/html"):
        decode(b"", "text/html", TEXTS, limit_bytes=MIB)
    with pytest.raises(InvalidInputError, match="'br'"):
        decode(b"", media.CSV, TEXTS, limit_bytes=MIB, encoding="br")


def test_only_a_whole_uncompressed_batch_of_the_tables_own_types_is_read_in_place():
    fields = (parse_field({"name": "id", "type": "BIGINT"}), parse_field({"name": "note", "type": "STRING"}))
    schema = TableSchema(0, fields, 2, (), (), {})
    batch = pa.record_batch([[1, 2], ["one", "two"]], schema=schema.arrow)

    def stream(*batches, **options):
        sink = pa.BufferOutputStream()
        with pa.ipc.new_stream(sink, batches[0].schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
            for each in batches:
                writer.write(each)
        return sink.getvalue().to_pybytes()

    def read(body, limit_bytes=10_000):
        return decode_in_place(body, schema, limit_bytes=limit_bytes)

    body = stream(batch)
    assert read(body) == batch
    others = [stream(batch, batch), stream(batch, compression="zstd"), stream(batch.select([1, 0])), body + body[-8:]]
    assert [read(other) for other in others] == [None] * 4
    assert read(body, len(body) - 1) is None
    assert read(body.replace(b"two", b"t\xffo")) is None
    assert [cut for cut in range(len(body)) if read(body[:cut]) is not None] == []
    for at in range(len(body)):
        damaged = body[:at] + bytes([body[at] ^ 0xFF]) + body[at + 1 :]
        if (rows := read(damaged)) is not None:
            assert pa.Table.from_batches([rows]) == decode(damaged, media.ARROW, schema, limit_bytes=10_000)
