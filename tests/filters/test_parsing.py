import re
import subprocess
import sys
from random import Random

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rtd.errors import InvalidInputError, TooLargeError
from rtd.filters import parse_filter
from tests.codecs.casting.texts import random_moment_text, random_number_text
from tests.support.conditions import SCHEMA, random_condition, random_rows, randoms, schema_of

ROWS = random_rows(Random(2), 50)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (" -- nothing", "empty"),
        ("nope = 1", "no column 'nope'; the columns are tiny, i"),
        ("place.nope = 1", "no member 'nope'"),
        ("i.x = 1", "only a ROW"),
        ("i = 1; DROP TABLE t", "second statement"),
        ("i = 1;", "second statement"),
        ("i = 1 ORDER BY i", "unexpected 'ORDER' at character 7"),
        ("i = 1 garbage", "unexpected 'garbage'"),
        ("i = 1 AS date", "not a valid condition|type"),
        ("i = 1, i = 2", "not a valid condition"),
        ("i = 1)", r"unexpected '\)'"),
        ("i =", "ends too early"),
        ("(i = 1", "ends too early"),
        ("i IN ()", r"unexpected '\)'"),
        ("i IN (1,)", r"unexpected '\)'"),
        ("i BETWEEN 1 2", "unexpected '2'"),
        ("i BETWEEN 1 NOT flag", "unexpected 'flag'"),
        ("i NOT NULL", "unexpected 'NULL'"),
        ("i IS -NULL", "unexpected '-'"),
        ("(FROM t) = 1", "unexpected 'FROM'"),
        ("!flag", "unexpected '!'"),
        ("i = CAST(1 AS INT", "ends too early"),
        ("i = CAST(1 AS SERIAL)", "do not have the type SERIAL"),
        ("i = CAST(1 AS ARRAY<INT>)", "do not have the type ARRAY"),
        ("i = CAST(1 AS INT) ZONE", "unexpected 'ZONE'"),
        ("clock = '10:00'::TIME WITH TIME ZONE", "unexpected 'WITH'"),
        ("day = '01/02/2024'", "could be 2024-02-01 or 2024-01-02"),
        ("s = 'a' 'b'", "unexpected"),
        ("s = 'open", "unclosed"),
        ("flag /* open", "unclosed"),
        ("s = '\ud800'", "not valid Unicode"),
        ("i IN (SELECT 1)", "SELECT"),
        ("random() > 0", "function random"),
        ("CASE WHEN flag THEN 1 END = 1", "CASE"),
        ("day > INTERVAL '1 day'", "INTERVAL"),
        ("s || 'a' = 'b'", r"unexpected '\|\|'"),
        ("i = ?", r"unexpected '\?'"),
        ("i = 0x10", "unexpected '0x10'"),
        ("blob = x'f'", "two hexadecimal digits"),
        ("i::string = '1'", "only constants"),
        ("i = 300::tinyint", "out of range"),
        ("lower(s, t) = 'a'", "lower|valid condition"),
        ("starts_with(s, 'a', 'b')", "valid condition"),
        ("s LIKE t", "must be a constant"),
        ("s LIKE 'a!' ESCAPE '!'", "ends with its escape"),
        ("s LIKE 'a' ESCAPE '!!'", "one character"),
        ("i", "expected a boolean, but found a number"),
        ("s = 1", "expected a string, but found a number"),
        ("i = 'one'", "'one' is not a number"),
        ("day = '2023-02-29'", "expected a date or timestamp, but found '2023-02-29'"),
        ("i = s", "a number cannot be compared with a string"),
        ("place = place", "cannot be compared"),
        ("i = 1 AND s = 1", "^column 's' in the filter: expected a string, but found a number$"),
        ("NOT (i IN (1, 'a'))", "^column 'i' in the filter: 'a' is not a number$"),
        ("5 < day", "^column 'day' in the filter: expected a date"),
        ("day BETWEEN 1 AND 2", "^column 'day' "),
        ("i + 'a' > 1", "^column 'i' "),
        ("s LIKE 1", "^column 's' "),
        ("coalesce(s, 1) = 'a'", "^column 's' "),
        ("place > 1", "^column 'place' "),
        ("i < s", "^columns 'i', 's' "),
        ("NOT (i = 1 AND 5)", "^expected a boolean"),
        ("(i, i) = (1, 2)", "TUPLE"),
    ],
    ids=ascii,
)
def test_a_bad_filter_is_refused_with_its_cause(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_filter(text, SCHEMA)


@pytest.mark.parametrize(
    ("text", "limit"),
    [
        ("flag" + " " * 2**20, "1048576 characters"),
        ("(" * 2**20, "24 parentheses"),
        ("NOT " * 5000 + "flag", "nest deeper"),
        ("-" + " -" * 5000 + "i > 0", "nest deeper"),
        ("flag = NOT " * 3000 + "flag", "nest deeper"),
        ("d" + " + d" * 5000 + " > 0", "nest deeper"),
        ("flag" + " IS NULL" * 5000, "nest deeper"),
        ("flag" + " OR flag" * 10_001, "20000 names and operators"),
        ("1+" * 500_000, "20000 names and operators"),
        ("1." * 500_000, "limit of"),
        ("i IN (" + "1," * 100_000 + "1)", "100000 values"),
        ("(" * 23 + "flag" + " BETWEEN flag AND flag)" * 23, "20000 steps"),
        ("big * big * big * big > 0", "76 digits"),
        ("i = " + "9" * 5000, "400 characters"),
        ("s LIKE '" + "_" * 1001 + "'", "1000 characters"),
        ("coalesce(s, '" + "a" * 1001 + "') = t", "limit of 1000"),
        ("coalesce(i" + ", 1" * 100 + ") = 1", "100 arguments"),
    ],
    ids=lambda text: text[:20],
)
def test_limits_are_named(text, limit):
    with pytest.raises(TooLargeError, match=limit):
        parse_filter(text, SCHEMA)


@pytest.mark.parametrize(
    "text",
    [
        f"i IN ({', '.join(map(str, range(-21_000, 1000)))})",
        " OR ".join(f"i = {n}" for n in range(-1000, 1000)),
        "abs(" * 24 + "i" + ")" * 24 + " < 1000",
    ],
    ids=["list", "chain", "nest"],
)
def test_large_filters_within_the_limits_work(text):
    expected = [None if value is None else abs(value) < 1000 for value in ROWS["i"].to_pylist()]
    assert parse_filter(text, SCHEMA).mask(ROWS).to_pylist() == expected


@pytest.mark.parametrize(
    ("column", "value", "names"),
    [
        ("flag", "true", "BOOL"),
        ("i", "-7", "INT2, INT16, SHORT, INTEGER, INT4, INT32, INT8, INT64, LONG"),
        ("big", "9007199254740993", "INT8, INT64, LONG"),
        ("f", "0.1", "REAL, FLOAT4, FLOAT32"),
        ("d", "0.1", "DOUBLE PRECISION, FLOAT8, FLOAT64"),
        ("money", "1.5", "NUMERIC, DEC(3,1)"),
        ("s", "ab", "STRING, TEXT, LONGTEXT, UUID, CHAR(2), CHARACTER, CHARACTER VARYING, CHARACTER VARYING(9)"),
        ("blob", "a", "BYTES, BYTEA, BLOB, BINARY(1), VARBINARY"),
        ("clock", "23:59:59", "TIME(3), TIME WITHOUT TIME ZONE, TIME(0) WITHOUT TIME ZONE"),
        ("ms", "2024-02-29", "DATETIME, TIMESTAMP_NTZ, TIMESTAMP_LTZ(3), TIMESTAMP(3) WITH LOCAL TIME ZONE"),
    ],
)
def test_casts_take_the_type_names_of_table_definitions(column, value, names):
    expected = parse_filter(f"{column} = '{value}'", SCHEMA).candidates(column)
    assert len(expected) == 1
    for name in names.split(", "):
        casts = [f"CAST('{value}' AS {name})", f"'{value}'::{name.lower()}"]
        if "(" not in name:
            casts.append(f"{name} '{value}'")
        for cast in casts:
            assert parse_filter(f"{column} = {cast}", SCHEMA).candidates(column) == expected, cast


@pytest.mark.parametrize("text", ["2024/2/29", "29.02.2024", "2/29/2024", "29 Feb 2024", "Feb 29, 2024 1:00 AM +01"])
def test_a_date_is_spelled_as_in_a_write(text):
    assert parse_filter(f"day = '{text}'", SCHEMA).candidates("day") == {19_782}


def test_names_are_found_exactly_and_else_in_any_case():
    schema = schema_of(dict.fromkeys(["ab", "AB", "Total", 'a "b".c', "größe", "and"], "INT"))
    spellings = {"ab": "ab", "AB": "AB", "TOTAL": "Total", '"a ""b"".c"': 'a "b".c', "Größe": "größe", "`and`": "and"}
    for spelling, name in spellings.items():
        assert parse_filter(f"{spelling} = 1", schema).columns == {name}
    with pytest.raises(InvalidInputError, match="ambiguous: it could be ab or AB"):
        parse_filter("Ab = 1", schema)


@pytest.mark.parametrize(
    "name", ["date", "timestamp", "order", "interval", "case", "if", "any", "all", "current_date", "length", "x", "_1"]
)
def test_a_column_named_like_a_keyword_needs_no_quotes(name):
    schema = schema_of({name: "INT"})
    predicate = parse_filter(f"{name} BETWEEN {name} AND 1 AND {name} IN ({name}) AND 1 = {name}", schema)
    assert predicate.mask(pa.record_batch({name: [1, 2]}, schema.arrow)).to_pylist() == [True, False]


def test_parsing_is_cached_for_each_schema():
    assert parse_filter("i = 1", SCHEMA) is parse_filter("i = 1", SCHEMA)
    with pytest.raises(InvalidInputError, match="expected a string"):
        parse_filter("i = 1", schema_of({"i": "STRING"}))


def test_sqlglot_is_not_imported_until_needed():
    subprocess.run([sys.executable, "-c", "import sys, rtd.filters; assert 'sqlglot' not in sys.modules"], check=True)


def works_or_is_refused(text):
    try:
        predicate = parse_filter(text, SCHEMA)
    except InvalidInputError:
        return
    mask = predicate.mask(ROWS)
    assert (mask.type, len(mask)) == (pa.bool_(), len(ROWS)), text
    assert predicate.may_match({}) or not mask.true_count, text


@given(st.text() | st.text("is'\"`()=.-1e x/*\\\0\n{#}"))
def test_no_text_crashes_the_parser(text):
    works_or_is_refused(text)


@given(randoms)
def test_no_literal_crashes_the_parser(random):
    for _ in range(10):
        text = random.choice([random_number_text, random_moment_text])(random).replace("'", "''")
        column = random.choice(["big", "money", "f", "day", "us", "clock"])
        kind = random.choice(["", "", "::int8", "::decimal", "::float", "::date", "::time", "::timestamp"])
        works_or_is_refused(f"{column} {random.choice('<=>')} '{text}'{kind}")


@settings(max_examples=300)
@given(randoms)
def test_no_mangled_filter_crashes_the_parser(random):
    spare = re.findall(r"'[^']*'|[\w.]+|\S", " ".join(random_condition(random) for _ in range(3)))
    spare += ["::", "CAST", "AS", "decimal", "x'ff'", "1e999", "+", "-", "*", "/", "%", ".", "place", "NULL"]
    spare += ["int8", "timestamp", "WITH", "ZONE", "DISTINCT", "FROM"]
    for _ in range(10):
        words = re.findall(r"'[^']*'|[\w.]+|[<>=!:]+|\S", random_condition(random, 1))
        for _ in range(random.randint(1, 2)):
            at = random.randrange(len(words) + 1)
            words[at : at + random.randrange(2)] = random.choices(spare, k=random.randrange(3))
        works_or_is_refused(" ".join(words))


@settings(max_examples=300)
@given(randoms)
def test_no_arithmetic_raises_on_data(random):
    atoms = ["tiny", "i", "big", "money", "f", "d", "0", "-1", "0.001", "1e308", "9" * 30, "NULL", "'nan'", "2::float"]

    def term(depth):
        if depth == 0 or random.random() < 0.2:
            return random.choice(atoms)
        form = random.choice([*(f"({{}} {sign} {{}})" for sign in "+-*/%%"), "abs({})", "-({})", "coalesce({}, {})"])
        return form.format(term(depth - 1), term(depth - 1))

    works_or_is_refused(f"{term(3)} {random.choice('<=')} {term(2)}")
