"""Expert parallelism on Granite: the memory of a rank, the cost of losing one, and the throughput."""

import argparse
import asyncio
import os
import random
import signal
import statistics
import time
import uuid

import psutil

from benchmarks.rig import Timed, Verdicts, deployed, random_prompt, session, throughput, until
from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.checkpoint.model_spec import weight_files

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
CACHES = "--kv-cache-tokens", 8192, "--host-cache-tokens", 0
STREAMS, PROMPT_TOKENS, TOKENS_BEFORE, TOKENS_AFTER = 16, 16, 12, 12
VICTIM = 1


class FaultRuns:
    """Each port has its own rank, so 4 of the 16 streams are on the victim."""

    def __init__(self, deployment, prompts):
        self._deployment, self._prompts = deployment, prompts
        self.answers = []

    async def run(self, disturb):
        """The longest gap of the other ranks' streams, before the disturbance and from then on."""
        urls, salt = self._deployment.urls, uuid.uuid4().hex
        streams = [Timed(prompt, TOKENS_BEFORE + TOKENS_AFTER, cache_salt=salt) for prompt in self._prompts]
        async with session() as http:
            tasks = [asyncio.create_task(each.run(http, urls[n % 4])) for n, each in enumerate(streams)]
            await until(lambda: all(stream.tokens for stream in streams))
            decoding_since = time.monotonic()
            await until(lambda: any(len(stream.tokens) >= TOKENS_BEFORE for stream in streams))
            disturbed_at = time.monotonic()
            others = [n for n in range(STREAMS) if n % 4 != VICTIM]
            await disturb(http, streams[VICTIM::4], tasks[VICTIM::4], [tasks[n] for n in others])
            await asyncio.gather(*(task for task in tasks if not task.cancelled()))
        self.answers += [(n, streams[n].tokens) for n, task in enumerate(tasks) if not task.cancelled()]
        gaps = [pair for n in others for pair in zip(streams[n].times[1:], streams[n].gaps, strict=True)]
        before = max(gap for end, gap in gaps if decoding_since < end - gap and end <= disturbed_at)
        return before, max(gap for end, gap in gaps if end > disturbed_at)

    async def recompute(self, http, streams, tasks, others):
        """No fault: the other ranks get the victim's requests as new ones."""
        for task in tasks:
            task.cancel()
        urls = [url for rank, url in enumerate(self._deployment.urls) if rank != VICTIM]
        fresh = [Timed(random_prompt(PROMPT_TOKENS + len(each.tokens)), TOKENS_AFTER) for each in streams]
        await asyncio.gather(*(each.run(http, urls[n % 3]) for n, each in enumerate(fresh)))

    async def kill(self, http, streams, tasks, others):
        os.kill(self.pid, signal.SIGKILL)

    async def freeze(self, http, streams, tasks, others):
        """It stays frozen until the others have ended, so nothing is recomputed while their gaps count."""
        os.kill(self.pid, signal.SIGSTOP)
        await asyncio.gather(*others)
        os.kill(self.pid, signal.SIGKILL)

    def measure(self, disturb):
        self.pid = self._deployment.wait_healed()[VICTIM]["pid"]
        return asyncio.run(self.run(disturb))


async def answers_of(url, prompts):
    async with session() as http:
        streams = [Timed(prompt, TOKENS_BEFORE + TOKENS_AFTER).run(http, url) for prompt in prompts]
        return [stream.tokens for stream in await asyncio.gather(*streams)]


def mapped_weights(pid):
    return sum(each.size for each in psutil.Process(pid).memory_maps() if each.path.endswith(".safetensors"))


def faults(model, rounds, verdicts):
    prompts = [random_prompt(PROMPT_TOKENS, random.Random(n)) for n in range(STREAMS)]
    with deployed("--dp", 1, "--tp", len(os.sched_getaffinity(0)), *CACHES, model=model) as deployment:
        expected = asyncio.run(answers_of(deployment.url, prompts))
    flags = "--dp", 4, "--enable-expert-parallel", "--multi-api-server", "--stall-timeout", 600
    with deployed(*flags, *CACHES, model=model) as deployment:
        size = sum(file.stat().st_size for file in weight_files(model))
        mapped = max(mapped_weights(rank["pid"]) for rank in deployment.ranks())
        text = f"a rank maps {mapped / 1e9:.2f} of the model's {size / 1e9:.2f} GB: {mapped / size:.1%}"
        verdicts.check(mapped <= 0.6 * size, f"{text}; at most 60%")
        os.sync()
        runs = FaultRuns(deployment, prompts)
        for _ in range(rounds):
            (_, recomputing), (_, killed), (usual, frozen) = map(
                runs.measure, (runs.recompute, runs.kill, runs.freeze)
            )
            for text, gap, baseline in (
                (
                    f"killed: longest gap {killed:.2f} s, recomputing alone {recomputing:.2f} s",
                    killed,
                    recomputing,
                ),
                (f"frozen: longest gap {frozen:.2f} s, before that {usual:.2f} s", frozen, usual),
            ):
                verdicts.check(gap <= baseline + 0.5, f"{text}: {gap - baseline:+.2f} s; at most +0.5")
        changed = sum(tokens != expected[n] for n, tokens in runs.answers)
        verdicts.check(not changed, f"{changed} of {len(runs.answers)} answers differ from one rank's")
        restarts = [rank["restarts"] for rank in deployment.wait_healed()]
        verdicts.check(sum(restarts) == restarts[VICTIM] == 2 * rounds, f"restarts by rank: {restarts}")


def idle_share(deployment, seconds=3):
    ranks = [psutil.Process(rank["pid"]) for rank in deployment.ranks()]
    before = [sum(rank.cpu_times()[:2]) for rank in ranks]
    time.sleep(seconds)
    return max(sum(rank.cpu_times()[:2]) - used for rank, used in zip(ranks, before, strict=True)) / seconds


def speed(model, rounds, verdicts):
    """Both deployments stay up and take turns."""
    flags = "--dp", 2, "--tp", max(len(os.sched_getaffinity(0)) // 2, 1), *CACHES
    with (
        deployed(*flags, "--enable-expert-parallel", "--expert-replicas", 1, model=model) as shared,
        deployed(*flags, model=model) as full,
    ):
        os.sync()  # or the kernel writes the packed weights to disk during the first round
        idle = [idle_share(deployment) for deployment in (shared, full)]
        print(f"an idle rank uses {idle[0]:.1%} of a core, and a full replica {idle[1]:.1%}")
        rates = {shared: [], full: []}
        for number in range(rounds):
            for deployment in (shared, full)[:: -1 if number % 2 else 1]:
                rates[deployment].append(asyncio.run(throughput(deployment.url, STREAMS, 128, 128)))
    pairs = list(zip(rates[shared], rates[full], strict=True))
    ratio = statistics.median(ours / theirs for ours, theirs in pairs)
    figures = ", ".join(f"{ours:.1f} against {theirs:.1f} tok/s" for ours, theirs in pairs)
    verdicts.check(
        ratio >= 0.8, f"one copy against two full replicas: {ratio:.2f}x ({figures}); at least 0.8"
    )


def main():
    parts = {"faults": faults, "speed": speed}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=parts, default=list(parts))
    parser.add_argument("--rounds", type=int, default=3)
    args, verdicts = parser.parse_args(), Verdicts()
    model = fetch_model(GRANITE, "main")
    for name in args.parts:
        parts[name](model, args.rounds, verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
