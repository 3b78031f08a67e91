"""Which runs are compacted, as text.

A run is `level:rows`, newest first, with `-n` for its dead rows and `!` if it holds a tombstone. A file's size is its
number of rows. After the arrow come the levels that are picked and the level that they go to. The top level is 9.
"""

import re

import pytest

from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import DELETION_VECTORS, IndexFile, VectorRange
from rtd.format.manifests import DataFile
from rtd.format.options import TableOptions
from rtd.format.stats import Stats
from rtd.lake.picking import pick_closing_gaps, pick_lift, pick_small_files, pick_universal
from rtd.lake.version import Bucket

OPTIONS = TableOptions({"deletion-vectors.enabled": "true", "num-levels": "10"})
CASES = """
below the trigger            | 7:10 8:10 9:900                  -> nothing
nearly due                   | 6:10 7:10 8:10 9:900             -> nothing
early, nearly due            | 6:10 7:10 8:10 9:900             -> 6 7 8 to 8
early, far from due          | 7:10 8:10 9:900                  -> nothing
runs of like size            | 5:10 6:10 7:10 8:300 9:900       -> 5 6 7 to 7
newer runs outweigh the last | 5:10 6:90 7:400 8:2000 9:900     -> 5 6 7 8 9 to 9
half dead                    | 8:10 9:2000-1000                 -> nothing
mostly dead                  | 8:10 9:2000-1100                 -> 8 9 to 9
calm, a fifth dead           | 8:10 9:4990-1000                 -> nothing
calm, a quarter dead         | 8:10 9:3990-1000                 -> 8 9 to 9
mostly dead, but tiny        | 8:10 9:200-190                   -> nothing
no level left for a lift     | 1:10 2:10 3:10 9:900             -> 2 3 to 8
"""
NO_STATS = Stats.of([], [])


def cases(text):
    """Parametrize a test with the three parts of each line."""
    lines = [[part.strip() for part in re.split(r"\||->", line)] for line in text.strip().splitlines()]
    return pytest.mark.parametrize(("name", "runs", "expected"), lines, ids=[name for name, _, _ in lines])


def data_file(name, level, rows, sequence=0, retractions=0):
    return DataFile(name, rows, rows, b"", b"", NO_STATS, NO_STATS, sequence, sequence, 0, level, 0, retractions, 0)


def bucket_of(text):
    files = []
    vectors = {}
    for run in text.split():
        level, _, counts = run.removesuffix("!").partition(":")
        rows, _, dead = counts.partition("-")
        files.append(data_file(level, int(level), int(rows), retractions=run.count("!")))
        vectors[level] = VectorRange(0, 0, int(dead or 0))
    return Bucket(tuple(files), (IndexFile(BucketId(b"", 0), DELETION_VECTORS, "index", 0, 0, vectors),))


def spelled(pick):
    return f"{' '.join(file.name for file in pick.files)} to {pick.level}" if pick else "nothing"


@cases(CASES)
def test_universal_compaction_picks(name, runs, expected):
    pick = pick_universal(bucket_of(runs), OPTIONS, True, 0, early=name.startswith("early"), is_calm="calm" in name)
    assert spelled(pick) == expected


@cases("""
older runs stay below it           | 0:10! 0:10 0:10 8:300 9:900  -> 0 0 0 to 7
all runs are merged                | 0:10! 0:900 0:900 8:10 9:10  -> 0 0 0 8 9 to 9, dropping tombstones
the engine cannot fold it          | 0:10! 0:10 0:10 8:300 9:900  -> 0 0 0 8 9 to 9, dropping tombstones
it still outranks late rows        | 0:10! 0:900 0:900 8:10 9:10  -> 0 0 0 8 9 to 8
it has outranked late rows for 2 d | 0:10! 0:900 0:900 8:10 9:10  -> 0 0 0 8 9 to 9, dropping tombstones
""")
def test_without_deletion_vectors_a_tombstone_goes_only_once_nothing_needs_it(name, runs, expected):
    options = TableOptions({"num-levels": "10"} | ({"sequence.field": "n"} if "late rows" in name else {}))
    now_ms = 2 * 86_400_000 if "2 d" in name else 0
    pick = pick_universal(bucket_of(runs), options, "cannot fold" not in name, now_ms)
    assert spelled(pick) + (", dropping tombstones" if pick.drops_tombstones else "") == expected


@cases("""
the first commit    | 0:10                 -> 0 to 9
a level is free     | 0:10 0:10 8:10 9:900 -> 0 0 to 7
the last free level | 0:10 2:10 9:900      -> 0 to 1
no level is free    | 0:10 1:10 5:10 9:900 -> 0 1 to 4
""")
def test_a_lift_goes_just_below_the_newest_run(name, runs, expected):
    assert spelled(pick_lift(bucket_of(runs), OPTIONS)) == expected


@cases("""
no gap                       | 7:10 8:10 9:900 -> nothing
most free levels lie below   | 5:10 9:900      -> nothing
most free levels lie above   | 2:10 3:10 9:900 -> 2 to 7, 3 to 8
level 0 must be lifted first | 0:10 2:10 9:900 -> nothing
""")
def test_runs_move_up_to_leave_levels_for_lifts(name, runs, expected):
    assert (", ".join(map(spelled, pick_closing_gaps(bucket_of(runs), OPTIONS))) or "nothing") == expected


@cases("""
too few                     | 10 10              -> nothing
enough                      | 10 10 10           -> 10 10 10 to 0
the oldest outweighs        | 500 10 10 10       -> 10 10 10 to 0
each is twice the next      | 80 40 20 10        -> nothing
a full file lies in between | 10 10 1000 10 10   -> nothing
enough after a full file    | 10 1000 10 20 30   -> 10 20 30 to 0
""")
def test_small_files_of_an_append_table_are_joined(name, runs, expected):
    """Here each file is its number of rows, oldest first. One of 1,000 rows is full."""
    files = tuple(data_file(rows, 0, int(rows), sequence) for sequence, rows in enumerate(runs.split()))
    assert spelled(pick_small_files(Bucket(files), 3, lambda file: file.rows >= 1000)) == expected
