"""What guessing ahead gains on an edit and costs in a chat, and what sampling costs."""

import argparse
import inspect
import statistics
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import rig
from benchmarks.rig import REAL_MODEL, Verdicts, deployed

EDIT = "Rename `flags` to `options` in this code, and print all of it.\n\n```python\n{}```"
QUESTIONS = (
    "Why is the sky blue?",
    "Tell a short story about a lighthouse keeper.",
    "How should I prepare for a job interview?",
)


def ask(deployment, question, **sampling):
    """Tokens per second after the first, and the text."""
    messages = [{"role": "system", "content": "/no_think"}, {"role": "user", "content": question}]
    body = {"messages": messages, "max_tokens": 200, "temperature": 0, "ignore_eos": False, **sampling}
    stream = deployment.stream("/v1/chat/completions", **body).read_tokens(1)
    began, early = time.monotonic(), len(stream.token_ids)
    return (len(stream.read().token_ids) - early) / (time.monotonic() - began), stream.token_ids


def speculation(model, verdicts):
    flags = "--dp", 1, "--tp", 2, "--speculative-tokens"
    edit = EDIT.format(inspect.getsource(rig.deployed))
    with deployed(*flags, 7, model=model) as on, deployed(*flags, 0, model=model) as off:
        for name, questions, target in (("an edit", [edit] * 3, 2), ("chat", QUESTIONS * 2, 0.98)):
            pairs = [(ask(on, question), ask(off, question)) for question in questions]
            assert all(ours[1] == theirs[1] for ours, theirs in pairs), "the answers differ"
            ratios = sorted(ours[0] / theirs[0] for ours, theirs in pairs)
            text = f"{(ratio := statistics.median(ratios)):.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
            verdicts.check(ratio >= target, f"{name}: {text}; at least {target}")


def sampling(model, verdicts):
    def rate(**fields):
        fields |= {"max_tokens": 48, "ignore_eos": True}
        with ThreadPoolExecutor(16) as pool:
            return sum(pool.map(lambda _: ask(deployment, QUESTIONS[1], **fields)[0], range(16)))

    with deployed("--dp", 2, model=model) as deployment:
        rate()  # caches the prompt
        ratios = sorted(rate(temperature=0.8, top_p=0.95) / rate() for _ in range(5))
    text = f"{ratios[2]:.2f}x ({ratios[0]:.2f} to {ratios[-1]:.2f})"
    verdicts.check(ratios[2] >= 0.95, f"16 streams with top_p, against greedy: {text}; at least 0.95")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REAL_MODEL)
    args, verdicts = parser.parse_args(), Verdicts()
    speculation(args.model, verdicts)
    sampling(args.model, verdicts)
    verdicts.exit()


if __name__ == "__main__":
    main()
