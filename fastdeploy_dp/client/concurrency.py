"""Runs coroutines: many at a time, or one from code that is not async."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from typing import Any, TypeVar

T = TypeVar("T")


async def for_each(items: Iterable[T], work: Callable[[T], Awaitable[None]], concurrency: int) -> None:
    """Runs `work` on each item, `concurrency` at a time, reading `items` lazily.

    The first exception cancels all other work, and is raised.
    """
    shared = iter(items)

    async def worker() -> None:
        for item in shared:
            await work(item)

    workers = [asyncio.create_task(worker()) for _ in range(concurrency)]
    try:
        await asyncio.gather(*workers)
    finally:
        for task in workers:
            task.cancel()
        await asyncio.gather(*workers, return_exceptions=True)


def run_blocking(work: Coroutine[Any, Any, T]) -> T:
    """Runs `work` on its own event loop and thread, because a notebook's thread already runs a loop."""
    loop = asyncio.new_event_loop()
    task = loop.create_task(work)

    def run() -> T:
        try:
            return loop.run_until_complete(task)
        finally:
            loop.run_until_complete(loop.shutdown_default_executor())
            loop.close()

    with ThreadPoolExecutor(1) as thread:
        try:
            running = thread.submit(run)
            # An endless wait would miss a Ctrl-C that arrives just as it begins.
            while not wait([running], timeout=0.2).done:
                pass
            return running.result()
        finally:
            # After Ctrl-C, cancelling closes the connections, so that the servers abort the requests.
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(task.cancel)
