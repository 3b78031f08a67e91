"""Slow: `make test-mirror`. A few seeded histories of migrations and faults, and proof that they can fail."""

import pytest

from tests.sources.postgres.histories.group import SIZE, play_group
from tests.sources.postgres.histories.steps import Mix


@pytest.mark.parametrize(("version", "group"), [(None, 0), (18, 1)], ids=["installed", "18"])
def test_no_table_differs_in_silence_or_needs_an_operator(version, group):
    outcome = play_group(range(group * SIZE, (group + 1) * SIZE), version)
    assert not outcome.failures, "\n\n".join(outcome.failures)
    # A mirror that copied its tables at every change would pass too.
    in_place = {key: count for key, count in outcome.counts.items() if key[1] in (Mix.WRITES, Mix.IN_PLACE)}
    kept = sum(count for key, count in in_place.items() if key[0] == "kept")
    assert kept > sum(in_place.values()) / 2


def test_tables_differ_in_silence_without_the_watch_on_the_catalog():
    outcome = play_group(range(SIZE), watch=False)
    assert any("differs and is not reported as stale" in failure for failure in outcome.failures)
