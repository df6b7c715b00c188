"""The rows of `peers` that time a start. Each gives a list of comparisons."""

import tempfile
import time

from benchmarks.comparisons import Comparison, Row, take_turns
from benchmarks.programs import NoMeasurement
from benchmarks.rig import deployed

COLD, WARM = "--dp 8, empty caches", "--dp 8, warm caches"
START_ROWS = {
    COLD: Row("Time until dp 8 is ready, the first time", "s", 0.25, more_is_better=False),
    WARM: Row("Time until dp 8 is ready, later", "s", 0.1, more_is_better=False),
}
RESTART_ROW = Row("Time from a rank's death until it serves again", "s", 1.0, more_is_better=False)


def start(contenders, rounds):
    """The caches hold repacked weights and compiled kernels; the model is on disk either way."""
    if not contenders.vllm:
        raise NoMeasurement("vLLM is missing")

    def ours(cache):
        began = time.monotonic()
        with deployed("--dp", 8, "--cache-dir", cache):
            return time.monotonic() - began

    def cold():
        with tempfile.TemporaryDirectory() as cache:
            return ours(cache)

    def vllm():
        began = time.monotonic()
        with contenders.start_vllm() as server:
            server.wait_ready()
            return time.monotonic() - began

    print("Start-up", flush=True)
    ours(contenders.cache)
    samples = take_turns({COLD: cold, WARM: lambda: ours(contenders.cache), "vLLM": vllm}, rounds, "s")
    return [Comparison(row, name, "vLLM", samples) for name, row in START_ROWS.items()]


def restart(contenders, rounds):
    """Both times end with an answer; a request waits while no rank is ready."""

    def seconds_to_answer(deployment, began):
        deployment.complete(max_tokens=1).raise_for_status()
        return time.monotonic() - began

    def fresh():
        began = time.monotonic()
        with deployed(*flags) as deployment:
            return seconds_to_answer(deployment, began)

    def revived():
        running.complete(max_tokens=1).raise_for_status()
        restarts, began = running.total("restarts"), time.monotonic()
        running.kill_rank(0)
        seconds = seconds_to_answer(running, began)
        assert running.total("restarts") == restarts + 1
        return seconds

    print(RESTART_ROW.work, flush=True)
    flags = ["--dp", 1, "--cache-dir", contenders.cache]
    with deployed(*flags) as running:
        samples = take_turns({"after SIGKILL": revived, "a start at dp 1": fresh}, rounds, "s")
    return [Comparison(RESTART_ROW, *samples, samples)]
