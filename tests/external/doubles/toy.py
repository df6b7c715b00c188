"""What the doubles share: a toy model, faults on cue, and a small HTTP server.

A fault is on while a file of its name, or of its name and the server's pid, exists in $TEST_FAULTS.
Each server logs its start and its requests in `seen.jsonl` there.
"""

import codecs
import json
import mmap
import os
import select
import socket
import sys
import threading
import time
import zlib
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

WORDS = [b" the", b" cat", b" sat", b" on", b" a", b" mat", b","]
PIECES = [bytes([byte]) for byte in range(256)] + WORDS
WIDE = ["猫".encode(), "🙂".encode()]  # a token for each byte
MAX_LEN = 4096
generated = 0
accepted = 0  # prompt tokens, counted before the model has seen them
weights = b""  # what an update has sent; it changes every token


def fault(name):
    for file in (f"{name}.{os.getpid()}", name):
        try:
            return Path(os.environ["TEST_FAULTS"], file).read_text() or "on"
        except FileNotFoundError:
            pass
    return None


def record(**entry):
    with Path(os.environ["TEST_FAULTS"], "seen.jsonl").open("ab", buffering=0) as log:
        log.write(json.dumps({"pid": os.getpid(), **entry}).encode() + b"\n")


def tokenize(text):
    data, ids = text.encode(), []
    while data:
        ids.append(next((256 + i for i, word in enumerate(WORDS) if data.startswith(word)), data[0]))
        data = data[len(PIECES[ids[-1]]) :]
    return ids


def detokenize(ids):
    return b"".join(PIECES[token] for token in ids).decode(errors="replace")


def chat_prompt(messages):
    """With the fault `one_system`, its template drops each system message but a leading one."""
    kept = [m for n, m in enumerate(messages) if not (n and m["role"] == "system" and fault("one_system"))]
    return tokenize("".join(f"<{m['role']}>{m['content']}{m.get('tool_calls', '')}" for m in kept) + "<a>")


def next_token(ids):
    """Depends on all that went before, so a token lost or repeated on resuming changes the rest."""
    data = b"".join(PIECES[token] for token in ids)
    for character in WIDE:
        for length in range(1, len(character)):
            if data.endswith(character[:length]):
                return character[length]
    choices = [*range(256, len(PIECES)), *(character[0] for character in WIDE)]
    return choices[zlib.crc32(data + weights) % len(choices)]


def generate(prompt, count, may_step=lambda: True):
    """Yields each token with its text, which is empty within a character."""
    global generated, accepted
    accepted += len(prompt)
    ids, decoder = list(prompt), codecs.getincrementaldecoder("utf-8")("replace")
    for done in range(count):
        while (frozen := fault("freeze") or not may_step()) or done >= int(fault("hold") or count):
            generated += not frozen  # a held server is busy with something else
            yield None, ""
            time.sleep(0.01)
        if pause := fault("slow"):
            time.sleep(float(pause))
        ids.append(next_token(ids))
        generated += 1
        yield ids[-1], decoder.decode(PIECES[ids[-1]])


def listen(port):
    listener = socket.create_server(("127.0.0.1", port))

    def drain():
        while True:
            with listener.accept()[0] as connection:
                if word := connection.recv(200):
                    arrived.add(word.decode())

    threading.Thread(target=drain, daemon=True).start()


arrived = set()  # what others have sent to `listen`


def tell(port, word=""):
    try:
        with socket.create_connection(("127.0.0.1", int(port))) as connection:
            connection.sendall(word.encode())
    except OSError:
        return False
    return True


def share_memory(name):
    """As engines do, with nothing to remove it after SIGKILL."""
    with open(f"/dev/shm/{name}", "w+b") as file:
        file.truncate(16)
        return mmap.mmap(file.fileno(), 16)


class Left(Exception):
    pass


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    key = None

    def do_GET(self):
        raw = self.rfile.read(int(self.headers.get("content-length", 0)))
        if self.path.startswith("/v1") and self.key and self.headers["authorization"] != f"Bearer {self.key}":
            return self.reply(401, {"error": "Unauthorized"})
        is_json = raw and self.headers["content-type"] == "application/json"
        body = json.loads(raw) if is_json else {}
        if self.command == "POST":
            headers = {
                name: value for name, value in self.headers.items() if name.startswith(("x-", "trace"))
            }
            record(
                path=self.path,
                body=body,
                raw=raw.decode("latin-1"),
                id=self.headers["x-request-id"],
                headers=headers,
            )
            for _ in range(int(fault("verbose") or 0)):
                print(f"received {body}".ljust(100, "."), flush=True)
        try:
            return self.route(body)
        except (Left, ConnectionError):
            record(left=body)
            self.close_connection = True

    do_POST = do_GET

    def handle(self):
        with suppress(ConnectionError):
            super().handle()

    def reply(self, status, content, kind="application/json"):
        data = (
            b"" if status == 304 else (content if isinstance(content, str) else json.dumps(content)).encode()
        )
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header("content-length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    def begin_stream(self):
        self.send_response(200)
        self.send_header("content-type", "text/event-stream; charset=utf-8")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()

    def event(self, content):
        data = b"data: %b\n\n" % (content if isinstance(content, str) else json.dumps(content)).encode()
        self.wfile.write(b"%x\r\n%b\r\n" % (len(data), data))

    def end_stream(self):
        self.event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def tokens(self, *arguments):
        for token, text in generate(*arguments):
            if select.select([self.connection], [], [], 0)[0]:
                raise Left
            if token is not None:
                yield token, text

    def log_message(self, *arguments):
        pass


def usage(prompt, ids):
    return {"prompt_tokens": len(prompt), "completion_tokens": len(ids), "total_tokens": len(prompt + ids)}


def serve_beside(handler, port):
    threading.Thread(
        target=ThreadingHTTPServer(("127.0.0.1", port), handler).serve_forever, daemon=True
    ).start()


def serve(handler, port):
    """Always on loopback, whatever host was asked for."""
    ThreadingHTTPServer.request_queue_size = 512
    server = ThreadingHTTPServer(("127.0.0.1", port), handler)
    record(argv=sys.argv[1:], env=dict(os.environ), cores=sorted(os.sched_getaffinity(0)))
    server.serve_forever()
