"""Play seeded histories, and compare what pyiceberg reads with what rtd has committed."""

import argparse
import os

from tests.iceberg.histories.campaign import STEPS, play_many

if __name__ == "__main__":
    parser = argparse.ArgumentParser(f"python -m {__package__}", description=__doc__)
    parser.add_argument("--seed", type=int, default=0, help="the first seed")
    parser.add_argument("--count", type=int, default=1, help="how many seeds")
    parser.add_argument("--steps", type=int, default=STEPS, help="how many steps each history has")
    parser.add_argument("--store", choices=["disk", "moto"], default="disk")
    arguments = parser.parse_args()
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    seeds = range(arguments.seed, arguments.seed + arguments.count)
    raise SystemExit(bool(play_many(seeds, arguments.store, arguments.steps)))
