"""A whole reinforcement-learning loop on a CPU: a tiny model learns to count upwards.

Two ranks generate the rollouts, and get new weights after every step. One is killed along the way.
It needs `pip install safetensors`.
"""

import json
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

import paddle
import paddle.nn.functional as F
from safetensors.numpy import save_file
from tokenizers import Tokenizer, decoders, models

STEPS, PROMPTS, SAMPLES, LENGTH, WIDTH = 30, 8, 8, 8, 32
CONFIG = {
    "architectures": ["LlamaForCausalLM"],
    "model_type": "llama",
    "vocab_size": 10,  # token n is the digit n
    "hidden_size": WIDTH,
    "intermediate_size": WIDTH,
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "rms_norm_eps": 1e-5,
    "rope_theta": 10000.0,
    "max_position_embeddings": 64,
    "tie_word_embeddings": False,
}
LAYER = "model.layers.0"
Weights = dict[str, paddle.Tensor]


def new_weights() -> Weights:
    projections = [f"self_attn.{each}" for each in "qkvo"] + ["mlp.gate", "mlp.up", "mlp.down"]
    values = {f"{LAYER}.{name}_proj": 0.02 * paddle.randn([WIDTH, WIDTH]) for name in projections}
    values |= {"model.embed_tokens": paddle.randn([10, WIDTH]), "lm_head": 0.02 * paddle.randn([10, WIDTH])}
    norms = "model.norm", f"{LAYER}.input_layernorm", f"{LAYER}.post_attention_layernorm"
    values |= {name: paddle.ones([WIDTH]) for name in norms}
    return {name: paddle.nn.Parameter(value) for name, value in values.items()}


def logprobs(weights: Weights, tokens: paddle.Tensor) -> paddle.Tensor:
    """Llama's forward pass. It returns the log-probability of each token but the first."""

    def norm(x: paddle.Tensor, name: str) -> paddle.Tensor:
        return x * paddle.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * weights[name]

    def project(x: paddle.Tensor, name: str) -> paddle.Tensor:
        return x @ weights[f"{LAYER}.{name}_proj"].T

    def rotate(x: paddle.Tensor) -> paddle.Tensor:
        angles = paddle.outer(paddle.arange(float(LENGTH)), 10000 ** (-paddle.arange(0.0, WIDTH, 2) / WIDTH))
        a, b = x.chunk(2, -1)
        return paddle.concat([a * angles.cos() - b * angles.sin(), b * angles.cos() + a * angles.sin()], -1)

    x = F.embedding(tokens[:, :-1], weights["model.embed_tokens"])
    q, k, v = (project(norm(x, f"{LAYER}.input_layernorm"), f"self_attn.{each}") for each in "qkv")
    scores = rotate(q) @ rotate(k).transpose([0, 2, 1]) / WIDTH**0.5
    x = x + project(
        F.softmax(scores + paddle.triu(paddle.full([LENGTH, LENGTH], -1e9), 1)) @ v, "self_attn.o"
    )
    y = norm(x, f"{LAYER}.post_attention_layernorm")
    x = x + project(F.silu(project(y, "mlp.gate")) * project(y, "mlp.up"), "mlp.down")
    return (F.log_softmax(norm(x, "model.norm") @ weights["lm_head"].T) * F.one_hot(tokens[:, 1:], 10)).sum(
        -1
    )


def save(weights: Weights, folder: Path) -> Path:
    folder.mkdir()
    save_file(
        {f"{name}.weight": each.numpy() for name, each in weights.items()}, folder / "model.safetensors"
    )
    (folder / "config.json").write_text(json.dumps(CONFIG))
    tokenizer = Tokenizer(models.BPE({str(digit): digit for digit in range(10)}, []))
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def call(url: str, body: object = None) -> dict:
    data = None if body is None else json.dumps(body).encode()
    with build_opener(ProxyHandler({})).open(
        Request(url, data, {"content-type": "application/json"})
    ) as answer:
        return json.load(answer)


def train(url: str, weights: Weights, checkpoint: Path) -> None:
    def roll_out(digit: int) -> list[tuple[list[int], list[float]]]:
        sampling = {"n": SAMPLES, "max_tokens": LENGTH, "logprobs": 0}
        choices = call(f"{url}/inference/v1/generate", {"token_ids": [digit], "sampling_params": sampling})[
            "choices"
        ]
        return [
            ([digit, *c["token_ids"]], [each["logprob"] for each in c["logprobs"]["content"]])
            for c in choices
        ]

    optimizer = paddle.optimizer.Adam(0.02, parameters=list(weights.values()))
    for step in range(1, STEPS + 1):
        with ThreadPoolExecutor(PROMPTS) as pool:
            groups = pool.map(roll_out, random.choices(range(10), k=PROMPTS))
            if step == STEPS // 3:
                print("killing rank 0")
                os.kill(call(f"{url}/status")["ranks"][0]["pid"], signal.SIGKILL)
            tokens, sampled = map(
                paddle.to_tensor, zip(*(each for group in groups for each in group), strict=True)
            )
        rewards = (tokens[:, 1:] == (tokens[:, :-1] + 1) % 10).astype("float32")
        own = logprobs(weights, tokens)
        # If a rank had stale weights, the trainer's logprobs would differ from the rollouts'.
        mismatch = float((own - sampled).abs().max())
        print(f"step {step}: reward {float(rewards.mean()):.2f}, mismatch {mismatch:.5f}")
        (-(rewards - rewards.mean()) * own).mean().backward()
        optimizer.step()
        optimizer.clear_grad()

        earlier, checkpoint = checkpoint, save(weights, checkpoint.with_name(f"step-{step}"))
        call(
            f"{url}/update_weights_from_disk",
            {"model_path": str(checkpoint), "weight_version": f"step-{step}"},
        )
        shutil.rmtree(earlier)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        weights = new_weights()
        first = save(weights, Path(scratch, "step-0"))
        flags = ["--model", str(first), "--dp", "2", "--device", "cpu", "--port", "0", "--admin-port", "0"]
        command = [sys.executable, "-m", "fastdeploy_dp.cli", "serve", *flags]
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as server:
            assert server.stdout
            try:
                url = next(line.split()[-1] for line in server.stdout if "the admin port is" in line)
                next(line for line in server.stdout if line.startswith("Serving"))
                ThreadPoolExecutor().submit(server.stdout.read)  # or its log would fill the pipe
                train(url, weights, first)
            finally:
                server.send_signal(signal.SIGINT)
                server.wait()


if __name__ == "__main__":
    main()
