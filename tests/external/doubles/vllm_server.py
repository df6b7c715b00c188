"""A double of `vllm serve`, for what the real one cannot do on a CPU or quickly enough for CI."""

import argparse
import json
import os
import signal
import subprocess
import sys
import time
import uuid
from contextlib import suppress
from pathlib import Path

import toy

parser = argparse.ArgumentParser(allow_abbrev=False)
parser.add_argument("verb", choices=["serve"])
parser.add_argument("model")
for name in ("host", "served-model-name", "data-parallel-address", "dtype", "quantization", "runner"):
    parser.add_argument(f"--{name}")
for name in ("port", "max-model-len", "max-num-seqs", "data-parallel-rank", "data-parallel-rpc-port"):
    parser.add_argument(f"--{name}", type=int)
for name in ("tensor-parallel-size", "data-parallel-size"):
    parser.add_argument(f"--{name}", type=int, default=1)
for name in ("enable-prompt-tokens-details", "enable-expert-parallel", "enable-lora"):
    parser.add_argument(f"--{name}", action="store_true")
parser.add_argument("--kv-transfer-config", type=json.loads)
parser.add_argument("--lora-modules", nargs="+", default=[])
for name in ("nnodes", "node-rank", "pipeline-parallel-size", "master-port"):
    parser.add_argument(f"--{name}", type=int, default=0)
for name in ("master-addr", "download-dir", "revision", "tokenizer-revision"):
    parser.add_argument(f"--{name}")
parser.add_argument("--headless", action="store_true")
parser.add_argument("--device-ids", type=lambda text: [int(index) for index in text.split(",")])


def with_members_gathered(words):
    """Flags like `--option.member VALUE` make one object, which replaces any that was given whole."""
    others, objects, words = [], {}, iter(words)
    for word in words:
        if word.startswith("--") and "." in word.partition("=")[0]:
            option, member = word.split(".")
            value = next(words)
            with suppress(ValueError):
                value = json.loads(value)
            objects.setdefault(option, {})[member] = value
        else:
            others.append(word)
    return others + [f"{option}={json.dumps(members)}" for option, members in objects.items()]


parser.add_argument("--enable-scale-out", action="store_true")
args = parser.parse_args(with_members_gathered(sys.argv[1:]))
served = args.served_model_name or args.model
adapters = dict(module.split("=") for module in args.lora_modules)
side_port = int(os.environ.get("VLLM_NIXL_SIDE_CHANNEL_PORT", 5600)) + (args.data_parallel_rank or 0)
asleep = set()
POOLING = ("/v1/embeddings", "/v1/rerank", "/rerank", "/v1/score", "/score", "/classify", "/pooling")


CONTROL = (
    "/collective_rpc",
    "/get_world_size",
    "/reset_prefix",
    "/init_weight",
    "/start_weight",
    "/update_weights",
    "/finish_weight",
)


class Handler(toy.Handler):
    key = os.environ.get("VLLM_API_KEY")

    def refuse(self, status, message):
        kind = "InternalServerError" if status == 500 else "Error"
        self.reply(status, {"error": {"message": message, "type": kind, "param": None, "code": status}})

    def route(self, body):
        if self.path == "/health":
            self.reply(int(toy.fault("health") or 200), "")
        elif self.path == "/metrics" and not toy.fault("no_metrics"):
            page = f'vllm:generation_tokens_total{{engine="0"}} {toy.generated}\n'
            if toy.fault("owner"):  # another server may count a prompt when it arrives
                page += f"other:prompt_tokens_total {toy.accepted}\n"
            self.reply(200, page, "text/plain")
        elif self.path == "/v1/models":
            card = {"owned_by": toy.fault("owner") or "vllm", "max_model_len": toy.MAX_LEN}
            self.reply(200, {"data": [{"id": name, **card} for name in (served, *adapters)]})
        elif self.path.startswith(("/sleep", "/wake_up", "/is_sleeping")) and os.environ.get(
            "VLLM_SERVER_DEV_MODE"
        ):
            self.sleep_or_wake()
        elif self.path.startswith(CONTROL) and os.environ.get("VLLM_SERVER_DEV_MODE"):
            self.control(body)
        elif self.path == "/tokenize":
            self.reply(200, {"tokens": toy.tokenize(body["prompt"])})
        elif self.path == "/detokenize":
            self.reply(200, {"prompt": toy.detokenize(body["tokens"])})
        elif self.path.endswith("_lora_adapter") and args.enable_lora:
            self.change_adapter(body)
        elif body.get("model") not in (None, served, *adapters):
            self.refuse(404, f"The model `{body['model']}` does not exist.")
        elif self.path in POOLING and (self.path == "/pooling" or not os.environ.get("TEST_REWARD_MODEL")):
            data = [{"index": 0, "embedding": [0.1, 0.25], "score": 0.5}]
            self.reply(
                200, {"object": "list", "route": self.path, "data": data, "usage": {"prompt_tokens": 3}}
            )
        elif self.path == "/generative_scoring":
            self.refuse(501, "The model does not support this.")
        elif self.path == "/v1/responses" and body.get("stream"):
            self.stream_response(body)
        elif self.path.startswith("/v1/responses"):
            self.store_or_find_response(body)
        elif self.path.startswith("/v1/audio/"):
            self.reply(200, self.headers["content-type"], "text/plain")
        elif self.path.endswith("/completions") and args.runner != "pooling":
            self.complete(body)
        else:
            self.reply(404, {"detail": "Not Found"})

    def control(self, body):
        if self.path == "/update_weights":
            toy.weights = str(body["update_info"]).encode()
        elif self.path == "/collective_rpc":
            toy.weights = body["kwargs"]["weights_path"].encode()
        answers = {"/get_world_size": {"world_size": 2}, "/reset_prefix_cache": {"success": True}}
        self.reply(500 if toy.fault("no_transfer") else 200, answers.get(self.path.partition("?")[0], {}))

    def sleep_or_wake(self):
        path, _, tag = self.path.partition("?tags=")
        if path.startswith("/sleep"):
            asleep.update({"weights", "kv_cache"})
        elif path == "/wake_up":
            asleep.difference_update({tag} if tag else set(asleep))
        self.reply(200, {"is_sleeping": bool(asleep)} if path == "/is_sleeping" else "")

    def stream_response(self, body):
        """The HTTP process sends the opening events, whatever state the engine core is in."""
        self.begin_stream()
        for kind in ("response.created", "response.in_progress"):
            self.event({"type": kind, "response": {}})
        for _, text in self.tokens(toy.tokenize(body["input"]), body["max_output_tokens"]):
            self.event({"type": "response.output_text.delta", "delta": text})
        self.event({"type": "response.completed", "response": {}})
        self.end_stream()

    def store_or_find_response(self, body):
        wanted = body.get("previous_response_id") or "".join(self.path.split("/")[3:4])
        own = f"resp_{os.getpid()}_"
        if wanted and not wanted.startswith(own):
            return self.refuse(404, f"Response with id '{wanted}' not found.")
        return self.reply(200, {"id": own + uuid.uuid4().hex})

    def change_adapter(self, body):
        name, loads = body["lora_name"], self.path == "/v1/load_lora_adapter"
        if loads == (name in adapters):
            return self.refuse(400 if loads else 404, f"The lora adapter '{name}' is or is not loaded.")
        if loads and not os.path.isdir(body["lora_path"]):
            return self.refuse(404, f"No adapter found for {body['lora_path']}")
        while loads and toy.fault(f"slow_{name}"):
            time.sleep(0.01)
        adapters.update({name: body["lora_path"]}) if loads else adapters.pop(name)
        return self.reply(200, "Success", "text/plain")

    def complete(self, body):
        chat = "messages" in body
        prompt = toy.chat_prompt(body["messages"]) if chat else body["prompt"]
        prompt = toy.tokenize(prompt) if isinstance(prompt, str) else prompt
        room = toy.MAX_LEN - len(prompt)
        count = body.get("max_completion_tokens") or body.get("max_tokens") or (room if chat else 16)
        if count > room or (body.get("min_tokens") or 0) > count:
            # Like vLLM before 0.32, which cuts a limit to the room that is left.
            return self.refuse(
                400,
                f"This model's maximum context length is {toy.MAX_LEN} tokens. However, you requested "
                f"{max(count, 0)} output tokens and your prompt contains {len(prompt)} input tokens.",
            )
        if "stream_options" in body and not body.get("stream"):
            return self.refuse(400, "Stream options can only be defined when `stream=True`.")
        if toy.fault("fail") or asleep:
            return self.refuse(500, f"EngineCore encountered an issue with {body.get('prompt')!r}.")
        if body.get("logprobs") and (compiler := toy.fault("compiler")):
            self.build_kernel(compiler)
        if toy.fault("new_key"):
            return self.refuse(401, "Unauthorized")
        if toy.fault("garbage"):
            return self.reply(200, "<<< not JSON >>>")
        if toy.fault("poison") and "poison" in toy.detokenize(prompt):
            print(f"ValueError: cannot process {toy.detokenize(prompt)}", flush=True)
            os._exit(0)
        kind = "chat.completion" + ".chunk" * bool(body.get("stream")) if chat else "text_completion"
        envelope = {"id": f"cmpl-{uuid.uuid4().hex}", "object": kind, "model": body.get("model") or served}
        pieces = self.pieces(body, prompt, count)
        if body.get("stream"):
            return self.stream(body, envelope, prompt, pieces)
        ids, texts, reasons = zip(*pieces, strict=True)
        text = "".join(texts)
        content = {"message": {"role": "assistant", "content": text}} if chat else {"text": text}
        answer = {**envelope, "choices": [{"index": 0, **content, "finish_reason": reasons[-1]}]}
        if (body.get("kv_transfer_params") or {}).get("do_remote_decode"):
            answer["kv_transfer_params"] = {"do_remote_prefill": True, "remote_port": side_port}
        return self.reply(200, {**answer, "usage": toy.usage(prompt, list(ids))})

    def build_kernel(self, compiler):
        """On a CPU, the first request for logprobs stops the engine core until some C++ is compiled."""
        (frozen := Path(os.environ["TEST_FAULTS"], f"freeze.{os.getpid()}")).touch()
        subprocess.run([compiler, "-c", 'while [ -e "$TEST_FAULTS/compiler" ]; do :; done'])
        frozen.unlink()

    def pieces(self, body, prompt, count):
        """With a stop string, the text lags behind the ids, as vLLM's does."""
        stops = [stop] if isinstance(stop := body.get("stop") or [], str) else stop
        lag, text, sent = max(map(len, stops), default=1) - 1, "", 0
        for done, (token, piece) in enumerate(self.tokens(prompt, count), 1):
            text += piece
            if found := [text.index(stop) for stop in stops if stop in text]:
                yield token, text[sent : min(found)], "stop"
                return
            if done > int(toy.fault("abort") or count):
                yield token, "", "abort"
                return
            end = len(text) if done == count else max(len(text) - lag, sent)
            yield token, text[sent:end], "length" if done == count else None
            sent = end

    def stream(self, body, envelope, prompt, pieces):
        chat, with_ids, ids = "messages" in body, body.get("return_token_ids"), []
        self.begin_stream()
        if chat:
            choice = {"index": 0, "delta": {"role": "assistant", "content": ""}, "finish_reason": None}
            self.event({**envelope, "choices": [choice], "prompt_token_ids": prompt if with_ids else None})
        for token, text, reason in pieces:
            field = "reasoning" if toy.fault("reasoning") else "content"
            content = {"delta": {field: text}} if chat else {"text": text}
            if not chat:
                content["prompt_token_ids"] = prompt if with_ids and not ids else None
            ids.append(token)
            choice = {
                "index": 0,
                **content,
                "finish_reason": reason,
                "token_ids": [token] if with_ids else None,
            }
            self.event({**envelope, "choices": [choice]})
        if (body.get("stream_options") or {}).get("include_usage"):
            self.event({**envelope, "choices": [], "usage": toy.usage(prompt, ids)})
        self.end_stream()


if "/plugin" in os.environ.get("TEST_OWN_PYTHONPATH", "") and toy.fault("bad_plugin"):
    sys.exit("RuntimeError: Failed to load LogitsProcessor plugin")
is_beside_first = args.data_parallel_rank and args.data_parallel_address == "127.0.0.1"
if is_beside_first and os.environ.get("CUDA_VISIBLE_DEVICES") and 0 in (args.device_ids or [0]):
    sys.exit("RuntimeError: symmetric memory found two ranks on device 0")
if args.data_parallel_rank == 0:
    toy.listen(args.data_parallel_rpc_port)
while args.data_parallel_rank and not toy.tell(args.data_parallel_rpc_port):
    time.sleep(0.01)
if args.nnodes > 1:
    assert args.headless == (args.node_rank > 0) and args.master_addr
    if args.headless:  # it opens no HTTP port
        toy.record(headless=True, argv=sys.argv)
        while not toy.tell(args.master_port, str(args.node_rank)):
            time.sleep(0.01)
        signal.pause()
    toy.listen(args.master_port)
    while len(toy.arrived) < args.nnodes - 1:
        time.sleep(0.01)
if args.kv_transfer_config:
    toy.record(transfer=args.kv_transfer_config, side_port=side_port)
    toy.listen(side_port)
toy.serve(Handler, args.port)
