import math
import time
from dataclasses import replace
from datetime import UTC, datetime

import pyarrow as pa
import pytest

from rtd.errors import InvalidInputError
from rtd.filters import parse_filter
from rtd.format.ages import earliest_of, earliest_within, local_time_ms, older_than, partition_time_ms
from rtd.format.alteration import altered
from rtd.format.binary_row import encode_row
from rtd.format.date_patterns import DEFAULT_PATTERN, DatePattern
from rtd.format.retention import check_retention, partition_retention
from rtd.format.stats import measure
from rtd.format.types import from_stored
from tests.format.test_alteration import setting, with_foreign
from tests.format.test_definition import schema_of

WEEK = {"partition.expiration-time": "7 d"}
ROWS = {"record-level.expire-time": "1 d", "record-level.time-field": "v"}
FORMATTER = "partition.timestamp-formatter"
PATTERN = "partition.timestamp-pattern"


@pytest.fixture
def zone(monkeypatch):
    def move_to(name):
        monkeypatch.setenv("TZ", name)
        time.tzset()

    move_to("UTC")
    yield move_to
    monkeypatch.undo()
    time.tzset()


def partitioned(columns, options):
    return schema_of({"k": "INT", **columns}, (), list(columns), {**WEEK, **options})


def time_of(schema, *values):
    partition = encode_row(values, [column.type for column in schema.partition_fields])
    ms = partition_time_ms(schema, partition_retention(schema), partition)
    return ms if ms in (None, math.inf) else datetime.fromtimestamp(ms / 1000, UTC).strftime("%F %R")


@pytest.mark.parametrize(
    ("pattern", "text", "expected"),
    [
        (None, "2024-3-5", "2024-03-05"),
        (None, "2024-03-05 7:08:09.5", "2024-03-05 07:08:09.5"),
        (None, "2024-03-05 07:08", None),
        (None, "2024-03-05T07:08:09", None),
        (None, "20240305", None),
        (None, "31-12-24", None),
        (None, "2024-02-30", None),
        (None, "0000-00-00", None),
        ("yyyyMMdd", "20240305", "2024-03-05"),
        ("yyyyMMdd", "2024111", None),
        ("yyyyMMdd", "202403051", None),
        ("yyyyMMddHH", "2024030507", "2024-03-05 07:00"),
        ("yyyyMMddHH", "2024030524", "2024-03-06"),
        ("yyyyMMddHH", "2024030525", None),
        ("yyMMdd", "990305", "2099-03-05"),
        ("d.M.yyyy", "5.3.2024", "2024-03-05"),
        ("d.M.yyyy", "5x3x2024", None),
        ("dd MMM uuuu", "05 Mar 2024", "2024-03-05"),
        ("yyyyDDD", "2024366", "2024-12-31"),
        ("yyyyDDD", "2023366", None),
        ("yyyy-MM-dd['T'HH:mm]", "2024-03-05T07:08", "2024-03-05 07:08"),
        ("yyyy-MM-dd['T'HH:mm]", "2024-03-05", "2024-03-05"),
        ("yyyy-MM[-dd]", "2024-03", None),
        ("'day''s' yyyyMMdd''", "day's 20240305'", "2024-03-05"),
    ],
)
def test_a_date_pattern_reads_only_text_that_fits_it_exactly(pattern, text, expected):
    formatter = DatePattern.of(pattern) if pattern else DEFAULT_PATTERN
    assert formatter.parse(text) == (expected and datetime.fromisoformat(expected))


@pytest.mark.parametrize(
    ("columns", "options", "values", "expected"),
    [
        ({"p": "STRING", "q": "STRING"}, {}, ["2024-03-05", None], "2024-03-05 00:00"),
        ({"p": "STRING"}, {}, ["latest"], None),
        ({"p": "STRING"}, {}, [None], math.inf),
        ({"p": "INT"}, {FORMATTER: "yyyyMMdd"}, [20240305], "2024-03-05 00:00"),
        ({"p": "DATE"}, {}, [19787], "2024-03-05 00:00"),
        ({"p": "DATE"}, {}, [-2_000_000], None),
        ({"p": "TIMESTAMP(3)"}, {}, [19787 * 86_400_000 + 60_000], "2024-03-05 00:01"),
        ({"d": "DATE", "dh": "INT"}, {PATTERN: "$d $dh:00:00"}, [19787, 7], "2024-03-05 07:00"),
        ({"month": "STRING"}, {PATTERN: "$month-01"}, ["2024-03"], "2024-03-01 00:00"),
    ],
)
def test_a_partition_has_the_time_that_its_values_spell(zone, columns, options, values, expected):
    assert time_of(partitioned(columns, options), *values) == expected


def test_text_is_read_in_the_time_zone_of_the_machine(zone):
    zone("WEST+8")
    assert time_of(partitioned({"p": "STRING"}, {}), "2024-03-05") == "2024-03-05 08:00"


def test_the_date_partitions_of_another_engine_stay_as_java_leaves_them():
    with pytest.raises(InvalidInputError, match="no time from the DATE column"):
        check_retention(replace(partitioned({"p": "DATE"}, {}), raw_options=WEEK))


@pytest.mark.parametrize(
    ("kind", "old", "young"),
    [
        ("INT", [-5, 1_699_999_999], [1_700_000_000]),
        ("BIGINT", [1_699_999_999, 10**12, 1_699_999_999_999], [1_700_000_000, 10**12 - 1, 1_700_000_000_000]),
        ("TIMESTAMP(3)", [1_699_999_999_999], [1_700_000_000_000]),
        ("TIMESTAMP(6) WITH LOCAL TIME ZONE", [1_699_999_999_999_999], [1_700_000_000_000_000]),
    ],
)
def test_a_row_is_old_by_the_unit_that_java_gives_its_type(kind, old, young):
    schema = schema_of({"k": "INT", 'a "b"': kind})
    column = schema.fields[1]
    values = from_stored([*old, *young, None], column.type)
    mask = parse_filter(older_than(column, 1_700_000_000), schema).mask(pa.record_batch({column.name: values}))
    assert [bool(hit) for hit in mask.to_pylist()] == [True] * len(old) + [False] * (len(young) + 1)
    assert earliest_of(values[len(old) :], column) == 1_700_000_000
    assert earliest_within(measure(values, column.type), column) <= earliest_of(values, column) < 1_700_000_000
    parse_filter(older_than(column, -(10**18)), schema)


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        ({"partition_by": []}, WEEK, "needs a table with partitions"),
        ({}, {"partition.expiration-time": "604800"}, "with its unit"),
        ({}, {"partition.expiration-time": "0 d"}, "at least one second"),
        ({}, {"partition.expiration-strategy": "age"}, "not one of values-time"),
        ({}, {"partition.expiration-max-num": "0"}, "whole number"),
        ({}, {"partition.expiration-check-interval": "often"}, "check-interval"),
        ({}, {FORMATTER: "yyyy-mm-dd"}, "needs a year, a month"),
        ({}, {FORMATTER: "YYYY-MM-dd"}, "cannot read 'YYYY'"),
        ({}, {FORMATTER: "yyyyMMd"}, "without padding"),
        ({}, {FORMATTER: "yyyy-MM-DDD"}, "day of the year"),
        ({}, {FORMATTER: "yyyy-MM-dd hh"}, "cannot read 'hh'"),
        ({}, {FORMATTER: "yyyy-MM-dd HH:MM"}, "repeats a field"),
        ({}, {FORMATTER: "yyyy-MM-dd'T"}, "cannot read"),
        ({}, {PATTERN: "2020-01-01"}, "must name partition columns"),
        ({}, {PATTERN: "$p $v"}, "must name partition columns"),
        ({"partition_by": ["v"]}, WEEK, "does not spell a date"),
        ({}, ROWS, "needs a primary key"),
        ({}, {"record-level.expire-time": "1 d"}, "needs record-level.time-field"),
        ({}, {"record-level.time-field": "nope"}, "no column 'nope'"),
        ({}, {"record-level.time-field": "x"}, "must be an INT"),
    ],
)
def test_bad_retention_is_refused(table, options, message):
    with pytest.raises(InvalidInputError, match=message):
        schema_of(**{"key": [], "partition_by": ["p"], **table}, options=options)


def test_the_time_field_follows_a_rename_and_cannot_be_dropped():
    schema = schema_of(options=ROWS)
    renamed = altered(schema, [{"rename": {"from": "v", "to": "w"}}, {"add": {"name": "v", "type": "INT"}}], 0)
    assert renamed.raw_options["record-level.time-field"] == "w"
    with pytest.raises(InvalidInputError, match="cannot be dropped"):
        altered(schema, [{"drop": "v"}, {"add": {"name": "v", "type": "INT"}}], 0)
    with pytest.raises(InvalidInputError, match="must be an INT"):
        altered(schema, [{"retype": {"name": "v", "type": "DOUBLE"}}], 0)


def test_bad_retention_of_another_engine_blocks_no_alter_but_cannot_be_made_worse():
    schema = with_foreign(schema_of(), WEEK)
    assert altered(schema, [{"drop": "x"}], 0).raw_options == schema.raw_options
    with pytest.raises(InvalidInputError, match="needs a table with partitions"):
        altered(schema, [setting("partition.expiration-time", "1 d")], 0)


def test_a_time_that_the_clocks_repeat_or_skip_gets_its_later_reading(zone):
    zone("Europe/Paris")
    for local, later in (("2026-10-25T02:30", "2026-10-25T01:30Z"), ("2026-03-29T02:30", "2026-03-29T01:30Z")):
        assert local_time_ms(datetime.fromisoformat(local)) == 1000 * datetime.fromisoformat(later).timestamp()


def test_a_bare_number_counts_milliseconds():
    schema = partitioned({"p": "STRING"}, {"partition.expiration-time": "604800000"})
    assert partition_retention(schema).lifetime_s == 7 * 86400
