import json
import random
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtd.codecs import media
from rtd.codecs.casting.tables import target_of
from rtd.codecs.decoding import bodies, documents
from rtd.codecs.decoding.arrow_json import ArrowParser
from rtd.errors import InvalidInputError
from tests.codecs.samples import TYPES, decoded, inferred, schema_of

EVENTS = schema_of(["id"], id="BIGINT NOT NULL", amount="DECIMAL(30, 2)", note="STRING")
ROW = '{"id": 9007199254740993, "amount": 1234567890123456789.01, "note": "},{"}'
NUMBERS = "0 -0 -0.0 1 1.0 1.50 0.1 128 1e2 1e-100 1e39 2e308 NaN -Infinity Inf 01 1. 16777217"
TEXTS = (
    *("", "1", "1.5", "0x1", "abcd", "1e-100", "NaN", "\\ud800", "\\udc00", "\\u0000", "\t", "12:30:00"),
    *("2024-01-31", "0000-01-01", "20240131", "2024-W05-3", "2024-01-31T10:00:00", "2024-01-31 24:00:00"),
    *("2024-01-31T10:00:00.0001+01:00", "2024-01-31t10:00:00z", "2024-01-31T10:00:00+0100", "2024-01-31_10:00:00"),
    *("2024-01-31T10:00:00.0000001", "2024-01-31T10:00:00.0000000", "2024-01-31T23:59:60", "0001-01-01T00:00:00+01:00"),
)
VALUES = (
    *("null", "true", "9" * 19, "9" * 37, "9" * 80, *NUMBERS.split(), *(f'"{text}"' for text in TEXTS)),
    *("[]", "[null]", '["a"]', "[[1]]", "{}", '{"a": 1}', '{"a": 1, "a": 2}', '{"a": 1, "z": 2}', '{"a": null}'),
)


@pytest.mark.parametrize("count", [1, 50, 20_000])
@pytest.mark.parametrize("shape", ["[{}]", "{}"])
def test_integers_and_decimals_are_exact(count, shape):
    body = shape.format((",\n" if shape == "[{}]" else "\r\n").join([ROW] * count))
    row = {"id": 2**53 + 1, "amount": Decimal("1234567890123456789.01"), "note": "},{"}
    assert decoded(body, media.JSON, EVENTS).to_pylist() == [row] * count


@pytest.mark.parametrize("count", [1, 400])
@pytest.mark.parametrize(("options", "amount"), [({"decimal": ","}, Decimal(1230)), ({"null": ("1.230",)}, None)])
def test_options_apply_to_a_decimals_text_in_a_body_of_any_size(count, options, amount):
    body = '{"id": 1, "amount": "1.230"}\n' * count
    assert decoded(body, media.NDJSON, EVENTS, **options)["amount"].to_pylist() == [amount] * count


@pytest.mark.parametrize("count", [0, 400])
def test_a_line_end_inside_a_string_is_refused_in_a_body_of_any_size(count):
    body = '{"id": 1, "note": "a\n{b"}\n{"id": 2},{"id": 3}\n' + '{"id": 4, "note": "plain"}\n' * count
    with pytest.raises(InvalidInputError, match="line 1"):
        decoded(body, media.NDJSON, EVENTS)


@pytest.mark.parametrize("count", [1, 400])
def test_a_float_is_rounded_once_in_a_body_of_any_size(count):
    body = '{"v": 1.0000000596046448}\n' * count  # This is just above halfway between 1 and the next float.
    assert decoded(body, media.NDJSON, schema_of([], v="FLOAT"))["v"].to_pylist() == [1 + 2**-23] * count


def test_a_block_of_plain_rows_goes_to_arrows_parser():
    assert ArrowParser(target_of(EVENTS).types).parse_elements(",".join([ROW] * 7000)).num_rows == 7000


@pytest.mark.parametrize("kind", TYPES)
def test_a_value_means_the_same_in_a_small_body_and_to_both_parsers(kind):
    schema = schema_of(v=kind, pad="STRING")

    def outcome(body):
        try:
            return repr(decoded(body, media.NDJSON, schema)["v"][0].as_py())
        except InvalidInputError:
            return "refused"

    seen = set()
    for value in VALUES:
        by_python = outcome(f'{{"V": {value}}}')  # Only the general reader matches names loosely.
        by_shortcut, by_arrow = (outcome(f'{{"v": {value}, "pad": "{"x" * size}"}}') for size in (0, 9000))
        assert (value, by_shortcut, by_arrow) == (value, by_python, by_python)
        seen.add(by_python)
    # Every type takes null and some other value, and refuses some.
    assert seen > {"None", "refused"}


@pytest.mark.parametrize("layout", ["{}", "[{}]"])
def test_damaged_json_is_read_or_refused_alike_with_arrows_parser_and_without(layout, monkeypatch):
    chance = random.Random(1)
    rows = [ROW, '{"id": 2,\n "note": "\\n{"}', '{"amount": 1.5, "id": 3}'] * 2
    whole = layout.format(("\n" if layout == "{}" else ",\n").join(rows))

    def outcome(text, arrow_chars_min):
        monkeypatch.setattr(documents, "_ARROW_CHARS_MIN", arrow_chars_min)
        try:
            return decoded(text, media.JSON, EVENTS).to_pylist()
        except InvalidInputError:
            return None

    monkeypatch.setattr(bodies, "_SMALL_BYTES", 0)
    read = 0
    for _ in range(400):
        at = chance.randrange(len(whole))
        text = whole[:at] + chance.choice([*'{}[]",:\n 1-e.', "", "\n{", "null"]) + whole[at + chance.randrange(2) :]
        monkeypatch.setattr(bodies, "BLOCK_BYTES", chance.choice([100, 1000]))
        by_python = outcome(text, 10**6)
        assert outcome(text, 1) == by_python, text
        read += by_python is not None
    assert 40 < read < 200


@pytest.mark.parametrize(
    ("last", "kind"),
    [
        ('0.30000000000000004, "id": "1234567890123456789.5"', "DOUBLE"),
        ("0.12345678901234567891", "DECIMAL(38, 20)"),
        ("\t-0.12345678901234567891", "DECIMAL(38, 20)"),
        ("9007199254740993", "DECIMAL(38, 1)"),
    ],
)
def test_a_late_number_that_no_double_holds_changes_the_inferred_type(last, kind):
    text = f'{{"n": 0.5, "id": "{"x" * 1000}"}}\n' * 1200 + f'{{"n":{last}}}\n'
    assert str(inferred(text).fields()[0].type) == kind


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ('{"id": 1}\n\n{"id": "x"}', "line 3, column 'id': 'x' is not a number"),
        ('[{"id": 1}, {"id": null}]', "line 1, row 2, column 'id': null is not allowed"),
        ('{"id": 1}\n{"id": 2, "x": 1}', "line 2: there is no column 'x'"),
        ('{"id": 1, "id": 2}', "line 1: the key 'id' occurs twice"),
        ('{"id": 1}\n{"id": 2,}', "line 2: this is not JSON: illegal trailing comma"),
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
