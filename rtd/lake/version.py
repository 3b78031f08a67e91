"""A table's files at one snapshot, as a frozen value, and the edits that lead from one to the next."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from rtd.errors import ConflictError
from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import DELETION_VECTORS, IndexFile, encode_index_line
from rtd.format.manifests import DataFile, Manifest, ManifestEntry
from rtd.format.schema import TableSchema
from rtd.format.snapshot import DurableOffsets, Snapshot

FLOOR_PROPERTY = "rtd.offset"
"""Every row below this table-wide offset is committed."""
TENURE_PROPERTY = "rtd.tenure"
"""This names the run of the daemon that owns the table."""
OWNER_NAME_PROPERTY = "rtd.owner-name"
OUTSIDE_PROPERTY = "rtd.outside-snapshot"
"""The latest snapshot in which another engine appended or overwrote rows. It is absent if none is known."""
SCHEMA_PROPERTY = "rtd.next-schema"
"""The text of a schema that took effect with this snapshot. Its own file is written only afterwards."""

OWN_SCHEMA_PROPERTY = "rtd.schema"
"""As `SCHEMA_PROPERTY`, in a snapshot whose files were written under the new schema, and which therefore names it."""

COMMIT_USER_PREFIX = "rtd-"

Run = tuple[DataFile, ...]
"""Files whose key ranges do not overlap."""


@dataclass(frozen=True)
class Bucket:
    """The live files of one bucket. Versions share it until an edit touches the bucket."""

    files: tuple[DataFile, ...] = ()
    indexes: tuple[IndexFile, ...] = ()
    total_buckets: int | None = None
    """How many buckets the table had when the latest of these files was added."""

    @cached_property
    def next_sequence(self) -> int:
        return max((file.max_sequence for file in self.files), default=-1) + 1

    @cached_property
    def runs(self) -> tuple[Run, ...]:
        """Newest first: each level-0 file, then each higher level."""
        level_0 = sorted((file for file in self.files if file.level == 0), key=lambda file: -file.max_sequence)
        levels = sorted({file.level for file in self.files} - {0})
        return (
            *((file,) for file in level_0),
            *(tuple(file for file in self.files if file.level == level) for level in levels),
        )

    @cached_property
    def level_0_runs(self) -> int:
        return sum(file.level == 0 for file in self.files)

    @cached_property
    def dead_rows(self) -> Mapping[str, int]:
        """How many rows each deletion vector removes, where the writer recorded that."""
        return {name: place.dead_rows or 0 for index in self.indexes for name, place in (index.ranges or {}).items()}

    @cached_property
    def index_lines(self) -> list[bytes]:
        """The bucket's lines of the index manifest. Every commit repeats them, so they are encoded only once."""
        return [encode_index_line(index) for index in self.indexes]

    @property
    def other_indexes(self) -> tuple[IndexFile, ...]:
        """The index files that hold no deletion vectors. Other engines write them, and rtd only carries them on."""
        return tuple(index for index in self.indexes if index.type != DELETION_VECTORS)

    def has(self, name: str) -> bool:
        """Whether a data file or an index file of this name is live."""
        return any(file.name == name for file in self.files) or any(index.name == name for index in self.indexes)


NO_FILES = Bucket()


@dataclass
class Edit:
    """What one commit changes. Flushes, compactions, truncates and claims all describe their result as one."""

    kind: Literal["APPEND", "COMPACT", "OVERWRITE"]
    entries: list[ManifestEntry] = field(default_factory=list)
    changelog: list[ManifestEntry] = field(default_factory=list)
    indexes: dict[BucketId, tuple[IndexFile, ...]] = field(default_factory=dict)
    """The whole new set of index files, for each bucket where that changes."""
    offsets: DurableOffsets | None = None
    properties: Mapping[str, str | None] = field(default_factory=dict)
    """Changes to the properties that rtd carries from snapshot to snapshot. `None` removes one."""
    rewrites_manifests: bool = False
    """Whether the earlier manifests are merged into one that names only live files."""
    schema: TableSchema | None = None
    """The next schema, if it must take effect together with these files."""

    @property
    def own_schema(self) -> TableSchema | None:
        """The next schema, if the new files were written under it. No engine can read them under the one before."""
        schema = self.schema
        return schema if schema and any(entry.file.schema_id == schema.id for entry in self.entries) else None

    @property
    def delta_rows(self) -> int:
        """The rows of the files that it adds, less those of the files that it deletes."""
        return sum(entry.file.rows if entry.adds else -entry.file.rows for entry in self.entries)


class _Summary(NamedTuple):
    """The figures of a version that would take a look at every bucket to work out."""

    bucket_counts: frozenset[int | None]
    next_sequence: int
    with_level_0: frozenset[BucketId]
    rows: int

    @classmethod
    def of(cls, buckets: Mapping[BucketId, Bucket]) -> "_Summary":
        return cls(
            frozenset(files.total_buckets for files in buckets.values()),
            max((files.next_sequence for files in buckets.values()), default=0),
            frozenset(bucket for bucket, files in buckets.items() if files.level_0_runs),
            sum(file.rows for files in buckets.values() for file in files.files),
        )


@dataclass(frozen=True)
class Version:
    """A table at one snapshot, or before its first. Readers keep the version that they began with."""

    snapshot: Snapshot | None = None
    manifests: tuple[Manifest, ...] = ()
    buckets: Mapping[BucketId, Bucket] = field(default_factory=dict)
    properties: Mapping[str, str] = field(default_factory=dict)
    """rtd's properties, from the latest snapshot that has any. Other engines do not carry them forward."""
    offsets: DurableOffsets = field(default_factory=DurableOffsets)

    @property
    def id(self) -> int:
        """The snapshot's id, or 0 before the first."""
        return self.snapshot.id if self.snapshot else 0

    def bucket(self, bucket: BucketId) -> Bucket:
        return self.buckets.get(bucket, NO_FILES)

    def hashes_keys(self, schema: TableSchema) -> bool:
        """Whether every key lies in the bucket that rtd would give it."""
        options = schema.options
        is_hashed = options.buckets > 0 and options.bucket_function == "default"
        return is_hashed and self._summary.bucket_counts <= {options.buckets, None}

    @property
    def bucket_counts(self) -> frozenset[int | None]:
        """The numbers of buckets that its partitions have."""
        return self._summary.bucket_counts

    @property
    def next_sequence(self) -> int:
        """A sequence number that is above those of every bucket."""
        return self._summary.next_sequence

    @property
    def with_level_0(self) -> frozenset[BucketId]:
        """The buckets that have files at level 0."""
        return self._summary.with_level_0

    @property
    def rows(self) -> int:
        """The rows of all files, dead or alive. Unlike a snapshot's total, this does not depend on who wrote it."""
        return self._summary.rows

    def inherit_summary(self, base: "Version", edit: Edit) -> None:
        """Work out the table-wide figures from those before an edit, so that untouched buckets cost nothing."""
        touched = {entry.bucket for entry in edit.entries}
        before = base._summary
        changed = _Summary.of({bucket: self.buckets[bucket] for bucket in touched if bucket in self.buckets})
        # If there are several bucket counts, only a look at all buckets can tell whether one has gone out of use.
        if len(before.bucket_counts | changed.bucket_counts) == 1 and self.buckets:
            # This fills in the cached property.
            self.__dict__["_summary"] = _Summary(
                before.bucket_counts | changed.bucket_counts,
                max(before.next_sequence, changed.next_sequence),
                before.with_level_0 - touched | changed.with_level_0,
                before.rows + edit.delta_rows,
            )

    @cached_property
    def _summary(self) -> _Summary:
        return _Summary.of(self.buckets)


def no_change(_: Version) -> Edit:
    """The edit of an empty snapshot. It is a compaction, which streaming readers skip."""
    return Edit("COMPACT")


def replacing(base: Version, buckets: Mapping[BucketId, Bucket]) -> Edit:
    """The OVERWRITE that gives these buckets these files, and leaves all other buckets as they are."""
    edit = Edit("OVERWRITE")
    for bucket, new in buckets.items():
        old = base.bucket(bucket)
        # Deletes come first. Java's expiry would take an add and then a delete of one name for a dead file.
        for adds, files, others in ((False, old, new), (True, new, old)):
            shared = {(file.level, file.name) for file in others.files}
            changed = [file for file in files.files if (file.level, file.name) not in shared]
            edit.entries += [ManifestEntry(adds, bucket, files.total_buckets or -1, file) for file in changed]
        if new.indexes != old.indexes:
            edit.indexes[bucket] = new.indexes
    return edit


def apply(
    buckets: Mapping[BucketId, Bucket],
    entries: Iterable[ManifestEntry],
    indexes: Mapping[BucketId, tuple[IndexFile, ...]],
) -> dict[BucketId, Bucket]:
    """The buckets after an edit. This is pure, so a wrong edit fails before anything is published."""
    changes: dict[BucketId, list[ManifestEntry]] = defaultdict(list, {bucket: [] for bucket in indexes})
    for entry in entries:
        changes[entry.bucket].append(entry)
    result = dict(buckets)
    for bucket, changed in changes.items():
        old = result.pop(bucket, NO_FILES)
        files = {(file.level, file.name): file for file in old.files}
        total = old.total_buckets
        for entry in changed:
            identity = entry.file.level, entry.file.name
            if entry.adds == (identity in files):
                raise ConflictError(f"data file {entry.file.name} is {'added twice' if entry.adds else 'gone already'}")
            if entry.adds:
                files[identity] = entry.file
                total = entry.total_buckets
            else:
                del files[identity]
        new = Bucket(tuple(files.values()), indexes.get(bucket, old.indexes), total)
        if new.files or new.indexes:
            result[bucket] = new
    return result
