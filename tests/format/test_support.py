"""Every option of Java Paimon is honoured, harmless, a cause for a warning, read-only or refused."""

import re
from dataclasses import replace
from pathlib import Path

import pytest

from rtd.errors import InvalidInputError
from rtd.format.definition import TableDefinition
from rtd.format.foreign_options import Effect, effect_of
from rtd.format.options import TableOptions
from rtd.format.support import read_obstacle, warnings, write_obstacle
from rtd.units import parse_duration
from tests.support.engines import aggregating
from tests.support.tables import definition

JAVA_OPTIONS = [
    line for line in Path(__file__).with_name("java_options.txt").read_text().splitlines() if line[0] != "#"
]
# The first release wrote a table if all the options that it did not honour matched this.
RELEASED_AS_HARMLESS = re.compile(
    r"path|owner|comment|provider|connector|write-only|write-max-writers-to-spill|page-size|async-file-write"
    r"|(sink|scan|source|read|streaming-read|continuous|consumer|lookup|local-sort|local-merge|sort|spill|cache"
    r"|write-buffer|write-manifest|compaction|commit|full-compaction|num-sorted-run|file-index|parquet|orc|manifest"
    r"|snapshot\.expire|metadata\.stats|tag|dynamic-bucket|dynamic-partition)[.-].*"
    r"|write\.batch-size|file\.block-size|file\.compression\.per\.level|data-file\.(thin-mode|prefix)"
    r"|deletion-vector\.index-file\.target-size"
)
# With each of these, Java reads another snapshot, another branch, or only some of the files.
SELECTING_OTHER_ROWS = """scan.bucket scan.creation-time-millis scan.fallback-branch scan.file-creation-time-millis
scan.mode scan.primary-branch scan.snapshot-id scan.tag-name scan.timestamp scan.timestamp-millis scan.version
scan.watermark"""
COLUMNS = {"k": "INT", "v": "INT", "w": "DOUBLE", "d": "DECIMAL(9, 2)"}


def created(options):
    return TableDefinition.from_json(definition(COLUMNS, ["k"], options=options)).to_schema("", 0)


def foreign(options):
    return replace(created({}), raw_options={"bucket": "1"} | options)


def is_honoured(key):
    try:
        return key not in TableOptions({key: "true"}).unread
    except InvalidInputError:
        return True


def test_every_option_of_java_is_known_by_name():
    unknown = (Effect.UNKNOWN, Effect.UNKNOWN_TUNING)
    assert len(JAVA_OPTIONS) > 400
    assert [key for key in JAVA_OPTIONS if not is_honoured(key) and effect_of(key, "true") in unknown] == []


def test_what_the_first_release_wrote_stays_writable_unless_its_rows_were_wrong():
    others = ["owner", "comment", "provider", "connector", "sink.of-tomorrow", "write-manifest-cache", "orc.compress"]
    written = [key for key in (*JAVA_OPTIONS, *others) if RELEASED_AS_HARMLESS.fullmatch(key) and not is_honoured(key)]
    assert [key for key in written if write_obstacle(foreign({key: "true"}))] == SELECTING_OTHER_ROWS.split()


@pytest.mark.parametrize(
    "option",
    [
        "sequence.snapshot-ordering=TRUE",
        "scan.primary-branch=main",
        "scan.mode=compacted-full",
        "incremental-between=1,2",
        "primary-key.nullable=true",
        "fields.a.b.map.storage-layout=shared-shredding",
        "fields.v.default-value=false",
        "sequence.field=missing",
    ],
)
def test_an_option_that_changes_reads_is_refused_by_name(option):
    key, value = option.split("=")
    assert key in read_obstacle(foreign({key: value}))


@pytest.mark.parametrize(
    "option",
    [
        "rowkind.field=v",
        "ignore-update-before=true",
        "changelog.time-retained=7 d",
        "metadata.iceberg.storage=table-location",
        "num-levels=1",
        "file.compression.zstd-level=23",
        "fields.v.stats-mode=some",
        "snapshot.time-retained=for ever",
        "option.of-tomorrow=1",
    ],
)
def test_an_option_for_writers_at_worst_makes_a_table_read_only(option):
    key, value = option.split("=")
    assert read_obstacle(foreign({key: value})) is None
    assert key in write_obstacle(foreign({key: value}))
    with pytest.raises(InvalidInputError, match=key):
        created({key: value})


@pytest.mark.parametrize(
    "option",
    [
        "sequence.snapshot-ordering=False",
        "scan.mode=latest",
        "branch=main",
        "row-tracking.enabled=false",
        "fields.v.map.storage-layout=default",
        "aggregation.remove-record-on-delete=true",
        "schema.watermark.0.rowtime=v",
        "file-index.bloom-filter.columns=v",
    ],
)
def test_an_option_that_does_nothing_is_harmless(option):
    schema = foreign(dict([option.split("=")]))
    assert (write_obstacle(schema), warnings(schema)) == (None, [])


@pytest.mark.parametrize(
    ("options", "attribute", "value"),
    [
        ({"snapshot.time-retained": " 1500 "}, "snapshot_retention_s", 1.5),
        ({"snapshot.time-retained": "2000000 \N{MICRO SIGN}s"}, "snapshot_retention_s", 2),
        ({"snapshot.time-retained": "3000000000 Nanos"}, "snapshot_retention_s", 3),
        ({"target-file-size": "2 Mebibytes"}, "target_file_bytes", 2 << 20),
        ({"target-file-size": str(2**63 - 1)}, "target_file_bytes", 2**63),
        ({"sequence.field": " v , w,"}, "sequence_fields", ("v", "w")),
        ({"bucket-key": " "}, "bucket_key", ()),
        ({"bucket": "+2"}, "buckets", 2),
        ({"file.compression.zstd-level": "-3"}, "zstd_level", -3),
        ({"manifest.merge-min-count": "1"}, "manifests_max", 2),
        ({"ignore-delete": "false", "deduplicate.ignore-delete": "true"}, "ignore_delete", False),
        ({"partial-update.ignore-delete": "true"}, "ignore_delete", True),
    ],
)
def test_values_mean_what_they_do_in_java(options, attribute, value):
    assert write_obstacle(foreign(options)) is None
    assert getattr(foreign(options).options, attribute) == value


def test_a_duration_outside_a_table_still_needs_its_unit():
    with pytest.raises(InvalidInputError, match="not a duration"):
        parse_duration("5")


@pytest.mark.parametrize(
    ("options", "warning"),
    [
        ({"commit.callbacks": "a.Class"}, "does not act on the option commit.callbacks"),
        ({"tag.automatic-creation": "watermark"}, "options for tags.*tag.automatic-creation=watermark"),
        ({"tag.callbacks": "a.Class"}, "options for tags.*tag.callbacks"),
        ({"record-level.expire-time": "1 d"}, "options for retention.*record-level.time-field"),
        ({"scan.of-tomorrow": "1"}, "does not know the option scan.of-tomorrow"),
        ({"of-tomorrow": "1"}, "does not know the option of-tomorrow"),
        ({"target-file-size": "64MiB"}, "Java cannot parse target-file-size=64MiB"),
        ({"snapshot.time-retained": "1.5h"}, "Java cannot parse snapshot.time-retained=1.5h"),
        ({"changelog-producer": "input"}, "changelog-producer=none"),
        (aggregating(v="sum", w="sum"), "'v' uses sum.*overflow.*fail"),
        ({"merge-engine": "partial-update", "fields.v.sequence-group": "w"}, "sequence-group.*Java 0.9"),
        (aggregating(d="sum"), "'d' uses sum.*overflow.*null"),
        (
            aggregating(v="first_value") | {"aggregation.remove-record-on-delete": "true"},
            "'v' uses first_value with aggregation.remove-record-on-delete",
        ),
    ],
)
def test_a_difference_from_java_is_warned_of(options, warning):
    (only,) = warnings(foreign(options))
    assert re.search(warning, only)


def test_a_table_that_java_reads_alike_has_no_warning():
    assert warnings(created({})) == warnings(created(aggregating(v="first_value", w="sum", d="max"))) == []
