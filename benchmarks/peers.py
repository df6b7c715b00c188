"""The built-in engine against llama-server and vLLM, in turn on the same cores and with the same weights."""

import asyncio
import os
import random
import statistics
import tempfile
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from benchmarks import engine, start_up
from benchmarks.comparisons import Comparison, Results, Row, load, make_parser, take_turns
from benchmarks.contenders import CORES, MODEL_NAME, Contenders
from benchmarks.programs import LLAMA_SERVER, VLLM, NoMeasurement
from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.client.bench import Workload, run_workload
from fastdeploy_dp.client.streams import StreamClient
from fastdeploy_dp.engine.kernels.cpu.jit import host_target

VOCAB_SIZE = 49_152
# After the first round, a side's runner-up goes on if it is this close to the best.
CLOSE = 0.85


@dataclass(frozen=True)
class Work:
    """One wave of streams."""

    about: str
    target: float
    streams: int
    prompt_tokens: int
    output_tokens: int
    from_cache: bool = False  # whether the prompts are computed before the clock starts


_IN_BFLOAT16 = host_target().has_fast_bfloat16
WORKS = {
    "streams": Work("16 streams, 128 in and 128 out", 2.0 if _IN_BFLOAT16 else 1.5, 16, 128, 128),
    "single": Work("1 stream, 32 in and 128 out", 1.4, 1, 32, 128),
    "prefill": Work("Prefill, prompts of 1,024", 1.3 if _IN_BFLOAT16 else 1.1, max(len(CORES), 2), 1024, 1),
    # One more than the context, since an engine computes the block of a prompt's last token again.
    "context": Work("4 streams decoding at 2,048 tokens of context", 1.1, 4, 2049, 128, from_cache=True),
}


async def _wave(urls, workload):
    async with StreamClient(urls, MODEL_NAME, api_key=None, token_timeout=900) as client:
        records = await run_workload(client, workload, concurrency=workload.requests)
    for each in records:
        counts = each.usage and (each.usage.prompt_tokens, each.usage.completion_tokens)
        if each.failure or counts != (workload.prompt_tokens, workload.output_tokens):
            raise NoMeasurement(f"a stream from {urls[0]} was not as asked: {each.failure or each.usage}")
    return records


class Trial:
    """Measures tokens per second: of the output, or of the prompts if the output is one token."""

    def __init__(self, work, contender):
        self._work, self._contender = work, contender
        self._workload = None

    def __call__(self):
        work = self._work
        with self._contender.serving() as urls:
            if not self._workload:
                self._prepare(urls)
            if not work.from_cache:
                # Lets every thread and replica do its first work, and pages its weights back in.
                asyncio.run(
                    _wave(urls, replace(_with_new_prompts(self._workload), prompt_tokens=8, output_tokens=2))
                )
            workload = self._workload if work.from_cache else _with_new_prompts(self._workload)
            records = asyncio.run(_wave(urls, workload))
        details = [each.usage.prompt_tokens_details for each in records]
        cached = [(each and each.cached_tokens) or 0 for each in details]
        if any((count > work.prompt_tokens * 0.9) != work.from_cache for count in cached):
            raise NoMeasurement(f"{self._contender.name} had {cached} prompt tokens cached, against the plan")
        tokens = work.prompt_tokens if work.output_tokens == 1 else work.output_tokens
        return work.streams * tokens / (max(r.ended for r in records) - min(r.began for r in records))

    def _prepare(self, urls):
        """Makes the workload, and fills the cache if the work calls for it."""
        work = self._work
        lengths = {"prompt_tokens": work.prompt_tokens, "output_tokens": work.output_tokens}
        self._workload = _with_new_prompts(Workload(requests=work.streams, vocab_size=VOCAB_SIZE, **lengths))
        if work.from_cache:
            asyncio.run(_wave(urls, replace(self._workload, output_tokens=2)))


def _with_new_prompts(workload):
    return replace(workload, seed=random.getrandbits(31))


def race(row, work, ours, theirs, rounds):
    """Each side is a list of contenders, and is represented by the one with the best median."""
    sides = [[contender.name for contender in side] for side in (ours, theirs)]

    def leaders(side, samples):
        best, *rest = sorted(side, key=lambda name: samples[name][0], reverse=True)
        return [best, *(name for name in rest[:1] if samples[name][0] >= CLOSE * samples[best][0])]

    print(row.work, flush=True)
    trials = {contender.name: Trial(work, contender) for contender in (*ours, *theirs)}
    samples = take_turns(trials, rounds, row.unit, lambda s: [n for side in sides for n in leaders(side, s)])
    winners = [max(leaders(side, samples), key=lambda n: statistics.median(samples[n])) for side in sides]
    return Comparison(row, *winners, samples)


def engines(work, contenders, rounds):
    llamas, vllms = contenders.llamas(work, "f16"), contenders.vllms()
    if not llamas + vllms:
        raise NoMeasurement("both peers are missing")
    row = Row(work.about, "tok/s", work.target)
    comparison = race(row, work, contenders.our_layouts(work.streams), llamas + vllms, rounds)
    absent = [name for name, found in (("llama-server", llamas), ("vLLM", vllms)) if not found]
    return [replace(comparison, doubts=[f"{name} did not take part" for name in absent])]


def int8(work, contenders, rounds):
    if not (llamas := contenders.llamas(work, "q8_0")):
        raise NoMeasurement("llama-server is missing")
    ours = contenders.our_layouts(work.streams, "--quantization", "int8")
    return [
        race(
            Row(f"int8: {work.about}", "tok/s", 2.0 if work.output_tokens == 1 else None),
            work,
            ours,
            llamas,
            rounds,
        )
    ]


def auto(contenders, rounds):
    work = WORKS["streams"]
    row = Row("--dp auto against the best layout, 16 streams", "tok/s", 0.9)
    return [race(row, work, [contenders.ours("--dp", "auto")], contenders.our_layouts(work.streams), rounds)]


def through_us(contenders, rounds):
    work = WORKS["streams"]
    ours, direct = contenders.llama_through_us_and_direct(work.streams)
    return [race(Row("llama-server through us, 16 streams", "tok/s", 0.97), work, [ours], [direct], rounds)]


ROWS = {
    **{name: partial(engines, work) for name, work in WORKS.items()},
    "auto": auto,
    "start": start_up.start,
    "restart": start_up.restart,
    "through-us": through_us,
    **{f"int8-{name}": partial(int8, work) for name, work in WORKS.items()},
}


def measure(args, rows, make_contenders=Contenders):
    results = Results(args.results)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each start would compile all its modules again
    with tempfile.TemporaryDirectory() as scratch, ExitStack() as resources:
        contenders = make_contenders(resources, Path(scratch), LLAMA_SERVER.find(args), VLLM.find(args))
        for name in args.rows:
            results.measure(name, partial(rows[name], contenders, args.rounds))
    return results


def best_possible(work, costs, machine):
    """Tokens per second if every step took only as long as its bytes or its arithmetic, whichever is more."""

    def seconds(context, decodes=True):
        return max(costs.least_seconds(engine.Workload("", work.streams, context, decodes), *machine))

    prefill = 0 if work.from_cache else seconds(work.prompt_tokens, decodes=False)
    if work.output_tokens == 1:
        return work.streams * work.prompt_tokens / prefill
    decode = seconds(work.prompt_tokens + work.output_tokens // 2)
    return work.streams * work.output_tokens / (prefill + (work.output_tokens - 1) * decode)


def print_limits(comparisons, model):
    by_work = {each.row.work: each for each in comparisons}
    for prefix in "", "int8: ":
        costs = engine.Costs(fetch_model(model, "main"), int8=bool(prefix))
        machine = costs.measure_limits(len(CORES))
        for work in WORKS.values():
            if each := by_work.get(prefix + work.about):
                limit, ours = best_possible(work, costs, machine), statistics.median(each.samples[each.ours])
                print(f"{each.row.work}: {ours / limit:.0%} of {limit:.0f} tok/s")


def main():
    args = make_parser(__doc__, ROWS, [LLAMA_SERVER, VLLM]).parse_args()
    results = measure(args, ROWS)
    print_limits(load(args.results), Contenders.model)
    results.exit()


if __name__ == "__main__":
    main()
