"""Sends a workload at a fixed concurrency or arrival rate."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from fastdeploy_dp.client.reception import Reception
from fastdeploy_dp.client.streams import StreamClient
from fastdeploy_dp.client.workloads import Conversation, Workload


async def run_workload(
    client: StreamClient,
    workload: Workload,
    *,
    concurrency: int,
    rate: float | None = None,
    on_end: Callable[[Reception], None] = lambda reception: None,
) -> list[Reception]:
    """Keeps `concurrency` conversations going; with a `rate`, in requests per second, at most that many."""
    receptions = []

    async def converse(conversation: Conversation, due: float | None) -> None:
        body = next(conversation)
        with suppress(StopIteration):
            while True:
                reception = await client.stream(workload.path, body)
                # If it was sent late, that is part of its wait: else an overload would hide itself.
                reception.began, due = min(reception.began, due or reception.began), None
                receptions.append(reception)
                on_end(reception)
                if reception.failure:
                    return
                body = conversation.send(reception.text)

    async def user() -> None:
        for conversation in conversations:
            due = next(schedule) if schedule else None
            if due:
                await asyncio.sleep(due - time.monotonic())
            await converse(conversation, due)

    conversations = workload.conversations()
    schedule = _arrivals(rate / workload.requests_per_conversation, workload.seed) if rate else None
    await asyncio.gather(*(user() for _ in range(min(concurrency, workload.requests))))
    return receptions


def _arrivals(rate: float, seed: int) -> Iterator[float]:
    """The times of a Poisson process that begins now."""
    draws, due = random.Random(seed), time.monotonic()
    while True:
        yield due
        due += draws.expovariate(rate)
