"""A few histories. `make soak-iceberg` plays many."""

import os

import pytest

from tests.iceberg.histories.campaign import play

pytestmark = pytest.mark.iceberg

DECK = 21
"""This many steps have one of each kind."""
# Each is run in the daemon as it starts, and is named by what the failure must say.
PLANTED = {
    "Iceberg differs from the model": """
from rtd.iceberg import snapshots
snapshots._vectors_of = lambda buckets: {}
""",
    "names a missing file": """
from rtd.iceberg.publication import Publication
Publication.expire_snapshots = lambda publication, survivor: publication.head.load()
""",
}


@pytest.mark.parametrize("seed", [1, 2])
def test_pyiceberg_gives_the_committed_rows_on_disk(tmp_path, seed):
    assert play(seed, tmp_path, steps=DECK)["comparisons"] > DECK


def test_pyiceberg_gives_the_committed_rows_on_s3(tmp_path, s3):
    assert play(0, tmp_path, s3, steps=DECK // 2)["comparisons"] > DECK // 2


@pytest.mark.parametrize("failure", PLANTED)
def test_a_history_finds_a_planted_fault(tmp_path, failure):
    (tmp_path / "sitecustomize.py").write_text(PLANTED[failure])
    path = os.pathsep.join(filter(None, [str(tmp_path), os.environ.get("PYTHONPATH")]))
    with pytest.raises(AssertionError, match=failure):
        play(8, tmp_path, steps=DECK, env={"PYTHONPATH": path})
