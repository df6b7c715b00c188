"""Sends a workload at a fixed concurrency or arrival rate."""

import asyncio
import random
import time
from collections.abc import Callable, Iterator
from contextlib import suppress

from fastdeploy_dp.client.bench.workloads import Conversation, Workload
from fastdeploy_dp.client.stream_client import StreamClient
from fastdeploy_dp.client.stream_record import StreamRecord


async def run_workload(
    client: StreamClient,
    workload: Workload,
    *,
    concurrency: int,
    rate: float | None = None,
    on_end: Callable[[StreamRecord], None] = lambda record: None,
) -> list[StreamRecord]:
    """Runs `concurrency` conversations at a time, and returns a record of each request.

    With `rate`, in requests per second, conversations start at random times, and `concurrency` is only an
    upper limit.
    """
    records = []

    async def converse(conversation: Conversation, due: float | None) -> None:
        body = next(conversation)
        with suppress(StopIteration):
            while True:
                record = await client.stream(workload.path, body)
                # Measure from when the request was due, not from when it was sent. Otherwise an overloaded
                # server, by delaying our requests, would hide its own latency (coordinated omission).
                record.began, due = min(record.began, due or record.began), None
                records.append(record)
                on_end(record)
                if record.failure:
                    return
                body = conversation.send(record.text)

    async def user() -> None:
        for conversation in conversations:
            due = next(schedule) if schedule else None
            if due:
                await asyncio.sleep(due - time.monotonic())
            await converse(conversation, due)

    conversations = workload.conversations()
    schedule = _arrivals(rate / workload.requests_per_conversation, workload.seed) if rate else None
    await asyncio.gather(*(user() for _ in range(min(concurrency, workload.requests))))
    return records


def _arrivals(rate: float, seed: int) -> Iterator[float]:
    """Arrival times of a Poisson process, starting now."""
    rng, due = random.Random(seed), time.monotonic()
    while True:
        yield due
        due += rng.expovariate(rate)
