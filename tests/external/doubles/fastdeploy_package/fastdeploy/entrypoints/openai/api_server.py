"""A strict double of FastDeploy's API server, with its bad habits.

It exits with 0 when it fails, starts a worker in a session of its own, leaves shared memory behind,
answers 500 to a client's mistake, and hangs when a member of its group or its partner in a pair is gone. It
counts a prompt's tokens on arrival, and checks no request against its runner. Over ipc, a prefill server
sends KV to the decode server that it first met on a device, even if that has ended.
"""

import argparse
import mmap
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
import zlib
from pathlib import Path

import toy
import yaml


def ports(text):
    return [int(port) for port in str(text).split(",")]


parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("model", "served-model-name", "config", "router", "quantization", "ips", "runner", "revision"):
    parser.add_argument(f"--{name}")
for name in ("port", "metrics-port", "controller-port", "max-model-len", "max-num-seqs"):
    parser.add_argument(f"--{name}", type=int)
for name in ("engine-worker-queue-port", "cache-queue-port", "pd-comm-port", "rdma-comm-ports"):
    parser.add_argument(f"--{name}", type=ports)
parser.add_argument("--host", default="0.0.0.0")
parser.add_argument("--max-num-batched-tokens", type=int)
parser.add_argument("--max-concurrency", type=int, default=512)
parser.add_argument("--tensor-parallel-size", type=int, default=1)
parser.add_argument("--data-parallel-size", type=int, default=1)
parser.add_argument("--local-data-parallel-id", type=int, default=0)
parser.add_argument("--enable-expert-parallel", action="store_true")
parser.add_argument("--dynamic-load-weight", action="store_true")
parser.add_argument("--splitwise-role", choices=["mixed", "prefill", "decode"], default="mixed")
parser.add_argument("--cache-transfer-protocol", default="ipc,rdma")
parser.add_argument("--scheduler-name", choices=["local", "global", "splitwise", "dp"], default="local")
args = parser.parse_args()
config = yaml.safe_load(Path(args.config).read_text()) if args.config else {}
parser.set_defaults(**config)
args = parser.parse_args()
toy.MAX_LEN = args.max_model_len or 2048
runner = args.runner or toy.fault("runner") or "generate"  # without the option, it goes by the model's files
open_requests = threading.Semaphore(args.max_concurrency)
tp, dp, own, role = (
    args.tensor_parallel_size,
    args.data_parallel_size,
    args.local_data_parallel_id,
    args.splitwise_role,
)
devices = os.environ.get("XPU_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"]
devices = [str(int(device)) for device in devices.split(",")]
served = args.served_model_name or args.model

nodes = len(args.ips.split(",")) if args.ips else 1
assert nodes == 1 or tp * dp == 8 * nodes, "it takes each node to have 8 devices"
assert len(devices) * nodes == tp * dp, f"{len(devices)} devices for tp {tp} and dp {dp}"
assert own < dp, "local_data_parallel_id is out of range"
assert int(os.environ.get("FD_ENABLE_MULTI_API_SERVER", "0")) or dp == 1, "would fork ranks without a port"
assert role == "mixed" or args.router or args.scheduler_name != "local", "splitwise needs a router"
assert set(args.cache_transfer_protocol.split(",")) <= {"ipc", "rdma"}
# The real one would only warn, and take free ports that nobody has been told of.
assert len(args.engine_worker_queue_port) == len(args.cache_queue_port) == dp
assert role == "mixed" or (len(args.pd_comm_port), len(args.rdma_comm_ports)) == (dp, dp * tp)
queue_port = args.engine_worker_queue_port[own]
INFO_TYPES = {
    **dict.fromkeys(["prefill_ip", "decode_ip", "prefill_connector_port", "decode_connector_port"], str),
    "decode_device_ids": list,
    "decode_rdma_ports": list,
    "transfer_protocol": str,
    "decode_tp_size": int,
}


def group_is_whole():
    return all(toy.tell(port) for port in args.engine_worker_queue_port if port != queue_port)


def handles_name(device):
    return f"key_caches.{os.environ['TEST_DEPLOYMENT']}.device{device}"


def open_handles(device):
    """A prefill server reads a decode server's file at its first transfer there, and keeps the pointers."""
    if device not in pointers:
        with open(f"/dev/shm/{handles_name(device)}", "r+b") as file:
            handles[device] = mmap.mmap(file.fileno(), 16)
        pointers[device] = int(handles[device].read())
    return pointers[device]


pointers = {}  # by device: the pid of the decode server whose memory gets the KV


class MetricsHandler(toy.Handler):
    def route(self, body):
        if self.path == "/metrics":
            counts = {"generation": toy.generated, "prompt": toy.accepted}
            page = "".join(f"fastdeploy:{name}_tokens_total {count}\n" for name, count in counts.items())
            self.reply(200, page, "text/plain")
        elif self.path == "/config-info" and not toy.fault("no_config_info"):
            self.reply(
                200, {"model_config": {"runner_type": runner}, "env_config": {"FD_API_KEY": [Handler.key]}}
            )
        else:
            self.reply(404, {"detail": "Not Found"})


class Handler(MetricsHandler):
    key = os.environ.get("FD_API_KEY")

    def refuse(self, message, kind="invalid_request_error", status=500):
        error = {"message": message, "type": kind, "param": None, "code": None}
        if toy.fault("old_errors"):
            return self.reply(200, {"object": "error", "message": message, "code": 400})
        return self.reply(status, {"error": error})

    def route(self, body):
        if self.path == "/health":
            self.reply(304 if toy.fault("no_weights") else int(toy.fault("health") or 200), "")
        elif self.path in ("/metrics", "/config-info") and not args.metrics_port:
            super().route(body)
        elif self.path.startswith("/v1") and toy.fault("no_weights"):
            self.reply(304, "")
        elif self.path == "/v1/models" and toy.fault("later_node"):
            self.refuse("Only master node can accept models request", "internal_error", 200)
        elif self.path == "/v1/models":
            self.reply(
                200, {"data": [{"id": served, "owned_by": "FastDeploy", "max_model_len": toy.MAX_LEN}]}
            )
        elif self.path in ("/v1/pause", "/v1/update_weights", "/v1/resume") and args.dynamic_load_weight:
            toy.weights = body.get("version", toy.weights.decode()).encode()
            self.reply(200, {"status": "success"})
        elif self.path == "/v1/embeddings" and not body.get("input"):
            self.refuse("The input is empty", status=200)
        elif self.path in ("/v1/embeddings", "/v1/reward"):
            if runner != "pooling":
                self.hang()  # it would generate to the end of the context
            self.reply(200, {"route": self.path, "data": [{"embedding": [0.1, 0.25]}]})
        elif self.path not in ("/v1/completions", "/v1/chat/completions"):
            self.reply(404, {"detail": "Not Found"})
        elif ("messages" if "chat" in self.path else "prompt") not in body:
            self.reply(422, {"detail": "Field required"})
        elif args.served_model_name and body.get("model", served) not in (served, "default"):
            self.refuse(f"Unsupported model: {body['model']}", "internal_error")
        elif runner == "pooling":
            self.hang()
        elif not open_requests.acquire(blocking=False):
            self.reply(429, {"detail": "Too many requests"})
        else:
            try:
                self.complete(body, "chat" in self.path)
            finally:
                open_requests.release()

    def hang(self):
        next(self.tokens([], 1, lambda: False))

    def complete(self, body, chat):
        text = body.get("prompt")
        prompt = body.get("prompt_token_ids") or (
            toy.chat_prompt(body["messages"]) if chat else toy.tokenize(text)
        )
        if len(prompt) >= toy.MAX_LEN:
            return self.refuse(f"Input text is too long, length of prompt token({len(prompt)})")
        count = min(body.get("max_tokens") or toy.MAX_LEN, toy.MAX_LEN - len(prompt))
        if role != "mixed":
            info = body.get("disaggregate_info") or {}
            if {name: type(value) for name, value in info.items()} != INFO_TYPES:
                return self.refuse("disaggregate_info is missing or wrong", "internal_error")
            assert info[f"{role}_connector_port"] == str(args.pd_comm_port[own])
            count = 1 if role == "prefill" else count
            target = "rdma"
            if role == "prefill" and info["transfer_protocol"] == "ipc":
                try:
                    target = open_handles(info["decode_device_ids"][0])
                except FileNotFoundError:
                    return self.refuse("Failed to open shared memory slab", "internal_error")

        # It is of use only for the same prompt.
        cache = f"{body.get('request_id')} {zlib.crc32(str(prompt).encode())}"

        def targets():
            return {word.split()[-1] for word in list(toy.arrived) if word.startswith(f"{cache} ")}

        def pieces():
            context = prompt
            if role == "decode":
                next(self.tokens([], 1, targets))
                if not targets() & {"rdma", str(os.getpid())}:  # the KV went to a dead server's memory
                    context = prompt[:-1]
            for piece in self.tokens(context, count, group_is_whole):
                if role == "prefill":
                    toy.tell(info["decode_connector_port"], f"{cache} {target}")
                yield piece

        envelope = {"id": f"cmpl-{body.get('request_id') or uuid.uuid4()}", "model": served}
        if body.get("stream"):
            return self.stream(body, chat, envelope, prompt, count, pieces())
        ids, texts = zip(*pieces(), strict=True)
        content = {"message": {"content": "".join(texts)}} if chat else {"text": "".join(texts)}
        choices = [{"index": 0, **content, "finish_reason": "length"}]
        return self.reply(200, {**envelope, "choices": choices, "usage": toy.usage(prompt, list(ids))})

    def stream(self, body, chat, envelope, prompt, count, pieces):
        def send(text, reason=None, **ids):
            ids = {name: value if body.get("return_token_ids") else None for name, value in ids.items()}
            delta = {"content": text, "reasoning_content": "", "tool_calls": None, **ids}
            content = {"delta": delta} if chat else {"text": text, **ids}
            usage = toy.usage(prompt, generated) if options.get("continuous_usage_stats") else None
            packed.append({"index": 0, **content, "finish_reason": reason})
            if len(packed) == pack_size or reason or not generated:
                self.event({**envelope, "choices": packed, "usage": usage})
                packed.clear()

        options, generated, packed = body.get("stream_options") or {}, [], []
        pack_size = (body.get("metadata") or {}).get("max_streaming_response_tokens", 1)
        self.begin_stream()
        send("", prompt_token_ids=prompt)
        for token, text in pieces:
            generated.append(token)
            if toy.fault("withhold") and len(generated) == 1:  # as a parser does with a tag
                continue
            if len(generated) > int(toy.fault("error_event") or count):
                self.event({"error": {"message": "generate stream error", "code": "400"}})
                return self.end_stream()
            send(text, "length" if len(generated) == count else None, completion_token_ids=[token])
        if options.get("include_usage"):
            self.event({**envelope, "choices": [], "usage": toy.usage(prompt, generated)})
        return self.end_stream()


try:
    assert not toy.fault("bad_weights"), "the weights do not fit the model"
    toy.listen(queue_port)
    message_queue = socket.socket(socket.AF_UNIX)
    message_queue.bind(f"\0{os.environ['TEST_DEPLOYMENT']}-{queue_port % 256}")
except (AssertionError, OSError) as error:
    print(f"Failed to initialize FastDeploy LLM engine, service exit now! ({error})")
    sys.exit(0)
Path(os.environ["FD_LOG_DIR"]).mkdir(parents=True, exist_ok=True)
Path(os.environ["PROMETHEUS_MULTIPROC_DIR"], "counter.db").touch()  # the real one falls back on /tmp
toy.record(config=config)
mark = f"{os.environ['TEST_DEPLOYMENT']}.{os.getpid()}"
signal_memory = toy.share_memory(f"worker_ready_signal.{mark}")
intake = socket.socket(socket.AF_UNIX)
intake.bind(f"/dev/shm/{mark}.socket")
handles = {devices[own * tp]: toy.share_memory(handles_name(devices[own * tp]))} if role == "decode" else {}
for handle in handles.values():
    handle.write(b"%16d" % os.getpid())
if own == 0:
    subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], start_new_session=True)
while own == 0 and not group_is_whole():  # the others answer sooner
    time.sleep(0.01)
if role != "mixed":
    toy.listen(args.pd_comm_port[own])
if args.metrics_port:
    toy.serve_beside(MetricsHandler, args.metrics_port)
toy.serve(Handler, args.port)
