"""Slow: `make test-mirror`. A few seeded histories of migrations and faults, and proof that they can fail."""

from tests.sources.postgres.histories.group import SIZE, play_group
from tests.sources.postgres.histories.steps import Mix


def passed(group, version=None):
    """The counts of a group's histories, which must all pass."""
    outcome = play_group(range(group * SIZE, (group + 1) * SIZE), version)
    assert not outcome.failures, "\n\n".join(outcome.failures)
    assert outcome.counts["histories that passed"] == SIZE
    return outcome.counts


def test_tables_follow_migrations_through_kills_and_are_not_always_copied():
    counts = passed(5)
    for fault in ("no fault", "restarts of rtd"):
        kept, copied = (
            counts[result, Mix.WRITES, fault] + counts[result, Mix.IN_PLACE, fault] for result in ("kept", "copied")
        )
        assert kept > copied, fault


def test_tables_follow_migrations_through_a_restore_and_a_new_state_directory_on_18():
    counts = passed(11, version=18)
    assert counts["event PostgreSQL's directory is copied"]
    assert counts["event the state directory is emptied"]


def test_tables_differ_in_silence_without_the_watch_on_the_catalog():
    outcome = play_group(range(SIZE // 2), watch=False)
    assert any("differs and is not reported as stale" in failure for failure in outcome.failures)
