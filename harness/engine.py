"""Starts engines and runs requests through them."""

from pathlib import Path

from fastdeploy_dp.config.settings import Config
from fastdeploy_dp.engine.engine import Engine
from fastdeploy_dp.ipc.messages import Generate, Output, Sampling


def start_engine(
    folder: Path,
    *,
    threads=1,
    kv_cache_tokens=2048,
    dtype="auto",
    on_phase=print,
    on_progress=lambda: None,
    **settings,
) -> Engine:
    return Engine(
        Config(engine_options={"dtype": dtype}, **settings),
        folder,
        device="cpu",
        threads=threads,
        kv_cache_tokens=kv_cache_tokens,
        on_phase=on_phase,
        on_progress=on_progress,
    )


def request(prompt, max_tokens=12, *, output=(), salt="", ignore_eos=True, **sampling) -> Generate:
    return Generate(
        0, list(prompt), Sampling(max_tokens, ignore_eos=ignore_eos, **sampling), list(output), salt
    )


def run(engine: Engine, *requests: Generate) -> list[list[Output]]:
    """Runs all requests together to their end, and returns each one's outputs."""
    outputs = [[] for _ in requests]
    for key, item in enumerate(requests):
        engine.add(key, item)
    while engine.has_work:
        for output in engine.step():
            outputs[output.key].append(output)
    assert engine.load().kv_blocks_used == 0
    return outputs


def tokens(outputs: list[Output]) -> list[int]:
    return [output.token for output in outputs]


def answer(outputs: list[Output]) -> list[tuple]:
    """The fields of the outputs that must not depend on batching, caching or preemption."""
    return [(o.position, o.token, o.finish, o.logprobs, o.prompt_logprobs) for o in outputs]
