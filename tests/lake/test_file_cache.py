"""One load at a time for each value, within the budget."""

import anyio
import pytest

from rtd.budget import Budget
from rtd.errors import OverloadedError
from rtd.lake.file_cache import FileCache, Kind
from rtd.tasks import map_concurrently, task_group
from rtd.units import MIB
from tests.simulation.world import simulated

TEXT = Kind("text", len)


class Loader:
    def __init__(self, budget, delay_s=1, value="value"):
        self.reserved = []
        self._budget = budget
        self._delay_s = delay_s
        self._value = value

    async def __call__(self):
        self.reserved.append(self._budget.loads.used)
        await anyio.sleep(self._delay_s)
        return self._value


@pytest.mark.parametrize("length", [5, 2 * MIB], ids=["kept", "too large to keep"])
@simulated
async def test_callers_at_once_share_one_reserved_load(world, length):
    budget = Budget(MIB)
    cache = FileCache(budget, "t")
    load = Loader(budget, value="x" * length)
    values = await map_concurrently(lambda _: cache.get_or_load(TEXT, "f", load, size=100), range(16), 16)
    assert [len(value) for value in values] == [length] * 16
    assert (load.reserved, budget.reserved, budget.cache.loading) == ([100], 0, {})
    assert (cache.get(TEXT, "f") is not None) == (length == 5)


@simulated
async def test_a_waiter_takes_over_from_a_loader_that_is_cancelled(world):
    budget = Budget(MIB)
    cache = FileCache(budget, "t")
    load = Loader(budget)

    async def give_up():
        with anyio.move_on_after(0.5):
            await cache.get_or_load(TEXT, "f", load, size=100)

    began = anyio.current_time()
    async with task_group() as tasks:
        tasks.start_soon(give_up)
        await anyio.sleep(0.1)
        values = await map_concurrently(lambda _: cache.get_or_load(TEXT, "f", load, size=100), range(4))
    assert (values, load.reserved) == (["value"] * 4, [100, 100])
    assert anyio.current_time() - began == pytest.approx(1.5)


@simulated
async def test_nobody_waits_for_ever_for_a_loader_that_keeps_retrying(world):
    budget = Budget(MIB)
    cache = FileCache(budget, "t")
    async with task_group() as tasks:
        tasks.start_soon(lambda: cache.get_or_load(TEXT, "f", Loader(budget, 3600), size=1))
        await anyio.sleep(0.1)
        with anyio.fail_after(12):
            assert await cache.get_or_load(TEXT, "f", Loader(budget), size=1) == "value"
        tasks.cancel_scope.cancel()
    assert (budget.reserved, budget.cache.loading) == (0, {})


@simulated
async def test_a_load_waits_only_for_other_loads_and_one_for_a_commit_for_nothing(world):
    budget = Budget(MIB)
    cache = FileCache(budget, "t")
    for share in (budget.requests, budget.buffers, budget.scans, budget.upkeep, budget.queries):
        share.take(share.limit)
    assert await cache.get_or_load(TEXT, "a", Loader(budget), size=MIB) == "value"
    budget.loads.take(budget.loads.limit)
    with pytest.raises(OverloadedError):
        await cache.get_or_load(TEXT, "b", Loader(budget), size=1)
    assert await cache.get_or_load(TEXT, "b", Loader(budget), size=1, waits=False) == "value"


def test_kinds_parts_and_tables_are_kept_apart():
    budget = Budget(MIB)
    cache = FileCache(budget, "t")
    cache.put(TEXT, "f", "value", 1)
    others = [cache.get(Kind("text", len), "f", 1), cache.get(TEXT, "f", 2), FileCache(budget, "u").get(TEXT, "f", 1)]
    assert (cache.get(TEXT, "f", 1), others) == ("value", [None] * 3)
