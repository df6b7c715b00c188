"""What guessing ahead gains on an edit and costs in a chat, and what sampling costs."""

import argparse
import inspect
import shlex
import statistics
import textwrap
import time
from concurrent.futures import ThreadPoolExecutor

import requests

from benchmarks.programs import LLAMA_SERVER, Server
from benchmarks.rig import REAL_MODEL, Verdicts, deployed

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


def ask(deployment, question, **sampling):
    """Tokens per second after the first, and the tokens."""
    stream = deployment.stream("/v1/chat/completions", **body_for(question) | sampling).read_tokens(1)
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


def sampling(args, verdicts):
    def rate(**fields):
        fields |= {"max_tokens": 48, "ignore_eos": True}
        with ThreadPoolExecutor(16) as pool:
            return sum(pool.map(lambda _: ask(deployment, QUESTIONS[1], **fields)[0], range(16)))

    with deployed("--dp", 2, model=args.model) as deployment:
        rate()  # caches the prompt
        ratios = [rate(temperature=0.8, top_p=0.95) / rate() for _ in range(15)]
    report(verdicts, "16 streams with top_p, against greedy", ratios, 0.95)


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
