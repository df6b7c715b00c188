"""What `--quantization int8` does to perplexity. The text is the help topics bundled with Python."""

import argparse
import math
import platform
from pydoc_data.topics import topics

from benchmarks.rig import REAL_MODEL
from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.checkpoint.tokenizer import Tokenizer
from harness.engine import request, run, start_engine

WINDOW = 512


def windows(folder, count):
    """`count` prompts of WINDOW tokens, spread evenly over the text. They vary with the Python version."""
    text = "\n".join(topics[name] for name in sorted(topics))
    tokens = Tokenizer(folder).encode(text, add_special_tokens=False)
    step = max(WINDOW, len(tokens) // count)
    return [tokens[start : start + WINDOW] for start in range(0, len(tokens) - WINDOW + 1, step)][:count]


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
    parser.add_argument("--windows", type=int, default=16, help=f"of {WINDOW} tokens each")
    parser.add_argument("--threads", type=int, default=2)
    arguments = parser.parse_args()
    folder = fetch_model(arguments.model, "main")
    prompts = windows(folder, arguments.windows)
    exact, rounded = (
        scores(folder, prompts, threads=arguments.threads, quantization=method) for method in (None, "int8")
    )
    before, after = perplexity(exact), perplexity(rounded)
    same = sum(one[1] == other[1] for one, other in zip(exact, rounded, strict=True)) / len(exact)
    print(f"{len(exact):,} tokens of pydoc_data.topics, Python {platform.python_version()}")
    print(f"perplexity: {before:.3f} as published, {after:.3f} in int8 ({after / before - 1:+.2%})")
    print(f"same first choice at {same:.1%} of the tokens")


if __name__ == "__main__":
    main()
