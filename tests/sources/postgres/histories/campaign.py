"""Playing many histories, and summing them up."""

import itertools
import resource
import textwrap
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial

from tests.sources.postgres.histories.group import SIZE, Outcome, play_group
from tests.sources.postgres.histories.steps import ALL_STEPS, Mix


def play(seeds, version=None, *, jobs=1, **options):
    """Play the seeds in groups, print each failure as its group ends, and then print a summary."""
    began, spent = time.monotonic(), _cpu_s()
    groups = [list(group) for _, group in itertools.groupby(seeds, lambda seed: seed // SIZE)]
    total = Outcome()
    with ProcessPoolExecutor(jobs) as pool:
        for outcome in pool.map(partial(play_group, version=version, **options), groups):
            total.counts += outcome.counts
            total.failures += outcome.failures
            for failure in outcome.failures:
                print(failure, end="\n\n", flush=True)
    print(*_summary(total.counts), sep="\n")
    cost = f"{time.monotonic() - began:.0f} s, and {(_cpu_s() - spent) / len(seeds):.2f} s of CPU each"
    print(f"{total.counts['histories that passed']} of {len(seeds)} histories passed, in {cost}.")
    return total


def _cpu_s():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def _summary(counts):
    plain = {key: count for key, count in counts.items() if isinstance(key, str)}
    for title, prefix in (("Steps", "step "), ("Ways to run them", "way "), ("Events, by histories", "event ")):
        found = [f"{key.removeprefix(prefix)} {plain.pop(key)}" for key in sorted(plain) if key.startswith(prefix)]
        yield textwrap.fill(f"{title}: {'; '.join(found)}", 120, subsequent_indent="  ")
    if missing := [step.__name__ for step in ALL_STEPS if not counts[f"step {step.__name__}"]]:
        yield textwrap.fill(f"Steps that never ran: {', '.join(missing)}", 120, subsequent_indent="  ")
    yield from (f"{count:>9,} {key}" for key, count in sorted(plain.items()))
    yield "Tables with a key that were copied again between two quiet points:"
    yield " " * 26 + "".join(f"{mix:>22}" for mix in Mix)
    for fault in sorted({key[2] for key in counts if isinstance(key, tuple)}):
        pairs = [(counts["copied", mix, fault], counts["kept", mix, fault]) for mix in Mix]
        yield f"  {fault:<24}" + "".join(f"{copied} of {copied + kept}".rjust(22) for copied, kept in pairs)
