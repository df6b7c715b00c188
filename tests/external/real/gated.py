"""Drives a deployment whose engines stand behind gate.py."""

import shlex
import sys
import uuid
from pathlib import Path

import psutil

from harness.deployment import Stream, free_port, wait_for
from harness.gguf_file import write_gguf
from harness.tiny_models import AGENT_MODEL
from tests.external.answers import assemble
from tests.external.engines import CHAT, KNOWN_KEY, engine_pid
from tests.external.real import engine_choice
from tests.external.real.engine_choice import NAME, VLLM_ARGUMENTS, VLLM_ENV

VLLM_PARSERS = ["--reasoning-parser", "qwen3", "--enable-auto-tool-choice", "--tool-call-parser", "hermes"]


def gate_program(folder):
    """For `--engine-bin`."""
    program = Path(engine_choice.program())
    command = shlex.join(map(str, [sys.executable, Path(__file__).with_name("gate.py"), program]))
    (script := folder / "gate").write_text(
        f'#!/bin/sh\nPATH={shlex.quote(str(program.parent))}:$PATH exec {command} "$@"\n'
    )
    script.chmod(0o755)
    return script


def start_gated(launch, folder, *flags, parsers=VLLM_PARSERS):
    """Two ranks of harness/agent_model. Requests to the deployment's `url` go to rank 0."""
    flags = [*flags, "--engine", NAME, "--engine-bin", gate_program(folder), "--served-model-name", "agent"]
    flags += ["--max-model-len", 512, "--ports", f"{free_port()},{free_port()}", "--dp", 2]
    flags += ["--max-num-seqs", 48]  # or streams that the gate holds would send the next ones to rank 1
    if NAME == "vllm":
        model, flags = AGENT_MODEL, [*flags, "--stall-timeout", 30, "--", *VLLM_ARGUMENTS, *parsers]
    else:
        model, flags = write_gguf(AGENT_MODEL, folder / "agent.gguf"), [*flags, "--stall-timeout", 4]
    # Rank 0 breaks so many streams that it is ejected again and again, each time for longer.
    env = VLLM_ENV | KNOWN_KEY | {"TEST_RECHECK_SECONDS": "0.5"}
    env["LLAMA_LOG_VERBOSITY"] = "2"  # or it lists its whole prompt cache at each request
    return engine_choice.start(launch, *flags, model=model, env=env)


def cue(how, *counts):
    return f"{how}-{'.'.join(map(str, counts))}-{uuid.uuid4().hex}"


def open_stream(deployment, body, request_id="plain"):
    body = {"model": "agent", "stream": True, "stream_options": {"include_usage": True}, **body}
    path = CHAT if "messages" in body else "/v1/completions"
    return Stream(deployment.post(path, body, stream=True, headers={"x-request-id": request_id}))


def answer_of(stream):
    """The choices, and the token counts."""
    stream.read()
    assert stream.done and not stream.error, stream.events[-1:]
    usage = stream.events[-1]["usage"]
    assert usage["total_tokens"] == usage["prompt_tokens"] + usage["completion_tokens"]
    return assemble(stream.events), (usage["prompt_tokens"], usage["completion_tokens"])


def engine_behind_gate(deployment, rank):
    return psutil.Process(engine_pid(deployment, rank)).children()[0]


def wait_until_held(deployment, request_ids):
    folder = Path(deployment.env["TEST_FAULTS"])
    wait_for(lambda: all((folder / f"{name}.stopped").exists() for name in request_ids), engine_choice.START)


def kill_when_held(deployment, request_id, rank):
    wait_until_held(deployment, [request_id])
    engine_behind_gate(deployment, rank).kill()
