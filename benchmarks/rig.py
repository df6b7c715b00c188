"""What the benchmarks share: a deployment to measure, and timed streams."""

import asyncio
import json
import random
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

import aiohttp

from fastdeploy_dp import Config
from harness.deployment import ROOT, Deployment
from harness.tiny_models import write_tiny_model

REAL_MODEL = Config().model


@contextmanager
def deployed(*flags, model=REAL_MODEL, env=None, root=ROOT):
    """With `model` None, a tiny random one. With an empty one, the flags name the models.

    Speculation is off unless the flags ask for it, since random prompts make a model repeat itself.
    """
    if root == ROOT and {"--engine", "--attach", "--speculative-tokens"}.isdisjoint(flags):
        flags = "--speculative-tokens", 0, *flags
    with tempfile.TemporaryDirectory() as scratch:
        model = write_tiny_model(Path(scratch, "tiny")) if model is None else model
        deployment = Deployment(
            Path(scratch, "run"), model, *flags, env={"PYTHONPATH": "", **(env or {})}, root=root
        )
        try:
            yield deployment.wait_ready(900)
        finally:
            deployment.close()


def session():
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(sock_read=900)
    )


def random_prompt(length, generator=random):
    return [generator.randrange(1000, 40_000) for _ in range(length)]


@dataclass
class Timed:
    """One greedy stream. The fields fill while `run` is under way."""

    prompt: list
    max_tokens: int
    rank: int | None = None
    sent: float = 0.0
    tokens: list = field(default_factory=list)
    times: list = field(default_factory=list)
    cache_salt: str | None = None

    async def run(self, http, url):
        body = {"prompt": self.prompt, "max_tokens": self.max_tokens, "temperature": 0}
        body |= {"cache_salt": self.cache_salt} if self.cache_salt else {}
        self.sent = time.monotonic()
        async with http.post(
            f"{url}/v1/completions",
            json={**body, "ignore_eos": True, "stream": True, "return_token_ids": True},
        ) as response:
            response.raise_for_status()
            self.rank = int(response.headers.get("x-dp-rank", -1))
            async for line in response.content:
                if line.startswith(b"data: {") and (choices := json.loads(line[6:])["choices"]):
                    self.tokens += choices[0]["token_ids"]
                    self.times.append(time.monotonic())
        assert len(self.tokens) == self.max_tokens
        return self

    @property
    def gaps(self):
        return [later - earlier for earlier, later in zip(self.times, self.times[1:], strict=False)]


async def until(condition, timeout=600):
    deadline = time.monotonic() + timeout
    while not condition():
        assert time.monotonic() < deadline
        await asyncio.sleep(0.005)


async def throughput(url, streams, prompt_tokens, output_tokens):
    """Output tokens per second over one wave of streams, prefill included."""
    async with session() as http:
        began = time.monotonic()
        await asyncio.gather(
            *(Timed(random_prompt(prompt_tokens), output_tokens).run(http, url) for _ in range(streams))
        )
    return streams * output_tokens / (time.monotonic() - began)


class Verdicts:
    """Prints each figure beside its target; `exit` is nonzero if one was missed."""

    def __init__(self):
        self._missed = False

    def check(self, met, text):
        self._missed |= not met
        print(f"{'met   ' if met else 'MISSED'} {text}", flush=True)

    def exit(self):
        sys.exit(self._missed)
