"""One request, whose logprobs show any change in the last bit of a sum."""

from contextlib import contextmanager
from itertools import repeat

from harness.deployment import wait_for
from tests.operating import running_clients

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
    deployment.set_fault("slow", 0.01)  # or the load would take the cores from ranks that start
    with running_clients(4, lambda: (answer(deployment) for _ in repeat(None))) as answers:
        yield answers
    deployment.clear_fault("slow")


def serves_on(answers, timeout=60):
    count = len(answers)
    wait_for(lambda: len(answers) > count + 8, timeout)


def experts_of(deployment):
    return deployment.get("/status").json()["models"][0]["experts"]


def states(deployment):
    return [rank["state"] for rank in deployment.ranks()]
