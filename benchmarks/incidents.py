"""What an incident costs the other requests: two ranks killed under a long queue, and one slow rank."""

import asyncio
import os
import random
import signal
import statistics
import sys
import time
from contextlib import ExitStack

from benchmarks.programs import Server
from benchmarks.rig import Timed, Verdicts, deployed, session

QUEUED = 900
STEP, SLOWDOWN = 0.02, 10  # of the paced engines
RATE, SECONDS = 60, 10  # of the requests to them
ROUNDS = 3


async def time_for_queue(deployment, killed):
    """From the first request to the last answer. The ranks are killed 0.3 s apart once all are queued."""
    pids, requests = [rank["pid"] for rank in deployment.wait_healed()], deployment.total("requests_total")
    async with session() as http:
        began = time.monotonic()
        prompts = ([random.randrange(10, 200) for _ in range(16)] for _ in range(QUEUED))
        answers = asyncio.gather(*(Timed(prompt, 64).run(http, deployment.url) for prompt in prompts))
        while await asyncio.to_thread(deployment.total, "requests_total") < requests + QUEUED:
            await asyncio.sleep(0.05)
        for pid in pids[:killed]:
            assert not answers.done(), "the queue was empty before the kills"
            os.kill(pid, signal.SIGKILL)
            await asyncio.sleep(0.3)
        await answers
    return time.monotonic() - began


def two_kills(verdicts):
    with deployed("--dp", 3, "--max-num-seqs", 8, model=None) as deployment:
        times = [
            [asyncio.run(time_for_queue(deployment, killed)) for killed in (1, 2)] for _ in range(ROUNDS)
        ]
    ratio = statistics.median(two / one for one, two in times)
    rounds = ", ".join(f"{two:.1f} against {one:.1f} s" for one, two in times)
    verdicts.check(
        ratio <= 2, f"{QUEUED} queued, two ranks killed against one: {ratio:.2f}x ({rounds}); at most 2"
    )


async def p99_latency(url, seconds):
    async with session() as http:
        tasks, chance = [], random.Random(0)
        for _ in range(RATE * seconds):
            tasks.append(asyncio.create_task(Timed([chance.randrange(1000)] * 8, 16).run(http, url)))
            await asyncio.sleep(chance.expovariate(RATE))
        latencies = [each.times[-1] - each.sent for each in await asyncio.gather(*tasks)]
    return statistics.quantiles(latencies, n=100)[-1]


def slow_rank(verdicts):
    with ExitStack() as resources:
        command = [sys.executable, "-m", "benchmarks.paced.server", "--interval"]
        servers = [
            resources.enter_context(Server([*command, step])) for step in (STEP, STEP, STEP * SLOWDOWN)
        ]
        urls = [server.wait_ready().url for server in servers]
        two, three = (resources.enter_context(deployed("--attach", ",".join(urls[:n]))) for n in (2, 3))
        began, before = time.monotonic(), asyncio.run(p99_latency(three.url, 2))
        while three.ranks()[2]["health"] != "slow":
            assert time.monotonic() - began < 60, "the slow rank was not detected"
            asyncio.run(p99_latency(three.url, 1))
        detected = time.monotonic() - began
        with_it, without = (asyncio.run(p99_latency(fleet.url, SECONDS)) for fleet in (three, two))
    print(f"the slow rank was detected within {detected:.1f} s; p99 latency until then {before:.2f} s")
    figures = f"{with_it / without:.2f}x ({with_it:.2f} against {without:.2f} s)"
    verdicts.check(
        with_it <= 1.5 * without, f"p99 latency with a slow rank against without: {figures}; at most 1.5"
    )


def main():
    verdicts = Verdicts()
    two_kills(verdicts)
    slow_rank(verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
