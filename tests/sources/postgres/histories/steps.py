"""Drawing steps, and the ways to run them: alone, in a transaction, rolled back, or while a table is copied."""

import time
from enum import StrEnum

from tests.sources.postgres.histories import columns, meddling, tables, writes
from tests.sources.postgres.histories.application import Refused

_DRAWS_MAX = 4
_COPY_WAIT_S = 3
_COPIES = """
    SELECT FROM pg_replication_slots
    WHERE database = current_database() AND temporary AND confirmed_flush_lsn IS NOT NULL
"""


class Mix(StrEnum):
    """What a history does between two quiet points. A copy mends any fault, so some mixes give no reason for one."""

    WRITES = "writes"
    IN_PLACE = "in-place migrations"
    ONE = "one migration"
    ANY = "any migrations"


MIGRATIONS = columns.IN_PLACE_STEPS | columns.STEPS | tables.STEPS | writes.RARE_STEPS | meddling.STEPS
ALL_STEPS = writes.STEPS | MIGRATIONS
_STEPS = {
    Mix.WRITES: writes.STEPS,
    Mix.IN_PLACE: writes.STEPS | {step: 3 * weight for step, weight in columns.IN_PLACE_STEPS.items()},
    Mix.ONE: writes.STEPS,
    Mix.ANY: MIGRATIONS | {step: 2 * weight for step, weight in writes.STEPS.items()},
}


def play(app, mix, *, has_the_one):
    """Run a few steps. Under `Mix.ONE` they are writes, and one migration if `has_the_one`."""
    choices = [_STEPS[mix]] * app.chance.randint(0 if mix is Mix.ONE else 1, 3)
    if mix is Mix.ONE and has_the_one:
        choices.insert(app.chance.randint(0, len(choices)), MIGRATIONS)
    for steps in choices:
        ways = {_take: 12}
        if steps is not MIGRATIONS:
            ways |= {_in_transaction: 3, _rolled_back: 1, _with_savepoint: 1, _during_copy: 2 * (mix is Mix.ANY)}
        way = _draw(app, ways)
        app.counts[f"way {way.__name__.strip('_')}"] += way is not _take
        way(app, steps)
        app.pause(app.choose([0, 0, 0, 0, 0.05, 0.2, 0.6]))


def _draw(app, weights):
    return app.chance.choices(list(weights), list(weights.values()))[0]


def _take(app, steps):
    """Draw steps until one runs to its end."""
    for _ in range(_DRAWS_MAX):
        step = _draw(app, steps)
        try:
            step(app)
        except Refused:
            app.counts["steps that were refused or found no table"] += 1
        else:
            app.counts[f"step {step.__name__}"] += 1
            return


def _in_transaction(app, steps, ending="COMMIT"):
    with app.transaction(ending):
        for _ in range(app.chance.randint(2, 4)):
            _take(app, steps)
        app.pause(app.choose([0, 0, 0, 0.2]))


def _rolled_back(app, steps):
    _in_transaction(app, steps, "ROLLBACK")


def _with_savepoint(app, steps):
    with app.transaction():
        _take(app, steps)
        app.run("SAVEPOINT s")
        _take(app, steps)
        app.run(app.choose(["ROLLBACK TO s", "ROLLBACK TO s", "RELEASE s"]))
        _take(app, steps)


def _during_copy(app, steps):
    """Cause a copy, and go on as soon as it has its snapshot, which a temporary slot shows."""
    _take(app, {columns.keep_type_using: 1, columns.add_column_with_volatile_default: 1})
    deadline = time.monotonic() + _COPY_WAIT_S * app.is_watched
    while time.monotonic() < deadline:
        if app.connection.execute(_COPIES, prepare=True).rowcount:
            app.note("a copy has begun")
            app.counts["copies that steps ran into"] += 1
            break
        time.sleep(0.015)
    for _ in range(2):
        _take(app, steps)
