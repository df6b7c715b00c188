"""The queue under overload, with one rank on one core. Another is for the API server and the clients."""

import argparse
import asyncio
import json
import os
import random
import shutil
import statistics
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from pathlib import Path

import aiohttp

from benchmarks.programs import LLAMA_SERVER, VLLM
from benchmarks.rig import REAL_MODEL, Verdicts, deployed, session, until
from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.ipc.counters import Column
from harness.gguf_file import write_gguf
from harness.tiny_models import AGENT_MODEL, write_tiny_model
from tests.simulation.world import World

PLACES, FLOOD = 8, 64
KEYS = {name: f"key-of-{name}-0123456789" for name in "ab"}
CONVERSATIONS, HISTORY_TOKENS, KV_TOKENS = 8, 448, 2048  # they grow, to twice the cache on average


def write_small_model(folder):
    """It has 3 million random weights, so one core is about as quick as a GPU is with a real model."""
    sizes = {"hidden_size": 256, "intermediate_size": 768, "num_hidden_layers": 4, "head_dim": 64}
    write_tiny_model(folder, **sizes, vocab_size=550, bos_token_id=544, eos_token_id=545)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(AGENT_MODEL / name, folder)
    return folder


def random_prompt(length):
    return random.choices(range(32, 127), k=length)


class Clients:
    def __init__(self, http, url):
        self._http, self._url = http, url
        self.tokens = dict.fromkeys(KEYS, 0)  # a prompt's count when its first token comes

    async def ask(self, name, prompt, max_tokens):
        """Returns the seconds until the first token."""
        body = {
            "prompt": prompt,
            "max_tokens": max_tokens,
            "temperature": 0,
            "logit_bias": {"32": 100},  # ASCII; llama-server fails an answer that is not UTF-8
            "ignore_eos": True,
            "stream": True,
        }
        sent, first = time.monotonic(), None
        headers = {"authorization": f"Bearer {KEYS[name]}"}
        async with self._http.post(f"{self._url}/v1/completions", json=body, headers=headers) as response:
            response.raise_for_status()
            async for line in response.content:
                assert not line.startswith(b'data: {"error"'), line
                if line.startswith(b"data: {"):
                    self.tokens[name] += 1 + len(prompt) * (first is None)
                    first = first or time.monotonic() - sent
        return first

    async def repeat(self, name, max_tokens):
        while True:
            await self.ask(name, random_prompt(16), random.randint(max_tokens // 2, max_tokens * 3 // 2))

    async def rates(self, during):
        """Tokens per second for each key name, and the result of `during`."""
        before, began = dict(self.tokens), time.monotonic()
        result = await during
        return {n: (self.tokens[n] - before[n]) / (time.monotonic() - began) for n in KEYS}, result

    async def short_requests(self, seconds):
        end, waits = time.monotonic() + seconds, []
        while time.monotonic() < end:
            waits.append(await self.ask("b", random_prompt(8), 2))
            await asyncio.sleep(random.uniform(0.5, 1))
        return waits


@asynccontextmanager
async def running(loops):
    tasks = [asyncio.create_task(loop) for loop in loops]
    yield
    for task in tasks:
        task.result() if task.done() else task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


def p99(values):
    return statistics.quantiles(values, n=100, method="inclusive")[-1]


async def fairness(url, seconds, verdicts):
    async with session() as http:
        clients = Clients(http, url)
        async with running(clients.repeat("a", 256) for _ in range(PLACES - 1)):
            await asyncio.sleep(4)
            usual = await clients.short_requests(seconds)
        async with running(clients.repeat("a", 256) for _ in range(FLOOD)):
            await asyncio.sleep(4)
            alone, shared, flooded = 0, 0, []
            for _ in range(3):
                alone += (await clients.rates(asyncio.sleep(seconds / 3)))[0]["a"]
                rates, waits = await clients.rates(clients.short_requests(seconds / 3))
                shared, flooded = shared + rates["a"], flooded + waits
        ratio, times = p99(flooded) / p99(usual), f"{p99(flooded):.3f} against {p99(usual):.3f} s"
        times += f"; the median is {statistics.median(flooded) / statistics.median(usual):.2f}x"
        verdicts.check(ratio <= 2, f"p99 first token beside a flood: {ratio:.2f}x ({times}); at most 2")
        verdicts.check(
            shared / alone >= 0.9,
            f"the flood keeps {shared / alone:.2f} of {alone / 3:.0f} tok/s; at least 0.9",
        )
        async with running(
            clients.repeat(n, tokens) for n, tokens in (("a", 24), ("b", 48)) for _ in range(FLOOD)
        ):
            await asyncio.sleep(4)
            rates, _ = await clients.rates(asyncio.sleep(1.5 * seconds))
        ratio = rates["a"] / rates["b"]
        verdicts.check(
            abs(ratio / 2 - 1) <= 0.1, f"two floods with weights 2 and 1: {ratio:.2f} to 1; within 10%"
        )


async def one_key(url, seconds):
    """The tokens per second of many short answers, and the median first token of an idle deployment."""
    async with session() as http:
        clients = Clients(http, url)
        await asyncio.sleep(2)  # the other deployment's engine, on the same core, may still be busy
        idle = statistics.median([await clients.ask("a", random_prompt(8), 1) for _ in range(25)])
        async with running(clients.repeat("a", 20) for _ in range(4 * PLACES)):
            return (await clients.rates(asyncio.sleep(seconds)))[0]["a"], idle


async def turns_per_second(url, seconds):
    """Also returns how many failed, as when llama-server's context overflows. Those are sent again."""
    async with session() as http:
        clients, turns = Clients(http, url), Counter()

        async def converse():
            while True:
                history = random_prompt(HISTORY_TOKENS)
                while len(history) < HISTORY_TOKENS + 10 * 12:
                    try:
                        await clients.ask("a", history, 8)
                        history += random_prompt(12)
                        turns["finished"] += 1
                    except (AssertionError, aiohttp.ClientError):
                        turns["failed"] += 1
                    await asyncio.sleep(random.uniform(0, 0.2))  # a tool runs

        async with running(converse() for _ in range(CONVERSATIONS)):
            await until(lambda: turns.total() >= CONVERSATIONS + 4)
            before = turns["finished"]
            await asyncio.sleep(seconds)
            return (turns["finished"] - before) / seconds, turns["failed"]


def decision_seconds(waiting):
    """The real dispatcher before simulated ranks: one job ends, the next starts, and a new one arrives."""
    world = World("one rank", dp=8, max_num_seqs=8)
    dispatcher = world.api_servers[0].dispatcher
    for _ in range(64 + waiting):
        world.request(100)
    began = time.process_time()
    for number in range(2000):
        dispatcher.finish(next(iter(dispatcher.links[number % 8].jobs.values())), Column.ENDED_STOP)
        world.request(100)
    return (time.process_time() - began) / 2000


def three_models(args, scratch, verdicts):
    """Six users each ask one of them at random, again and again."""
    file = write_gguf(fetch_model(REAL_MODEL, "main"), scratch / "third.gguf", "q8_0")
    llama = {"model": str(file), "engine": "llama", "engine_bin": LLAMA_SERVER.find(args)}
    entries = [{"model": REAL_MODEL}, {"model": "HuggingFaceTB/SmolLM2-360M-Instruct"}, llama]
    models = [entry | {"served_model_name": name} for name, entry in zip("abc", entries, strict=True)]
    cores, end, waits = sorted(os.sched_getaffinity(0))[:2], time.monotonic() + 3 * args.seconds, []
    (config := scratch / "models.yaml").write_text(
        json.dumps({"min_dp": 0, "dp": 2, "device_ids": cores, "models": models})
    )

    def user(deployment):
        while (began := time.monotonic()) < end:
            chat = {
                "model": random.choice("abc"),
                "messages": [{"role": "user", "content": "Name a colour."}],
            }
            deployment.stream("/v1/chat/completions", **chat, max_tokens=8, temperature=0).whole()
            waits.append(time.monotonic() - began)

    with deployed("--config", config, model="") as deployment, ThreadPoolExecutor() as pool:
        errors = [each.exception() for each in [pool.submit(user, deployment) for _ in range(6)]]
        turns = deployment.output.count("makes way for")
    text = f"{len(waits)} requests, the longest {max(waits):.0f} s; a device changed hands {turns} times"
    verdicts.check(not any(errors), f"three models on two cores: {sum(map(bool, errors))} failed of {text}")


def engine_options(args, scratch):
    """Its flags, those that give it a KV cache of KV_TOKENS and no other, and the arguments of `deployed`."""
    model = write_small_model(scratch / "small") if args.small else fetch_model(REAL_MODEL, "main")
    if args.engine == "llama":
        file = write_gguf(model, scratch / "model.gguf", "q8_0")
        flags = ["--engine", "llama", "--engine-bin", LLAMA_SERVER.find(args)]
        return flags, ["--engine-args", f"--ctx-size {KV_TOKENS}"], {"model": file}
    if args.engine == "vllm":
        flags = ["--engine", "vllm", "--engine-bin", VLLM.find(args), "--max-model-len", 1024]
        flags += ["--engine-args", "--enforce-eager --dtype float32"]
        small = [
            "--engine-args",
            f"--enforce-eager --dtype float32 --block-size 32 --num-gpu-blocks-override {KV_TOKENS // 32}",
        ]
        return flags, small, {"model": model, "env": {"VLLM_CPU_KVCACHE_SPACE": "1", "DO_NOT_TRACK": "1"}}
    return [], ["--kv-cache-tokens", KV_TOKENS, "--host-cache-tokens", 0], {"model": model}


def compare(args, flags, small, options, verdicts):
    if "one-key" in args.rows:
        with deployed(*flags, **options) as ours, deployed(*flags, **options, root=args.baseline) as theirs:
            rounds = [
                {d: asyncio.run(one_key(d.url, args.seconds / 4)) for d in (ours, theirs)[:: (-1) ** n]}
                for n in range(4)
            ]
        speed, idle = (
            statistics.median(each[ours][n] / each[theirs][n] for each in rounds) for n in range(2)
        )
        verdicts.check(speed >= 0.97, f"one key's throughput: {speed:.2f}x; at least 0.97")
        verdicts.check(idle <= 1, f"an idle deployment's first token: {idle:.2f}x; at most 1")
    if "conversations" in args.rows:
        results = []
        for root in ({}, {"root": args.baseline}):
            with deployed(*flags, *small, **options, **root) as deployment:
                results.append(asyncio.run(turns_per_second(deployment.url, 1.5 * args.seconds)))
        (ours, failed), (theirs, they_failed) = results
        text = f"{ours:.2f} against {theirs:.2f} turns/s, and {failed} against {they_failed} failed"
        verdicts.check(
            ours >= 1.3 * theirs and ours and not failed,
            f"conversations of twice the KV cache: {text}; at least 1.3x",
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--engine", choices=["paddle", "llama", "vllm"], default="paddle")
    parser.add_argument(
        "--baseline", type=Path, help="a checkout without the queue, for one-key and conversations"
    )
    rows = ["decisions", "fairness", "small-cache", "one-key", "conversations", "models"]
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--small", action="store_true", help=f"use a small random model, not {REAL_MODEL}")
    parser.add_argument("--seconds", type=float, default=60)
    LLAMA_SERVER.add_flag(parser)
    VLLM.add_flag(parser)
    args, verdicts = parser.parse_args(), Verdicts()
    if "decisions" in args.rows:
        rounds = [(decision_seconds(4000), decision_seconds(400)) for _ in range(5)]
        ratio, text = statistics.median(a / b for a, b in rounds), f"{rounds[-1][0] * 1e6:.0f} µs"
        verdicts.check(ratio <= 1.1, f"a decision with 4,000 waiting: {ratio:.2f}x that with 400 ({text})")
    with tempfile.TemporaryDirectory() as scratch:
        (keys := Path(scratch, "keys")).write_text("".join(f"{name} {key}\n" for name, key in KEYS.items()))
        flags, small, options = engine_options(args, Path(scratch))
        flags += ["--dp", 1, "--api-key-file", keys]
        limited = [*flags, "--max-num-seqs", PLACES]
        if "fairness" in args.rows:
            with deployed(*limited, "--key-weights", "a=2", **options) as deployment:
                asyncio.run(fairness(deployment.url, args.seconds, verdicts))
        if "small-cache" in args.rows:
            with deployed(*flags, *small, "--key-weights", "a=2", **options) as deployment:
                asyncio.run(fairness(deployment.url, args.seconds, verdicts))
        if "models" in args.rows:
            three_models(args, Path(scratch), verdicts)
        if args.baseline:
            compare(args, limited, small, options, verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
