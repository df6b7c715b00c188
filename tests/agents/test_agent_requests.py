"""`connect`, and requests in the agents' shapes. real_agents.py runs the agents themselves."""

import json
import subprocess

import pytest

from fastdeploy_dp.cli.main import main
from fastdeploy_dp.errors import OperationError
from harness.agent_requests import PATHS, agent_request
from tests.agents.scripted import KEY, begin_script, cached_shares, kill_in_mid_stream, seen, start_scripted
from tests.agents.scripted_engine import CONTEXT
from tests.gateway.clients import error_of
from tests.translation import strict

every_agent = pytest.mark.parametrize("agent", PATHS)


@pytest.fixture(scope="module")
def scripted(launch_shared):
    return start_scripted(launch_shared)


@every_agent
def test_a_conversation_has_failover_and_stays_cached(scripted, agent):
    begin_script(scripted, [])
    for turns in range(3):
        answer = scripted.post(PATHS[agent], agent_request(agent, turns))
        assert answer.ok and answer.headers["x-dp-failover"] == "replay"
    assert cached_shares(scripted) == [1, 1]
    tools = [tool["function"]["name"] for tool in seen(scripted)[-1]["body"]["tools"]]
    assert [name.removeprefix("helpers__") for name in tools] == [f"tool_{n}" for n in range(12)]


def test_a_waiting_stream_shows_life_and_survives_its_rank(scripted):
    begin_script(scripted, [["helpers__tool_5", {"path": "a long name, which takes several events"}]])
    scripted.set_fault("hold")
    answer, data = scripted.post(PATHS["codex"], agent_request("codex", 1), stream=True), b""
    chunks = answer.iter_content(None)
    while data.count(b"event: response.in_progress") < 2:
        data += next(chunks)
        assert b": waiting" not in data
    kill_in_mid_stream(scripted, 1)
    *_, text, call = strict.streamed_response(data + b"".join(chunks)).output
    assert text.content[0].text == "Step 1 of the script comes next."
    assert (call.namespace, call.name) == ("helpers", "tool_5") and "several events" in call.arguments


@every_agent
def test_a_prompt_that_is_too_long_gets_the_error_that_the_agent_knows(scripted, agent):
    begin_script(scripted, [], context=100)
    error = error_of(scripted.post(PATHS[agent], agent_request(agent, 1)))
    assert error["code"] == "context_length_exceeded"
    assert agent != "claude" or error["message"].startswith("prompt is too long")


@pytest.fixture
def connect(scripted, capsys, monkeypatch):
    def run(*arguments, code=0):
        assert main(["connect", *arguments, "--url", scripted.url]) == code
        printed = capsys.readouterr()
        assert KEY not in printed.out + printed.err
        return printed

    begin_script(scripted, [])
    monkeypatch.setenv("FD_DP_API_KEY", KEY)
    return run


def test_connect_gives_each_agent_the_address_the_model_and_its_context(scripted, connect):
    claude, codex, opencode = results = list(map(connect, PATHS))
    assert not any("warning" in each.err for each in results)
    shown = "$ANTHROPIC_BASE_URL $ANTHROPIC_MODEL $CLAUDE_CODE_MAX_CONTEXT_TOKENS $ANTHROPIC_AUTH_TOKEN"
    echoed = subprocess.check_output(["sh", "-c", f"{claude.out}echo {shown}"], text=True)
    assert echoed.split() == [scripted.url, "scripted", str(CONTEXT), KEY]
    wanted = ['model = "scripted"', f"model_context_window = {CONTEXT}", 'env_key = "FD_DP_API_KEY"']
    assert {*wanted, f'base_url = "{scripted.url}/v1"'} <= set(codex.out.splitlines())
    provider = json.loads(opencode.out)["provider"]["fastdeploy-dp"]
    assert provider["options"]["baseURL"] == f"{scripted.url}/v1"
    assert provider["models"] == {"scripted": {"limit": {"context": CONTEXT, "output": CONTEXT // 4}}}


@pytest.mark.parametrize(("fault", "cause"), [("refuse_tools", "HTTP 400"), ("drop_tools", "chat template")])
def test_connect_says_that_the_model_cannot_call_tools(scripted, connect, fault, cause):
    scripted.set_fault(fault)
    warning = connect("codex").err
    assert "cannot call tools" in warning and cause in warning


def test_connect_works_without_the_key_and_refuses_an_unknown_model(connect, monkeypatch):
    monkeypatch.delenv("FD_DP_API_KEY")
    settings, warning = connect("codex")
    assert "env_key" in settings and "set FD_DP_API_KEY" in warning
    assert "one of: scripted" in connect("codex", "--name", "other", code=OperationError.exit_code).err
