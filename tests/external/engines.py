"""Looks at a deployment's engines from outside."""

import json
import os
import signal
from pathlib import Path

from tests.deployment import wait_for

CHAT = "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]
GPUS = {"CUDA_VISIBLE_DEVICES": "0,1,2,3,4,5,6,7"}  # the doubles only count them


def seen(deployment, kind, path=None):
    """What the doubles have logged: `argv` for starts, `body` for requests, `left` for closed connections."""
    lines = Path(deployment.env["TEST_FAULTS"], "seen.jsonl").read_text().split("\n")[:-1]
    return [e for e in map(json.loads, lines) if kind in e and path in (None, e.get("path"))]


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


def shared_files(deployment):
    return list(Path("/dev/shm").glob(f"*{deployment.mark}*"))


def wait_idle(deployment):
    wait_for(lambda: deployment.total("running") + deployment.total("waiting") == 0)
