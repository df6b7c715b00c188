"""llama.cpp's llama-server."""

import re
from typing import ClassVar

from fastdeploy_dp.errors import ConfigError
from fastdeploy_dp.external.arguments import as_arguments, flags_in
from fastdeploy_dp.external.dialect import KEY, LISTENER, Ask, Dialect, Json, Marks
from fastdeploy_dp.external.slot import Slot, shown

SLOTS_PER_CORE = 4


class Llama(Dialect):
    title = "llama-server"
    program = "llama-server"
    install_hint = "install llama.cpp (conda-forge has it), or name its `llama-server` in --engine-bin"
    key_variables = ("LLAMA_API_KEY",)
    planned: ClassVar = {
        "--host": LISTENER,
        "--port": LISTENER,
        "--api-key --api-key-file": KEY,
        "--model -m --model-url -mu --hf-repo -hf -hfr": "use our --model",
        "--alias -a": "use our --served-model-name",
        "--parallel -np": "use our --max-num-seqs",
    }
    unwanted_variables = re.compile(r"LLAMA_ARG_\w+")  # each sets a flag

    def arguments(self, slot: Slot) -> list[str]:
        cfg, plan = slot.cfg, slot.plan
        if plan.role != "mixed" or cfg.enable_expert_parallel:
            raise ConfigError("llama-server runs only independent, mixed ranks; use vllm or fastdeploy")
        if cfg.quantization:
            raise ConfigError("llama-server does not quantize; name a quantized GGUF file in --model")
        given = flags_in(slot.user_args)
        cores = len(plan.devices) if plan.device == "cpu" else None
        asked_slots = given.get("--parallel") or given.get("-np") or ""
        slots = cfg.max_num_seqs or (int(asked_slots) if asked_slots.isdigit() else None)
        slots = slots or SLOTS_PER_CORE * (cores or 1)
        options = {
            "model": cfg.model,
            "host": "127.0.0.1",
            "port": shown(plan.engine_port),
            "alias": slot.name,
            "metrics": True,
            "threads": cores,
            "parallel": slots,
            # Its context is divided among the slots, unless they share all of it.
            "ctx_size": cfg.max_model_len and cfg.max_model_len * slots,
            "kv_unified": None if cfg.max_model_len else True,
            "batch_size": cfg.max_num_batched_tokens,
        }
        return list(as_arguments(options))

    owner = "llamacpp"
    progress_metrics = re.compile(r"^llamacpp:n_decode_total.*$", re.MULTILINE)
    sleeps_when_stuck = True  # and no counter moves during a batch or an image, which can take a CPU minutes

    def client_status(self, status: int, body: bytes) -> int | None:
        """501 is a task that the server was not started for."""
        return status if status == 501 else super().client_status(status, body)

    def usage(self, chunk: Json) -> Json | None:
        if chunk.get("usage") or not (timings := chunk.get("timings")):
            return chunk.get("usage")
        cached = max(timings.get("cache_n", 0), 0)
        return {
            "prompt_tokens": timings["prompt_n"] + cached,
            "completion_tokens": timings["predicted_n"],
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    # Its OpenAI routes give ids only with probabilities; those after sampling cost next to nothing.
    # A token that ends within a character gets no event, so only the timings show that ids are missing.
    id_fields: ClassVar = {"n_probs": 1, "post_sampling_probs": True, "timings_per_token": True}
    can_tokenize = renders_prompts = True

    def take_marks(self, chunk: Json, choice: Json) -> Marks:
        scored = (choice.pop("logprobs", None) or {}).get("content") or ()
        if "text" in choice:
            choice["logprobs"] = None
        timings = chunk.get("timings") if choice.get("finish_reason") else chunk.pop("timings", None)
        return Marks([token["id"] for token in scored], None, timings and timings["predicted_n"])

    async def prompt_ids(self, ask: Ask, body: Json) -> list[int]:
        prompt = (await ask("/apply-template", body))["prompt"] if "messages" in body else body["prompt"]
        if isinstance(prompt, list):
            return prompt
        return list((await ask("/tokenize", {"content": prompt, "add_special": True}))["tokens"])

    async def tokenize(self, ask: Ask, text: str) -> list[int]:
        return list((await ask("/tokenize", {"content": text, "parse_special": False}))["tokens"])

    async def detokenize(self, ask: Ask, ids: list[int]) -> str:
        return str((await ask("/detokenize", {"tokens": ids}))["content"])
