"""Running things side by side."""

import asyncio
from collections.abc import Awaitable


async def first_of(*jobs: Awaitable[object]) -> None:
    """Return, or raise, as the first job to end does, once the others have been cancelled."""
    tasks = [asyncio.ensure_future(job) for job in jobs]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
    for task in done:
        task.result()
