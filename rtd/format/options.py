"""Table options: what each one that rtd honours means, and its default in Paimon."""

import re
from collections.abc import Callable, Mapping
from typing import TypeVar

from rtd.errors import InvalidInputError
from rtd.format.retention import RETENTION_OPTIONS
from rtd.format.tagging import TAGGING_OPTIONS
from rtd.units import MIB, parse_duration, parse_size

T = TypeVar("T")

IDENTITY = "rtd.table-id"
_IGNORE_DELETE = (
    "ignore-delete",
    "deduplicate.ignore-delete",
    "partial-update.ignore-delete",
    "first-row.ignore-delete",
)


class TableOptions:
    """The options of one schema, parsed. They never change once this is made, and a wrong value raises here.

    `known` lists the keys that rtd looked for, and `unread` holds those of the table's keys that it did not.
    """

    def __init__(self, raw: Mapping[str, str]) -> None:
        self._raw = raw
        # These are parsed where they are used, since a wrong one must not keep a table from being read or written.
        self.known = [*RETENTION_OPTIONS, *TAGGING_OPTIONS]
        self.unread = set(raw).difference(self.known)
        get = self._get

        self.identity = get(IDENTITY, str, None)
        self.buckets = get("bucket", _integer(-2), -1)
        self.bucket_key: tuple[str, ...] = get("bucket-key", _names, ())
        self.bucket_function = get("bucket-function.type", str.lower, "default")
        self.default_partition = get("partition.default-name", str, "__DEFAULT_PARTITION__")
        self.legacy_partition_names = get("partition.legacy-name", _boolean, True)

        self.file_format = get("file.format", str.lower, "parquet")
        self.manifest_format = get("manifest.format", str.lower, "avro")
        self.compression = get("file.compression", str.lower, "zstd")
        self.zstd_level = get("file.compression.zstd-level", _integer(1, 22), 1)
        self.target_file_bytes = get("target-file-size", parse_size, 128 * MIB)
        self.stats_mode = get("metadata.stats-mode", _stats_mode, "truncate(16)")
        self.field_stats_modes = self._per_field("stats-mode", _stats_mode)
        self.changelog_producer = get("changelog-producer", str.lower, "none")

        engines = _choice("deduplicate", "partial-update", "aggregation", "first-row")
        self.merge_engine = get("merge-engine", engines, "deduplicate")
        self.ignore_delete = True in [get(key, _boolean, False) for key in _IGNORE_DELETE]  # Each key must be read.
        self.remove_on_delete = get(f"{self.merge_engine}.remove-record-on-delete", _boolean, False)
        self.sequence_fields: tuple[str, ...] = get("sequence.field", _names, ())
        order = get("sequence.field.sort-order", _choice("ascending", "descending"), "ascending")
        self.sequence_descending = order == "descending"
        self.sequence_groups = {
            _names(by): members for by, members in self._per_field("sequence-group", _names).items()
        }
        self.default_function = get("fields.default-aggregate-function", str.lower, None)
        self.functions = self._per_field("aggregate-function", str.lower)
        self.ignore_retract = self._per_field("ignore-retract", _boolean)
        self.delimiters = self._per_field("list-agg-delimiter", str)
        self.delete_retention_s = get("rtd.delete-retention", parse_duration, 86400.0)

        self.deletion_vectors = get("deletion-vectors.enabled", _boolean, False)
        self.bitmap64 = get("deletion-vectors.bitmap64", _boolean, False)
        self.merge_on_read = get("deletion-vectors.merge-on-read", _boolean, False)
        self.index_in_bucket = get("index-file-in-data-file-dir", _boolean, False)

        self.compaction_trigger = get("num-sorted-run.compaction-trigger", _integer(1), 5)
        self.top_level = get("num-levels", _integer(2), self.compaction_trigger + 1) - 1
        self.amplification_percent = get("compaction.max-size-amplification-percent", _integer(0), 200)
        self.size_ratio_percent = get("compaction.size-ratio", _integer(0), 1)
        self.small_files_min = get("compaction.min.file-num", _integer(2), 5)
        self.manifests_max = get("manifest.merge-min-count", _integer(2), 30)
        self.snapshots_min = get("snapshot.num-retained.min", _integer(1), 10)
        self.snapshots_max = get("snapshot.num-retained.max", _integer(1), 2**31 - 1)
        self.snapshot_retention_s = get("snapshot.time-retained", parse_duration, 3600.0)

        get("realtime.enabled", _boolean, True)  # Paimon C++ needs this option, and rtd only checks its value.
        self.spill = get("realtime.spill-enabled", _boolean, False)
        self.store_stats = get("realtime.store.stats-mode", _choice("none", "full"), "none") == "full"
        self.view_ttl_s = get("realtime.read-view-ttl", parse_duration, 300.0)

    @property
    def hides_level_0(self) -> bool:
        """Whether other engines may skip level 0, and count on one row per key above it."""
        return self.deletion_vectors or self.merge_engine == "first-row"

    def _get(self, key: str, parse: Callable[[str], T], default: T) -> T:
        self.known.append(key)
        if key not in self._raw:
            return default
        self.unread.discard(key)
        try:
            return parse(self._raw[key])
        except ValueError as error:
            raise InvalidInputError(f"option {key}: {error}") from None

    def _per_field(self, suffix: str, parse: Callable[[str], T]) -> dict[str, T]:
        """The values of the options `fields.<name>.<suffix>`, by name."""
        matches = (re.fullmatch(rf"fields\.(.+)\.{suffix}", key) for key in self._raw)
        values = {match[1]: self._get(match[0], parse, None) for match in matches if match}
        return {name: value for name, value in values.items() if value is not None}


def _choice(*allowed: str) -> Callable[[str], str]:
    def parse(text: str) -> str:
        if text.lower() not in allowed:
            raise ValueError(f"{text!r} is not one of {', '.join(allowed)}")
        return text.lower()

    return parse


def _boolean(text: str) -> bool:
    return _choice("true", "false")(text) == "true"


def _integer(least: int, greatest: int = 2**31 - 1) -> Callable[[str], int]:
    def parse(text: str) -> int:
        if not re.fullmatch(r"-?[0-9]+", text) or not least <= int(text) <= greatest:
            raise ValueError(f"{text!r} is not a whole number from {least} to {greatest}")
        return int(text)

    return parse


def _names(text: str) -> tuple[str, ...]:
    return tuple(text.split(","))


def _stats_mode(text: str) -> str:
    if not re.fullmatch(r"none|counts|full|truncate\([1-9][0-9]*\)", text.lower()):
        raise ValueError(f"{text!r} is not one of none, counts, full, truncate(N)")
    return text.lower()
