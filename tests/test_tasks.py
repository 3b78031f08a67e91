import itertools

import anyio
import pytest

from rtd.errors import CorruptionError, UnavailableError
from rtd.lake.version_set import StaleError
from rtd.tasks import task_group

GRAVEST_FIRST = [KeyError("a bug"), CorruptionError("damage"), UnavailableError("an outage"), StaleError("a rival")]


async def fail_together(errors):
    async def fail(error):
        with anyio.CancelScope(shield=True):
            await anyio.lowlevel.checkpoint()
        raise error

    async with task_group() as tasks:
        for error in errors:
            tasks.start_soon(fail, error)


@pytest.mark.parametrize(("graver", "lesser"), list(itertools.combinations(GRAVEST_FIRST, 2)), ids=str)
@pytest.mark.parametrize("step", [1, -1])
async def test_a_task_group_raises_the_gravest_error_and_logs_the_other(caplog, graver, lesser, step):
    with pytest.raises(type(graver)) as raised:
        await fail_together([graver, lesser][::step])
    assert raised.value is graver
    assert [(record.levelname, record.args) for record in caplog.records] == [("WARNING", (lesser,))]
