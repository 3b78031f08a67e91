"""Fixed histories, played again and again with one fault, at each of their I/O steps in turn."""

from dataclasses import replace

from tests.simulation.history import History
from tests.simulation.plan import Plan

SCRIPTS = {
    "short": Plan(1, "append", producers=1, requests=2),
    "restart": Plan(2, "sum", chores=("kill", "compact", "stop")),
    "upkeep": Plan(3, "deletion-vectors", requests=3, chores=("commit", "alter", "rest", "kill", "rest")),
    "takeover": Plan(4, "merge-on-read", machines=2, chores=("takeover", "takeover")),
}


def at_each_step(script, faults, wanted=lambda step: True):
    history = History(script).play()
    steps = history.world.steps[: history.faulty_steps]
    return [
        replace(script, only_fault=(at, fault)) for at, step in enumerate(steps) if wanted(step) for fault in faults
    ]
