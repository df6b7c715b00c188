"""What bfloat16 and int8 do to perplexity, on equal parts of prose, code and Markdown with tables."""

import argparse
import inspect
import math
import platform
import tarfile
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.rig import REAL_MODEL
from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from harness.engine import request, run, start_engine

WINDOW = 512
ROUNDINGS = {
    "bfloat16": {"dtype": "bfloat16"},
    "int8": {"quantization": "int8"},
    "int8, with attention in bfloat16": {"quantization": "int8", "dtype": "bfloat16"},
}


def windows(folder, count):
    """`count` prompts of WINDOW tokens, spread evenly over the texts. They vary with the Python version."""
    manual = sorted((Path(__file__).parents[1] / "docs").glob("*.md"))
    texts = [
        map(topics.get, sorted(topics)),
        map(inspect.getsource, (argparse, tarfile)),
        map(Path.read_text, manual),
    ]
    for text in texts:
        tokens = Tokenizer(folder).encode("\n".join(text), add_special_tokens=False)
        step = max(WINDOW, len(tokens) * len(texts) // count)
        yield from (tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW + 1, step))


def scores(folder, prompts, **settings):
    """For each token after a window's first: its log-probability, and the model's own first choice."""
    engine = start_engine(folder, on_phase=lambda phase: None, **settings)
    requests = [request(prompt, 0, prompt_logprobs=True, logprobs=1) for prompt in prompts]
    return [
        (entry.chosen, entry.top[0][0])
        for [output] in run(engine, *requests)
        for entry in output.prompt_logprobs
    ]


def perplexity(scored):
    return math.exp(-sum(logprob for logprob, _ in scored) / len(scored))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--windows", type=int, default=42, help=f"of {WINDOW} tokens each")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    folder = fetch_model(arguments.model, "main")
    prompts = list(windows(folder, arguments.windows))
    exact = scores(folder, prompts, threads=arguments.threads, dtype="float32")
    print(f"{len(exact):,} tokens, Python {platform.python_version()}: {perplexity(exact):.3f} in float32")
    for name, settings in ROUNDINGS.items():
        rounded = scores(folder, prompts, threads=arguments.threads, **settings)
        same = sum(one[1] == other[1] for one, other in zip(exact, rounded, strict=True)) / len(exact)
        change = perplexity(rounded) / perplexity(exact) - 1
        print(f"{name}: {change:+.2%}, with the same first choice at {same:.1%} of the tokens", flush=True)


if __name__ == "__main__":
    main()
