"""Which runs are compacted, as text.

A run is `level:rows`, newest first, with `-n` for its dead rows. A file's size is its number of rows. After the arrow
come the levels that are picked and the level that they go to.
"""

import pytest

from rtd.format.buckets import BucketId
from rtd.format.deletion_vectors import DELETION_VECTORS, IndexFile, VectorRange
from rtd.format.manifests import DataFile
from rtd.format.options import TableOptions
from rtd.format.stats import Stats
from rtd.lake.picking import pick_universal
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


def bucket_of(text):
    files, vectors = [], {}
    for run in text.split():
        level, _, counts = run.partition(":")
        rows, _, dead = counts.partition("-")
        files.append(DataFile(level, int(rows), int(rows), b"", b"", Stats(), Stats(), 0, 0, 0, int(level), 0, 0, 0))
        vectors[level] = VectorRange(0, 0, int(dead or 0))
    return Bucket(tuple(files), (IndexFile(BucketId(b"", 0), DELETION_VECTORS, "index", 0, 0, vectors),))


@pytest.mark.parametrize("case", CASES.strip().splitlines(), ids=lambda case: case.partition("|")[0].strip())
def test_universal_compaction_picks(case):
    runs, _, expected = case.partition("|")[2].partition("->")
    pick = pick_universal(bucket_of(runs), OPTIONS, True, 0, early=case.startswith("early"), is_calm="calm" in case)
    found = f"{' '.join(file.name for file in pick.files)} to {pick.level}" if pick else "nothing"
    assert found == expected.strip()
