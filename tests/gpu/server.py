"""A tiny OpenAI-compatible server that holds memory on a GPU. It needs PyTorch, and nothing of ours.

Run it as `server.py PORT RANK MEBIBYTES`. As in vLLM and FastDeploy, the GPU is used by a worker process in a
session of its own. That worker never ends by itself, so only the supervisor's cleanup can free its memory.

It looks for two files in $TEST_FAULTS. `hold_start` keeps a new worker off the GPU. `long_kernel.RANK` makes
that rank's next request start a kernel that runs for an hour.
"""

import json
import os
import subprocess
import sys
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

port, rank, mebibytes = map(int, sys.argv[1:4])
faults = Path(os.environ["TEST_FAULTS"])
HOUR_OF_CYCLES = 3600 * 2 * 10**9


def work():
    """Computes something for each line on standard input, and answers with a line on standard output."""
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # whatever a library prints goes to the log
    import torch

    while (faults / "hold_start").exists():
        time.sleep(0.05)
    ballast = torch.ones(mebibytes << 20, dtype=torch.uint8, device="cuda")
    uuids = [str(torch.cuda.get_device_properties(index).uuid) for index in range(torch.cuda.device_count())]
    for _ in sys.stdin:
        if (cue := faults / f"long_kernel.{rank}").exists():
            torch.cuda._sleep(HOUR_OF_CYCLES)  # returns at once; the sum below waits for the kernel
            cue.unlink()
        total = ballast[:1000].sum().item()
        print(json.dumps({"uuids": uuids, "sum": total, "worker": os.getpid()}), file=answers)
    threading.Event().wait()


def compute():
    with one_at_a_time:
        print(file=worker.stdin, flush=True)
        return worker.stdout.readline().strip() or os._exit(1)


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        """Even /health passes while the worker is stuck."""
        self.reply(200, {"data": [{"id": "gpu-check"}]})

    def do_POST(self):
        self.rfile.read(int(self.headers["content-length"]))
        if self.path == "/v1/completions":
            self.reply(200, {"choices": [{"index": 0, "text": compute(), "finish_reason": "length"}]})
        else:
            self.reply(404, {"detail": "Not Found"})

    def reply(self, status, content):
        body = json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *arguments):
        pass


if sys.argv[4:] == ["worker"]:
    work()
pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
worker = subprocess.Popen([sys.executable, *sys.argv, "worker"], start_new_session=True, **pipes)
one_at_a_time = threading.Lock()
compute()
ThreadingHTTPServer(("127.0.0.1", port), Handler).serve_forever()
