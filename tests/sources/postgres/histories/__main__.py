"""Play seeded histories of migrations, writes and faults against a mirror."""

import argparse

from tests.sources.postgres.histories.campaign import play
from tests.support.postgres import find_programs

if __name__ == "__main__":
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds")
    parser.add_argument("--version", type=int, help="PostgreSQL's major version; the installed one by default")
    parser.add_argument("--jobs", type=int, default=1, help="how many groups of histories run at once")
    parser.add_argument("--logs", help="a folder for the logs of rtd and PostgreSQL, from groups with a failure")
    parser.add_argument("--no-watch", action="store_true", help="switch off the watch on the catalog, which must fail")
    arguments = parser.parse_args()
    if not find_programs(arguments.version):
        parser.error("that PostgreSQL is not installed; see docs/testing.md")

    seeds = range(arguments.seed, arguments.seed + arguments.count)
    outcome = play(seeds, arguments.version, jobs=arguments.jobs, watch=not arguments.no_watch, keep=arguments.logs)
    raise SystemExit(bool(outcome.failures))
