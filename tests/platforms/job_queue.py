"""RunPod's side of a serverless worker, as its SDK expects it, on loopback."""

import itertools
import json
import threading
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

from harness.deployment import PATIENCE, wait_for

KEY = "key-of-the-queue"


class JobQueue(ThreadingHTTPServer):
    """Use with `with`. Like the real one, it holds a poll open until it has something to say."""

    request_queue_size = 128

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Worker)
        self.waiting, self.to_stop, self.pings = [], [], []
        self.streamed, self.results = defaultdict(list), {}
        self.open_polls = 0
        self.accepting = threading.Event()  # while it is clear, the worker's streamed outputs get no reply
        self.accepting.set()
        self.changed = threading.Condition()
        self.closed = False
        self._ids = itertools.count()
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *_):
        with self.changed:
            self.closed = True
            self.changed.notify_all()
        self.accepting.set()
        self.shutdown()
        self.server_close()

    @property
    def env(self):
        url = f"http://127.0.0.1:{self.server_port}"
        return {
            "RUNPOD_WEBHOOK_GET_JOB": f"{url}/job-take/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_STREAM": f"{url}/job-stream/$RUNPOD_POD_ID/$ID?gpu=none",
            "RUNPOD_WEBHOOK_POST_OUTPUT": f"{url}/job-done/$RUNPOD_POD_ID/$ID?gpu=none",
            "RUNPOD_WEBHOOK_PING": f"{url}/ping/$RUNPOD_POD_ID",
            "RUNPOD_PING_INTERVAL": "1000",
            "RUNPOD_POD_ID": "pod",
            "RUNPOD_AI_API_KEY": KEY,
        }

    def submit(self, job_input):
        job = f"job-{next(self._ids)}"
        self._add(self.waiting, {"id": job, "input": job_input})
        return job

    def cancel(self, job):
        self._add(self.to_stop, job)

    def result(self, job):
        return wait_for(lambda: self.results.get(job))

    def output(self, job_input):
        result = self.result(self.submit(job_input))
        assert "error" not in result, result
        return result["output"]

    def error(self, job):
        return json.loads(self.result(job)["error"])

    def take(self, items, count):
        with self.changed:
            self.changed.wait_for(lambda: items or self.closed, PATIENCE)
            taken, items[:count] = items[:count], []
            return taken

    def _add(self, items, item):
        with self.changed:
            items.append(item)
            self.changed.notify_all()


class _Worker(BaseHTTPRequestHandler):
    def do_GET(self):
        queue, (kind, _, query) = self.server, self._read_path()
        if kind == "ping":
            queue.pings.append(query)
            self._reply({})
        elif kind == "job-stop":
            self._reply({"jobsToStop": queue.take(queue.to_stop, 100)})
        else:
            queue.open_polls += 1
            jobs = queue.take(queue.waiting, int(query.get("batch_size", 1)))
            queue.open_polls -= 1
            self._reply(None if not jobs else jobs if kind == "job-take-batch" else jobs[0])

    def do_POST(self):
        queue, (kind, job, _) = self.server, self._read_path()
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        if kind == "job-stream":
            queue.streamed[job].append(body["output"])
            queue.accepting.wait(PATIENCE)
        else:
            queue.results[job] = body
        self._reply({})

    def _read_path(self):
        assert self.headers["authorization"] == KEY
        url = urlsplit(self.path)
        _, kind, *_, last = url.path.split("/")
        return kind, last, dict(parse_qsl(url.query))

    def _reply(self, content):
        body = b"" if content is None else json.dumps(content).encode()
        with suppress(ConnectionError):
            self.send_response(200 if body else 204)
            self.send_header("content-type", "application/json")
            self.send_header("content-length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    def log_message(self, *_):
        pass
