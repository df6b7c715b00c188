"""A strict double of FastDeploy's API server, with its bad habits.

It exits with 0 when it fails, starts a worker in a session of its own, leaves shared memory behind,
answers 500 to a client's mistake, and hangs when a member of its group or its partner in a pair is gone.
"""

import argparse
import json
import os
import socket
import subprocess
import sys
import threading
import time
import urllib.request
import uuid
import zlib
from contextlib import suppress
from pathlib import Path

import toy
import yaml


def ports(text):
    return [int(port) for port in str(text).split(",")]


parser = argparse.ArgumentParser(allow_abbrev=False)
for name in ("model", "served-model-name", "config", "router", "quantization", "ips"):
    parser.add_argument(f"--{name}")
for name in ("port", "metrics-port", "controller-port", "max-model-len", "max-num-seqs"):
    parser.add_argument(f"--{name}", type=int)
for name in ("engine-worker-queue-port", "cache-queue-port", "pd-comm-port", "rdma-comm-ports"):
    parser.add_argument(f"--{name}", type=ports)
parser.add_argument("--host", default="0.0.0.0")
parser.add_argument("--max-num-batched-tokens", type=int)
parser.add_argument("--tensor-parallel-size", type=int, default=1)
parser.add_argument("--data-parallel-size", type=int, default=1)
parser.add_argument("--local-data-parallel-id", type=int, default=0)
parser.add_argument("--enable-expert-parallel", action="store_true")
parser.add_argument("--splitwise-role", choices=["mixed", "prefill", "decode"], default="mixed")
parser.add_argument("--cache-transfer-protocol", default="ipc,rdma")
parser.add_argument("--scheduler-name", choices=["local", "global", "splitwise", "dp"], default="local")
args = parser.parse_args()
tp, dp, own, role = (
    args.tensor_parallel_size,
    args.data_parallel_size,
    args.local_data_parallel_id,
    args.splitwise_role,
)
devices = os.environ.get("XPU_VISIBLE_DEVICES") or os.environ["CUDA_VISIBLE_DEVICES"]
devices = [str(int(device)) for device in devices.split(",")]
served = args.served_model_name or args.model

assert len(devices) == tp * dp, f"{len(devices)} devices for tp {tp} and dp {dp}"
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


class Handler(toy.Handler):
    key = os.environ.get("FD_API_KEY")

    def refuse(self, message, kind="invalid_request_error"):
        self.reply(500, {"error": {"message": message, "type": kind, "param": None, "code": None}})

    def route(self, body):
        if self.path == "/health":
            self.reply(int(toy.fault("health") or 200), "")
        elif self.path == "/metrics":
            self.reply(200, f"fastdeploy:generation_tokens_total {toy.generated}\n", "text/plain")
        elif self.path == "/v1/models":
            self.reply(
                200, {"data": [{"id": served, "owned_by": "FastDeploy", "max_model_len": toy.MAX_LEN}]}
            )
        elif self.path == "/v1/embeddings":
            self.reply(200, {"route": self.path, "data": [{"embedding": [0.1, 0.25]}]})
        elif self.path not in ("/v1/completions", "/v1/chat/completions"):
            self.reply(404, {"detail": "Not Found"})
        elif ("messages" if "chat" in self.path else "prompt") not in body:
            self.reply(422, {"detail": "Field required"})
        elif body.get("model", served) != served:
            self.refuse(f"Unsupported model: {body['model']}", "internal_error")
        else:
            self.complete(body, "chat" in self.path)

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

        cache = (
            f"{body.get('request_id')} {zlib.crc32(str(prompt).encode())}"  # of use only for the same prompt
        )

        def may_step():
            return group_is_whole() and (role != "decode" or cache in toy.arrived)

        def pieces():
            for piece in self.tokens(prompt, count, may_step):
                if role == "prefill":
                    toy.tell(info["decode_connector_port"], cache)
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
            self.event(
                {**envelope, "choices": [{"index": 0, **content, "finish_reason": reason}], "usage": usage}
            )

        options, generated = body.get("stream_options") or {}, []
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


def keep_registering():
    body = {
        "role": role,
        "host_ip": "127.0.0.1",
        "port": args.port,
        "metrics_port": args.metrics_port or args.port,
        "connector_port": args.pd_comm_port[own],
        "rdma_ports": args.rdma_comm_ports[own * tp : (own + 1) * tp],
        "engine_worker_queue_port": queue_port,
        "device_ids": devices[own * tp : (own + 1) * tp],
        "transfer_protocol": args.cache_transfer_protocol.split(","),
        "tp_size": tp,
    }
    post = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
    while True:
        # It asks for its own health at the address of its host name first.
        if args.host == "0.0.0.0" and toy.tell(args.port):
            with suppress(OSError):
                post(f"http://{args.router}/register", json.dumps(body).encode()).close()
        time.sleep(0.2)


try:
    assert not toy.fault("bad_weights"), "the weights do not fit the model"
    toy.listen(queue_port)
    message_queue = socket.socket(socket.AF_UNIX)
    message_queue.bind(f"\0{os.environ['TEST_DEPLOYMENT']}-{queue_port % 256}")
except (AssertionError, OSError) as error:
    print(f"Failed to initialize FastDeploy LLM engine, service exit now! ({error})")
    sys.exit(0)
Path(os.environ["FD_LOG_DIR"]).mkdir(parents=True, exist_ok=True)
if args.config:
    toy.record(config=yaml.safe_load(Path(args.config).read_text()))
mark = f"{os.environ['TEST_DEPLOYMENT']}.{os.getpid()}"
signal_memory = toy.share_memory(f"worker_ready_signal.{mark}")
intake = socket.socket(socket.AF_UNIX)
intake.bind(f"/dev/shm/{mark}.socket")
if own == 0:
    subprocess.Popen(["sh", "-c", "sleep 600 & sleep 600"], start_new_session=True)
while own == 0 and not group_is_whole():  # the others answer sooner
    time.sleep(0.01)
if role != "mixed":
    toy.listen(args.pd_comm_port[own])
    threading.Thread(target=keep_registering, daemon=True).start()
toy.serve(Handler, args.port)
