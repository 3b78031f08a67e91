"""Through thousands of commits, manifests stay few and each commit rewrites little."""

import itertools
from random import Random

import pytest

from rtd.iceberg.manifests import Entry, Manifest
from rtd.iceberg.packing import repack

COMMITS = 2000


class Table:
    """Its files, by partition, and the manifests that `repack` makes of them."""

    def __init__(self):
        self.manifests = []
        self.files = {}
        self.written = []
        """How many entries each commit has written."""
        self._numbers = itertools.count()

    def commit(self, partitions, removed=()):
        added = [Entry(str(next(self._numbers)), (partition,), 1, 1, 1, b"") for partition in partitions]
        for entry in added:
            self.files.setdefault(entry.partition[0], []).append(entry.path)
        kept, packs = repack(self.manifests, added, set(removed))
        assert sorted(entry.path for pack in packs for entry in pack.removed) == sorted(removed)
        assert not any(manifest.has_removals for manifest in kept)
        self.manifests = kept + [Manifest({"deleted_files_count": len(it.removed)}, tuple(it.live)) for it in packs]
        self.written.append(sum(len(pack.live) + len(pack.removed) for pack in packs))
        assert len(self.manifests) <= sum(len(manifest.entries) for manifest in self.manifests) / 128 + 5

    def rewrite(self, partitions):
        self.commit(partitions, [path for partition in partitions for path in self.files.pop(partition, ())])

    def check(self):
        listed = [entry.path for manifest in self.manifests for entry in manifest.entries]
        assert sorted(listed) == sorted(path for paths in self.files.values() for path in paths)


@pytest.mark.parametrize("files_max", [1, 40])
def test_an_appended_file_is_written_a_few_times_however_large_the_table(files_max):
    table, random = Table(), Random(0)
    for commit in range(COMMITS // files_max * 2):
        table.commit([commit] * random.randint(1, files_max))
    table.check()
    assert max(table.written) <= 2 * 256 + files_max
    assert sum(table.written) <= 20 * sum(map(len, table.files.values()))


@pytest.mark.parametrize("hot", [4, pytest.param(4000, marks=pytest.mark.iceberg)])
def test_replacing_a_file_rewrites_at_most_three_manifests(hot):
    table, random = Table(), Random(0)
    table.commit(range(4000))
    for _ in range(COMMITS):
        table.rewrite([random.randrange(hot)])
    table.check()
    assert max(table.written[1:]) <= 3 * 256


def test_manifests_go_as_the_table_shrinks():
    table, random = Table(), Random(0)
    table.commit(range(4000))
    partitions = random.sample(range(4000), 4000)
    while partitions:
        table.commit([], [path for _ in range(40) for path in table.files.pop(partitions.pop())])
    table.commit([])
    assert table.manifests == []


def test_a_window_of_days_lets_a_query_for_one_skip_most_manifests():
    table = Table()
    for commit in range(COMMITS):
        day = commit // 30
        table.commit([day] * 3, table.files.pop(day - 50, ()))
    table.check()
    for day in table.files:
        spans = ([entry.partition[0] for entry in manifest.entries] for manifest in table.manifests)
        assert sum(min(days) <= day <= max(days) for days in spans if days) <= len(table.manifests) / 3
