"""Which files to compact, and into which level. These are pure decisions on sizes and counts.

A bucket's runs are ordered from newest to oldest, which is also from the lowest level to the highest. A pick takes
some of the newest runs, and its result goes just below the first run that it leaves out.
"""

import itertools
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import NamedTuple

from rtd.format.manifests import DataFile
from rtd.format.options import TableOptions
from rtd.lake.version import Bucket, Run

_DEAD_ROWS_MIN = 512  # Fewer take less room than the files of the snapshot that would remove them.
# A scan decodes dead rows too, and removing them rewrites the live ones. At these shares it is worth that.
_WORN_SHARE = 1 / 2
_WORN_SHARE_WHEN_CALM = 1 / 5


class Pick(NamedTuple):
    """Some files of one bucket, and the level that their rows go to."""

    files: tuple[DataFile, ...]
    level: int
    drops_tombstones: bool = False
    purges: bool = False
    """Whether a file is worth rewriting for its dead rows or its dropped columns alone."""
    only_moves: bool = False
    outdated: frozenset[str] = frozenset()
    """The names of files that must be rewritten, even if they could move as they are."""


def pick_lift(bucket: Bucket, options: TableOptions) -> Pick:
    """All of level 0, and the run above it too if no level is free."""
    return _newest(bucket, bucket.level_0_runs, options)._replace(drops_tombstones=True)


def pick_everything(bucket: Bucket, options: TableOptions) -> Pick | None:
    """All runs, into one without dead rows or tombstones."""
    if not bucket.files:
        return None
    return _newest(bucket, len(bucket.runs), options)._replace(drops_tombstones=True, purges=True)


def pick_including(bucket: Bucket, options: TableOptions, names: Collection[str]) -> Pick | None:
    """The newest runs, as far as any has one of these files. Each key must be alive only once in the bucket."""
    counts = [count for count, run in enumerate(bucket.runs, 1) if any(file.name in names for file in run)]
    return _newest(bucket, counts[-1], options)._replace(drops_tombstones=True) if counts else None


def pick_closing_gaps(bucket: Bucket, options: TableOptions) -> list[Pick]:
    """Lifts need free levels below the newest run. When most lie above it, the runs move up as they are."""
    runs = bucket.runs
    if not runs or bucket.level_0_runs:
        return []
    top = max(options.top_level, runs[-1][0].level)
    lowest = runs[0][0].level
    if top - len(runs) <= 2 * (lowest - 1):
        return []
    targets = zip(runs, range(top - len(runs) + 1, top + 1), strict=True)
    return [Pick(run, level, only_moves=True) for run, level in targets if run[0].level < level]


def pick_universal(
    bucket: Bucket,
    options: TableOptions,
    folds_retractions: bool,
    now_ms: int,
    *,
    early: bool = False,
    is_calm: bool = False,
) -> Pick | None:
    """Paimon's universal compaction. Where level 0 is hidden, it also keeps a level free for the next lift.

    With `early`, a bucket that is nearly due counts as due. If writes are few, `is_calm` removes dead rows sooner.
    """
    dead_rows = sum(bucket.dead_rows.values()) if options.hides_level_0 else 0
    worn_share = _WORN_SHARE_WHEN_CALM if is_calm else _WORN_SHARE
    is_worn = dead_rows >= _DEAD_ROWS_MIN and dead_rows > worn_share * sum(file.rows for file in bucket.files)
    # A bucket is crowded if no level is free for the next lift.
    crowded = options.hides_level_0 and len(bucket.runs) > 1 and bucket.runs[0][0].level == 1
    if crowded and len(bucket.runs) > 2:  # Level 1 is left to the lifts, so that commits need not wait.
        bucket = replace(bucket, files=tuple(file for file in bucket.files if file.level > 1))
    if is_worn:
        return pick_everything(bucket, options)
    runs = bucket.runs
    trigger = options.compaction_trigger - (options.compaction_trigger // 4 if early else 0)
    if len(runs) < max(trigger, 2) and not crowded:
        return None
    pick = _newest(bucket, _universal_count([_size(run) for run in runs], trigger, options), options)
    tombstones = [file for file in pick.files if file.retractions != 0]
    # Tombstones above a hidden level 0 are from before deletion vectors were on, so older rows still depend on them.
    are_unmarked = options.hides_level_0 and any(file.level and file.retractions for file in tombstones)
    if are_unmarked or (tombstones and not folds_retractions):
        pick = _newest(bucket, len(runs), options)
    if options.hides_level_0:
        return pick._replace(drops_tombstones=True)
    if len(pick.files) < len(bucket.files):
        return pick
    # Under a sequence, a tombstone must go on outranking late rows for a while, and the top level may hold none.
    horizon_ms = now_ms - 1000 * options.delete_retention_s
    if options.keeps_tombstones and any(file.created_ms > horizon_ms for file in tombstones):
        return pick._replace(level=pick.level - 1)
    return pick._replace(drops_tombstones=True)


def _universal_count(sizes: Sequence[int], trigger: int, options: TableOptions) -> int:
    """How many of the newest runs to merge.

    It is all of them if the newer ones far outweigh the oldest. Otherwise it is enough to get below the trigger, and
    each further run that is hardly larger than those before it together.
    """
    if 100 * sum(sizes[:-1]) > options.amplification_percent * sizes[-1]:
        return len(sizes)
    count = max(2, len(sizes) - trigger + 2)
    while count < len(sizes) and 100 * sizes[count] <= (100 + options.size_ratio_percent) * sum(sizes[:count]):
        count += 1
    return count


def _newest(bucket: Bucket, count: int, options: TableOptions) -> Pick:
    """At least the newest `count` runs. They go just below the first run left out, which must leave a level above 0."""
    runs = bucket.runs
    while count < len(runs) and runs[count][0].level <= 1:
        count += 1
    level = runs[count][0].level - 1 if count < len(runs) else max(options.top_level, runs[-1][0].level)
    return Pick(tuple(file for run in runs[:count] for file in run), level)


def _size(run: Run) -> int:
    return sum(file.size for file in run)


def pick_small_files(bucket: Bucket, count_min: int, is_full: Callable[[DataFile], bool]) -> Pick | None:
    """Neighbouring small files of an append table, of which the oldest does not outweigh the others together.

    So each rewrite of a large file doubles it, and files that are left alone shrink by half from one to the next.
    """
    for stretch in small_stretches(bucket, is_full):
        newer_rows = sum(file.rows for file in stretch)
        for start, file in enumerate(stretch[: max(0, len(stretch) - count_min + 1)]):
            newer_rows -= file.rows
            if file.rows <= newer_rows:
                return Pick(stretch[start:], 0)
    return None


def small_stretches(bucket: Bucket, is_full: Callable[[DataFile], bool]) -> list[tuple[DataFile, ...]]:
    """The stretches of small files that lie between an append table's full ones, in the order of their rows."""
    in_order = sorted(bucket.files, key=lambda file: file.min_sequence)
    return [tuple(files) for full, files in itertools.groupby(in_order, is_full) if not full]
