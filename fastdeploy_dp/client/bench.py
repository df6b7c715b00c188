"""The load generator behind `bench`: makes requests from a seed, sends them, and sums up their streams.

A failed stream counts only towards the number of requests, the failures and the total duration.
"""

import asyncio
import random
import time
from collections import Counter
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np

from fastdeploy_dp.client.concurrency import for_each
from fastdeploy_dp.client.streams import StreamClient, StreamRecord
from fastdeploy_dp.ipc.openai_wire import CHAT, COMPLETIONS

WorkloadKind = Literal["random", "shared-prefix", "multi-turn"]
Api = Literal["completions", "chat"]
Body = dict[str, object]
# Yields request bodies. The caller passes the text of each response back with `send`.
Conversation = Generator[Body, str, None]

# These words are so common that most tokenizers encode each as one token.
_WORDS = """
the of and to in is that for it as with was on be by at this have from or one had not but what all were when
we there can an your which their said if do will each about how up out them then she many some so these would
other into has more her two like him see time could no make than first been its who now people my made over
did down only way find use may water long little very after words called just where most know get through back
much before go good new write our used me man too any day same right look think also around another came come
work three word must because does part even place well such here take why things help put years different away
"""
_MAX_REPORTED_CAUSES = 5


@dataclass(frozen=True)
class Workload:
    """Describes the requests of a benchmark. The field names appear in `bench --json`.

    Prompts are text, and their lengths count words. With `vocab_size`, prompts are token ids, so their
    lengths are exact.
    """

    kind: WorkloadKind = "random"
    requests: int = 64
    prompt_tokens: int = 128  # not counting the shared prefix or earlier turns
    output_tokens: int = 128
    prefix_tokens: int = 512  # for shared-prefix
    prefixes: int = 4  # for shared-prefix
    turns: int = 4  # for multi-turn
    api: Api = "completions"
    vocab_size: int | None = None  # not for chat or multi-turn, whose prompts must be text
    allow_eos: bool = False
    seed: int = 0

    @property
    def path(self) -> str:
        return CHAT if self.api == "chat" else COMPLETIONS

    @property
    def requests_per_conversation(self) -> int:
        return self.turns if self.kind == "multi-turn" else 1

    def conversations(self) -> Iterator[Conversation]:
        """Each has its own random generator, so prompts do not depend on the order of the responses."""
        step = self.requests_per_conversation
        for first_request in range(0, self.requests, step):
            rng = random.Random(f"{self.seed} conversation {first_request}")
            if self.kind == "multi-turn":
                yield self._multi_turn(rng, min(step, self.requests - first_request))
            else:
                yield self._single_turn(rng)

    def _single_turn(self, rng: random.Random) -> Conversation:
        parts = [(rng, self.prompt_tokens)]
        if self.kind == "shared-prefix":
            # Pick the prefix at random. If prefixes rotated, round-robin routing could send each one to the
            # same rank every time, and look cache-aware.
            shared = random.Random(f"{self.seed} prefix {rng.randrange(self.prefixes)}")
            parts.insert(0, (shared, self.prefix_tokens))
        if self.vocab_size:
            # Avoid both ends of the vocabulary, where the special tokens are.
            ids = range(self.vocab_size // 10, self.vocab_size * 9 // 10)
            yield self._body(prompt=[token for source, n in parts for token in source.choices(ids, k=n)])
        else:
            yield self._text_body(["".join(_words(source, n) for source, n in parts)])

    def _multi_turn(self, rng: random.Random, turns: int) -> Conversation:
        history: list[str] = []
        for _ in range(turns):
            history.append(_words(rng, self.prompt_tokens))
            history.append((yield self._text_body(history)))

    def _text_body(self, history: list[str]) -> Body:
        """`history` alternates between the user's and the assistant's messages, starting with the user's."""
        if self.api == "completions":
            return self._body(prompt="".join(history))
        roles = ("user", "assistant")
        return self._body(
            messages=[{"role": roles[i % 2], "content": text} for i, text in enumerate(history)]
        )

    def _body(self, **prompt: object) -> Body:
        extension = {} if self.allow_eos else {"ignore_eos": True}
        return {**prompt, "max_tokens": self.output_tokens, "temperature": 0, **extension}


def _words(rng: random.Random, length: int) -> str:
    return " " + " ".join(rng.choices(_WORDS.split(), k=length))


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
    records: list[StreamRecord] = []

    async def converse(conversation: Conversation) -> None:
        if due := next(schedule) if schedule else None:
            await asyncio.sleep(due - time.monotonic())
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

    schedule = _arrivals(rate / workload.requests_per_conversation, workload.seed) if rate else None
    await for_each(workload.conversations(), converse, min(concurrency, workload.requests))
    return records


def _arrivals(rate: float, seed: int) -> Iterator[float]:
    """Arrival times of a Poisson process, starting now."""
    rng, due = random.Random(seed), time.monotonic()
    while True:
        yield due
        due += rng.expovariate(rate)


@dataclass(frozen=True)
class LatencyStats:
    mean: float
    p50: float
    p90: float
    p99: float
    max: float


@dataclass(frozen=True)
class BenchReport:
    """The field names are the keys of `bench --json`."""

    requests: int
    failed: int
    failures: dict[str, int]  # the most common causes, with their counts
    seconds: float
    # These two are None if the server does not report them.
    prompt_tokens: int | None
    cached_tokens: int | None
    output_tokens: int
    requests_per_second: float
    prompt_tokens_per_second: float | None
    output_tokens_per_second: float
    time_to_first_token_ms: LatencyStats | None
    inter_token_latency_ms: LatencyStats | None  # the gaps between consecutive events of a stream
    time_per_output_token_ms: LatencyStats | None  # each stream's mean, not counting its first token
    request_latency_ms: LatencyStats | None


def summarize(records: Sequence[StreamRecord]) -> BenchReport:
    succeeded = [each for each in records if not each.failure]
    timed = [each for each in succeeded if each.arrivals]
    causes = Counter(each.failure for each in records if each.failure)
    seconds = max(each.ended for each in records) - min(each.began for each in records)
    usages = [each.usage for each in succeeded if each.usage]
    prompt_tokens = _sum_known([usage.prompt_tokens for usage in usages])
    output_tokens = sum(each.output_tokens for each in succeeded)
    return BenchReport(
        requests=len(records),
        failed=causes.total(),
        failures=dict(causes.most_common(_MAX_REPORTED_CAUSES)),
        seconds=seconds,
        prompt_tokens=prompt_tokens,
        cached_tokens=_sum_known([usage.cached_tokens for usage in usages]),
        output_tokens=output_tokens,
        requests_per_second=len(succeeded) / seconds,
        prompt_tokens_per_second=prompt_tokens and prompt_tokens / seconds,
        output_tokens_per_second=output_tokens / seconds,
        time_to_first_token_ms=_latency_stats([each.arrivals[0] - each.began for each in timed]),
        inter_token_latency_ms=_latency_stats([b - a for each in timed for a, b in pairwise(each.arrivals)]),
        time_per_output_token_ms=_latency_stats(
            [(r.arrivals[-1] - r.arrivals[0]) / (r.output_tokens - 1) for r in timed if r.output_tokens > 1]
        ),
        request_latency_ms=_latency_stats([each.ended - each.began for each in succeeded]),
    )


def _sum_known(counts: list[int | None]) -> int | None:
    known = [count for count in counts if count is not None]
    return sum(known) if known else None


def _latency_stats(seconds: list[float]) -> LatencyStats | None:
    if not seconds:
        return None
    milliseconds = np.array(seconds) * 1000
    return LatencyStats(float(milliseconds.mean()), *np.percentile(milliseconds, [50, 90, 99, 100]).tolist())
