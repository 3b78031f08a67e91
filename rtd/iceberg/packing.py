"""Which manifests a change rewrites, and how it shares out their entries. These are pure decisions on counts."""

from collections.abc import Iterable, Sequence, Set
from typing import NamedTuple

from rtd.iceberg.manifests import Entry, Manifest

_ENTRIES_MAX = 256
"""Removing one file rewrites its manifest, so manifests stay small."""
_ENTRIES_MIN = 32
"""A smaller manifest costs readers more than it costs to write again."""


class Pack(NamedTuple):
    """The entries of a new manifest."""

    live: Sequence[Entry]
    removed: Sequence[Entry]


def repack(
    manifests: Iterable[Manifest], added: Iterable[Entry], removed_urls: Set[str]
) -> tuple[list[Manifest], list[Pack]]:
    """The manifests of one kind that stay as they are, and the new ones.

    One that records removals does not stay, so that the bounds of a file outlast it by only one snapshot. A small one
    joins the new entries if it is no larger than they are, which keeps the number of small ones low.
    """
    kept: list[Manifest] = []
    live = list(added)
    removed: list[Entry] = []
    for manifest in manifests:
        if manifest.has_removals or not manifest.paths.isdisjoint(removed_urls):
            live += (entry for entry in manifest.entries if entry.path not in removed_urls)
            removed += (entry for entry in manifest.entries if entry.path in removed_urls)
        else:
            kept.append(manifest)
    kept.sort(key=lambda manifest: -len(manifest.entries))
    while live and kept and len(kept[-1].entries) <= min(max(len(live), _ENTRIES_MIN), _ENTRIES_MAX // 2):
        live += kept.pop().entries
    # Neighbouring partitions share a manifest, so that readers can skip the others.
    live.sort(key=lambda entry: [(value is not None, value) for value in entry.partition])
    entries = [*live, *removed]
    packs = []
    for start in range(0, len(entries), _ENTRIES_MAX):
        part = entries[start : start + _ENTRIES_MAX]
        live_count = max(0, len(live) - start)
        packs.append(Pack(part[:live_count], part[live_count:]))
    return kept, packs
