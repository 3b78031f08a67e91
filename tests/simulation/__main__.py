"""Play seeded histories, or every fault at every step of the fixed ones."""

import argparse

from tests.simulation.campaign import report
from tests.simulation.faults import Fault
from tests.simulation.plan import Plan
from tests.simulation.sweep import JOB_SCRIPTS, SCRIPTS, at_each_step

parser = argparse.ArgumentParser("python -m tests.simulation", description=__doc__)
parser.add_argument("--first", type=int, default=0, help="the first seed")
parser.add_argument("--count", type=int, default=1, help="how many seeds")
parser.add_argument("--jobs", action="store_true", help="play the histories that have jobs")
parser.add_argument("--sweep", action="store_true", help="also try every fault at every step")
arguments = parser.parse_args()

seeds = range(arguments.first, arguments.first + arguments.count)
plan_of, scripts = (Plan.with_jobs, JOB_SCRIPTS) if arguments.jobs else (Plan.of, SCRIPTS)
failures = report(f"Seeds {seeds.start} to {seeds.stop - 1}", map(plan_of, seeds)) if seeds else 0
if arguments.sweep:
    plans = [plan for script in scripts.values() for plan in at_each_step(script, Fault)]
    failures += report("Every fault at every step", plans)
raise SystemExit(bool(failures))
