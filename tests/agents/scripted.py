"""Starts a deployment of scripted_engine.py, and reads what its engines and API server have seen."""

import json
import os
import re
import shlex
import sys
from itertools import pairwise
from pathlib import Path

from harness.deployment import wait_for
from tests.agents import scripted_engine
from tests.agents.scripted_engine import CONTEXT, prompt_of

KEY = "a-secret-key"


def start_scripted(launch):
    command = f"{shlex.join([sys.executable, '-S', scripted_engine.__file__])} {{port}} {{rank}}"
    flags = ["--engine", "command", "--engine-command", command, "--served-model-name", "scripted", "--dp", 2]
    faults = {"script": "[]", "context": CONTEXT}
    deployment = launch(*flags, model=None, faults=faults, env={"FD_DP_API_KEY": KEY})
    deployment.headers = {"authorization": f"Bearer {KEY}"}
    return deployment


def faults_of(deployment):
    return Path(deployment.env["TEST_FAULTS"])


def begin_script(deployment, steps, context=CONTEXT):
    """Also forgets earlier requests. With a smaller `context`, the engines take less than they announce."""
    deployment.wait_healed()
    deployment.set_fault("script", json.dumps(steps))
    deployment.set_fault("context", context)
    for path in faults_of(deployment).iterdir():
        if path.name not in ("script", "context"):
            path.unlink()


def seen(deployment):
    """The engines' chat requests, each with its `kind`, its `body` and the `text` of its answer."""
    return [each for each in scripted_engine.entries(faults_of(deployment)) if "messages" in each["body"]]


def kill_in_mid_stream(deployment, turn, has_ended=lambda: False):
    """Needs the fault `hold`. Waits until the stream of that turn is held, and kills its rank."""
    held = faults_of(deployment) / f"held-{turn}"
    wait_for(lambda: has_ended() or (held.exists() and held.read_text()), 240)
    if not has_ended():
        restarts = sum(rank["restarts"] for rank in deployment.wait_healed())
        deployment.kill_rank(int(held.read_text()))
        deployment.wait_healed(restarts + 1)


def cached_shares(deployment):
    """For each turn but the first: how much of the previous turn's prompt its own prompt begins with."""
    prompts = dict.fromkeys(prompt_of(each["body"]) for each in seen(deployment) if each["kind"] == "turn")
    return [len(os.path.commonprefix(pair)) / len(pair[0]) for pair in pairwise(prompts)]  # noqa: RUF071


def logged_requests(deployment):
    """The fields of each POST in the API server's log."""
    lines = re.findall(r"\] POST \S+ \d+ (id=.*)", deployment.output)
    return [dict(re.findall(r"(\w+)=(\S+)", line)) for line in lines]
