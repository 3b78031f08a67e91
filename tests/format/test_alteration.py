from dataclasses import replace

import pytest

from rtd.errors import InvalidInputError
from rtd.format.alteration import altered
from tests.format.test_definition import schema_of

SUMS = {"merge-engine": "aggregation", "fields.v.aggregate-function": "sum"}
GROUPS = {"merge-engine": "partial-update", "fields.v.sequence-group": "p"}
NO_VECTORS = {"deletion-vectors.enabled": "false"}
TRIGGER = "num-sorted-run.compaction-trigger"


def setting(option, value):
    return {"set": {"option": option, "value": value}}


def with_foreign(schema, options):
    return replace(schema, raw_options={**schema.raw_options, **options})


@pytest.mark.parametrize(
    ("table", "change", "message"),
    [
        ({}, setting("merge-engine", "partial-update"), "merge-engine cannot change: the stored rows"),
        ({}, setting("bucket", "-1"), "bucket cannot change"),
        ({}, setting("bucket", "0"), "give 1 to 16384"),
        ({"key": []}, setting("bucket", "2"), "bucket cannot change"),
        ({"key": ["k", "p"]}, setting("bucket-key", "k"), "bucket-key cannot change"),
        ({}, setting("bucket-function.type", "mod"), "bucket-function.type cannot change"),
        ({}, setting("rtd.table-id", "other"), "ties the table to its log"),
        ({}, {"reset": "rtd.table-id"}, "ties the table to its log"),
        ({}, setting("file.format", "orc"), "file.format cannot change"),
        ({}, setting("index-file-in-data-file-dir", "true"), "folders"),
        ({"key": [], "partition_by": ["p"]}, setting("partition.default-name", "none"), "folders"),
        ({"key": [], "partition_by": ["p"]}, setting("partition.legacy-name", "false"), "folders"),
        ({}, setting("deletion-vectors.enabled", "false"), "would come back"),
        ({"options": NO_VECTORS}, setting("deletion-vectors.enabled", "true"), "no vector marks"),
        ({"options": NO_VECTORS}, {"reset": "deletion-vectors.enabled"}, "no vector marks"),
        ({"key": [], "options": {"deletion-vectors.enabled": "true"}}, {"reset": "deletion-vectors.enabled"}, "back"),
        ({}, setting("deletion-vectors.bitmap64", "true"), "other width"),
        ({}, setting("num-levels", "20"), "can only grow"),
        ({}, setting("sequence.field", "v"), "sequence.field cannot change"),
        ({"options": {"sequence.field": "v"}}, setting("sequence.field.sort-order", "descending"), "sort-order cannot"),
        ({}, setting("deduplicate.ignore-delete", "true"), "rows would come back"),
        ({"options": {"ignore-delete": "true"}}, {"reset": "ignore-delete"}, "would take effect"),
        ({"options": SUMS}, setting("aggregation.remove-record-on-delete", "true"), "on-delete cannot change"),
        ({"options": SUMS}, setting("fields.v.aggregate-function", "max"), "column 'v' were merged"),
        ({"options": SUMS}, setting("fields.default-aggregate-function", "max"), "column 'p' were merged"),
        ({"options": SUMS}, setting("fields.v.ignore-retract", "true"), "ignore-retract cannot change"),
        ({"options": GROUPS}, setting("fields.v.sequence-group", "p,x"), "column 'x' were merged"),
        ({}, setting("snapshot.time-retaind", "1 h"), "did you mean snapshot.time-retained"),
        ({}, {"reset": "snapshot.time-retaind"}, "did you mean snapshot.time-retained"),
        ({}, setting("target-file-size", "large"), "option target-file-size"),
        ({}, setting("fields.nope.stats-mode", "full"), "not a column"),
        ({}, setting("bucket", None), "is not one of"),
    ],
)
def test_an_option_that_cannot_change_safely_is_refused_with_the_reason(table, change, message):
    with pytest.raises(InvalidInputError, match=message):
        altered(schema_of(**table), [change], 0)


@pytest.mark.parametrize(
    ("table", "option", "value"),
    [
        ({}, "bucket", "16"),
        ({}, "bucket-key", "k"),
        ({}, "merge-engine", "DEDUPLICATE"),
        ({}, "num-levels", "30"),
        ({}, "changelog-producer", "input"),
        ({}, "file.compression", "lz4"),
        ({"key": []}, "deletion-vectors.enabled", "true"),
        ({"key": []}, "ignore-delete", "true"),
        ({"options": SUMS}, "fields.p.aggregate-function", "last_non_null_value"),
    ],
)
def test_an_option_that_no_stored_file_relies_on_may_change(table, option, value):
    schema = schema_of(**table)
    assert altered(schema, [setting(option, value)], 0).raw_options == {**schema.raw_options, option: value}


def test_options_are_checked_together():
    changes = [setting("snapshot.num-retained.max", 3), setting("snapshot.num-retained.min", 2)]
    assert altered(schema_of(), changes, 0).options.snapshots_max == 3
    with pytest.raises(InvalidInputError, match="is above"):
        altered(schema_of(), changes[:1], 0)


def test_only_a_column_that_the_same_alter_adds_can_be_given_merge_rules():
    add = {"add": {"name": "n", "type": "INT"}}
    for options, rule in (
        (SUMS, setting("fields.n.aggregate-function", "max")),
        (GROUPS, setting("fields.v.sequence-group", "p,n")),
    ):
        schema = schema_of(options=options)
        assert rule["set"]["value"] in altered(schema, [add, rule], 0).raw_options.values()
        with pytest.raises(InvalidInputError, match="column 'n' were merged"):
            altered(altered(schema, [add], 0), [rule], 0)


def test_a_reset_gives_the_value_of_a_new_table():
    options = {"bucket": "9", TRIGGER: "3", "num-levels": "5", "file.compression": "lz4"}
    resets = [{"reset": key} for key in (*options, "file.format", "deletion-vectors.enabled", "fields.v.stats-mode")]
    assert altered(schema_of(options=options), resets, 0).raw_options == schema_of().raw_options


def test_a_lower_trigger_keeps_the_levels_that_files_may_be_on():
    options = altered(schema_of(options=NO_VECTORS), [setting(TRIGGER, "2")], 0).options
    assert (options.compaction_trigger, options.top_level) == (2, 5)


def test_the_options_of_another_engine_block_nothing_and_can_be_reset():
    schema = with_foreign(schema_of(), {"sink.parallelism": "2", "dynamic-bucket.initial-buckets": "1"})
    assert altered(schema, [setting("bucket", "2"), setting("sink.parallelism", "2")], 0).options.buckets == 2
    assert "sink.parallelism" not in altered(schema, [{"reset": "sink.parallelism"}], 0).raw_options
    with pytest.raises(InvalidInputError, match="does not honour the option sink"):
        altered(schema, [setting("sink.parallelism", "3")], 0)
    with pytest.raises(InvalidInputError, match="Paimon fixes it"):
        altered(schema, [{"reset": "dynamic-bucket.initial-buckets"}], 0)


@pytest.mark.parametrize(
    ("key", "options"),
    [
        (["k"], {"fields.v.aggregate-function": "max"}),
        (["k"], {"fields.v.sequence-group": "p"}),
        (["k"], {"sequence.field": "k,v"}),
        (["k"], {"sequence.field": "v", "num-levels": "2"}),
        (["k"], SUMS | {"fields.k.aggregate-function": "max"}),
        (["k"], SUMS | {"ignore-delete": "true", "aggregation.remove-record-on-delete": "true"}),
        ([], {"merge-engine": "partial-update"}),
        ([], {"bucket": "1"}),
    ],
)
def test_a_definition_that_only_java_would_create_can_be_altered(key, options):
    with pytest.raises(InvalidInputError):
        schema_of(key=key, options=options)
    schema = with_foreign(schema_of(key=key), options)
    assert "n" in altered(schema, [{"add": {"name": "n", "type": "INT"}}], 0).by_name
    with pytest.raises(InvalidInputError, match="'gone', which is not a column"):
        altered(schema, [setting("fields.gone.stats-mode", "full")], 0)


def test_an_append_table_without_a_bucket_key_gets_no_more_buckets():
    with pytest.raises(InvalidInputError, match="bucket-key together"):
        altered(with_foreign(schema_of(key=[]), {"bucket": "1"}), [setting("bucket", "2")], 0)


def test_another_engine_s_options_for_a_column_follow_it():
    schema = with_foreign(schema_of(), {"fields.v.map.storage-layout": "default"})
    renamed = altered(schema, [{"rename": {"from": "v", "to": "w"}}], 0)
    assert [key for key in renamed.raw_options if key.startswith("fields.")] == ["fields.w.map.storage-layout"]
    assert altered(schema, [{"drop": "v"}], 0).raw_options == schema_of().raw_options


@pytest.mark.parametrize("change", [{"drop": "v"}, {"rename": {"from": "v", "to": "w"}}])
@pytest.mark.parametrize(
    ("key", "value"), [("file-index.bloom-filter.columns", "k, v[a]"), ("schema.watermark.0.rowtime", "v")]
)
def test_a_column_that_another_engine_s_option_lists_stays_until_that_is_reset(key, value, change):
    schema = with_foreign(schema_of(), {key: value})
    with pytest.raises(InvalidInputError, match=f"named by {key}"):
        altered(schema, [change], 0)
    assert "v" not in altered(schema, [{"reset": key}, change], 0).by_name
