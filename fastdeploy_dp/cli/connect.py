"""The `connect` command, which prints the settings that point a coding agent at a deployment."""

import asyncio
import json
import shlex
from functools import partial
from typing import NamedTuple

from fastdeploy_dp.cli.operate import add_url, chosen_launcher
from fastdeploy_dp.cli.parser import Parser, client_key, say
from fastdeploy_dp.client.admin import urls_for_requests
from fastdeploy_dp.client.streams import StreamClient
from fastdeploy_dp.errors import OperationError
from fastdeploy_dp.ipc.control import Membership
from fastdeploy_dp.ipc.openai_wire import CHAT
from fastdeploy_dp.procs.logs import printable

KEY_VARIABLE = "FD_DP_API_KEY"
PROVIDER = "fastdeploy-dp"
PROBE_TIMEOUT = 30.0
MIN_CONTEXT = 64_000  # Claude Code's first request alone has up to 33,000 tokens
_NEEDS_KEY = f"the deployment needs a key; set {KEY_VARIABLE}, both for the agent and for this command"
_PROBE = {"messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
_TOOL = {"type": "function", "function": {"name": "wait", "parameters": {"type": "object", "properties": {}}}}

_quote = partial(json.dumps, ensure_ascii=False)  # a JSON string is a TOML string too


class Target(NamedTuple):
    url: str
    model: str
    context: int
    has_key: bool

    @property
    def max_output(self) -> int:
        """An agent keeps this much of the context free. Its own default would leave little of a short one."""
        return min(self.context // 4, 32_000)


def _claude(target: Target) -> str:
    values = {
        "ANTHROPIC_BASE_URL": target.url,
        "ANTHROPIC_MODEL": target.model,
        # Subagents and background tasks ask for these by name.
        **{f"ANTHROPIC_DEFAULT_{tier}_MODEL": target.model for tier in ("FABLE", "OPUS", "SONNET", "HAIKU")},
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(target.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(target.max_output),
    }
    lines = [f"export {name}={shlex.quote(value)}" for name, value in values.items()]
    return "\n".join([*lines, f'export ANTHROPIC_AUTH_TOKEN="${{{KEY_VARIABLE}:-none}}"'])


def _codex(target: Target) -> str:
    return f"""\
model = {_quote(target.model)}
model_provider = "{PROVIDER}"
model_context_window = {target.context}

[model_providers.{PROVIDER}]
name = "{PROVIDER}"
base_url = {_quote(f"{target.url}/v1")}
wire_api = "responses"\
""" + (f'\nenv_key = "{KEY_VARIABLE}"' if target.has_key else "")


def _opencode(target: Target) -> str:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{target.url}/v1", "apiKey": f"{{env:{KEY_VARIABLE}}}"},
        "models": {target.model: {"limit": {"context": target.context, "output": target.max_output}}},
    }
    return _quote({"model": f"{PROVIDER}/{target.model}", "provider": {PROVIDER: provider}}, indent=2)


_AGENTS = {
    "claude": (_claude, "Run these lines in the shell that starts Claude Code."),
    "codex": (_codex, "Put this at the top of ~/.codex/config.toml."),
    "opencode": (_opencode, "Save this as ~/.config/opencode/opencode.json."),
}


def connect(parser: Parser, argv: list[str]) -> int:
    parser.epilog = f"It changes no file and prints no key: the agent reads the key from {KEY_VARIABLE}."
    parser.add_argument("agent", choices=_AGENTS)
    parser.add_argument(
        "--name", help="with several models: the one that the agent uses (default: the first)"
    )
    add_url(parser)
    args = parser.read(argv)
    key = client_key()
    description = asyncio.run(chosen_launcher(args).describe())
    urls = urls_for_requests(description)
    model, context = _model_and_context(description.membership, args.name)
    client = partial(StreamClient, urls[:1], model, api_key=key, fingerprint=description.fingerprint)
    problem = asyncio.run(_tool_problem(client))
    write, usage = _AGENTS[args.agent]
    print(write(Target(urls[0], model, context, has_key=bool(key) or problem == _NEEDS_KEY)))
    say(usage)
    if problem:
        say(f"warning: {printable(problem)}")
    if context < MIN_CONTEXT:
        say(f"warning: a context of {context} tokens is short for an agent; raise --max-model-len if you can")
    return 0


def _model_and_context(membership: Membership, name: str | None) -> tuple[str, int]:
    served = {each: model.key for model in membership.served if not model.is_leaving for each in model.names}
    if (name := name or next(iter(served), "")) not in served:
        raise OperationError(f"--name: no such model is served; use one of: {', '.join(served)}")
    ready = [m.announcement for m in membership.members if m.announcement and m.model == served[name]]
    if not ready:
        raise OperationError(f"no rank of {name} is ready; wait until `status` shows one")
    if not (lengths := [each.max_model_len for each in ready if each.max_model_len]):
        raise OperationError("the engine does not report its context length; serve it with --max-model-len")
    return name, min(lengths)


async def _tool_problem(new_client: partial[StreamClient]) -> str:
    """Empty if the model can call tools. An engine that cannot either refuses a tool, or leaves it out."""
    async with new_client(token_timeout=PROBE_TIMEOUT) as client:
        if failure := (plain := await client.stream(CHAT, _PROBE)).failure:
            return _NEEDS_KEY if plain.status == 401 else f"could not try a tool call: {failure}"
        offered = await client.stream(CHAT, _PROBE | {"tools": [_TOOL]})
    is_left_out = plain.usage and offered.usage and plain.usage.prompt_tokens == offered.usage.prompt_tokens
    cause = offered.failure or (is_left_out and "its chat template leaves them out; serve another model")
    return f"the model cannot call tools, which an agent needs: {cause}" if cause else ""
