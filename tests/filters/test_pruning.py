import math

import pytest
from hypothesis import given, settings

from rtd.filters import parse_filter
from rtd.format.stats import Bounds
from rtd.format.types import to_stored
from tests.support.conditions import SCHEMA, random_condition, random_rows, random_test, randoms

FLAT = [field.name for field in SCHEMA.fields if not field.type.is_nested]


def bounds_of(column):
    values = [value for value in to_stored(column) if value is not None]
    ordered = [value for value in values if not (isinstance(value, float) and math.isnan(value))]
    high = max(ordered, default=None) if len(ordered) == len(values) else None
    return Bounds(min(ordered, default=None), high, column.null_count, len(column))


def loosened(bounds, random):
    low, high = bounds.low, bounds.high
    if isinstance(low, str) and random.random() < 0.5:  # Truncated, as in a manifest.
        low, high = low[:1], chr(ord(high[0]) + 1) if len(high) > 1 else high
    return Bounds(*(None if random.random() < 0.15 else known for known in (low, high, bounds.nulls)), bounds.rows)


@settings(max_examples=500)
@given(randoms)
def test_nothing_that_matches_is_pruned(random):
    text = random_condition(random)
    predicate = parse_filter(text, SCHEMA)
    for count in (1, 1, 2, 3, 6):
        rows = random_rows(random, count)
        bounds = {name: loosened(bounds_of(rows[name]), random) for name in FLAT if random.random() < 0.9}
        assert predicate.may_match(bounds) or not predicate.mask(rows).true_count, (text, bounds)


@settings(max_examples=500)
@given(randoms)
def test_pruning_is_exact_for_a_partition(random):
    text = random_condition(random)
    predicate = parse_filter(text, SCHEMA)
    for _ in range(4):
        row = random_rows(random, 1)
        bounds = {name: bounds_of(row[name]) for name in predicate.columns.intersection(FLAT)}
        if all(name in bounds and (bounds[name].nulls or bounds[name].high is not None) for name in predicate.columns):
            assert predicate.may_match(bounds) == bool(predicate.mask(row).true_count), (text, bounds)


@settings(max_examples=300)
@given(randoms)
def test_matching_rows_pass_every_restriction_and_hold_only_candidates(random):
    text = f"{random_test(random)} AND ({random_condition(random)})"
    predicate = parse_filter(text, SCHEMA)
    rows = random_rows(random, 100)
    matching = rows.filter(predicate.mask(rows))
    columns = random.sample(SCHEMA.arrow.names, 8)
    if restricted := predicate.restricted_to(columns):
        assert restricted.mask(matching.select(columns)).true_count == len(matching), (text, columns)
    for name in FLAT:
        candidates = predicate.candidates(name)
        assert candidates is None or candidates >= set(to_stored(matching[name])), (text, name)


@pytest.mark.parametrize(
    ("text", "low", "high", "nulls", "expected"),
    [
        ("i > 9", 1, 9, 0, False),
        ("i > 8.5", 1, 9, 0, True),
        ("NOT i >= 1", 1, 9, 3, False),
        ("i IN (0, 10)", 1, 9, 0, False),
        ("i NOT IN (1, 9)", 1, 9, 0, True),
        ("i <> 1", 1, 1, 3, False),
        ("i IS DISTINCT FROM 1", 1, 1, 3, True),
        ("i IS NULL", 1, 9, 0, False),
        ("i IS NULL", 1, 9, None, True),
        ("i = 1", None, None, 10, False),
        ("i % 2 = 0", 3, 3, None, False),
        ("d > 1e300", 0.0, None, 0, True),
        ("d = 'NaN'", 0.0, math.inf, 0, False),
        ("d <> 1", 1.0, None, 0, True),
        ("d = 0", -0.0, -0.0, 0, True),
        ("s LIKE 'b%c'", "c", "d", 0, False),
        ("s LIKE 'abc%'", "ab", "ac", 0, True),
        ("s NOT LIKE 'a%'", "aa", "az", 0, False),
    ],
)
def test_statistics_decide(text, low, high, nulls, expected):
    predicate = parse_filter(text, SCHEMA)
    assert predicate.may_match(dict.fromkeys(predicate.columns, Bounds(low, high, nulls, 10))) is expected
    assert predicate.may_match({})


@pytest.mark.parametrize(
    ("text", "column", "expected"),
    [
        ("i = 1 AND s > ''", "i", {1}),
        ("i IN (1, 2, 2.5, NULL) AND i IN (2, 3)", "i", {2}),
        ("NOT (i <> 1 AND i IS NOT NULL)", "i", {1, None}),
        ("i = 1.5", "i", set()),
        ("day = '1970-01-03'", "day", {2}),
        ("flag", "flag", {True}),
        ("i = 1 OR s = 'a'", "i", None),
        ("i <> 1", "i", None),
        ("d = 0", "d", None),
    ],
)
def test_candidates_are_stored_values(text, column, expected):
    assert parse_filter(text, SCHEMA).candidates(column) == expected


def test_a_restriction_keeps_all_that_it_can():
    predicate = parse_filter("NOT (i <> 1 OR s = 'a') OR (i = 2 AND d > 0)", SCHEMA)
    assert predicate.restricted_to(["i"]).candidates("i") == {1, 2}
    assert predicate.restricted_to(["s"]) is None
