"""The schema that a reload brings: which columns keep their ids, and which options stay."""

from dataclasses import replace

import pytest

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.format.options import IDENTITY
from rtd.format.reloading import reloaded
from tests.support.reloading import fields
from tests.support.tables import definition

COLUMNS = {"k": "INT", "a": "INT", "b": "INT"}


def table(columns=COLUMNS, key=("k",), partition_by=(), options=None):
    return TableDefinition.from_json(definition(columns, key, partition_by, options)).to_schema("id", 0)


def options_after(schema, columns, key):
    return dict(reloaded(schema, fields(columns), key, 1).raw_options)


def test_the_same_columns_and_key_make_no_new_schema():
    columns = COLUMNS | {"r": "ARRAY<ROW<x INT, y ROW<z INT>>>"}
    schema = table(columns)
    assert reloaded(schema, fields(columns), ["k"], 1) is schema


@pytest.mark.parametrize(
    ("name", "old", "new", "keeps_id"),
    [
        ("a", "INT", "BIGINT", True),
        ("a", "INT", "INT NOT NULL", True),
        ("a", "BIGINT", "INT", False),
        ("a", "INT", "STRING", False),
        ("a", "ROW<x INT>", "ROW<x INT, y INT>", False),
        ("k", "INT", "BIGINT", False),
        ("k", "VARCHAR(3)", "STRING", True),
    ],
)
def test_a_column_keeps_its_id_only_if_its_old_values_fit(name, old, new, keeps_id):
    before = table(COLUMNS | {name: old})
    after = reloaded(before, fields(COLUMNS | {name: new}), ["k"], 1)
    assert (after.field(name).id == before.field(name).id) == keeps_id
    assert keeps_id or before.highest_field_id < after.field(name).id <= after.highest_field_id


def test_columns_move_with_their_ids_and_descriptions_and_the_key_becomes_not_null():
    before = table()
    before = replace(before, fields=tuple(replace(it, description=it.name) for it in before.fields), comment="orders")
    after = reloaded(before, fields({"b": "INT", "c": "INT", "k": "INT"}), ["b"], 1)
    columns = [(it.id, it.name, str(it.type), it.description) for it in after.fields]
    assert columns == [(2, "b", "INT NOT NULL", "b"), (4, "c", "INT", None), (0, "k", "INT", "k")]
    assert (after.id, after.comment, after.highest_field_id) == (1, "orders", 4)


@pytest.mark.parametrize(
    "options",
    [
        {"bucket": "9", "changelog-producer": "input"},
        {"sequence.field": "a", "sequence.field.sort-order": "descending"},
        {"merge-engine": "aggregation", "fields.a.aggregate-function": "sum"},
        {"merge-engine": "partial-update", "fields.a.sequence-group": "b"},
        {"record-level.expire-time": "1 d", "record-level.time-field": "a"},
    ],
)
def test_a_table_that_loses_or_gains_its_key_gets_the_options_of_a_new_one_but_keeps_its_vectors(options):
    kept = {"snapshot.time-retained": "1 d"}
    before = table(options=options | kept)
    keyless = reloaded(before, fields(COLUMNS), [], 1)
    vectors = {"deletion-vectors.enabled": "true"} if before.options.deletion_vectors else {}
    assert keyless.raw_options == table(key=(), options=kept | vectors).raw_options
    assert options_after(keyless, COLUMNS, ["a"]) == table(key=["a"], options=kept).raw_options


@pytest.mark.parametrize(
    ("key", "before", "after"),
    [
        (["k"], {"fields.a.stats-mode": "none", "fields.b.stats-mode": "full"}, {"fields.b.stats-mode": "full"}),
        (["k"], {"sequence.field": "a,b"}, {}),
        (["k"], {"file-index.bloom-filter.columns": "a,b"}, {"file-index.bloom-filter.columns": "b"}),
        (["k"], {"schema.watermark.0.rowtime": "a", "schema.watermark.0.strategy.expr": "a"}, {}),
        (["k"], {"record-level.expire-time": "1 d", "record-level.time-field": "a"}, {}),
        (["k"], {"fields.b.sequence-group": "a"}, {}),
        (["k"], {"fields.a.sequence-group": "b"}, {}),
        ([], {"bucket": "3", "bucket-key": "a"}, {"bucket": "-1"}),
        ([], {"bucket": "3", "bucket-key": "b"}, {"bucket": "3", "bucket-key": "b"}),
    ],
)
def test_options_forget_a_column_that_is_gone(key, before, after):
    base = {IDENTITY: "id", "bucket": "2"} if key else {IDENTITY: "id"}
    schema = replace(table(key=key), raw_options=base | before)
    assert options_after(schema, {"k": "INT", "b": "INT"}, key) == base | after


def test_a_bucket_key_goes_once_it_is_no_part_of_the_key():
    schema = table(key=["k", "a"], options={"bucket": "7", "bucket-key": "a"})
    options = options_after(schema, COLUMNS, ["k"])
    assert (options["bucket"], options.get("bucket-key")) == ("7", None)


@pytest.mark.parametrize(
    ("columns", "key", "message"),
    [
        ({"k": "INT"}, ["k"], "partitioned by 'a', which is no longer a column"),
        (COLUMNS | {"a": "BIGINT"}, ["k", "a"], "partitioned by 'a', which cannot go from INT NOT NULL to BIGINT"),
        (COLUMNS, ["k"], "partitioned by 'a', which its new key lacks"),
        (COLUMNS, ["a"], "no column besides"),
        (COLUMNS, ["a", "z"], "'z', which is not a column"),
        (COLUMNS | {"k": "DOUBLE"}, ["a", "k"], "key column 'k' is DOUBLE"),
    ],
)
def test_what_does_not_suit_the_table_is_refused(columns, key, message):
    with pytest.raises(InvalidInputError, match=message):
        reloaded(table(key=["k", "a"], partition_by=["a"]), fields(columns), key, 1)
