"""What guessing ahead gains on an edit and costs in a chat, and what sampling costs."""

import argparse
import inspect
import json
import shlex
import shutil
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import requests

from benchmarks.comparisons import take_turns
from benchmarks.programs import LLAMA_SERVER, Server
from benchmarks.rig import REAL_MODEL, Verdicts, deployed
from fastdeploy_dp.checkpoint.download import fetch_model
from fastdeploy_dp.checkpoint.tensor_file import to_bfloat16
from harness.tiny_models import edit_tensors

WIDE_VOCABULARY = 151_936
# Each is asked once, since one of llama-server's guessers remembers earlier answers.
EDITS = [
    f"Rename `{old}` to `{new}` in this code, and print all of it.\n\n```python\n{inspect.getsource(code)}```"
    for code, old, new in (
        (statistics.median, "data", "values"),
        (shlex.quote, "s", "text"),
        (textwrap.indent, "prefix", "margin"),
    )
]
QUESTIONS = (
    "Why is the sky blue?",
    "Tell a short story about a lighthouse keeper.",
    "How should I prepare for a job interview?",
)


def body_for(question):
    messages = [{"role": "system", "content": "/no_think"}, {"role": "user", "content": question}]
    return {"messages": messages, "max_tokens": 200, "temperature": 0, "ignore_eos": False}


def ask(deployment, question):
    """Tokens per second after the first, and the tokens."""
    stream = deployment.stream("/v1/chat/completions", **body_for(question)).read_tokens(1)
    began, early = time.monotonic(), len(stream.token_ids)
    return (len(stream.read().token_ids) - early) / (time.monotonic() - began), stream.token_ids


def report(verdicts, name, ratios, target):
    text = f"{(ratio := statistics.median(ratios)):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
    verdicts.check(ratio >= target, f"{name}: {text}; at least {target}")


def against_none(model, questions):
    """The rates with speculation, and their ratios to those without. The two take turns at going first."""
    flags, rates, ratios = ("--dp", 1, "--tp", 2, "--speculative-tokens"), [], []
    with deployed(*flags, 7, model=model) as on, deployed(*flags, 0, model=model) as off:
        for number, question in enumerate(questions):
            answers = {each: ask(each, question) for each in ((on, off) if number % 2 else (off, on))}
            assert answers[on][1] == answers[off][1], "the answers differ"
            rates.append(answers[on][0])
            ratios.append(answers[on][0] / answers[off][0])
    return rates, ratios


def edit(args, verdicts):
    rates, ratios = against_none(args.model, EDITS)
    report(verdicts, f"an edit, at {statistics.median(rates):.1f} tok/s", ratios, 2)
    for kind in ("ngram-simple", "ngram-mod") if args.gguf and (program := LLAMA_SERVER.find(args)) else ():
        command = [
            program,
            "-m",
            args.gguf,
            "--host",
            "127.0.0.1",
            "-t",
            2,
            "-np",
            1,
            "-c",
            2048,
            "-fa",
            "on",
        ]
        with Server([*command, "--spec-type", kind]) as server:
            url = f"{server.wait_ready().url}/v1/chat/completions"
            answers = [requests.post(url, json=body_for(each), timeout=900).json() for each in EDITS]
        theirs = [each["timings"]["predicted_per_second"] for each in answers]
        report(
            verdicts, f"against llama-server's {kind}", [a / b for a, b in zip(rates, theirs, strict=True)], 1
        )


def chat(args, verdicts):
    report(verdicts, "chat", against_none(args.model, QUESTIONS * 6)[1], 0.98)


def widened(model, folder):
    """A copy whose embeddings repeat to fill Qwen's vocabulary, so its logits are spread like real ones."""
    shutil.copytree(fetch_model(model, "main"), folder, dirs_exist_ok=True)
    config, name = json.loads((folder / "config.json").read_text()), "model.embed_tokens.weight"
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": WIDE_VOCABULARY}))

    def widen(tensors):
        tensors[name] = np.resize(tensors[name], (WIDE_VOCABULARY, config["hidden_size"]))
        tensors.update({each: to_bfloat16(tensor) for each, tensor in tensors.items()})

    return edit_tensors(folder, widen)


def sampling(args, verdicts):
    def rate(**fields):
        body = body_for(QUESTIONS[1]) | {"max_tokens": 32, "ignore_eos": True} | fields
        began = time.monotonic()
        with ThreadPoolExecutor(16) as pool:
            streams = pool.map(lambda _: deployment.stream("/v1/chat/completions", **body).read(), range(16))
            return sum(len(stream.token_ids) for stream in streams) / (time.monotonic() - began)

    flags = "--dp", 2, "--speculative-tokens", 0
    with (
        TemporaryDirectory() as folder,
        deployed(*flags, model=widened(REAL_MODEL, Path(folder))) as deployment,
    ):
        rate()  # caches the prompt
        kinds = {"temperature": {}, "top_p": {"top_p": 0.95}, "top_k": {"top_p": 0.8, "top_k": 20}}
        trials = {"greedy": rate} | {name: partial(rate, temperature=0.8, **kinds[name]) for name in kinds}
        samples = take_turns(trials, 30, "tok/s")
    for name in kinds:
        ratios = [a / b for a, b in zip(samples[name], samples["greedy"], strict=True)]
        report(verdicts, f"16 streams with {name}, against greedy", ratios, 0.95)


def main():
    rows = {row.__name__: row for row in (edit, chat, sampling)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    parser.add_argument("--rows", nargs="+", choices=rows, default=list(rows))
    parser.add_argument("--gguf", help="the same model in F16, for llama-server")
    LLAMA_SERVER.add_flag(parser)
    args, verdicts = parser.parse_args(), Verdicts()
    for name in args.rows:
        rows[name](args, verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
