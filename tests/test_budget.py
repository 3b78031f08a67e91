import anyio
import pytest

from rtd.budget import Budget
from rtd.errors import OverloadedError
from rtd.tasks import task_group
from tests.simulation.world import simulated


@simulated
async def test_room_is_granted_in_order_so_small_requests_cannot_starve_a_large_one(world):
    share, granted = Budget(1000).buffers, []

    async def reserve(size):
        with await share.reserve(size):
            granted.append(size)
            await anyio.sleep(1)

    async with task_group() as tasks:
        for size in (300, 400, 1):
            tasks.start_soon(reserve, size)
    assert (granted, share.used, share.stalls) == ([300, 400, 1], 0, 2)


@simulated
async def test_a_long_wait_is_refused_by_name_and_asks_for_relief_first(world):
    share, asked = Budget(1000, wait_s=3).buffers, []
    share.on_pressure = lambda: asked.append(share.contended)
    share.take(400)
    began = anyio.current_time()
    with pytest.raises(OverloadedError, match="uncommitted rows"):
        await share.reserve(1)
    assert anyio.current_time() - began == pytest.approx(3)
    assert (asked, share.contended, share.used) == ([True], False, 400)


@simulated
async def test_a_waiter_who_leaves_lets_the_next_one_in(world):
    share = Budget(1000).buffers
    share.take(300)

    async def give_up():
        with anyio.move_on_after(1):
            await share.reserve(400)

    async with task_group() as tasks:
        tasks.start_soon(give_up)
        await anyio.sleep(0.5)
        await share.reserve(100)
    assert share.used == 400


@simulated
async def test_work_larger_than_its_share_runs_alone_and_upkeep_never_gives_up(world):
    share = Budget(1000, wait_s=1).upkeep
    with await share.reserve(10_000), anyio.move_on_after(3600) as waiting:
        assert share.used == share.limit
        await share.reserve(1)
    assert (waiting.cancelled_caught, share.used) == (True, 0)


def test_the_cache_gives_way_least_recently_used_first():
    budget = Budget(1000)
    for key in "abc":
        budget.cache.put(key, key, 250)
    budget.cache.get("a")
    budget.cache.put("too large", "x", 751)
    with budget.buffers.take(400):
        assert [budget.cache.get(key) for key in ("a", "b", "c", "too large")] == ["a", None, "c", None]
        assert budget.reserved + budget.cache.used <= budget.total


def test_releasing_twice_gives_back_once():
    budget = Budget(1000)
    budget.scans.take(10)
    with budget.scans.take(50) as reservation:
        reservation.release()
    assert budget.reserved == 10


def test_spare_values_take_only_free_room_and_go_first():
    budget = Budget(1000)
    budget.cache.put("needed", 1, 400)
    for key in ("a", "b", "c"):
        budget.cache.put(key, key, 150, spare=True)
    budget.cache.put("too large", "x", 351, spare=True)
    assert [budget.cache.get(key) for key in ("a", "b", "c", "too large")] == [None, "b", "c", None]
    with budget.buffers.take(550):
        assert [budget.cache.get(key) for key in ("needed", "b", "c")] == [1, None, None]
    assert (budget.cache.used, budget.cache.spare_room) == (400, 350)


@pytest.mark.parametrize(("tables", "looks_max"), [(1, 10), (200, 1000)])
@simulated
async def test_stuck_waiters_cost_others_a_few_looks_for_each_table(world, tables, looks_max):
    share = Budget(1000).buffers
    share.take(350)
    looks = []
    checks = [lambda: looks.append(1) or True for _ in range(tables)]
    async with task_group() as tasks:
        for number in range(200):
            tasks.start_soon(share.reserve, 100, checks[number % tables])
        await anyio.sleep(1)
        looks.clear()
        (await share.reserve(10)).release()
        await anyio.sleep(1)
        tasks.cancel_scope.cancel()
    assert len(looks) <= looks_max
    assert not share.contended
