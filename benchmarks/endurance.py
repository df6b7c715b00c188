"""Memory and descriptors over 100,000 requests with aborts mixed in, then 2,000 streams open at once."""

import asyncio
import random
import resource

from benchmarks.rig import Timed, Verdicts, deployed, session, until
from harness.deployment import wait_for

REQUESTS = 100_000
SAMPLES = 5
CLIENTS = 32
OPEN_STREAMS = 2000


async def churn(url, count):
    """A fifth of the requests are left after their first token; the rest are streamed or not by turns."""
    numbers = iter(range(count))

    async def client(http):
        for number in numbers:
            leave = number % 5 == 0
            body = {
                "prompt": f"request {random.random()}",
                "max_tokens": 2000 if leave else 2,
                "ignore_eos": True,
                "stream": leave or number % 2 == 0,
            }
            async with http.post(f"{url}/v1/completions", json=body) as response:
                response.raise_for_status()
                await (response.content.readline() if leave else response.read())

    async with session() as http:
        await asyncio.gather(*(client(http) for _ in range(CLIENTS)))


def footprint(deployment):
    wait_for(lambda: not deployment.metric("sequences_open") and not deployment.total("kv_blocks_used"))
    processes = deployment.processes()
    return sum(p.memory_full_info().uss for p in processes) / 1e6, sum(p.num_fds() for p in processes)


async def hold_streams(url):
    """How many streams are open once each has had 100 tokens."""
    streams = [Timed([number % 250] * 4, 8000) for number in range(OPEN_STREAMS)]
    async with session() as http:
        tasks = [asyncio.create_task(stream.run(http, url)) for stream in streams]
        pairs = list(zip(streams, tasks, strict=True))
        await until(lambda: all(len(stream.tokens) >= 100 or task.done() for stream, task in pairs))
        held = sum(task.cancel() for task in tasks)
        await asyncio.wait(tasks)
    return held


def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    verdicts = Verdicts()
    # Small caches, which are full by the first sample: filling them is not a leak.
    with deployed(
        "--dp", 2, "--kv-cache-tokens", 8192, "--host-cache-tokens", 8192, model=None
    ) as deployment:
        samples = []
        for done in range(1, SAMPLES + 1):
            asyncio.run(churn(deployment.url, REQUESTS // SAMPLES))
            samples.append(footprint(deployment))
            print(
                f"{done * REQUESTS // SAMPLES}: {samples[-1][0]:.1f} MB, {samples[-1][1]} descriptors",
                flush=True,
            )
        print(deployment.metric("request_success_total", finished_reason="abort"), "aborted")
    (first_memory, first_files), (memory, files) = samples[0], samples[-1]
    verdicts.check(
        memory <= 1.02 * first_memory, f"private memory {memory / first_memory:.3f}x; at most 1.02"
    )
    verdicts.check(files <= first_files + 2, f"descriptors {first_files} to {files}")

    flags = ["--max-num-seqs", OPEN_STREAMS, "--max-num-batched-tokens", 4096]
    with deployed("--dp", 2, *flags, model=None) as deployment:
        held = asyncio.run(hold_streams(deployment.url))
        footprint(deployment)  # all that they held is freed
    verdicts.check(held == OPEN_STREAMS, f"{held} of {OPEN_STREAMS} streams open and flowing at once")
    verdicts.exit()


if __name__ == "__main__":
    main()
