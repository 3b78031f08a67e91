"""Playing histories, each with a daemon of its own."""

import tempfile
import traceback
from collections import Counter
from contextlib import ExitStack

import rtd
from tests.iceberg.histories.history import History
from tests.iceberg.histories.witness import Witness
from tests.support.daemon import Daemon
from tests.support.s3 import Bucket, run_moto

STEPS = 40


def play(seed, folder, bucket=None, *, steps=STEPS, env=None):
    """Play one history, on disk or in a bucket. Returns how often each kind of step and check was made."""
    settings = {"warehouse": bucket.url, "env": bucket.env} if bucket else {"env": env}
    with Daemon(folder, **settings) as daemon, rtd.blocking(rtd.connect(daemon.url)) as database:
        history = History(seed, daemon, database, Witness(f"{daemon.warehouse}/default.db/t", bucket))
        try:
            history.play(steps)
            assert "Traceback" not in daemon.log
        except Exception as error:
            error.add_note("\n".join([f"seed {seed}", *history.story, "The daemon's log ends:", daemon.log[-3000:]]))
            raise
    return history.counts + history.witness.counts


def play_many(seeds, store, steps):
    """Print each outcome and a summary, and return the seeds that have failed."""
    counts = Counter()
    failures = []
    with ExitStack() as stack:
        endpoint = store == "moto" and stack.enter_context(run_moto())
        for seed in seeds:
            with ExitStack() as scratch:
                folder = scratch.enter_context(tempfile.TemporaryDirectory())
                bucket = scratch.enter_context(Bucket.temporary(endpoint)) if endpoint else None
                try:
                    counts += play(seed, folder, bucket, steps=steps)
                    print(f"seed {seed} agrees", flush=True)
                except Exception:
                    failures.append(seed)
                    print(traceback.format_exc(), flush=True)
                    print(f"python -m {__package__} --seed {seed} --steps {steps} --store {store}", flush=True)
    print(", ".join(f"{count} {name}" for name, count in counts.most_common()))
    print(f"{len(seeds)} histories on {store}, of which {len(failures)} failed: {failures}")
    return failures
