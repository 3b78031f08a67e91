"""Random statements leave the same rows, counts and errors as in PostgreSQL."""

import os
import random

import pytest

from rtd.errors import RtdError
from tests.support.daemon import Daemon
from tests.support.random_statements import (
    SHAPES,
    Outcome,
    Statements,
    bag,
    compare_across_kills,
    newest_postgres,
    outcome_of,
)

pytestmark = pytest.mark.sql

SEED = int(os.environ.get("RTD_SEED", "1"))
STATEMENTS = int(os.environ.get("RTD_STATEMENTS", "50"))


@pytest.fixture(scope="module")
def postgres():
    with newest_postgres() as server:
        yield server


async def outcome_in_rtd(run, text):
    try:
        outcome = await run(text)
    except RtdError as error:
        if not hasattr(error, "sqlstate"):
            raise
        return Outcome(error.sqlstate)
    return Outcome(None, outcome.count, None if outcome.table is None else bag(outcome.rows))


@pytest.mark.parametrize("shape", SHAPES)
async def test_statements_have_the_same_outcome(run, engine, postgres, shape):
    statements = Statements(f"{shape} {SEED}", shape, SHAPES[shape], postgres.version)
    rng = random.Random(SEED)
    changed = 0
    with postgres.connect() as theirs:
        theirs.execute(statements.create(in_rtd=False))
        await run(statements.create(in_rtd=True))
        table = await engine.table(shape)
        for _ in range(STATEMENTS):
            text = next(statements)
            outcome = outcome_of(theirs, text)
            assert await outcome_in_rtd(run, text) == outcome, text
            if rng.random() < 0.1:
                await table.commit()
            async with table.scan() as batches:
                rows = [row.values() async for batch in batches for row in batch.to_pylist()]
            assert bag(rows) == outcome_of(theirs, f"SELECT * FROM {shape}").returned, text
            changed += outcome.count or 0
    assert changed > STATEMENTS / 2


def test_statements_are_whole_and_durable_across_kills(tmp_path, postgres):
    with Daemon(tmp_path, postgres=True) as daemon:
        for shape in ("partitioned", "keyless", "summed"):
            compare_across_kills(daemon, postgres, SEED, shape, STATEMENTS // 2, kills=2)
