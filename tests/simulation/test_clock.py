"""The simulated event loop replays a run, whatever the addresses of its tasks."""

import anyio

from tests.simulation.clock import run_in_virtual_time


def test_tasks_that_are_cancelled_together_wake_in_the_order_of_their_creation():
    woken = []

    async def wait(number):
        try:
            with anyio.move_on_after(10 if number % 2 else None):
                await anyio.sleep_forever()
        finally:
            woken.append(number)

    async def cancel_a_crowd():
        async with anyio.create_task_group() as tasks:
            for number in range(100):
                tasks.start_soon(wait, number)
            await anyio.sleep(1)
            tasks.cancel_scope.cancel()

    run_in_virtual_time(cancel_a_crowd())
    assert woken == [*range(100)]
