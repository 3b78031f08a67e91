"""The parsers of PostgreSQL's texts. None of this needs a server."""

import re
from contextlib import suppress

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rtd.errors import RtdError
from rtd.format.types import Field, parse_type
from rtd.sources.postgres.values import convert, read_csv

SCALARS = ["BOOLEAN", "BYTES", "SMALLINT", "BIGINT", "FLOAT", "DECIMAL(10, 2)", "DATE", "TIMESTAMP(6)", "STRING"]
KINDS = [*SCALARS, "TIMESTAMP(6) WITH LOCAL TIME ZONE", *(f"ARRAY<{kind}>" for kind in SCALARS)]
PIECES = ["{", "}", ",", '"', "\\", "\\x", "NULL", "t", "0f", "1", "-", ".", "e", "9" * 40, "e999999999", "NaN", "é"]
PIECES += ["infinity", "2024-02-29", " 23:59:59.5", "+00", " BC", "[0:1]=", "\n", "\0"]
TEXTS = st.lists(st.sampled_from(PIECES), max_size=6).map("".join)


def field_of(kind):
    return Field(0, "v", parse_type(kind))


def spelled(element):
    """An array's element, which PostgreSQL quotes only if it must."""
    if element is None:
        return "NULL"
    is_plain = element and element.upper() != "NULL" and not re.search(r'[{},"\\\s]', element)
    return element if is_plain else '"' + re.sub(r'(["\\])', r"\\\1", element) + '"'


@given(st.lists(st.none() | st.lists(st.none() | TEXTS.filter(lambda text: "\0" not in text), max_size=4), max_size=4))
def test_any_array_of_texts_comes_back(arrays):
    texts = [None if array is None else "{" + ",".join(map(spelled, array)) + "}" for array in arrays]
    assert convert(pa.array(texts, pa.string()), field_of("ARRAY<STRING>")).to_pylist() == arrays


@given(st.lists(st.none() | st.binary(max_size=5), max_size=4))
def test_any_bytes_come_back(values):
    texts = [None if value is None else "\\x" + value.hex() for value in values]
    assert convert(pa.array(texts, pa.string()), field_of("BYTES")).to_pylist() == values


@given(st.lists(st.none() | TEXTS | TEXTS.map("{{{}}}".format), max_size=3))
def test_any_text_is_converted_or_refused(texts):
    for field in map(field_of, KINDS):
        with suppress(RtdError):
            values = convert(pa.array(texts, pa.string()), field)
            values.validate(full=True)
            assert (values.type, len(values)) == (field.type.arrow, len(texts))


@given(st.lists(st.none() | TEXTS | st.sampled_from(["\ufeff", "\r", "\r\n", "\\."]), min_size=1, max_size=4))
def test_any_texts_of_a_copy_come_back(texts):
    lines = ["" if text is None else '"' + text.replace('"', '""') + '"' for text in texts]
    chunk = "".join(f"{line}\n" for line in lines).encode()
    assert read_csv(chunk, [field_of("STRING")])["v"].to_pylist() == texts


@pytest.mark.parametrize("kind", ["STRING", "ARRAY<BYTES>"])
@given(TEXTS.map(str.encode) | st.binary(max_size=8))
def test_any_chunk_of_a_copy_is_read_or_refused(kind, chunk):
    with suppress(RtdError):
        read_csv(chunk, [field_of(kind)]).validate(full=True)
