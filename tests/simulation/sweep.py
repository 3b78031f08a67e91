"""Fixed histories, played again and again with one fault, at each of their I/O steps in turn."""

from dataclasses import replace

from tests.simulation.job_history import history_of
from tests.simulation.plan import Plan

SCRIPTS = {
    "short": Plan(1, "append", producers=1, requests=2),
    "restart": Plan(2, "sum", chores=("kill", "compact", "stop")),
    "upkeep": Plan(3, "deletion-vectors", requests=3, chores=("commit", "alter", "rest", "kill", "rest")),
    "takeover": Plan(4, "merge-on-read", machines=2, chores=("takeover", "takeover")),
}


def _job(seed, kind, *jobs, **more):
    return Plan(seed, kind, producers=1, requests=1, jobs=jobs, **more)


JOB_SCRIPTS = {
    "delete by tombstones": _job(0, "deletion-vectors", "delete"),
    "delete by a swap": _job(1, "merge-on-read", "delete", deletes_by_swap=True),
    "delete by partitions": _job(2, "append", "delete partitions", partitioned=True),
    "delete that is cancelled too late": _job(3, "append with buckets and vectors", "cancelled delete"),
    "expiry of rows": _job(4, "first-row", "expire rows"),
    "expiry of partitions": _job(5, "append", "expire partitions", partitioned=True),
    "replace": _job(6, "sum", "replace"),
    "staged replace": _job(7, "deletion-vectors", "staged replace"),
    "abandoned replace": _job(8, "append", "abandoned replace"),
    "cancelled replace": _job(2, "merge-on-read", "cancelled replace"),
    "tag": _job(0, "deletion-vectors", "tag"),
    "restore": _job(2, "deletion-vectors", "restore"),
    "purge": _job(12, "merge-on-read", "delete partitions", "purge"),
    "change of buckets": _job(13, "sum with vectors", "rebucket", catches_up=True),
    "change of buckets beside a second daemon": _job(14, "merge-on-read", "rebucket", machines=2),
    "change of an option": _job(15, "append", "set option"),
    "evolve": _job(16, "merge-on-read", "evolve"),
    "large insert": _job(17, "deletion-vectors", "large insert"),
    "revision through the log": _job(18, "merge-on-read", "revise"),
    "revision by a swap": _job(19, "sum", "revise"),
    "revision of an append table": _job(20, "append", "revise"),
}
"""In these only the steps during the last job are struck."""

ICEBERG_SCRIPTS = {
    "short": Plan(1, "deletion-vectors", producers=1, requests=2, iceberg="v3"),
    "restart": Plan(2, "deletion-vectors", chores=("kill", "compact", "stop"), iceberg="v2"),
    "upkeep": replace(SCRIPTS["upkeep"], sweeps=True).published("v3"),
    "takeover": SCRIPTS["takeover"].published("v2"),
    "switch": Plan(5, "append", producers=1, chores=("switch format", "switch off and on"), iceberg="v3"),
}
ICEBERG_JOB_SCRIPTS = {
    name: script.published(f"v{2 + number % 2}") for number, (name, script) in enumerate(JOB_SCRIPTS.items())
}


def is_publishing(step):
    return "/iceberg/" in step


def at_each_step(script, faults, wanted=lambda step: True):
    history = history_of(script).play()
    numbers = history.steps.windows[len(script.jobs) - 1] if script.jobs else range(history.faulty_steps)
    steps = history.world.steps
    return [replace(script, only_fault=(at, fault)) for at in numbers if wanted(steps[at]) for fault in faults]
