"""Tests for the timeout that several tasks share."""

import asyncio

from callwright.http_client.timeouts import SharedTimeout


async def wait_forever(shared_timeout):
    with shared_timeout:
        await asyncio.Event().wait()


def test_each_task_expires_and_an_external_cancellation_is_preserved():
    async def run_tasks():
        shared_timeout = SharedTimeout(0.02)
        with shared_timeout:  # This starts the timer, which must not cancel this task later.
            await asyncio.sleep(0)
        tasks = [asyncio.create_task(wait_forever(shared_timeout)) for _ in range(2)]
        await asyncio.sleep(0)
        tasks[0].cancel()
        await asyncio.sleep(0.01)
        tasks.append(asyncio.create_task(wait_forever(shared_timeout)))
        errors = await asyncio.gather(*tasks, return_exceptions=True)
        return [type(error) for error in errors], tasks[1].cancelling()

    error_types, cancel_count = asyncio.run(run_tasks())
    assert error_types == [asyncio.CancelledError, TimeoutError, TimeoutError]
    assert cancel_count == 0
