"""What splitting prefill from decode does to streams, and what moving KV costs against computing it."""

import asyncio
import statistics
import time

import numpy as np

from benchmarks.rig import Timed, Verdicts, deployed, random_prompt, session, until

LONG_PROMPT = 1024
STREAMS = 8
STREAM_TOKENS = 256
ARRIVALS = 4
ARRIVAL_INTERVAL = 2.5
ROUNDS = 3
SPLIT = ["--prefill", 1, "--decode", 1]


async def interrupted_streams(url):
    """The p99 gap between the streams' tokens, and output tokens per second over all requests."""
    async with session() as http:

        async def arrive(number):
            await asyncio.sleep(number * ARRIVAL_INTERVAL)
            return await Timed(random_prompt(LONG_PROMPT), 8).run(http, url)

        began = time.monotonic()
        streams = [Timed(random_prompt(32), STREAM_TOKENS) for _ in range(STREAMS)]
        streaming = asyncio.gather(*(stream.run(http, url) for stream in streams))
        await until(lambda: all(stream.tokens for stream in streams))
        arrivals = await asyncio.gather(*map(arrive, range(ARRIVALS)))
        await streaming
    rate = sum(len(each.tokens) for each in streams + arrivals) / (time.monotonic() - began)
    return np.percentile([gap for stream in streams for gap in stream.gaps], 99), rate


async def ask(url, prompt, max_tokens):
    async with session() as http:
        return await Timed(prompt, max_tokens).run(http, url)


def moving_share(deployment):
    """The move falls between the first two tokens; a usual gap is taken off."""
    shares = []
    for _ in range(ROUNDS):
        received = deployment.total("received_tokens")
        answer = asyncio.run(ask(deployment.url, random_prompt(LONG_PROMPT), 8))
        assert deployment.total("received_tokens") == received + LONG_PROMPT
        shares.append((answer.gaps[0] - statistics.median(answer.gaps[1:]), answer.times[0] - answer.sent))
    return shares


def restoring_share(deployment):
    """Two prompts push each other out of the pool. The time includes computing one last token."""

    def first_token(prompt):
        answer = asyncio.run(ask(deployment.url, prompt, 1))
        return answer.times[0] - answer.sent

    prompts = [random_prompt(LONG_PROMPT + 1) for _ in range(2)]
    computing = min(map(first_token, prompts))
    shares = []
    for number in range(ROUNDS):
        shares.append((first_token(prompts[number % 2]), computing))
    assert deployment.total("restored_tokens") >= ROUNDS * (LONG_PROMPT - 32)
    return shares


def main():
    verdicts = Verdicts()

    def check_share(name, shares):
        seconds, computing = (statistics.median(column) for column in zip(*shares, strict=True))
        text = f"{name}: {seconds * 1e3:.0f} ms against {computing:.2f} s, {seconds / computing:.1%}"
        verdicts.check(seconds <= 0.05 * computing, f"{text}; at most 5%")

    with deployed(*SPLIT) as split, deployed("--dp", 2) as mixed:
        (split_gap, split_rate), (gap, rate) = (
            asyncio.run(interrupted_streams(d.url)) for d in (split, mixed)
        )
        text = (
            f"p99 gap {split_gap * 1e3:.0f} ms against {gap * 1e3:.0f} ms mixed: {gap / split_gap:.1f}x lower"
        )
        verdicts.check(gap >= 3 * split_gap, f"{text}; at least 3")
        print(f"throughput {split_rate / rate:.2f}x ({split_rate:.0f} against {rate:.0f} tok/s)")
    secret = {"FD_DP_CLUSTER_SECRET": "for this benchmark only"}
    # The cache holds as many prompts as there are rounds, so the second set finds its pages in use already.
    cache = ["--kv-cache-tokens", ROUNDS * (LONG_PROMPT + 16), "--host-cache-tokens", 0]
    for name, protocol, env in (("ipc", "ipc", {}), ("tcp", "tcp", {}), ("encrypted tcp", "tcp", secret)):
        with deployed(*SPLIT, *cache, "--cache-transfer-protocol", protocol, env=env) as split:
            check_share(f"moving over {name}, into untouched memory", moving_share(split))
            check_share(f"moving over {name}, into a full cache", moving_share(split))
    with deployed("--dp", 1, "--kv-cache-tokens", LONG_PROMPT + 16, "--host-cache-tokens", 4096) as small:
        check_share("restoring from the host tier", restoring_share(small))
    verdicts.exit()


if __name__ == "__main__":
    main()
