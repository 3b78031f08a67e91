import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtd.codecs import media
from rtd.codecs.casting.target import target_of
from rtd.codecs.decoding.plain_json import ArrowParser
from rtd.errors import InvalidInputError
from tests.codecs.samples import TYPES, decoded, schema_of

EVENTS = schema_of(["id"], id="BIGINT NOT NULL", amount="DECIMAL(30, 2)", note="STRING")
ROW = '{"id": 9007199254740993, "amount": 1234567890123456789.01, "note": "},{"}'
VALUES = (
    *("null", "true", "0", "-0", "-0.0", "1", "1.0", "1.50", "0.1", "128", "1e2", "1e-100", "1e39", "2e308", "NaN"),
    *(
        "-Infinity",
        "Inf",
        "01",
        "1.",
        "9" * 19,
        "9" * 37,
        "9" * 80,
        "16777217",
        '""',
        '"1"',
        '"1.5"',
        '"0x1"',
        '"abcd"',
    ),
    *('"1e-100"', '"NaN"', '"\\ud800"', '"\\udc00"', '"\\u0000"', '"\t"', '"2024-01-31"', '"0000-01-01"', '"12:30:00"'),
    *(
        '"2024-01-31T10:00:00"',
        '"2024-01-31 24:00:00"',
        '"2024-01-31T10:00:00.0001+01:00"',
        '"0001-01-01T00:00:00+01:00"',
    ),
    *("[]", "[null]", '["a"]', "[[1]]", "{}", '{"a": 1}', '{"a": 1, "a": 2}', '{"a": 1, "z": 2}', '{"a": null}'),
)


@pytest.mark.parametrize("count", [1, 50, 20_000])
@pytest.mark.parametrize("shape", ["[{}]", "{}"])
def test_integers_and_decimals_are_exact(count, shape):
    body = shape.format((",\n" if shape == "[{}]" else "\r\n").join([ROW] * count))
    row = {"id": 2**53 + 1, "amount": Decimal("1234567890123456789.01"), "note": "},{"}
    assert decoded(body, media.JSON, EVENTS).to_pylist() == [row] * count


def test_a_block_of_plain_rows_goes_to_arrows_parser():
    assert ArrowParser(target_of(EVENTS).types).parse_elements(",".join([ROW] * 7000)).num_rows == 7000


@pytest.mark.parametrize("kind", TYPES)
def test_a_value_means_the_same_to_all_three_parsers(kind):
    schema = schema_of(v=kind, pad="STRING")

    def outcome(body):
        try:
            return repr(decoded(body, media.NDJSON, schema)["v"][0].as_py())
        except InvalidInputError:
            return "refused"

    for value in VALUES:
        by_python = outcome(f'{{"V": {value}}}')  # Only the general reader matches names loosely.
        by_shortcut, by_arrow = (outcome(f'{{"v": {value}, "pad": "{"x" * size}"}}') for size in (0, 9000))
        assert (value, by_shortcut, by_arrow) == (value, by_python, by_python)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"id": 1}\n\n{"id": "x"}', "line 3, column 'id': 'x' is not a number"),
        ('[{"id": 1}, {"id": null}]', "line 1, row 2, column 'id': null is not allowed"),
        ('{"id": 1}\n{"id": 2, "x": 1}', "line 2: there is no column 'x'"),
        ('{"id": 1, "id": 2}', "line 1: the key 'id' occurs twice"),
        ('{"id": 1}\n{"id": 2,}', "line 2: this is not JSON"),
        ('{"id": 1}\n{"id": 2', "line 2: this is not JSON"),
        ('[{"id": 1},', "ends before its array is closed"),
        ('[{"id": 1},]', "expected a row"),
        ('[{"id": 1} {"id": 2}]', "expected a comma"),
        ("null", "expected a row"),
        ("{}", "the row has none of the table's columns"),
        ("", "the body is empty"),
        ('{"id": 1}\n' * 80_000 + '{"id": null}\n{"id": 1}', "line 80001, column 'id': null"),
        ("[" + '{"id": 1},' * 80_000 + '{"id": null},{"id": 1}]', "line 1, row 80001, column 'id': null"),
    ],
    ids=lambda text: text[:30],
)
def test_a_fault_is_named_with_its_line(body, message):
    with pytest.raises(InvalidInputError, match=message):
        decoded(body, media.JSON, EVENTS)


@settings(max_examples=10)
@given(st.sampled_from([None, 2]), st.integers(1, 50))
def test_rows_may_span_lines_and_blocks_and_lack_keys(indent, pad):
    rows = [{"id": 1, "note": "é" * (100_000 + pad)}, {"id": 2}, {"id": 3, "amount": 5}] * 2
    expected = [{"amount": None, "note": None} | row for row in rows]
    for body in (json.dumps(rows, indent=indent), "\n".join(json.dumps(row, indent=indent) for row in rows)):
        assert decoded(body, media.JSON, EVENTS).to_pylist() == expected


@pytest.mark.parametrize("options", [{}, {"decimal": ","}])
def test_a_json_number_keeps_its_point_beside_texts_with_a_decimal_comma(options):
    body = '{"n": 1.234} {"n": "1,5"} {"n": "1.234"} {"n": 2.5}'
    assert decoded(body, media.JSON, schema_of(n="DOUBLE"), **options)["n"].to_pylist() == [1.234, 1.5, 1234, 2.5]
