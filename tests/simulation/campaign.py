"""Many histories, on every core."""

import multiprocessing
import time
import traceback
from collections import Counter

from tests.simulation.job_history import history_of


def play(plan):
    history = history_of(plan)
    try:
        history.play()
    except Exception:
        return Counter(histories=1, failures=1), traceback.format_exc()
    world = history.world
    lifetimes = history.clients.lifetimes
    results = [result for life in lifetimes for result in life.acknowledged.values()]
    figures = history.figures + history.service.judged
    figures.update(histories=1, steps=len(world.steps), requests=len(results), drops=len(lifetimes) - 1)
    figures["duplicates"] = sum(result.duplicate for result in results)
    figures["snapshots"] = history.clients.auditor.latest
    figures["tables truncated"] = sum(life.is_truncated for life in lifetimes)
    figures["histories with expiry"] = any(" delete " in step and "/snapshot-" in step for step in world.steps)
    figures["logs set aside"] = sum(len(machine.logs(set_aside=True)) for machine in history.machines)
    figures.update(f"{fault} faults" for fault in world.faults.values())
    return figures, None


def report(title, plans):
    began, totals = time.monotonic(), Counter(failures=0)
    with multiprocessing.get_context("spawn").Pool() as pool:
        for figures, failure in pool.imap_unordered(play, plans, chunksize=10):
            totals.update(figures)
            if failure:
                print(failure, flush=True)
    print(f"{title}, in {time.monotonic() - began:.0f} s:")
    print("".join(f"{count:>12,} {name}\n" for name, count in sorted(totals.items())), flush=True)
    return totals["failures"]
