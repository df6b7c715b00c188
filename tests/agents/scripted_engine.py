"""An engine whose model follows a script. Run it with `--engine command`, and give it its port and rank.

The fault `script` holds a JSON list of steps, each a call's name and arguments. An answer names its step,
so the conversation itself says how far the script has got, also after it has been summarized.
"""

import json
import os
import re
import sys
import threading
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

CONTEXT = 64_000
FINAL_ANSWER = "The script has ended."
STEP = re.compile(r"Step (\d+) of the script")
_ASKS_FOR_SUMMARY = re.compile(r"(create|produce|construct) [\w ]*summary", re.IGNORECASE)


def prompt_of(body):
    """In the order of most chat templates: the system message, the tools, and then the turns."""
    first, *rest = body.get("messages") or [body["prompt"]]
    parts = [first, body.get("tools", []), *rest]
    return "".join(json.dumps(part, ensure_ascii=False) for part in parts)


def steps_done(body):
    return max(map(int, STEP.findall(prompt_of(body))), default=0)


def answer_to(body, script):
    """Its kind, its text and its call."""
    messages = body.get("messages", [{}])
    done = steps_done(body)
    if messages[-1].get("role") == "user" and _ASKS_FOR_SUMMARY.search(json.dumps(messages[-1])):
        return "summary", f"<summary>Step {max(done, reached())} of the script is done.</summary>", None
    if not body.get("tools") or body.get("tool_choice") == "none":
        return "aside", "A few words of text, such as a title.", None
    if done >= len(script):
        return "turn", FINAL_ANSWER, None
    return "turn", f"Step {done + 1} of the script comes next.", script[done]


def reached():
    """An agent may cut the history that it asks to have summarized."""
    return max(map(int, STEP.findall(json.dumps([each["text"] for each in entries(FOLDER)]))), default=0)


def entries(folder):
    with suppress(FileNotFoundError):
        return list(map(json.loads, Path(folder, "requests.jsonl").read_bytes().split(b"\n")[:-1]))
    return []


def deltas(text, call, call_id):
    yield from ({"reasoning": word} for word in ("Let", " me", " think."))
    yield from ({"content": word} for word in re.findall(r" ?\S+", text))
    if call:
        yield {"tool_calls": [{"index": 0, "id": call_id, "type": "function", "function": {"name": call[0]}}]}
        for piece in re.findall(".{1,8}", json.dumps(call[1])):
            yield {"tool_calls": [{"index": 0, "function": {"arguments": piece}}]}


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.reply(200, {"data": [{"id": "scripted", "max_model_len": CONTEXT}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if not self.path.endswith("/completions"):
            return self.reply(404, {})
        if (FOLDER / "drop_tools").exists():
            body.pop("tools", None)
        if (FOLDER / "refuse_tools").exists() and "tools" in body:
            return self.reply(400, {"error": {"message": "This server has no parser for tool calls."}})
        tokens = len(prompt := prompt_of(body)) // 4
        kind, text, call = answer_to(body, json.loads((FOLDER / "script").read_text()))
        if tokens >= (limit := int((FOLDER / "context").read_text())):
            kind = "overflow"
            text = f"This model's maximum context length is {limit} tokens. However, you sent {tokens}."
        with (FOLDER / "requests.jsonl").open("ab", buffering=0) as log:
            log.write(json.dumps({"kind": kind, "text": text, "body": body}).encode() + b"\n")
        if kind == "overflow":
            return self.reply(400, {"error": {"message": text}})
        usage = {"prompt_tokens": tokens, "completion_tokens": 20, "total_tokens": tokens + 20}
        if not body.get("stream"):
            choice = {"index": 0, "text": text, "message": {"content": text}, "finish_reason": "stop"}
            return self.reply(200, {"choices": [choice], "usage": usage})
        self.begin(200, "text/event-stream")
        events = [{"role": "assistant"}, *deltas(text, call, f"call_{zlib.crc32(prompt.encode()):08x}")]
        for number, delta in enumerate(events):
            if number == len(events) - 2 and kind == "turn":
                self.hold_once(steps_done(body) + 1)
            self.event(delta)
        self.event({}, "tool_calls" if call else "stop")
        self.wfile.write(
            b"data: %b\n\ndata: [DONE]\n\n" % json.dumps({"choices": [], "usage": usage}).encode()
        )
        return None

    def hold_once(self, turn):
        """With the fault `hold`, each turn's first attempt stops here until its rank is killed."""
        if (FOLDER / "hold").exists() and not (held := FOLDER / f"held-{turn}").exists():
            held.write_text(sys.argv[2])
            threading.Event().wait()

    def event(self, delta, finish_reason=None):
        chunk = {
            "id": "chatcmpl-1",
            "choices": [{"index": 0, "delta": delta, "finish_reason": finish_reason}],
        }
        self.wfile.write(b"data: %b\n\n" % json.dumps(chunk).encode())

    def begin(self, status, kind):
        self.send_response(status)
        self.send_header("content-type", kind)
        self.end_headers()

    def reply(self, status, content):
        self.begin(status, "application/json")
        self.wfile.write(json.dumps(content).encode())

    def log_message(self, *arguments):
        pass


if __name__ == "__main__":
    FOLDER = Path(os.environ["TEST_FAULTS"])
    ThreadingHTTPServer(("127.0.0.1", int(sys.argv[1])), Handler).serve_forever()
