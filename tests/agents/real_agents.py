"""Runs Claude Code, Codex and opencode with the settings that `connect` prints. See `make test-agents`."""

import json
import re
import shutil
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from urllib.parse import urlsplit

import numpy as np
import pytest

from harness.deployment import wait_for
from harness.gguf_file import write_gguf
from harness.tiny_models import AGENT_MODEL, edit_tensors
from tests.agents import scripted as script
from tests.agents.programs import NAMES, Agent
from tests.agents.scripted_engine import CONTEXT, FINAL_ANSWER
from tests.external.real import engine_choice
from tests.loopback_only import loopback_only

ETH_P_IP = 0x0800
pytestmark = [pytest.mark.parametrize("name", NAMES), pytest.mark.timeout(900)]


@pytest.fixture(scope="module", autouse=True)
def _no_way_out():
    with loopback_only():
        yield


@pytest.fixture(scope="module")
def scripted(launch_shared):
    return script.start_scripted(launch_shared)


@contextmanager
def every_stream_has_failover(deployment):
    """Reads the answers' headers off this namespace's loopback, since a proxy would need other settings."""
    port, modes, has_ended = urlsplit(deployment.url).port, [], threading.Event()

    def listen():
        while not has_ended.is_set():
            with suppress(TimeoutError):
                segment = tap.recv(2048)[20:]  # after the IP header
                head = segment[(segment[12] >> 4) * 4 :].partition(b"\r\n\r\n")[0]
                if int.from_bytes(segment[:2], "big") == port and b"text/event-stream" in head:
                    modes.append(re.findall(rb"x-dp-failover: (\w+)", head))

    earlier = len(script.logged_requests(deployment))

    def requests():
        return script.logged_requests(deployment)[earlier:]

    with socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM) as tap, ThreadPoolExecutor(1) as pool:
        tap.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 24)
        tap.bind(("lo", ETH_P_IP))
        tap.settimeout(0.1)
        listening = pool.submit(listen)
        try:
            yield requests
            wait_for(lambda: len(modes) == sum(each["outcome"] != "refused" for each in requests()), 10)
        finally:
            has_ended.set()
        listening.result()
    assert modes and all(mode in ([b"continue"], [b"replay"]) for mode in modes), modes


def read(agent, file):
    path = str(agent.folder / file)
    return {
        "claude": ["Read", {"file_path": path}],
        "codex": ["exec_command", {"cmd": f"cat {file}"}],
        "opencode": ["read", {"filePath": path}],
    }[agent.name]


def edit(agent, file, old, new):
    path = str(agent.folder / file)
    return {
        "claude": ["Edit", {"file_path": path, "old_string": old, "new_string": new}],
        "codex": ["exec_command", {"cmd": f"sed -i s/{old}/{new}/ {file}"}],
        "opencode": ["edit", {"filePath": path, "oldString": old, "newString": new}],
    }[agent.name]


# A call that needs more of the translation than a plain function does, and a word of its result.
SPECIAL_CALLS = {
    "claude": (["ToolSearch", {"query": "select:NotebookEdit"}], "NotebookEdit is now available"),
    "codex": (["goals__get_goal", {}], "remainingTokens"),
    "opencode": (["todowrite", {"todos": []}], "[]"),
}


def test_a_task_ends_well_although_each_turn_loses_its_rank(name, scripted, tmp_path):
    script.begin_script(scripted, [])
    agent, (special_call, special_result) = Agent(name, scripted, tmp_path), SPECIAL_CALLS[name]
    (note := agent.folder / "note.txt").write_text("teh 猫\n")
    steps = [read(agent, note.name), edit(agent, note.name, "teh", "the"), special_call]
    script.begin_script(scripted, steps)
    scripted.set_fault("hold")
    with every_stream_has_failover(scripted) as requests, ThreadPoolExecutor(1) as pool:
        running = pool.submit(agent.run, "Fix the note.")
        for turn in range(1, 5):
            script.kill_in_mid_stream(scripted, turn, running.done)
        result = running.result()
    assert result.returncode == 0 and FINAL_ANSWER in result.stdout and note.read_text() == "the 猫\n"
    assert {each["outcome"] for each in requests()} == {"complete"}
    assert sum("," in each["rank"] for each in requests()) >= 4
    *_, last = (each["body"]["messages"] for each in script.seen(scripted) if each["kind"] == "turn")
    was_read, _, special = [each["content"] for each in last if each["role"] == "tool"]
    assert "teh 猫" in was_read and special_result in special
    answers = [(each["reasoning_content"], each["content"]) for each in last if each["role"] == "assistant"]
    assert answers == [("Let me think.", f"Step {n} of the script comes next.") for n in (1, 2, 3)]
    # A tool that a search has found joins the list of tools, which comes before the turns.
    *usual, after_special = script.cached_shares(scripted)
    assert min(usual) >= 0.95 and after_special >= (0.7 if name == "claude" else 0.95)


def read_until_full(name, deployment, scratch, context):
    """An agent whose script is to read more files than fit."""
    script.begin_script(deployment, [])
    agent = Agent(name, deployment, scratch)
    files = [f"{n}.txt" for n in range(context // (2500 if name == "codex" else 6000))]  # Codex cuts results
    for file in files:
        lines = (f"line {n} of {file}, {'and on ' * 4}\n" for n in range(550))
        (agent.folder / file).write_text("".join(lines))
    script.begin_script(deployment, [read(agent, file) for file in files], context)
    return agent


def kinds_of_requests(deployment):
    return [each["kind"] for each in script.seen(deployment)]


def test_the_agent_compacts_before_the_context_is_full(name, scripted, tmp_path):
    agent = read_until_full(name, scripted, tmp_path, CONTEXT)
    with every_stream_has_failover(scripted):
        result = agent.run("Read the files.")
    assert result.returncode == 0 and FINAL_ANSWER in result.stdout
    assert "summary" in (kinds := kinds_of_requests(scripted)) and "overflow" not in kinds


def test_the_agent_understands_an_overflow(name, scripted, tmp_path):
    """The context is shorter than its settings say."""
    agent = read_until_full(name, scripted, tmp_path, 24_000)
    with every_stream_has_failover(scripted):
        result = agent.run("Read the files.")
    kinds = kinds_of_requests(scripted)
    if name == "codex":  # it compacts only by its own count, but it does not repeat the request
        assert "ran out of room" in result.stderr and kinds.count("overflow") == 1
    else:
        assert "summary" in kinds[kinds.index("overflow") :] and FINAL_ANSWER in result.stdout


def write_model_that_says_ok(folder):
    """harness/agent_model with a long context, and with weights that answer "OK" to any prompt."""
    shutil.copytree(AGENT_MODEL, folder)
    config = json.loads((folder / "config.json").read_text())
    config |= {"max_position_embeddings": CONTEXT, "tie_word_embeddings": False, "num_hidden_layers": 1}
    (folder / "config.json").write_text(json.dumps(config))
    vocabulary = json.loads((folder / "tokenizer.json").read_text())["model"]["vocab"]
    answer = [vocabulary["O"], vocabulary["K"], config["eos_token_id"]]

    def set_weights(tensors):
        """The layer adds nothing, so the next token depends only on the last one."""
        for key in list(tensors):
            tensors[key] = np.full_like(tensors[key], "norm" in key)
            if ".layers.1." in key:
                del tensors[key]
        embedding = tensors["model.embed_tokens.weight"]
        head = tensors["lm_head.weight"] = embedding.copy()
        embedding[:, 0] = 1
        embedding[answer[:2], :3] = [[0, 1, 0], [0, 0, 1]]
        head[answer, [0, 1, 2]] = 10

    return edit_tensors(folder, set_weights)


@pytest.fixture(scope="module", params=["paddle", "llama"])
def real(request, launch_shared, tmp_path_factory):
    model = write_model_that_says_ok(tmp_path_factory.mktemp("model") / "ok")
    flags = ["--engine", request.param, "--dp", 2, "--max-model-len", CONTEXT, "--served-model-name", "ok"]
    if request.param == "paddle":
        return launch_shared(*flags, "--kv-cache-tokens", 2 * CONTEXT, model=model)
    flags += ["--engine-bin", engine_choice.program(), "--max-num-seqs", 2]
    return engine_choice.start(launch_shared, *flags, model=write_gguf(model, model / "ok.gguf"))


def test_a_real_engine_answers_and_has_the_next_turn_cached(name, real, tmp_path):
    agent = Agent(name, real, tmp_path)
    with every_stream_has_failover(real) as requests:
        for follows_up in (False, True):
            result = agent.run("Say OK.", follows_up=follows_up)
            assert (result.returncode, result.stdout.strip()) == (0, "OK")
    assert {each["outcome"] for each in requests()} == {"complete"}
    *_, first, second = sorted(requests(), key=lambda each: int(each["prompt_tokens"]))  # not the title's
    print(f"{second['cached_tokens']} of {first['prompt_tokens']} tokens were cached")
    assert int(second["cached_tokens"]) >= 0.95 * int(first["prompt_tokens"])
