"""Looks at a deployment's engines from outside."""

import json
import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil

from harness.deployment import wait_for

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
KNOWN_KEY = {"FD_DP_ENGINE_API_KEY": "their-key"}
GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}  # the doubles only count them


def seen(deployment, kind, path=None):
    """What the doubles have logged: `argv` for starts, `body` for requests, `left` for closed connections."""
    lines = Path(deployment.env["TEST_FAULTS"], "seen.jsonl").read_text().split("\n")[:-1]
    entries = (entry for entry in map(json.loads, lines) if not _is_probe(entry.get("body", {})))
    return [entry for entry in entries if kind in entry and path in (None, entry.get("path"))]


def _is_probe(body):
    """The deployment sends these itself at any time, such as when a busy machine makes a rank look slow."""
    return body.keys() == {"model", "prompt", "max_tokens"} and body["prompt"] == "Hi"


def attempts_of(deployment, user):
    """The pids of the engines that got a request with this `user`, once for each time."""
    return [entry["pid"] for entry in seen(deployment, "body") if entry["body"].get("user") == user]


def engine_pid(deployment, rank):
    return deployment.ranks()[rank]["engine_pid"]


def held_stream(deployment, at, path="/v1/completions", **body):
    """A stream whose engine stays busy without getting further than `at` tokens, until `hold` is cleared."""
    deployment.set_fault("hold", at)
    return deployment.stream(path, **body).read(lambda stream: stream.text)


def lose_engine(deployment, rank):
    """Kills it, lets held streams go on elsewhere, and returns what waits for its replacement."""
    restarts = deployment.total("restarts")
    os.kill(engine_pid(deployment, rank), signal.SIGKILL)
    deployment.clear_fault("hold")
    return lambda: deployment.wait_healed(restarts + 1)


def keep_sending_until(condition, send, interval=0.25, timeout=60):
    """Steady traffic, in which no request waits for an earlier one. Returns what each `send` returned."""
    pool, sent, deadline = ThreadPoolExecutor(int(timeout / interval) + 1), [], time.monotonic() + timeout
    try:
        while not condition():
            assert time.monotonic() < deadline, f"still not true after {timeout} s of traffic"
            sent.append(pool.submit(send))
            time.sleep(interval)
    finally:
        pool.shutdown(wait=False)  # after a failure, the requests may never end
    return [each.result() for each in sent]


def shared_files(deployment):
    return list(Path("/dev/shm").glob(f"*{deployment.mark}*"))


def wait_idle(deployment):
    wait_for(lambda: deployment.total("running") + deployment.total("waiting") == 0)


def engine_url(deployment, rank):
    command = psutil.Process(engine_pid(deployment, rank)).cmdline()
    return f"http://127.0.0.1:{command[command.index('--port') + 1]}"


def attach_to(launch, deployment, *flags):
    """Another deployment in front of this one's engines, which must have been started with KNOWN_KEY."""
    return launch(
        "--attach", ",".join(engine_url(deployment, rank) for rank in (0, 1)), *flags, env=KNOWN_KEY
    )


def ranks_of_a_conversation(deployment, topic):
    """Taking turns would give each conversation both of two ranks."""
    messages, ranks = [{"role": "user", "content": f" {topic}" * 40}], set()
    for turn in range(3):
        messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": f"And {turn}?"}]
        ranks.add(deployment.post(CHAT, {"messages": messages, "max_tokens": 1}).headers["x-dp-rank"])
    return ranks
