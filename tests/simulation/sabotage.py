"""Showing that the simulation's checks can fail, by breaking the product on purpose."""

import re
from dataclasses import replace

import pytest


def assert_caught(sabotage, history_of, plan, finding):
    """Play the plan with one seed after another, until one fails with `finding`. Returns the plans that were played."""

    def play_seeds():
        for seed in range(20):
            played.append(replace(plan, seed=seed))
            try:
                history_of(played[-1]).play()
            except AssertionError as error:  # A broken engine fails in other ways too, and those do not count.
                if re.search(finding, str(error)):
                    raise

    played = []
    with pytest.MonkeyPatch.context() as patch:
        sabotage(patch)
        with pytest.raises(AssertionError, match=finding):
            play_seeds()
    return played
