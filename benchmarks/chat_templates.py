"""Checks that real chat templates render coding agents' conversations with all of their text.

    python -m benchmarks.chat_templates FOLDER

The folder holds .jinja files, such as llama.cpp's models/templates. The exit status is 1 if a template that
renders plain chat loses text or fails, and the start would not have warned of that.
"""

import argparse
import json
import sys
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory

from fastdeploy_dp.checkpoint.chat_template import ChatTemplate
from fastdeploy_dp.gateway.api_error import ApiError
from fastdeploy_dp.gateway.builtin.chat_prompt import render_chat
from fastdeploy_dp.gateway.protocols.requests import ChatRequest, validate
from fastdeploy_dp.gateway.translation.messages_request import messages_to_chat
from fastdeploy_dp.gateway.translation.responses_request import (
    chat_messages,
    read_responses_request,
    responses_to_chat,
)

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "description": "Which file"},
        "limit": {"type": "integer", "description": "How many lines"},
        "mode": {"type": "string", "enum": ["text", "hex"]},
        "ranges": {"type": "array", "items": {"type": "object", "properties": {"start": {"type": "number"}}}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    },
    "required": ["path"],
    "additionalProperties": False,
}


class Texts(list):
    """Makes a conversation's texts, and keeps them to be looked for in the prompt."""

    def __call__(self, length=0):
        self.append(f"Text{len(self)}End")
        return self[-1] + " word" * length


def call_id(number):
    return f"call_{number:024x}"


def claude_code(text, turns):
    def use(number):
        return {"type": "tool_use", "id": call_id(number), "name": "Read", "input": {"path": text()}}

    def result(number):
        return {"type": "tool_result", "tool_use_id": call_id(number), "content": text()}

    def say(role, *blocks):
        content = [{"type": "text", "text": block} if isinstance(block, str) else block for block in blocks]
        return {"role": role, "content": content}

    body = {
        "max_tokens": 100,
        "system": [{"type": "text", "text": text(2000)}, {"type": "text", "text": text()}],
        "tools": [{"name": "Read", "description": text(2000), "input_schema": SCHEMA}],
    }
    steps = [
        lambda: [say("user", text(), text()), say("system", text(1000))],
        lambda: [say("assistant", text(), use(1), use(2)), say("user", result(1), result(2))],
        lambda: [say("assistant", use(3)), say("user", result(3)), say("system", text())],
        lambda: [say("assistant", text(), use(4)), say("user", result(4), text())],
        lambda: [say("assistant", text()), say("user", text()), say("system", text())],
    ]
    return messages_to_chat(body | {"messages": [message for step in steps[:turns] for message in step()]})


def codex(text, turns):
    def say(role, length=0):
        return {"role": role, "content": [{"type": "input_text", "text": text(length)}]}

    def call(number):
        arguments = json.dumps({"path": text()})
        return {"type": "function_call", "call_id": call_id(number), "name": "read", "arguments": arguments}

    def output(number, kind="function_call_output"):
        return {"type": kind, "call_id": call_id(number), "output": text()}

    def patch(number):
        return {"type": "custom_tool_call", "call_id": call_id(number), "name": "patch", "input": text()}

    read = {"type": "function", "name": "read", "description": text(2000), "parameters": SCHEMA}
    tools = [read, {"type": "custom", "name": "patch", "description": text()}]
    tools.append({"type": "namespace", "name": "mcp", "description": text(), "tools": [read]})
    body = {"instructions": text(2000), "tools": tools}
    steps = [
        lambda: [say("developer", 1000), say("user"), say("user")],
        lambda: [say("assistant"), call(1), call(2), output(1), output(2)],
        lambda: [patch(3), output(3, "custom_tool_call_output")],
        lambda: [call(4), output(4), say("user")],
        lambda: [say("assistant"), say("developer"), say("user"), say("user")],
    ]
    body["input"] = [item for step in steps[:turns] for item in step()]
    request = read_responses_request(body)
    return responses_to_chat(request, body, chat_messages(request.input))


def check(template):
    """What is wrong, or None; and the least share of a prompt that the next one begins with."""
    kept = 1.0
    for agent in (claude_code, codex):
        earlier = ""
        for turns in range(1, 6):
            texts = Texts()
            try:
                prompt = render_chat(template, validate(agent(texts, turns), ChatRequest))
            except ApiError as error:
                return f"{agent.__name__}, turn {turns}: {error}", 0.0
            if lost := [text for text in texts if text not in prompt]:
                return f"{agent.__name__}, turn {turns}: loses {lost}", 0.0
            if earlier:
                same = next(
                    (n for n, (a, b) in enumerate(zip(earlier, prompt, strict=False)) if a != b), len(earlier)
                )
                kept = min(kept, same / len(earlier))
            earlier = prompt
    return None, kept


def renders_plain_chat(template):
    """A template that is only for requests with tools counts too."""
    for tools in ([], [{"type": "function", "function": {"name": "read", "description": "Reads"}}]):
        try:
            body = {"messages": [{"role": "user", "content": "Hello"}], "tools": tools}
            return "Hello" in render_chat(template, validate(body, ChatRequest))
        except ApiError:
            continue
    return False


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("folder", type=Path)
    files = sorted(parser.parse_args().folder.glob("*.jinja"))
    if not files:
        parser.error("the folder has no .jinja files")
    counts = Counter({"templates": len(files), "fail without a warning": 0})
    with TemporaryDirectory() as model:
        Path(model, "tokenizer_config.json").write_text('{"bos_token": "<s>", "eos_token": "</s>"}')
        for file in files:
            template = ChatTemplate(Path(model), file.read_text())
            if not renders_plain_chat(template):
                print(f"{file.stem}: is not for chat")
                continue
            fit, (problem, kept) = template.fits[True], check(template)
            verdict = "fail with a warning" if fit.warning else "fail without a warning"
            counts.update(["render plain chat", verdict if problem else "render both agents in full"])
            counts["keep 95% of the earlier prompt at each turn"] += kept >= 0.95
            counts["allow tool_choice: auto"] += bool(template.call_format)
            counts["need a rewrite"] += bool(fit.rewritten)
            notes = [problem or f"keeps {kept:.0%}", *fit.rewritten, fit.warning]
            print(f"{file.stem}: {'; '.join(filter(None, notes))}")
    print(*(f"{count:4} {what}" for what, count in counts.items()), sep="\n")
    return int(counts["fail without a warning"] > 0)


if __name__ == "__main__":
    sys.exit(main())
