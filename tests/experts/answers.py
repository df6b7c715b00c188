"""One request, whose logprobs show any change in the last bit of a sum."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from harness.deployment import wait_for

SPREAD = "--enable-expert-parallel", "--host-cache-tokens", 0, "--routing", "round-robin"


def begin(deployment):
    return deployment.stream(prompt="Once upon a time " * 3, max_tokens=24, seed=5, logprobs=1)


def finish(stream):
    tokens = stream.whole()[0]
    logprobs = [each["logprobs"]["token_logprobs"] for each in stream.choices if each.get("logprobs")]
    return tuple(zip(tokens, sum(logprobs, []), strict=True))  # noqa: RUF017


def answer(deployment):
    return finish(begin(deployment))


@contextmanager
def under_load(deployment):
    """Keeps four streams running, and yields the list of their answers. Any failed request fails the test."""
    done, answers = threading.Event(), []

    def client():
        while not done.is_set():
            answers.append(answer(deployment))

    with ThreadPoolExecutor() as pool:
        clients = [pool.submit(client) for _ in range(4)]
        try:
            wait_for(lambda: answers or any(each.done() for each in clients))
            yield answers
        finally:
            done.set()
    for each in clients:
        each.result()


def serves_on(answers, timeout=60):
    count = len(answers)
    wait_for(lambda: len(answers) > count + 8, timeout)


def experts_of(deployment):
    return deployment.get("/status").json()["models"][0]["experts"]


def states(deployment):
    return [rank["state"] for rank in deployment.ranks()]
