"""Table options: what each one that rtd honours means, and its default in Paimon."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from rtd.errors import InvalidInputError
from rtd.format.option_values import boolean, integer, one_of, read_option
from rtd.format.retention import RETENTION_OPTIONS
from rtd.format.tagging import TAGGING_OPTIONS
from rtd.units import MIB, parse_duration, parse_option_duration, parse_size

T = TypeVar("T")

IDENTITY = "rtd.table-id"
CREATING_MIRROR = "rtd.created-by-mirror"
ICEBERG = "rtd.iceberg"
IGNORE_DELETE_OPTIONS = (
    "ignore-delete",
    "first-row.ignore-delete",
    "deduplicate.ignore-delete",
    "partial-update.ignore-delete",
)
"""The option and its older names. As in Java, the first of them that is set decides."""
_ZSTD_LEVEL_MIN = -(2**17)
ICEBERG_VERSIONS = {"v3": 3, "v2": 2, "off": None}


class TableOptions:
    """The options of one schema, parsed. They never change once this is made.

    A value that rtd cannot take raises here if reads depend on it. If only writers do, the option keeps its default and
    `faults` says what is wrong, which makes the table read-only.

    `known` lists the keys that rtd looked for, and `unread` holds those of the table's keys that it did not.
    """

    def __init__(self, raw: Mapping[str, str]) -> None:
        self._raw = raw
        # These are parsed where they are used, since a wrong one must not keep a table from being read or written.
        self.known = [*RETENTION_OPTIONS, *TAGGING_OPTIONS]
        self.unread = set(raw).difference(self.known)
        self.faults: list[str] = []
        get = self._get
        for_writers = self._get_for_writers

        self.identity = get(IDENTITY, str, None)
        self.creating_mirror = get(CREATING_MIRROR, str, None)
        self.buckets = get("bucket", integer(-2), -1)
        self.bucket_key: tuple[str, ...] = get("bucket-key", lambda text: _names(text) if text.strip() else (), ())
        self.bucket_function = get("bucket-function.type", str.lower, "default")
        self.default_partition = get("partition.default-name", str, "__DEFAULT_PARTITION__")
        self.legacy_partition_names = get("partition.legacy-name", boolean, True)

        self.file_format = get("file.format", str.lower, "parquet")
        self.manifest_format = get("manifest.format", str.lower, "avro")
        self.compression = get("file.compression", str.lower, "zstd")
        self.zstd_level = for_writers("file.compression.zstd-level", integer(_ZSTD_LEVEL_MIN, 22), 1)
        self.target_file_bytes = for_writers("target-file-size", parse_size, 128 * MIB)
        self.stats_mode = for_writers("metadata.stats-mode", _stats_mode, "truncate(16)")
        self.field_stats_modes = self._per_field("stats-mode", _stats_mode, is_for_writers=True)
        self.changelog_producer = get("changelog-producer", str.lower, "none")

        engines = one_of("deduplicate", "partial-update", "aggregation", "first-row")
        self.merge_engine = get("merge-engine", engines, "deduplicate")
        ignoring = [get(key, boolean, None) for key in IGNORE_DELETE_OPTIONS]
        self.ignore_delete = next((value for value in ignoring if value is not None), False)
        self.remove_on_delete = get(f"{self.merge_engine}.remove-record-on-delete", boolean, False)
        self.sequence_fields: tuple[str, ...] = get("sequence.field", _trimmed_names, ())
        order = get("sequence.field.sort-order", one_of("ascending", "descending"), "ascending")
        self.sequence_descending = order == "descending"
        self.sequence_groups = {
            _names(by): members for by, members in self._per_field("sequence-group", _names).items()
        }
        self.default_function = get("fields.default-aggregate-function", str.lower, None)
        self.functions = self._per_field("aggregate-function", str.lower)
        self.ignore_retract = self._per_field("ignore-retract", boolean)
        self.delimiters = self._per_field("list-agg-delimiter", str)
        self.delete_retention_s = for_writers("rtd.delete-retention", parse_duration, 86400.0)

        self.deletion_vectors = get("deletion-vectors.enabled", boolean, False)
        self.bitmap64 = for_writers("deletion-vectors.bitmap64", boolean, False)
        self.merge_on_read = get("deletion-vectors.merge-on-read", boolean, False)
        self.index_in_bucket = get("index-file-in-data-file-dir", boolean, False)

        self.compaction_trigger = for_writers("num-sorted-run.compaction-trigger", integer(1), 5)
        self.top_level = for_writers("num-levels", integer(2), self.compaction_trigger + 1) - 1
        self.amplification_percent = for_writers("compaction.max-size-amplification-percent", integer(0), 200)
        self.size_ratio_percent = for_writers("compaction.size-ratio", integer(0), 1)
        # Java takes lower counts too, but it takes two files to make a merge.
        self.small_files_min = max(2, for_writers("compaction.min.file-num", integer(0), 5))
        self.manifests_max = max(2, for_writers("manifest.merge-min-count", integer(0), 30))
        self.snapshots_min = for_writers("snapshot.num-retained.min", integer(1), 10)
        self.snapshots_max = for_writers("snapshot.num-retained.max", integer(1), 2**31 - 1)
        self.snapshot_retention_s = for_writers("snapshot.time-retained", parse_option_duration, 3600.0)

        self.iceberg = ICEBERG_VERSIONS[for_writers(ICEBERG, one_of(*ICEBERG_VERSIONS), "off")]
        """The version of Iceberg's format in which the table is published, if it is."""
        self.iceberg_snapshots_max = for_writers("rtd.iceberg.snapshots-max", integer(1), 100)

        for_writers("realtime.enabled", boolean, True)  # Paimon C++ needs this option, and rtd only checks its value.
        self.spill = for_writers("realtime.spill-enabled", boolean, False)
        self.store_stats = for_writers("realtime.store.stats-mode", one_of("none", "full"), "none") == "full"
        self.view_ttl_s = for_writers("realtime.read-view-ttl", parse_option_duration, 300.0)

    @property
    def hides_level_0(self) -> bool:
        """Whether other engines may skip level 0, and count on one row per key above it."""
        return self.deletion_vectors or self.merge_engine == "first-row"

    @property
    def folds(self) -> bool:
        """Whether a key's row is built from all of its versions, and is not just one of them."""
        return self.merge_engine in ("partial-update", "aggregation")

    @property
    def keeps_tombstones(self) -> bool:
        """Whether a delete must go on outranking late rows. That takes a level between 0 and the top one."""
        return bool(self.sequence_fields or self.sequence_groups) and self.top_level > 1

    @property
    def repeats_older_levels(self) -> bool:
        """Whether a row above level 0 has its key's older rows folded in, while nothing marks those as dead.

        Java's lookup compaction leaves rows so. rtd never does, and so only reads such a table.
        """
        looks_up = self.changelog_producer == "lookup" or self._raw.get("force-lookup", "").lower() == "true"
        return looks_up and self.folds and not self.deletion_vectors

    def _get(self, key: str, parse: Callable[[str], T], default: T) -> T:
        self.known.append(key)
        self.unread.discard(key)
        return read_option(self._raw, key, parse, default)

    def _get_for_writers(self, key: str, parse: Callable[[str], T], default: T) -> T:
        try:
            return self._get(key, parse, default)
        except InvalidInputError as error:
            self.faults.append(str(error))
            return default

    def _per_field(self, suffix: str, parse: Callable[[str], T], *, is_for_writers: bool = False) -> dict[str, T]:
        """The values of the options `fields.<name>.<suffix>`, by name."""
        matches = (re.fullmatch(rf"fields\.(.+)\.{suffix}", key) for key in self._raw)
        get = self._get_for_writers if is_for_writers else self._get
        values = {match[1]: get(match[0], parse, None) for match in matches if match}
        return {name: value for name, value in values.items() if value is not None}


def _names(text: str) -> tuple[str, ...]:
    """A list as Java splits it: commas at the end count for nothing, and spaces belong to the names."""
    return tuple(text.rstrip(",").split(","))


def _trimmed_names(text: str) -> tuple[str, ...]:
    return tuple(name.strip() for name in _names(text))


def _stats_mode(text: str) -> str:
    if not re.fullmatch(r"none|counts|full|truncate\([1-9][0-9]*\)", text.lower()):
        raise ValueError(f"{text!r} is not one of none, counts, full, truncate(N)")
    return text.lower()
