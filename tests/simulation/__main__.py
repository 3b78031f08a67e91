"""Play seeded histories, or every fault at every step of the fixed ones."""

import argparse

from tests.simulation.campaign import report
from tests.simulation.faults import Fault
from tests.simulation.plan import Plan
from tests.simulation.sweep import (
    ICEBERG_JOB_SCRIPTS,
    ICEBERG_SCRIPTS,
    JOB_SCRIPTS,
    SCRIPTS,
    at_each_step,
    is_publishing,
)

parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=1, help="how many seeds")
parser.add_argument("--jobs", action="store_true", help="play the histories that have jobs")
parser.add_argument("--iceberg", action="store_true", help="publish the table for Iceberg, and sweep only those steps")
parser.add_argument("--sweep", action="store_true", help="also try every fault at every step")
arguments = parser.parse_args()

seeds = range(arguments.first, arguments.first + arguments.count)
plans = [(Plan.with_jobs if arguments.jobs else Plan.of)(seed) for seed in seeds]
scripts = JOB_SCRIPTS if arguments.jobs else SCRIPTS
if arguments.iceberg:
    plans = [plan.with_iceberg() for plan in plans]
    scripts = ICEBERG_JOB_SCRIPTS if arguments.jobs else ICEBERG_SCRIPTS
failures = report(f"Seeds {seeds.start} to {seeds.stop - 1}", plans) if seeds else 0
if arguments.sweep:
    wanted = is_publishing if arguments.iceberg else lambda step: True
    plans = [plan for script in scripts.values() for plan in at_each_step(script, Fault, wanted)]
    failures += report("Every fault at every step", plans)
raise SystemExit(bool(failures))
