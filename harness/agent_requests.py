"""Requests in the shapes that Claude Code, Codex and opencode send. The words are our own."""

import json
import random

PATHS = {"claude": "/v1/messages?beta=true", "codex": "/v1/responses", "opencode": "/v1/chat/completions"}
_WORDS = "the a file line test fix run read of to in if is code\n".split(" ")  # noqa: SIM905
_TOOLS = 12
_CACHED = {"cache_control": {"type": "ephemeral"}}
_SCHEMA = {
    "type": "object",
    "properties": {
        name: {"type": "string", "description": f"Its {name}."} for name in ("path", "old", "new")
    },
    "required": ["path"],
    "additionalProperties": False,
}


def _prose(words, seed):
    return " ".join(random.Random(seed).choices(_WORDS, k=words))


def agent_request(agent, turns, *, prompt_words=600, result_words=10):
    """The streamed request that follows `turns` calls of a tool. Each request continues the one before it.

    Half of `prompt_words` are instructions, and half describe tools.
    """
    tools = [
        {"name": f"tool_{n}", "description": _prose(prompt_words // 2 // _TOOLS, n)} for n in range(_TOOLS)
    ]
    calls = [(f"call_{n}", {"path": f"{n}.txt"}, _prose(result_words, f"result {n}")) for n in range(turns)]
    build = {"claude": _claude, "codex": _codex, "opencode": _opencode}[agent]
    return {"stream": True, **build(_prose(prompt_words // 2, "instructions"), tools, calls)}


def _claude(instructions, tools, calls):
    def text(words):
        return {"type": "text", "text": words}

    messages = [
        {"role": "user", "content": [text("<reminder>Be brief.</reminder>"), text("Fix the note.")]},
        {"role": "system", "content": "The folder is /work." if calls else [text("The folder is /work.")]},
    ]
    for call_id, arguments, result in calls:
        thought = {"type": "thinking", "thinking": "Hm.", "signature": "s"}
        use = {"type": "tool_use", "id": call_id, "name": "tool_0", "input": arguments}
        told = {"type": "tool_result", "tool_use_id": call_id, "content": result, "is_error": False}
        messages += [
            {"role": "assistant", "content": [thought, text("I will look."), use]},
            {"role": "user", "content": [told | _CACHED]},
        ]
    deferred = {"name": "rarely_used", "defer_loading": True}
    return {
        "system": [text(f"x-anthropic-billing-header: {len(calls)}"), text(instructions) | _CACHED],
        "messages": messages,
        "tools": [tool | {"input_schema": _SCHEMA} for tool in [deferred, *tools]],
        "max_tokens": 32_000,
        "metadata": {"user_id": "someone"},
        "thinking": {"type": "adaptive", "display": "omitted"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "output_config": {"effort": "high"},
    }


def _codex(instructions, tools, calls):
    def message(role, words):
        part = {"type": "output_text" if role == "assistant" else "input_text", "text": words}
        return {"type": "message", "id": f"msg_{len(words)}", "role": role, "content": [part]}

    items = [message("developer", instructions), message("developer", "Be brief.")]
    items += [message("user", "The folder is /work."), message("user", "Fix the note.")]
    for call_id, arguments, result in calls:
        thought = {"summary": [], "content": [{"type": "reasoning_text", "text": "Hm."}]}
        call = {"call_id": call_id, "name": "tool_0", "arguments": json.dumps(arguments)}
        items += [
            {"type": "reasoning", "encrypted_content": None, **thought},
            message("assistant", "I will look."),
            {"type": "function_call", "status": "completed", **call},
            {"type": "function_call_output", "call_id": call_id, "output": result},
        ]
    functions = [tool | {"type": "function", "strict": False, "parameters": _SCHEMA} for tool in tools]
    namespace = {"type": "namespace", "name": "helpers", "description": "More.", "tools": functions[4:]}
    return {
        "input": items,
        "tools": [*functions[:4], namespace, {"type": "web_search", "external_web_access": False}],
        "tool_choice": "auto",
        "parallel_tool_calls": True,
        "reasoning": {"summary": "auto"},
        "store": False,
        "include": ["reasoning.encrypted_content"],
        "prompt_cache_key": "a-conversation",
        "client_metadata": {"turn_id": str(len(calls))},
    }


def _opencode(instructions, tools, calls):
    messages = [{"role": "system", "content": instructions}, {"role": "user", "content": "Fix the note."}]
    for call_id, arguments, result in calls:
        function = {"name": "tool_0", "arguments": json.dumps(arguments)}
        call = {"id": call_id, "type": "function", "function": function}
        messages += [
            {
                "role": "assistant",
                "content": "I will look.",
                "reasoning_content": "Hm.",
                "tool_calls": [call],
            },
            {"role": "tool", "tool_call_id": call_id, "content": result},
        ]
    return {
        "messages": messages,
        "tools": [{"type": "function", "function": tool | {"parameters": _SCHEMA}} for tool in tools],
        "tool_choice": "auto",
        "max_tokens": 32_000,
        "stream_options": {"include_usage": True},
    }
