import bz2
import gzip
import io
import lzma
import random

import pyarrow as pa
import pyarrow.feather
import pytest

from rtd.cli.loading.inputs import read_parts
from rtd.codecs import media
from rtd.codecs.decoding import Caster, ReadOptions
from rtd.errors import InvalidInputError
from tests.codecs.samples import MEDIA_TYPES, encoded, inferred, mutated, schema_of

ROWS = pa.table({"id": [1, 2], "name": ["a", None]})
SCHEMA = schema_of(id="BIGINT", name="STRING")


def read(data, name="input"):
    caster = Caster(SCHEMA, ReadOptions())
    return pa.Table.from_batches(map(caster.cast, read_parts(io.BytesIO(data), name, SCHEMA, ReadOptions())))


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
@pytest.mark.parametrize(
    "compress", [bytes, gzip.compress, bz2.compress, lzma.compress, lambda data: pa.compress(data, "zstd", True)]
)
def test_content_decides_format_and_compression(media_type, compress):
    assert read(compress(encoded(ROWS, media_type)), "misnamed.csv") == ROWS


@pytest.mark.parametrize("name", ["BZh", "BMI", "ID3", "MZ", "PAR1"])
def test_a_first_column_named_like_a_magic_number_is_still_csv(name):
    assert [field.name for field in inferred(f"{name},b\n1,2\n").fields()] == [name, "b"]


def test_zstd_may_start_with_a_skippable_frame():
    assert read(b"\x50\x2a\x4d\x18\x02\0\0\0ab" + pa.compress(encoded(ROWS, media.CSV), "zstd", True)) == ROWS


@pytest.mark.parametrize("charset", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le"])
@pytest.mark.parametrize("name", ["東京", "a\0b", "\x1b[0m\x01\x02"])
def test_the_encoding_of_a_short_text_is_told_whatever_its_values(charset, name):
    assert read(f"id,name\n1,{name}\n".encode(charset))["name"].to_pylist() == [name]


@pytest.mark.parametrize("media_type", MEDIA_TYPES)
def test_a_damaged_file_gives_sound_rows_or_a_refusal(media_type):
    chance = random.Random(1)
    plain = encoded(ROWS, media_type)
    packed = [
        gzip.compress(plain, mtime=0),
        bz2.compress(plain),
        lzma.compress(plain),
        pa.compress(plain, "zstd", True),
    ]
    refused = 0
    for data in [plain] * 100 + packed * 15:
        try:
            read(mutated(data, chance)).validate(full=True)
        except InvalidInputError:
            refused += 1
    assert 60 < refused < 160


def test_an_arrow_file_is_read_too():
    file = io.BytesIO()
    pyarrow.feather.write_feather(ROWS, file)
    assert read(file.getvalue()) == ROWS


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (gzip.compress(encoded(ROWS, media.CSV))[:-4], "gzip data is damaged or cut short"),
        (pa.compress(encoded(ROWS, media.CSV), "zstd", True)[:-2], "zstd data is damaged or cut short"),
        (encoded(ROWS, media.ARROW)[:-8], "cut short"),
        (encoded(ROWS, media.ARROW) * 2, "bytes follow the end"),
        (encoded(ROWS, media.PARQUET)[:-1], "not a sound Parquet file"),
        (b"PK\x03\x04", "Excel"),
        (b"", "empty"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_or_foreign_file_is_refused(data, message):
    with pytest.raises(InvalidInputError, match=message):
        read(data)


def test_a_large_file_is_read_as_its_parts_are_used():
    file = io.BytesIO(b"id,name\n" + b"1,abcdefg\n" * 1_000_000)
    assert next(read_parts(file, "big.csv", SCHEMA, ReadOptions())).rows
    assert file.tell() < 2_000_000


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ("1 NA -9223372036854775808", "BIGINT"),
        ("1 9223372036854775808", "DECIMAL(38, 0)"),
        ("1 " + "9" * 39, "STRING"),
        ("1 2.5 1e3 NaN", "DOUBLE"),
        ("0.30000000000000004 1", "DOUBLE"),
        ("9007199254740993 0.5", "DECIMAL(38, 1)"),
        ("1234567890123456.789", "DECIMAL(38, 3)"),
        ("9007199254740993 inf", "STRING"),
        ("10 007", "STRING"),
        ("01.5", "STRING"),
        ("+4930123456", "STRING"),
        ("0x10", "STRING"),
        ('"1,2" "3,4"', "STRING"),
        ('"1,234,567" 5', "BIGINT"),
        ("true FALSE", "BOOLEAN"),
        ("Y N", "STRING"),
        ("2024-01-31 31/01/2024", "DATE"),
        ("2024-02-30", "STRING"),
        ("10:00:00", "TIME(3)"),
        ("2024-01-31 2024-01-31T10:00:00", "TIMESTAMP(6)"),
        ("2024-01-31T10:00:00+01:00", "TIMESTAMP(6) WITH LOCAL TIME ZONE"),
        ("2024-01-31T10:00:00.123456789", "STRING"),
        ("NA", "STRING"),
    ],
)
def test_an_inferred_type_loses_nothing(values, kind):
    text = "k,v\n" + "".join(f"a,{value}\n" for value in values.split())
    assert str(inferred(text).fields()[1].type) == kind


def test_inference_sees_the_last_line_and_says_why_a_column_is_text():
    inference = inferred("a,b\n" + "1,2\n" * 300_000 + "1.5,#REF!\n")
    assert [str(field.type) for field in inference.fields()] == ["DOUBLE", "STRING"]
    assert inference.notes == ["b is STRING, since line 300002 has '#REF!'"]


def test_a_key_is_never_a_float():
    assert str(inferred("a\n1.25\n", exact=["A"]).fields()[0].type) == "DECIMAL(38, 2)"


def test_json_types_are_inferred_at_every_depth():
    text = (
        '{"n": 1, "zip": "1", "g": {"a": []}, "_kind": "+I"}\n{"n": 2.5, "g": {"a": [1], "on": "2024-01-31"}, "m": {}}'
    )
    assert {field.name: str(field.type) for field in inferred(text).fields()} == {
        "n": "DOUBLE",
        "zip": "STRING",
        "g": "ROW<`a` ARRAY<BIGINT>, `on` DATE>",
        "m": "MAP<STRING, STRING>",
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[]", "the input is empty"),
        ("a,a\n1,2\n", "line 1: column 'a' is given twice"),
        (",a\n1,2\n", "column 1 has values but no name"),
        ("a,b\nx,y,1\nz,w,2\n", "line 2 has 3 fields"),
        ("a,b\nkg,\n1,2\n3,4\n", "line 2 .* looks like part of the header; .*skip_rows=2"),
        ("1,x\n2,y\n", "line 1 should be the header"),
    ],
)
def test_a_doubtful_shape_is_refused(text, message):
    with pytest.raises(InvalidInputError, match=message):
        inferred(text).fields()


@pytest.mark.parametrize("text", ['{"a": [1]}\n{"a": 1}', '{"a": [1, {"b": 2}]}'])
def test_json_of_several_shapes_is_text(text):
    assert [str(field.type) for field in inferred(text).fields()] == ["STRING"]
