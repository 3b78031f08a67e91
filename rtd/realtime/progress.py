"""Prepared files with their offsets, and the rules for publishing them."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from rtd.errors import ConflictError
from rtd.format.manifests import ManifestEntry
from rtd.format.offsets import DurableOffsets, PartitionBucket
from rtd.lake.version import Edit, Version


@dataclass(frozen=True)
class RealtimeCommitProgress:
    """One bucket's rows with offsets from `start` up to `end`, written as files but not yet committed."""

    bucket: PartitionBucket
    start: int
    end: int
    previous_end: int
    """Where the range before this one ended. Offsets may have gaps, so only this shows that none was skipped."""
    files: tuple[ManifestEntry, ...] = field(repr=False)
    changelog: tuple[ManifestEntry, ...] = field(repr=False)


def edit_for(version: Version, progress: Sequence[RealtimeCommitProgress], floor: int, keyed: bool) -> Edit | None:
    """What is still to be published, or `None` if the version covers it all."""
    edit = Edit("APPEND")
    durable = version.offsets
    ends: dict[PartitionBucket, int] = {}
    for part in sorted(progress, key=lambda part: part.start):
        reached = ends.get(part.bucket, durable.of(part.bucket))
        if part.end <= reached:
            continue
        what = f"offsets {part.start} to {part.end} of {part.bucket}"
        if part.start < reached:
            raise ConflictError(f"{what} partly overlap those that are committed, which end at {reached}")
        if part.previous_end > reached:
            raise ConflictError(f"{what} follow a prepared range that ends at {part.previous_end} and is not committed")
        if keyed and any(entry.file.min_sequence < version.bucket(entry.bucket).next_sequence for entry in part.files):
            raise ConflictError(f"{what} would lose to rows that another writer committed; recover and replay them")
        ends[part.bucket] = part.end
        edit.entries += part.files
        edit.changelog += part.changelog
    if not ends and floor <= durable.floor:
        return None
    floor = max(floor, durable.floor)
    # The floor speaks for idle buckets, so the file does not grow with the table.
    edit.offsets = DurableOffsets({bucket: end for bucket, end in durable.buckets.items() if end > floor} | ends, floor)
    return edit
