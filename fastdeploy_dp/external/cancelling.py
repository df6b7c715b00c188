"""Cancels tasks that wait for an engine."""

import asyncio
from collections.abc import Iterable
from typing import Any


async def cancel_all(tasks: Iterable["asyncio.Task[Any]"]) -> None:
    """It repeats, since `wait_for` before Python 3.12 loses a cancellation that comes as its wait ends."""
    given = list(tasks)
    while pending := [task for task in given if not task.done()]:
        for task in pending:
            task.cancel()
        await asyncio.wait(pending, timeout=0.5)
    await asyncio.gather(*given, return_exceptions=True)
